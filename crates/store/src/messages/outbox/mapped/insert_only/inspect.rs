//! Reports, for `check --connect`, the order that an insert-only table keeps and the writes that polling cannot see.

use sea_orm::DbBackend;

use super::{InsertOnlyTable, order::SortKey, search::begin_search_transaction};
use crate::{
    Result, Store,
    outbox::mapped::{
        TableInspection,
        columns::{Catalog, ColumnKind},
    },
    sql,
};

const ADD_COUNTER_ADVICE: &str = "add an AUTO_INCREMENT column with a unique index to the table";

impl InsertOnlyTable {
    /// `table_name` is the table's name in the config.
    pub(in crate::messages::outbox) async fn inspect(
        &self,
        store: &Store,
        table_name: &str,
    ) -> Result<TableInspection> {
        let transaction = begin_search_transaction(store).await?;
        let snapshot = self.read_snapshot(&transaction).await?;
        transaction.commit().await?;
        let is_mysql = self.columns.backend == DbBackend::MySql;
        let id = &self.columns.id;
        let mut warnings = Vec::new();
        let order = match self.order.choose_sort_key(self.columns.backend, snapshot.has_commit_times()) {
            SortKey::CommitTime => "by commit".to_owned(),
            SortKey::Column(column) => {
                if is_mysql && column.kind == ColumnKind::Time && column.fraction_digits == 0 {
                    warnings.push(format!(
                        "column {} has no fractions of a second, so messages of one key and second can be reordered; \
                         {ADD_COUNTER_ADVICE}",
                        column.name
                    ));
                }
                format!("by column {}", column.name)
            }
            SortKey::TransactionId => {
                warnings.push(
                    "if two transactions that write one key overlap, their messages can be sent in the order of their \
                     first writes, not of their commits; set track_commit_timestamp = on in PostgreSQL"
                        .into(),
                );
                "by transaction id".to_owned()
            }
            SortKey::Id => {
                warnings.push(format!(
                    "no column gives the order of insertion, so messages of one key can be reordered; \
                     {ADD_COUNTER_ADVICE}, or set `columns.order` to {:?} if the ids sort by time",
                    id.name
                ));
                "none".to_owned()
            }
        };
        if !Catalog::load(store, table_name).await?.has_unique_index(store, id).await? {
            warnings.push(format!(
                "column {} has no unique index, and a row that repeats the id of another row can be lost; set \
                 `columns.id` to the primary key of table {table_name}",
                id.name
            ));
        }
        if is_mysql && id.is_counter && !self.deletes_sent_rows {
            warnings.push(format!(
                "a row that reuses the id of a sent row is not sent; do not truncate table {table_name} or reset its \
                 counter"
            ));
        }
        // Once mqwarden deletes rows itself, the statistics say nothing about the application.
        if !self.deletes_sent_rows || self.state.lock().is_first_start {
            warnings.extend(self.list_write_warnings(store, table_name).await?);
        }
        Ok(TableInspection { order, warnings })
    }

    /// Returns warnings about the deletions and updates that the database's statistics show.
    async fn list_write_warnings(&self, store: &Store, table_name: &str) -> Result<Vec<String>> {
        let table = &self.columns.table;
        let query = if self.columns.backend == DbBackend::MySql {
            let (schema, name) = match table_name.split_once('.') {
                Some((schema, name)) => (format!("'{schema}'"), name),
                None => ("DATABASE()".to_owned(), table_name),
            };
            // InnoDB records only that the table was modified since the server started.
            format!(
                "SELECT COUNT(update_time), CAST(0 AS SIGNED) FROM information_schema.tables \
                 WHERE table_schema = {schema} AND table_name = '{name}'"
            )
        } else {
            format!(
                "SELECT pg_stat_get_tuples_deleted(CAST('{table}' AS regclass)), \
                 pg_stat_get_tuples_updated(CAST('{table}' AS regclass))"
            )
        };
        let statistics = sql::query_rows(&store.db, &query, Vec::new()).await?.remove(0);
        let has_deletions = sql::get_value::<i64>(&statistics, 0)? > 0;
        let update_count = sql::get_value::<i64>(&statistics, 1)?;
        let is_empty =
            sql::query_rows(&store.db, &format!("SELECT 1 FROM {table} LIMIT 1"), Vec::new()).await?.is_empty();
        let mut warnings = Vec::new();
        if has_deletions && is_empty {
            warnings.push(format!(
                "table {table_name} is empty although rows were inserted. If the application deletes a row in the \
                 transaction that inserts it, polling never sees the row and its message is lost; remove that DELETE \
                 (in Quarkus, set quarkus.debezium-outbox.remove-after-insert=false), and set delete_sent = true"
            ));
        }
        if update_count > 0 {
            warnings.push(format!(
                "{update_count} row(s) of table {table_name} were updated; Debezium ignores an update, whereas mqwarden \
                 can send the row again"
            ));
        }
        Ok(warnings)
    }
}
