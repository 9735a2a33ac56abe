//! The state directory of `supervise` and `job`. Its store is opened only when there is a notification to send. All
//! processes that use the directory share that store, and therefore each channel's rate limit.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use jiff::Timestamp;
use mqwarden_alerting::{NotificationQueue, jobs::RUN_RETENTION};
use mqwarden_config::Config;
use mqwarden_core::incident::{ScheduledSilence, Subject};
use mqwarden_process::{InstanceLock, LockResult, get_host_name};
use mqwarden_store::{Location, Store};

/// The store is not pruned on every open, since many jobs may be waiting for SQLite's single write lock.
const PRUNE_INTERVAL: Duration = Duration::from_secs(24 * 3600);
/// This file's modification time is the time of the last pruning.
const PRUNE_MARKER_FILE: &str = "swept";
const INCIDENT_RETENTION: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(Debug, thiserror::Error)]
#[error("{name} is already running: {holder}")]
pub struct AlreadyRunningError {
    pub(crate) name: String,
    pub(crate) holder: String,
}

#[derive(Clone, Debug)]
pub struct StateDirectory(pub PathBuf);

impl StateDirectory {
    /// The path depends only on the home directory, so that cron and a login shell use the same locks.
    pub fn get_default_path() -> Option<PathBuf> {
        Some(std::env::home_dir()?.join(".local/state/mqwarden"))
    }

    /// Returns the subdirectory of the process or job `name`.
    pub(crate) fn get_instance_path(&self, subject: Subject, name: &str) -> PathBuf {
        self.0.join(subject.as_str()).join(name)
    }

    /// Locks the subdirectory of the process or job `name`. Fails with `AlreadyRunningError` if it is locked.
    pub(crate) fn lock_instance(&self, subject: Subject, name: &str) -> Result<InstanceLock> {
        let holder = format!("process {} on {}, since {:.0}", std::process::id(), get_host_name(), Timestamp::now());
        let lock_result =
            InstanceLock::acquire(&self.get_instance_path(subject, name), &holder).with_context(|| {
                format!(
                    "cannot lock {name} in the state directory {}; choose another with --state-dir",
                    self.0.display()
                )
            })?;
        match lock_result {
            LockResult::Acquired(lock) => Ok(lock),
            LockResult::Held(holder) => Err(AlreadyRunningError { name: name.to_owned(), holder }.into()),
        }
    }

    pub fn get_store_path(&self) -> PathBuf {
        self.0.join("mqwarden.db")
    }

    pub(crate) async fn open_queue(&self, config: &Config) -> mqwarden_store::Result<NotificationQueue> {
        let store = Store::open(&Location::Sqlite(self.get_store_path())).await?;
        self.prune_if_due(&store).await?;
        Ok(NotificationQueue::with_destination_queues(store, config))
    }

    async fn prune_if_due(&self, store: &Store) -> mqwarden_store::Result<()> {
        let marker_path = self.0.join(PRUNE_MARKER_FILE);
        let pruned_at = marker_path.metadata().and_then(|metadata| metadata.modified());
        if pruned_at.is_ok_and(|pruned_at| pruned_at.elapsed().is_ok_and(|elapsed| elapsed < PRUNE_INTERVAL)) {
            return Ok(());
        }
        std::fs::write(marker_path, "\n").ok();
        store.prune_incidents(Timestamp::now() - INCIDENT_RETENTION).await?;
        store.prune_notifications(Timestamp::now() - INCIDENT_RETENTION).await?;
        store.prune_jobs(Timestamp::now() - RUN_RETENTION).await?;
        Ok(())
    }

    /// Returns the unexpired silences, without creating the store if it does not exist.
    pub(crate) async fn list_silences(&self) -> mqwarden_store::Result<Vec<ScheduledSilence>> {
        if !self.get_store_path().exists() {
            return Ok(Vec::new());
        }
        let store = Store::open(&Location::Sqlite(self.get_store_path())).await?;
        let silences = store.list_silences(Timestamp::now()).await;
        store.close().await;
        Ok(silences?.into_iter().map(|(_, silence)| silence).collect())
    }
}
