//! Looks up messages in the index of each master.

use std::ops::RangeInclusive;

use anyhow::{Context, Result};
use mqwarden_core::{
    log::{LogPartition, LogRecord},
    search::MessageCopy,
};
use mqwarden_rocketmq::StoredMessage;

use super::{incoming::IncomingMessage, log_reader::RocketMqLog, outgoing::derive_unique_key};
use crate::consumer::log_stream::{IndexKey, IndexResult};

/// Half of a broker's default `maxMsgsNumBatch`, which caps the result without notice.
const MAX_RESULT_COUNT: usize = 32;
/// The message that reaches this limit is the last one that is returned.
const MAX_RESULT_BYTES: usize = 4 << 20;
/// Holds a delayed message, such as a retry, until it is due. Its `REAL_TOPIC` property names the destination.
const SCHEDULE_TOPIC: &str = "SCHEDULE_TOPIC_XXXX";

impl RocketMqLog {
    pub async fn query_index(&self, key: IndexKey<'_>, store_times: RangeInclusive<i64>) -> IndexResult {
        let indexed_key = match key {
            // Each space-separated part of `KEYS` has its own entry.
            IndexKey::Key(key) => key.split(' ').find(|part| !part.is_empty()).unwrap_or(key).to_owned(),
            IndexKey::Id(id) => derive_unique_key(id).into_owned(),
        };
        let mut result = IndexResult::default();
        // The brokers are queried in turn, so that only one response is in memory.
        for broker_name in self.brokers.keys() {
            match self.query_master(broker_name, &self.consumer.topic, &indexed_key, store_times.clone()).await {
                Ok(messages) => self.append_matches(&mut result, broker_name, key, &messages),
                Err(error) => {
                    result.error = Some(error);
                    break;
                }
            }
        }
        result
    }

    pub async fn list_copies(&self, id: &str, topics: &[String]) -> Result<Vec<MessageCopy>> {
        let mut copies = Vec::new();
        for topic in topics {
            copies.extend(self.list_copies_in_topic(id, topic).await?);
        }
        copies.extend(self.list_copies_in_topic(id, SCHEDULE_TOPIC).await?);
        if !copies.is_empty() {
            copies.extend(self.list_copies_in_topic(id, &self.consumer.topic).await?);
        }
        Ok(copies)
    }

    async fn list_copies_in_topic(&self, id: &str, topic: &str) -> Result<Vec<MessageCopy>> {
        let indexed_key = derive_unique_key(id);
        let mut copies = Vec::new();
        for broker_name in self.brokers.keys() {
            for stored in self.query_master(broker_name, topic, &indexed_key, 0..=i64::MAX).await? {
                if stored.get_topic() != Some(topic.as_bytes())
                    || !IndexKey::Id(id).matches(&IncomingMessage::new(&stored))
                {
                    continue;
                }
                let real_topic = stored.get_property("REAL_TOPIC").filter(|_| topic == SCHEDULE_TOPIC);
                let partition =
                    LogPartition { broker: Some(broker_name.as_str().into()), index: stored.get_queue_id() };
                copies.push(MessageCopy {
                    topic: String::from_utf8_lossy(real_topic.unwrap_or(topic.as_bytes())).into_owned(),
                    position: real_topic.is_none().then_some((partition, stored.queue_offset)),
                    stored_at_ms: stored.stored_at,
                });
            }
        }
        Ok(copies)
    }

    async fn query_master(
        &self,
        broker_name: &str,
        topic: &str,
        indexed_key: &str,
        store_times: RangeInclusive<i64>,
    ) -> Result<Vec<StoredMessage>> {
        let address = self.brokers[broker_name].master_address.as_deref();
        let address = address.with_context(|| format!("the master of broker {broker_name} is down"))?;
        let broker = self.servers.connect(address).await?;
        let response = broker.query_index(topic, indexed_key, store_times, MAX_RESULT_COUNT).await;
        response.map_err(|error| self.servers.explain_error(error, "Sub on the topic").context(address.to_owned()))
    }

    fn append_matches(&self, result: &mut IndexResult, broker_name: &str, key: IndexKey, messages: &[StoredMessage]) {
        let topic = &self.consumer.topic;
        let mut byte_count: usize = result.records.iter().map(|record| record.message.estimate_size()).sum();
        result.is_truncated |= messages.len() >= MAX_RESULT_COUNT;
        for stored in messages.iter().filter(|stored| stored.get_topic() == Some(topic.as_bytes())) {
            let incoming = IncomingMessage::new(stored);
            if !key.matches(&incoming) {
                continue;
            }
            if byte_count >= MAX_RESULT_BYTES {
                result.is_truncated = true;
                return;
            }
            let message = incoming.into_message(topic);
            byte_count += message.estimate_size();
            let partition = LogPartition { broker: Some(broker_name.into()), index: stored.get_queue_id() };
            result.records.push(LogRecord { partition, offset: stored.queue_offset, message });
        }
    }
}
