//! Encodes a record batch.

use bytes::{BufMut, Bytes};
use mqwarden_core::message::{
    EXPIRATION_HEADER, GROUP_HEADER, HeaderType, Message, PRIORITY_HEADER, TAG_HEADER, TIMESTAMP_HEADER, TYPE_HEADER,
};

const BATCH_HEADER_BYTES: usize = 61;
const ZSTD_ATTRIBUTE: i16 = 4;
/// The message fields that a record has no field for. The last is used only as `TimestampEncoding` requires.
const FIELD_HEADERS: [&str; 6] =
    [TAG_HEADER, TYPE_HEADER, PRIORITY_HEADER, EXPIRATION_HEADER, GROUP_HEADER, TIMESTAMP_HEADER];

/// The producer id, epoch and base sequence by which a broker deduplicates a batch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ProducerSequence {
    pub producer_id: i64,
    pub epoch: i16,
    pub sequence: i32,
}

impl ProducerSequence {
    pub const NON_IDEMPOTENT: Self = Self { producer_id: -1, epoch: -1, sequence: -1 };
}

/// Where a record carries `Message::timestamp`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TimestampEncoding {
    Field,
    /// In `mqwarden-timestamp`. The record's own timestamp is the current time.
    Header,
    FieldAndHeader,
}

#[derive(Clone, Copy)]
pub struct OutgoingRecord<'a> {
    pub message: &'a Message,
    pub timestamp_encoding: TimestampEncoding,
}

impl OutgoingRecord<'_> {
    /// Returns the record's timestamp, or `None` if that is the current time.
    pub fn get_field_timestamp(&self) -> Option<i64> {
        self.message.timestamp.filter(|_| self.timestamp_encoding != TimestampEncoding::Header)
    }

    /// Appends the headers to `output` and returns their count.
    fn encode_headers(&self, output: &mut Vec<u8>) -> i64 {
        let mut header_count = 0;
        let mut put_header = |name: &str, value: Option<&[u8]>| {
            header_count += 1;
            put_length_prefixed(output, Some(name.as_bytes()));
            put_length_prefixed(output, value);
        };
        for header in &self.message.headers {
            put_header(&header.name, (header.value_type != HeaderType::Null).then_some(&header.value.0[..]));
        }
        let field_headers = match self.timestamp_encoding {
            TimestampEncoding::Field => &FIELD_HEADERS[..FIELD_HEADERS.len() - 1],
            TimestampEncoding::Header | TimestampEncoding::FieldAndHeader => &FIELD_HEADERS[..],
        };
        self.message.visit_field_headers(field_headers, |name, value| put_header(name, Some(value)));
        header_count
    }
}

/// Encodes `records`. With `compress`, uses zstd if that makes the batch smaller.
pub fn encode_batch(records: &[OutgoingRecord], producer: ProducerSequence, now_ms: i64, compress: bool) -> Bytes {
    let get_timestamp = |record: &OutgoingRecord| record.get_field_timestamp().unwrap_or(now_ms);
    let base_timestamp = records.first().map_or(now_ms, get_timestamp);
    let max_timestamp = records.iter().map(get_timestamp).max().unwrap_or(now_ms);
    let record_bytes = records.iter().map(|record| record.message.estimate_size() + 150).sum::<usize>();
    let mut output = Vec::with_capacity(BATCH_HEADER_BYTES + record_bytes);
    output.put_bytes(0, 12); // first offset, length
    output.put_i32(-1); // leader epoch
    output.put_u8(2); // magic
    output.put_bytes(0, 6); // checksum, attributes
    output.put_i32(records.len() as i32 - 1);
    output.put_i64(base_timestamp);
    output.put_i64(max_timestamp);
    output.put_i64(producer.producer_id);
    output.put_i16(producer.epoch);
    output.put_i32(producer.sequence);
    output.put_i32(records.len() as i32);
    let mut fields = Vec::new();
    let mut headers = Vec::new();
    for (offset_delta, record) in (0..).zip(records) {
        let message = record.message;
        fields.clear();
        fields.put_u8(0); // attributes
        put_varint(&mut fields, get_timestamp(record).wrapping_sub(base_timestamp));
        put_varint(&mut fields, offset_delta);
        put_length_prefixed(&mut fields, message.key.as_ref().map(|key| &*key.0));
        let payload = if message.is_tombstone { &[][..] } else { &message.payload[..] };
        put_varint(&mut fields, if message.is_tombstone { -1 } else { payload.len() as i64 });
        headers.clear();
        let header_count = record.encode_headers(&mut headers);
        let payload_index = fields.len();
        put_varint(&mut fields, header_count);
        put_varint(&mut output, (fields.len() + payload.len() + headers.len()) as i64);
        for part in [&fields[..payload_index], payload, &fields[payload_index..], &headers] {
            output.put_slice(part);
        }
    }
    if compress
        && let Ok(compressed) = zstd::bulk::compress(&output[BATCH_HEADER_BYTES..], zstd::DEFAULT_COMPRESSION_LEVEL)
        && BATCH_HEADER_BYTES + compressed.len() < output.len()
    {
        output = [&output[..BATCH_HEADER_BYTES], &compressed].concat();
        output[21..23].copy_from_slice(&ZSTD_ATTRIBUTE.to_be_bytes());
    }
    let length = output.len() as u32 - 12;
    output[8..12].copy_from_slice(&length.to_be_bytes());
    let checksum = crc32c::crc32c(&output[21..]);
    output[17..21].copy_from_slice(&checksum.to_be_bytes());
    output.into()
}

fn put_length_prefixed(output: &mut Vec<u8>, bytes: Option<&[u8]>) {
    put_varint(output, bytes.map_or(-1, |bytes| bytes.len() as i64));
    output.put_slice(bytes.unwrap_or_default());
}

fn put_varint(output: &mut Vec<u8>, value: i64) {
    let mut rest = ((value << 1) ^ (value >> 63)) as u64;
    while rest >= 0x80 {
        output.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    output.push(rest as u8);
}
