//! The JSON of a batch's request and response. docs/endpoints.md is the reference.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use json_escape_simd::escape_into;
use mqwarden_api::metadata::HeaderView;
use mqwarden_core::message::Message;
use serde::{Deserialize, Serialize, ser::SerializeMap};

use super::status::Response;
use crate::sinks::metadata::{collect_properties, list_exact_headers};

const BODY_PREFIX: &[u8] = br#"{"messages":["#;
const BODY_SUFFIX: &[u8] = b"]}";
const GZIP_PREFIX: &[u8] = &[0x1f, 0x8b];
const MULTI_STATUS: u16 = 207;

/// Every field of a message except its body, which `write_message` appends.
#[derive(Serialize)]
struct MessageEntry<'a> {
    id: &'a str,
    attempt: u32,
    topic: &'a str,
    #[serde(flatten)]
    key: BinaryField<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tag: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sequence: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timestamp: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    priority: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    expiration: Option<u64>,
    #[serde(flatten)]
    message_group: BinaryField<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content_type: Option<&'a str>,
    properties: BTreeMap<&'a str, Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    headers: Option<Vec<HeaderView>>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    tombstone: bool,
}

/// Serialized as `NAME` if `value` is UTF-8, and otherwise as `NAME_base64`.
struct BinaryField<'a> {
    name: &'static str,
    value: Option<&'a [u8]>,
}

impl Serialize for BinaryField<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        if let Some(bytes) = self.value {
            match str::from_utf8(bytes) {
                Ok(text) => map.serialize_entry(self.name, text)?,
                Err(_) => map.serialize_entry(&format!("{}_base64", self.name), &STANDARD.encode(bytes))?,
            }
        }
        map.end()
    }
}

impl<'a> MessageEntry<'a> {
    fn new(message: &'a Message, attempt: u32) -> Self {
        let message_group = message.message_group.as_ref().map(|group| &group.0[..]);
        Self {
            id: &message.id,
            attempt,
            topic: &message.topic,
            key: BinaryField { name: "key", value: message.key.as_ref().map(|key| &key.0[..]) },
            tag: message.tag.as_deref(),
            sequence: message.sequence,
            timestamp: message.timestamp,
            priority: message.priority,
            expiration: message.expiration,
            message_group: BinaryField { name: "message_group", value: message_group },
            content_type: message.content_type.as_deref(),
            properties: collect_properties(message),
            headers: list_exact_headers(message),
            tombstone: message.is_tombstone,
        }
    }
}

/// Appends `message` to `output` as a JSON object. The body bypasses serde_json, whose escaping is several times slower.
fn write_message(output: &mut Vec<u8>, message: &Message, attempt: u32) {
    serde_json::to_writer(&mut *output, &MessageEntry::new(message, attempt))
        .expect("a message must serialize as JSON");
    if message.is_tombstone {
        return;
    }
    // Removes the closing brace.
    output.pop();
    match str::from_utf8(&message.payload) {
        Ok(text) => {
            output.extend_from_slice(br#","body":"#);
            escape_into(text, output);
        }
        Err(_) => {
            output.extend_from_slice(br#","body_base64":"#);
            escape_into(STANDARD.encode(&message.payload), output);
        }
    }
    output.push(b'}');
}

/// Builds the body of one request.
pub struct BodyEncoder {
    bytes: Vec<u8>,
    max_bytes: usize,
}

impl BodyEncoder {
    pub fn new(max_bytes: usize, expected_bytes: usize) -> Self {
        let mut bytes = Vec::with_capacity(expected_bytes.min(max_bytes));
        bytes.extend_from_slice(BODY_PREFIX);
        Self { bytes, max_bytes }
    }

    /// Returns false, and adds nothing, if the body would exceed `max_bytes`. The first message is always added.
    pub fn try_add_message(&mut self, message: &Message, attempt: u32) -> bool {
        let previous_length = self.bytes.len();
        let is_first = previous_length == BODY_PREFIX.len();
        if !is_first {
            if previous_length + message.payload.len() > self.max_bytes {
                return false;
            }
            self.bytes.push(b',');
        }
        write_message(&mut self.bytes, message, attempt);
        let is_added = is_first || self.bytes.len() + BODY_SUFFIX.len() <= self.max_bytes;
        if !is_added {
            self.bytes.truncate(previous_length);
        }
        is_added
    }

    pub fn into_bytes(mut self) -> Vec<u8> {
        self.bytes.extend_from_slice(BODY_SUFFIX);
        self.bytes
    }
}

#[derive(Deserialize)]
struct ResponseBody<'a> {
    /// `Some` if the key is present, so that null is an error.
    #[serde(borrow, default, deserialize_with = "deserialize_results")]
    results: Option<Vec<ResultEntry<'a>>>,
}

#[derive(Deserialize)]
struct ResultEntry<'a> {
    #[serde(borrow)]
    id: Cow<'a, str>,
    status: u16,
}

fn deserialize_results<'de: 'a, 'a, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Vec<ResultEntry<'a>>>, D::Error> {
    Vec::deserialize(deserializer).map(Some)
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ResultsError {
    #[error("the body of the endpoint's response is incomplete or exceeds 4 MiB")]
    Unreadable,
    #[error(
        r#"the endpoint's response is malformed; respond with no body, or with {{"results": [{{"id": "ID", "status": 200}}]}}"#
    )]
    Malformed,
    #[error("the endpoint's response is compressed with gzip; respond without `Content-Encoding`")]
    Compressed,
}

/// Returns the status that the successful `response` gives to each of `ids`, or `None` for one without a result.
pub fn parse_statuses(response: &Response, ids: &[&str]) -> Result<Vec<Option<u16>>, ResultsError> {
    let body = response.body.as_deref().ok_or(ResultsError::Unreadable)?;
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii();
    let results = match body.first() {
        Some(b'{') => serde_json::from_slice::<ResponseBody>(body).map_err(|_| ResultsError::Malformed)?.results,
        // An array is probably meant as results, and may report failures.
        Some(b'[') => return Err(ResultsError::Malformed),
        _ if body.starts_with(GZIP_PREFIX) => return Err(ResultsError::Compressed),
        _ => None,
    };
    match results {
        Some(results) => Ok(match_results(&results, ids)),
        None if response.status == MULTI_STATUS => Err(ResultsError::Malformed),
        None => Ok(vec![Some(response.status); ids.len()]),
    }
}

/// Results with the same id apply in order, and only if there are as many as messages with that id.
fn match_results(results: &[ResultEntry], ids: &[&str]) -> Vec<Option<u16>> {
    if results.iter().map(|result| &*result.id).eq(ids.iter().copied()) {
        return results.iter().map(|result| Some(result.status)).collect();
    }
    let mut matches = HashMap::<&str, (Vec<usize>, Vec<u16>)>::new();
    for (index, id) in ids.iter().enumerate() {
        matches.entry(id).or_default().0.push(index);
    }
    for result in results {
        if let Some((_, statuses)) = matches.get_mut(&*result.id) {
            statuses.push(result.status);
        }
    }
    let mut message_statuses = vec![None; ids.len()];
    for (indexes, statuses) in matches.into_values().filter(|(indexes, statuses)| indexes.len() == statuses.len()) {
        indexes.into_iter().zip(statuses).for_each(|(index, status)| message_statuses[index] = Some(status));
    }
    message_statuses
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::{Value, json};

    use super::*;

    fn parse_body(status: u16, body: &str, ids: &[&str]) -> Result<Vec<Option<u16>>, ResultsError> {
        parse_statuses(&Response { status, body: Some(body.to_owned().into()), ..Response::default() }, ids)
    }

    #[test]
    fn response_without_results_applies_to_every_message() {
        for body in ["", "OK", r#"{"ok": true}"#] {
            assert_eq!(parse_body(200, body, &["a", "b"]), Ok(vec![Some(200); 2]));
            assert_eq!(parse_body(207, body, &["a", "b"]), Err(ResultsError::Malformed));
        }
    }

    #[test]
    fn malformed_results_deliver_nothing() {
        let bodies = [
            r#"{"results": [{"id": "a", "status": 200}"#,
            r#"{"results": null}"#,
            r#"{"results": [{"id": "a"}]}"#,
            r#"{"results": [{"id": "a", "status": "failed"}]}"#,
            r#"[{"id": "a", "status": 500}]"#,
        ];
        for body in bodies {
            assert_eq!(parse_body(200, body, &["a"]), Err(ResultsError::Malformed), "{body}");
        }
        assert_eq!(
            parse_statuses(&Response { status: 200, ..Response::default() }, &["a"]),
            Err(ResultsError::Unreadable)
        );
    }

    #[test]
    fn compressed_response_delivers_nothing() {
        let response = Response { status: 200, body: Some(vec![0x1f_u8, 0x8b, 8, 0].into()), ..Response::default() };
        assert_eq!(parse_statuses(&response, &["a"]), Err(ResultsError::Compressed));
    }

    #[test]
    fn results_are_matched_by_id_unless_ambiguous() {
        let results = [("c", 500), ("twice", 200), ("unknown", 200), ("a", 200), ("twice", 422), ("ambiguous", 200)];
        let body = json!({"results": results.map(|(id, status)| json!({"id": id, "status": status, "error": "text"}))});
        assert_eq!(
            parse_body(200, &body.to_string(), &["a", "missing", "c", "twice", "twice", "ambiguous", "ambiguous"]),
            Ok(vec![Some(200), None, Some(500), Some(200), Some(422), None, None])
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn body_is_bounded_and_payloads_round_trip(
            payloads in prop::collection::vec(
                prop_oneof![any::<Vec<u8>>(), any::<String>().prop_map(String::into_bytes)], 1..10),
            max_bytes in 0..1000usize,
        ) {
            let mut encoder = BodyEncoder::new(max_bytes, 0);
            let added_payloads = Vec::from_iter(payloads.into_iter().filter(|payload| {
                encoder.try_add_message(&Message { payload: payload.clone().into(), ..Message::default() }, 1)
            }));
            let body = encoder.into_bytes();
            prop_assert!(body.len() <= max_bytes || added_payloads.len() == 1);
            let document: Value = serde_json::from_slice(&body).unwrap();
            let decode_payload = |entry: &Value| match entry["body"].as_str() {
                Some(text) => text.as_bytes().to_vec(),
                None => STANDARD.decode(entry["body_base64"].as_str().unwrap()).unwrap(),
            };
            prop_assert_eq!(Vec::from_iter(document["messages"].as_array().unwrap().iter().map(decode_payload)), added_payloads);
        }
    }
}
