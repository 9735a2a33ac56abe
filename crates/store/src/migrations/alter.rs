//! Executes one step of a migration.
//!
//! MySQL cannot roll back DDL, so each schema change first checks the catalog and is safe to run again.

use sea_orm::{
    ConnectionTrait, DatabaseTransaction, DbBackend, Value,
    sea_query::{self, Index},
};

use super::schema::{self, ColumnType, RowRewrite, SchemaChange, TableDefinition, TableSchema};
use crate::{Error, Result, limits::MAX_ROWS_PER_STATEMENT, sql};

async fn has_rows(db: &impl ConnectionTrait, query: &str) -> Result<bool> {
    Ok(!sql::query_rows(db, query, Vec::new()).await?.is_empty())
}

/// Returns a query for the rows about `table` in `view` of the information schema.
fn build_catalog_query(backend: DbBackend, view: &str, table: &str) -> String {
    let schema = sql::get_current_schema_sql(backend);
    format!("SELECT 1 FROM information_schema.{view} WHERE table_schema = {schema} AND table_name = '{table}'")
}

pub async fn has_table(db: &impl ConnectionTrait, table: &str) -> Result<bool> {
    let query = match db.get_database_backend() {
        DbBackend::Sqlite => format!("SELECT 1 FROM sqlite_master WHERE name = '{table}'"),
        backend => build_catalog_query(backend, "tables", table),
    };
    has_rows(db, &query).await
}

async fn has_column(db: &impl ConnectionTrait, table: &str, column: &str) -> Result<bool> {
    let query = match db.get_database_backend() {
        DbBackend::Sqlite => format!("SELECT 1 FROM pragma_table_info('{table}') WHERE name = '{column}'"),
        backend => format!("{} AND column_name = '{column}'", build_catalog_query(backend, "columns", table)),
    };
    has_rows(db, &query).await
}

async fn has_primary_key(db: &impl ConnectionTrait, table: &str) -> Result<bool> {
    let query = match db.get_database_backend() {
        DbBackend::Sqlite => format!("SELECT 1 FROM pragma_table_info('{table}') WHERE pk > 0"),
        backend => {
            format!("{} AND constraint_type = 'PRIMARY KEY'", build_catalog_query(backend, "table_constraints", table))
        }
    };
    has_rows(db, &query).await
}

pub async fn apply_change(transaction: &DatabaseTransaction, change: &SchemaChange) -> Result<()> {
    for statement in plan_change(transaction, change).await? {
        transaction.execute_unprepared(&statement).await?;
    }
    Ok(())
}

/// Returns the statements that `change` still requires.
async fn plan_change(db: &DatabaseTransaction, change: &SchemaChange) -> Result<Vec<String>> {
    let backend = db.get_database_backend();
    let statement = match *change {
        SchemaChange::CreateTable(ref create) => return Ok(create.build_statements(backend)),
        SchemaChange::AddColumn { table, column, column_type } if !has_column(db, table, column).await? => {
            let mut definition = column_type.build_column(column, backend);
            // Existing rows need a default. MySQL supplies an empty value, and rejects a default on LONGTEXT and
            // LONGBLOB.
            match column_type {
                ColumnType::Integer => _ = definition.default(0),
                ColumnType::Name => _ = definition.default(""),
                ColumnType::Text if backend != DbBackend::MySql => _ = definition.default(""),
                ColumnType::Bytes if backend != DbBackend::MySql => _ = definition.default(Vec::<u8>::new()),
                _ => {}
            }
            backend.build(sea_query::Table::alter().table(table).add_column(&mut definition)).sql
        }
        SchemaChange::DropColumn { table, column } if has_column(db, table, column).await? => {
            backend.build(sea_query::Table::alter().table(table).drop_column(column)).sql
        }
        SchemaChange::AddIndex { table, columns } => {
            if backend == DbBackend::MySql {
                let name = schema::format_index_name(table, columns);
                let query = format!("{} AND index_name = '{name}'", build_catalog_query(backend, "statistics", table));
                if has_rows(db, &query).await? {
                    return Ok(Vec::new());
                }
            }
            // sea-query omits IF NOT EXISTS on MySQL.
            backend.build(schema::build_index(table, columns).table(table).if_not_exists()).sql
        }
        SchemaChange::AddPrimaryKey(ref create) if !has_primary_key(db, create.table).await? => {
            if backend == DbBackend::Sqlite {
                return Ok(plan_sqlite_rebuild(create));
            }
            format!("ALTER TABLE {} ADD PRIMARY KEY ({})", create.table, create.columns[0].0)
        }
        SchemaChange::AddColumn { .. } | SchemaChange::DropColumn { .. } | SchemaChange::AddPrimaryKey(_) => {
            return Ok(Vec::new());
        }
    };
    Ok(vec![statement])
}

/// SQLite cannot add a constraint to a table, so these statements copy the rows to a new table with `definition`.
fn plan_sqlite_rebuild(create: &TableDefinition) -> Vec<String> {
    let table = create.table;
    let columns = Vec::from_iter(create.columns.iter().map(|(name, _)| *name)).join(", ");
    let mut statements = vec![format!("ALTER TABLE {table} RENAME TO {table}_old")];
    for index_columns in create.indexes {
        let name = schema::format_index_name(table, index_columns);
        statements.push(DbBackend::Sqlite.build(Index::drop().name(name).if_exists()).sql);
    }
    statements.extend(create.build_statements(DbBackend::Sqlite));
    statements.push(format!("INSERT INTO {table} ({columns}) SELECT {columns} FROM {table}_old"));
    statements.push(format!("DROP TABLE {table}_old"));
    statements
}

/// Applies `rewrite` to every row, one page at a time, in primary key order.
pub async fn apply_rewrite(
    transaction: &DatabaseTransaction,
    tables: &[TableSchema],
    rewrite: &RowRewrite,
) -> Result<()> {
    let RowRewrite { table, source_column, target_column, convert } = *rewrite;
    let table_schema = tables.iter().find(|table_schema| table_schema.name == table);
    let source_type = table_schema.and_then(|table_schema| table_schema.find_column_type(source_column));
    let Some((table_schema, source_type)) = table_schema.zip(source_type) else {
        return Err(Error::Schema(format!("a migration rewrites {table}.{source_column}, which is not in the schema")));
    };
    let (key_column, key_type) = table_schema.columns[0];
    let update = format!("UPDATE {table} SET {target_column} = ? WHERE {key_column} = ?");
    let mut last_key = None::<Value>;
    loop {
        let page_clause = table_schema.build_page_clause(last_key.is_some(), MAX_ROWS_PER_STATEMENT);
        let query = format!("SELECT {key_column}, {source_column} {page_clause}");
        let rows = sql::query_rows(transaction, &query, Vec::from_iter(last_key.take())).await?;
        if rows.is_empty() {
            return Ok(());
        }
        for row in rows {
            let key = key_type.read_value(&row, 0)?;
            if let Some(value) = convert(source_type.read_value(&row, 1)?) {
                sql::execute_statement(transaction, &update, vec![value, key.clone()]).await?;
            }
            last_key = Some(key);
        }
    }
}
