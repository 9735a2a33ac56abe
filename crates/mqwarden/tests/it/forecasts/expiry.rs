//! Each broker's retention settings, and the `expiry` incident.

use super::*;
use crate::rabbitmq::call_management_api;

#[track_caller]
fn assert_expires_within(group: &Value, expected_seconds: std::ops::RangeInclusive<u64>) {
    assert!(group["expiry"]["seconds"].as_u64().is_some_and(|seconds| expected_seconds.contains(&seconds)), "{group}");
}

#[test]
fn kafka_backlog_past_its_retention_alerts_although_the_group_progresses() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    let chat = MockDingTalk::start();
    let name = broker.name.clone();
    broker.call("create", json!({"configs": {"retention.ms": 60_000}}));
    // The future timestamp keeps the broker from deleting the segment during the test.
    broker.call("send", json!({"age_ms": -1_800_000}));
    broker.call("send", json!({"count": 5000, "age_ms": 83_000}));
    broker.commit_offsets(&[1]);
    broker.wait_for_group(json!({
        "expiry": {"state": "after", "seconds": 0},
        "evidence": "~may be deleted at any moment (retention 1m)",
    }));

    let instance = InstanceFixture::start_new(&format_config(&broker, &chat, ""));
    let mut committed = 1;
    let consume_and_get_group = || {
        committed += 1;
        broker.commit_offsets(&[committed]);
        find_group(&instance.call_admin_api("GET", &format!("groups?group={name}"), Value::Null), &name)
    };
    let expected = json!({"verdict": "lagging", "breaches": ["min_time_to_expiry"]});
    wait_until(consume_and_get_group, |group| matches_json(group, &expected));
    assert_contains_all(
        &chat.wait_for_messages("about to expire", 1)[0],
        &["will not catch up", "raise the retention"],
    );
    assert_eq!(instance.get_metric("mqwarden_group_expiry_seconds", &[&name]), Some(0.0));

    for offset in [5000, 5001] {
        broker.commit_offsets(&[offset]);
        instance.wait_for_metric("mqwarden_group_lag", &[&name], (5001 - offset) as f64);
    }
    wait_for_incident(&instance, &name, "expiry", json!({"close_reason": "recovered"}));
    assert_eq!(instance.get_metric("mqwarden_group_expiry_seconds", &[&name]), Some(f64::INFINITY));
}

#[test]
#[ignore = "creates four topics in sequence"]
fn kafka_size_limit_and_cleanup_policy_determine_the_expiry() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    let mut read_group = |configs: Value, state: &str| {
        broker.generate_name();
        broker.call("create", json!({"configs": configs}));
        broker.call("send", json!({"count": 100, "size": 1000, "key": "#", "age_ms": 1_000_000}));
        broker.commit_offsets(&[0]);
        broker.wait_for_group(json!({"lag": 100, "expiry": {"state": state}}))
    };
    assert_expires_within(&read_group(json!({"retention.ms": 5_000_000}), "after"), 3800..=4000);
    // A third of the limit has arrived in 1,000 s.
    assert_expires_within(&read_group(json!({"retention.bytes": 300_000}), "after"), 1800..=2400);
    read_group(json!({"retention.ms": -1}), "never");
    read_group(json!({"cleanup.policy": "compact", "retention.ms": 1000}), "never");
}

#[test]
fn rocketmq_file_reserved_time_gives_the_expiry_and_a_rule_sets_the_horizon() {
    let mut broker = BrokerFixture::connect_shared("rocketmq");
    let chat = MockDingTalk::start();
    let name = broker.name.clone();
    create_backlog(&mut broker);
    let group = broker.wait_for_group(json!({"lag": 1, "expiry": {"state": "after"}}));
    assert_expires_within(&group, 71 * 3600..=72 * 3600);

    let instance = InstanceFixture::start_new(&format_config(&broker, &chat, "min_time_to_expiry = \"4d\""));
    wait_for_incident(&instance, &name, "expiry", json!({"close_reason": null}));
    assert_contains_all(&chat.wait_for_messages("about to expire", 1)[0], &["in 2d 23h", "retention 3d"]);
    instance.reload_config(&format_config(&broker, &chat, "min_time_to_expiry = \"off\""));
    wait_for_incident(&instance, &name, "expiry", json!({"close_reason": "rule_changed"}));
}

#[test]
fn rabbitmq_ttl_of_a_policy_is_measured_without_timestamps() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    let chat = MockDingTalk::start();
    let name = broker.name.clone();
    let policy_path = format!("policies/%2F/{name}");
    call_management_api("PUT", &policy_path, json!({"pattern": name, "definition": {"message-ttl": 600_000}}));
    broker.call("create", json!({"arguments": {"x-message-ttl": 3_600_000}}));
    let instance = InstanceFixture::start_new(&format_config(&broker, &chat, "min_time_to_expiry = \"15m\""));
    wait_for_api_group(&instance, &name, json!({"lag": 0, "expiry": {"state": "never"}}));

    broker.call("send", json!({"count": 5}));
    wait_for_incident(&instance, &name, "expiry", json!({"close_reason": null}));
    let group = wait_for_api_group(&instance, &name, json!({"age_seconds": null, "evidence": "~(retention 10m)"}));
    assert_expires_within(&group, 400..=600);
    broker.wait_for_group(json!({"expiry": {"state": "unknown", "reason": "~age of the oldest"}}));

    broker.call("consume", json!({}));
    wait_for_incident(&instance, &name, "expiry", json!({"close_reason": "recovered"}));
    call_management_api("DELETE", &policy_path, Value::Null);
}

#[test]
#[ignore = "waits for the statistics of five queues"]
fn rabbitmq_overflow_and_dead_letter_exchange_determine_the_consequence() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    let expires = |evidence: &str| json!({"lag": 10, "expiry": {"state": "after"}, "evidence": evidence});
    let never_expires = json!({"lag": 10, "expiry": {"state": "never"}});
    let cases = [
        (json!({"x-max-length": 11}), expires("~may be deleted~about 11 messages")),
        (json!({"x-max-length-bytes": 1200}), expires("~may be deleted~about 12 messages")),
        (json!({"x-max-length": 11, "x-dead-letter-exchange": "amq.direct"}), expires("~may be dead-lettered")),
        (json!({"x-max-length": 11, "x-overflow": "reject-publish"}), never_expires.clone()),
        (json!({"x-message-ttl": 600_000, "x-dead-letter-exchange": "amq.direct"}), never_expires),
    ];
    let names = cases.each_ref().map(|(arguments, _)| {
        broker.generate_name();
        broker.call("create", json!({"arguments": arguments}));
        broker.call("send", json!({"count": 10, "size": 100, "age_ms": 60_000}));
        broker.name.clone()
    });
    for (name, (_, expected)) in names.iter().zip(cases) {
        broker.target.wait_for_group(name, expected);
    }
}
