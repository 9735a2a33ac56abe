//! The queries that an outbox repeats while it is idle: the scan for new rows, and the count of its backlog.

use std::time::{Duration, Instant};

use mqwarden_core::pipeline::MessageCounts;
use sea_orm::DbBackend;

use super::{
    TableKind,
    reader::{OutboxReader, TableReader},
    scan::{Backlog, ScanCursor},
};
use crate::{
    CountCache, Lease, Result, Store,
    pacing::{Count, Decision, Policy, Probe, QueryPacer, Validity, add_backlog},
    retry_queue::{PayloadSource, Row},
    store::with_timeout,
};

/// A scan is slow if it takes this fraction of the poll interval.
const SLOW_SCAN_FRACTION: f64 = 0.015;
const CHANGED_INTERVAL_FACTOR: u32 = 10;
const MAX_CHANGED_INTERVAL: Duration = Duration::from_secs(10);

/// The state of the repeated scans of one table.
pub struct TablePoller {
    cursor: ScanCursor,
    pacer: QueryPacer,
    /// When the next row that the current scan cannot read comes due.
    next_due_at: Option<Instant>,
}

impl TablePoller {
    pub fn new(kind: &TableKind, poll_interval: Duration) -> Self {
        let policy = Policy {
            slow_threshold: poll_interval.mul_f64(SLOW_SCAN_FRACTION),
            changed_interval_factor: CHANGED_INTERVAL_FACTOR,
            max_changed_interval: MAX_CHANGED_INTERVAL,
            // An application also writes rows that are not due, unless its table is native or insert-only.
            runs_on_new_version: !matches!(kind, TableKind::Mapped(mapping) if !mapping.is_insert_only()),
        };
        Self { cursor: ScanCursor::default(), pacer: QueryPacer::new(policy), next_due_at: None }
    }

    pub fn is_scan_in_progress(&self) -> bool {
        self.cursor.is_in_progress()
    }

    /// Makes the next poll start a new scan. Call it after an error, so that the failed page is not skipped, and after
    /// an insert.
    pub fn restart_scan(&mut self) {
        self.cursor = ScanCursor::default();
        self.pacer.schedule.discard_result();
    }
}

fn convert_to_instant(delay: Option<Duration>) -> Option<Instant> {
    Instant::now().checked_add(delay?)
}

impl OutboxReader {
    fn get_store(&self) -> &Store {
        &self.table.retry_queue.store
    }

    fn get_table_name(&self) -> &str {
        match &self.table.kind {
            TableKind::Internal(_) => "mqwarden_sends",
            TableKind::Native(table) => table,
            TableKind::Mapped(mapping) => &mapping.table,
        }
    }

    fn build_probe(&self) -> Option<Probe> {
        if let TableReader::Native(native) = &self.reader {
            return native.build_new_row_query().map(Probe::NewRow);
        }
        // MySQL's version of a table is never late.
        let columns = self.get_message_columns().filter(|_| self.get_store().get_backend() == DbBackend::Postgres)?;
        let PayloadSource { table, id, .. } = columns.get_payload_source();
        Some(Probe::HighestId(format!(
            "SELECT CAST({id} AS TEXT) FROM {table} mapped WHERE {id} IS NOT NULL ORDER BY mapped.{id} DESC LIMIT 1"
        )))
    }

    /// Returns when the next row of a mapped table comes due. Call it before the query whose result expires then.
    async fn find_next_due_time(&self) -> Result<Option<Instant>> {
        let Some(mapped) = self.get_mapped_table() else { return Ok(None) };
        Ok(convert_to_instant(with_timeout(mapped.get_next_due_delay(self.get_store())).await?))
    }

    /// Returns when an insert-only table is searched again. Call it after the query whose result expires then.
    fn get_next_search_time(&self) -> Option<Instant> {
        convert_to_instant(self.get_insert_only_table()?.get_next_search_delay())
    }

    /// Like `fetch_page`, but returns no rows without starting a scan if the last one was empty and slow, and the table
    /// has not changed since. A scan that does start reads every row, so a skipped one cannot change their order.
    pub async fn poll_page(&self, lease: &Lease, poller: &mut TablePoller) -> Result<Vec<Row>> {
        let TablePoller { cursor, pacer, next_due_at } = poller;
        if !cursor.is_in_progress() {
            // The pacer multiplies the duration of a run, so that must not include the pause.
            if let Some(table) = self.get_insert_only_table() {
                table.wait_for_search_pause().await;
            }
            if pacer.decide(self.get_store(), self.get_table_name(), self.build_probe()).await != Decision::Run {
                return Ok(Vec::new());
            }
            pacer.schedule.start_run(Instant::now());
            *next_due_at = if pacer.schedule.may_reuse_next_result() { self.find_next_due_time().await? } else { None };
        }
        let rows = self.fetch_page(lease, cursor).await?;
        if !rows.is_empty() {
            pacer.schedule.discard_result();
        } else if !cursor.is_in_progress() {
            let expires_at = next_due_at.or_else(|| self.get_next_search_time());
            pacer.schedule.finish_run(Validity { expires_at, ..Validity::default() }, Instant::now());
        }
        Ok(rows)
    }

    /// Counts the rows that a scan would read now. The other arguments are those of `NativeTable::count_rows`.
    async fn count_backlog(
        &self,
        needs_expiry: bool,
        allows_estimate: bool,
        lowest_id: &mut Option<i64>,
    ) -> Result<Count> {
        let store = self.get_store();
        let next_due_at = if needs_expiry { self.find_next_due_time().await? } else { None };
        let Backlog { row_count, oldest_timestamp } = match &self.reader {
            TableReader::Native(native) => {
                return with_timeout(native.count_rows(store, allows_estimate, lowest_id)).await;
            }
            TableReader::Mapped(mapped) => with_timeout(mapped.get_backlog(store)).await?,
            TableReader::InsertOnly(table) => table.get_backlog(store).await?,
        };
        Ok(Count {
            counts: MessageCounts { backlog_count: row_count, oldest_timestamp, ..MessageCounts::default() },
            read_row_count: row_count,
            expires_at: next_due_at.or_else(|| self.get_next_search_time()),
        })
    }

    /// Counts the messages in the table and in the retry queue.
    pub async fn get_counts(&self) -> Result<MessageCounts> {
        self.get_recent_counts(&mut CountCache::default()).await
    }

    /// Like `get_counts`, but reuses the counts in `cache` if counting is slow.
    pub async fn get_recent_counts(&self, cache: &mut CountCache) -> Result<MessageCounts> {
        let mut counts = self.table.retry_queue.get_recent_counts(cache).await?;
        let mut backlog = match cache.get_retained_backlog() {
            Some(backlog) => backlog,
            None => {
                let query = self.count_backlog(cache.table.needs_expiry(), cache.allows_estimate, &mut cache.lowest_id);
                cache.table.get_counts(self.get_store(), self.get_table_name(), Box::pin(query)).await?
            }
        };
        if let Some(mapped) = self.get_mapped_table() {
            // Blocked rows are also due in the mapped table, and must not be counted twice.
            counts.backlog_count -= counts.blocked_count;
            let dead_count = if mapped.keeps_dead_rows_pending() { counts.dead_letter_count } else { 0 };
            backlog.backlog_count = backlog.backlog_count.saturating_sub(dead_count);
        }
        add_backlog(&mut counts, backlog.backlog_count, backlog.oldest_timestamp.filter(|_| backlog.backlog_count > 0));
        Ok(counts)
    }
}
