//! `--heartbeat-when-busy`, with consumers that acknowledge a message when they queue it for a worker.

use super::*;

const BUSY_FLAGS: &[&str] =
    &["--heartbeat-when-busy", "--heartbeat-file", "done", "--idle-after", "3s", "--stall-after", "1h"];

/// `send_undeliverable` advances the group's commit without a delivery, if the broker can.
fn only_a_hung_pool_is_restarted(kind: &'static str, consumer: Value, send_undeliverable: fn(&mut BrokerFixture)) {
    let mut fixture = SupervisorFixture::new(BrokerFixture::connect_shared(kind), json!({}));
    let consumer = merge_objects(json!({"pool": 4, "blocks": true}), consumer);
    let supervisor = fixture.start_observed_supervisor("sms", BUSY_FLAGS, consumer);
    fixture.broker.call("send", json!({"partition": 0, "body": "work-#", "tag": "A", "count": 50}));
    wait_until(|| fixture.read_processed_bodies().len(), |count| *count == 50);
    supervisor.wait_for_scans(4);
    send_undeliverable(&mut fixture.broker);
    // Longer than `--idle-after` plus the delay of RocketMQ's commits or RabbitMQ's statistics.
    supervisor.wait_for_observed_seconds(if kind == "kafka" { 6.0 } else { 25.0 });
    assert_eq!(supervisor.list_child_pids().len(), 1, "{}", supervisor.read_log());

    fixture.broker.call("send", json!({"partition": 0, "body": "hang", "tag": "A", "count": 4}));
    fixture.broker.call("send", json!({"partition": 0, "tag": "A", "count": 100}));
    wait_for_log(&supervisor, &["restarting the child process", "was given messages of group"]);
}

#[test]
fn kafka_pool_behind_auto_commit_is_restarted_only_when_hung() {
    let settings =
        json!({"enable.auto.commit": true, "auto.commit.interval.ms": 1000, "isolation.level": "read_committed"});
    only_a_hung_pool_is_restarted("kafka", json!({"settings": settings}), |broker| {
        let producer = json!({"partition": 0, "settings": {"transactional.id": broker.name}});
        for operation in ["begin", "send", "abort"] {
            broker.call(operation, producer.clone());
        }
    });
}

#[test]
#[ignore = "waits for RocketMQ's periodic commits"]
fn rocketmq_pool_with_a_tag_filter_is_restarted_only_when_hung() {
    only_a_hung_pool_is_restarted("rocketmq", json!({"tags": "A"}), |broker| {
        broker.call("send", json!({"partition": 0, "tag": "B", "count": 50}));
    });
}

#[test]
#[ignore = "waits for RabbitMQ's statistics"]
fn rabbitmq_pool_with_auto_ack_is_restarted_only_when_hung() {
    only_a_hung_pool_is_restarted("rabbitmq", json!({"auto_ack": true}), |_| {});
}
