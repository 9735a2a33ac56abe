//! Escalations and acknowledgement notifications. They depend on time and on users rather than on an evaluation, so a
//! separate pass over the open incidents produces them.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Change, Event, Incident, IncidentKey, IncidentKind, IncidentTracker};
use crate::{
    get_elapsed,
    rules::{EscalationPolicy, Recipient},
};

/// The escalation timer of one incident. It uses wall-clock time, so that it is stored only when it starts or pauses.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct EscalationState {
    /// The policy of the last firing evaluation.
    pub policy: Option<EscalationPolicy>,
    /// Whether another process has notified recipients of this incident's cause.
    pub has_external_targets: bool,
    /// The time that the timer ran before its last pause.
    elapsed: Duration,
    running_since: Option<Timestamp>,
    escalated_at: Option<Timestamp>,
}

impl EscalationState {
    pub fn is_unused(&self) -> bool {
        *self == Self::default()
    }

    /// Replaces the policy, and returns whether it has changed.
    pub fn set_policy(&mut self, policy: Option<&EscalationPolicy>) -> bool {
        let has_changed = self.policy.as_ref() != policy;
        if has_changed {
            self.policy = policy.cloned();
        }
        has_changed
    }

    /// Starts or pauses the timer, and returns whether its stored state has changed.
    fn update_timer(&mut self, should_run: bool, now: Timestamp) -> bool {
        match (self.running_since, should_run) {
            (None, false) => return false,
            (Some(running_since), true) if running_since <= now => return false,
            // The timer starts, or the clock has stepped back, which must not delay the escalation by the whole step.
            (_, true) => self.running_since = Some(now),
            (Some(running_since), false) => {
                self.elapsed = self.elapsed.saturating_add(get_elapsed(running_since, now));
                self.running_since = None;
            }
        }
        true
    }

    /// Marks the incident as escalated and returns the policy's targets, if the timer is running and has expired.
    fn take_due_targets(&mut self, now: Timestamp) -> Option<Vec<Recipient>> {
        let elapsed = self.elapsed.saturating_add(get_elapsed(self.running_since?, now));
        let policy = self.policy.as_ref().filter(|policy| elapsed >= policy.delay)?;
        self.running_since = None;
        self.escalated_at = Some(now);
        Some(policy.targets.iter().cloned().collect())
    }
}

impl Incident {
    pub fn escalated_at(&self) -> Option<Timestamp> {
        self.escalation.escalated_at
    }

    /// Returns the recipients that the incident was escalated to and that its policy still names.
    pub(super) fn iter_escalated_recipients(&self) -> impl Iterator<Item = &Recipient> {
        let policy = self.escalation.policy.as_ref().filter(|_| self.escalated_at().is_some());
        policy.into_iter().flat_map(|policy| policy.targets.intersection(&self.notified))
    }

    /// Notifies the recipients of an acknowledgement once. A silence does not suppress this, because it concerns only
    /// recipients who have already been notified.
    fn notify_acknowledgement(&mut self, now: Timestamp) -> Option<Change> {
        // An acknowledgement closes a data loss, and the closing notification names the actor.
        if self.is_acknowledgement_notified || self.key.kind == IncidentKind::DataLoss {
            return None;
        }
        self.is_acknowledgement_notified = true;
        let is_actor = |recipient: &Recipient| match (recipient, &self.acknowledged_by) {
            (Recipient::Email(address), Some(actor)) => address.eq_ignore_ascii_case(actor),
            _ => false,
        };
        let recipients = self.notified.iter().filter(|recipient| !is_actor(recipient)).cloned();
        Some(self.build_change(Event::Assigned, recipients, now))
    }

    fn advance_escalation(&mut self, is_silenced: bool, now: Timestamp) -> Option<Change> {
        let was_notified = !self.notified.is_empty() || self.escalation.has_external_targets;
        let should_run = was_notified && !is_silenced && self.escalation.policy.is_some();
        let has_changed = self.escalation.update_timer(should_run, now);
        // An incident whose end is being confirmed escalates only if it fires again.
        if self.closing.is_none()
            && let Some(targets) = self.escalation.take_due_targets(now)
        {
            self.notified.extend(targets.iter().cloned());
            return Some(self.build_change(Event::Escalated, targets, now));
        }
        has_changed.then(|| Change::from_update(self))
    }

    fn build_change(&self, event: Event, recipients: impl IntoIterator<Item = Recipient>, now: Timestamp) -> Change {
        let notification = self.build_notification(event, self.detail.clone(), now);
        let notifications = recipients.into_iter().map(|recipient| (recipient, notification.clone())).collect();
        Change { notifications, ..Change::from_update(self) }
    }
}

impl IncidentTracker {
    /// Replaces the acknowledgements with `actors`, which maps an incident id to the account that acknowledged it.
    pub fn set_acknowledgements(&mut self, actors: HashMap<String, String>) {
        for incident in self.open_incidents.values_mut().filter(|incident| incident.acknowledged_by.is_none()) {
            incident.acknowledged_by = actors.get(&incident.id).cloned();
        }
        self.acknowledged_ids = actors.into_keys().collect();
    }

    /// Records that `actor` has acknowledged the open incident `key` in another store. The first actor is retained.
    pub fn record_acknowledgement(&mut self, key: &IncidentKey, actor: &str) {
        if let Some(incident) = self.open_incidents.get_mut(key) {
            incident.acknowledged_by.get_or_insert_with(|| actor.to_owned());
        }
    }

    /// Replaces the policy of each open incident, for incidents that have no periodic evaluation.
    pub fn set_escalation_policies(&mut self, get_policy: impl Fn(&IncidentKey) -> Option<EscalationPolicy>) {
        for (key, incident) in &mut self.open_incidents {
            incident.escalation.policy = get_policy(key);
        }
    }

    /// Notifies of new acknowledgements, and escalates the incidents that are due. Call it after each round of
    /// evaluations. An incident that those evaluations have changed may occur in the result again.
    pub fn follow_up_incidents(&mut self, now: Timestamp) -> Vec<Change> {
        let mut open_incidents = std::mem::take(&mut self.open_incidents);
        let mut changes = Vec::new();
        for (key, incident) in &mut open_incidents {
            if incident.acknowledged_by.is_some() {
                changes.extend(incident.notify_acknowledgement(now));
            } else if incident.escalated_at().is_none() && !incident.escalation.is_unused() {
                let is_silenced = self.is_silenced(key, &incident.detail, now);
                changes.extend(incident.advance_escalation(is_silenced, now));
            }
        }
        self.open_incidents = open_incidents;
        changes
    }
}
