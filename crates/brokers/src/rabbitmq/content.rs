//! Converts between `Message` and AMQP content. The topic maps to the exchange, and the tag to the routing key.

use anyhow::Result;
use bytes::{BufMut, Bytes};
use foldhash::{HashMap, HashSet};
use mqwarden_core::message::{
    GROUP_HEADER, Header, HeaderType, ID_HEADER, KEY_HEADER, Message, TIMESTAMP_HEADER, TYPE_HEADER, Text,
};

use super::{
    properties::{Properties, Property},
    table::{self, BYTES_TAG, Cursor, Field, MAX_SHORT_STRING_BYTES, STRING_TAG, VOID_TAG},
};

/// Properties that `Message` has no field for, and the headers that carry them.
const PROPERTY_HEADERS: [(&str, Property); 6] = [
    ("content-encoding", Property::ContentEncoding),
    ("amqp-correlation-id", Property::CorrelationId),
    ("amqp-reply-to", Property::ReplyTo),
    ("amqp-type", Property::Type),
    ("amqp-app-id", Property::AppId),
    ("amqp-cluster-id", Property::ClusterId),
];
/// These carry a value that the corresponding field of `Message` cannot hold, such as one that is not UTF-8.
const ROUTING_KEY_HEADER: &str = "amqp-routing-key";
const MESSAGE_ID_HEADER: &str = "amqp-message-id";
const CONTENT_TYPE_HEADER: &str = "amqp-content-type";
const RAW_TIMESTAMP_HEADER: &str = "amqp-timestamp";
/// It stays a header: RabbitMQ rejects a `user_id` property that differs from the publisher's login.
const USER_ID_HEADER: &str = "amqp-user-id";

const PERSISTENT: &[u8] = &[2];

/// Returns whether RabbitMQ interprets or writes the header `name` itself.
pub fn is_reserved(name: &str) -> bool {
    matches!(name, "CC" | "BCC" | "x-death" | "x-delivery-count" | "x-acquired-count" | "x-stream-offset")
        || ["x-first-death-", "x-last-death-"].iter().any(|prefix| name.starts_with(prefix))
}

/// Whether `encode_properties` turns an untyped header called `name` into a property or the routing key.
fn is_property_header(name: &str) -> bool {
    [ROUTING_KEY_HEADER, MESSAGE_ID_HEADER, CONTENT_TYPE_HEADER, RAW_TIMESTAMP_HEADER].contains(&name)
        || PROPERTY_HEADERS.iter().any(|(header_name, _)| *header_name == name)
}

fn create_header(name: &str, value: &[u8]) -> Header {
    Header::new(name, Text(Bytes::copy_from_slice(value)))
}

pub struct DecodedMessage {
    pub message: Message,
    /// How many earlier deliveries a quorum queue has counted toward its delivery limit.
    pub delivery_count: u64,
}

/// A message without an id gets a random id on each delivery, since identical messages cannot be distinguished.
pub fn decode_message(queue: &str, routing_key: &[u8], properties: &[u8], payload: Bytes) -> DecodedMessage {
    let tag = (!routing_key.is_empty()).then(|| String::from_utf8_lossy(routing_key).into_owned());
    let message = Message { topic: queue.to_owned(), tag, payload, ..Message::default() };
    let mut decoded = DecodedMessage { message, delivery_count: 0 };
    if std::str::from_utf8(routing_key).is_err() {
        decoded.message.headers.push(create_header(ROUTING_KEY_HEADER, routing_key));
    }
    if let Err(error) = decoded.apply_properties(properties) {
        decoded.message.decode_error = Some(format!("cannot decode the AMQP properties: {error:#}"));
    }
    if decoded.message.id.is_empty() {
        decoded.message.id = format!("{:X}", uuid::Uuid::new_v4().simple());
    }
    decoded
}

impl DecodedMessage {
    fn apply_properties(&mut self, encoded: &[u8]) -> Result<()> {
        let properties = Properties::decode(encoded)?;
        let message = &mut self.message;
        for (name, property) in PROPERTY_HEADERS.into_iter().chain([(USER_ID_HEADER, Property::UserId)]) {
            message.headers.extend(properties.get(property).map(|value| create_header(name, value)));
        }
        let message_id = properties.get(Property::MessageId).unwrap_or_default();
        message.id = std::str::from_utf8(message_id).map_or_else(|_| hex::encode_upper(message_id), str::to_owned);
        if let Some(content_type) = properties.get(Property::ContentType) {
            match std::str::from_utf8(content_type) {
                Ok(text) if !text.is_empty() => message.content_type = Some(text.to_owned()),
                _ => message.headers.push(create_header(CONTENT_TYPE_HEADER, content_type)),
            }
        }
        if let Some(timestamp) = properties.get(Property::Timestamp) {
            let seconds = Cursor(timestamp).read_u64()?;
            message.timestamp = i64::try_from(seconds).ok().and_then(|seconds| seconds.checked_mul(1000));
            if message.timestamp.is_none() {
                message.headers.push(Header::new(RAW_TIMESTAMP_HEADER, seconds.to_string()));
            }
        }
        message.priority = properties.get(Property::Priority).and_then(|bytes| bytes.first().copied());
        message.expiration = properties.get(Property::Expiration).and_then(parse_u64);

        let mut cursor = Cursor(properties.get(Property::Headers).unwrap_or_default());
        let mut seen_names = HashSet::default();
        while let Some(field) = cursor.read_field()? {
            let is_repeated = !seen_names.insert(field.name);
            self.apply_field(&field, is_repeated)?;
        }
        if !message_id.is_empty() && message_id != self.message.id.as_bytes() {
            self.message.headers.push(create_header(MESSAGE_ID_HEADER, message_id));
        }
        Ok(())
    }

    fn apply_field(&mut self, field: &Field, is_repeated: bool) -> Result<()> {
        let name = String::from_utf8_lossy(field.name);
        if name == "x-delivery-count" {
            self.delivery_count = field.value.to_json()?.as_u64().unwrap_or_default();
        }
        if is_reserved(&name) {
            return Ok(());
        }
        let tag = field.value.tag;
        let value = match tag {
            STRING_TAG | BYTES_TAG | VOID_TAG => Bytes::copy_from_slice(field.value.bytes),
            _ => field.value.to_json()?.to_string().into(),
        };
        let message = &mut self.message;
        let is_ordinary_name =
            name.as_bytes() == field.name && !is_repeated && !is_property_header(&name) && name != TYPE_HEADER;
        let is_untyped = is_ordinary_name && tag == table::get_untyped_tag(&value);
        if is_untyped || (name.starts_with("mqwarden-") && tag != VOID_TAG) {
            message.apply_header(&name, value);
            return Ok(());
        }
        if name == TYPE_HEADER && tag == STRING_TAG {
            message.content_type.get_or_insert_with(|| String::from_utf8_lossy(&value).into_owned());
        }
        let value_type = if is_ordinary_name && tag == VOID_TAG {
            HeaderType::Null
        } else {
            HeaderType::Amqp(Text(Bytes::copy_from_slice(field.encoded)))
        };
        message.headers.push(Header { name: name.into_owned(), value: Text(value), value_type });
        Ok(())
    }
}

fn parse_u64(bytes: &[u8]) -> Option<u64> {
    std::str::from_utf8(bytes).ok()?.parse().ok()
}

fn has_wire_encoding(header: &Header) -> bool {
    matches!(header.value_type, HeaderType::Amqp(_))
}

/// Returns the value of the header `name`, if it can be written as a property or as the routing key.
fn find_property_header<'a>(message: &'a Message, name: &str) -> Option<&'a [u8]> {
    let header = message.headers.iter().rfind(|header| header.name == name && !has_wire_encoding(header))?;
    let value = &header.value.0[..];
    let is_usable = match name {
        // A route's `routing_key` replaces the tag, and then the original stays a header.
        ROUTING_KEY_HEADER => message.tag.as_deref() == Some(&*String::from_utf8_lossy(value)),
        RAW_TIMESTAMP_HEADER => parse_u64(value).is_some(),
        _ => header.value_type != HeaderType::Null,
    };
    (is_usable && value.len() <= MAX_SHORT_STRING_BYTES).then_some(value)
}

pub fn get_routing_key(message: &Message) -> &[u8] {
    find_property_header(message, ROUTING_KEY_HEADER).unwrap_or(message.tag.as_deref().unwrap_or_default().as_bytes())
}

pub fn find_validation_error(message: &Message) -> Option<String> {
    let lengths = [
        ("topic", message.topic.len()),
        ("tag", get_routing_key(message).len()),
        ("content type", message.content_type.as_ref().map_or(0, String::len)),
    ];
    let headers = message.headers.iter().filter(|header| !has_wire_encoding(header));
    let mut lengths = lengths.into_iter().chain(headers.map(|header| ("header name", header.name.len())));
    let (part, length) = lengths.find(|(_, length)| *length > MAX_SHORT_STRING_BYTES)?;
    Some(format!("the {part} has {length} bytes, and RabbitMQ's limit is {MAX_SHORT_STRING_BYTES} bytes"))
}

fn encode_headers(message: &Message) -> Result<Vec<u8>> {
    let mut output = Vec::with_capacity(256);
    // Names in a table should be unique, so the last value wins unless the source was such a table itself.
    let iter_indexed = || message.headers.iter().enumerate();
    let last_indexes: HashMap<&str, usize> = iter_indexed()
        .filter(|(_, header)| !has_wire_encoding(header))
        .map(|(index, header)| (header.name.as_str(), index))
        .collect();
    for (index, header) in iter_indexed() {
        if let HeaderType::Amqp(encoded) = &header.value_type {
            output.put_slice(&encoded.0);
            continue;
        }
        let is_property = is_property_header(&header.name) && find_property_header(message, &header.name).is_some();
        if is_property || last_indexes[header.name.as_str()] != index {
            continue;
        }
        table::write_short_string(&mut output, header.name.as_bytes())?;
        match header.value_type {
            HeaderType::Null => output.put_u8(VOID_TAG),
            HeaderType::Json if let Ok(value) = serde_json::from_slice(&header.value.0) => {
                table::write_json_value(&mut output, &value)?;
            }
            _ => table::write_untyped_value(&mut output, &header.value.0)?,
        }
    }
    // The timestamp property holds whole seconds since 1970.
    let needs_timestamp_header = message.timestamp.is_some_and(|millis| millis < 0 || millis % 1000 != 0);
    let field_headers: &[&str] = if needs_timestamp_header {
        &[KEY_HEADER, GROUP_HEADER, TIMESTAMP_HEADER]
    } else {
        &[KEY_HEADER, GROUP_HEADER]
    };
    let mut result = Ok(());
    message.visit_field_headers(field_headers, |name, value| {
        if result.is_ok() {
            result = table::write_short_string(&mut output, name.as_bytes())
                .and_then(|()| table::write_untyped_value(&mut output, value));
        }
    });
    result.map(|()| output)
}

/// Encodes the properties of `message`. One that has no timestamp gets `now_seconds`.
pub fn encode_properties(message: &Message, now_seconds: u64) -> Result<Vec<u8>> {
    let headers = encode_headers(message)?;
    let seconds = find_property_header(message, RAW_TIMESTAMP_HEADER)
        .and_then(parse_u64)
        .or(message.timestamp.map(|millis| u64::try_from(millis / 1000).unwrap_or_default()));
    let timestamp = seconds.unwrap_or(now_seconds).to_be_bytes();
    let expiration = message.expiration.map(|millis| millis.to_string());
    let truncated_id = &message.id.as_bytes()[..message.id.floor_char_boundary(MAX_SHORT_STRING_BYTES)];
    let content_type = message.content_type.as_ref().map(String::as_bytes);

    let mut properties = Properties::default();
    for (name, property) in PROPERTY_HEADERS {
        properties.set(property, find_property_header(message, name));
    }
    properties.set(Property::ContentType, find_property_header(message, CONTENT_TYPE_HEADER).or(content_type));
    properties.set(Property::MessageId, find_property_header(message, MESSAGE_ID_HEADER).or(Some(truncated_id)));
    properties.set(Property::Headers, Some(&headers));
    properties.set(Property::DeliveryMode, Some(PERSISTENT));
    properties.set(Property::Priority, message.priority.as_ref().map(std::slice::from_ref));
    properties.set(Property::Expiration, expiration.as_ref().map(String::as_bytes));
    properties.set(Property::Timestamp, Some(&timestamp));
    properties.encode()
}

/// Returns the `Message::id` in properties that `encode_properties` wrote.
pub fn find_message_id(encoded: &[u8]) -> Option<String> {
    let mut cursor = Cursor(Properties::decode(encoded).ok()?.get(Property::Headers)?);
    let fields = std::iter::from_fn(|| cursor.read_field().ok().flatten());
    let field = fields.filter(|field| field.name == ID_HEADER.as_bytes()).last()?;
    Some(String::from_utf8_lossy(field.value.bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn generate_field() -> impl Strategy<Value = Vec<u8>> {
        let name = prop_oneof![vec(any::<u8>(), 4..8), Just(b"repeated".to_vec()), Just(b"amqp-type".to_vec())];
        let fixed_types = vec![(VOID_TAG, 0), (b't', 1), (b's', 2), (b'I', 4), (b'f', 4), (b'D', 5), (b'L', 8)];
        let fixed = (prop::sample::select(fixed_types), any::<[u8; 8]>())
            .prop_map(|((tag, length), bytes)| [&[tag][..], &bytes[..length]].concat());
        let variable = (prop::sample::select(vec![STRING_TAG, BYTES_TAG]), vec(any::<u8>(), 0..3))
            .prop_map(|(tag, bytes)| [&[tag, 0, 0, 0, bytes.len() as u8][..], &bytes].concat());
        (name, prop_oneof![fixed, variable]).prop_map(|(name, value)| [&[name.len() as u8][..], &name, &value].concat())
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn properties_and_headers_round_trip_through_the_stored_form(
            fields in vec(generate_field(), 0..6),
            strings in vec(vec(any::<u8>(), 1..4), 5),
            timestamp in prop_oneof![0..2_000_000_000u64, any::<u64>()],
            priority in any::<[u8; 1]>(),
        ) {
            let headers = fields.concat();
            let timestamp = timestamp.to_be_bytes();
            let mut expected = Properties::default();
            let string_properties = [Property::ContentType, Property::CorrelationId, Property::MessageId, Property::Type];
            for (property, value) in string_properties.into_iter().zip(&strings) {
                expected.set(property, Some(value));
            }
            expected.set(Property::Headers, Some(&headers));
            expected.set(Property::DeliveryMode, Some(PERSISTENT));
            expected.set(Property::Priority, Some(&priority));
            expected.set(Property::Expiration, Some(b"60000"));
            expected.set(Property::Timestamp, Some(&timestamp));
            let routing_key = &strings[4][..];

            let message = decode_message("queue", routing_key, &expected.encode().unwrap(), Bytes::new()).message;
            let message: Message = serde_json::from_str(&serde_json::to_string(&message).unwrap()).unwrap();
            let encoded = encode_properties(&message, 0).unwrap();
            let mut actual = Properties::decode(&encoded).unwrap();
            // The id header follows the original ones.
            actual.set(Property::Headers, actual.get(Property::Headers).map(|all| &all[..headers.len()]));
            prop_assert_eq!(actual, expected);
            prop_assert_eq!(get_routing_key(&message), routing_key);
            prop_assert_eq!(find_message_id(&encoded), Some(message.id));
        }
    }

    #[test]
    fn millisecond_timestamp_and_a_message_group_round_trip() {
        let message = Message {
            id: "id".into(),
            topic: "queue".into(),
            timestamp: Some(1_700_000_000_123),
            message_group: Some("group".to_owned().into()),
            ..Message::default()
        };
        let encoded = encode_properties(&message, 0).unwrap();
        assert_eq!(decode_message("queue", b"", &encoded, Bytes::new()).message, message);
    }

    #[test]
    fn truncated_properties_mark_only_that_message() {
        let message = decode_message("queue", b"", &[0x20, 0, 0], Bytes::from_static(b"body")).message;
        assert!(message.decode_error.is_some() && !message.id.is_empty() && message.payload == "body");
    }
}
