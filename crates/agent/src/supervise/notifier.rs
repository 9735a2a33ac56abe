//! Updates the process's incident from the supervisor's status, and sends its notifications. The store is open only
//! while an incident is open or a notification is pending.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use jiff::Timestamp;
use mqwarden_alerting::{
    IncidentManager, NotificationQueue,
    drain::drain_continuously,
    process::{build_incident_key, is_silenced},
    repost::{REPOST_INTERVAL, Reposter},
};
use mqwarden_core::{
    Tick,
    incident::{CloseReason, Evaluation, IncidentKey, IncidentTracker, Silence},
};
use mqwarden_runtime::error_log::DeduplicatedErrorLog;
use mqwarden_store::{Lease, LeaseName};
use tokio::{
    sync::watch::Receiver,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::options::{PublishedState, SupervisorOptions};

/// This file exists while the store may contain an open incident or a pending notification of this process.
pub const PENDING_MARKER_FILE: &str = "untold";
const RETRY_DELAY: Duration = Duration::from_secs(5);
const BACKLOG_POLL_INTERVAL: Duration = Duration::from_millis(250);

pub async fn run_notifier(options: Arc<SupervisorOptions>, mut state: Receiver<PublishedState>, marker_path: PathBuf) {
    let error_log = DeduplicatedErrorLog::default();
    let mut announced_count = 0;
    loop {
        let needs_attention = |PublishedState { process, announcement_count, .. }: &PublishedState| {
            let has_event = process.status.severity.is_some() || *announcement_count > announced_count;
            process.is_stopped || (has_event && process.sends_notifications) || marker_path.exists()
        };
        let is_stopped = state.wait_for(needs_attention).await.map_or(true, |state| state.process.is_stopped);
        if is_stopped && !marker_path.exists() {
            return;
        }
        let result = notify_until_idle(&options, &mut state, &marker_path, &mut announced_count).await;
        error_log.record_result("sending notifications", result.as_ref().err().map(|error| format!("{error:#}")));
        if state.borrow().process.is_stopped {
            return;
        }
        if result.is_err() {
            sleep(RETRY_DELAY).await;
        }
    }
}

/// Opens the store, and closes it once the incident is closed and no notification is pending.
async fn notify_until_idle(
    options: &SupervisorOptions,
    state: &mut Receiver<PublishedState>,
    marker_path: &Path,
    announced_count: &mut usize,
) -> Result<()> {
    std::fs::write(marker_path, "").with_context(|| format!("cannot create {}", marker_path.display()))?;
    let queue = options.state_directory.open_queue(&options.config).await?;
    let key = build_incident_key(&state.borrow().process);
    // The lease is acquired before sending starts, because a failure here would cancel a send and so repeat it.
    let lease_name = LeaseName::Process { id: key.group.as_deref().unwrap_or_default() };
    let lease = queue.store.force_acquire_lease(&lease_name.to_string()).await?;
    let stop = CancellationToken::new();
    let tracking = async {
        track_incident(options, &queue, &key, &lease, state, announced_count).await?;
        stop.cancel();
        anyhow::Ok(())
    };
    let sending = async {
        drain_continuously(&queue, &options.config, &stop).await;
        Ok(())
    };
    tokio::try_join!(tracking, sending)?;
    queue.store.close().await;
    std::fs::remove_file(marker_path).with_context(|| format!("cannot remove {}", marker_path.display()))
}

/// Updates the incident on each change of `state`, until it is closed and no notification is pending.
async fn track_incident(
    options: &SupervisorOptions,
    queue: &NotificationQueue,
    key: &IncidentKey,
    lease: &Lease,
    state: &mut Receiver<PublishedState>,
    announced_count: &mut usize,
) -> Result<()> {
    let process_id = key.group.as_deref().unwrap_or_default();
    let mut incidents = IncidentManager::for_subject(key.subject.clone(), process_id, |_| true);
    let mut reposter = Reposter::new(&options.config);
    loop {
        let current = state.borrow_and_update().clone();
        let tick = Tick { now: Timestamp::now(), elapsed: Duration::ZERO };
        let update = |tracker: &mut IncidentTracker| {
            if let Some(actor) = &current.acknowledged_by {
                tracker.record_acknowledgement(key, actor);
            }
            let evaluation = evaluate_state(&current, &tracker.silences, options.get_cluster_name());
            let mut changes = Vec::from_iter(tracker.apply_evaluation(key, evaluation, tick));
            for notice in current.get_new_announcements(*announced_count) {
                changes.extend(tracker.announce_skip(key, notice, &current.recipients, tick));
            }
            changes.extend(reposter.collect_due_reminders(tracker));
            changes
        };
        incidents.update_incidents(queue, lease, update).await?;
        *announced_count = current.announcement_count;
        while incidents.is_idle() && (current.process.is_stopped || !state.has_changed()?) {
            if queue.count_pending(None).await? == 0 {
                return Ok(());
            }
            sleep(BACKLOG_POLL_INTERVAL).await;
        }
        timeout(REPOST_INTERVAL, state.changed()).await.unwrap_or(Ok(()))?;
    }
}

fn evaluate_state(state: &PublishedState, local_silences: &[Silence], cluster: Option<&str>) -> Evaluation {
    if state.process.is_stopped {
        return Evaluation::Withdrawn(CloseReason::ProcessStopped);
    }
    let has_silence = state.is_silenced_on_server || is_silenced(local_silences, &state.process, cluster);
    let recipients = state.recipients.clone();
    state.process.status.evaluate_incident(if has_silence { recipients.into_muted() } else { recipients })
}
