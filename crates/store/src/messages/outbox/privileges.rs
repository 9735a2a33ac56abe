//! Verifies that the database account can make the changes that relaying needs. Every probe is rolled back.

use sea_orm::DbBackend;

use crate::{Error, Result, Store, sql};

/// A statement that the relay runs on a table.
#[derive(Clone, Copy)]
pub enum Operation<'a> {
    Select,
    Insert,
    Update { column: &'a str },
    Delete,
}

impl Operation<'_> {
    fn get_keyword(self) -> &'static str {
        match self {
            Self::Select => "SELECT",
            Self::Insert => "INSERT",
            Self::Update { .. } => "UPDATE",
            Self::Delete => "DELETE",
        }
    }

    /// Returns the operation's code in `pg_policy.polcmd`.
    fn get_policy_code(self) -> char {
        match self {
            Self::Select => 'r',
            Self::Insert => 'a',
            Self::Update { .. } => 'w',
            Self::Delete => 'd',
        }
    }

    /// Returns a statement that needs the privilege and matches no row.
    fn build_probe(self, table: &str) -> String {
        match self {
            Self::Select => format!("SELECT 1 FROM {table} WHERE 1 = 0"),
            Self::Insert => format!("INSERT INTO {table} SELECT * FROM {table} WHERE 1 = 0"),
            Self::Update { column } => format!("UPDATE {table} SET {column} = {column} WHERE 1 = 0"),
            Self::Delete => format!("DELETE FROM {table} WHERE 1 = 0"),
        }
    }
}

/// Fails unless the account may run each of `operations` on `table`, a quoted name.
pub async fn verify_operations(store: &Store, table: &str, operations: &[Operation<'_>]) -> Result<()> {
    let transaction = store.begin_write_transaction().await?;
    for operation in operations {
        let keyword = operation.get_keyword();
        sql::execute_statement(&transaction, &operation.build_probe(table), Vec::new()).await.map_err(|error| {
            Error::Schema(format!(
                "{keyword} on table {table} failed; the account needs that privilege, on a writable database ({error})"
            ))
        })?;
        if store.get_backend() != DbBackend::Postgres {
            continue;
        }
        let is_denied_by_policy = format!(
            "SELECT row_security_active(CAST('{table}' AS regclass)) AND NOT EXISTS (\
             SELECT 1 FROM pg_policy, unnest(polroles) AS role_id WHERE polrelid = CAST('{table}' AS regclass) \
             AND polpermissive AND polcmd IN ('*', '{}') \
             AND CASE WHEN role_id = 0 THEN TRUE ELSE pg_has_role(role_id, 'USAGE') END)",
            operation.get_policy_code()
        );
        if sql::query_column::<bool>(&transaction, &is_denied_by_policy).await?.contains(&true) {
            return Err(Error::Schema(format!(
                "row-level security on table {table} has no policy that allows {keyword} to this account; create one"
            )));
        }
    }
    Ok(transaction.rollback().await?)
}

/// Verifies the privileges on the auxiliary tables that `outbox init` creates in an outbox's database.
pub async fn verify_auxiliary_tables(store: &Store) -> Result<()> {
    use Operation::{Delete, Insert, Select, Update};
    verify_operations(store, "mqwarden_leases", &[Select, Insert, Update { column: "uses" }]).await?;
    verify_operations(store, "mqwarden_values", &[Select, Insert, Update { column: "value" }]).await?;
    verify_operations(store, "mqwarden_shelf", &[Select, Insert, Update { column: "state" }, Delete]).await?;
    if store.get_backend() == DbBackend::Postgres {
        // An identity column needs no privilege on its sequence, and a serial column does.
        let unusable_sequence = "SELECT pg_get_serial_sequence('mqwarden_shelf', 'id') FROM pg_attribute \
             WHERE attrelid = CAST('mqwarden_shelf' AS regclass) AND attname = 'id' AND attidentity = '' \
             AND NOT has_sequence_privilege(pg_get_serial_sequence('mqwarden_shelf', 'id'), 'USAGE, UPDATE')";
        if let Some(sequence) = sql::query_column::<String>(&store.db, unusable_sequence).await?.pop() {
            return Err(Error::Schema(format!("the account needs the USAGE privilege on sequence {sequence}")));
        }
    }
    Ok(())
}

/// Returns the error for a statement that succeeded but left `row_count` rows unchanged.
pub fn build_no_effect_error(keyword: &str, table: &str, row_count: i64) -> Error {
    Error::Schema(format!(
        "{keyword} on table {table} had no effect on {row_count} row(s), so relaying has stopped to avoid resending \
         them; correct the row-level security policy, rule or trigger that suppresses it"
    ))
}
