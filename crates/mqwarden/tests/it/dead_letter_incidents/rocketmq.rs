use super::*;

#[test]
#[ignore = "waits until the failures have left the window of stall_after"]
fn failures_and_dead_letters_are_one_incident_and_outlive_the_group() {
    let mut broker = BrokerFixture::connect_shared("rocketmq");
    let chat = MockDingTalk::start();
    let name = broker.name.clone();
    broker.call("create", json!({}));
    broker.call("consume", json!({"fails": true, "retries": 1}));
    // The client commits every 5 s, so a shorter `stall_after` would report a stall.
    let config = format_config(&broker, &chat, "may_vanish = true").replace("\"5s\"", "\"20s\"");
    let instance = InstanceFixture::start_new(&config);
    instance.wait_for_metric("mqwarden_group_consumers", &[&name], 1.0);
    broker.call("send", json!({"count": 5}));
    wait_for_source(&instance, &name, json!({"topic": format!("%DLQ%{name}"), "depth": 5, "pending": 5}));
    chat.wait_for_messages(&format!("mqwarden dead retry {name} --cluster trade"), 1);
    instance.wait_for_observed_seconds("trade", 20.0);
    let incidents = instance.call_admin_api("GET", "incidents", Value::Null);
    assert_matches_json(&incidents["items"], json!([{"group": name, "closed_at": null}]));
    assert_eq!(chat.find_messages("[Alert]").len(), 1, "{:?}", chat.find_messages(""));

    broker.call("close", json!({}));
    let delete_group = || {
        broker.call("delete_group", json!({}));
        instance.get_metric("mqwarden_group_consumers", &[&name])
    };
    wait_until(delete_group, Option::is_none);
    instance.wait_for_scans("trade", 2);
    assert_eq!(instance.get_metric("mqwarden_dead_letters_depth", &[&name]), Some(5.0));
}
