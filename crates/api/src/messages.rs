//! The JSON form of a message that was read from a broker.

use mqwarden_core::{log::LogRecord, message::Message, records::format_headers};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::dead_letters::MessageContents;

/// A printed message. `filter test` and `send --file` read the same format.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct MessageLine {
    pub id: String,
    pub topic: String,
    /// The RocketMQ broker that holds `partition`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub broker: Option<String>,
    /// Null on RabbitMQ, as is `offset`.
    pub partition: Option<i32>,
    pub offset: Option<i64>,
    /// The producer's timestamp, as Unix time in milliseconds.
    pub timestamp: Option<i64>,
    pub key: Option<String>,
    pub tag: Option<String>,
    pub content_type: Option<String>,
    #[schema(value_type = Object)]
    pub properties: serde_json::Map<String, serde_json::Value>,
    /// The payload, if it is valid UTF-8. Otherwise `body_base64` is set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub body: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub body_base64: Option<String>,
}

impl From<&Message> for MessageLine {
    fn from(message: &Message) -> Self {
        let MessageContents { content_type, body, body_base64, .. } = MessageContents::from(message);
        Self {
            id: message.id.clone(),
            topic: message.topic.clone(),
            broker: None,
            partition: None,
            offset: None,
            timestamp: message.timestamp,
            key: message.key.as_ref().map(|key| key.to_string_lossy().into_owned()),
            tag: message.tag.clone(),
            content_type,
            properties: format_headers(&message.headers),
            body,
            body_base64,
        }
    }
}

impl From<&LogRecord> for MessageLine {
    fn from(record: &LogRecord) -> Self {
        Self {
            broker: record.partition.broker.as_deref().map(str::to_owned),
            partition: Some(record.partition.index),
            offset: Some(record.offset),
            ..Self::from(&record.message)
        }
    }
}
