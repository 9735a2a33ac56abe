//! Messages that are submitted to an outbox, and the JSON form of their headers.

use jiff::Timestamp;
use serde_json::{Map, Value};

use crate::message::{Header, HeaderType, Message, RESERVED_HEADERS};

pub struct NewMessage {
    pub message: Message,
    pub deliver_at: Option<Timestamp>,
}

/// Parses the `headers` column into `message`. Invalid `json` marks the message as undeliverable, and is preserved in
/// a header named `headers` for diagnosis.
pub fn parse_headers(message: &mut Message, json: Option<String>) {
    let Some(json) = json else { return };
    match parse_header_object(&json) {
        Ok(headers) => message.headers.extend(headers),
        Err(error_message) => {
            message.decode_error = Some(error_message);
            message.headers = vec![Header::new("headers", json)];
        }
    }
}

fn parse_header_object(json: &str) -> Result<Vec<Header>, String> {
    let object = serde_json::from_str::<Option<Map<String, Value>>>(json)
        .map_err(|_| "the message's headers are not a JSON object")?
        .unwrap_or_default();
    if let Some(name) = RESERVED_HEADERS.iter().find(|name| object.contains_key(**name)) {
        return Err(format!("mqwarden writes the header {name} itself; use another header name"));
    }
    Ok(object.into_iter().map(|(name, value)| parse_header(name, value)).collect())
}

fn parse_header(name: String, value: Value) -> Header {
    match value {
        Value::String(text) => Header::new(name, text),
        Value::Null => Header { name, value_type: HeaderType::Null, ..Header::default() },
        other => Header { name, value: other.to_string().into(), value_type: HeaderType::Json },
    }
}

/// Converts `headers` to the JSON object that `parse_headers` reads.
pub fn format_headers(headers: &[Header]) -> Map<String, Value> {
    let format_value = |header: &Header| match header.value_type {
        HeaderType::Null => Value::Null,
        HeaderType::Json if let Ok(value) = serde_json::from_slice(&header.value.0) => value,
        _ => header.value.to_string_lossy().into(),
    };
    headers.iter().map(|header| (header.name.clone(), format_value(header))).collect()
}
