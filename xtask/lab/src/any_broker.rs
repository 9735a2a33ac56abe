//! One broker of any kind, for trials and benchmarks that treat all three alike.

use anyhow::{Context, Result};

use crate::{
    Driver, Versions,
    kafka::{self, Kafka},
    process::{Process, Signal},
    rabbitmq::{self, RabbitMq},
    rocketmq::{self, RocketMq},
};

pub enum AnyBroker {
    Kafka(Kafka),
    RocketMq(RocketMq),
    RabbitMq(RabbitMq),
}

impl AnyBroker {
    /// Starts a broker of `kind`, as in mqwarden's config. With `is_benchmark`, its JVM gets the optimizing compiler.
    pub fn start(kind: &str, versions: &Versions, is_benchmark: bool) -> Result<Self> {
        Ok(match kind {
            "kafka" => Self::Kafka(Kafka::start(kafka::Options { is_benchmark, ..versions.kafka_options() })?),
            "rocketmq" => {
                Self::RocketMq(RocketMq::start(rocketmq::Options { is_benchmark, ..versions.rocketmq_options() })?)
            }
            _ => Self::RabbitMq(RabbitMq::start(versions.rabbitmq_options())?),
        })
    }

    /// Returns the port that mqwarden scans.
    pub fn port(&self) -> u16 {
        match self {
            Self::Kafka(kafka) => kafka.port,
            Self::RocketMq(rocketmq) => rocketmq.port,
            Self::RabbitMq(rabbitmq) => rabbitmq.nodes[0].management,
        }
    }

    pub fn address(&self) -> String {
        format!("{}127.0.0.1:{}", if let Self::RabbitMq(_) = self { "http://" } else { "" }, self.port())
    }

    /// Returns the `[clusters.NAME]` section. `amqp_port` overrides RabbitMQ's AMQP port.
    pub fn build_config_section(&self, name: &str, amqp_port: Option<u16>) -> String {
        let (kind, extra_settings) = match self {
            Self::Kafka(_) => ("kafka", String::new()),
            Self::RocketMq(_) => ("rocketmq", String::new()),
            Self::RabbitMq(rabbitmq) => {
                ("rabbitmq", format!("amqp = \"amqp://127.0.0.1:{}\"\n", amqp_port.unwrap_or(rabbitmq.nodes[0].amqp)))
            }
        };
        format!("[clusters.{name}]\nkind = \"{kind}\"\naddress = \"{}\"\n{extra_settings}", self.address())
    }

    /// Creates `topic`. On RabbitMQ that is an exchange with a queue of the same name.
    pub fn create_topic(&self, client: &mut Driver, topic: &str, partitions: u32) -> Result<()> {
        client.try_call("create", serde_json::json!({"topic": topic, "partitions": partitions}))?;
        if let Self::RabbitMq(_) = self {
            client.try_call("fan", serde_json::json!({"topic": topic}))?;
        }
        crate::retry_until_ok("the topic", 30, || {
            client.try_call("read", serde_json::json!({"topic": topic, "brief": true})).map(drop)
        })
    }

    pub fn start_client(&self) -> Result<Driver> {
        match self {
            Self::Kafka(kafka) => kafka::start_client(kafka.port),
            Self::RocketMq(rocketmq) => rocketmq::start_client(rocketmq.port, &[], &[]),
            Self::RabbitMq(rabbitmq) => rabbitmq::start_client(rabbitmq.nodes[0].amqp),
        }
    }

    pub fn process_mut(&mut self) -> &mut Option<Process> {
        match self {
            Self::Kafka(kafka) => &mut kafka.nodes[0],
            Self::RocketMq(rocketmq) => &mut rocketmq.brokers[0].process,
            Self::RabbitMq(rabbitmq) => &mut rabbitmq.nodes[0].process,
        }
    }

    /// Stops the broker with SIGTERM, and waits until it has exited.
    pub fn stop(&mut self) -> Result<()> {
        let mut process = self.process_mut().take().context("the process is not running")?;
        rustix::process::kill_process(rustix::process::Pid::from_child(&process.child), Signal::TERM)?;
        crate::retry_until_ok("the broker to stop", 90, || {
            process.child.try_wait()?.map(drop).context("the process has not exited")
        })
    }

    pub fn restart(&mut self) -> Result<()> {
        match self {
            Self::Kafka(kafka) => kafka.start_node(0),
            Self::RocketMq(rocketmq) => rocketmq.start_broker(0),
            Self::RabbitMq(rabbitmq) => rabbitmq.start_node(0),
        }
    }
}
