//! Messages that the broker deletes before a route has read them.

use super::{fixture::*, *};

#[test]
fn kafka_log_that_starts_after_commit_opens_incident_that_closes_only_when_acknowledged() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    broker.call("create", json!({"partitions": 1}));
    broker.call("send", json!({"count": 1000}));
    broker.commit_offsets(&[100]);
    broker.call("truncate", json!({"before": 900}));
    let target = PoisonEndpoint::start();
    let chat = MockDingTalk::start();
    let route = format_route(&broker, "hook", &target.endpoint);
    let rule = "[[rules]]\ngroups = \"hook\"\nnotify = \"ops\"\n";
    let mut instance = InstanceFixture::start_new(&format!(
        "{ADMIN_CONFIG}{}{}{route}{rule}",
        chat.format_section("ops"),
        broker.format_section("kafka")
    ));
    let partition = format!("{}[0]", broker.name);
    let gap = [partition.as_str(), "expected offset 100, resumed at 900; lost: 800"];
    assert_contains_all(&chat.wait_for_messages("[Alert] 800 message(s) lost: Route hook", 1)[0], &gap);
    assert_contains_all(&instance.read_log(), &gap);
    instance.wait_for_route("hook", json!({"delivered": 100}));

    instance.stop();
    instance.start();
    instance.wait_for_metric("mqwarden_flow_lost", &["hook"], 800.0);
    instance.wait_for_metric("mqwarden_flow_offset_gaps", &["hook"], 1.0);
    let list_incidents = || {
        let incidents = instance.call_admin_api("GET", "incidents", Value::Null)["items"].as_array().unwrap().clone();
        Vec::from_iter(incidents.into_iter().filter(|incident| incident["kind"] == "data_loss"))
    };
    let incident = list_incidents().remove(0);
    assert_eq!(incident["closed_at"], Value::Null);
    instance.call_admin_api("POST", &format!("incidents/{}/acknowledge", incident["id"].as_str().unwrap()), json!({}));
    chat.wait_for_messages("[Acknowledged] 800 message(s) lost: Route hook", 1);
    // Pipeline incidents are evaluated every second, so this interval would reveal a reopened incident.
    instance.wait_for_observed_seconds("kafka", 2.0);
    assert_eq!(chat.find_messages("Route hook").len(), 2, "{:?}", chat.find_messages(""));
}
