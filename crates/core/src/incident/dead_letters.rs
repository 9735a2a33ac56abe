//! The `dead_letters` incident of a broker's dead-letter topic or queue. It stays open until the new dead letters are
//! handled. A group's own `max_new_dead_letters` is a limit on their rate, which `evaluate_group` checks instead.

use std::{sync::Arc, time::Duration};

use foldhash::HashSet;
use serde::{Deserialize, Serialize};

use super::{
    Change, CloseReason, ClusterEvaluator, Detail, Evaluation, Firing, Incident, IncidentKey, IncidentKind,
    IncidentTracker, Severity, Trigger,
    cluster_evaluator::CONFIRMATION_SCAN_COUNT,
    dead_letter_burst::{Burst, BurstStatus},
};
use crate::{
    Name, Tick,
    dead_letter_source::DeadLetterSource,
    report::{ClusterReport, GroupSummary},
    rules::{DEFAULT_REMINDER_INTERVAL, MatchedRules},
    snapshot::BrokerKind,
    track::{ABSENCE_SCAN_COUNT, MIN_ABSENCE, STATISTICS_DELAY},
    verdict::{Limit, Verdict, VerdictReason},
};

/// It is stored in notifications, so it holds no message content, and a new field needs a default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeadLetters {
    /// The dead-letter topic or queue.
    pub topic: Name,
    pub groups: Vec<Name>,
    /// The dead letters that the incident covers.
    pub new_count: u64,
    /// Those that were not redriven, dropped or consumed. For a queue it includes older ones.
    pub pending_count: Option<u64>,
}

/// One source in one report.
struct SourceContext<'a> {
    report: &'a ClusterReport,
    source: &'a DeadLetterSource,
    /// The RocketMQ group or the RabbitMQ queue that has the source's name, unless it was deleted.
    group: Option<&'a GroupSummary>,
    matched_rules: MatchedRules<'a>,
    tick: Tick,
}

fn build_key(report: &ClusterReport, name: &Name, kind: IncidentKind) -> IncidentKey {
    IncidentKey { subject: report.get_subject(), group: Some(name.clone()), kind }
}

impl Incident {
    /// Returns whether the incident currently reports a dead-letter topic or queue.
    pub(super) fn reports_dead_letters(&self) -> bool {
        matches!(*self.detail, Detail::DeadLetters(_))
    }
}

impl IncidentTracker {
    /// Returns whether the failures of `group` were reported as dead letters.
    pub(super) fn covers_failures(&self, group: &str) -> bool {
        self.state.dead_letter_bursts.get(group).is_some_and(|burst| burst.covers_failures)
    }

    /// Applies `firing`, and stores the incident if its detail has changed. If `is_repeated`, the recipients of an
    /// open incident are notified again.
    pub(super) fn apply_updated_firing(
        &mut self,
        key: &IncidentKey,
        firing: Firing,
        is_repeated: bool,
        tick: Tick,
    ) -> Option<Change> {
        if is_repeated {
            let evaluation = Evaluation::Firing(firing.clone());
            return self.record_event(key, evaluation, firing.detail, Some(&firing.recipients), tick);
        }
        let has_changed = self.get(key).is_some_and(|incident| incident.detail != firing.detail);
        let change = self.apply_evaluation(key, Evaluation::Firing(firing), tick);
        change.or_else(|| self.get(key).filter(|_| has_changed).map(Change::from_update))
    }
}

impl ClusterEvaluator<'_> {
    /// Evaluates every dead-letter source of `report`. Returns the changes, and the groups whose `consumption` incident
    /// was evaluated here, because only the dead letters of its failures keep it open.
    pub(super) fn evaluate_dead_letters(
        &self,
        incident_tracker: &mut IncidentTracker,
        report: &ClusterReport,
        tick: Tick,
    ) -> (Vec<Change>, HashSet<Name>) {
        let mut changes = self.close_missing_sources(incident_tracker, report, tick);
        let mut evaluated_groups = HashSet::default();
        let open_incidents = incident_tracker.iter_open().filter(|incident| incident.reports_dead_letters());
        let open_names = HashSet::from_iter(open_incidents.filter_map(|incident| incident.key.group.clone()));
        let is_active = |source: &&DeadLetterSource| {
            source.arrival_count > 0 || source.pending_count < source.depth || open_names.contains(&source.name)
        };
        for source in report.dead_letters.sources.iter().filter(is_active) {
            let group = report.find_group(&source.name).map(|group| &group.summary).filter(|summary| {
                report.kind != BrokerKind::Kafka && summary.reasons.first() != Some(&VerdictReason::Deleted)
            });
            let matched_rules = self.rules.match_dead_letter_source(report, source);
            let context = SourceContext { report, source, group, matched_rules, tick };
            let mut burst = incident_tracker.state.dead_letter_bursts.remove(&source.name).unwrap_or_default();
            changes.extend(self.evaluate_source(incident_tracker, &mut burst, &context, &mut evaluated_groups));
            incident_tracker.state.dead_letter_bursts.insert(source.name.clone(), burst);
        }
        (changes, evaluated_groups)
    }

    fn evaluate_source(
        &self,
        incident_tracker: &mut IncidentTracker,
        burst: &mut Burst,
        context: &SourceContext,
        evaluated_groups: &mut HashSet<Name>,
    ) -> Option<Change> {
        let source = context.source;
        let key = select_key(incident_tracker, context);
        let is_shared = key.kind == IncidentKind::Consumption;
        let incident = incident_tracker.get(&key);
        let is_open = incident.is_some_and(Incident::reports_dead_letters);
        let status = burst.observe_source(source, is_open);
        let violations = context.group.map(|summary| &summary.violations[..]).unwrap_or_default();
        let is_failing = violations.iter().any(|violation| violation.get_limit() == Limit::Failing);
        burst.covers_failures &= is_failing || source.recent_count > 0;

        if let Some(reason) = self.find_exemption(context) {
            burst.close(source);
            let evaluation = is_open.then_some(Evaluation::Withdrawn(reason))?;
            return incident_tracker.apply_evaluation(&key, evaluation, context.tick);
        }
        if !is_open && (status.new_count == 0 || source.is_ambiguous || is_within_limit(context)) {
            if source.recent_count == 0 && (!source.is_ambiguous || status.pending_count == Some(0)) {
                burst.close(source);
            }
            return None;
        }
        if is_shared {
            let has_only_redriven_retries = is_open && burst.covers_failures && is_failing && violations.len() == 1;
            let is_healthy = context.group.is_some_and(|group| match group.verdict {
                Verdict::Ok => violations.is_empty(),
                Verdict::Lagging => has_only_redriven_retries,
                _ => false,
            });
            if !is_healthy {
                return None;
            }
            evaluated_groups.insert(source.name.clone());
        } else if incident.is_some() && !is_open {
            // The incident of a `max_new_dead_letters` that was removed is about to be withdrawn.
            return None;
        }

        let is_acknowledged = incident.is_some_and(|incident| incident_tracker.acknowledged_ids.contains(&incident.id));
        let evaluation = match incident {
            Some(_) => self.evaluate_open_incident(&status, is_acknowledged, context),
            None => self.build_source_firing(&status, context),
        };
        if let Evaluation::Firing(firing) = evaluation {
            burst.covers_failures |= !is_shared && status.arrival_count > 0;
            let is_after_pause = status.arrival_count > 0 && status.arrival_count == source.recent_count;
            let is_repeated = if is_open { is_after_pause } else { is_shared };
            return incident_tracker.apply_updated_firing(&key, firing, is_repeated, context.tick);
        }
        let change = incident_tracker.apply_evaluation(&key, evaluation, context.tick);
        if incident_tracker.get(&key).is_none() {
            burst.close(source);
        }
        change
    }

    /// Returns why the source's dead letters open no incident here, if they do not.
    fn find_exemption(&self, context: &SourceContext) -> Option<CloseReason> {
        if context.matched_rules.is_ignored() {
            return Some(CloseReason::Ignored);
        }
        let has_group_limit = context.group.is_some_and(|summary| {
            let group_rules = self.rules.match_group(&context.report.name, &summary.name, &summary.topics);
            group_rules.get_setting(|rule| rule.max_new_dead_letters).is_some()
        });
        let is_ignored = context.matched_rules.get_setting(|rule| rule.ignore_dead_letters);
        let is_disabled = is_ignored.or(self.fallback_rule.ignore_dead_letters) == Some(true)
            && context.matched_rules.get_setting(|rule| rule.max_new_dead_letters).is_none();
        (has_group_limit || is_disabled).then_some(CloseReason::RuleChanged)
    }

    fn evaluate_open_incident(
        &self,
        status: &BurstStatus,
        is_acknowledged: bool,
        context: &SourceContext,
    ) -> Evaluation {
        let resolve_after = context.matched_rules.get_setting(|rule| rule.resolve_after);
        let delay = resolve_after.unwrap_or(self.get_scan_span(CONFIRMATION_SCAN_COUNT));
        let is_within_limit = is_within_limit(context);
        match status.pending_count {
            _ if status.arrival_count > 0 && !is_within_limit => self.build_source_firing(status, context),
            // A queue's acks may be reported after its depth.
            Some(0) if status.has_expired => {
                let min_delay = if context.source.partitions.is_empty() { STATISTICS_DELAY } else { Duration::ZERO };
                Evaluation::Ended { delay: delay.max(min_delay), reason: CloseReason::DeadLettersDeleted }
            }
            Some(0) => Evaluation::Clear { delay, detail: build_detail(status, context.source) },
            _ if is_acknowledged => Evaluation::Ended { delay, reason: CloseReason::Acknowledged },
            None => Evaluation::Unknown,
            Some(_) if is_within_limit => Evaluation::Ended { delay, reason: CloseReason::NoNewFailures },
            Some(_) => self.build_source_firing(status, context),
        }
    }

    fn build_source_firing(&self, status: &BurstStatus, context: &SourceContext) -> Evaluation {
        let reminder_interval = context.matched_rules.get_setting(|rule| rule.reminder_interval);
        Evaluation::Firing(Firing {
            delay: Duration::ZERO,
            severity: Severity::Warning,
            detail: build_detail(status, context.source),
            recipients: context.matched_rules.get_recipients(self.fallback_rule),
            reminder_interval: reminder_interval.unwrap_or(DEFAULT_REMINDER_INTERVAL),
        })
    }

    /// Withdraws the incidents of the sources that `report` lacks, and drops their bursts.
    fn close_missing_sources(
        &self,
        incident_tracker: &mut IncidentTracker,
        report: &ClusterReport,
        tick: Tick,
    ) -> Vec<Change> {
        let dead_letters = &report.dead_letters;
        let is_missing = |name: &Name| dead_letters.find_source(name).is_none();
        let is_deleted = |name: &Name| dead_letters.deleted_names.binary_search(name).is_ok();
        incident_tracker.state.dead_letter_bursts.retain(|name, _| !is_missing(name) || is_deleted(name));
        let incidents = incident_tracker.iter_open().filter(|incident| incident.reports_dead_letters());
        let keys = incidents.filter_map(|incident| Some((incident.key.group.clone()?, incident.key.clone())));
        let keys = Vec::from_iter(keys.filter(|(name, _)| is_missing(name)));
        let delay = self.get_scan_span(ABSENCE_SCAN_COUNT).max(MIN_ABSENCE);
        let mut changes = Vec::new();
        for (name, key) in keys {
            let evaluation = match &report.error {
                Some(_) => Evaluation::Unknown,
                None if is_deleted(&name) => Evaluation::Ended { delay, reason: CloseReason::DeadLettersDeleted },
                None => Evaluation::Ended { delay, reason: CloseReason::RuleChanged },
            };
            let Some(change) = incident_tracker.apply_evaluation(&key, evaluation, tick) else { continue };
            changes.push(change);
            if let Some(burst) = incident_tracker.state.dead_letter_bursts.get_mut(&name) {
                burst.record_deletion();
            }
        }
        changes
    }
}

/// Returns the key of the source's incident. Failures and their dead letters share the incident that opened first.
fn select_key(incident_tracker: &IncidentTracker, context: &SourceContext) -> IncidentKey {
    let key = build_key(context.report, &context.source.name, IncidentKind::DeadLetters);
    let consumption_key = IncidentKey { kind: IncidentKind::Consumption, ..key.clone() };
    let trigger = incident_tracker.get(&consumption_key).and_then(|incident| incident.trigger.as_deref());
    let is_shared = context.report.kind == BrokerKind::RocketMq
        && context.group.is_some()
        && incident_tracker.get(&key).is_none()
        && trigger.is_some_and(Trigger::has_failures);
    if is_shared { consumption_key } else { key }
}

fn is_within_limit(context: &SourceContext) -> bool {
    let max_count = context.matched_rules.get_setting(|rule| rule.max_new_dead_letters);
    max_count.is_some_and(|max_count| context.source.recent_count <= max_count)
}

fn build_detail(status: &BurstStatus, source: &DeadLetterSource) -> Arc<Detail> {
    Arc::new(Detail::DeadLetters(DeadLetters {
        topic: source.topic.clone(),
        groups: source.groups.clone(),
        new_count: if status.new_count > 0 { status.new_count } else { status.pending_count.unwrap_or(0) },
        pending_count: status.pending_count,
    }))
}
