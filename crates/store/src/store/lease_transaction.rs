//! Transactions that lock a lease's row.
//!
//! A process runs at most one such transaction for each lease at a time. If the process freezes, the database aborts
//! the open transaction after `LEASE_TTL`. A second transaction queued on the row would then acquire the lock and
//! delay the takeover by another `LEASE_TTL`.

use std::{collections::HashMap, ops::Deref, sync::Arc};

use sea_orm::{
    ConnectionTrait, DatabaseTransaction, DbBackend, DbErr, ExecResult, QueryResult, Statement,
    entity::prelude::async_trait,
};
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::{Result, Store};

/// An in-process lock for each lease name.
#[derive(Clone, Default)]
pub(crate) struct LeaseLocks(Arc<Mutex<HashMap<String, Arc<Mutex<()>>>>>);

pub(crate) struct LeaseTransaction {
    transaction: DatabaseTransaction,
    _guard: OwnedMutexGuard<()>,
}

impl Store {
    /// Waits until this process has no other transaction for `lease_name`, and begins one.
    pub(crate) async fn begin_lease_transaction(&self, lease_name: &str) -> Result<LeaseTransaction> {
        let lock = self.lease_locks.0.lock().await.entry(lease_name.into()).or_default().clone();
        let guard = lock.lock_owned().await;
        Ok(LeaseTransaction { transaction: self.begin_write_transaction().await?, _guard: guard })
    }
}

impl LeaseTransaction {
    pub async fn commit(self) -> Result<(), DbErr> {
        self.transaction.commit().await
    }
}

impl Deref for LeaseTransaction {
    type Target = DatabaseTransaction;

    fn deref(&self) -> &DatabaseTransaction {
        &self.transaction
    }
}

#[async_trait::async_trait]
impl ConnectionTrait for LeaseTransaction {
    fn get_database_backend(&self) -> DbBackend {
        self.transaction.get_database_backend()
    }

    async fn execute_raw(&self, statement: Statement) -> Result<ExecResult, DbErr> {
        self.transaction.execute_raw(statement).await
    }

    async fn execute_unprepared(&self, sql: &str) -> Result<ExecResult, DbErr> {
        self.transaction.execute_unprepared(sql).await
    }

    async fn query_one_raw(&self, statement: Statement) -> Result<Option<QueryResult>, DbErr> {
        self.transaction.query_one_raw(statement).await
    }

    async fn query_all_raw(&self, statement: Statement) -> Result<Vec<QueryResult>, DbErr> {
        self.transaction.query_all_raw(statement).await
    }
}
