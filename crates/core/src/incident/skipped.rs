//! The `skipped_messages` incident of a group. It announces each skip, and stays open until the store has none of the
//! group's skipped messages.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Change, CloseReason, ClusterEvaluator, Detail, Evaluation, Firing, Incident, IncidentKey, IncidentKind,
    IncidentTracker, Severity,
};
use crate::{
    Name, Tick, get_elapsed,
    log::LogPartition,
    records::{SkipState, SkippedMessage},
    report::ClusterReport,
    rules::DEFAULT_REMINDER_INTERVAL,
};

/// Further skips are announced after the next scan.
const MAX_LISTED_SKIPS: usize = 10;
/// A skip that has not moved its group within this time is announced as unfinished.
const PENDING_SKIP_TIMEOUT: Duration = Duration::from_secs(60);

/// It is stored in notifications, so it holds no key or other message content, and a new field needs a default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SkippedMessages {
    /// The group's messages that were not retried or dropped.
    pub stored_count: u64,
    /// The skips of the last announcement.
    pub skips: Vec<Skip>,
    /// The greatest `SkippedMessage::number` that was announced. It is committed with its notifications.
    pub announced_number: i64,
}

/// The messages that one request has skipped.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Skip {
    pub topic: Name,
    /// `None` on RabbitMQ, where the offsets are 0.
    pub partition: Option<LogPartition>,
    pub first_offset: i64,
    pub last_offset: i64,
    pub actor: String,
    pub skipped_at: Timestamp,
    /// The messages are stored, but the group may still receive them.
    pub is_unfinished: bool,
}

/// What the store has of one group's skipped messages.
#[derive(Clone, Debug)]
pub struct SkippedGroup {
    pub group: Name,
    pub stored_count: u64,
    /// The oldest messages after `Incident::get_announced_skip_number`, in order of number.
    pub unannounced: Vec<SkippedMessage>,
}

impl Incident {
    pub fn get_announced_skip_number(&self) -> Option<i64> {
        match &*self.detail {
            Detail::Skipped(skipped) => Some(skipped.announced_number),
            _ => None,
        }
    }
}

impl Skip {
    fn from_message(message: &SkippedMessage) -> Self {
        let (partition, offset) = message.get_log_position().unzip();
        Self {
            topic: message.topic.clone(),
            partition: partition.cloned(),
            first_offset: offset.unwrap_or(0),
            last_offset: offset.unwrap_or(0),
            actor: message.actor.clone(),
            skipped_at: message.skipped_at,
            is_unfinished: message.state == SkipState::Pending,
        }
    }

    /// Returns whether `next` is a later message of the same request.
    fn is_continued_by(&self, next: &Self) -> bool {
        next.first_offset > self.last_offset
            && *self == Self { first_offset: self.first_offset, last_offset: self.last_offset, ..next.clone() }
    }
}

impl SkippedMessages {
    /// Replaces `skips` with those of `messages` that were not announced. Returns false if there is none.
    fn add_messages(&mut self, messages: &[SkippedMessage], now: Timestamp) -> bool {
        let is_final = |message: &&SkippedMessage| {
            message.state != SkipState::Pending || get_elapsed(message.skipped_at, now) >= PENDING_SKIP_TIMEOUT
        };
        let previous_number = self.announced_number;
        let mut skips = Vec::<Skip>::new();
        for message in messages.iter().filter(|message| message.number > previous_number).take_while(is_final) {
            let skip = Skip::from_message(message);
            if let Some(previous) = skips.last_mut().filter(|previous| previous.is_continued_by(&skip)) {
                previous.last_offset = skip.last_offset;
            } else if skips.len() < MAX_LISTED_SKIPS {
                skips.push(skip);
            } else {
                break;
            }
            self.announced_number = message.number;
        }
        let has_new_skips = !skips.is_empty();
        if has_new_skips {
            self.skips = skips;
        }
        has_new_skips
    }
}

impl ClusterEvaluator<'_> {
    /// `groups` has every group of the cluster that has a skipped message.
    pub fn evaluate_skipped_messages(
        &self,
        incident_tracker: &mut IncidentTracker,
        report: &ClusterReport,
        groups: &[SkippedGroup],
        tick: Tick,
    ) -> Vec<Change> {
        let is_cleared = |key: &&IncidentKey| {
            key.kind == IncidentKind::SkippedMessages
                && groups.iter().all(|group| key.group.as_ref() != Some(&group.group))
        };
        let mut changes = Vec::new();
        for key in Vec::from_iter(incident_tracker.keys().filter(is_cleared).cloned()) {
            let detail = Arc::new(Detail::Skipped(SkippedMessages::default()));
            changes.extend(incident_tracker.apply_evaluation(
                &key,
                Evaluation::Clear { delay: Duration::ZERO, detail },
                tick,
            ));
        }
        changes.extend(
            groups.iter().filter_map(|group| self.evaluate_skipped_group(incident_tracker, report, group, tick)),
        );
        changes
    }

    fn evaluate_skipped_group(
        &self,
        incident_tracker: &mut IncidentTracker,
        report: &ClusterReport,
        group: &SkippedGroup,
        tick: Tick,
    ) -> Option<Change> {
        let name = &group.group;
        let key = IncidentKey {
            subject: report.get_subject(),
            group: Some(name.clone()),
            kind: IncidentKind::SkippedMessages,
        };
        let topics = report.find_group(name).map(|group| &group.summary.topics[..]).unwrap_or_default();
        let matched_rules = self.rules.match_group(&report.name, name, topics);
        if matched_rules.is_ignored() {
            return incident_tracker.apply_evaluation(&key, Evaluation::Withdrawn(CloseReason::Ignored), tick);
        }
        let mut skipped = match incident_tracker.get(&key).map(|incident| &*incident.detail) {
            Some(Detail::Skipped(skipped)) => skipped.clone(),
            _ => SkippedMessages::default(),
        };
        skipped.stored_count = group.stored_count;
        let has_new_skips = skipped.add_messages(&group.unannounced, tick.now);
        if skipped.skips.is_empty() {
            return None;
        }
        let reminder_interval = matched_rules.get_setting(|rule| rule.reminder_interval);
        let firing = Firing {
            delay: Duration::ZERO,
            severity: Severity::Warning,
            detail: Arc::new(Detail::Skipped(skipped)),
            recipients: matched_rules.get_recipients(self.fallback_rule),
            reminder_interval: reminder_interval.unwrap_or(DEFAULT_REMINDER_INTERVAL),
        };
        incident_tracker.apply_updated_firing(&key, firing, has_new_skips, tick)
    }
}
