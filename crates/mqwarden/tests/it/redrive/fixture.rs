//! A group whose messages become dead letters, and `mqwarden dead` on its broker.

use std::process::Command;

use tempfile::TempDir;

use crate::support::*;

pub const ROUTING_KEY: &str = "order.paid";

pub struct DeadLetterFixture {
    pub broker: BrokerFixture,
    /// The group, and the topic or the queue that it reads.
    pub group: String,
    /// The dead-letter topic or queue.
    pub source: String,
    pub directory: TempDir,
}

pub fn format_body(index: usize) -> String {
    format!("{{\"n\":{index}}}")
}

/// Returns the ids of the items of `listing`.
pub fn list_ids(listing: &Value) -> Vec<String> {
    listing["items"].as_array().unwrap().iter().map(|item| item["id"].as_str().unwrap().to_owned()).collect()
}

impl DeadLetterFixture {
    pub fn new(broker: BrokerFixture) -> Self {
        Self::with_queue_arguments(broker, json!({}))
    }

    /// On RabbitMQ the dead-letter queue has `queue_arguments`, and receives only messages with `ROUTING_KEY`.
    pub fn with_queue_arguments(mut broker: BrokerFixture, queue_arguments: Value) -> Self {
        let group = broker.name.clone();
        let source = if broker.target.kind == "rocketmq" { format!("%DLQ%{group}") } else { format!("{group}-dlt") };
        if broker.target.kind == "rabbitmq" {
            broker.call("create", json!({"topic": source, "arguments": queue_arguments}));
            broker.call("bind", json!({"topic": source, "exchange": source, "key": ROUTING_KEY}));
            broker.call("create", json!({"arguments": {"x-dead-letter-exchange": source}}));
            broker.call("bind", json!({"exchange": group, "key": ROUTING_KEY}));
        } else {
            broker.create_topic(&group);
        }
        if broker.target.kind == "kafka" {
            broker.create_topic(&source);
        }
        Self { broker, group, source, directory: mqwarden_lab::create_temp_directory("state").unwrap() }
    }

    pub fn build_command(&self, arguments: &[&str]) -> Command {
        let mut command = self.broker.target.build_command("dead");
        command.args(arguments).arg("--state-dir").arg(self.directory.path());
        command
    }

    pub fn run_dead(&self, arguments: &[&str]) -> CommandOutput {
        run_command(&mut self.build_command(arguments))
    }

    /// Waits until the listing of `name` matches `expected`, and returns it.
    #[track_caller]
    pub fn wait_for_listing(&self, name: &str, expected: Value) -> Value {
        let get_listing = || {
            let output = self.run_dead(&["list", name, "--limit", "1000", "--output", "json"]);
            serde_json::from_str(&output.stdout).unwrap_or_else(|_| Value::from(output.stderr))
        };
        wait_until(get_listing, |listing| matches_json(listing, &expected))
    }

    /// Publishes `count` messages to the group's topic or queue.
    pub fn publish_orders(&mut self, count: usize) {
        let build_message = |index| json!({"key": format!("k{index}"), "tag": ROUTING_KEY, "body": format_body(index), "properties": {"trace": "t-1"}});
        let messages = Vec::from_iter((0..count).map(build_message));
        self.broker.call("publish", json!({"messages": messages, "to_exchange": true, "way": "plain"}));
    }

    /// Starts a stock consumer that dead-letters each message at its first attempt.
    pub fn start_failing_consumer(&mut self) {
        self.broker.call("consume", json!({"fails": true, "rejects": true, "retries": 0}));
    }

    /// Kafka's stock client has no dead letters, so this writes them with the headers that spring-kafka adds.
    pub fn send_kafka_dead_letters(&mut self, count: usize, failed_group: &str, settings: Value) {
        let headers = json!({
            "trace": "t-1",
            "kafka_dlt-original-topic": self.group,
            "kafka_dlt-original-partition": "\0\0\0\u{2}",
            "kafka_dlt-original-consumer-group": failed_group,
            "kafka_dlt-exception-cause-fqcn": "java.lang.IllegalStateException",
            "kafka_dlt-exception-message": "Listener failed; order 1042 has secret-detail",
        });
        let arguments = json!({
            "topic": self.source, "count": count, "key": "k#", "body": "{\"n\":#}", "headers": headers, "settings": settings,
        });
        self.broker.call("send", arguments);
    }

    /// Creates `count` dead letters of the group, and leaves it without a consumer.
    pub fn create_dead_letters(&mut self, count: usize) {
        if self.broker.target.kind == "kafka" {
            self.broker.commit_offsets(&[0, 0, 0]);
            self.send_kafka_dead_letters(count, &self.group.clone(), json!({}));
            self.wait_for_listing(&self.source, json!({"count": count}));
            return;
        }
        self.start_failing_consumer();
        self.publish_orders(count);
        self.wait_for_pending_count(count);
        self.broker.call("close", json!({}));
    }

    /// Waits until the source has `count` dead letters, without reading any.
    #[track_caller]
    pub fn wait_for_pending_count(&self, count: usize) {
        let get_plan = || self.run_dead(&["drop", &self.source, "--all", "--dry-run", "--output", "json"]);
        wait_until(get_plan, |output| output.status == 0 && output.parse_json()["count"] == count);
    }

    /// Waits until exactly `count` messages have been redriven, and returns them sorted by body.
    #[track_caller]
    pub fn read_redriven_messages(&mut self, count: usize) -> Vec<Value> {
        let prefix = if self.broker.target.kind == "rocketmq" { "%RETRY%" } else { "" };
        self.broker.read_messages(&format!("{prefix}{}", self.group), count)
    }
}
