//! The values that the statistics collectors return.

use std::{collections::BTreeMap, sync::Arc};

use mqwarden_core::{Name, snapshot::Member};

#[derive(Debug, Default)]
pub struct Statistics {
    pub kafka_topics: Vec<KafkaTopic>,
    pub rocketmq_brokers: Vec<RocketMqBroker>,
    /// The first error, if a part could not be read. That part is absent or `None`.
    pub error: Option<String>,
}

#[derive(Debug)]
pub struct KafkaTopic {
    pub name: Name,
    /// One for each partition, by index.
    pub end_offsets: Vec<Option<i64>>,
}

#[derive(Debug)]
pub struct RocketMqBroker {
    pub name: String,
    pub cluster: String,
    pub address: String,
    /// Messages stored per second, over the last minute.
    pub put_rate: Option<f64>,
    /// Messages delivered per second, over the last minute.
    pub get_rate: Option<f64>,
    pub runtime_info: BTreeMap<String, String>,
    /// Without retry and dead-letter topics.
    pub topics: Vec<RocketMqTopic>,
    pub subscriptions: Vec<RocketMqSubscription>,
}

#[derive(Debug)]
pub struct RocketMqTopic {
    pub name: String,
    pub end_offset_sum: Option<i64>,
    pub throughput: Throughput,
}

#[derive(Debug)]
pub struct RocketMqSubscription {
    pub group: Name,
    pub topic: Name,
    pub throughput: Throughput,
}

/// Averages over the last minute.
#[derive(Clone, Copy, Debug)]
pub struct Throughput {
    pub messages_per_second: Option<f64>,
    pub bytes_per_second: Option<f64>,
}

#[derive(Debug)]
pub struct RocketMqClient {
    pub group: Name,
    pub member: Arc<Member>,
    pub topic: String,
    pub status: ClientStatus,
}

/// A RocketMQ client's own measurements for one topic. Rates and latencies cover the last minute.
#[derive(Clone, Copy, Debug, Default)]
pub struct ClientStatus {
    pub success_rate: Option<f64>,
    pub failure_rate: Option<f64>,
    /// The number of failed messages in the last hour.
    pub failure_count: Option<f64>,
    pub consume_latency_ms: Option<f64>,
    pub pull_rate: Option<f64>,
    pub pull_latency_ms: Option<f64>,
}
