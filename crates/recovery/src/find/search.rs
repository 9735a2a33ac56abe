//! Reads the ranges of a search, one page of matches at a time.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use mqwarden_brokers::{
    Settings,
    log::{LogBatch, LogReader, LogStream, ReadError},
};
use mqwarden_core::{log::LogRecord, search::Coverage, snapshot::BrokerKind};
use tokio::time::{Instant, timeout_at};

use super::{Criterion, SearchQuery, plan};

/// A page ends with the match that reaches either limit.
const MAX_PAGE_MATCHES: usize = 500;
const MAX_PAGE_BYTES: usize = 4 << 20;

#[derive(Default)]
struct MatchPage {
    records: Vec<LogRecord>,
    byte_count: usize,
}

impl MatchPage {
    fn push(&mut self, record: LogRecord) {
        self.byte_count += record.message.estimate_size();
        self.records.push(record);
    }

    fn is_full(&self) -> bool {
        self.records.len() >= MAX_PAGE_MATCHES || self.byte_count >= MAX_PAGE_BYTES
    }
}

/// A broker's failure is recorded in `coverage` and not returned, because the rest of the search remains valid.
pub struct TopicSearch {
    pub coverage: Coverage,
    query: Arc<SearchQuery>,
    /// `None` if the topic cannot be read.
    reader: Option<LogReader>,
    /// Reads `coverage.list_next_ranges()`.
    stream: Option<LogStream>,
    page: MatchPage,
    /// Whether the planned offsets are exactly the time range, so that no timestamp has to be compared. RocketMQ's
    /// store times are ordered, and Kafka's timestamps, which producers set, are not.
    has_ordered_times: bool,
}

impl TopicSearch {
    pub async fn open(settings: &Settings, query: Arc<SearchQuery>) -> Self {
        let mut search = Self {
            coverage: query.initial_coverage.clone(),
            query,
            reader: None,
            stream: None,
            page: MatchPage::default(),
            has_ordered_times: settings.kind() == BrokerKind::RocketMq,
        };
        if settings.kind() == BrokerKind::RabbitMq {
            search.coverage.is_queue = true;
            search.coverage.partitions.clear();
        } else if let Err(error) = search.open_reader(settings).await {
            search.coverage.error = Some(format!("{error:#}"));
        }
        search
    }

    async fn open_reader(&mut self, settings: &Settings) -> Result<()> {
        let SearchQuery { topic, criterion, is_continuation, .. } = &*self.query;
        let reader = LogReader::open(settings, topic).await?;
        if *is_continuation {
            ensure!(reader.topic_id() == self.coverage.topic_id, "topic {topic} was re-created during the search");
        } else {
            self.coverage.topic_id = reader.topic_id();
            plan::plan_partitions(&reader, &mut self.coverage, self.has_ordered_times).await;
            if let Criterion::Key(key) = criterion {
                self.coverage.key_partition = reader.select_key_partition(key.as_bytes());
            }
            if let Some(key) = criterion.to_index_key() {
                for record in plan::query_index(&reader, &mut self.coverage, key).await {
                    self.page.push(record);
                }
            }
        }
        self.reader = Some(reader);
        Ok(())
    }

    /// Returns `None` if the topic cannot be read.
    pub fn get_reader(&self) -> Option<&LogReader> {
        self.reader.as_ref()
    }

    pub fn is_finished(&self) -> bool {
        self.coverage.list_next_ranges().is_empty()
    }

    /// Reads until the page is full, the search ends or `duration` has passed, and returns the new matches. It waits
    /// for at least one batch or failure, so that repeated calls end even if a broker does not respond.
    pub async fn fetch_matches(&mut self, duration: Duration) -> Vec<LogRecord> {
        let deadline = Instant::now() + duration;
        let mut has_progressed = false;
        while !self.page.is_full() && (!has_progressed || Instant::now() < deadline) {
            let result = if has_progressed {
                let Ok(result) = timeout_at(deadline, self.fetch_batch()).await else { break };
                result
            } else {
                self.fetch_batch().await
            };
            match result {
                Ok(Some(batch)) => self.record_batch(batch),
                Ok(None) => break,
                Err(error) => self.record_failure(&error),
            }
            has_progressed = true;
        }
        std::mem::take(&mut self.page).records
    }

    /// Returns `None` at the end of the search.
    async fn fetch_batch(&mut self) -> Result<Option<LogBatch>> {
        let criterion = &self.query.criterion;
        loop {
            if let Some(stream) = &mut self.stream
                && let Some(batch) = stream.fetch(&mut |message| criterion.matches(message)).await?
            {
                return Ok(Some(batch));
            }
            self.stream = None;
            let ranges = self.coverage.list_next_ranges();
            let Some(reader) = self.reader.as_ref().filter(|_| !ranges.is_empty()) else { return Ok(None) };
            self.stream = Some(reader.read_ranges(&ranges)?);
        }
    }

    fn record_batch(&mut self, mut batch: LogBatch) {
        let is_filter = matches!(self.query.criterion, Criterion::Filter { .. });
        let mut remaining_limit = self.coverage.get_remaining_limit();
        batch.records.retain(|record| self.has_ordered_times || self.coverage.contains_time(record.message.timestamp));
        let Some(partition) = self.coverage.find_partition_mut(&batch.partition) else { return };
        for record in batch.records {
            if is_filter && record.message.decode_error.is_some() {
                partition.undecodable_count = partition.undecodable_count.saturating_add(1);
                continue;
            }
            if partition.indexed_offsets.contains(&record.offset) {
                continue;
            }
            let next_offset = record.offset + 1;
            self.page.push(record);
            partition.match_count += 1;
            remaining_limit -= 1;
            if remaining_limit == 0 || self.page.is_full() {
                // The rest of the batch counts as unread, so the stream, which is past it, is discarded.
                batch.read_count = batch.read_count.min(next_offset.abs_diff(partition.next));
                batch.next_offset = next_offset;
                self.stream = None;
                break;
            }
        }
        let deleted_count = batch.deleted_offsets.map_or(0, |offsets| offsets.end.abs_diff(offsets.start));
        partition.deleted_count = partition.deleted_count.saturating_add(deleted_count);
        partition.read_count = partition.read_count.saturating_add(batch.read_count);
        partition.next = batch.next_offset;
    }

    fn record_failure(&mut self, error: &anyhow::Error) {
        let reason = format!("{error:#}");
        let Some(ReadError { unread_ranges, .. }) = error.downcast_ref::<ReadError>() else {
            self.coverage.error = Some(reason);
            return;
        };
        for range in unread_ranges {
            if let Some(partition) = self.coverage.find_partition_mut(&range.partition) {
                partition.error = Some(reason.clone());
            }
        }
    }
}
