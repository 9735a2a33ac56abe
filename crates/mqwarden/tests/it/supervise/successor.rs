//! A process that starts while the broker, or a queued scan, still lists its killed predecessor.

use jiff::{SignedDuration, Timestamp};

use super::*;

/// Exceeds RocketMQ's 16 s allowance for a first commit, which would otherwise suppress the restart.
const START_GRACE: SignedDuration = SignedDuration::from_secs(22);

/// Runs its arguments once the file `block` does not exist.
const LAUNCHER: &[&str] = &["sh", "-c", r#"while [ -e block ]; do sleep 0.2; done; exec "$@""#, "sh"];

/// Returns the times of the lines in the supervisor's log that contain `text`.
fn get_log_times(supervisor: &Supervisor, text: &str) -> Vec<Timestamp> {
    let parse_time = |line: &str| line.split(' ').next().unwrap().parse().unwrap();
    supervisor.read_log().lines().filter(|line| line.contains(text)).map(parse_time).collect()
}

fn assert_successor_gets_grace(broker_kind: &'static str) {
    let mut fixture = SupervisorFixture {
        launcher: LAUNCHER,
        ..SupervisorFixture::new(BrokerFixture::connect_shared(broker_kind), json!({}))
    };
    let grace = format!("{}s", START_GRACE.as_secs());
    // The session outlasts the stall time and the stop timeout, so Kafka lists the killed member after the restart.
    let consumer = json!({"ignores_term": true, "settings": {"session.timeout.ms": 14_000}});
    let supervisor = fixture.start_supervisor("sms", &["--start-grace", &grace], consumer);
    fixture.assert_messages_are_consumed();

    fs::write(fixture.instance.get_path("block"), "").unwrap();
    let successor_index = supervisor.list_child_pids().len();
    fixture.send_message(0, "hang");
    let stop_times = wait_until(|| get_log_times(&supervisor, "restarting"), |times| times.len() > successor_index);
    let start_time = get_log_times(&supervisor, "started the child process")[successor_index];
    assert!(stop_times[successor_index].duration_since(start_time) >= START_GRACE, "{}", supervisor.read_log());
}

#[test]
fn kafka_successor_gets_full_grace_period() {
    assert_successor_gets_grace("kafka");
}

#[test]
#[ignore = "waits for a start-up grace; the default run covers Kafka"]
fn rocketmq_successor_gets_full_grace_period() {
    assert_successor_gets_grace("rocketmq");
}

#[test]
#[ignore = "waits for a start-up grace; the default run covers Kafka"]
fn rabbitmq_successor_gets_full_grace_period() {
    assert_successor_gets_grace("rabbitmq");
}
