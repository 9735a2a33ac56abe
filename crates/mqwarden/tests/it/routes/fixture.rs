//! Helpers for tests of a route from one topic to an HTTP endpoint.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use mqwarden_lab::Endpoint;

use super::*;

/// An endpoint that responds with 422 to bodies that start with `poison`, until `accept_poison` is called.
pub struct PoisonEndpoint {
    pub endpoint: Endpoint,
    accepts_poison: Arc<AtomicBool>,
}

impl PoisonEndpoint {
    pub fn start() -> Self {
        let accepts_poison = Arc::new(AtomicBool::new(false));
        let shared_flag = accepts_poison.clone();
        let get_status =
            move |body: &str| if body.starts_with("poison") && !shared_flag.load(Relaxed) { 422 } else { 204 };
        Self { endpoint: Endpoint::start(get_status).unwrap(), accepts_poison }
    }

    pub fn accept_poison(&self) {
        self.accepts_poison.store(true, Relaxed);
    }

    /// Returns the delivered bodies of the messages with `key`, in order of arrival.
    pub fn list_bodies(&self, key: &str) -> Vec<String> {
        let requests = self.endpoint.get_accepted_requests().into_iter();
        let matching = requests.filter(|request| request.headers.get("mqwarden-key").is_some_and(|value| value == key));
        matching.map(|request| request.body).collect()
    }

    #[track_caller]
    pub fn wait_for_bodies(&self, key: &str, expected: &[&str]) {
        let bodies = wait_until(|| self.list_bodies(key), |bodies| bodies.len() >= expected.len());
        assert_eq!(bodies, expected);
    }
}

/// Returns the section of the route `name`, which reads the topic of `broker` and posts to `endpoint`.
pub fn format_route(broker: &BrokerFixture, name: &str, endpoint: &Endpoint) -> String {
    format!(
        "[routes.{name}]\n{}to = {{ url = \"{}\" }}\n",
        format_source(broker, &broker.name, "earliest"),
        endpoint.url
    )
}

/// Publishes `(key, body)` pairs to the topic of `broker`.
pub fn publish_keyed(broker: &mut BrokerFixture, messages: &[(&str, &str)]) {
    let messages = Vec::from_iter(messages.iter().map(|(key, body)| json!({"key": key, "body": body})));
    publish_messages(broker, &broker.name.clone(), messages.into());
}

pub fn list_messages(instance: &InstanceFixture, name: &str, state: &str) -> Vec<Value> {
    instance
        .run_cli(&["dead", "list", name, "--state", state, "--output", "json"])
        .parse_json()
        .as_array()
        .unwrap()
        .clone()
}
