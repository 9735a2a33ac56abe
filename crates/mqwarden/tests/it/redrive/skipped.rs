//! A skipped message is one of its group's dead letters.

use super::*;

fn assert_skipped_message_is_listed_and_retried(kind: &'static str) {
    let mut fixture = DeadLetterFixture::new(BrokerFixture::connect_shared(kind));
    let group = fixture.group.clone();
    if kind == "rocketmq" {
        fixture.broker.commit_offsets(&[0, 0, 0]);
        fixture.broker.create_topic(&format!("%RETRY%{group}"));
        fixture.broker.create_topic(&fixture.source);
        fixture.broker.call("send", json!({"topic": fixture.source}));
    } else {
        fixture.create_dead_letters(1);
    }
    fixture.broker.call("send", json!({"partition": 1, "body": "stuck"}));
    let BrokerTarget { address, .. } = &fixture.broker.target;
    let mut skip = build_mqwarden_command();
    skip.args(["group", "skip", &group, &format!("--{kind}"), address, "--execute", "--state-dir"]);
    skip.arg(fixture.directory.path());
    wait_until(|| run_command(&mut skip), |output| output.status == 0);

    let expected_item = json!({"id": "1", "source_kind": "skipped", "cause": "skipped", "origin": group});
    fixture.wait_for_listing(&group, json!({"items": [expected_item, {"source": fixture.source}]}));
    assert_eq!(fixture.run_dead(&["show", &group, "1"]).parse_json()["message"]["body"], "stuck");
    fixture.run_dead(&["retry", &group, "1"]).assert_success();
    // A Kafka topic retains the skipped message too.
    let messages = fixture.read_redriven_messages(if kind == "kafka" { 2 } else { 1 });
    let retried = messages.last().unwrap();
    assert_matches_json(retried, json!({"body": "stuck", "properties": {"mqwarden-redrives": "1"}}));
    match kind {
        "kafka" => assert_eq!(retried["place"], 1),
        "rocketmq" => assert_eq!(retried["properties"]["RETRY_TOPIC"], group),
        _ => assert_eq!(retried["tag"], group),
    }
    fixture.wait_for_listing(&group, json!({"items": [{"source": fixture.source}]}));
}

#[test]
#[ignore = "starts another client"]
fn kafka_message_returns_to_its_partition() {
    assert_skipped_message_is_listed_and_retried("kafka");
}

#[test]
#[ignore = "starts another client"]
fn rocketmq_message_returns_to_the_retry_topic() {
    assert_skipped_message_is_listed_and_retried("rocketmq");
}

#[test]
#[ignore = "starts another client"]
fn rabbitmq_message_returns_to_its_queue() {
    assert_skipped_message_is_listed_and_retried("rabbitmq");
}
