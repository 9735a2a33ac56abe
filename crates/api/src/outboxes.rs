//! Sending messages to an outbox, and finding them.

use serde::{
    Deserialize, Serialize,
    de::{IgnoredAny, SeqAccess, Visitor},
};
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};

pub const MAX_BATCH_MESSAGES: usize = 1000;

/// The attributes of a message whose payload is the request body.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct SendQuery {
    /// On RabbitMQ, the exchange.
    pub topic: Option<String>,
    pub key: Option<String>,
    /// On RabbitMQ, the routing key.
    pub tag: Option<String>,
    /// The message headers, as a JSON object.
    pub headers: Option<String>,
    /// The delivery delay, such as `30m`.
    pub delay: Option<String>,
    /// The earliest delivery time, such as `2027-01-05T01:00:00Z`.
    pub deliver_at: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Sent)]
pub struct SendResponse {
    pub id: String,
    /// Whether the `Idempotency-Key` was already used, in which case nothing new was stored.
    pub repeated: bool,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = Batch)]
pub struct BatchRequest {
    #[serde(deserialize_with = "deserialize_batch")]
    pub messages: Vec<MessageInput>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Accepted)]
pub struct BatchResponse {
    /// The id of each message, in request order.
    pub ids: Vec<String>,
    /// Whether the `Idempotency-Key` was already used, in which case nothing new was stored.
    pub repeated: bool,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct MessageQuery {
    /// A message id, or the id of a row in a mapped table.
    pub id: Option<String>,
    pub key: Option<String>,
}

/// A message as JSON: an item of a batch, or a line of a file.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(as = Line)]
pub struct MessageInput {
    /// Accepted because `tail` prints it, and ignored: every sent message gets a new id.
    pub id: Option<String>,
    pub topic: Option<String>,
    #[serde(deserialize_with = "deserialize_scalar")]
    pub key: Option<String>,
    pub tag: Option<String>,
    pub content_type: Option<String>,
    /// Also known as `headers`.
    #[serde(alias = "headers")]
    #[schema(value_type = Option<Object>)]
    pub properties: Option<Box<RawValue>>,
    /// The payload: a string, or any other JSON value, which is sent verbatim. `payload` is an alias.
    #[serde(alias = "payload")]
    #[schema(value_type = Option<String>)]
    pub body: Option<Box<RawValue>>,
    /// A binary payload. It replaces `body`.
    pub body_base64: Option<String>,
    /// The earliest delivery time, with its UTC offset.
    pub deliver_at: Option<String>,
    /// The earliest delivery time, as a duration from now.
    pub delay: Option<String>,
    // `tail`, `find` and `group peek` print these fields, which describe where and when the original was stored. They
    // are ignored, because a sent message is a new message.
    #[serde(skip_serializing)]
    pub broker: IgnoredAny,
    #[serde(skip_serializing)]
    pub partition: IgnoredAny,
    #[serde(skip_serializing)]
    pub offset: IgnoredAny,
    #[serde(skip_serializing)]
    pub timestamp: IgnoredAny,
    #[serde(skip_serializing)]
    pub groups: IgnoredAny,
}

/// Returns the decoded value of a JSON string, or the source text of any other JSON value.
pub fn decode_text(raw: &RawValue) -> Result<String, serde_json::Error> {
    if raw.get().starts_with('"') { serde_json::from_str(raw.get()) } else { Ok(raw.get().to_owned()) }
}

fn deserialize_scalar<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    Option::<Box<RawValue>>::deserialize(deserializer)?
        .map(|raw| decode_text(&raw).map_err(serde::de::Error::custom))
        .transpose()
}

/// Deserializes at most `MAX_BATCH_MESSAGES + 1` messages, which is enough to reject an oversized batch, and skips the
/// rest. This bounds memory, because a decoded message is far larger than `{}`.
fn deserialize_batch<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<MessageInput>, D::Error> {
    struct BatchVisitor;

    impl<'de> Visitor<'de> for BatchVisitor {
        type Value = Vec<MessageInput>;

        fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
            formatter.write_str("a list of messages")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<Vec<MessageInput>, A::Error> {
            let mut messages = Vec::new();
            while messages.len() <= MAX_BATCH_MESSAGES {
                let Some(message) = sequence.next_element()? else { return Ok(messages) };
                messages.push(message);
            }
            IgnoredAny.visit_seq(sequence)?;
            Ok(messages)
        }
    }

    deserializer.deserialize_seq(BatchVisitor)
}

impl MessageInput {
    /// Parses one line of a JSON Lines file. Returns `None` for a blank line.
    pub fn parse_line(line: &[u8]) -> Result<Option<Self>, String> {
        let line =
            str::from_utf8(line).map_err(|error| format!("the line is not UTF-8 ({error}); save the file as UTF-8"))?;
        let line = line.trim_start_matches('\u{feff}').trim().trim_end_matches(',');
        let advice = r#"expected one JSON object on each line, such as {"key":"k","body":"text"}"#;
        match line {
            "" => Ok(None),
            _ if !line.starts_with('{') => Err(advice.into()),
            _ => serde_json::from_str(line)
                .map(Some)
                .map_err(|error| format!("{}; {advice}", error.to_string().replace(" at line 1", " at"))),
        }
    }
}
