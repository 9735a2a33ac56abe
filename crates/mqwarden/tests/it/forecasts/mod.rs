//! The time until a backlog expires, idle producers, and the replay in a rule's preview.

mod expiry;
mod history;

use crate::{
    incidents::{list_incidents, wait_for_incident},
    support::*,
};

/// Returns a config in which only the groups that start with the name of `broker` alert. `rule` extends their rule.
fn format_config(broker: &BrokerFixture, chat: &MockDingTalk, rule: &str) -> String {
    format!(
        "{ADMIN_CONFIG}notify = \"ops\"\n{}{}{}{rule}\n",
        broker.target.format_section("trade"),
        chat.format_section("ops"),
        format_isolation_rules(&broker.name)
    )
}

/// Waits until the API's view of the group `name` matches `expected`, and returns it.
#[track_caller]
fn wait_for_api_group(instance: &InstanceFixture, name: &str, expected: Value) -> Value {
    let get_group = || find_group(&instance.call_admin_api("GET", &format!("groups?group={name}"), Value::Null), name);
    wait_until(get_group, |group| matches_json(group, &expected))
}

/// Creates the topic and the group of `broker`, with one unread message.
fn create_backlog(broker: &mut BrokerFixture) {
    broker.call("create", json!({}));
    broker.call("send", json!({}));
    if broker.target.kind != "rabbitmq" {
        broker.commit_offsets(&[0]);
    }
}

test_on_every_broker!(idle_producer_incident_survives_a_restart_and_resolves_on_arrival);

fn idle_producer_incident_survives_a_restart_and_resolves_on_arrival(mut broker: BrokerFixture) {
    let chat = MockDingTalk::start();
    let name = broker.name.clone();
    create_backlog(&mut broker);
    broker.wait_for_group(json!({"lag": 1}));
    let rule = "max_producer_idle = \"3s\"\nresolve_after = \"0s\"";
    let mut instance = InstanceFixture::start_new(&format_config(&broker, &chat, rule));
    let incident = wait_for_incident(&instance, &name, "producer_idle", json!({"close_reason": null}));
    assert_contains_all(&chat.wait_for_messages("no new messages", 1)[0], &[&name, "(limit 3s)", "producers"]);
    let idle_seconds = instance.get_metric("mqwarden_group_producer_idle_seconds", &[&name]).unwrap();
    instance.wait_for_scans("trade", 2);

    instance.kill();
    instance.start();
    let group = wait_for_api_group(&instance, &name, json!({"lag": 1}));
    assert_matches_json(&group, json!({"breaches": ["max_producer_idle"], "producers": [{"max_idle_seconds": 3}]}));
    assert!(group["producers"][0]["idle_seconds"].as_f64().unwrap() >= idle_seconds, "{group}");
    wait_for_incident(&instance, &name, "producer_idle", json!({"id": incident["id"], "close_reason": null}));

    broker.call("send", json!({}));
    let expected = json!({"id": incident["id"], "close_reason": "recovered"});
    wait_until(
        || list_incidents(&instance, &name, "producer_idle"),
        |incidents| incidents.iter().any(|incident| matches_json(incident, &expected)),
    );
    chat.wait_for_messages("messages are arriving again", 1);
}
