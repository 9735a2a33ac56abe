//! Converts a message from its JSON form, a line of a file or an item of a batch, to one that an outbox can store.

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use jiff::Timestamp;
use mqwarden_api::outboxes::{MessageInput, decode_text};
use mqwarden_config::parse::{ParseError, parse_duration, parse_timestamp};
use mqwarden_core::{
    message::Message,
    records::{NewMessage, parse_headers},
};

/// Longer JSON exceeds the limit on headers however it is escaped, so it is rejected before it is decoded.
const MAX_PROPERTIES_JSON_BYTES: usize = 400_000;

#[derive(Debug, thiserror::Error)]
pub enum InputError {
    #[error("body is not valid text: {0}")]
    InvalidBody(serde_json::Error),
    #[error("body_base64 is not base64")]
    InvalidBase64,
    #[error("the message must have either a body or a body_base64")]
    AmbiguousBody,
    #[error("the message may have either a delay or a deliver_at, not both")]
    AmbiguousDeliveryTime,
    #[error(transparent)]
    InvalidDeliveryTime(#[from] ParseError),
    #[error("the properties are too large: the limit on headers is 60,000 bytes")]
    HeadersTooLarge,
    #[error("{0}")]
    InvalidHeaders(String),
}

/// `payload` overrides the body in `input`, for a request whose body is the payload. A `delay` is relative to `now`.
pub fn convert_input(input: MessageInput, payload: Option<Bytes>, now: Timestamp) -> Result<NewMessage, InputError> {
    let payload = match (payload, input.body, input.body_base64) {
        (Some(payload), ..) => payload,
        (_, Some(body), None) => decode_text(&body).map_err(InputError::InvalidBody)?.into(),
        (_, None, Some(encoded)) => STANDARD.decode(encoded).map_err(|_| InputError::InvalidBase64)?.into(),
        _ => return Err(InputError::AmbiguousBody),
    };
    let omit_empty = |text: Option<String>| text.filter(|text| !text.is_empty());
    let deliver_at = match (omit_empty(input.deliver_at), omit_empty(input.delay)) {
        (None, None) => None,
        (Some(time), None) => Some(parse_timestamp(&time, None)?),
        (None, Some(delay)) => Some(now + parse_duration(&delay)?),
        _ => return Err(InputError::AmbiguousDeliveryTime),
    };
    let mut message = Message {
        topic: input.topic.unwrap_or_default(),
        key: omit_empty(input.key).map(Into::into),
        tag: omit_empty(input.tag),
        content_type: omit_empty(input.content_type),
        payload,
        ..Message::default()
    };
    if input.properties.as_ref().is_some_and(|json| json.get().len() > MAX_PROPERTIES_JSON_BYTES) {
        return Err(InputError::HeadersTooLarge);
    }
    parse_headers(&mut message, input.properties.map(|json| json.get().to_owned()));
    match message.decode_error.take() {
        Some(reason) => Err(InputError::InvalidHeaders(reason)),
        None => Ok(NewMessage { message, deliver_at: deliver_at.filter(|time| *time > now) }),
    }
}
