//! Restarts that are suppressed because they would not help or would lose messages.

use super::*;

/// Waits until the log has `expected_reasons`, and asserts that no restart follows within another stall timeout.
#[track_caller]
fn assert_restart_is_suppressed(supervisor: &ObservedSupervisor, expected_reasons: &[&str]) {
    wait_for_log(supervisor, expected_reasons);
    supervisor.wait_for_observed_seconds(STALL_AFTER_SECONDS);
    assert_eq!(supervisor.list_child_pids().len(), 1, "{}", supervisor.read_log());
}

#[test]
fn kafka_transactions_cause_no_restart() {
    let mut fixture = SupervisorFixture::new(BrokerFixture::connect_shared("kafka"), json!({}));
    let supervisor =
        fixture.start_observed_supervisor("sms", &[], json!({"settings": {"isolation.level": "read_committed"}}));
    fixture.assert_messages_are_consumed();
    let producer = json!({"settings": {"transactional.id": fixture.broker.name}});
    for operation in ["begin", "send", "finish"] {
        fixture.broker.call(operation, producer.clone());
    }
    supervisor.wait_for_observed_seconds(STALL_AFTER_SECONDS * 1.5);
    for operation in ["begin", "send"] {
        fixture.broker.call(operation, producer.clone());
    }
    assert_restart_is_suppressed(&supervisor, &["not restarted", "an open transaction"]);
}

#[test]
fn kafka_restart_is_suppressed_if_it_would_skip_messages() {
    let mut fixture = SupervisorFixture::new(BrokerFixture::connect_shared("kafka"), json!({}));
    let truncated_supervisor = fixture.start_observed_supervisor("trimmed", NOTIFY_FLAGS, json!({"blocks": true}));
    fixture.assert_messages_are_consumed();
    ["hang", "a", "b"].iter().for_each(|body| fixture.send_message(0, body));
    fixture.broker.call("truncate", json!({"before": 3}));
    assert_restart_is_suppressed(&truncated_supervisor, &["not restarted", "outside its log"]);
    assert_contains_all(&fixture.chat.wait_for_messages("restart held back", 1)[0], &["could skip its messages"]);

    fixture.broker.generate_name();
    fixture.broker.call("create", json!({"partitions": 2}));
    fixture.broker.commit_offsets(&[0]);
    let uncommitted_supervisor = fixture.start_observed_supervisor("uncommitted", &[], json!({}));
    fixture.broker.wait_for_group(json!({"consumers": 1}));
    // The supervisor must record the end offset of the uncommitted partition before the message arrives.
    uncommitted_supervisor.wait_for_scans(4);
    fixture.send_message(1, "hang");
    assert_restart_is_suppressed(&uncommitted_supervisor, &["not restarted", "has no commit"]);
}

#[test]
fn rabbitmq_restart_is_suppressed_if_it_would_lose_messages() {
    let limited_queue = json!({"arguments": {"x-queue-type": "quorum", "x-delivery-limit": 3}});
    for (queue, consumer, expected_reason) in [
        (limited_queue, json!({}), "exhaust the delivery limit of 3"),
        (json!({"auto_delete": true}), json!({}), "would be deleted when its consumer stops"),
        (json!({}), json!({"auto_ack": true}), "auto-ack, so the messages already delivered to it would be lost"),
    ] {
        let mut fixture = SupervisorFixture::new(BrokerFixture::connect_shared("rabbitmq"), queue);
        let supervisor = fixture.start_observed_supervisor("sms", &[], consumer.clone());
        fixture.assert_messages_are_consumed();
        fixture.send_message(0, "hang");
        if consumer["auto_ack"] == true {
            // With auto-ack, a hang is detectable only after the socket buffer has filled.
            signal_process(supervisor.list_child_pids()[0], Signal::STOP).unwrap();
            fixture.broker.call("send", json!({"count": 1000, "size": 50_000}));
        }
        assert_restart_is_suppressed(&supervisor, &["not restarted", expected_reason]);
    }
}

#[test]
fn rabbitmq_crash_loop_is_suspended_before_delivery_limit() {
    let queue = json!({"arguments": {"x-queue-type": "quorum", "x-delivery-limit": 2}});
    let mut fixture = SupervisorFixture::new(BrokerFixture::connect_shared("rabbitmq"), queue);
    // The consumer exits the first three times that it receives this message.
    fixture.send_message(0, "crash");
    (0..49).for_each(|index| fixture.send_message(0, &format!("prefetched-{index}")));
    fixture.broker.wait_for_group(json!({"lag": 50}));
    let supervisor = fixture.start_observed_supervisor("sms", NOTIFY_FLAGS, json!({"prefetch": 50}));
    assert_contains_all(
        &fixture.chat.wait_for_messages("restart held back", 1)[0],
        &["delivery limit of 2", "dead-letter exchange"],
    );
    supervisor.wait_for_observed_seconds(STALL_AFTER_SECONDS);
    assert_eq!(supervisor.list_child_pids().len(), 2, "{}", supervisor.read_log());
    fixture.broker.wait_for_group(json!({"lag": 50, "consumers": 0}));

    // The file `crash-3` stops the crashes, and SIGUSR2 ends the suspension.
    fs::write(fixture.instance.get_path("crash-3"), "").unwrap();
    supervisor.0.signal(Signal::USR2);
    fixture.assert_messages_are_consumed();
}

#[test]
fn rocketmq_restart_is_suppressed_for_inconsistent_subscriptions() {
    let mut fixture = SupervisorFixture::new(BrokerFixture::connect_shared("rocketmq"), json!({}));
    let supervisor = fixture.start_observed_supervisor("sms", &[], json!({"tags": "A"}));
    fixture.broker.call("consume", json!({"tags": "B", "hangs": true}));
    fixture.broker.call("send", json!({"tag": "B", "count": 3}));
    assert_restart_is_suppressed(&supervisor, &["not restarted", "have different subscriptions"]);
}

#[test]
fn dry_run_and_silence_suppress_restart() {
    let mut fixture = SupervisorFixture::new(BrokerFixture::connect_shared("kafka"), json!({}));
    let dry_run_supervisor = fixture.start_observed_supervisor("dry", &["--dry-run", "--notify", "ops"], json!({}));
    fixture.assert_messages_are_consumed();
    fixture.send_message(0, "hang");
    assert_restart_is_suppressed(&dry_run_supervisor, &["dry run; the process would be restarted now"]);
    fixture.chat.wait_for_messages("dry run", 1);
    drop(dry_run_supervisor);

    let run_silence = |argv: &[&str]| {
        fixture.instance.run_cli(&[&["silence", "--local", "--state-dir", "state"], argv].concat()).assert_success()
    };
    run_silence(&["add", &fixture.broker.name, "--for", "1h"]);
    let silenced_supervisor = fixture.start_observed_supervisor("silenced", NOTIFY_FLAGS, json!({}));
    assert_restart_is_suppressed(&silenced_supervisor, &["a silence is active"]);
    assert_eq!(fixture.chat.find_messages("silenced@"), [""; 0]);
    run_silence(&["remove", "1"]);
    wait_for_log(&silenced_supervisor, &["restarting"]);
}

#[test]
fn process_is_monitored_in_every_matching_group() {
    let mut fixture = SupervisorFixture::new(BrokerFixture::connect_shared("kafka"), json!({}));
    let name = fixture.broker.name.clone();
    let second_group = format!("{}-second", fixture.broker.name);
    // The abandoned group `NAME-old` also matches the pattern, and must be ignored.
    fixture
        .broker
        .call("commit", json!({"groups": {&second_group: {&name: [0, 0]}, format!("{name}-old"): {&name: [0, 0]}}}));
    let supervisor = fixture.start_observed_supervisor("sms", &["--group", &format!("{name}-*")], json!({}));
    fixture.broker.call("consume", json!({"group": second_group, "id": "second"}));
    fixture.assert_messages_are_consumed();
    supervisor.wait_for_observed_seconds(STALL_AFTER_SECONDS * 1.5);
    assert_eq!(supervisor.list_child_pids().len(), 1, "{}", supervisor.read_log());
    fixture.broker.call("close", json!({"id": "second"}));
    fixture.send_message(0, "more");
    wait_for_log(&supervisor, &[&format!("restarting the child process cause=group {second_group}: ")]);
}
