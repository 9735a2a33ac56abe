//! Helpers for raw SQL on the message tables. Only numbers and validated names may be interpolated into a statement.

use sea_orm::{
    ConnectionTrait, DbBackend, QueryResult, Statement, TryGetable, Value,
    sea_query::{IntoIden, MysqlQueryBuilder, PostgresQueryBuilder, QuotedBuilder},
};

use crate::{Error, Result, limits::MAX_ROWS_PER_STATEMENT};

/// MariaDB turns a longer list into a subquery, which it may run without the index.
pub const MAX_LIST_LENGTH: usize = 999;

/// The size limit of a multi-row statement.
const MAX_BATCH_BYTES: usize = 1 << 20;
/// A smaller statement is sent without reading `max_allowed_packet`, which no server's default puts below 1 MiB.
const MIN_CHECKED_BYTES: usize = 64 << 10;

/// Builds a statement from `sql`, in which `?` is the placeholder on every database.
fn build_statement(db: &impl ConnectionTrait, sql: &str, values: Vec<Value>) -> Statement {
    let backend = db.get_database_backend();
    let number_placeholder =
        |(index, part): (usize, &str)| if index == 0 { part.to_owned() } else { format!("${index}{part}") };
    let sql = if backend == DbBackend::Postgres {
        sql.split('?').enumerate().map(number_placeholder).collect()
    } else {
        sql.to_owned()
    };
    Statement::from_sql_and_values(backend, sql, values)
}

pub async fn query_rows(db: &impl ConnectionTrait, sql: &str, values: Vec<Value>) -> Result<Vec<QueryResult>> {
    Ok(db.query_all_raw(build_statement(db, sql, values)).await?)
}

/// Returns the first column of every row of the query `sql`.
pub async fn query_column<T: TryGetable>(db: &impl ConnectionTrait, sql: &str) -> Result<Vec<T>> {
    query_rows(db, sql, Vec::new()).await?.iter().map(|row| get_value(row, 0)).collect()
}

/// Returns the number of affected rows.
pub async fn execute_statement(db: &impl ConnectionTrait, sql: &str, values: Vec<Value>) -> Result<u64> {
    let result = if values.is_empty() {
        db.execute_unprepared(sql).await
    } else {
        db.execute_raw(build_statement(db, sql, values)).await
    };
    Ok(result?.rows_affected())
}

/// Returns an upper bound of the bytes that `values` take in a packet.
fn estimate_size(values: &[Value]) -> usize {
    const VALUE_OVERHEAD_BYTES: usize = 24;
    let sizes = values.iter().map(|value| match value {
        Value::Bytes(Some(bytes)) => bytes.len(),
        Value::String(Some(text)) => text.len(),
        _ => 0,
    });
    sizes.map(|size| size + VALUE_OVERHEAD_BYTES).sum()
}

/// Returns the session's `max_allowed_packet`, or `usize::MAX` if no limit applies to a statement of `size` bytes.
async fn get_packet_limit(db: &impl ConnectionTrait, size: usize) -> Result<usize> {
    if db.get_database_backend() != DbBackend::MySql || size < MIN_CHECKED_BYTES {
        return Ok(usize::MAX);
    }
    let limits = query_column::<i64>(db, "SELECT CAST(@@max_allowed_packet AS SIGNED)").await?;
    Ok(limits.first().map_or(usize::MAX, |limit| *limit as usize))
}

/// Fails if a row of `size` bytes exceeds `max_allowed_packet`. MySQL would close the connection without a reason.
pub async fn check_row_size(db: &impl ConnectionTrait, size: usize) -> Result<()> {
    let limit = get_packet_limit(db, size).await?;
    if size > limit { Err(Error::PacketTooLarge { size, limit }) } else { Ok(()) }
}

/// Inserts `rows` into `target`, in batches within the row and packet limits. Each row is an SQL tuple and its values.
///
/// If one row exceeds `max_allowed_packet`, it inserts none and returns `Error::PacketTooLarge`.
pub async fn insert_rows(
    db: &impl ConnectionTrait,
    target: &str,
    rows: impl Iterator<Item = (String, Vec<Value>)>,
) -> Result<()> {
    let rows = Vec::from_iter(rows);
    let sizes = Vec::from_iter(rows.iter().map(|(_, values)| estimate_size(values)));
    let limit = get_packet_limit(db, sizes.iter().sum()).await?;
    if let Some(&size) = sizes.iter().find(|size| **size > limit) {
        return Err(Error::PacketTooLarge { size, limit });
    }
    let max_batch_bytes = limit.min(MAX_BATCH_BYTES);
    let mut rows = rows.into_iter().zip(sizes).peekable();
    while rows.peek().is_some() {
        let mut tuples = Vec::new();
        let mut values = Vec::new();
        let mut batch_bytes = 0;
        while tuples.len() < MAX_ROWS_PER_STATEMENT
            && let Some(((tuple, row_values), size)) =
                rows.next_if(|(_, size)| tuples.is_empty() || batch_bytes + size < max_batch_bytes)
        {
            batch_bytes += size;
            tuples.push(tuple);
            values.extend(row_values);
        }
        execute_statement(db, &format!("INSERT INTO {target} VALUES {}", tuples.join(",")), values).await?;
    }
    Ok(())
}

pub fn get_value<T: TryGetable>(row: &QueryResult, index: usize) -> Result<T> {
    Ok(row.try_get_by_index(index)?)
}

/// Joins `items` into comma-separated lists for `IN (…)`, each with at most `MAX_LIST_LENGTH` items.
pub fn build_lists<T: ToString>(items: impl IntoIterator<Item = T>) -> Vec<String> {
    let items = Vec::from_iter(items.into_iter().map(|item| item.to_string()));
    items.chunks(MAX_LIST_LENGTH).map(|chunk| chunk.join(",")).collect()
}

/// Returns a `LIMIT` clause for reading the first rows of an index. After a burst of inserts, PostgreSQL underestimates
/// a range and sorts all of it for each page. A subquery hides the limit, so it chooses a fast-start plan instead.
pub fn build_limit_clause(backend: DbBackend, row_count: usize) -> String {
    if backend == DbBackend::Postgres { format!("LIMIT (SELECT {row_count})") } else { format!("LIMIT {row_count}") }
}

/// Casts the integer `expression` to a 64-bit integer.
pub fn cast_to_bigint(backend: DbBackend, expression: &str) -> String {
    format!("CAST({expression} AS {})", if backend == DbBackend::MySql { "SIGNED" } else { "BIGINT" })
}

/// Returns SQL for the length of `column` in bytes.
pub fn build_byte_length(backend: DbBackend, column: &str) -> String {
    cast_to_bigint(
        backend,
        &format!("{}({column})", if backend == DbBackend::Postgres { "OCTET_LENGTH" } else { "LENGTH" }),
    )
}

/// Quotes `name`, which may be a reserved word or have a schema prefix. SQLite quotes like PostgreSQL.
pub fn quote_identifier(backend: DbBackend, name: &str) -> String {
    let quote_part = |part: &str| {
        let identifier = part.to_owned().into_iden();
        let mut quoted_part = String::new();
        match backend {
            DbBackend::MySql => MysqlQueryBuilder.prepare_iden(&identifier, &mut quoted_part),
            _ => PostgresQueryBuilder.prepare_iden(&identifier, &mut quoted_part),
        }
        quoted_part
    };
    Vec::from_iter(name.split('.').map(quote_part)).join(".")
}

/// Returns SQL for the name of the session's default schema, on PostgreSQL or MySQL.
pub fn get_current_schema_sql(backend: DbBackend) -> &'static str {
    if backend == DbBackend::MySql { "DATABASE()" } else { "current_schema()" }
}
