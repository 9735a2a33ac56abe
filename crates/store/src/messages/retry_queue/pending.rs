//! The messages that a store outbox has accepted and not yet tried to send, as `dead` shows them for a removed outbox.
//!
//! Their `row_id`s are negated, so that they differ from those of the retry queue.

use jiff::Timestamp;
use mqwarden_core::{
    message::{Message, Text},
    pipeline::MessageCounts,
    records::{MessageState, QueuedMessage, parse_headers},
};
use sea_orm::{DbBackend, QueryResult};

use super::{RetryQueue, STORE_OUTBOX_PREFIX, Selection};
use crate::{Result, sql, store::with_timeout};

fn parse_pending_message(row: &QueryResult) -> Result<QueuedMessage> {
    let parse_text =
        |index| sql::get_value::<Option<String>>(row, index).map(|text| text.filter(|text| !text.is_empty()));
    let mut message = Message {
        id: sql::get_value(row, 1)?,
        topic: sql::get_value(row, 2)?,
        key: sql::get_value::<Option<Vec<u8>>>(row, 3)?.map(|key| Text(key.into())),
        tag: parse_text(4)?,
        content_type: parse_text(5)?,
        ..Message::default()
    };
    parse_headers(&mut message, parse_text(6)?);
    Ok(QueuedMessage {
        row_id: -sql::get_value::<i64>(row, 0)?,
        state: MessageState::Pending,
        changed_at: Timestamp::from_microsecond(sql::get_value(row, 7)?).unwrap_or(Timestamp::MAX),
        attempts: 0,
        error: String::new(),
        output: None,
        size: sql::get_value::<i64>(row, 8)? as u64,
        message,
    })
}

impl RetryQueue {
    pub(super) fn get_store_outbox_name(&self) -> Option<&str> {
        self.pipeline_key.strip_prefix(STORE_OUTBOX_PREFIX)
    }

    /// Returns the `FROM` and `WHERE` clauses for the pending rows. They match no row unless this is a store outbox.
    fn format_pending_rows(&self) -> String {
        format!("FROM mqwarden_sends WHERE outbox = '{}'", self.get_store_outbox_name().unwrap_or_default())
    }

    fn format_pending_columns(&self) -> String {
        let backend = self.store.get_backend();
        let key = if backend == DbBackend::Postgres { "convert_to(message_key, 'UTF8')" } else { "message_key" };
        format!(
            "id, message_id, topic, {key}, tag, content_type, headers, created_at, {}",
            sql::build_byte_length(backend, "payload")
        )
    }

    /// Adds the pending messages to `counts`.
    pub async fn add_pending_counts(&self, counts: &mut MessageCounts) -> Result<()> {
        let query = format!("SELECT COUNT(*), MIN(created_at) {}", self.format_pending_rows());
        for row in with_timeout(sql::query_rows(&self.store.db, &query, Vec::new())).await? {
            let oldest =
                sql::get_value::<Option<i64>>(&row, 1)?.and_then(|time| Timestamp::from_microsecond(time).ok());
            counts.backlog_count += sql::get_value::<i64>(&row, 0)? as u64;
            counts.oldest_timestamp = counts.oldest_timestamp.into_iter().chain(oldest).min();
        }
        Ok(())
    }

    /// Returns one page of the pending messages, newest first.
    pub async fn list_pending_messages(&self, offset: u64, limit: u64) -> Result<Vec<QueuedMessage>> {
        let query = format!(
            "SELECT {} {} ORDER BY id DESC LIMIT {limit} OFFSET {offset}",
            self.format_pending_columns(),
            self.format_pending_rows()
        );
        with_timeout(sql::query_rows(&self.store.db, &query, Vec::new()))
            .await?
            .iter()
            .map(parse_pending_message)
            .collect()
    }

    pub async fn get_pending_message(&self, row_id: i64) -> Result<Option<QueuedMessage>> {
        let query = format!(
            "SELECT {}, payload {} AND id = {}",
            self.format_pending_columns(),
            self.format_pending_rows(),
            row_id.saturating_neg()
        );
        let Some(row) = with_timeout(sql::query_rows(&self.store.db, &query, Vec::new())).await?.pop() else {
            return Ok(None);
        };
        let mut pending_message = parse_pending_message(&row)?;
        pending_message.message.payload = sql::get_value::<Vec<u8>>(&row, 9)?.into();
        Ok(Some(pending_message))
    }

    /// Deletes the selected pending messages, and returns their count.
    pub async fn delete_pending_messages(&self, selection: Selection<'_>) -> Result<u64> {
        let conditions = match selection {
            Selection::All => vec![String::new()],
            Selection::RowIds(row_ids) => {
                let lists = sql::build_lists(row_ids.iter().map(|row_id| row_id.saturating_neg()));
                lists.iter().map(|id_list| format!("AND id IN ({id_list})")).collect()
            }
        };
        let mut dropped_count = 0;
        for condition in conditions {
            let delete = format!("DELETE {} {condition}", self.format_pending_rows());
            dropped_count += with_timeout(sql::execute_statement(&self.store.writer, &delete, Vec::new())).await?;
        }
        Ok(dropped_count)
    }
}
