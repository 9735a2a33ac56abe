//! Stores the `Sequencer`'s snapshot in one row of `mqwarden_values`.
//!
//! A write is one statement, fenced by the owner recorded in that row. Locking the lease's row instead would make each
//! page wait for the transaction that settles the previous one.

use serde::{Deserialize, Serialize};

use super::sequence::Snapshot;
use crate::{Lease, Result, Store, repositories::values, sql, store::LeaseTransaction};

/// `owner` must stay the first field, since `write_snapshot` matches the JSON by its prefix.
#[derive(Serialize, Deserialize)]
struct SnapshotRecord {
    owner: u64,
    snapshot: Snapshot,
}

pub struct Journal {
    name: String,
    owner: u64,
}

impl Journal {
    pub fn new(pipeline_key: &str) -> Result<Self> {
        Ok(Self { name: format!("sequence:{pipeline_key}"), owner: getrandom::u64().map_err(std::io::Error::other)? })
    }

    /// Returns the last snapshot, and a fenced transaction whose commit rejects all writes of the previous owner.
    pub async fn take_ownership(&self, store: &Store, lease: &Lease) -> Result<(Snapshot, LeaseTransaction)> {
        let exists = values::load_value::<SnapshotRecord>(&store.db, &self.name).await?.is_some();
        let transaction = store.begin_fenced_transaction(lease).await?;
        let mut snapshot = Snapshot::default();
        // On MySQL, locking a missing row takes a gap lock, on which two outboxes can deadlock.
        if exists {
            let lock_row = "UPDATE mqwarden_values SET value = value WHERE name = ?";
            sql::execute_statement(&transaction, lock_row, vec![(&self.name).into()]).await?;
            snapshot = values::load_value::<SnapshotRecord>(&transaction, &self.name)
                .await?
                .map_or(snapshot, |record| record.snapshot);
        }
        let record = SnapshotRecord { owner: self.owner, snapshot };
        values::save_value(&transaction, &self.name, &record).await?;
        Ok((record.snapshot, transaction))
    }

    pub async fn write_snapshot(&self, store: &Store, lease: &Lease, snapshot: Snapshot) -> Result<()> {
        let record = SnapshotRecord { owner: self.owner, snapshot };
        let owner_pattern = format!("{{\"owner\":{},%", self.owner);
        let parameters = vec![serde_json::to_string(&record)?.into(), (&self.name).into(), owner_pattern.into()];
        let update = "UPDATE mqwarden_values SET value = ? WHERE name = ? AND value LIKE ?";
        if sql::execute_statement(&store.writer, update, parameters).await? == 1 {
            return Ok(());
        }
        // Either the lease is lost, which `begin_fenced_transaction` reports, or a database failover has lost the
        // record.
        let transaction = store.begin_fenced_transaction(lease).await?;
        values::save_value(&transaction, &self.name, &record).await?;
        Ok(transaction.commit().await?)
    }
}
