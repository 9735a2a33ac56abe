//! Configs and assertions for routes and outboxes on a cluster named `rocketmq`.

use std::{collections::BTreeMap, fs};

use mqwarden_lab::Endpoint;

use crate::{routes::format_source, support::*};

/// The section of an outbox `shop` in the store, which dead-letters a message after two attempts.
pub const OUTBOX: &str = "[outboxes.shop]\ncluster = \"rocketmq\"\nretry_after = \"200ms\"\nattempts = 2\n";

pub fn format_cluster(broker: &BrokerFixture) -> String {
    format!("{ADMIN_CONFIG}{}", broker.format_section("rocketmq"))
}

/// Returns the section of a route `hook` from the topic and group of `broker` to `endpoint`.
pub fn format_route(broker: &BrokerFixture, start: &str, endpoint: &Endpoint) -> String {
    format!("[routes.hook]\n{}to = {{ url = \"{}\" }}\n", format_source(broker, &broker.name, start), endpoint.url)
}

/// Sends the bodies `PREFIX-0`, `PREFIX-1` and so on to queue 0.
pub fn send_numbered_messages(broker: &mut BrokerFixture, prefix: &str, count: usize) {
    let request = json!({"topic": broker.name, "body": format!("{prefix}-#"), "count": count});
    broker.call("send", request);
}

/// Adds `messages`, as lines for `send --file`, to the outbox `shop`.
pub fn enqueue_messages(instance: &InstanceFixture, topic: &str, messages: impl IntoIterator<Item = Value>) {
    fs::write(instance.get_path("messages"), String::from_iter(messages.into_iter().map(|line| format!("{line}\n"))))
        .unwrap();
    instance.run_cli(&["send", "shop", "--topic", topic, "--file", "messages"]).assert_success();
}

/// Waits until `endpoint` has accepted, for each body prefix in `expected`, that many requests, and no others.
#[track_caller]
pub fn wait_for_deliveries(endpoint: &Endpoint, expected: &[(&str, usize)]) {
    let count_by_prefix = || {
        let mut counts = BTreeMap::<String, usize>::new();
        for request in endpoint.get_accepted_requests() {
            *counts.entry(request.body.split('-').next().unwrap().to_owned()).or_default() += 1;
        }
        counts
    };
    let expected = BTreeMap::from_iter(expected.iter().map(|(prefix, count)| (prefix.to_string(), *count)));
    let actual =
        wait_until(count_by_prefix, |actual| expected.iter().all(|(prefix, count)| actual.get(prefix) >= Some(count)));
    assert_eq!(actual, expected);
}

/// Waits until the log reports an offset gap in queue 0 of the topic of `broker`, and returns that line.
#[track_caller]
pub fn wait_for_gap(instance: &InstanceFixture, broker: &BrokerFixture) -> String {
    let queue = format!("{}[broker-a:0]", broker.name);
    let find_line = || {
        instance.read_log().lines().find(|line| line.contains("data loss") && line.contains(&queue)).map(str::to_owned)
    };
    wait_until(find_line, Option::is_some).unwrap()
}

/// Creates the topic of `broker` with one queue, and waits until its client has the route.
pub fn create_single_queue_topic(broker: &mut BrokerFixture) {
    broker.call("create", json!({}));
    let request = json!({"topic": broker.name});
    wait_until(|| broker.client.try_call("read", request.clone()), Result::is_ok).unwrap();
}
