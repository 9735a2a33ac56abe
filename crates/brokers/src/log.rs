//! Reads a Kafka or RocketMQ topic by offset. A reader joins no group and commits nothing.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use mqwarden_core::{
    log::{LogPartition, LogRange},
    search::MessageCopy,
};

pub use crate::consumer::log_stream::{
    IndexKey, IndexResult, LogBatch, LogStream, PartitionResults, ReadError, TopicNotFoundError,
};
use crate::{Broker, Settings, kafka::log_reader::KafkaLog, rocketmq::log_reader::RocketMqLog};

enum Adapter {
    Kafka(Box<KafkaLog>),
    RocketMq(RocketMqLog),
}

/// Keeps the partitions and leaders that the topic had when it was opened. After an error, open a new reader.
pub struct LogReader(Adapter);

impl LogReader {
    /// Fails with a `TopicNotFoundError` if `topic` does not exist.
    pub async fn open(settings: &Settings, topic: &str) -> Result<Self> {
        Ok(Self(match settings.broker {
            Broker::Kafka { .. } => Adapter::Kafka(KafkaLog::open(settings, topic).await?.into()),
            Broker::RocketMq { .. } => Adapter::RocketMq(RocketMqLog::open(settings, topic).await?),
            Broker::RabbitMq { .. } => bail!(
                "reading RabbitMQ queue {topic} is not supported, because it would increment the delivery count of its messages"
            ),
        }))
    }

    /// Makes a RocketMQ message carry its first topic and id, its attempt count and its store time as headers.
    #[must_use]
    pub fn with_failure_headers(mut self) -> Self {
        if let Adapter::RocketMq(log) = &mut self.0 {
            log.adds_failure_headers = true;
        }
        self
    }

    /// Equals `PartitionId::topic_id`. It is 0 if the broker has no topic ids.
    pub fn topic_id(&self) -> u32 {
        match &self.0 {
            Adapter::Kafka(log) => log.topic_id(),
            Adapter::RocketMq(_) => 0,
        }
    }

    /// Returns the retained, committed range of every partition, sorted. Fails if any partition is unavailable.
    pub async fn list_ranges(&self) -> Result<Vec<LogRange>> {
        Ok(require_all_partitions(self.list_ranges_by_partition().await)?.into_values().collect())
    }

    /// Like `list_ranges`, but an unavailable partition does not affect the others.
    pub async fn list_ranges_by_partition(&self) -> PartitionResults<LogRange> {
        match &self.0 {
            Adapter::Kafka(log) => log.list_ranges().await,
            Adapter::RocketMq(log) => log.list_ranges().await,
        }
    }

    /// Returns, for every partition, the first offset at or after `time`, or else its end. The time of a message is its
    /// timestamp on Kafka, and the time at which the broker stored it on RocketMQ.
    pub async fn find_offsets_at(&self, time: Timestamp) -> Result<BTreeMap<LogPartition, i64>> {
        require_all_partitions(self.find_offsets_by_partition(time).await)
    }

    /// Like `find_offsets_at`, but an unavailable partition does not affect the others.
    pub async fn find_offsets_by_partition(&self, time: Timestamp) -> PartitionResults<i64> {
        let time_ms = time.as_millisecond().max(0);
        match &self.0 {
            Adapter::Kafka(log) => log.find_offsets_at(time_ms).await,
            Adapter::RocketMq(log) => log.find_offsets_at(time_ms).await,
        }
    }

    /// Returns the partition to which Kafka's Java client sends `key` now. RocketMQ's clients have no such default.
    pub fn select_key_partition(&self, key: &[u8]) -> Option<LogPartition> {
        match &self.0 {
            Adapter::Kafka(log) => Some(log.select_key_partition(key)),
            Adapter::RocketMq(_) => None,
        }
    }

    /// Looks `key` up among the messages stored from `since` to `until`. Returns `None` on Kafka, which has no index.
    pub async fn query_index(
        &self,
        key: IndexKey<'_>,
        since: Option<Timestamp>,
        until: Option<Timestamp>,
    ) -> Option<IndexResult> {
        let Adapter::RocketMq(log) = &self.0 else { return None };
        let store_times =
            since.map_or(0, |time| time.as_millisecond())..=until.map_or(i64::MAX, |time| time.as_millisecond());
        Some(log.query_index(key, store_times).await)
    }

    /// Returns the RocketMQ messages with `id` that are in `topics` or are delayed. If there is any, the result also has
    /// those in the reader's own topic. It is empty on Kafka.
    pub async fn list_copies(&self, id: &str, topics: &[String]) -> Result<Vec<MessageCopy>> {
        match &self.0 {
            Adapter::Kafka(_) => Ok(Vec::new()),
            Adapter::RocketMq(log) => log.list_copies(id, topics).await,
        }
    }

    /// Starts to read `ranges`, which must be in distinct partitions. An `end` of `i64::MAX` follows the partition.
    pub fn read_ranges(&self, ranges: &[LogRange]) -> Result<LogStream> {
        let ranges = Vec::from_iter(ranges.iter().filter(|range| range.start < range.end).cloned());
        let mut partitions = BTreeSet::new();
        for LogRange { partition, start, .. } in &ranges {
            ensure!(partitions.insert(partition), "partition {partition} is requested more than once");
            ensure!(*start >= 0, "the start offset {start} of partition {partition} is negative");
        }
        match &self.0 {
            Adapter::Kafka(log) => log.read_ranges(&ranges),
            Adapter::RocketMq(log) => log.read_ranges(&ranges),
        }
    }
}

fn require_all_partitions<T>(results: PartitionResults<T>) -> Result<BTreeMap<LogPartition, T>> {
    let entries = results.into_iter().map(|(partition, result)| {
        let value = result.with_context(|| format!("partition {partition} is unavailable"))?;
        Ok((partition, value))
    });
    entries.collect()
}
