//! The messages that a skip has stored as dead letters of a consumer group.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Name, log::LogPartition, message::Message};

/// The string forms are stored, and are returned by the API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::EnumString, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum SkipState {
    /// The message is stored, and the skip has not finished. The group may still receive the message.
    Pending,
    /// The skip has moved the group past the message.
    Skipped,
    /// The group is past the message, but the skip did not observe its own move. A consumer may have processed it.
    Unconfirmed,
}

impl SkipState {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// Where a group was when one of its messages was skipped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum SkipPosition {
    /// A Kafka partition or a RocketMQ queue.
    Log {
        partition: LogPartition,
        /// The offset of the message.
        offset: i64,
        /// The group's commit before the skip.
        from: i64,
        /// The offset to which the skip moves the group. It is past every message of the skip.
        to: i64,
    },
    /// A RabbitMQ queue.
    Queue {
        /// The hung consumer, as `HOST:PORT/CHANNEL`. `None` if the queue had no consumer.
        consumer: Option<String>,
        /// The number of messages that `consumer`, or else all consumers of the queue, had acknowledged.
        acknowledged_count: i64,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SkippedMessage {
    /// The row id, which `dead show`, `dead retry` and `dead drop` accept. It is 0 until the message is stored.
    #[serde(default)]
    pub number: i64,
    /// The cluster's name in the config. For a cluster that flags describe, `KIND@ID`.
    pub cluster: Name,
    /// The consumer group, or the RabbitMQ queue as a scan names it.
    pub group: Name,
    /// The topic or the queue from which the message was read. On RocketMQ it can be `%RETRY%group`.
    pub topic: Name,
    pub position: SkipPosition,
    /// Equal for two reads of one message. On RabbitMQ it is also equal for two identical messages.
    pub fingerprint: i64,
    pub state: SkipState,
    pub skipped_at: Timestamp,
    /// The account, the local user or the rule that requested the skip.
    pub actor: String,
    /// The payload size in bytes.
    pub size: u64,
    /// Its `payload` is not serialized, and is loaded only by a lookup by `number`.
    pub message: Message,
}

/// The position of a skipped message in a topic. It has no message content, and outlasts a retry or a drop.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SkipRecord {
    pub group: Name,
    pub topic: Name,
    pub partition: LogPartition,
    pub offset: i64,
    pub is_dropped: bool,
}

impl SkippedMessage {
    /// Returns `None` on RabbitMQ, whose messages have no position.
    pub fn to_skip_record(&self, is_dropped: bool) -> Option<SkipRecord> {
        let (partition, offset) = self.get_log_position()?;
        Some(SkipRecord {
            group: self.group.clone(),
            topic: self.topic.clone(),
            partition: partition.clone(),
            offset,
            is_dropped,
        })
    }

    /// Returns the partition and the offset of the message, or `None` on RabbitMQ.
    pub fn get_log_position(&self) -> Option<(&LogPartition, i64)> {
        match &self.position {
            SkipPosition::Log { partition, offset, .. } => Some((partition, *offset)),
            SkipPosition::Queue { .. } => None,
        }
    }
}

/// Selects skipped messages. A field that is `None` selects all.
#[derive(Clone, Copy, Debug, Default)]
pub struct SkippedFilter<'a> {
    pub cluster: Option<&'a str>,
    pub group: Option<&'a str>,
    pub state: Option<SkipState>,
    /// Equal to the whole of `Message::key`.
    pub key: Option<&'a [u8]>,
    pub message_id: Option<&'a str>,
    /// Only messages with a greater `number`.
    pub after_number: Option<i64>,
}

/// The skipped messages of one group, in every state.
#[derive(Clone, Debug, PartialEq)]
pub struct SkippedSummary {
    pub count: u64,
    /// The message with the greatest `number`, without its payload. It names the cluster and the group.
    pub newest: SkippedMessage,
}
