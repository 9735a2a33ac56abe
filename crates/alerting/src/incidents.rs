//! Keeps one task's `IncidentTracker` synchronized with the store.

use jiff::Timestamp;
use mqwarden_core::{
    Name,
    incident::{Change, Event, IncidentKey, IncidentTracker, IncidentTrackerState, Subject},
    job::{JobStatus, Run},
};
use mqwarden_i18n::Language;
use mqwarden_store::{Lease, Result};

use crate::{queue::NotificationQueue, silences::list_active_silences};

pub struct IncidentManager {
    subject: Subject,
    group: Option<Name>,
    key_filter: fn(&IncidentKey) -> bool,
    tracker: IncidentTracker,
    /// Whether the open incidents of `tracker` equal the store's. A commit that returns an error may still have
    /// been applied, so they are reloaded after one.
    is_synchronized: bool,
}

impl IncidentManager {
    /// Manages the incidents whose key has this `subject` and satisfies `key_filter`.
    pub fn new(subject: Subject, key_filter: fn(&IncidentKey) -> bool) -> Self {
        let tracker = IncidentTracker::default();
        Self { subject, group: None, key_filter, tracker, is_synchronized: false }
    }

    /// Like `new`, but limited to the job or process `name`.
    pub fn for_subject(subject: Subject, name: &str, key_filter: fn(&IncidentKey) -> bool) -> Self {
        Self { group: Some(name.into()), ..Self::new(subject, key_filter) }
    }

    /// Resumes the pending timers that an earlier run saved in `state`.
    pub fn with_state(mut self, state: IncidentTrackerState) -> Self {
        self.tracker.state = state;
        self
    }

    pub fn state(&self) -> &IncidentTrackerState {
        &self.tracker.state
    }

    /// Returns the group, job, process or pipeline name of each open incident.
    pub fn list_subjects(&self) -> impl Iterator<Item = &Name> {
        self.tracker.iter_open().filter_map(|incident| incident.key.group.as_ref())
    }

    /// Whether the last update was committed and left no incident open or pending.
    pub fn is_idle(&self) -> bool {
        self.is_synchronized && self.tracker.keys().next().is_none()
    }

    /// Loads the current silences and acknowledgements, calls `update`, and commits the changes that it returns,
    /// together with the escalations and acknowledgement notifications that are due.
    pub async fn update_incidents(
        &mut self,
        queue: &NotificationQueue,
        lease: &Lease,
        update: impl FnOnce(&mut IncidentTracker) -> Vec<Change>,
    ) -> Result<()> {
        self.update_incidents_with_run(queue, lease, None, update).await
    }

    /// Like `update_incidents`, and stores `run` in the same transaction.
    pub async fn update_incidents_with_run(
        &mut self,
        queue: &NotificationQueue,
        lease: &Lease,
        run: Option<(&Run, &JobStatus)>,
        update: impl FnOnce(&mut IncidentTracker) -> Vec<Change>,
    ) -> Result<()> {
        self.load_state(queue).await?;
        self.is_synchronized = false;
        let mut changes = update(&mut self.tracker);
        changes.extend(self.tracker.follow_up_incidents(Timestamp::now()));
        changes.iter().for_each(log_change);
        queue.commit(lease, changes, run).await?;
        self.is_synchronized = true;
        Ok(())
    }

    /// Returns the tracker with the current state of the store, for a dry run that needs no lease.
    pub(crate) async fn load_tracker(mut self, queue: &NotificationQueue) -> Result<IncidentTracker> {
        self.load_state(queue).await?;
        Ok(self.tracker)
    }

    async fn load_state(&mut self, queue: &NotificationQueue) -> Result<()> {
        let store = &queue.store;
        self.tracker.silences = list_active_silences(store, &queue.get_config(), Timestamp::now()).await?;
        if !self.is_synchronized {
            let mut open_incidents = store.list_open_incidents(self.subject.as_str(), self.group.as_deref()).await?;
            open_incidents.retain(|incident| (self.key_filter)(&incident.key));
            self.tracker.restore_incidents(open_incidents);
        }
        self.tracker.set_acknowledgements(store.list_acknowledgement_actors().await?);
        Ok(())
    }
}

fn log_change(change: &Change) {
    let Some(incident) = &change.incident else { return };
    let translator = Language::English.get_translator();
    let subject = translator.format_incident_name(&incident.key);
    if change.is_opened {
        let state = translator.format_state(incident.key.kind, &incident.detail);
        let reason = translator.format_reason(&incident.detail);
        if change.notifications.is_empty() {
            tracing::warn!(
                subject,
                state,
                reason,
                "incident opened without a notification: it is silenced or has no recipient in this process"
            );
        } else {
            tracing::warn!(subject, state, reason, "incident opened");
        }
    } else if let Some(close_reason) = incident.close_reason {
        tracing::info!(subject, reason = translator.format_close_reason(close_reason), "incident closed");
    } else if change.notifications.iter().any(|(_, notification)| notification.event == Event::Escalated) {
        tracing::warn!(subject, "incident escalated");
    }
}
