//! Replays a group's history through `ClusterEvaluator`, to find the incidents that a set of rules would have opened.

#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use jiff::{Timestamp, tz::TimeZone};

use crate::{
    Name, Tick,
    dead_letter_source::DeadLetterReport,
    history::{Point, VerdictTimeline},
    incident::{ClusterEvaluator, IncidentKind, IncidentTracker},
    producer::{ArrivalProfile, IdleLimit, IdleTimer},
    report::{ClusterReport, GroupReport, GroupSummary, PartitionReport},
    rules::{MatchedRules, Rule, Rules},
    snapshot::{BrokerKind, PartitionId, PartitionRole},
    track::check_limits,
    verdict::{Stall, Verdict, VerdictReason},
};

const PROFILE_INTERVAL_SECONDS: i64 = 24 * 3600;

/// One point of the history, with the interval that it covers.
#[derive(Clone, Copy, Debug)]
pub struct ReplayStep {
    pub start: Timestamp,
    pub duration: Duration,
    pub point: Point,
}

pub struct ReplayInput<'a> {
    pub cluster: &'a Name,
    pub broker_kind: BrokerKind,
    pub scan_interval: Duration,
    pub group: &'a Name,
    pub topics: &'a [Name],
    /// The group is a delay or dead-letter queue, which cannot stall.
    pub is_holding_queue: bool,
    /// The `stall_after` under which the stored verdicts are assumed to have been computed.
    pub recorded_stall_after: Duration,
    /// Sorted by `start`, and disjoint.
    pub steps: &'a [ReplayStep],
    /// The points of `ArrivalProfile::TIER`. Only `IdleLimit::Auto` needs them.
    pub profile_points: &'a [(i64, Point)],
    pub time_zone: &'a TimeZone,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ReplayedIncident {
    pub kind: IncidentKind,
    pub opened_at: Timestamp,
    pub closed_at: Option<Timestamp>,
}

#[derive(Debug, Default)]
pub struct ReplayResult {
    pub incidents: Vec<ReplayedIncident>,
    /// The duration of the steps in which the group was readable.
    pub observed_duration: Duration,
    /// A limit applies to only some topics of the group. It was not replayed, since the history has only their sum.
    pub has_topic_limit: bool,
    /// `max_producer_idle = "auto"` had too little history in some steps.
    pub was_learning: bool,
}

/// Converts steps into reports. It estimates the timers that the history does not store.
struct ReportBuilder<'a> {
    input: &'a ReplayInput<'a>,
    matched_rules: MatchedRules<'a>,
    partition_id: Arc<PartitionId>,
    replays_lag: bool,
    replays_age: bool,
    idle_limit: Option<IdleLimit>,
    committed: i64,
    stall_duration: Duration,
    idle_timer: IdleTimer,
    profile: Option<ArrivalProfile>,
    profile_expires_at: i64,
    was_learning: bool,
}

/// Returns whether the same rule, or none, sets `field` for each of `topics`.
fn is_uniform<T>(matched_rules: &MatchedRules, topics: &[Name], field: impl Fn(&Rule) -> Option<T>) -> bool {
    let find_rule_index = |topic: &Name| matched_rules.get_topic_setting(topic, &field).map(|(index, _)| index);
    topics.windows(2).all(|pair| find_rule_index(&pair[0]) == find_rule_index(&pair[1]))
}

pub fn replay_history(input: &ReplayInput, rules: &Rules) -> ReplayResult {
    let matched_rules = rules.match_group(input.cluster, input.group, input.topics);
    let topic = input.topics.first().unwrap_or(input.group).clone();
    let replays_idle = is_uniform(&matched_rules, input.topics, |rule| rule.max_producer_idle);
    let idle_limit = matched_rules.get_topic_setting(&topic, |rule| rule.max_producer_idle);
    let mut builder = ReportBuilder {
        input,
        partition_id: Arc::new(PartitionId { topic, broker: None, index: None, topic_id: 0 }),
        replays_lag: is_uniform(&matched_rules, input.topics, |rule| rule.max_lag),
        replays_age: is_uniform(&matched_rules, input.topics, |rule| rule.max_age),
        idle_limit: idle_limit.map(|(_, limit)| limit).filter(|_| replays_idle),
        committed: 0,
        stall_duration: Duration::ZERO,
        idle_timer: IdleTimer::default(),
        profile: None,
        profile_expires_at: i64::MIN,
        was_learning: false,
        matched_rules,
    };
    // Matching the other rules again at each step would cost more than the evaluation.
    let rules = Rules::new(builder.matched_rules.rules().iter().rev().map(|rule| (*rule).clone()).collect());
    let evaluator =
        ClusterEvaluator { rules: &rules, fallback_rule: &Rule::default(), scan_interval: input.scan_interval };
    let mut incident_tracker = IncidentTracker::default();
    let mut result = ReplayResult::default();
    let mut previous_end = None;
    for step in input.steps {
        let end = step.start + step.duration;
        // A scan interval that is longer than a step leaves steps without a point.
        let skipped = previous_end.replace(end).map_or(Duration::ZERO, |end| crate::get_elapsed(end, step.start));
        let is_contiguous = skipped <= input.scan_interval;
        let elapsed = if is_contiguous { step.duration + skipped } else { step.duration };
        if step.point.lag.is_some() {
            result.observed_duration += elapsed;
        }
        let report = builder.build_report(step, elapsed, is_contiguous);
        let summary = &report.groups[0].summary;
        // A point has the worst values of its step. A violation may have been brief, whereas its absence lasted for
        // the whole step, which an additional evaluation at the start of the step expresses.
        let is_clear = summary.verdict == Verdict::Ok && summary.violations.is_empty();
        let start_tick = is_clear.then_some(Tick { now: step.start, elapsed: Duration::ZERO });
        for tick in start_tick.into_iter().chain([Tick { now: if is_clear { end } else { step.start }, elapsed }]) {
            if is_clear && incident_tracker.keys().next().is_none() {
                break;
            }
            for change in evaluator.evaluate_report(&mut incident_tracker, &report, tick) {
                let Some(incident) = change.incident else { continue };
                let kind = incident.key.kind;
                if change.is_opened {
                    result.incidents.push(ReplayedIncident { kind, opened_at: incident.opened_at, closed_at: None });
                } else if let Some(replayed) = result.incidents.iter_mut().rfind(|replayed| replayed.kind == kind) {
                    replayed.closed_at = incident.closed_at;
                }
            }
        }
    }
    result.has_topic_limit = !(builder.replays_lag && builder.replays_age && replays_idle);
    result.was_learning = builder.was_learning;
    result
}

impl ReportBuilder<'_> {
    fn build_report(&mut self, step: &ReplayStep, elapsed: Duration, is_contiguous: bool) -> ClusterReport {
        let point = step.point;
        let age = point.age_seconds.map(|seconds| Duration::from_secs(seconds.into()));
        self.advance_stall_timer(point, age, elapsed);
        let partition = PartitionReport {
            partition_id: self.partition_id.clone(),
            role: PartitionRole::Main,
            owner: None,
            committed: Some(self.committed),
            end: Some(self.committed),
            lag: point.lag.filter(|_| self.replays_lag),
            finished_count: None,
            is_trimmed: false,
            age: age.filter(|_| self.replays_age),
            stall_duration: self.stall_duration,
        };
        let (verdict, reason) = self.decide_verdict(point);
        let mut summary = GroupSummary {
            name: self.input.group.clone(),
            verdict,
            reasons: vec![reason],
            topics: self.input.topics.to_vec(),
            lag: point.lag,
            age,
            consume_rate: point.consume_rate.map(f64::from),
            ..GroupSummary::default()
        };
        check_limits(&mut summary, [&partition].into_iter(), &self.matched_rules, point.lag.is_none(), age.is_none());
        if let Some(setting) = self.idle_limit {
            self.advance_idle_timer(step, setting, elapsed, is_contiguous);
            summary.set_producers(vec![self.idle_timer.build_status(Name::default(), setting)]);
        }
        let group = GroupReport {
            summary,
            timeline: VerdictTimeline::default(),
            members: Vec::new(),
            partitions: vec![partition],
            dead_letters: Vec::new(),
        };
        ClusterReport {
            name: self.input.cluster.clone(),
            kind: self.input.broker_kind,
            scanned_at: step.start,
            scan_duration: Duration::ZERO,
            error: None,
            brokers: Vec::new(),
            groups: vec![group],
            dead_letters: DeadLetterReport::default(),
        }
    }

    fn advance_stall_timer(&mut self, point: Point, age: Option<Duration>, elapsed: Duration) {
        let Some(lag) = point.lag else { return };
        let has_no_progress = lag > self.matched_rules.get_lag_tolerance() && point.consume_rate == Some(0.0);
        if point.verdict == Verdict::Stalled {
            self.stall_duration = self.input.recorded_stall_after.max(self.stall_duration + elapsed);
        } else if has_no_progress && point.verdict != Verdict::Blocked && !self.input.is_holding_queue {
            self.stall_duration = (self.stall_duration + elapsed).min(age.unwrap_or(Duration::MAX));
            if point.verdict != Verdict::Offline {
                // The stored verdict shows that the timer had not reached the recorded limit.
                let max_duration = self.input.recorded_stall_after.saturating_sub(Duration::from_millis(1));
                self.stall_duration = self.stall_duration.min(max_duration);
            }
        } else {
            self.stall_duration = Duration::ZERO;
            self.committed += 1;
        }
    }

    fn decide_verdict(&self, point: Point) -> (Verdict, VerdictReason) {
        let Some(backlog_count) = point.lag else { return (Verdict::Unknown, VerdictReason::ClusterUnreadable) };
        if self.stall_duration >= self.matched_rules.get_stall_after() {
            let stall = Stall {
                partition_id: self.partition_id.clone(),
                role: PartitionRole::Main,
                committed: Some(self.committed),
                stall_duration: self.stall_duration,
                backlog_count,
                owner: None,
                message: None,
                is_redelivery_loop: false,
                other_count: 0,
            };
            return (Verdict::Stalled, VerdictReason::Stall(Box::new(stall)));
        }
        let verdict = if point.verdict == Verdict::Blocked { Verdict::Blocked } else { Verdict::Ok };
        (verdict, VerdictReason::WithinLimits { backlog_count })
    }

    fn advance_idle_timer(&mut self, step: &ReplayStep, setting: IdleLimit, elapsed: Duration, is_contiguous: bool) {
        let end = step.start + step.duration;
        if !is_contiguous {
            self.idle_timer.record_unobserved_time(setting);
        }
        match step.point.produce_rate {
            Some(rate) if rate > 0.0 => self.idle_timer.record_arrival(end),
            Some(_) => self.idle_timer.record_idle_time(elapsed),
            None => self.idle_timer.record_unobserved_time(setting),
        }
        if setting != IdleLimit::Auto {
            return;
        }
        let second = step.start.as_second();
        if second >= self.profile_expires_at {
            // The profile must not learn from the steps that it evaluates.
            let step_index = second.div_euclid(crate::history::TIERS[ArrivalProfile::TIER].step_seconds);
            let points = self.input.profile_points;
            let earlier_points = &points[..points.partition_point(|(index, _)| *index < step_index)];
            self.profile = ArrivalProfile::from_history(earlier_points, &[], self.input.time_zone);
            self.profile_expires_at = second + PROFILE_INTERVAL_SECONDS;
        }
        match &self.profile {
            Some(profile) => self.idle_timer.apply_profile(profile, end),
            None => self.was_learning = true,
        }
    }
}
