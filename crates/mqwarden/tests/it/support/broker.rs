//! Brokers, as seen through `mqwarden lag` and through their stock clients.

use std::process::Command;

use super::*;

/// The address, flags and credentials with which a command connects to a broker.
#[derive(Clone)]
pub struct BrokerTarget {
    pub kind: &'static str,
    pub address: String,
    flags: Vec<String>,
    password: Option<String>,
}

impl BrokerTarget {
    pub fn new(kind: &'static str, port: u16) -> Self {
        let scheme = if kind == "rabbitmq" { "http://" } else { "" };
        Self { kind, address: format!("{scheme}127.0.0.1:{port}"), flags: Vec::new(), password: None }
    }

    pub fn with_flags(&self, flags: &[&str]) -> Self {
        Self {
            flags: self.flags.iter().cloned().chain(flags.iter().map(|flag| flag.to_string())).collect(),
            ..self.clone()
        }
    }

    pub fn with_credentials(&self, username: &str, password: &str) -> Self {
        Self { password: Some(password.into()), ..self.with_flags(&["--username", username]) }
    }

    pub fn build_command(&self, subcommand: &str) -> Command {
        let mut command = build_mqwarden_command();
        command.args([subcommand, &format!("--{}", self.kind), &self.address]).args(&self.flags);
        command.envs(self.password.iter().map(|password| ("MQWARDEN_PASSWORD", password)));
        command
    }

    pub fn run_lag(&self, group_pattern: &str) -> CommandOutput {
        run_command(self.build_command("lag").args(["--output", "json", "--group", group_pattern]))
    }

    /// Waits until the group `name` matches `expected`, first when selected by a pattern and then by its exact name.
    #[track_caller]
    pub fn wait_for_group(&self, name: &str, expected: Value) -> Value {
        self.wait_for_listed_group(name, expected.clone());
        wait_until(|| find_group(&self.run_lag(name).parse_json(), name), |group| matches_json(group, &expected))
    }

    #[track_caller]
    pub fn wait_for_listed_group(&self, name: &str, expected: Value) -> Value {
        wait_until(
            || find_group(&self.run_lag(&format!("{name}*")).parse_json(), name),
            |group| matches_json(group, &expected),
        )
    }

    /// Returns the config section of a cluster `name` at this address.
    pub fn format_section(&self, name: &str) -> String {
        format!("[clusters.{name}]\nkind = \"{}\"\naddress = \"{}\"\nscan_every = \"500ms\"\n", self.kind, self.address)
    }
}

/// Returns the group `name` in `document`, or else all of `document`, so that a failed assertion shows its errors.
pub fn find_group(document: &Value, name: &str) -> Value {
    document["groups"].as_array().unwrap().iter().find(|group| group["group"] == name).unwrap_or(document).clone()
}

/// A stock client of a broker, and a unique `name` for its default topic, group and consumer.
pub struct BrokerFixture {
    pub client: Driver,
    pub target: BrokerTarget,
    pub name: String,
}

impl BrokerFixture {
    /// Connects to the lab's shared broker of `kind`.
    pub fn connect_shared(kind: &'static str) -> Self {
        let (client, port) = match kind {
            "kafka" => (mqwarden_lab::kafka::start_client(get_lab().kafka), get_lab().kafka),
            "rocketmq" => (mqwarden_lab::rocketmq::start_client(get_lab().rocketmq, &[], &[]), get_lab().rocketmq),
            _ => (mqwarden_lab::rabbitmq::start_client(get_lab().amqp), get_lab().management),
        };
        Self::new(client.unwrap(), BrokerTarget::new(kind, port))
    }

    pub fn new(client: Driver, target: BrokerTarget) -> Self {
        Self { client, target, name: make_unique_name("g") }
    }

    /// Creates the topic `name` with three partitions. On RabbitMQ it is an exchange with a queue of the same name.
    pub fn create_topic(&mut self, name: &str) {
        self.call("create", json!({"topic": name, "partitions": 3}));
        if self.target.kind == "rabbitmq" {
            self.call("fan", json!({"topic": name}));
        }
        mqwarden_lab::retry_until_ok("a topic", 30, || self.client.try_call("read", json!({"topic": name}))).unwrap();
    }

    /// Waits until `topic` has exactly `count` messages, and returns them sorted by body.
    #[track_caller]
    pub fn read_messages(&mut self, topic: &str, count: usize) -> Vec<Value> {
        // A client's first request after a broker restart can fail on a closed connection.
        let result = mqwarden_lab::retry_until_ok("a read", 20, || {
            self.client.try_call("read", json!({"topic": topic, "count": count}))
        });
        let mut messages = result.unwrap().as_array().unwrap().clone();
        assert_eq!(messages.len(), count, "{messages:#?}");
        messages.sort_by_key(|message| message["body"].to_string());
        messages
    }

    /// Returns the config section of a cluster `name` for routes and outboxes on the shared broker.
    pub fn format_section(&self, name: &str) -> String {
        let amqp = if self.target.kind == "rabbitmq" {
            format!("amqp = \"amqp://127.0.0.1:{}\"\n", get_lab().amqp)
        } else {
            String::new()
        };
        self.target.format_section(name).replace("500ms", "2s") + &amqp
    }

    /// Replaces `name`, so that later calls use a new topic and group.
    pub fn generate_name(&mut self) {
        self.name = make_unique_name("g");
    }

    /// Runs the client's `operation`. The arguments `topic`, `group` and `id` default to `name`.
    #[track_caller]
    pub fn call(&mut self, operation: &str, mut arguments: Value) -> Value {
        for key in ["topic", "group", "id"] {
            arguments.as_object_mut().unwrap().entry(key).or_insert(self.name.clone().into());
        }
        self.client.call(operation, arguments)
    }

    /// Commits `offsets` for the group, one for each partition.
    #[track_caller]
    pub fn commit_offsets(&mut self, offsets: &[i64]) {
        let name = self.name.clone();
        if self.target.kind == "rocketmq" {
            self.call("group", json!({}));
        }
        // Kafka propagates a new topic's metadata asynchronously, so the first commit can fail.
        let request = json!({"topic": name, "group": name, "offsets": offsets, "groups": {&name: {&name: offsets}}});
        mqwarden_lab::retry_until_ok("a commit", 30, || self.client.try_call("commit", request.clone())).unwrap();
    }

    #[track_caller]
    pub fn wait_for_group(&self, expected: Value) -> Value {
        self.target.wait_for_group(&self.name, expected)
    }

    pub fn start_watch(&self) -> WatchFixture {
        WatchFixture::start(&self.target, &self.name)
    }
}

/// Creates the topic of `broker`, starts a consumer, and waits until it has consumed one message from each partition.
pub fn start_healthy_consumer(broker: &mut BrokerFixture, partition_count: u32, consumer_options: Value) {
    broker.call("create", json!({"partitions": partition_count}));
    broker.call("consume", consumer_options);
    for partition in 0..partition_count {
        broker.call("send", json!({"partition": partition}));
    }
    if broker.target.kind != "rabbitmq" {
        let count_committed_partitions = |group: &Value| {
            group["partitions"]
                .as_array()
                .map_or(0, |partitions| partitions.iter().filter(|partition| partition["committed"] == 1).count())
        };
        wait_until(
            || find_group(&broker.target.run_lag(&broker.name).parse_json(), &broker.name),
            |group| count_committed_partitions(group) == partition_count as usize,
        );
    }
    broker.wait_for_group(json!({"verdict": "ok", "lag": 0, "consumers": 1, "partial": false}));
}
