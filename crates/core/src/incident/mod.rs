//! The incident lifecycle, for every subject: an incident opens once, sends reminders, and closes once.

mod channel_outage;
mod classification;
#[cfg(test)]
mod closing_tests;
mod cluster_evaluator;
mod config_reload;
mod data_loss;
mod dead_letter_burst;
#[cfg(test)]
mod dead_letter_tests;
mod dead_letters;
mod escalation;
#[cfg(test)]
mod escalation_tests;
mod forecast;
mod group_loss;
mod job_run;
mod overlap;
#[cfg(test)]
mod pause_tests;
mod pipeline;
mod restart;
mod schedule;
mod scheduled_silence;
mod silence;
mod skipped;
mod state;
#[cfg(test)]
mod tests;
mod times;
mod tracker;
mod trigger;

use std::{collections::BTreeSet, hash::BuildHasher, sync::Arc, time::Duration};

pub use channel_outage::ChannelHealth;
pub use classification::IncidentClassification;
pub use cluster_evaluator::ClusterEvaluator;
pub use config_reload::evaluate_reload;

pub use data_loss::{DataLoss, GapLog};
pub use dead_letters::DeadLetters;
use escalation::EscalationState;
use foldhash::quality::FixedState;
use jiff::Timestamp;
pub use overlap::{Overlaps, build_on_stall_evaluation, exclude_notified, find_stalled_group};
pub use schedule::build_schedule_end;
pub use scheduled_silence::{Recurrence, ScheduledSilence, SilenceTiming, SilenceWindow, resolve_active_silences};
use serde::{Deserialize, Serialize};
pub use silence::Silence;
pub use skipped::{Skip, SkippedGroup, SkippedMessages};
pub use state::IncidentTrackerState;
pub use tracker::IncidentTracker;
use trigger::Trigger;

use crate::{
    Name, get_elapsed,
    report::GroupSummary,
    restart::SupervisorStatus,
    rules::{Recipient, Recipients, SeverityLevel},
};
pub use crate::{close_reason::CloseReason, loss_totals::LossTotals, severity::Severity, subject::Subject};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct IncidentKey {
    #[serde(rename = "cluster")]
    pub subject: Subject,
    /// The group, process, outbox, route or job within `subject`. `None` for an incident of the whole subject.
    pub group: Option<Name>,
    pub kind: IncidentKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum IncidentKind {
    /// Covers all consumption problems of a group, so that one stall is one incident however many limits it violates.
    Consumption,
    DeadLetters,
    Outage,
    /// The restarts and suppressed restarts of one consumer, by a supervisor or an `on_stall` command.
    Restarts,
    /// A job's last run failed or has an anomaly.
    Run,
    /// A job did not start or did not finish.
    Schedule,
    /// The broker deleted messages before they were read.
    DataLoss,
    /// A group will not read its backlog before the broker may delete it.
    Expiry,
    /// No message has arrived on a group's topics for `max_producer_idle`.
    ProducerIdle,
    /// A route or outbox that is no longer in the config has stored messages.
    Orphaned,
    /// The store has messages that a skip has moved a group past.
    SkippedMessages,
    /// A route or outbox has been paused for so long that it may have been forgotten.
    Paused,
    /// An instance has rejected its config, and still runs the previous one.
    Config,
}

impl IncidentKind {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// The data from which a notification is rendered.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Detail {
    Group {
        summary: Box<GroupSummary>,
        thresholds: Thresholds,
    },
    Cluster {
        error: Option<String>,
    },
    /// An outage of mqwarden's own store, with the groups that are stalled during it.
    Store {
        error: Option<String>,
        #[serde(rename = "stuck")]
        stalled_groups: Vec<String>,
    },
    /// The reason why a notification channel cannot send. `None` once it can.
    Channel {
        error: Option<String>,
    },
    Restarts(Box<SupervisorStatus>),
    #[serde(rename = "flow")]
    Pipeline(crate::pipeline::PipelineStatus),
    Run(Box<crate::job::EvaluatedRun>),
    Schedule(Option<crate::job::ScheduleViolation>),
    DataLoss(DataLoss),
    DeadLetters(DeadLetters),
    Skipped(SkippedMessages),
    /// The result of an instance's last reload. The errors are omitted, because only an admin may read the config.
    Config {
        is_rejected: bool,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Thresholds {
    pub min_consumers: Option<u32>,
    pub max_lag: Option<u64>,
    pub max_age: Option<Duration>,
}

/// The result of evaluating one incident key at one scan.
#[derive(Clone, Debug)]
pub enum Evaluation {
    Firing(Firing),
    /// Evidence of recovery. Closes the incident once it has lasted for `delay`.
    Clear {
        delay: Duration,
        detail: Arc<Detail>,
    },
    /// Neither opens nor closes anything.
    Unknown,
    /// Closes the incident without a recovery once it has lasted for `delay`.
    Ended {
        delay: Duration,
        reason: CloseReason,
    },
    /// Closes the incident at once, without a recovery.
    Withdrawn(CloseReason),
}

#[derive(Clone, Debug)]
pub struct Firing {
    /// How long the evaluation must fire before an incident opens.
    pub delay: Duration,
    pub severity: Severity,
    pub detail: Arc<Detail>,
    pub recipients: Recipients,
    /// Zero disables reminders.
    pub reminder_interval: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    pub id: String,
    pub key: IncidentKey,
    pub opened_at: Timestamp,
    /// Read it with `get_start_time`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    started_at: Option<Timestamp>,
    pub closed_at: Option<Timestamp>,
    /// The detail of the last firing evaluation.
    pub detail: Arc<Detail>,
    /// Read it with `get_observation_time`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    observed_at: Option<Timestamp>,
    /// Whether `refresh_detail` has replaced the stored `detail` with a current one.
    #[serde(skip)]
    pub is_detail_current: bool,
    #[serde(rename = "gravity")]
    pub severity: Severity,
    /// The recipients that were notified of the opening, and so must be notified of the closing.
    #[serde(rename = "told")]
    pub notified: BTreeSet<Recipient>,
    #[serde(rename = "told_at")]
    pub notified_at: Option<Timestamp>,
    /// `None` while the incident is open, and if an earlier version closed it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub close_reason: Option<CloseReason>,
    /// Only the `consumption` and `dead_letters` incidents of groups have one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    trigger: Option<Box<Trigger>>,
    #[serde(default)]
    pub classification: IncidentClassification,
    #[serde(default, skip_serializing_if = "EscalationState::is_unused")]
    escalation: EscalationState,
    /// The actor of the acknowledgement, once the incident's tracker has seen it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    acknowledged_by: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_acknowledgement_notified: bool,
    #[serde(skip)]
    closing: Option<Closing>,
}

/// The consecutive evaluations that would close an incident for one reason.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Closing {
    reason: CloseReason,
    elapsed: Duration,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
    strum::VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Event {
    /// Nobody has acknowledged the incident within `escalate_after`. It may be a recipient's first notification.
    Escalated,
    Worsened,
    Opened,
    /// The event that opened the incident has occurred again.
    Repeated,
    Reminder,
    /// Someone has acknowledged the incident, which stays open.
    Assigned,
    Resolved,
    /// The incident has closed without a recovery.
    Withdrawn,
    /// A one-off event that opens no incident.
    Reported,
    /// Someone has acknowledged an incident that cannot resolve, which closes it.
    Acknowledged,
}

impl CloseReason {
    /// Returns the event of the closing notification.
    pub fn to_event(self) -> Event {
        match self {
            Self::Recovered => Event::Resolved,
            Self::Acknowledged => Event::Acknowledged,
            _ => Event::Withdrawn,
        }
    }
}

impl Event {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    pub fn is_closing(self) -> bool {
        matches!(self, Self::Resolved | Self::Withdrawn | Self::Reported | Self::Acknowledged)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notification {
    #[serde(rename = "incident")]
    pub incident_id: String,
    pub key: IncidentKey,
    pub event: Event,
    pub opened_at: Timestamp,
    /// Read it with `get_start_time`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Timestamp>,
    #[serde(rename = "at")]
    pub created_at: Timestamp,
    pub detail: Arc<Detail>,
    #[serde(default)]
    pub at_mobiles: BTreeSet<String>,
    /// Set in a closing notification.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub close_reason: Option<CloseReason>,
    #[serde(default)]
    pub classification: IncidentClassification,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub acknowledged_by: Option<String>,
}

/// An incident's new state and its notifications, which must be stored in one transaction.
#[derive(Clone, Debug)]
pub struct Change {
    /// `None` for a one-off event.
    pub incident: Option<Incident>,
    pub is_opened: bool,
    pub notifications: Vec<(Recipient, Notification)>,
}

impl Change {
    /// Stores `incident` again, and notifies nobody.
    fn from_update(incident: &Incident) -> Self {
        Self { incident: Some(incident.clone()), is_opened: false, notifications: Vec::new() }
    }
}

impl Incident {
    fn new(key: &IncidentKey, detail: Arc<Detail>, severity: Severity, now: Timestamp) -> Self {
        Self {
            id: format!("{:016x}", FixedState::default().hash_one((key, now))),
            key: key.clone(),
            opened_at: now,
            started_at: None,
            closed_at: None,
            detail,
            observed_at: None,
            is_detail_current: false,
            severity,
            notified: BTreeSet::new(),
            notified_at: None,
            close_reason: None,
            trigger: None,
            classification: IncidentClassification::default(),
            escalation: EscalationState::default(),
            acknowledged_by: None,
            is_acknowledgement_notified: false,
            closing: None,
        }
    }

    /// Returns the configured severity, or else the one that follows from the evaluations.
    pub fn get_severity_level(&self) -> SeverityLevel {
        self.classification.current.severity.unwrap_or(self.severity.into())
    }

    pub fn build_notification(&self, event: Event, detail: Arc<Detail>, created_at: Timestamp) -> Notification {
        let incident_id = self.id.clone();
        let key = self.key.clone();
        Notification {
            incident_id,
            key,
            event,
            opened_at: self.opened_at,
            started_at: self.started_at,
            created_at,
            detail,
            at_mobiles: BTreeSet::new(),
            close_reason: self.close_reason,
            classification: self.classification.clone(),
            acknowledged_by: self.acknowledged_by.clone(),
        }
    }

    /// Applies the severity, labels and escalation policy of `firing`, and returns whether any of them has changed.
    fn apply_settings(&mut self, firing: &Firing, is_silenced: bool) -> bool {
        let recipients = &firing.recipients;
        let is_policy_changed = self.escalation.set_policy(recipients.escalation.as_ref());
        self.escalation.has_external_targets |= recipients.has_external_targets;
        let was_notified = !self.notified.is_empty();
        // Alertmanager treats new labels as a new alert, which must not be sent while notifications are suppressed.
        if was_notified && (is_silenced || recipients.is_empty()) {
            return is_policy_changed;
        }
        let default_severity = self.severity.max(firing.severity).into();
        self.classification.apply_settings(&recipients.classification, default_severity, was_notified)
            || is_policy_changed
    }

    fn notify_recipients(&mut self, firing: &Firing, now: Timestamp) -> Vec<(Recipient, Notification)> {
        let is_reminder_due = !firing.reminder_interval.is_zero()
            && self.notified_at.is_some_and(|notified_at| get_elapsed(notified_at, now) >= firing.reminder_interval);
        let follow_up_event = if firing.severity > self.severity {
            Some(Event::Worsened)
        } else {
            is_reminder_due.then_some(Event::Reminder)
        };
        self.severity = self.severity.max(firing.severity);
        let mut notifications = Vec::new();
        let escalated_recipients = BTreeSet::from_iter(self.iter_escalated_recipients().cloned());
        for recipient in firing.recipients.targets.union(&escalated_recipients) {
            let event = if self.notified.insert(recipient.clone()) { Some(Event::Opened) } else { follow_up_event };
            if let Some(event) = event {
                let at_mobiles = firing.recipients.at_mobiles.clone();
                notifications.push((
                    recipient.clone(),
                    Notification { at_mobiles, ..self.build_notification(event, self.detail.clone(), now) },
                ));
            }
        }
        if !notifications.is_empty() && (follow_up_event.is_some() || self.notified_at.is_none()) {
            self.notified_at = Some(now);
        }
        notifications
    }

    fn close(mut self, reason: CloseReason, detail: Arc<Detail>, now: Timestamp) -> Change {
        self.closed_at = Some(now);
        self.close_reason = Some(reason);
        self.trigger = None;
        let notification = self.build_notification(reason.to_event(), detail, now);
        let notifications = self.notified.iter().map(|recipient| (recipient.clone(), notification.clone())).collect();
        Change { incident: Some(self), is_opened: false, notifications }
    }
}
