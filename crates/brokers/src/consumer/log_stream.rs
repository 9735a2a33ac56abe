//! Reads offset ranges with the fetchers of a session, but with no commits and with a limit on retries.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    time::Duration,
};

use anyhow::{Result, anyhow};
use mqwarden_core::{
    fields::MessageFields,
    gap::GapCause,
    log::{LogPartition, LogRange, LogRecord},
};
use tokio::{
    sync::mpsc,
    task::AbortHandle,
    time::{Instant, timeout_at},
};

use super::{
    MessagePredicate,
    offsets::{DecodeFn, FetchEvent, FetchSender},
};

/// The number of chunks, each of about 1 MiB at most, by which the fetchers may be ahead of the caller.
const MAX_QUEUED_EVENTS: usize = 16;
const MAX_CONSECUTIVE_FAILURES: u32 = 2;
/// A bounded read fails after this many request timeouts without an event, as when its end is past the log's.
const IDLE_TIMEOUT_FACTOR: u32 = 3;

/// An entry for every partition of a topic.
pub type PartitionResults<T> = BTreeMap<LogPartition, Result<T>>;

#[derive(Debug, thiserror::Error)]
#[error("topic {0} does not exist, or all its brokers are down")]
pub struct TopicNotFoundError(pub String);

/// The stream has stopped reading `unread_ranges`. It continues with its other partitions.
#[derive(Debug, thiserror::Error)]
#[error("{reason:#}")]
pub struct ReadError {
    pub unread_ranges: Vec<LogRange>,
    reason: anyhow::Error,
}

#[derive(Clone, Copy)]
pub enum IndexKey<'a> {
    Key(&'a str),
    Id(&'a str),
}

impl IndexKey<'_> {
    pub fn matches(self, message: &dyn MessageFields) -> bool {
        match self {
            Self::Key(key) => message.has_key(key.as_bytes()),
            Self::Id(id) => message.has_id(id),
        }
    }
}

#[derive(Default)]
pub struct IndexResult {
    /// They can be slightly outside the requested time range.
    pub records: Vec<LogRecord>,
    /// A limit on the count or the size may have left matches out.
    pub is_truncated: bool,
    /// Why a broker's index, and those of the brokers after it, could not be queried.
    pub error: Option<anyhow::Error>,
}

/// Consecutive offsets of one partition.
pub struct LogBatch {
    pub partition: LogPartition,
    /// Every offset of the partition's range below this one has been read or deleted.
    pub next_offset: i64,
    /// Includes the messages that the filter rejected.
    pub read_count: u64,
    /// The messages that the filter accepted, and those with a `decode_error`, in offset order.
    pub records: Vec<LogRecord>,
    /// Offsets that the broker deleted before they were read. A batch that has them has no records.
    pub deleted_offsets: Option<Range<i64>>,
}

struct FetcherState {
    task: AbortHandle,
    failure_count: u32,
}

struct RangeState {
    /// `start` advances as offsets are read.
    unread: LogRange,
    fetcher_index: usize,
    has_failed: bool,
}

impl RangeState {
    fn is_active(&self) -> bool {
        !self.has_failed && self.unread.start < self.unread.end
    }

    fn advance(&mut self, next_offset: i64) -> LogBatch {
        self.unread.start = next_offset.min(self.unread.end);
        LogBatch {
            partition: self.unread.partition.clone(),
            next_offset: self.unread.start,
            read_count: 0,
            records: Vec::new(),
            deleted_offsets: None,
        }
    }
}

/// Dropping the stream stops its fetchers.
pub struct LogStream {
    ranges: Vec<RangeState>,
    fetchers: Vec<FetcherState>,
    events: mpsc::Receiver<FetchEvent>,
    /// The rest of the last `FetchEvent::Records`.
    remainder: Option<FetchEvent>,
    idle_timeout: Duration,
    /// When `fetch` began to wait for the next event. It outlasts a cancelled call.
    waiting_since: Option<Instant>,
}

impl LogStream {
    /// Spawns `run_fetcher` for each of `fetchers`. Each of `ranges` has the index of the fetcher that reads it.
    pub(crate) fn new<T, F>(
        ranges: impl Iterator<Item = (LogRange, usize)>,
        fetchers: Vec<T>,
        request_timeout: Duration,
        run_fetcher: impl Fn(T, FetchSender) -> F,
    ) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (sender, events) = mpsc::channel(MAX_QUEUED_EVENTS);
        let fetchers = fetchers.into_iter().enumerate().map(|(index, fetcher)| FetcherState {
            task: tokio::spawn(run_fetcher(fetcher, FetchSender::new(index, sender.clone()))).abort_handle(),
            failure_count: 0,
        });
        let ranges = ranges.map(|(unread, fetcher_index)| RangeState { unread, fetcher_index, has_failed: false });
        Self {
            ranges: ranges.collect(),
            fetchers: fetchers.collect(),
            events,
            remainder: None,
            idle_timeout: request_timeout * IDLE_TIMEOUT_FACTOR,
            waiting_since: None,
        }
    }

    /// Returns the next batch, which may have no records, or `None` once every range has been read or has failed.
    /// Every error is a `ReadError`, after which the stream remains usable. Cancelling the call loses nothing.
    pub async fn fetch(&mut self, filter: MessagePredicate<'_>) -> Result<Option<LogBatch>> {
        while self.ranges.iter().any(RangeState::is_active) {
            let event = match self.remainder.take() {
                Some(event) => event,
                None => self.receive_event().await.map_err(|reason| self.stop_fetchers(|_| true, reason))?,
            };
            if let Some(batch) = self.handle_event(event, filter)? {
                return Ok(Some(batch));
            }
        }
        Ok(None)
    }

    async fn receive_event(&mut self) -> Result<FetchEvent> {
        let deadline = *self.waiting_since.get_or_insert_with(Instant::now) + self.idle_timeout;
        let is_following = self.ranges.iter().any(|range| range.is_active() && range.unread.end == i64::MAX);
        let event =
            if is_following { Ok(self.events.recv().await) } else { timeout_at(deadline, self.events.recv()).await };
        self.waiting_since = None;
        event
            .map_err(|_| anyhow!("the broker returned none of the requested offsets for {:?}", self.idle_timeout))?
            .ok_or_else(|| anyhow!("the log ended before the requested offsets"))
    }

    fn handle_event(&mut self, event: FetchEvent, filter: MessagePredicate<'_>) -> Result<Option<LogBatch>, ReadError> {
        match event {
            FetchEvent::Records { partition, parts } if self.ranges[partition].is_active() => {
                return Ok(self.decode_first_part(partition, parts, filter));
            }
            FetchEvent::Seek { partition, offset, gap } if self.ranges[partition].is_active() => {
                return self.handle_seek(partition, offset, gap.map(|gap| gap.cause));
            }
            FetchEvent::Records { .. } | FetchEvent::Seek { .. } => {}
            FetchEvent::Failed { fetcher_index, error } => {
                self.fetchers[fetcher_index].failure_count += 1;
                let is_needed =
                    self.ranges.iter().any(|range| range.fetcher_index == fetcher_index && range.is_active());
                if is_needed && self.fetchers[fetcher_index].failure_count >= MAX_CONSECUTIVE_FAILURES {
                    return Err(self.stop_fetchers(|index| index == fetcher_index, error));
                }
            }
            FetchEvent::Recovered { fetcher_index } => self.fetchers[fetcher_index].failure_count = 0,
        }
        Ok(None)
    }

    fn decode_first_part(
        &mut self,
        range_index: usize,
        mut parts: VecDeque<(i64, DecodeFn)>,
        filter: MessagePredicate<'_>,
    ) -> Option<LogBatch> {
        let (next_offset, decode) = parts.pop_front()?;
        self.remainder = (!parts.is_empty()).then_some(FetchEvent::Records { partition: range_index, parts });
        let (read_count, messages) = decode(filter);
        let batch = self.ranges[range_index].advance(next_offset);
        let records = messages.into_iter().map(|(offset, message)| LogRecord {
            partition: batch.partition.clone(),
            offset,
            message,
        });
        let records = records.collect();
        Some(LogBatch { read_count, records, ..batch })
    }

    fn handle_seek(
        &mut self,
        range_index: usize,
        offset: i64,
        cause: Option<GapCause>,
    ) -> Result<Option<LogBatch>, ReadError> {
        let range = &mut self.ranges[range_index];
        let start = range.unread.start;
        if cause == Some(GapCause::Retention) {
            let batch = range.advance(offset);
            return Ok(Some(LogBatch { deleted_offsets: Some(start..batch.next_offset), ..batch }));
        }
        if range.unread.end == i64::MAX {
            return Ok(Some(range.advance(offset)));
        }
        // The offsets of the range no longer identify the messages that the caller requested.
        let reason = anyhow!(
            "partition {} does not continue at offset {start}: its log was truncated or replaced",
            range.unread.partition
        );
        let fetcher_index = range.fetcher_index;
        Err(self.stop_fetchers(|index| index == fetcher_index, reason))
    }

    /// Stops the fetchers for whose index `is_selected` holds.
    fn stop_fetchers(&mut self, is_selected: impl Fn(usize) -> bool, reason: anyhow::Error) -> ReadError {
        let mut unread_ranges = Vec::new();
        for range in self.ranges.iter_mut().filter(|range| is_selected(range.fetcher_index) && range.is_active()) {
            self.fetchers[range.fetcher_index].task.abort();
            range.has_failed = true;
            unread_ranges.push(range.unread.clone());
        }
        ReadError { unread_ranges, reason }
    }
}

impl Drop for LogStream {
    fn drop(&mut self) {
        self.fetchers.iter().for_each(|fetcher| fetcher.task.abort());
    }
}

#[cfg(test)]
mod tests {
    use mqwarden_core::gap::OffsetGap;

    use super::*;

    fn build_range(index: i32, offsets: Range<i64>) -> LogRange {
        LogRange { partition: LogPartition { broker: None, index }, start: offsets.start, end: offsets.end }
    }

    #[tokio::test]
    async fn failing_partition_is_reported_and_the_others_continue() {
        let ranges = [(build_range(0, 0..9), 0), (build_range(1, 0..9), 1)];
        let run_fetcher = |index: usize, mut sender: FetchSender| async move {
            let cause = GapCause::Retention;
            let gap = OffsetGap { partition: String::new(), expected_offset: 0, resumed_offset: 4, cause };
            sender.report_gap(index, gap).await;
            for _ in 0..MAX_CONSECUTIVE_FAILURES {
                let result = if index == 0 { Err(anyhow!("access denied")) } else { Ok(()) };
                sender.report_result(result).await;
            }
            sender.send_part(index, 12, Box::new(|_| (5, Vec::new()))).await;
        };
        let mut stream = LogStream::new(ranges.into_iter(), vec![0, 1], Duration::from_secs(10), run_fetcher);
        let mut batches = Vec::new();
        let mut unread_ranges = Vec::new();
        while let Some(result) = stream.fetch(&mut |_| true).await.transpose() {
            match result {
                Ok(batch) => batches.push((batch.partition.index, batch.next_offset, batch.deleted_offsets)),
                Err(error) => unread_ranges.extend(error.downcast::<ReadError>().unwrap().unread_ranges),
            }
        }
        batches.sort_by_key(|(index, ..)| *index);
        assert_eq!(batches, [(0, 4, Some(0..4)), (1, 4, Some(0..4)), (1, 9, None)]);
        assert_eq!(unread_ranges, [build_range(0, 4..9)]);
    }

    #[tokio::test]
    async fn range_that_never_arrives_times_out() {
        let run_fetcher = |(), sender: FetchSender| async move {
            std::future::pending::<()>().await;
            drop(sender);
        };
        let ranges = [(build_range(0, 3..9), 0)];
        let mut stream = LogStream::new(ranges.into_iter(), vec![()], Duration::from_millis(1), run_fetcher);
        let error = stream.fetch(&mut |_| true).await.err().unwrap();
        assert_eq!(error.downcast::<ReadError>().unwrap().unread_ranges, [build_range(0, 3..9)]);
        assert!(stream.fetch(&mut |_| true).await.unwrap().is_none());
    }
}
