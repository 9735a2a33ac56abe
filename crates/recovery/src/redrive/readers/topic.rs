//! Reads the offsets of a dead-letter topic that its ledger does not have.

use std::collections::{BTreeMap, VecDeque};

use anyhow::{Context, Result, anyhow, ensure};
use mqwarden_api::redrives::SourceExtent;
use mqwarden_brokers::log::{LogBatch, LogReader, LogStream, TopicNotFoundError};
use mqwarden_core::{
    dead_letter_source::ROCKETMQ_DEAD_LETTER_PREFIX,
    log::{LogPartition, LogRange, LogRecord},
    redrive::{Anchor, Ledger, parse_failure},
    snapshot::BrokerKind,
};

use super::{Batch, MAX_BATCH_BYTES};
use crate::redrive::{DeadLetter, Receipt, Redriver};

pub(in crate::redrive) struct TopicSource {
    reader: LogReader,
    broker_kind: BrokerKind,
    /// The group in the name of a RocketMQ dead-letter topic.
    group: Option<String>,
    /// It has no entries of an earlier topic, and none that retention has deleted.
    pub ledger: Ledger,
    /// The retained offsets of the available partitions.
    pub ranges: Vec<LogRange>,
    /// The error of a partition. It is returned at the end, so that the other partitions are read.
    pub partition_error: Option<anyhow::Error>,
    stream: Option<LogStream>,
    next_offsets: BTreeMap<LogPartition, i64>,
    records: VecDeque<LogRecord>,
}

impl TopicSource {
    pub async fn open(redriver: &Redriver, topic: &str) -> Result<Option<Self>> {
        let reader = match LogReader::open(&redriver.cluster.settings, topic).await {
            Err(error) if error.is::<TopicNotFoundError>() => return Ok(None),
            result => result?.with_failure_headers(),
        };
        // The ledger is read first, because an entry beyond the end would indicate a re-created topic.
        let mut ledger = redriver.store.load_ledger(&redriver.cluster_key, topic).await?;
        let mut ranges = Vec::new();
        let mut partition_error = None;
        for (partition, result) in reader.list_ranges_by_partition().await {
            match result {
                Ok(range) => ranges.push(range),
                Err(error) => partition_error = Some(error.context(format!("cannot read partition {partition}"))),
            }
        }
        ledger.reconcile_ranges(reader.topic_id(), &ranges);
        if reader.topic_id() == 0 {
            verify_anchors(&reader, &ranges, &mut ledger).await?;
        }
        Ok(Some(Self {
            reader,
            broker_kind: redriver.get_broker_kind(),
            group: topic.strip_prefix(ROCKETMQ_DEAD_LETTER_PREFIX).map(str::to_owned),
            ledger,
            ranges,
            partition_error,
            stream: None,
            next_offsets: BTreeMap::new(),
            records: VecDeque::new(),
        }))
    }

    pub fn topic_id(&self) -> u32 {
        self.reader.topic_id()
    }

    /// Counts the offsets of `ranges` that are not handled.
    pub fn count_unhandled(&self, ranges: &[LogRange]) -> u64 {
        ranges.iter().map(|range| self.ledger.count_unhandled(range)).sum()
    }

    pub fn start_reading(&mut self, source: &SourceExtent) -> Result<()> {
        let format_recreated_error =
            || format!("topic {} was re-created after the preview; preview again", source.name);
        ensure!(source.topic_id == self.topic_id(), format_recreated_error());
        let mut ranges = Vec::new();
        for range in &source.ranges {
            let Some(retained) = self.ranges.iter().find(|retained| retained.partition == range.partition) else {
                self.partition_error.get_or_insert_with(|| anyhow!("partition {} is unavailable", range.partition));
                continue;
            };
            ensure!(range.end <= retained.end, format_recreated_error());
            let start = self.ledger.find_unhandled_offset(&range.partition, range.start.max(retained.start));
            self.next_offsets.insert(range.partition.clone(), start);
            ranges.push(LogRange { start, ..range.clone() });
        }
        self.stream = Some(self.reader.read_ranges(&ranges)?);
        Ok(())
    }

    /// The batch is empty only at the end.
    pub async fn fetch(&mut self, max_count: usize) -> Result<Batch> {
        let mut batch = Batch::default();
        let mut byte_count = 0;
        while batch.dead_letters.len() < max_count
            && batch.gaps.len() < super::MAX_BATCH_COUNT
            && byte_count < MAX_BATCH_BYTES
        {
            if let Some(LogRecord { partition, offset, message }) = self.records.pop_front() {
                let mut failure = parse_failure(self.broker_kind, &message);
                failure.origin.group = self.group.clone().or(failure.origin.group);
                byte_count += message.estimate_size();
                batch.dead_letters.push(DeadLetter {
                    receipt: Receipt::Offset { partition, offset },
                    failure,
                    message,
                });
                continue;
            }
            let stream = self.stream.as_mut().context("the topic is read before start_reading")?;
            match stream.fetch(&mut |_| true).await {
                Ok(Some(log_batch)) => self.buffer_records(log_batch, &mut batch),
                Ok(None) if !batch.dead_letters.is_empty() || !batch.gaps.is_empty() => break,
                Ok(None) => return self.partition_error.take().map_or(Ok(batch), Err),
                Err(error) => self.partition_error = Some(error),
            }
        }
        Ok(batch)
    }

    /// Buffers the unhandled records of `log_batch`, and adds the offsets between its records to `batch`.
    fn buffer_records(&mut self, log_batch: LogBatch, batch: &mut Batch) {
        let LogBatch { partition, next_offset: end_offset, records, .. } = log_batch;
        let mut next_offset = self.next_offsets.insert(partition.clone(), end_offset).unwrap_or(end_offset);
        for record in records {
            if next_offset < record.offset {
                batch.gaps.push((partition.clone(), next_offset..record.offset));
            }
            next_offset = record.offset + 1;
            if self.ledger.find_unhandled_offset(&partition, record.offset) == record.offset {
                self.records.push_back(record);
            }
        }
        if next_offset < end_offset {
            batch.gaps.push((partition, next_offset..end_offset));
        }
    }
}

/// Clears each partition of `ledger` that has another message at the offset of its anchor.
async fn verify_anchors(reader: &LogReader, ranges: &[LogRange], ledger: &mut Ledger) -> Result<()> {
    let anchors = BTreeMap::from_iter(ledger.list_anchors());
    let anchor_ranges = Vec::from_iter(ranges.iter().filter_map(|range| {
        let offset = anchors.get(&range.partition)?.offset;
        (offset >= range.start).then(|| LogRange { start: offset, end: offset + 1, ..range.clone() })
    }));
    let mut stream = reader.read_ranges(&anchor_ranges)?;
    while let Some(batch) = stream.fetch(&mut |_| true).await? {
        let is_replaced = |record: &LogRecord| Anchor::new(record.offset, &record.message) != anchors[&batch.partition];
        if batch.records.iter().any(is_replaced) {
            ledger.clear_partition(&batch.partition);
        }
    }
    Ok(())
}
