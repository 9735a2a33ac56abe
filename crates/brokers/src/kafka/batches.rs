//! Parses the record batch format of a fetch response, for both probes and consumers.

use std::io::{self, BufReader, Read};

use bytes::Buf;
use kafka_protocol::messages::fetch_response::PartitionData;

/// The masks of a batch's `attributes`.
pub const COMPRESSION: i16 = 0x07;
const LOG_APPEND_TIME: i16 = 0x08;
pub const TRANSACTIONAL: i16 = 0x10;
pub const CONTROL: i16 = 0x20;
const DELETE_HORIZON: i16 = 0x40;
/// The value of `COMPRESSION` in an lz4 batch.
pub const LZ4: i16 = 3;
/// The maximum decompressed size of a probed batch, and of a snappy batch, which cannot be streamed.
pub const MAX_BATCH_BYTES: usize = 64 << 20;
/// The Java client prefixes snappy blocks with this marker and two version numbers. librdkafka writes one raw block.
const SNAPPY_MAGIC: &[u8] = b"\x82SNAPPY\0";

pub struct Batch<'a> {
    pub base_offset: i64,
    pub last_offset: i64,
    pub leader_epoch: i32,
    attributes: i16,
    base_timestamp: i64,
    pub max_timestamp: i64,
    producer_id: i64,
    pub record_count: u64,
    pub records: &'a [u8],
}

#[derive(Clone, Copy)]
pub struct BatchTimestamps {
    attributes: i16,
    base_timestamp: i64,
    pub max_timestamp: i64,
}

impl BatchTimestamps {
    /// Returns the timestamp in milliseconds of the record whose timestamp delta is `delta`.
    pub fn resolve_delta(self, delta: i64) -> i64 {
        // Under a delete horizon the base is a future time, but the deltas are rewritten to match it.
        let is_log_append_time = self.attributes & LOG_APPEND_TIME != 0;
        let create_time = self.base_timestamp.saturating_add(delta);
        match self.attributes & DELETE_HORIZON {
            _ if is_log_append_time => self.max_timestamp,
            0 => create_time,
            _ => create_time.min(self.max_timestamp),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct AbortedTransaction {
    pub producer_id: i64,
    pub first_offset: i64,
}

pub fn list_aborted_transactions(partition: &PartitionData) -> Vec<AbortedTransaction> {
    let entries = partition.aborted_transactions.iter().flatten();
    entries
        .map(|entry| AbortedTransaction { producer_id: entry.producer_id.0, first_offset: entry.first_offset })
        .collect()
}

/// The fields of a record that precede its key.
pub struct RecordPrefix {
    pub offset: i64,
    pub timestamp_delta: i64,
}

impl RecordPrefix {
    /// `record` starts after the record's length. `base_offset` is that of its batch.
    pub fn read(record: &mut impl Read, base_offset: i64) -> io::Result<Self> {
        let mut attributes = [0];
        record.read_exact(&mut attributes)?;
        let timestamp_delta = read_varint(record)?;
        let offset = base_offset.saturating_add(read_varint(record)?);
        Ok(Self { offset, timestamp_delta })
    }
}

/// Removes the next batch from `data`, and returns its base offset and body. If it is incomplete, as the last one of a
/// response can be, returns `None` and leaves `data` unchanged.
pub fn read_log_entry<'a>(data: &mut &'a [u8]) -> Option<(i64, &'a [u8])> {
    let mut remainder = *data;
    let base_offset = remainder.try_get_i64().ok()?;
    let length = remainder.try_get_u32().ok()?;
    let body = remainder.split_off(..length as usize)?;
    *data = remainder;
    Some((base_offset, body))
}

impl<'a> Batch<'a> {
    pub fn parse(base_offset: i64, body: &'a [u8]) -> Option<Self> {
        let (mut header, records) = body.split_at_checked(49).filter(|_| body[4] == 2)?;
        let leader_epoch = header.get_i32();
        header.advance(5); // magic, checksum
        let attributes = header.get_i16();
        let last_offset = base_offset.saturating_add(header.get_i32().into());
        let base_timestamp = header.get_i64();
        let max_timestamp = header.get_i64();
        let producer_id = header.get_i64();
        header.advance(6); // producer epoch, sequence
        Some(Self {
            base_offset,
            last_offset,
            leader_epoch,
            attributes,
            base_timestamp,
            max_timestamp,
            producer_id,
            record_count: header.get_u32().into(),
            records,
        })
    }

    /// Must be called in offset order, because an abort marker removes its transaction from `aborted`.
    pub fn is_deliverable(&self, aborted: &mut Vec<AbortedTransaction>) -> bool {
        let aborted_index = aborted.iter().position(|transaction| {
            transaction.producer_id == self.producer_id && transaction.first_offset <= self.last_offset
        });
        let aborted_index = aborted_index.filter(|_| self.attributes & TRANSACTIONAL != 0);
        let is_control = self.attributes & CONTROL != 0;
        if is_control && let Some(index) = aborted_index {
            aborted.swap_remove(index);
        }
        aborted_index.is_none() && !is_control
    }

    pub fn is_compressed(&self) -> bool {
        self.attributes & COMPRESSION != 0
    }

    pub fn is_lz4(&self) -> bool {
        self.attributes & COMPRESSION == LZ4
    }

    /// Returns the fields from which the timestamps of its records are computed.
    pub fn timestamps(&self) -> BatchTimestamps {
        BatchTimestamps {
            attributes: self.attributes,
            base_timestamp: self.base_timestamp,
            max_timestamp: self.max_timestamp,
        }
    }

    pub fn open_decompressor(&self) -> io::Result<Box<dyn Read + Send + 'a>> {
        Ok(match self.attributes & COMPRESSION {
            0 => Box::new(self.records),
            1 => Box::new(BufReader::new(flate2::bufread::GzDecoder::new(self.records))),
            2 => Box::new(io::Cursor::new(decompress_snappy(self.records)?)),
            LZ4 => Box::new(lz4_flex::frame::FrameDecoder::new(self.records)),
            4 => Box::new(BufReader::new(zstd::Decoder::with_buffer(self.records)?)),
            _ => return Err(io::ErrorKind::Unsupported.into()),
        })
    }
}

fn decompress_snappy(data: &[u8]) -> io::Result<Vec<u8>> {
    let mut output = Vec::new();
    let mut decompress_block = |block: &[u8]| {
        if output.len() + snap::raw::decompress_len(block)? > MAX_BATCH_BYTES {
            return Err(io::Error::from(io::ErrorKind::FileTooLarge));
        }
        output.extend(snap::raw::Decoder::new().decompress_vec(block)?);
        Ok(())
    };
    match data.strip_prefix(SNAPPY_MAGIC).and_then(|framed| framed.get(8..)) {
        None => decompress_block(data)?,
        Some(mut blocks) => {
            while let Ok(length) = blocks.try_get_u32() {
                decompress_block(blocks.split_off(..length as usize).ok_or(io::ErrorKind::UnexpectedEof)?)?;
            }
        }
    }
    Ok(output)
}

#[inline]
pub fn read_varint(input: &mut impl Read) -> io::Result<i64> {
    let mut value = 0u64;
    for shift in (0..64).step_by(7) {
        let mut byte = [0];
        input.read_exact(&mut byte)?;
        value |= u64::from(byte[0] & 0x7f) << shift;
        if byte[0] < 0x80 {
            return Ok((value >> 1) as i64 ^ -((value & 1) as i64));
        }
    }
    Err(io::ErrorKind::InvalidData.into())
}
