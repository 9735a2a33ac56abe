//! Runs a group's idle timers: one for each rule that sets `max_producer_idle` for some of its topics.

use std::{hash::BuildHasher, sync::Arc, time::Duration};

use foldhash::fast::FixedState;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Tracker, group::is_group_complete};
use crate::{
    Name, Tick, get_elapsed,
    producer::{ArrivalProfile, IdleLimit, IdleTimer, ProducerStatus, ScopeSeries},
    rules::MatchedRules,
    snapshot::{Group, PartitionRole, Position},
};

/// The interval at which each profile is built again from the history.
pub const PROFILE_TTL: Duration = Duration::from_secs(2 * 3600);

/// The cumulative arrivals on the partitions of one scope.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct ArrivalTotal {
    /// Identifies the counters that were summed, since totals over different sets are not comparable.
    counter_set_hash: u32,
    message_count: u64,
    /// The total is a queue's counter, which a broker restart resets to 0.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_resettable: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct ScopeState {
    scope: Name,
    timer: IdleTimer,
    /// The last readable total, and the time of its scan.
    last_reading: Option<(ArrivalTotal, Timestamp)>,
    /// The previous scan has set `last_reading`. Always false after a restart.
    #[serde(skip)]
    is_contiguous: bool,
    /// The history series that describes the scope, if the setting is `IdleLimit::Auto`.
    #[serde(skip)]
    profile_series: Option<Name>,
    #[serde(skip)]
    profile: Option<Arc<ArrivalProfile>>,
    #[serde(skip)]
    profile_loaded_at: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct ProducerTracker(Vec<ScopeState>);

/// A scope that needs an `ArrivalProfile` of the history series `series`.
#[derive(Clone, Debug, PartialEq)]
pub struct ProfileRequest {
    pub group: Name,
    pub series: Name,
}

/// Sums the arrivals on the topics for which `is_in_scope` holds. Returns `None` if any of them is unknown.
fn sum_arrivals(group: &Group, is_in_scope: impl Fn(&str) -> bool) -> Option<ArrivalTotal> {
    let mut total: Option<ArrivalTotal> = None;
    let topics = group.partitions.chunk_by(|left, right| left.partition_id.topic == right.partition_id.topic);
    let partitions = topics.filter(|partitions| is_in_scope(&partitions[0].partition_id.topic)).flatten();
    for partition in partitions.filter(|partition| partition.role == PartitionRole::Main) {
        let total = total.get_or_insert_default();
        let (message_count, is_derived) = match &partition.position {
            Position::Offsets(offsets) => (offsets.end.unsigned_abs(), false),
            Position::Counter(counter) => {
                total.is_resettable = true;
                match counter.published_count {
                    Some(published_count) => (published_count, false),
                    // RabbitMQ does not count dead-lettered messages as published.
                    None => (counter.finished_count?.saturating_add(counter.backlog_count), true),
                }
            }
            Position::Unreadable { .. } => return None,
        };
        let counter_hash = FixedState::default().hash_one((&partition.partition_id, is_derived));
        total.counter_set_hash = total.counter_set_hash.wrapping_add(counter_hash as u32);
        total.message_count = total.message_count.wrapping_add(message_count);
    }
    total
}

impl ScopeState {
    /// Advances the timer, and returns the produce rate since the previous scan if that is known.
    fn record_total(&mut self, total: ArrivalTotal, setting: IdleLimit, tick: Tick) -> Option<f32> {
        let is_contiguous = std::mem::replace(&mut self.is_contiguous, true);
        let (previous, previous_read_at) = self.last_reading.replace((total, tick.now))?;
        let arrival_count = total.message_count.checked_sub(previous.message_count);
        let arrival_count = arrival_count.filter(|_| total.counter_set_hash == previous.counter_set_hash);
        match arrival_count {
            Some(1..) => self.timer.record_arrival(tick.now),
            Some(0) if is_contiguous => self.timer.record_idle_time(tick.elapsed),
            // An unchanged total proves that nothing arrived between the scans, unless a reset gives the same total.
            Some(0) if !total.is_resettable || total.message_count > 0 => {
                self.timer.record_idle_time(get_elapsed(previous_read_at, tick.now))
            }
            _ => self.timer.record_unobserved_time(setting),
        }
        let arrival_count = arrival_count.filter(|_| is_contiguous && !tick.elapsed.is_zero())?;
        Some(arrival_count as f32 / tick.elapsed.as_secs_f32())
    }

    /// `series_name` is `None` if the scope has all topics of `group`.
    fn observe_total(
        &mut self,
        group: &Name,
        series_name: Option<Name>,
        total: Option<ArrivalTotal>,
        setting: IdleLimit,
        tick: Tick,
    ) -> ProducerStatus {
        let profile_series = (setting == IdleLimit::Auto).then(|| series_name.as_ref().unwrap_or(group));
        if profile_series != self.profile_series.as_ref() {
            self.profile_series = profile_series.cloned();
            self.profile = None;
            self.profile_loaded_at = None;
        }
        self.is_contiguous &= total.is_some();
        let produce_rate = total.and_then(|total| self.record_total(total, setting, tick));
        if let Some(profile) = self.profile.as_ref().filter(|_| total.is_some()) {
            self.timer.apply_profile(profile, tick.now);
        }
        let status = self.timer.build_status(self.scope.clone(), setting);
        ProducerStatus {
            idle_duration: status.idle_duration.filter(|_| total.is_some()),
            is_learning: self.profile_loaded_at.is_some() && self.profile.is_none() && status.max_idle.is_none(),
            series: series_name.map(|name| ScopeSeries { name, produce_rate }),
            ..status
        }
    }
}

impl ProducerTracker {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn mark_unobserved(&mut self) {
        self.0.iter_mut().for_each(|state| state.is_contiguous = false);
    }

    /// Each of `topics` belongs to the scope of the most specific rule that sets `max_producer_idle` for it.
    pub fn observe_group(
        &mut self,
        group: &Group,
        topics: &[Name],
        matched_rules: &MatchedRules,
        tick: Tick,
    ) -> Vec<ProducerStatus> {
        let mut previous_states = std::mem::take(&mut self.0);
        let mut statuses = Vec::new();
        for (rule_index, rule) in matched_rules.rules().iter().enumerate() {
            let Some(setting) = rule.max_producer_idle.filter(|setting| *setting != IdleLimit::Off) else { continue };
            let is_in_scope = |topic: &str| {
                matched_rules.get_topic_setting(topic, |rule| rule.max_producer_idle) == Some((rule_index, setting))
            };
            let topic_count = topics.iter().filter(|topic| is_in_scope(topic)).count();
            if topic_count == 0 {
                continue;
            }
            let scope = Vec::from_iter(rule.topic.iter().map(ToString::to_string)).join(", ");
            let mut state = match previous_states.iter().position(|state| *state.scope == *scope) {
                Some(index) => previous_states.swap_remove(index),
                None => ScopeState { scope: scope.into(), ..ScopeState::default() },
            };
            // No group name has a NUL character, so the series cannot be that of another group.
            let series_name = (topic_count < topics.len()).then(|| format!("{}\0{}", group.name, state.scope).into());
            let total = sum_arrivals(group, is_in_scope).filter(|_| is_group_complete(group));
            statuses.push(state.observe_total(&group.name, series_name, total, setting, tick));
            self.0.push(state);
        }
        statuses
    }
}

impl Tracker {
    /// Returns the scopes with `max_producer_idle = "auto"` that have no profile, or an expired one.
    pub fn list_profile_requests(&self, now: Timestamp) -> Vec<ProfileRequest> {
        let mut requests = Vec::new();
        for (group, group_state) in &self.groups {
            for state in &group_state.producers.0 {
                let is_due = state.profile_loaded_at.is_none_or(|loaded_at| get_elapsed(loaded_at, now) >= PROFILE_TTL);
                let series = state.profile_series.as_ref().filter(|_| is_due);
                requests.extend(series.map(|series| ProfileRequest { group: group.clone(), series: series.clone() }));
            }
        }
        requests
    }

    /// `profile` is `None` if the history is too short.
    pub fn record_profile(&mut self, request: &ProfileRequest, profile: Option<ArrivalProfile>, now: Timestamp) {
        let mut states = self.groups.get_mut(&request.group).into_iter().flat_map(|group| &mut group.producers.0);
        if let Some(state) = states.find(|state| state.profile_series.as_ref() == Some(&request.series)) {
            state.profile = profile.map(Arc::new);
            state.profile_loaded_at = Some(now);
            state.timer.reset_learned_limit();
        }
    }
}
