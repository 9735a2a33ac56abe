//! One partition's encoded batch, and the classification of the leader's response.

use std::time::Instant;

use bytes::Bytes;
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use mqwarden_core::delivery::DeliveryResult;

use super::unconfirmed::{SharedRegistry, UnconfirmedBatch, compute_fingerprint};
use crate::kafka::{
    codes,
    encode::{OutgoingRecord, ProducerSequence, TimestampEncoding, encode_batch},
};

/// Below the default limits of Kafka and Event Hubs. A larger message is compressed.
pub const PORTABLE_REQUEST_BYTES: usize = 1_000_000;

#[derive(Clone)]
pub enum ProduceResult {
    Acked,
    /// The cause may be one record, or the size of the batch.
    RecordError(DeliveryResult),
    /// The error applies to any batch for the partition.
    PartitionError(DeliveryResult),
    LeaderMoved(String),
    /// The broker rejects the producer id or sequence.
    SequenceError(String),
    IdempotenceUnsupported(String),
    /// The leader did not respond.
    Unreachable(String),
}

pub fn classify_topic_error(topic: &str, code: i16) -> DeliveryResult {
    match code {
        codes::UNKNOWN_TOPIC => DeliveryResult::Failed(format!("topic {topic} does not exist; create it")),
        codes::TOPIC_DENIED => DeliveryResult::Failed(format!("this account needs Write on topic {topic}")),
        codes::INVALID_TOPIC | codes::POLICY_VIOLATION => {
            DeliveryResult::Failed(format!("topic {topic}: {}", codes::describe_error(code)))
        }
        _ => DeliveryResult::Deferred(format!("topic {topic}: {}", codes::describe_error(code))),
    }
}

/// Dropping a batch that the broker may have stored registers it for a resend, also when a publish is cancelled.
pub struct PartitionBatch<'a> {
    pub topic: &'a str,
    pub partition: i32,
    pub leader: i32,
    pub bytes: Bytes,
    pub producer: ProducerSequence,
    pub result: Option<ProduceResult>,
    /// The number of requests with this batch that may have been stored without an acknowledgement.
    pub unconfirmed_send_count: u32,
    /// Empty for a resend, whose bytes cannot change.
    records: Vec<OutgoingRecord<'a>>,
    is_compressed: bool,
    registry: Option<SharedRegistry>,
}

impl<'a> PartitionBatch<'a> {
    pub fn new(
        route: super::PartitionRoute<'a>,
        records: Vec<OutgoingRecord<'a>>,
        producer: ProducerSequence,
        registry: &SharedRegistry,
    ) -> Self {
        let mut batch = Self {
            topic: route.topic,
            partition: route.partition,
            leader: route.leader,
            bytes: Bytes::new(),
            producer,
            result: None,
            unconfirmed_send_count: 0,
            is_compressed: records.iter().any(|record| record.message.estimate_size() > PORTABLE_REQUEST_BYTES),
            records,
            registry: (producer != ProducerSequence::NON_IDEMPOTENT).then(|| registry.clone()),
        };
        batch.encode_records();
        batch
    }

    pub fn from_unconfirmed(batch: &'a UnconfirmedBatch, leader: i32) -> Self {
        Self {
            topic: &batch.topic,
            partition: batch.partition,
            leader,
            bytes: batch.bytes.clone(),
            producer: ProducerSequence::NON_IDEMPOTENT,
            result: None,
            unconfirmed_send_count: 1,
            records: Vec::new(),
            is_compressed: false,
            registry: None,
        }
    }

    pub fn record_count(&self) -> usize {
        self.records.len()
    }

    fn encode_records(&mut self) {
        self.bytes =
            encode_batch(&self.records, self.producer, jiff::Timestamp::now().as_millisecond(), self.is_compressed);
    }

    /// Sets `result`, or leaves it unset after re-encoding the batch in a form that the broker may accept.
    pub fn apply_response(&mut self, response: &PartitionProduceResponse) {
        let code = response.error_code;
        if is_rejected_before_append(code) {
            self.unconfirmed_send_count -= 1;
        }
        if code == codes::INVALID_TIMESTAMP && self.move_timestamps_to_headers(response) {
            self.encode_records();
        } else if matches!(code, codes::MESSAGE_TOO_LARGE | codes::RECORD_LIST_TOO_LARGE)
            && self.records.len() == 1
            && !self.is_compressed
        {
            self.is_compressed = true;
            self.encode_records();
        } else {
            self.result = Some(self.classify_response(response));
        }
    }

    /// Applies to the records that `response` lists, or to all if it lists none. Returns whether any has changed.
    fn move_timestamps_to_headers(&mut self, response: &PartitionProduceResponse) -> bool {
        let rejected_indexes =
            foldhash::HashSet::from_iter(response.record_errors.iter().map(|error| error.batch_index));
        let mut has_changed = false;
        for (index, record) in (0..).zip(&mut self.records) {
            if record.get_field_timestamp().is_some()
                && (rejected_indexes.is_empty() || rejected_indexes.contains(&index))
            {
                record.timestamp_encoding = TimestampEncoding::Header;
                has_changed = true;
            }
        }
        has_changed
    }

    fn classify_response(&self, response: &PartitionProduceResponse) -> ProduceResult {
        let topic = self.topic;
        let code = response.error_code;
        let describe_error = || {
            let detail = response.record_errors.iter().find_map(|error| error.batch_index_error_message.as_deref());
            format!("{}{}", codes::describe_error(code), detail.map(|detail| format!(": {detail}")).unwrap_or_default())
        };
        let is_resend = self.records.is_empty();
        match code {
            0 | codes::DUPLICATE_SEQUENCE => ProduceResult::Acked,
            // All remaining timestamp fields hold the current time, so this host's clock is the cause.
            codes::INVALID_TIMESTAMP if !is_resend => ProduceResult::PartitionError(DeliveryResult::Unavailable {
                reason: format!(
                    "topic {topic} rejects this host's current time; synchronize the clocks of this host and the brokers ({})",
                    codes::describe_error(code)
                ),
                retry_in: None,
            }),
            codes::CORRUPT_MESSAGE
            | codes::MESSAGE_TOO_LARGE
            | codes::RECORD_LIST_TOO_LARGE
            | codes::INVALID_TIMESTAMP
            | codes::UNSUPPORTED_COMPRESSION
            | codes::INVALID_RECORD => ProduceResult::RecordError(DeliveryResult::Rejected(describe_error())),
            // A broker that has just started, or has just lost the partition, reports an existing topic as unknown.
            codes::UNKNOWN_TOPIC | codes::NO_LEADER | codes::NOT_LEADER => {
                ProduceResult::LeaderMoved(format!("the leader of {topic}[{}] has moved", self.partition))
            }
            codes::OUT_OF_ORDER_SEQUENCE | codes::INVALID_PRODUCER_EPOCH | codes::UNKNOWN_PRODUCER_ID
                if self.producer.sequence != 0 =>
            {
                ProduceResult::SequenceError(format!("topic {topic}: {}", describe_error()))
            }
            // A broker that supports idempotence accepts sequence 0 of a new producer id.
            codes::OUT_OF_ORDER_SEQUENCE
            | codes::INVALID_PRODUCER_EPOCH
            | codes::UNKNOWN_PRODUCER_ID
            | codes::CLUSTER_DENIED
            | codes::UNSUPPORTED_VERSION
            | codes::UNSUPPORTED_FOR_MESSAGE_FORMAT => {
                ProduceResult::IdempotenceUnsupported(format!("topic {topic}: {}", describe_error()))
            }
            _ => ProduceResult::PartitionError(classify_topic_error(topic, code)),
        }
    }
}

/// Returns whether `code` proves that the request stored nothing. A leader can be deposed or time out after appending.
fn is_rejected_before_append(code: i16) -> bool {
    matches!(
        code,
        codes::CORRUPT_MESSAGE
            | codes::MESSAGE_TOO_LARGE
            | codes::INVALID_TOPIC
            | codes::RECORD_LIST_TOO_LARGE
            | codes::NOT_ENOUGH_REPLICAS
            | codes::TOPIC_DENIED
            | codes::INVALID_TIMESTAMP
            | codes::POLICY_VIOLATION
            | codes::UNSUPPORTED_COMPRESSION
            | codes::INVALID_RECORD
    )
}

impl Drop for PartitionBatch<'_> {
    fn drop(&mut self) {
        let can_resend = matches!(
            self.result,
            None | Some(
                ProduceResult::PartitionError(_) | ProduceResult::LeaderMoved(_) | ProduceResult::Unreachable(_)
            )
        );
        if let Some(registry) = self.registry.as_ref().filter(|_| can_resend && self.unconfirmed_send_count > 0) {
            let batch = UnconfirmedBatch {
                topic: self.topic.to_owned(),
                partition: self.partition,
                bytes: Bytes::copy_from_slice(&self.bytes),
                fingerprints: self.records.iter().map(|record| compute_fingerprint(record.message)).collect(),
                sent_at: Instant::now(),
            };
            registry.lock().insert(batch);
        }
    }
}
