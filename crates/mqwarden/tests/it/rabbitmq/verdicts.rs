//! RabbitMQ queues whose consumer count or depth alone would suggest a wrong verdict.

use mqwarden_lab::rabbitmq::{self, RabbitMq};

use crate::support::*;

#[test]
fn expiry_identifies_delay_queue_and_rule_overrides_it() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    let work_queue = broker.name.clone();
    let delay_queue = format!("{work_queue}.delay");
    broker.call("create", json!({}));
    let arguments = json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": work_queue});
    broker.call("create", json!({"topic": delay_queue, "arguments": arguments}));
    broker.call("send", json!({"topic": delay_queue, "count": 7, "expiration_ms": 100}));
    broker.call("send", json!({"topic": delay_queue, "count": 20, "expiration_ms": 600_000}));
    broker.target.wait_for_group(&delay_queue, json!({"verdict": "ok", "lag": 20, "evidence": "~a delay queue"}));
    broker.wait_for_group(
        json!({"verdict": "offline", "lag": 7, "dead_letters": null, "evidence": "~expires messages into it"}),
    );

    let instance = InstanceFixture::start_new(&format!("{ADMIN_CONFIG}{}", broker.target.format_section("c")));
    for (queue, queue_role, expected_verdict) in [(&delay_queue, "work", "offline"), (&work_queue, "dead_letter", "ok")]
    {
        let rule = instance.call_admin_api("POST", "rules", json!({"groups": queue, "queue_role": queue_role}));
        assert_eq!(rule["rule"]["queue_role"], queue_role);
        instance.wait_for_metric("mqwarden_group_verdict", &[queue, expected_verdict], 1.0);
    }
    let (status, error) =
        instance.call_api(ADMIN_TOKEN, "POST", "rules", json!({"groups": "*", "queue_role": "retry"}));
    assert!((400..500).contains(&status), "{status} {error}");
    assert_contains_all(&error.to_string(), &["queue_role"]);
}

#[test]
fn polled_queue_is_not_offline_and_priority_queues_age_is_partial() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    broker.call("create", json!({}));
    broker.call("send", json!({"count": 30}));
    // A `basic.get` that requeues, as the management UI sends, does not count as consumption.
    broker.call("get", json!({"requeues": true}));
    broker.wait_for_group(json!({"verdict": "offline", "lag": 30}));
    broker.call("get", json!({"count": 10}));
    broker.wait_for_group(json!({"verdict": "ok", "consumers": 0, "lag": 20, "evidence": "~basic.get"}));
    broker.start_watch().wait_for_report(json!({"verdict": "offline", "evidence": "~with no ack"}));

    broker.generate_name();
    broker.call("create", json!({"arguments": {"x-max-priority": 5}}));
    broker.call("send", json!({"priority": 1, "age_ms": 3_600_000}));
    broker.call("send", json!({"priority": 4, "age_ms": 0}));
    broker.wait_for_group(json!({"lag": 2, "age_partial": true, "evidence": "~a priority queue"}));
}

#[test]
#[ignore = "starts a private broker"]
fn depth_is_used_when_consumer_count_is_absent() {
    let mut options = get_lab().versions.rabbitmq_options();
    options.settings += "management.disable_stats = true\nmanagement.enable_queue_totals = true\n";
    let cluster = RabbitMq::start(options).unwrap();
    let node = &cluster.nodes[0];
    let mut broker =
        BrokerFixture::new(rabbitmq::start_client(node.amqp).unwrap(), BrokerTarget::new("rabbitmq", node.management));
    broker.call("create", json!({}));
    broker.call("send", json!({"count": 12}));
    broker.wait_for_group(json!({"verdict": "unknown", "lag": 12, "consumers": null, "evidence": "~no ack count"}));
}
