//! A lossless JSON encoding of a message's metadata, for HTTP endpoints, commands and `dead show`.

use std::collections::HashSet;

use base64::{Engine, engine::general_purpose::STANDARD};
use mqwarden_core::message::{Header, HeaderType, Message, Text};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

/// One header. It has exactly one of `value`, `value_base64` and `value_json`, or none if its value is null.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct HeaderView {
    pub name: String,
    /// A value that is UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    /// A value that is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value_base64: Option<String>,
    /// The JSON text of a number, boolean, array or object.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value_json: Option<String>,
    /// For a typed AMQP header, the field as encoded on the wire: name, type tag and value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub amqp_base64: Option<String>,
}

/// The message attributes that `properties`, `key` and `body` cannot represent.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Metadata {
    /// Whether the payload is null, which differs from an empty payload.
    pub tombstone: bool,
    /// Every header, in order.
    pub headers: Vec<HeaderView>,
    /// The key, if it is not UTF-8.
    pub key_base64: Option<String>,
    /// The producer's timestamp, as Unix time in milliseconds.
    pub timestamp: Option<i64>,
    pub priority: Option<u8>,
    /// The time to live in a queue, in milliseconds.
    pub expiration: Option<u64>,
    /// RocketMQ's FIFO message group.
    pub message_group: Option<String>,
    /// The message group, if it is not UTF-8.
    pub message_group_base64: Option<String>,
}

/// Returns `text` in base64 if it is not UTF-8.
fn encode_if_binary(text: &Text) -> Option<String> {
    str::from_utf8(&text.0).is_err().then(|| STANDARD.encode(&text.0))
}

impl From<&Header> for HeaderView {
    fn from(header: &Header) -> Self {
        let mut view = Self { name: header.name.clone(), ..Self::default() };
        match (&header.value_type, str::from_utf8(&header.value.0)) {
            (HeaderType::Null, _) => {}
            (HeaderType::Json, Ok(text)) if serde_json::from_str::<&RawValue>(text).is_ok() => {
                view.value_json = Some(text.to_owned());
            }
            (_, Ok(text)) => view.value = Some(text.to_owned()),
            (_, Err(_)) => view.value_base64 = Some(STANDARD.encode(&header.value.0)),
        }
        if let HeaderType::Amqp(field) = &header.value_type {
            view.amqp_base64 = Some(STANDARD.encode(&field.0));
        }
        view
    }
}

impl From<&Message> for Metadata {
    fn from(message: &Message) -> Self {
        Self {
            tombstone: message.is_tombstone,
            headers: message.headers.iter().map(HeaderView::from).collect(),
            key_base64: message.key.as_ref().and_then(encode_if_binary),
            timestamp: message.timestamp,
            priority: message.priority,
            expiration: message.expiration,
            message_group: message.message_group.as_ref().map(|group| group.to_string_lossy().into_owned()),
            message_group_base64: message.message_group.as_ref().and_then(encode_if_binary),
        }
    }
}

/// Returns whether a JSON object of strings represents `headers` exactly: none is repeated, null, typed or binary.
pub fn is_string_map(headers: &[Header]) -> bool {
    let mut names = HashSet::new();
    headers.iter().all(|header| {
        header.value_type.is_untyped() && str::from_utf8(&header.value.0).is_ok() && names.insert(&header.name)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn headers_that_a_string_map_cannot_hold_are_listed_exactly() {
        let build_typed = |value: &str, value_type| Header { value_type, ..Header::new("typed", value.to_owned()) };
        let plain = Header::new("plain", "text".to_owned());
        let cases = [
            (plain.clone(), json!({"name": "plain", "value": "text"})),
            (Header::new("binary", Text(vec![0xff, 0].into())), json!({"name": "binary", "value_base64": "/wA="})),
            (build_typed("", HeaderType::Null), json!({"name": "typed"})),
            (
                build_typed("9007199254740993", HeaderType::Json),
                json!({"name": "typed", "value_json": "9007199254740993"}),
            ),
            (
                build_typed("true", HeaderType::Amqp(Text(b"\x05typedt\x01"[..].into()))),
                json!({"name": "typed", "value": "true", "amqp_base64": "BXR5cGVkdAE="}),
            ),
        ];
        assert!(is_string_map(std::slice::from_ref(&plain)));
        for (header, expected) in cases {
            assert_eq!(json!(HeaderView::from(&header)), expected);
            assert!(!is_string_map(&[plain.clone(), header]));
        }
    }
}
