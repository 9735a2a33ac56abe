//! The types that describe the schema and its migrations.

use sea_orm::{
    DbBackend, QueryResult, Value,
    sea_query::{self, ColumnDef, Index, IndexCreateStatement},
};

use crate::{Result, sql};

pub const FORMAT_TABLE: &str = "mqwarden_format";
/// The auxiliary tables of an outbox in an application's database.
const OUTBOX_TABLES: [&str; 4] = ["mqwarden_leases", "mqwarden_values", "mqwarden_shelf", "mqwarden_receipts"];

#[derive(Clone, Copy)]
pub enum ColumnType {
    /// An auto-increment primary key.
    Serial,
    /// A text primary key.
    Key,
    /// An integer primary key that the writer supplies.
    IntegerKey,
    /// Text that is short enough for MySQL 5.7 to index.
    Name,
    Integer,
    NullableInteger,
    Text,
    NullableText,
    Bytes,
}

/// The definition of a table. Its first column is the primary key.
pub struct TableDefinition {
    pub table: &'static str,
    pub columns: &'static [(&'static str, ColumnType)],
    pub indexes: &'static [&'static [&'static str]],
}

/// Applies all `changes`, then all `rewrites`. A column that a rewrite reads is dropped by the next migration.
///
/// After an interruption the changes may run again. The rewrites commit with the format number, and so take effect
/// once.
#[derive(Clone, Copy)]
pub struct Migration {
    pub changes: &'static [SchemaChange],
    pub rewrites: &'static [RowRewrite],
}

pub enum SchemaChange {
    CreateTable(TableDefinition),
    /// Existing rows get NULL, or else zero or an empty value.
    AddColumn {
        table: &'static str,
        column: &'static str,
        column_type: ColumnType,
    },
    DropColumn {
        table: &'static str,
        column: &'static str,
    },
    AddIndex {
        table: &'static str,
        columns: &'static [&'static str],
    },
    /// Makes the first column the primary key, unless the table has one. It takes the table's whole new definition.
    AddPrimaryKey(TableDefinition),
}

/// Sets `target_column` of every row from its `source_column`. The two may be the same.
pub struct RowRewrite {
    pub table: &'static str,
    pub source_column: &'static str,
    pub target_column: &'static str,
    /// Returns `None` to leave the row unchanged, as it must for a value that it cannot decode.
    pub convert: fn(Value) -> Option<Value>,
}

/// A table after some migrations. Its first column is the primary key.
pub(crate) struct TableSchema {
    pub name: &'static str,
    pub columns: Vec<(&'static str, ColumnType)>,
}

/// Returns every table that holds data after `migrations`.
pub(crate) fn get_tables(migrations: &[Migration]) -> Vec<TableSchema> {
    let mut tables = Vec::<TableSchema>::new();
    for change in migrations.iter().flat_map(|migration| migration.changes) {
        let index = tables.iter().position(|table| table.name == change.get_table());
        match (change, index) {
            (SchemaChange::CreateTable(definition), None) if definition.table != FORMAT_TABLE => {
                tables.push(TableSchema { name: definition.table, columns: definition.columns.to_vec() });
            }
            (SchemaChange::AddColumn { column, column_type, .. }, Some(index)) => {
                tables[index].columns.push((*column, *column_type));
            }
            (SchemaChange::DropColumn { column, .. }, Some(index)) => {
                tables[index].columns.retain(|(name, _)| name != column);
            }
            _ => {}
        }
    }
    tables
}

pub(crate) fn is_outbox_table(table: &str) -> bool {
    OUTBOX_TABLES.contains(&table)
}

pub(crate) fn format_index_name(table: &str, columns: &[&str]) -> String {
    format!("{table}_by_{}", columns.join("_"))
}

pub(crate) fn build_index(table: &str, columns: &[&'static str]) -> IndexCreateStatement {
    let mut index = Index::create();
    index.name(format_index_name(table, columns));
    for column in columns {
        index.col(*column);
    }
    index
}

impl TableSchema {
    pub fn find_column_type(&self, column: &str) -> Option<ColumnType> {
        self.columns.iter().find(|(name, _)| *name == column).map(|(_, column_type)| *column_type)
    }

    pub fn format_column_names(&self) -> String {
        Vec::from_iter(self.columns.iter().map(|(name, _)| *name)).join(", ")
    }

    /// Returns the clauses from `FROM` to `LIMIT` for a page of `row_count` rows in primary key order. If
    /// `has_last_key`, they have one placeholder, for the last key of the previous page.
    pub fn build_page_clause(&self, has_last_key: bool, row_count: usize) -> String {
        let key_column = self.columns[0].0;
        let condition = if has_last_key { format!("WHERE {key_column} > ?") } else { String::new() };
        format!("FROM {} {condition} ORDER BY {key_column} LIMIT {row_count}", self.name)
    }
}

impl Migration {
    pub(crate) fn changes_outbox_tables(&self) -> bool {
        let rewritten_tables = self.rewrites.iter().map(|rewrite| rewrite.table);
        self.changes.iter().map(SchemaChange::get_table).chain(rewritten_tables).any(is_outbox_table)
    }
}

impl SchemaChange {
    pub(crate) fn get_table(&self) -> &'static str {
        match self {
            Self::CreateTable(definition) | Self::AddPrimaryKey(definition) => definition.table,
            Self::AddColumn { table, .. } | Self::DropColumn { table, .. } | Self::AddIndex { table, .. } => table,
        }
    }
}

impl ColumnType {
    /// Reads the column at `index` of `row`, which has this type.
    pub(crate) fn read_value(self, row: &QueryResult, index: usize) -> Result<Value> {
        Ok(match self {
            Self::Serial | Self::IntegerKey | Self::Integer | Self::NullableInteger => {
                sql::get_value::<Option<i64>>(row, index)?.into()
            }
            Self::Key | Self::Name | Self::Text | Self::NullableText => {
                sql::get_value::<Option<String>>(row, index)?.into()
            }
            Self::Bytes => sql::get_value::<Vec<u8>>(row, index)?.into(),
        })
    }

    pub(crate) fn build_column(self, name: &'static str, backend: DbBackend) -> ColumnDef {
        let is_mysql = backend == DbBackend::MySql;
        let mut column = ColumnDef::new(name);
        match self {
            Self::Serial => column.big_integer().not_null().auto_increment().primary_key(),
            Self::Key => column.string_len(190).not_null().primary_key(),
            Self::IntegerKey => column.big_integer().not_null().primary_key(),
            Self::Name => column.string_len(190).not_null(),
            Self::Integer => column.big_integer().not_null(),
            Self::NullableInteger => column.big_integer().null(),
            Self::Text if is_mysql => column.custom("LONGTEXT").not_null(),
            Self::Text => column.text().not_null(),
            Self::NullableText => column.text().null(),
            Self::Bytes if is_mysql => column.custom("LONGBLOB").not_null(),
            Self::Bytes => column.blob().not_null(),
        };
        column
    }
}

impl TableDefinition {
    /// Returns the idempotent statements that create the table and its indexes.
    pub(crate) fn build_statements(&self, backend: DbBackend) -> Vec<String> {
        let mut table = sea_query::Table::create();
        table.table(self.table).if_not_exists();
        for (name, column_type) in self.columns {
            table.col(column_type.build_column(name, backend));
        }
        let indexes = self.indexes.iter().map(|columns| build_index(self.table, columns));
        if backend == DbBackend::MySql {
            for mut index in indexes {
                table.index(&mut index);
            }
            // MySQL's default collation is case-insensitive, and would treat `Ops` and `ops` as one name.
            return vec![backend.build(table.engine("InnoDB").character_set("utf8mb4").collate("utf8mb4_bin")).sql];
        }
        let indexes = indexes.map(|mut index| backend.build(index.table(self.table).if_not_exists()).sql);
        [backend.build(&table).sql].into_iter().chain(indexes).collect()
    }
}
