//! Applies migrations to a store, or to the auxiliary tables in an outbox's database.

use std::{path::Path, time::Duration};

use sea_orm::{ConnectionTrait, DatabaseTransaction, DbBackend};

use super::{
    alter,
    schema::{self, FORMAT_TABLE, Migration},
};
use crate::{
    Error, Location, Result, Store, location::create_private_file, repositories::values, sql, store::with_timeout,
};

/// Includes the wait for another instance's migration.
const MIGRATION_TIMEOUT: Duration = Duration::from_secs(3600);
/// The key in `mqwarden_values` of the format of an outbox's auxiliary tables. Format 1 has no such row.
const OUTBOX_FORMAT_KEY: &str = "format of outbox tables";

#[derive(Clone, Copy, PartialEq)]
enum Scope {
    Store,
    OutboxTables,
}

fn check_format(found: i64, migrations: &[Migration]) -> Result<usize> {
    let supported = migrations.len() as i64;
    usize::try_from(found).ok().filter(|_| found <= supported).ok_or(Error::NewerFormat { found, supported })
}

/// Returns the number of migrations applied to the store. Fails on a store from a newer release.
pub(crate) async fn get_store_format(db: &impl ConnectionTrait, migrations: &[Migration]) -> Result<usize> {
    if !alter::has_table(db, FORMAT_TABLE).await? {
        return Ok(0);
    }
    let versions = sql::query_column::<i64>(db, &format!("SELECT version FROM {FORMAT_TABLE}")).await?;
    check_format(versions.into_iter().max().unwrap_or(0), migrations)
}

/// Returns the format of an outbox's auxiliary tables. A store in the same database shares and migrates them.
async fn get_outbox_format(db: &impl ConnectionTrait, migrations: &[Migration]) -> Result<usize> {
    if !alter::has_table(db, "mqwarden_values").await? {
        return Ok(0);
    }
    let recorded_format = check_format(values::load_value(db, OUTBOX_FORMAT_KEY).await?.unwrap_or(1), migrations)?;
    Ok(recorded_format.max(get_store_format(db, migrations).await?))
}

impl Store {
    /// Applies the pending `migrations`. An SQLite file is first copied to `FILE.format-N`, to allow a downgrade.
    pub(crate) async fn migrate(&self, location: Option<&Location>, migrations: &[Migration]) -> Result<()> {
        let format = with_timeout(get_store_format(&self.db, migrations)).await?;
        if format == migrations.len() {
            return Ok(());
        }
        self.run_migrations(Scope::Store, location, migrations).await
    }

    /// Creates or alters an outbox's auxiliary tables. They are in an application's schema, so only `outbox init`
    /// calls this.
    pub async fn migrate_outbox_tables(&self, migrations: &[Migration]) -> Result<()> {
        self.run_migrations(Scope::OutboxTables, None, migrations).await
    }

    /// Fails if an outbox's database is read-only, or if its tables have another format than the relay requires.
    /// It writes nothing, and leaves missing tables for the caller to report.
    pub async fn check_outbox_database(&self, migrations: &[Migration]) -> Result<()> {
        self.check_writable().await?;
        let found = with_timeout(get_outbox_format(&self.db, migrations)).await?;
        let required = migrations.iter().rposition(Migration::changes_outbox_tables).map_or(0, |index| index + 1);
        if (1..required).contains(&found) {
            return Err(Error::Schema(format!(
                "the outbox's tables have format {found}, and format {required} is required; run `mqwarden outbox init`"
            )));
        }
        Ok(())
    }

    /// Holds a database lock while it runs, so that instances that start together migrate one at a time.
    async fn run_migrations(&self, scope: Scope, location: Option<&Location>, migrations: &[Migration]) -> Result<()> {
        let run_transaction = async {
            let transaction = self.begin_write_transaction().await?;
            acquire_lock(&transaction).await?;
            if let Some(Location::Sqlite(path)) = location {
                let format = get_store_format(&transaction, migrations).await?;
                if (1..migrations.len()).contains(&format) {
                    self.back_up_sqlite_file(path, format).await?;
                }
            }
            let result = apply_migrations(&transaction, scope, migrations).await;
            if self.get_backend() == DbBackend::MySql {
                // MySQL's lock belongs to the session, and must be held until the transaction has ended.
                let end = if result.is_ok() { "COMMIT" } else { "ROLLBACK" };
                let unlock = format!("{end}; DO RELEASE_LOCK('mqwarden_format')");
                result.and(sql::execute_statement(&transaction, &unlock, Vec::new()).await)?;
            } else {
                result?;
            }
            Ok(transaction.commit().await?)
        };
        tokio::time::timeout(MIGRATION_TIMEOUT, Box::pin(run_transaction))
            .await
            .map_err(|_| Error::Schema(format!("the migration timed out after {MIGRATION_TIMEOUT:?}")))?
    }

    async fn back_up_sqlite_file(&self, path: &Path, format: usize) -> Result<()> {
        let temporary_path = path.with_added_extension(format!("{}.new", std::process::id()));
        create_private_file(&temporary_path)?.set_len(0)?;
        sql::execute_statement(&self.db, "VACUUM INTO ?", vec![temporary_path.to_string_lossy().into_owned().into()])
            .await
            .inspect_err(|_| _ = std::fs::remove_file(&temporary_path))?;
        std::fs::File::open(&temporary_path)?.sync_all()?;
        Ok(std::fs::rename(temporary_path, path.with_added_extension(format!("format-{format}")))?)
    }
}

/// On SQLite, the transaction already holds the write lock.
async fn acquire_lock(transaction: &DatabaseTransaction) -> Result<()> {
    match transaction.get_database_backend() {
        DbBackend::Postgres => {
            let lock = "SET LOCAL statement_timeout = 0; SELECT pg_advisory_xact_lock(7885208)";
            transaction.execute_unprepared(lock).await?;
        }
        DbBackend::MySql => {
            let lock = "SELECT 1 FROM DUAL WHERE GET_LOCK('mqwarden_format', 600) = 1";
            if sql::query_rows(transaction, lock, Vec::new()).await?.is_empty() {
                return Err(Error::Schema("another instance has held the migration lock for 600s".into()));
            }
        }
        _ => {}
    }
    Ok(())
}

async fn apply_migrations(transaction: &DatabaseTransaction, scope: Scope, migrations: &[Migration]) -> Result<()> {
    let store_format = get_store_format(transaction, migrations).await?;
    let outbox_format = get_outbox_format(transaction, migrations).await?;
    for (version, migration) in (1..).zip(migrations) {
        // Format 1 of the outbox tables is not recorded, so their creation is repeated in case it was interrupted.
        let is_pending = |table: &str| match schema::is_outbox_table(table) {
            true => version > outbox_format || (version == 1 && outbox_format == 1),
            false => scope == Scope::Store && version > store_format,
        };
        for change in migration.changes.iter().filter(|change| is_pending(change.get_table())) {
            alter::apply_change(transaction, change).await?;
        }
        if transaction.get_database_backend() == DbBackend::MySql {
            // DDL has committed the transaction. The rewrites and the version must commit together.
            transaction.execute_unprepared("START TRANSACTION").await?;
        }
        let tables = schema::get_tables(&migrations[..version]);
        for rewrite in migration.rewrites.iter().filter(|rewrite| is_pending(rewrite.table)) {
            alter::apply_rewrite(transaction, &tables, rewrite).await?;
        }
        match scope {
            Scope::Store if version > store_format => {
                let insert = format!("INSERT INTO {FORMAT_TABLE} (version) VALUES ({version})");
                transaction.execute_unprepared(&insert).await?;
            }
            Scope::OutboxTables if version > outbox_format.max(1) && migration.changes_outbox_tables() => {
                values::save_value(transaction, OUTBOX_FORMAT_KEY, &version).await?;
            }
            _ => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::migrations::MIGRATIONS;

    #[tokio::test]
    async fn sqlite_file_is_backed_up_before_migration() {
        let directory = tempfile::tempdir().unwrap();
        let [file, backup] = ["a.db", "a.db.format-1"].map(|name| Location::Sqlite(directory.path().join(name)));
        let old_migrations = &MIGRATIONS[..1];
        assert!(
            Store::open_with_migrations(&file, old_migrations)
                .await
                .unwrap()
                .mark_first_occurrence("before")
                .await
                .unwrap()
        );
        Store::open(&file).await.unwrap();
        assert!(matches!(Store::open_with_migrations(&file, old_migrations).await, Err(Error::NewerFormat { .. })));
        assert!(
            !Store::open_with_migrations(&backup, old_migrations)
                .await
                .unwrap()
                .mark_first_occurrence("before")
                .await
                .unwrap()
        );
    }
}
