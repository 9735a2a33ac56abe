//! Copies a whole store between any two of SQLite, PostgreSQL and MySQL.

use sea_orm::{
    AccessMode, ConnectionTrait, DatabaseTransaction, DbBackend, IsolationLevel, QueryResult, TransactionOptions, Value,
};

use crate::{
    Error, Location, Result, Store,
    limits::MAX_ROWS_PER_STATEMENT,
    migrations::{
        MIGRATIONS, Migration, get_store_format,
        schema::{self, ColumnType, TableSchema},
    },
    sql,
    store::with_timeout,
};

/// The size limit of one page of rows. A single larger row is still copied.
const MAX_PAGE_BYTES: i64 = 8 << 20;
const MAX_PAGE_ROWS: usize = MAX_ROWS_PER_STATEMENT * 10;

impl Store {
    /// Copies a snapshot of `source_location` into the empty `target_location` in one transaction. The source may be
    /// in use, and is not modified. The copy has the source's format. Returns the row count of each table.
    pub async fn copy_store(
        source_location: &Location,
        target_location: &Location,
    ) -> Result<Vec<(&'static str, usize)>> {
        Self::copy_with_migrations(source_location, target_location, MIGRATIONS).await
    }

    /// Like `copy_store`, for a store to which a prefix of `migrations` has been applied.
    pub async fn copy_with_migrations(
        source_location: &Location,
        target_location: &Location,
        migrations: &[Migration],
    ) -> Result<Vec<(&'static str, usize)>> {
        let build_missing_source_error = || Error::Schema(format!("there is no store at {source_location}"));
        if matches!(source_location, Location::Sqlite(path) if !path.exists()) {
            return Err(build_missing_source_error());
        }
        let source = Self::connect(source_location).await?;
        let format = with_timeout(get_store_format(&source.db, migrations)).await?;
        if format == 0 {
            return Err(build_missing_source_error());
        }
        let tables = schema::get_tables(&migrations[..format]);
        let build_target_in_use_error = || {
            Error::Schema(format!(
                "the target {target_location} has been used; specify a new file or an empty database"
            ))
        };
        let _target_lock = target_location.lock_sqlite_file()?;
        // Check the target's format before opening it, because opening would migrate an existing older store.
        let target_format =
            with_timeout(get_store_format(&Self::connect(target_location).await?.db, migrations)).await?;
        if target_format != 0 && target_format != format {
            return Err(build_target_in_use_error());
        }
        let target = Self::open_with_migrations(target_location, &migrations[..format]).await?;
        let mut options = TransactionOptions::default();
        if source.get_backend() != DbBackend::Sqlite {
            options.isolation_level = Some(IsolationLevel::RepeatableRead);
            options.access_mode = Some(AccessMode::ReadOnly);
        }
        let source_transaction = with_timeout(async { Ok(source.db.begin(options).await?) }).await?;
        let target_transaction = with_timeout(target.begin_write_transaction()).await?;
        let mut row_counts = Vec::new();
        for table in &tables {
            let query = format!("SELECT 1 FROM {} LIMIT 1", table.name);
            let rows = with_timeout(sql::query_rows(&target_transaction, &query, Vec::new())).await?;
            if !rows.is_empty() {
                return Err(build_target_in_use_error());
            }
        }
        for table in &tables {
            let row_count = copy_table(table, &source_transaction, &target_transaction).await?;
            row_counts.push((table.name, row_count));
        }
        // The commit has no timeout: it can be slow, and cancelling it would leave its outcome unknown.
        target_transaction.commit().await?;
        drop(source_transaction);
        target.close().await;
        Ok(row_counts)
    }
}

/// Returns the number of copied rows.
async fn copy_table(table: &TableSchema, source: &DatabaseTransaction, target: &DatabaseTransaction) -> Result<usize> {
    let mut last_key = None;
    let mut row_count = 0;
    loop {
        let rows = with_timeout(read_page(table, source, last_key)).await?;
        let Some(last_row) = rows.last() else { break };
        last_key = Some(last_row[0].clone());
        row_count += rows.len();
        with_timeout(insert_page(table, target, rows)).await?;
    }
    // Only PostgreSQL needs its sequence advanced. SQLite and MySQL continue from the highest id.
    if target.get_database_backend() == DbBackend::Postgres
        && let (key_column, ColumnType::Serial) = table.columns[0]
    {
        let name = table.name;
        let advance_sequence =
            format!("SELECT setval(pg_get_serial_sequence('{name}', '{key_column}'), MAX({key_column})) FROM {name}");
        with_timeout(sql::query_rows(target, &advance_sequence, Vec::new())).await?;
    }
    Ok(row_count)
}

/// Returns the values of the rows after `last_key`, up to `MAX_PAGE_ROWS` and `MAX_PAGE_BYTES`.
async fn read_page(
    table: &TableSchema,
    source: &DatabaseTransaction,
    last_key: Option<Value>,
) -> Result<Vec<Vec<Value>>> {
    let backend = source.get_database_backend();
    let large_columns =
        table.columns.iter().filter(|(_, column_type)| matches!(column_type, ColumnType::Text | ColumnType::Bytes));
    let size_expression = large_columns.fold(sql::cast_to_bigint(backend, "0"), |sum, (name, _)| {
        format!("{sum} + {}", sql::build_byte_length(backend, name))
    });
    let size_query = format!("SELECT {size_expression} {}", table.build_page_clause(last_key.is_some(), MAX_PAGE_ROWS));
    let mut row_count = 0;
    let mut page_bytes = 0;
    for row in sql::query_rows(source, &size_query, Vec::from_iter(last_key.clone())).await? {
        row_count += usize::from(page_bytes < MAX_PAGE_BYTES);
        page_bytes += sql::get_value::<i64>(&row, 0)?;
    }

    let query =
        format!("SELECT {} {}", table.format_column_names(), table.build_page_clause(last_key.is_some(), row_count));
    let read_row = |row: &QueryResult| {
        table.columns.iter().enumerate().map(|(index, (_, column_type))| column_type.read_value(row, index)).collect()
    };
    sql::query_rows(source, &query, Vec::from_iter(last_key)).await?.iter().map(read_row).collect()
}

async fn insert_page(table: &TableSchema, target: &DatabaseTransaction, rows: Vec<Vec<Value>>) -> Result<()> {
    let insert_target = format!("{} ({})", table.name, table.format_column_names());
    let placeholders = format!("({})", vec!["?"; table.columns.len()].join(","));
    sql::insert_rows(target, &insert_target, rows.into_iter().map(|row| (placeholders.clone(), row))).await
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use mqwarden_core::records::{AuditAction, AuditEntry};

    use super::*;

    #[tokio::test]
    async fn copy_has_all_rows_of_multi_page_table() {
        let directory = tempfile::tempdir().unwrap();
        let [source, target] = ["source.db", "target.db"].map(|name| Location::Sqlite(directory.path().join(name)));
        let store = Store::open(&source).await.unwrap();
        // The first two entries fill a page.
        let detail = "x".repeat(MAX_PAGE_BYTES as usize / 2);
        for index in 0..3 {
            let entry = AuditEntry::new(Timestamp::UNIX_EPOCH, "admin", AuditAction::RuleImport, index, &detail);
            store.record_audit_entry(&entry).await.unwrap();
        }

        let row_counts = Store::copy_store(&source, &target).await.unwrap();
        assert!(row_counts.contains(&("mqwarden_audit", 3)), "{row_counts:?}");
        let entries = Store::open(&target).await.unwrap().list_audit_entries(1, 10).await.unwrap();
        assert_eq!(Vec::from_iter(entries.iter().map(|entry| entry.subject.as_str())), ["1", "0"]);
    }
}
