//! Kills `group skip` between its steps, which a slow connection to the store keeps apart, and repeats it.

use std::process::Stdio;

use mqwarden_core::records::SkipState;
use mqwarden_lab::databases::Database;

use super::*;

const STORE_ROUND_TRIP: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug)]
enum CrashPoint {
    AfterStore,
    AfterMove,
}

fn assert_repeat_finishes_the_skip(kind: &'static str, database: Database) {
    let mut fixture = SkipFixture::connect(kind);
    for crash_point in [CrashPoint::AfterStore, CrashPoint::AfterMove] {
        fixture.reset();
        let name = fixture.broker.name.clone();
        fixture.broker.call("create", json!({}));
        fixture.send_bodies(0, &["first", "second"]);
        if kind != "rabbitmq" {
            fixture.broker.commit_offsets(&[0]);
        }
        fixture.wait_for_preview(&[], &["Plan"]);
        database.create(&name).unwrap();
        let store_url = database.get_url(&name);
        assert!(read_store(&store_url).0.is_empty());

        let (proxied_database, proxy) = database.start_proxy().unwrap();
        proxy.set_round_trip(STORE_ROUND_TRIP);
        let mut command = fixture.build_command("skip", &["--execute", "--store", &proxied_database.get_url(&name)]);
        let mut child = command.stdout(Stdio::null()).spawn().unwrap();
        let count_rows = || database.run_sql(Some(&name), "SELECT COUNT(*) FROM mqwarden_skipped").unwrap();
        let started_at = std::time::Instant::now();
        while count_rows().trim() == "0" {
            assert!(started_at.elapsed() < WAIT_TIMEOUT, "the message was not stored");
        }
        // The reply to the insert is already in transit. No later request reaches the store.
        proxy.set_round_trip(WAIT_TIMEOUT * 4);
        if let CrashPoint::AfterMove = crash_point {
            fixture.broker.wait_for_group(json!({"lag": 1}));
        }
        child.kill().unwrap();
        child.wait().unwrap();
        drop(proxy);
        let state_after_crash = read_store(&store_url).0[0].state;
        assert_eq!(state_after_crash, SkipState::Pending, "{crash_point:?}");

        let result = fixture.run_group("skip", &["--execute", "--store", &store_url, "-o", "json"]).parse_json();
        let messages = read_store(&store_url).0;
        let skipped = match &messages[..] {
            [skipped] => skipped,
            // A redelivered RabbitMQ message cannot be distinguished from an identical one.
            [interrupted, skipped] if kind == "rabbitmq" => {
                assert_eq!(
                    (interrupted.state, &interrupted.message.payload[..]),
                    (SkipState::Unconfirmed, &b"first"[..])
                );
                skipped
            }
            _ => panic!("{crash_point:?}: {messages:?}"),
        };
        assert_eq!(
            (&skipped.message.payload[..], skipped.state.as_str()),
            (&b"first"[..], result["outcome"].as_str().unwrap())
        );
        if let CrashPoint::AfterMove = crash_point {
            assert_eq!(skipped.state, SkipState::Unconfirmed);
        }
        fixture.start_consumer("1", json!({}));
        fixture.wait_for_processed(&["second"]);
    }
}

#[test]
#[ignore = "uses a slow store"]
fn kafka_skip_is_finished_by_a_repeat() {
    assert_repeat_finishes_the_skip("kafka", get_lab().postgres);
}

#[test]
#[ignore = "uses a slow store"]
fn rocketmq_skip_is_finished_by_a_repeat() {
    assert_repeat_finishes_the_skip("rocketmq", get_lab().mysql);
}

#[test]
#[ignore = "uses a slow store"]
fn rabbitmq_skip_is_finished_by_a_repeat() {
    assert_repeat_finishes_the_skip("rabbitmq", get_lab().postgres);
}

#[test]
#[ignore = "waits for the statistics of a queue"]
fn rabbitmq_repeat_does_not_lose_an_identical_message() {
    let mut fixture = SkipFixture::connect("rabbitmq");
    fixture.broker.call("create", json!({}));
    fixture.send_bodies(0, &["hang", "hang"]);
    // Both messages are delivered once, so that the second is marked as redelivered too.
    fixture.start_consumer("hung", json!({"prefetch": 2, "recovery_ms": 600_000}));
    let database = get_lab().postgres;
    let name = fixture.broker.name.clone();
    database.create(&name).unwrap();
    let store_url = database.get_url(&name);
    fixture.wait_for_preview(&[], &["disconnect consumer"]);
    fixture.run_group("skip", &["--execute", "--store", &store_url]).assert_success();
    // This is the state after a crash between the acknowledgement and its record.
    database.run_sql(Some(&name), "UPDATE mqwarden_skipped SET state = 'pending'").unwrap();

    fixture.wait_for_preview(&[], &["no consumer"]);
    let output = fixture.run_group("skip", &["--execute", "--store", &store_url]).assert_success();
    assert_contains_all(&output, &["Skipped 1 message", "may be the same message"]);
    let states = Vec::from_iter(read_store(&store_url).0.iter().map(|skipped| skipped.state));
    assert_eq!(states, [SkipState::Unconfirmed, SkipState::Skipped]);
}
