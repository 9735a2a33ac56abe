//! Decodes fetched batches into messages, in chunks that are bounded in count and in decompressed bytes.

use std::{
    io::{self, Read},
    ops::Range,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use mqwarden_core::{
    fields::{MessageFields, Property},
    message::{Header, HeaderType, ID_HEADER, Message, TAG_HEADER, Text},
};

use super::{
    batches::{self, AbortedTransaction, Batch, BatchTimestamps, RecordPrefix, read_varint},
    progress::PartitionState,
};
use crate::consumer::{derive_message_id, is_derived_id, offsets::DecodeFn};

/// A chunk ends with the record that reaches either limit.
const MAX_CHUNK_RECORDS: usize = 500;
const MAX_CHUNK_BYTES: usize = 1 << 20;
const MAX_RECORD_BYTES: usize = 64 << 20;
const DECOMPRESSION_BLOCK_BYTES: usize = 256 << 10;

struct Record<'a> {
    offset: i64,
    timestamp_delta: i64,
    key: Option<&'a [u8]>,
    value: Option<&'a [u8]>,
    header_count: usize,
    headers: &'a [u8],
}

fn read_length_prefixed<'a>(input: &mut &'a [u8]) -> io::Result<Option<&'a [u8]>> {
    let length = usize::try_from(read_varint(input)?).ok();
    length.map(|length| input.split_off(..length).ok_or(io::ErrorKind::UnexpectedEof.into())).transpose()
}

impl<'a> Record<'a> {
    fn read(input: &mut &'a [u8], base_offset: i64) -> io::Result<Self> {
        let mut record = read_length_prefixed(input)?.ok_or(io::ErrorKind::InvalidData)?;
        let RecordPrefix { offset, timestamp_delta } = RecordPrefix::read(&mut record, base_offset)?;
        let key = read_length_prefixed(&mut record)?;
        let value = read_length_prefixed(&mut record)?;
        let header_count = usize::try_from(read_varint(&mut record)?).unwrap_or_default().min(record.len());
        Ok(Self { offset, timestamp_delta, key, value, header_count, headers: record })
    }

    fn iter_headers(&self) -> impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)> {
        let mut rest = self.headers;
        std::iter::from_fn(move || {
            Some((read_length_prefixed(&mut rest).ok()??, read_length_prefixed(&mut rest).ok()?))
        })
    }

    fn get_header(&self, name: &str) -> Option<&'a [u8]> {
        let last_match = self.iter_headers().filter(|(other, _)| *other == name.as_bytes()).last();
        last_match.map(|(_, value)| value.unwrap_or_default())
    }

    /// Copies the bytes, so that a waiting message does not keep the whole response in memory.
    fn to_message(&self, topic: &str, partition: i32, timestamps: BatchTimestamps) -> Message {
        let mut message = Message {
            topic: topic.to_owned(),
            key: self.key.map(|key| Text(Bytes::copy_from_slice(key))),
            timestamp: Some(timestamps.resolve_delta(self.timestamp_delta)).filter(|timestamp| *timestamp >= 0),
            payload: Bytes::copy_from_slice(self.value.unwrap_or_default()),
            is_tombstone: self.value.is_none(),
            ..Message::default()
        };
        for (name, value) in self.iter_headers() {
            let name = String::from_utf8_lossy(name);
            match value {
                Some(value) => message.apply_header(&name, Bytes::copy_from_slice(value)),
                None => {
                    message.headers.push(Header { value_type: HeaderType::Null, ..Header::new(name, Text::default()) })
                }
            }
        }
        if message.id.is_empty() {
            message.id = derive_message_id(topic, [partition.into(), self.offset, timestamps.max_timestamp]);
        }
        message
    }
}

/// A record with the coordinates from which its id is derived if it has none.
struct LocatedRecord<'a> {
    record: &'a Record<'a>,
    topic: &'a str,
    partition: i32,
    max_timestamp: i64,
}

impl MessageFields for LocatedRecord<'_> {
    fn get_property(&self, name: &Property) -> Option<&[u8]> {
        self.record.get_header(&name.name)
    }

    fn tag(&self) -> Option<&[u8]> {
        self.record.get_header(TAG_HEADER)
    }

    fn key(&self) -> Option<&[u8]> {
        self.record.key
    }

    fn body(&self) -> &[u8] {
        self.record.value.unwrap_or_default()
    }

    fn has_id(&self, id: &str) -> bool {
        match self.record.get_header(ID_HEADER).filter(|header| !header.is_empty()) {
            Some(header) => header == id.as_bytes(),
            None => is_derived_id(id, self.topic, [self.partition.into(), self.record.offset, self.max_timestamp]),
        }
    }
}

/// Consecutive offsets of one batch.
pub struct Segment {
    pub offsets: Range<i64>,
    pub leader_epoch: i32,
    base_offset: i64,
    timestamps: BatchTimestamps,
    /// Whole, decompressed records. Empty for a control or aborted batch.
    records: Bytes,
}

#[derive(Default)]
pub struct Chunk {
    pub segments: Vec<Segment>,
    record_count: usize,
    byte_count: usize,
}

impl Chunk {
    fn is_full(&self) -> bool {
        self.record_count >= MAX_CHUNK_RECORDS || self.byte_count >= MAX_CHUNK_BYTES
    }

    /// Excludes the records at `end_offset` and above.
    pub fn truncate(&mut self, end_offset: i64) {
        self.segments.retain(|segment| segment.offsets.start < end_offset);
        if let Some(segment) = self.segments.last_mut() {
            segment.offsets.end = segment.offsets.end.min(end_offset);
        }
    }

    pub fn into_decode_fn(self, topic: Arc<str>, state: Arc<PartitionState>) -> DecodeFn {
        Box::new(move |filter| {
            let mut read_count = 0;
            let mut messages = Vec::new();
            let record_count = self.record_count;
            for segment in self.segments {
                state.epochs.lock().record(segment.offsets.clone(), segment.leader_epoch);
                let mut rest = &segment.records[..];
                while let Ok(record) = Record::read(&mut rest, segment.base_offset) {
                    if !segment.offsets.contains(&record.offset)
                        || state.is_already_finished(record.offset, segment.leader_epoch)
                    {
                        continue;
                    }
                    read_count += 1;
                    let max_timestamp = segment.timestamps.max_timestamp;
                    if filter(&LocatedRecord {
                        record: &record,
                        topic: &topic,
                        partition: state.partition,
                        max_timestamp,
                    }) {
                        if messages.is_empty() {
                            messages.reserve_exact(record_count);
                        }
                        messages.push((record.offset, record.to_message(&topic, state.partition, segment.timestamps)));
                    }
                }
            }
            (read_count, messages)
        })
    }
}

/// A batch whose checksum has been verified, and whose records are being decompressed.
struct OpenBatch<'a> {
    header: Batch<'a>,
    remaining_count: u64,
    buffer: Bytes,
    decompressor: Option<Box<dyn Read + Send + 'a>>,
}

impl OpenBatch<'_> {
    /// Decompresses until `buffer` starts with a whole record.
    fn fill_buffer(&mut self) -> Result<()> {
        loop {
            let mut rest = &self.buffer[..];
            let record_length = read_varint(&mut rest).ok().map(|length| usize::try_from(length).unwrap_or_default());
            if record_length.is_some_and(|length| length <= rest.len()) {
                return Ok(());
            }
            let record_length = record_length.unwrap_or_default();
            ensure!(
                record_length <= MAX_RECORD_BYTES && self.buffer.len() <= MAX_RECORD_BYTES,
                "a record exceeds the maximum of {MAX_RECORD_BYTES} bytes"
            );
            let decompressor = self.decompressor.as_mut().context("a record is truncated")?;
            let mut buffer = self.buffer.to_vec();
            let limit = record_length.max(DECOMPRESSION_BLOCK_BYTES) as u64;
            ensure!(decompressor.take(limit).read_to_end(&mut buffer)? > 0, "a record is truncated");
            self.buffer = buffer.into();
        }
    }

    /// Removes the buffered records that fit in `chunk`. Returns them and the offset that follows them.
    fn take_records(&mut self, chunk: &mut Chunk, next_offset: i64) -> Result<(Bytes, i64)> {
        let mut end_offset = next_offset;
        let mut length = 0;
        if self.remaining_count > 0 {
            self.fill_buffer()?;
        }
        while self.remaining_count > 0 && !chunk.is_full() {
            let mut rest = &self.buffer[length..];
            let record = match Record::read(&mut rest, self.header.base_offset) {
                Ok(record) => record,
                Err(_) if length > 0 => break,
                Err(error) => return Err(error).context("a record is malformed"),
            };
            let record_length = self.buffer.len() - rest.len() - length;
            length += record_length;
            self.remaining_count -= 1;
            end_offset = end_offset.max(record.offset.saturating_add(1));
            chunk.record_count += 1;
            chunk.byte_count += record_length + record.header_count * size_of::<Header>();
        }
        if self.remaining_count == 0 {
            end_offset = end_offset.max(self.header.last_offset.saturating_add(1));
        }
        Ok((self.buffer.split_to(length), end_offset))
    }
}

/// Splits one partition's part of a fetch response into chunks. It never advances past a damaged batch.
pub struct ChunkDecoder<'a> {
    response: &'a Bytes,
    unread: &'a [u8],
    aborted: Vec<AbortedTransaction>,
    open_batch: Option<OpenBatch<'a>>,
    pub next_offset: i64,
    pub error: Option<anyhow::Error>,
}

impl<'a> ChunkDecoder<'a> {
    pub fn new(response: &'a Bytes, fetch_offset: i64, aborted: Vec<AbortedTransaction>) -> Self {
        Self { response, unread: response, aborted, open_batch: None, next_offset: fetch_offset, error: None }
    }

    /// Returns `None` after the last whole batch, or once `error` is set.
    pub fn next_chunk(&mut self) -> Option<Chunk> {
        let mut chunk = Chunk::default();
        while self.error.is_none() && !chunk.is_full() {
            match self.append_segment(&mut chunk) {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) => self.error = Some(error),
            }
        }
        (!chunk.segments.is_empty()).then_some(chunk)
    }

    /// Returns `false` at the end of the response.
    fn append_segment(&mut self, chunk: &mut Chunk) -> Result<bool> {
        if self.open_batch.is_none() {
            self.open_batch = self.open_next_batch()?;
        }
        let Some(batch) = &mut self.open_batch else { return Ok(false) };
        let (records, end_offset) = batch.take_records(chunk, self.next_offset)?;
        if end_offset > self.next_offset {
            chunk.segments.push(Segment {
                offsets: self.next_offset..end_offset,
                leader_epoch: batch.header.leader_epoch,
                base_offset: batch.header.base_offset,
                timestamps: batch.header.timestamps(),
                records,
            });
            self.next_offset = end_offset;
        } else if chunk.segments.is_empty() {
            // Records before the fetch offset are discarded, so they use none of the chunk's capacity.
            *chunk = Chunk::default();
        }
        self.open_batch.take_if(|batch| batch.remaining_count == 0);
        Ok(true)
    }

    fn open_next_batch(&mut self) -> Result<Option<OpenBatch<'a>>> {
        let Some((base_offset, body)) = batches::read_log_entry(&mut self.unread) else { return Ok(None) };
        let header =
            Batch::parse(base_offset, body).context("the batch has an unsupported format from before Kafka 0.11")?;
        ensure!(
            crc32c::crc32c(&body[9..]).to_be_bytes() == body[5..9],
            "the batch at offset {base_offset} has an invalid checksum"
        );
        let remaining_count = if header.is_deliverable(&mut self.aborted) { header.record_count } else { 0 };
        let decompressor =
            (header.is_compressed() && remaining_count > 0).then(|| header.open_decompressor()).transpose()?;
        let buffer = if header.is_compressed() { Bytes::new() } else { self.response.slice_ref(header.records) };
        Ok(Some(OpenBatch { header, remaining_count, buffer, decompressor }))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::kafka::{
        encode::{OutgoingRecord, ProducerSequence, TimestampEncoding, encode_batch},
        progress::Commit,
    };

    fn encode_messages(messages: &[Message], timestamp_encoding: TimestampEncoding, compress: bool) -> Bytes {
        let records = Vec::from_iter(messages.iter().map(|message| OutgoingRecord { message, timestamp_encoding }));
        encode_batch(&records, ProducerSequence::NON_IDEMPOTENT, 5, compress)
    }

    /// Returns the messages of each chunk.
    fn decode_chunks(response: &Bytes, fetch_offset: i64) -> Vec<Vec<Message>> {
        let start = Commit { offset: fetch_offset, leader_epoch: -1, topic_id: uuid::Uuid::nil() };
        let state = PartitionState::new(0, start, None);
        let mut decoder = ChunkDecoder::new(response, fetch_offset, Vec::new());
        let chunks = std::iter::from_fn(|| decoder.next_chunk());
        let decoded = chunks.map(|chunk| chunk.into_decode_fn("t".into(), state.clone())(&mut |_| true).1);
        decoded.map(|messages| messages.into_iter().map(|(_, message)| message).collect()).collect()
    }

    #[test]
    fn compressed_batch_is_split_by_count_and_by_decompressed_size() {
        let build_batch = |count: usize, payload_size: usize| {
            let payload = Bytes::from(vec![0; payload_size]);
            let messages = (0..count).map(|index| Message {
                id: index.to_string(),
                payload: payload.clone(),
                ..Message::default()
            });
            encode_messages(&Vec::from_iter(messages), TimestampEncoding::Field, true)
        };
        let chunks = decode_chunks(&build_batch(20_000, 8), 1234);
        assert!(chunks.iter().all(|chunk| chunk.len() <= MAX_CHUNK_RECORDS));
        assert!(
            chunks.concat().into_iter().map(|message| message.id).eq((1234..20_000).map(|index| index.to_string()))
        );
        // 72 MB when decompressed.
        let chunks = decode_chunks(&build_batch(120, 600_000), 0);
        assert_eq!(Vec::from_iter(chunks.iter().map(Vec::len)), [2; 60]);
    }

    #[test]
    fn truncated_last_batch_is_no_error() {
        // The checksum is one of the bytes that would be misread as the length of a further batch.
        for index in 0..2000 {
            let message = Message { id: index.to_string(), ..Message::default() };
            let batch = encode_messages(&[message], TimestampEncoding::Field, false);
            let response = Bytes::from([&batch[..], &batch[..batch.len() - 1]].concat());
            let mut decoder = ChunkDecoder::new(&response, 0, Vec::new());
            assert_eq!(std::iter::from_fn(|| decoder.next_chunk()).count(), 1);
            assert!(decoder.error.is_none(), "{:?}", decoder.error);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn batch_round_trips_and_corrupt_records_are_not_delivered(
            parts in prop::collection::vec(
                (prop::option::of(".{0,3}"), prop::option::of(".{0,70}"), 0usize..70, 0..i64::MAX, any::<Option<u8>>()),
                1..5,
            ),
            timestamp_encoding in prop::sample::select(vec![
                TimestampEncoding::Field,
                TimestampEncoding::Header,
                TimestampEncoding::FieldAndHeader,
            ]),
            compress in any::<bool>(),
            (index, mask) in (any::<prop::sample::Index>(), 1u8..),
        ) {
            let headers = [
                Header::new("binary", Text(vec![0xff].into())),
                Header::new("empty", Text::default()),
                Header { value_type: HeaderType::Null, ..Header::new("null", Text::default()) },
            ];
            let messages = Vec::from_iter(parts.into_iter().map(|(key, body, header_count, timestamp, priority)| Message {
                id: "id".into(),
                topic: "t".into(),
                tag: key.clone(),
                message_group: body.clone().map(Into::into),
                key: key.map(Into::into),
                timestamp: Some(timestamp),
                priority,
                expiration: priority.map(u64::from),
                is_tombstone: body.is_none(),
                payload: body.unwrap_or_default().into(),
                headers: headers.iter().cycle().take(header_count).cloned().collect(),
                ..Message::default()
            }));
            let decode = |bytes: &[u8]| decode_chunks(&Bytes::copy_from_slice(bytes), 0).concat();
            let mut bytes = encode_messages(&messages, timestamp_encoding, compress).to_vec();
            prop_assert_eq!(&decode(&bytes), &messages);
            let index = index.index(bytes.len());
            bytes[index] ^= mask;
            prop_assert!(decode(&bytes).iter().all(|message| messages.contains(message)));
            // With a matching checksum the corruption reaches the record parser, which must stay within the input.
            let checksum = crc32c::crc32c(&bytes[21..]);
            bytes[17..21].copy_from_slice(&checksum.to_be_bytes());
            prop_assert!(decode(&bytes).len() <= bytes.len());
        }
    }
}
