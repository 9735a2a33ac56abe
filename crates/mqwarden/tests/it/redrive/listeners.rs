//! Real listeners that keep failing while a redrive is killed and resumed.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    time::Instant,
};

use mqwarden_lab::{process::Process, spring};

use super::*;

const MESSAGE_COUNT: usize = 30;
const RATE: usize = 5;
/// A batch has one message at `RATE`, and a crash repeats two batches at most.
const MAX_DUPLICATE_COUNT: usize = 2;

fn start_spring_listener(fixture: &DeadLetterFixture, mut options: Value) -> Driver {
    let mut listener = match fixture.broker.target.kind {
        "kafka" => spring::KAFKA_LISTENER.start(&[], &[&fixture.broker.target.address]).unwrap(),
        _ => spring::RABBITMQ_LISTENER.start(&[], &[&get_lab().amqp.to_string()]).unwrap(),
    };
    for key in ["id", "topic", "group"] {
        options[key] = fixture.group.clone().into();
    }
    options["fails"] = true.into();
    options["folder"] = json!(fixture.directory.path());
    listener.call("consume", options);
    listener
}

/// Returns how often the listener has received each body.
fn count_attempts(fixture: &DeadLetterFixture) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for body in fs::read_to_string(fixture.directory.path().join("done")).unwrap_or_default().lines() {
        *counts.entry(body.to_owned()).or_default() += 1;
    }
    counts
}

/// Kills a redrive while the listener fails every message again, resumes it, and checks that no message was lost or
/// redriven in a loop. The listener tries a message `attempt_count` times.
fn assert_redrive_resumes_without_a_loop(fixture: &mut DeadLetterFixture, attempt_count: usize, cause: Value) {
    let source = fixture.source.clone();
    fixture.publish_orders(MESSAGE_COUNT);
    let listing = fixture.wait_for_listing(&source, json!({"count": MESSAGE_COUNT}));
    assert_matches_json(&listing["causes"], json!([cause]));
    assert_eq!(listing["causes"][0]["origins"], json!([fixture.group]));

    let arguments = ["retry", &source, "--all", "--rate", &RATE.to_string()];
    let log_path = fixture.directory.path().join("log");
    let started_at = Instant::now();
    let redrive = Process::start(&mut fixture.build_command(&arguments), &log_path).unwrap();
    let count_redriven = || count_attempts(fixture).values().filter(|count| **count > attempt_count).count();
    let redriven_count = wait_until(count_redriven, |count| *count >= 3);
    assert!((redriven_count - 1) as f64 <= started_at.elapsed().as_secs_f64() * RATE as f64);
    drop(redrive);

    let output = fixture.run_dead(&arguments[..3]).assert_success();
    assert_contains_all(&output, &["Resuming the redrive"]);
    let count_returned = |listing: &Value| {
        let items = listing["items"].as_array().unwrap().iter();
        let keys = items.filter(|item| item["redrives"] == 1).map(|item| item["key"].to_string());
        BTreeSet::from_iter(keys).len()
    };
    let get_listing = || fixture.wait_for_listing(&source, json!({"is_complete": true}));
    let listing = wait_until(get_listing, |listing| count_returned(listing) == MESSAGE_COUNT);
    let items = listing["items"].as_array().unwrap();
    assert!(items.len() <= MESSAGE_COUNT + MAX_DUPLICATE_COUNT, "{listing:#}");
    assert!(items.iter().all(|item| item["redrives"] == 1), "{listing:#}");
    // The headers of the first failure have not shortened the second round of attempts.
    let counts = count_attempts(fixture);
    assert!(counts.values().all(|count| *count >= attempt_count * 2), "{counts:?}");
}

/// Checks that a retry reaches the listener once that succeeds, and leaves no dead letter.
fn assert_retry_succeeds(fixture: &DeadLetterFixture) {
    let counts_before = count_attempts(fixture);
    fixture.run_dead(&["retry", &fixture.source, "--all"]).assert_success();
    wait_until(|| count_attempts(fixture), |counts| counts_before.iter().all(|(body, count)| counts[body] > *count));
    fixture.wait_for_listing(&fixture.source, json!({"count": 0, "is_complete": true}));
}

fn assert_spring_listener_recovers(mut fixture: DeadLetterFixture, options: Value, attempt_count: usize, cause: Value) {
    let mut listener = start_spring_listener(&fixture, options);
    assert_redrive_resumes_without_a_loop(&mut fixture, attempt_count, cause);
    listener.call("release", json!({"id": fixture.group}));
    assert_retry_succeeds(&fixture);
}

#[test]
#[ignore = "starts Spring, and waits for a lease to expire"]
fn spring_kafka_error_handler() {
    let fixture = DeadLetterFixture::new(BrokerFixture::connect_shared("kafka"));
    let cause = json!({"cause": "java.lang.IllegalStateException: order # is invalid", "max_attempts": 2});
    assert_spring_listener_recovers(fixture, json!({}), 2, cause);
}

#[test]
#[ignore = "starts Spring, and waits for a lease to expire"]
fn spring_kafka_retry_topics() {
    let fixture = DeadLetterFixture::new(BrokerFixture::connect_shared("kafka"));
    let cause = json!({"cause": "java.lang.IllegalStateException: order # is invalid", "max_attempts": 2});
    assert_spring_listener_recovers(fixture, json!({"retry_topics": true}), 2, cause);
}

#[test]
#[ignore = "starts Spring, and waits for a lease to expire"]
fn spring_rabbitmq_rejection() {
    let fixture = DeadLetterFixture::new(BrokerFixture::connect_shared("rabbitmq"));
    assert_spring_listener_recovers(fixture, json!({}), 1, json!({"cause": "rejected", "max_attempts": 1}));
}

#[test]
#[ignore = "starts Spring, and waits for a lease to expire"]
fn spring_rabbitmq_republishing() {
    let mut fixture = DeadLetterFixture::new(BrokerFixture::connect_shared("rabbitmq"));
    fixture.source = make_unique_name("errors");
    fixture.broker.call("create", json!({"topic": fixture.source}));
    fixture.broker.target = fixture.broker.target.with_flags(&["--queue"]);
    let options = json!({"republish_to": fixture.source});
    let cause = json!({"cause": "java.lang.IllegalStateException: order # is invalid"});
    assert_spring_listener_recovers(fixture, options, 1, cause);
}

#[test]
#[ignore = "waits for a lease to expire"]
fn rocketmq_push_consumer() {
    let mut fixture = DeadLetterFixture::new(BrokerFixture::connect_shared("rocketmq"));
    // A consumer is assigned a retry topic that it creates only after up to 20 s, which is longer than the redrive.
    fixture.broker.call("create", json!({"topic": format!("%RETRY%{}", fixture.group)}));
    fixture.broker.call("consume", json!({"fails": true, "retries": 0, "folder": fixture.directory.path()}));
    assert_redrive_resumes_without_a_loop(&mut fixture, 1, json!({"cause": "retries exhausted", "max_attempts": 1}));
    fixture.broker.call("release", json!({}));
    assert_retry_succeeds(&fixture);
}
