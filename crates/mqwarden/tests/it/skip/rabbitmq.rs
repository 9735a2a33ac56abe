use super::*;
use crate::rabbitmq::{call_management_api, create_vhost};

/// Starts a consumer that holds `hang` and two later messages.
fn start_hung_consumer(fixture: &mut SkipFixture, queue_arguments: Value) {
    fixture.broker.call("create", json!({"arguments": queue_arguments}));
    fixture.send_bodies(0, &["hang", "a", "b"]);
    fixture.start_consumer("hung", json!({"prefetch": 3}));
}

fn wait_for_queue(fixture: &SkipFixture, expected: Value) {
    let path = format!("queues/%2F/{}", fixture.broker.name);
    wait_until(|| call_management_api("GET", &path, Value::Null), |queue| matches_json(queue, &expected));
}

/// Skips as previewed, and asserts that exactly the stuck message was taken.
#[track_caller]
fn assert_stuck_message_is_taken(fixture: &SkipFixture, preview_parts: &[&str]) {
    let consumer = format!("{}-hung", fixture.broker.name);
    let command =
        fixture.wait_for_preview(&[], &[preview_parts, &[&consumer, "reading a message is a delivery"]].concat());
    let output = run_arguments(&command).assert_success();
    assert_contains_all(&output, &["Skipped 1 message", "\"body\":\"hang\""]);
    assert!(!output.contains("may not be the stuck one"), "{output}");
    assert_contains_all(&run_arguments(&command).assert_success(), &["Already skipped"]);
    assert_eq!(fixture.read_stored_bodies(), ["hang"]);
}

fn assert_replica_does_not_receive_it(fixture: &mut SkipFixture, queue_arguments: Value) {
    start_hung_consumer(fixture, queue_arguments);
    fixture.start_consumer("healthy", json!({"prefetch": 10}));
    fixture.send_bodies(0, &["c"]);
    wait_for_queue(fixture, json!({"consumers": 2, "messages_unacknowledged": 3}));
    assert_stuck_message_is_taken(fixture, &["connections are closed too"]);
    fixture.wait_for_processed(&["a", "b", "c"]);
}

#[test]
fn stuck_message_is_taken_before_an_idle_replica_receives_it() {
    let mut fixture = SkipFixture::connect("rabbitmq");
    assert_replica_does_not_receive_it(&mut fixture, json!({}));
    assert_contains_all(&fixture.run_group("peek", &[]).stderr, &["reading a message is a delivery"]);
    fixture.run_group("rewind", &["--to", "1h"]).assert_failure(64, &["cannot be rewound"]);
}

#[test]
#[ignore = "waits for the statistics of three queues"]
fn quorum_and_single_active_queues_are_skipped() {
    let mut fixture = SkipFixture::connect("rabbitmq");
    let all_arguments = [
        json!({"x-queue-type": "quorum"}),
        json!({"x-single-active-consumer": true}),
        json!({"x-queue-type": "quorum", "x-single-active-consumer": true}),
    ];
    for arguments in all_arguments {
        fixture.reset();
        assert_replica_does_not_receive_it(&mut fixture, arguments);
    }
}

#[test]
#[ignore = "waits for the statistics of two queues"]
fn stuck_message_of_the_only_consumer_is_taken() {
    let mut fixture = SkipFixture::connect("rabbitmq");
    for queue_type in ["classic", "quorum"] {
        fixture.reset();
        fixture.broker.call("create", json!({"arguments": {"x-queue-type": queue_type}}));
        fixture.send_bodies(0, &["first", "hang", "a", "b", "c"]);
        fixture.start_consumer("hung", json!({"prefetch": 2, "recovery_ms": 5000}));
        assert_stuck_message_is_taken(&fixture, &["--from 1"]);
        fixture.wait_for_processed(&["first", "a", "b", "c"]);
        assert_eq!(fixture.read_processed(), ["first", "a", "b", "c"]);
    }
}

#[test]
#[ignore = "drains four long queues"]
fn stuck_message_is_taken_from_behind_a_busy_replica_and_a_backlog() {
    let mut fixture = SkipFixture::connect("rabbitmq");
    // With the larger backlog the replica is disconnected. It reconnects after the Java client's default delay.
    for (queue_type, backlog_count) in [("classic", 3000), ("quorum", 3000), ("classic", 15_000), ("quorum", 15_000)] {
        fixture.reset();
        start_hung_consumer(&mut fixture, json!({"x-queue-type": queue_type}));
        fixture.broker.call("send", json!({"body": "m#", "count": backlog_count}));
        fixture.start_consumer("healthy", json!({"prefetch": 5, "delay_ms": 50, "recovery_ms": 5000}));
        wait_for_queue(&fixture, json!({"consumers": 2, "messages_unacknowledged": 8}));
        assert_stuck_message_is_taken(&fixture, &[]);
        fixture.start_consumer("fast", json!({"prefetch": 500}));
        let expected_count = backlog_count + ["a", "b"].len();
        wait_until(|| BTreeSet::from_iter(fixture.read_processed()).len(), |count| *count == expected_count);
        fixture.broker.call("delete_topic", json!({}));
    }
}

#[test]
#[ignore = "waits for the statistics of two queues"]
fn head_is_taken_in_the_queues_vhost_and_auto_delete_is_refused() {
    let mut fixture = SkipFixture::connect("rabbitmq");
    fixture.broker.call("create", json!({"auto_delete": true}));
    wait_until(|| fixture.run_group("skip", &[]), |output| output.stderr.contains("would delete it"));
    fixture.reset();
    fixture.run_group("skip", &[]).assert_failure(64, &["does not exist"]);

    let vhost = make_unique_name("v");
    create_vhost(&vhost);
    fixture.broker.call("create", json!({"vhost": vhost}));
    fixture.broker.call("send", json!({"vhost": vhost, "body": "m#", "count": 3}));
    fixture.broker.name = format!("{vhost}/{}", fixture.broker.name);
    for acknowledged_count in 0..2 {
        let command = fixture.wait_for_preview(&[], &["no consumer", &format!("--from {acknowledged_count}")]);
        assert_contains_all(&run_arguments(&command).assert_success(), &["Skipped 1 message"]);
        assert_contains_all(&run_arguments(&command).assert_success(), &["Already skipped"]);
    }
    assert_eq!(fixture.read_stored_bodies(), ["m0", "m1"]);
    call_management_api("DELETE", &format!("vhosts/{vhost}"), Value::Null);
}

#[test]
#[ignore = "waits for the statistics of a queue"]
fn messages_at_the_delivery_limit_are_stored_instead_of_deleted() {
    let mut fixture = SkipFixture::connect("rabbitmq");
    start_hung_consumer(&mut fixture, json!({"x-queue-type": "quorum", "x-delivery-limit": 1}));
    fixture.start_consumer("healthy", json!({}));
    wait_for_queue(&fixture, json!({"consumers": 2, "messages_unacknowledged": 3}));
    let command = fixture.wait_for_preview(&[], &["can lose messages", "returned more than 1 times"]);
    assert_contains_all(&run_arguments(&command).assert_success(), &["2 other message(s) had reached"]);
    assert_eq!(fixture.read_stored_bodies(), ["hang", "a", "b"]);
}
