//! Helpers for tests of routes from and to Kafka.

use mqwarden_lab::{
    Endpoint,
    kafka::{self, Kafka},
};

use crate::support::*;

pub fn connect_broker(cluster: &Kafka) -> BrokerFixture {
    BrokerFixture::new(kafka::start_client(cluster.port).unwrap(), BrokerTarget::new("kafka", cluster.port))
}

/// Retries, since a topic cannot be created while one of the same name is being deleted.
pub fn create_topic(broker: &mut BrokerFixture, topic: &str, mut options: Value) {
    options["topic"] = topic.into();
    mqwarden_lab::retry_until_ok("a new topic", 60, || broker.client.try_call("create", options.clone())).unwrap();
}

/// Returns the section of a route named `name` that reads `topic` on the cluster `source` with a group of that name.
pub fn format_route(name: &str, topic: &str, start: &str, destination: &str) -> String {
    format!(
        "[routes.{name}]\nfrom = {{ cluster = \"source\", topic = \"{topic}\", group = \"{topic}\", start = \"{start}\" }}\nto = {{ {destination} }}\n"
    )
}

pub fn format_topic_destination(cluster: &str, topic: &str) -> String {
    format!("cluster = \"{cluster}\", topic = \"{topic}\"")
}

pub fn format_url_destination(endpoint: &Endpoint) -> String {
    format!("url = \"{}\"", endpoint.url)
}

/// Sends the bodies `PREFIX-0`, `PREFIX-1` and so on to partition 0, all with one key.
pub fn send_series(broker: &mut BrokerFixture, topic: &str, prefix: &str, count: usize) {
    // An idempotent Java producer keeps its sequence when a topic is re-created, and the broker rejects it.
    let settings = json!({"enable.idempotence": false, "max.in.flight.requests.per.connection": 1});
    let body = format!("{prefix}-#");
    broker.call("send", json!({"topic": topic, "key": "k", "body": body, "count": count, "settings": settings}));
}

pub fn build_series(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|index| format!("{prefix}-{index}")).collect()
}

/// Waits until `endpoint` has accepted at least `count` requests, and returns their bodies in order of arrival.
#[track_caller]
pub fn wait_for_bodies(endpoint: &Endpoint, count: usize) -> Vec<String> {
    wait_until(|| endpoint.get_accepted_requests().len(), |accepted_count| *accepted_count >= count);
    endpoint.get_accepted_requests().into_iter().map(|request| request.body).collect()
}

/// Waits until `topic` has `count` records, and returns all its records in each partition's order.
pub fn read_records(broker: &mut BrokerFixture, topic: &str, count: usize) -> Vec<Value> {
    let records = broker.call("read", json!({"topic": topic, "count": count, "timestamps": true}));
    records.as_array().unwrap().clone()
}

pub fn read_bodies(broker: &mut BrokerFixture, topic: &str, count: usize) -> Vec<String> {
    read_records(broker, topic, count)
        .iter()
        .map(|record| record["body"].as_str().unwrap().trim_end().to_owned())
        .collect()
}

/// Returns the name of the topic configuration that limits a record's age on the lab's Kafka version.
pub fn get_max_age_config() -> &'static str {
    match get_lab().versions.kafka.starts_with("2.") {
        true => "message.timestamp.difference.max.ms",
        false => "message.timestamp.before.max.ms",
    }
}
