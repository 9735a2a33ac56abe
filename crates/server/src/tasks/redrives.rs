//! Runs the redrives that the API has started in one cluster, and prunes the cluster's ledgers.
//!
//! Every instance runs this task. The leases of a redrive's sources decide which instance runs the redrive.

use std::time::Duration;

use mqwarden_api::{ServiceError, redrives::RedriveState};
use mqwarden_core::Name;
use mqwarden_recovery::redrive::{MAX_LISTED_REDRIVES, Redriver};
use mqwarden_runtime::error_log::DeduplicatedErrorLog;
use mqwarden_store::{RedriveFilter, Store};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::runner::sleep_unless_stopped;
use crate::state::ConfigHandle;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const PRUNE_INTERVAL: Duration = Duration::from_secs(300);
/// Each holds up to four batches in memory.
const MAX_CONCURRENT_REDRIVES: usize = 4;

pub struct RedriveTask {
    pub cluster: Name,
    pub store: Store,
    pub config: ConfigHandle,
}

impl RedriveTask {
    pub async fn run(self, stop: CancellationToken) {
        tokio::join!(self.run_redrives(&stop), stop.run_until_cancelled(self.prune_ledgers()));
    }

    fn create_redriver(&self) -> Option<Redriver> {
        let cluster = self.config.get().clusters.get(&self.cluster)?.clone();
        Some(Redriver { cluster, cluster_key: self.cluster.clone(), store: self.store.clone() })
    }

    async fn run_redrives(&self, stop: &CancellationToken) {
        let error_log = DeduplicatedErrorLog::default();
        let mut runs = JoinSet::new();
        let mut pause = stop.child_token();
        while sleep_unless_stopped(POLL_INTERVAL, stop).await {
            while runs.try_join_next().is_some() {}
            // A reload that withdraws `allow_writes` pauses the redrives.
            let Some(redriver) = self.create_redriver().filter(|redriver| redriver.cluster.allow_writes) else {
                std::mem::replace(&mut pause, stop.child_token()).cancel();
                continue;
            };
            let result = start_runs(&redriver, &mut runs, &pause).await;
            error_log.record_result("starting redrives", result.err().map(|error| error.to_string()));
        }
        while runs.join_next().await.is_some() {}
    }

    async fn prune_ledgers(&self) {
        let error_log = DeduplicatedErrorLog::default();
        loop {
            tokio::time::sleep(PRUNE_INTERVAL).await;
            let Some(redriver) = self.create_redriver() else { continue };
            let Ok(ledgers) = self.store.load_ledgers(&self.cluster).await else { continue };
            let mut last_error = None;
            for topic in ledgers.into_keys() {
                last_error = redriver.prune_ledger(&topic).await.err().or(last_error);
            }
            error_log.record_result("pruning the ledgers", last_error.map(|error| format!("{error:#}")));
        }
    }
}

/// Starts the unfinished redrives whose leases are free, oldest first.
async fn start_runs(redriver: &Redriver, runs: &mut JoinSet<()>, stop: &CancellationToken) -> Result<(), ServiceError> {
    let mut redrives = redriver.list_redrives(RedriveFilter::Running, MAX_LISTED_REDRIVES).await?;
    redrives.retain(|redrive| redrive.is_background);
    while runs.len() < MAX_CONCURRENT_REDRIVES
        && let Some(redrive) = redrives.pop()
    {
        let leases = match redriver.lock_sources(&redrive.plan.sources, Duration::ZERO).await {
            Err(ServiceError::Conflict(_)) => continue,
            result => result?,
        };
        let redriver = redriver.clone();
        let stop = stop.clone();
        let span = tracing::error_span!("redrive", id = redrive.id);
        let run = async move {
            match redriver.run_redrive(redrive.id, leases, None, &stop, &|_| {}).await {
                Ok(redrive) if redrive.state == RedriveState::Failed || redrive.failed_count > 0 => {
                    let error = redrive.error.unwrap_or_default();
                    tracing::error!(failed_count = redrive.failed_count, ?error, "the redrive has left dead letters");
                }
                Ok(redrive) => {
                    tracing::info!(state = %redrive.state, done_count = redrive.done_count, "the redrive has stopped")
                }
                Err(error) => tracing::error!(%error, "the redrive was interrupted, and will be resumed"),
            }
        };
        runs.spawn(run.instrument(span));
    }
    Ok(())
}
