//! Sends a session's heartbeats and commits from a background task, so that both continue while the session drains.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail};
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    codes,
    coordinator::{Commits, Coordinator, CoordinatorError, SESSION_TIMEOUT},
    progress::{PartitionKey, PartitionState},
    shared::MIN_HEARTBEAT_INTERVAL,
};
use crate::consumer::{
    commit_barrier::CommitBarrier,
    offsets::{Session, Watermarks},
};

const COMMIT_INTERVAL: Duration = Duration::from_millis(250);

pub type SessionPartition = (PartitionKey, Arc<PartitionState>);

/// Only a change of `termination` notifies the receivers, so that a heartbeat does not wake the route.
#[derive(Clone)]
struct Status {
    /// The start of the last attempt in which the heartbeat and the commit both succeeded.
    confirmed_at: Instant,
    last_error: Option<String>,
    /// Set once the session must end.
    termination: Option<Termination>,
}

#[derive(Clone)]
enum Termination {
    Rebalance,
    /// A non-retriable error, with its message.
    Failure(String),
}

pub struct HeartbeatTask {
    status: watch::Receiver<Status>,
    _task: AbortOnDropHandle<()>,
}

/// Returns the current commit of each of `partitions`, which has the same order as `watermarks`.
pub fn collect_commits(partitions: &[SessionPartition], watermarks: &Watermarks) -> Commits {
    let watermarks = watermarks.lock();
    let pairs = partitions.iter().zip(watermarks.iter());
    pairs.map(|((key, state), watermark)| (key.clone(), state.build_commit(watermark))).collect()
}

impl HeartbeatTask {
    pub fn spawn(coordinator: Arc<Mutex<Coordinator>>, partitions: Vec<SessionPartition>, session: &Session) -> Self {
        let (sender, status) =
            watch::channel(Status { confirmed_at: Instant::now(), last_error: None, termination: None });
        let task = tokio::spawn(send_heartbeats(
            coordinator,
            partitions,
            session.watermarks.clone(),
            session.commit_barrier.clone(),
            sender,
        ));
        Self { status, _task: AbortOnDropHandle::new(task) }
    }

    pub fn subscribe(&self) -> SessionMonitor {
        SessionMonitor { status: self.status.clone() }
    }
}

pub struct SessionMonitor {
    status: watch::Receiver<Status>,
}

impl SessionMonitor {
    /// Returns `Ok` when the group rebalances, and an error when the membership is lost or can no longer be assumed.
    pub async fn wait_for_termination(&mut self) -> Result<()> {
        loop {
            let status = self.status.borrow_and_update().clone();
            match status.termination {
                Some(Termination::Rebalance) => return Ok(()),
                Some(Termination::Failure(message)) => bail!(message),
                None => {}
            }
            let deadline = status.confirmed_at + SESSION_TIMEOUT;
            if Instant::now() >= deadline {
                bail!(
                    "the group's coordinator has not confirmed the session for {SESSION_TIMEOUT:?}: {}",
                    status.last_error.as_deref().unwrap_or("no response")
                );
            }
            if let Ok(changed) = timeout_at(deadline, self.status.changed()).await {
                changed?;
            }
        }
    }
}

fn update_silently(status: &watch::Sender<Status>, update: impl FnOnce(&mut Status)) {
    status.send_if_modified(|status| {
        update(status);
        false
    });
}

/// Returns when a commit is requested, or `COMMIT_INTERVAL` after a watermark has moved or an attempt has failed.
async fn wait_for_commit_time(barrier: &CommitBarrier, has_failed: bool) {
    let wait_for_interval = async {
        if !has_failed {
            barrier.wait_for_progress().await;
        }
        sleep(COMMIT_INTERVAL).await;
    };
    tokio::select! {
        () = barrier.wait_for_request() => {}
        () = wait_for_interval => {}
    }
}

async fn send_heartbeats(
    coordinator: Arc<Mutex<Coordinator>>,
    partitions: Vec<SessionPartition>,
    watermarks: Watermarks,
    barrier: Arc<CommitBarrier>,
    status: watch::Sender<Status>,
) {
    // These need not be repeated: the coordinator accepts an external reset only after evicting this member.
    let mut acknowledged_commits = Commits::new();
    // Whether nothing has been committed since the last heartbeat.
    let mut is_idle = false;
    let mut next_heartbeat_at = Instant::now();
    loop {
        let mut coordinator = coordinator.lock().await;
        let started_at = Instant::now();
        let is_heartbeat_due = started_at >= next_heartbeat_at;
        let mut result: Result<(), CoordinatorError> = Ok(());
        if is_heartbeat_due {
            result = coordinator.send_heartbeat(is_idle).await;
            is_idle = true;
            next_heartbeat_at = match result {
                Ok(()) => coordinator.client.get_next_heartbeat_time(started_at),
                Err(_) => started_at + MIN_HEARTBEAT_INTERVAL,
            };
        }
        // The coordinator accepts commits and extends the session until every member has rejoined.
        let can_commit =
            result.as_ref().err().is_none_or(|error| error.get_code() == Some(codes::REBALANCE_IN_PROGRESS));
        let attempt = barrier.begin_attempt();
        let mut commits = collect_commits(&partitions, &watermarks);
        commits.retain(|key, commit| acknowledged_commits.get(key) != Some(&*commit));
        if commits.is_empty() {
            barrier.complete_attempt(attempt);
        } else if can_commit {
            let commit_result = coordinator.commit_offsets(&commits).await;
            is_idle = false;
            // The commits of a deleted or denied topic are repeated later, and do not delay the other topics.
            if let Ok(rejections) = &commit_result {
                commits.retain(|key, _| !rejections.contains_key(key));
                acknowledged_commits.extend(commits);
                barrier.complete_attempt(attempt);
            }
            result = result.and(commit_result.map(drop));
        }
        let is_member = coordinator.is_member();
        drop(coordinator);
        match &result {
            Ok(()) if is_heartbeat_due => update_silently(&status, |status| {
                status.confirmed_at = started_at;
                status.last_error = None;
            }),
            Ok(()) => {}
            Err(error) if error.is_retriable() => {
                update_silently(&status, |status| status.last_error = Some(format!("{error:#}")))
            }
            Err(error) => {
                let termination = if error.requires_rejoin() {
                    Termination::Rebalance
                } else {
                    Termination::Failure(format!("{error:#}"))
                };
                status.send_modify(|status| status.termination = status.termination.take().or(Some(termination)));
            }
        }
        let has_failed = result.is_err();
        // An empty group would accept a non-member's commit, which would overwrite an external reset.
        if !is_member || result.is_err_and(|error| error.get_code() == Some(codes::ILLEGAL_GENERATION)) {
            return;
        }
        timeout_at(next_heartbeat_at, wait_for_commit_time(&barrier, has_failed)).await.ok();
    }
}
