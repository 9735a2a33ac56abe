//! Finds the stored messages of routes and store outboxes by name, and moves them to another name.

use std::collections::BTreeSet;

use mqwarden_core::{delivery::retry_queue::RowState, message::Message};
use sea_orm::DatabaseTransaction;

use super::{
    RetryQueue,
    predecessors::find_first_ids,
    state::{HEAD_STATES, UNDELIVERED_STATES, format_states},
};
use crate::{Lease, Result, Store, limits::MAX_ROWS_PER_STATEMENT, sql, store::with_timeout};

/// The prefix of `LeaseName::Route`, by which a stored pipeline key is parsed.
pub const ROUTE_PREFIX: &str = "route:";
/// The prefix of `LeaseName::StoreOutbox`.
pub const STORE_OUTBOX_PREFIX: &str = "outbox:";

impl Store {
    /// Returns the pipeline key of each route and store outbox that has undelivered messages.
    pub async fn list_pipelines_with_messages(&self) -> Result<BTreeSet<String>> {
        let outboxes = self.list_distinct_values("mqwarden_sends", "outbox").await?;
        let mut pipeline_keys = BTreeSet::from_iter(outboxes.iter().map(|name| format!("{STORE_OUTBOX_PREFIX}{name}")));
        for pipeline_key in self.list_distinct_values("mqwarden_shelf", "flow").await? {
            let is_named = pipeline_key.starts_with(ROUTE_PREFIX) || pipeline_key.starts_with(STORE_OUTBOX_PREFIX);
            if is_named && self.has_undelivered_rows(&pipeline_key).await? {
                pipeline_keys.insert(pipeline_key);
            }
        }
        Ok(pipeline_keys)
    }

    /// Probes the index once for each value, because `SELECT DISTINCT` would scan the whole index.
    async fn list_distinct_values(&self, table: &str, column: &str) -> Result<Vec<String>> {
        let query = format!("SELECT {column} FROM {table} WHERE {column} > ? ORDER BY {column} LIMIT 1");
        let mut values = Vec::<String>::new();
        loop {
            let last_value = values.last().cloned().unwrap_or_default();
            match with_timeout(sql::query_rows(&self.db, &query, vec![last_value.into()])).await?.first() {
                Some(row) => values.push(sql::get_value(row, 0)?),
                None => return Ok(values),
            }
        }
    }

    pub(super) async fn has_undelivered_rows(&self, pipeline_key: &str) -> Result<bool> {
        let query = format!(
            "SELECT state FROM mqwarden_shelf WHERE flow = ? AND state <= {dead} ORDER BY state LIMIT 1",
            dead = RowState::Dead as i64
        );
        Ok(!with_timeout(sql::query_rows(&self.db, &query, vec![pipeline_key.into()])).await?.is_empty())
    }

    pub(super) async fn is_lease_held(&self, name: &str) -> Result<bool> {
        let query =
            format!("SELECT fence FROM mqwarden_leases WHERE name = ? AND expires_at >= {}", self.get_now_sql());
        Ok(!with_timeout(sql::query_rows(&self.db, &query, vec![name.into()])).await?.is_empty())
    }
}

impl RetryQueue {
    /// Moves every undelivered message to `target`, which is in the same database, and returns their count.
    ///
    /// `lease` is this pipeline's lease. Each key moves in one transaction, and its rows are then ordered by insertion.
    /// After an error, the call can be repeated.
    pub async fn move_messages(&self, lease: &Lease, target: &Self) -> Result<u64> {
        if !target.find_pipelines_with_same_source().await?.contains(&self.pipeline_key) {
            self.remove_sequence_numbers(lease).await?;
        }
        let outputs = self.get_command_outputs().await?;
        if !outputs.is_empty() {
            target.save_command_outputs(outputs).await?;
        }
        let mut total_count = 0;
        loop {
            self.store.renew_lease(lease).await?;
            let move_batch = async {
                let transaction = self.store.begin_fenced_transaction(lease).await?;
                let lock_target =
                    format!("UPDATE mqwarden_leases SET uses = uses + 1 WHERE name = '{}'", target.pipeline_key);
                sql::execute_statement(&transaction, &lock_target, Vec::new()).await?;
                let mut moved_count = self.move_keyed_rows(&transaction, target).await?;
                if moved_count == 0 {
                    moved_count = self.move_unkeyed_rows(&transaction, target).await?;
                }
                if moved_count == 0 {
                    moved_count = self.move_pending_rows(&transaction, target).await?;
                }
                transaction.commit().await?;
                Ok(moved_count)
            };
            match with_timeout(move_batch).await? {
                0 => return Ok(total_count),
                moved_count => total_count += moved_count,
            }
        }
    }

    /// The target may have delivered higher sequence numbers on the same keys, so a consumer would discard these
    /// messages.
    async fn remove_sequence_numbers(&self, lease: &Lease) -> Result<()> {
        let mut last_id = 0;
        loop {
            let query = format!(
                "SELECT id, envelope {} AND id > {last_id} ORDER BY id LIMIT {MAX_ROWS_PER_STATEMENT}",
                self.build_from_clause(UNDELIVERED_STATES)
            );
            self.store.renew_lease(lease).await?;
            let rewrite_page = async {
                let transaction = self.store.begin_fenced_transaction(lease).await?;
                let rows = sql::query_rows(&transaction, &query, Vec::new()).await?;
                for row in &rows {
                    let message = serde_json::from_str::<Message>(&sql::get_value::<String>(row, 1)?).ok();
                    if let Some(message) = message.filter(|message| message.sequence.is_some()) {
                        let envelope = serde_json::to_string(&Message { sequence: None, ..message })?;
                        let values = vec![envelope.into(), sql::get_value::<i64>(row, 0)?.into()];
                        let update = "UPDATE mqwarden_shelf SET envelope = ? WHERE id = ?";
                        sql::execute_statement(&transaction, update, values).await?;
                    }
                }
                transaction.commit().await?;
                rows.last().map(|row| sql::get_value::<i64>(row, 0)).transpose()
            };
            match with_timeout(rewrite_page).await? {
                Some(id) => last_id = id,
                None => return Ok(()),
            }
        }
    }

    async fn move_keyed_rows(&self, transaction: &DatabaseTransaction, target: &Self) -> Result<u64> {
        let query = format!(
            "SELECT lane {} AND lane > 0 ORDER BY state, lane LIMIT {}",
            self.build_from_clause(UNDELIVERED_STATES),
            sql::MAX_LIST_LENGTH
        );
        let keys = BTreeSet::from_iter(sql::query_column::<i64>(transaction, &query).await?);
        if keys.is_empty() {
            return Ok(0);
        }
        let key_list = sql::build_lists(&keys).concat();
        let target_due_query =
            format!("SELECT id {} AND lane IN ({key_list})", target.build_from_clause(&[RowState::Due]));
        if !sql::query_column::<i64>(transaction, &target_due_query).await?.is_empty() {
            target.revoke_lease(transaction).await?;
        }
        let update = format!(
            "UPDATE mqwarden_shelf SET flow = '{}' WHERE flow = '{}' AND state IN ({}) AND lane IN ({key_list})",
            target.pipeline_key,
            self.pipeline_key,
            format_states(UNDELIVERED_STATES)
        );
        let moved_count = sql::execute_statement(transaction, &update, Vec::new()).await?;

        // A key may now have two heads, or one that is not its first row.
        let first_ids = find_first_ids(transaction, std::slice::from_ref(&target.pipeline_key), &keys).await?;
        let first_ids = BTreeSet::from_iter(first_ids.into_values());
        let head_query = format!("SELECT id {} AND lane IN ({key_list})", target.build_from_clause(HEAD_STATES));
        let head_ids = BTreeSet::from_iter(sql::query_column::<i64>(transaction, &head_query).await?);
        for id_list in sql::build_lists(head_ids.difference(&first_ids)) {
            let update = format!(
                "UPDATE mqwarden_shelf SET state = {blocked} WHERE id IN ({id_list})",
                blocked = RowState::Blocked as i64
            );
            sql::execute_statement(transaction, &update, Vec::new()).await?;
        }
        target.promote_heads(transaction, keys).await?;
        Ok(moved_count)
    }

    async fn move_unkeyed_rows(&self, transaction: &DatabaseTransaction, target: &Self) -> Result<u64> {
        let query = format!(
            "SELECT id {} AND lane = 0 LIMIT {}",
            self.build_from_clause(UNDELIVERED_STATES),
            sql::MAX_LIST_LENGTH
        );
        let Some(id_list) = sql::build_lists(sql::query_column::<i64>(transaction, &query).await?).pop() else {
            return Ok(0);
        };
        let update = format!("UPDATE mqwarden_shelf SET flow = '{}' WHERE id IN ({id_list})", target.pipeline_key);
        sql::execute_statement(transaction, &update, Vec::new()).await
    }

    /// Moves all pending rows in one statement, so that the target reads them in order with its own rows.
    async fn move_pending_rows(&self, transaction: &DatabaseTransaction, target: &Self) -> Result<u64> {
        let Some(source_name) = self.get_store_outbox_name() else { return Ok(0) };
        let Some(target_name) = target.get_store_outbox_name() else { return Ok(0) };
        let update = "UPDATE mqwarden_sends SET outbox = ? WHERE outbox = ?";
        let moved_count =
            sql::execute_statement(transaction, update, vec![target_name.into(), source_name.into()]).await?;
        if moved_count > 0 {
            target.revoke_lease(transaction).await?;
        }
        Ok(moved_count)
    }

    /// Makes the lease holder discard the rows that it has read, which may no longer be the first of their keys.
    async fn revoke_lease(&self, transaction: &DatabaseTransaction) -> Result<()> {
        let update = format!("UPDATE mqwarden_leases SET fence = fence + 1 WHERE name = '{}'", self.pipeline_key);
        sql::execute_statement(transaction, &update, Vec::new()).await.map(drop)
    }
}
