//! The columns of a mapped table, as the database's catalog describes them.

use std::fmt::Write;

use sea_orm::{DbBackend, QueryResult};

use crate::{Error, Result, Store, outbox::text::convert_to_bytes, sql};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ColumnKind {
    Integer,
    Decimal,
    Boolean,
    Bit,
    Enum,
    Text,
    Uuid,
    Binary,
    Time,
    #[default]
    Other,
}

#[derive(Clone, Debug, Default)]
pub struct Column {
    pub name: String,
    pub quoted_name: String,
    pub kind: ColumnKind,
    /// The catalog's name for the type, without a length.
    pub data_type: String,
    /// The type as it is written in a `CAST` on PostgreSQL, or in a column definition on MySQL.
    pub declared_type: String,
    pub is_nullable: bool,
    /// The maximum length in characters, or in bits for `ColumnKind::Bit`.
    pub max_length: Option<u64>,
    /// The number of digits in a time's fraction of a second.
    pub fraction_digits: u64,
    pub enum_labels: Vec<String>,
    /// True for an auto-increment, serial or identity column.
    pub is_counter: bool,
}

impl Column {
    /// Returns SQL for the value as bytes: binary data as it is stored, and anything else as UTF-8 text.
    pub fn select_bytes(&self, backend: DbBackend) -> String {
        match self.kind {
            ColumnKind::Binary => self.quoted_name.clone(),
            _ => convert_to_bytes(backend, &self.quoted_name),
        }
    }

    /// Converts a `value` that `select_bytes` read to an SQL literal.
    pub fn format_literal(&self, backend: DbBackend, value: &[u8]) -> String {
        format_literal(backend, self.kind, value)
    }

    /// Returns the error for a column whose type does not suit the config key `columns.{key}`.
    pub fn build_type_error(&self, key: &str, expected: &str) -> Error {
        Error::Schema(format!("`columns.{key}` must be {expected}, and {} is of type {}", self.name, self.data_type))
    }

    /// Returns `self`, or an error if its type cannot be `columns.order`.
    pub fn require_sortable(self) -> Result<Self> {
        match self.kind {
            ColumnKind::Boolean | ColumnKind::Bit | ColumnKind::Enum | ColumnKind::Other => {
                Err(self.build_type_error("order", "a column of integers, times or text"))
            }
            _ => Ok(self),
        }
    }
}

/// The literal of an id is stored, and is hashed into message ids, so an existing form must never change.
pub fn format_literal(backend: DbBackend, kind: ColumnKind, value: &[u8]) -> String {
    let is_plain = |character: char| character.is_alphanumeric() || "-_.:@#+=/".contains(character);
    let plain_text = std::str::from_utf8(value).ok().filter(|text| text.chars().all(is_plain));
    match (plain_text, kind, backend) {
        (Some(text), ColumnKind::Integer, _) if text.parse::<i128>().is_ok() => text.to_owned(),
        (_, ColumnKind::Binary, DbBackend::Postgres) => format!("decode('{}', 'hex')", hex::encode(value)),
        (Some(text), ..) => format!("'{text}'"),
        (_, ColumnKind::Binary, _) => format!("x'{}'", hex::encode(value)),
        (_, _, DbBackend::MySql) => format!("_utf8mb4 x'{}'", hex::encode(value)),
        _ => {
            let mut literal = "E'".to_owned();
            for chunk in value.utf8_chunks() {
                for character in chunk.valid().chars() {
                    if character.is_ascii() && !is_plain(character) {
                        _ = write!(literal, "\\x{:02x}", character as u8);
                    } else {
                        literal.push(character);
                    }
                }
                chunk.invalid().iter().for_each(|byte| _ = write!(literal, "\\x{byte:02x}"));
            }
            literal + "'"
        }
    }
}

pub struct Catalog {
    table: String,
    /// The condition that selects this table in `information_schema`.
    table_condition: String,
    pub columns: Vec<Column>,
}

impl Catalog {
    pub async fn load(store: &Store, table: &str) -> Result<Self> {
        let backend = store.get_backend();
        let default_schema = sql::get_current_schema_sql(backend);
        let table_condition = match table.split_once('.') {
            Some((schema, name)) => format!("table_schema = '{schema}' AND table_name = '{name}'"),
            None => format!("table_schema = {default_schema} AND table_name = '{table}'"),
        };
        let dialect_fields = match backend {
            DbBackend::MySql => {
                ["column_type", "column_type", "CASE WHEN extra LIKE '%auto_increment%' THEN 'YES' END"]
            }
            _ => [
                "quote_ident(udt_schema) || '.' || quote_ident(udt_name)",
                "(SELECT json_agg(enumlabel) FROM pg_enum JOIN pg_type t ON t.oid = enumtypid \
                 JOIN pg_namespace n ON n.oid = t.typnamespace WHERE typname = udt_name AND nspname = udt_schema)",
                "CASE WHEN is_identity = 'YES' OR column_default LIKE 'nextval(%' THEN 'YES' END",
            ],
        };
        let common_fields = [
            "column_name",
            "data_type",
            "is_nullable",
            "COALESCE(character_maximum_length, numeric_precision)",
            "datetime_precision",
        ];
        let fields = common_fields.iter().chain(&dialect_fields).map(|field| convert_to_bytes(backend, field));
        let query = format!(
            "SELECT {} FROM information_schema.columns WHERE {table_condition}",
            Vec::from_iter(fields).join(", ")
        );
        let rows = sql::query_rows(&store.db, &query, Vec::new()).await?;
        if rows.is_empty() {
            return Err(Error::Schema(format!("table {table} does not exist, or the database account cannot read it")));
        }
        let columns = rows.iter().map(|row| read_column(backend, row)).collect::<Result<_>>()?;
        Ok(Self { table: table.to_owned(), table_condition, columns })
    }

    pub fn find_column(&self, name: &str) -> Result<Column> {
        let column = self.columns.iter().find(|column| column.name.eq_ignore_ascii_case(name)).cloned();
        column.ok_or_else(|| Error::Schema(format!("table {} has no column {name}; correct the mapping", self.table)))
    }

    pub fn find_optional_column(&self, name: &Option<String>) -> Result<Option<Column>> {
        name.as_deref().map(|name| self.find_column(name)).transpose()
    }

    /// Returns the MySQL hint that makes an `UPDATE` use the index on `id`. Without it MySQL scans a small table, locks
    /// the gap at its end, and so blocks the application's inserts.
    pub async fn get_index_hint(&self, store: &Store, id: &Column) -> Result<String> {
        if store.get_backend() != DbBackend::MySql {
            return Ok(String::new());
        }
        let query = format!(
            "SELECT CAST(index_name AS CHAR) FROM information_schema.statistics \
             WHERE {} AND column_name = '{}' AND seq_in_index = 1 ORDER BY non_unique LIMIT 1",
            self.table_condition, id.name
        );
        let index = sql::query_column::<String>(&store.db, &query).await?.pop();
        Ok(index.map(|index| format!("FORCE INDEX (`{}`)", index.replace('`', "``"))).unwrap_or_default())
    }

    /// Returns true if a unique index includes `column`. That of a partitioned table has other columns too.
    pub async fn has_unique_index(&self, store: &Store, column: &Column) -> Result<bool> {
        let query = match store.get_backend() {
            DbBackend::Postgres => format!(
                "SELECT COUNT(*) FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY(indkey) \
                 WHERE indrelid = CAST('{}' AS regclass) AND indisunique AND attname = '{}'",
                sql::quote_identifier(DbBackend::Postgres, &self.table),
                column.name
            ),
            _ => format!(
                "SELECT COUNT(*) FROM information_schema.statistics WHERE {} AND column_name = '{}' AND non_unique = 0",
                self.table_condition, column.name
            ),
        };
        Ok(sql::query_column::<i64>(&store.db, &query).await?[0] > 0)
    }

    /// Returns the expressions of the table's `CHECK` constraints that reference only `column`.
    pub async fn get_check_constraints(&self, store: &Store, column: &Column) -> Result<Vec<String>> {
        if store.get_backend() == DbBackend::Postgres {
            let query = format!(
                "SELECT pg_get_expr(conbin, conrelid) FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid \
                 WHERE conrelid = CAST('{}' AS regclass) AND contype = 'c' AND attname = '{}' AND conkey = \
                 ARRAY[attnum]",
                sql::quote_identifier(DbBackend::Postgres, &self.table),
                column.name
            );
            return sql::query_column(&store.db, &query).await;
        }
        // MariaDB's view has a column `table_name`, MySQL 8's does not, and MySQL 5.7 has no such view.
        let view_columns = "SELECT LOWER(CAST(column_name AS CHAR)) FROM information_schema.columns \
             WHERE table_schema = 'information_schema' AND table_name = 'CHECK_CONSTRAINTS'";
        let view_columns = sql::query_column::<String>(&store.db, view_columns).await?;
        let select = "SELECT CAST(check_clause AS CHAR) FROM information_schema.check_constraints";
        let expressions = if view_columns.is_empty() {
            Vec::new()
        } else if view_columns.iter().any(|name| name == "table_name") {
            let condition = self.table_condition.replacen("table_schema", "constraint_schema", 1);
            sql::query_column::<String>(&store.db, &format!("{select} WHERE {condition}")).await?
        } else {
            let query = format!(
                "{select} JOIN information_schema.table_constraints USING (constraint_schema, constraint_name) \
                 WHERE {} AND enforced = 'YES'",
                self.table_condition
            );
            let escaped_expressions = sql::query_column::<String>(&store.db, &query).await?;
            escaped_expressions.iter().map(|expression| expression.replace("\\'", "'")).collect()
        };
        let depends_on_column_alone = |expression: &String| {
            let references = |column: &Column| expression.to_lowercase().contains(&column.quoted_name.to_lowercase());
            self.columns.iter().all(|candidate| references(candidate) == (candidate.name == column.name))
        };
        Ok(expressions.into_iter().filter(depends_on_column_alone).collect())
    }
}

fn read_column(backend: DbBackend, row: &QueryResult) -> Result<Column> {
    let read_text = |index| -> Result<String> {
        Ok(String::from_utf8_lossy(&sql::get_value::<Option<Vec<u8>>>(row, index)?.unwrap_or_default()).into_owned())
    };
    let name = read_text(0)?;
    let data_type = read_text(1)?;
    let declared_type = read_text(5)?;
    let labels = read_text(6)?;
    let enum_labels: Vec<String> = match backend {
        DbBackend::MySql => {
            let id_list = labels.strip_prefix("enum('").and_then(|rest| rest.strip_suffix("')"));
            id_list.into_iter().flat_map(|id_list| id_list.split("','")).map(str::to_owned).collect()
        }
        _ => serde_json::from_str(&labels).unwrap_or_default(),
    };
    let kind = match data_type.as_str() {
        _ if !enum_labels.is_empty() => ColumnKind::Enum,
        "tinyint" | "smallint" | "mediumint" | "int" | "integer" | "bigint" => ColumnKind::Integer,
        "decimal" | "numeric" => ColumnKind::Decimal,
        "boolean" => ColumnKind::Boolean,
        "bit" | "bit varying" => ColumnKind::Bit,
        "uuid" => ColumnKind::Uuid,
        "bytea" | "binary" | "varbinary" => ColumnKind::Binary,
        "date" | "datetime" => ColumnKind::Time,
        other if other.ends_with("blob") => ColumnKind::Binary,
        other if other.starts_with("timestamp") => ColumnKind::Time,
        other if other.contains("char") || other.ends_with("text") => ColumnKind::Text,
        _ if declared_type.ends_with(".citext") => ColumnKind::Text,
        _ => ColumnKind::Other,
    };
    Ok(Column {
        quoted_name: sql::quote_identifier(backend, &name),
        name,
        kind,
        data_type,
        declared_type,
        is_nullable: read_text(2)? == "YES",
        max_length: read_text(3)?.parse().ok(),
        fraction_digits: read_text(4)?.parse().unwrap_or(0),
        enum_labels,
        is_counter: read_text(7)? == "YES",
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn plain_ids_keep_their_stored_form() {
        for backend in [DbBackend::MySql, DbBackend::Postgres] {
            assert_eq!(format_literal(backend, ColumnKind::Integer, b"-42"), "-42");
            assert_eq!(format_literal(backend, ColumnKind::Text, "订单-1:a".as_bytes()), "'订单-1:a'");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn literal_has_one_quote_pair_and_no_placeholder(value in prop::collection::vec(any::<u8>(), 0..20)) {
            for backend in [DbBackend::MySql, DbBackend::Postgres] {
                let literal = format_literal(backend, ColumnKind::Text, &value);
                prop_assert_eq!(literal.matches('\'').count(), 2);
                prop_assert!(!literal.contains(['?', '\0']) && !literal.contains("\\'"));
            }
        }
    }
}
