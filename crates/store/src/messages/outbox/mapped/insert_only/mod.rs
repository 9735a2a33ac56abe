//! A table that does not record which rows were sent, such as Debezium's outbox table.
//!
//! A scan searches the whole table for the ids that are not in the ledger, and then loads those rows in pages. Settling
//! a row adds its id to the ledger. The search depends on no counter or time, so it finds a row however late it commits.
//!
//! On PostgreSQL, rows whose `xmin` is below a horizon count as relayed, and the ledger holds only the later ones. MySQL
//! exposes no transaction id, so there the ledger holds each relayed row that is still in the table.

mod horizon;
mod inspect;
mod ledger;
mod order;
mod search;
mod start;

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use horizon::SampleRow;
use ledger::Ledger;
use order::RowOrder;
use parking_lot::Mutex;
use sea_orm::{DatabaseTransaction, DbBackend};
use search::{FoundRow, with_search_timeout};
use tokio::time::{Instant, sleep_until};

use super::{MessageColumns, StartPosition, TableMapping, TimeColumn, columns::Catalog, read_clock, row_id};
use crate::{
    Error, Lease, Result, Store,
    outbox::{
        privileges::{Operation, verify_operations},
        scan::{Backlog, ScanCursor},
    },
    pool::RowReader,
    retry_queue::{self, RetryQueue, Row, RowDispositions},
    sql,
};

/// The pause after a search, as a multiple of its duration. It limits searches to a third of one database core.
const SEARCH_PAUSE_FACTOR: u32 = 2;
/// A page is read in whole lists of ids.
const MAX_PAGE_ROWS: usize = retry_queue::MAX_PAGE_ROWS / sql::MAX_LIST_LENGTH * sql::MAX_LIST_LENGTH;
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(2);

pub struct InsertOnlyTable {
    pub(in crate::messages::outbox) columns: MessageColumns,
    order: RowOrder,
    created_at: Option<TimeColumn>,
    ledger: Ledger,
    /// The key in `mqwarden_values` of the `Progress`.
    progress_key: String,
    start: Option<StartPosition>,
    deletes_sent_rows: bool,
    state: Mutex<ScanState>,
}

struct ScanState {
    /// True until the first scan, if no relay has run on the table.
    is_first_start: bool,
    /// The rows of the current scan that have not been loaded, in the order of sending.
    unread_rows: VecDeque<FoundRow>,
    page_row_limit: usize,
    next_search_at: Instant,
    next_maintenance_at: Instant,
    /// When a search or a count last found a row.
    last_found_at: Option<Instant>,
    last_settled_row: Option<SampleRow>,
}

impl InsertOnlyTable {
    /// `is_first_start` is true if no relay has run on the table.
    pub(in crate::messages::outbox) async fn open(
        retry_queue: &RetryQueue,
        mapping: &TableMapping,
        is_first_start: bool,
    ) -> Result<Self> {
        let store = &retry_queue.store;
        let catalog = Catalog::load(store, &mapping.table).await?;
        let columns = MessageColumns::resolve(store, &catalog, mapping).await?;
        if columns.id.is_nullable {
            return Err(Error::Schema(format!(
                "column {} of table {} can be NULL, so it cannot identify a sent row; set `columns.id` to the primary key",
                columns.id.name, mapping.table
            )));
        }
        let table = Self {
            order: RowOrder::resolve(&catalog, mapping)?,
            columns,
            created_at: TimeColumn::resolve("created_at", &mapping.created_at, &catalog, mapping)?,
            ledger: Ledger::new(store.get_backend(), &retry_queue.pipeline_key),
            progress_key: format!("progress:{}", retry_queue.pipeline_key),
            start: mapping.start,
            deletes_sent_rows: mapping.deletes_sent_rows,
            state: Mutex::new(ScanState {
                is_first_start,
                unread_rows: VecDeque::new(),
                page_row_limit: MAX_PAGE_ROWS,
                next_search_at: Instant::now(),
                next_maintenance_at: Instant::now(),
                last_found_at: None,
                last_settled_row: None,
            }),
        };
        sql::query_rows(&store.db, &table.build_page_query("NULL"), Vec::new()).await?;
        table.verify_start(store).await?;
        Ok(table)
    }

    /// Returns the statement that creates the ledger's table.
    pub(in crate::messages::outbox) fn get_create_statement(backend: DbBackend) -> &'static str {
        ledger::get_create_statement(backend)
    }

    /// Waits until the pause after the last search has ended.
    pub(in crate::messages::outbox) async fn wait_for_search_pause(&self) {
        let next_search_at = self.state.lock().next_search_at;
        sleep_until(next_search_at).await;
    }

    /// Searches for the rows of a new scan. With a `lease`, it also stores the progress and prunes the ledger.
    pub(in crate::messages::outbox) async fn start_scan(&self, store: &Store, lease: Option<&Lease>) -> Result<()> {
        self.wait_for_search_pause().await;
        let is_first_start = self.state.lock().is_first_start;
        if lease.is_some() && is_first_start {
            self.record_start(store).await?;
            self.state.lock().is_first_start = false;
        }
        let started_at = Instant::now();
        let search = with_search_timeout(self.search_rows(store)).await?;
        let next_search_at = Instant::now() + started_at.elapsed() * SEARCH_PAUSE_FACTOR;
        if let Some(lease) = lease {
            if !search.snapshot.is_progress_stored {
                // The progress was deleted, which asks for a new first start.
                return self.record_start(store).await.map(|()| self.state.lock().unread_rows.clear());
            }
            let next_maintenance_at = self.state.lock().next_maintenance_at;
            if started_at >= next_maintenance_at {
                match self.columns.backend {
                    DbBackend::Postgres => self.advance_horizon(store, lease, &search).await?,
                    _ => self.ledger.prune_deleted_rows(store, lease, &self.columns).await?,
                }
                self.state.lock().next_maintenance_at = Instant::now() + MAINTENANCE_INTERVAL;
            }
        }
        self.record_found_count(search.rows.len() as u64);
        let mut state = self.state.lock();
        state.next_search_at = next_search_at;
        state.unread_rows = search.rows.into();
        Ok(())
    }

    fn record_found_count(&self, row_count: u64) {
        if row_count > 0 {
            self.state.lock().last_found_at = Some(Instant::now());
        }
    }

    /// Returns the time since rows were last found, so that an idle table is searched again at doubling intervals. The
    /// database's statistics do not show every commit, in particular not one that closely follows another.
    pub fn get_next_search_delay(&self) -> Option<Duration> {
        self.state.lock().last_found_at.map(|time| time.elapsed())
    }

    fn build_page_query(&self, id_list: &str) -> String {
        let MessageColumns { table, payload, id, index_hint, .. } = &self.columns;
        let id = &id.quoted_name;
        if self.columns.backend == DbBackend::MySql {
            let fields = self.columns.build_select_list(payload);
            return format!("SELECT {fields} FROM {table} {index_hint} WHERE {id} IN ({id_list})");
        }
        // `OFFSET 0` makes PostgreSQL print a JSON payload once, and not for each of its three uses.
        format!(
            "SELECT {} FROM {table}, LATERAL (SELECT {payload} AS mqwarden_bytes OFFSET 0) mqwarden_payload \
             WHERE {id} IN ({id_list})",
            self.columns.build_select_list("mqwarden_bytes")
        )
    }

    /// Returns the next rows of the scan that `start_scan` began. On PostgreSQL, `row_id` is the row's transaction id.
    pub(in crate::messages::outbox) async fn read_page(
        &self,
        store: &Store,
        scan: &mut ScanCursor,
        max_payload_bytes: usize,
    ) -> Result<Vec<Row>> {
        let found_rows = {
            let state = self.state.lock();
            Vec::from_iter(state.unread_rows.iter().take(state.page_row_limit).cloned())
        };
        if found_rows.is_empty() {
            scan.set_in_progress(false);
            return Ok(Vec::new());
        }
        let now = read_clock(&store.db).await?;
        let mut rows_by_origin = HashMap::with_capacity(found_rows.len());
        let mut add_row = |result: &dyn RowReader| -> Result<()> {
            let row = self.columns.read_row(result, now)?;
            rows_by_origin.insert(row.origin.clone(), row);
            Ok(())
        };
        for id_list in sql::build_lists(found_rows.iter().map(|found| &found.origin)) {
            store.db.visit_rows(self.build_page_query(&id_list), false, &mut add_row).await?;
        }
        let mut rows =
            Vec::from_iter(found_rows.iter().filter_map(|found| {
                Some(Row { row_id: found.transaction_id, ..rows_by_origin.remove(&found.origin)? })
            }));
        let is_truncated = self.columns.load_payloads(store, &mut rows, max_payload_bytes).await?;
        let read_count = match rows.last() {
            _ if !is_truncated => found_rows.len(),
            Some(last) => found_rows.iter().position(|found| found.origin == last.origin).map_or(0, |index| index + 1),
            None => 0,
        };
        let mut state = self.state.lock();
        state.unread_rows.drain(..read_count);
        state.page_row_limit = (read_count.max(8) * 2).min(MAX_PAGE_ROWS);
        if state.unread_rows.is_empty() {
            state.unread_rows = VecDeque::new();
            state.page_row_limit = MAX_PAGE_ROWS;
        }
        scan.set_in_progress(!state.unread_rows.is_empty());
        Ok(rows)
    }

    /// Records that the rows of `dispositions` were delivered or moved to the retry queue.
    pub(in crate::messages::outbox) async fn record_rows(
        &self,
        transaction: &DatabaseTransaction,
        dispositions: &RowDispositions,
    ) -> Result<()> {
        if self.deletes_sent_rows {
            let origins = Vec::from_iter(dispositions.iter().map(|(row, _)| row.origin.as_str()));
            return self.columns.delete_rows(transaction, &origins, "1 = 1").await;
        }
        let entries = dispositions.iter().filter_map(|(row, _)| Some((row_id::get_encoded_id(row)?, row.row_id)));
        self.ledger.add_entries(transaction, entries.collect()).await?;
        if let Some((row, _)) = dispositions.last() {
            self.state.lock().last_settled_row =
                Some(SampleRow { origin: row.origin.clone(), transaction_id: row.row_id });
        }
        Ok(())
    }

    pub(in crate::messages::outbox) async fn get_backlog(&self, store: &Store) -> Result<Backlog> {
        let backlog = with_search_timeout(self.count_rows(store)).await?;
        self.record_found_count(backlog.row_count);
        Ok(backlog)
    }

    pub(in crate::messages::outbox) async fn verify_privileges(&self, store: &Store) -> Result<()> {
        use Operation::{Delete, Insert, Select, Update};
        let operations: &[Operation] = if self.deletes_sent_rows { &[Select, Delete] } else { &[Select] };
        verify_operations(store, &self.columns.table, operations).await?;
        verify_operations(store, ledger::TABLE, &[Select, Insert, Update { column: "relayed_xid" }, Delete]).await
    }
}
