//! Counts the arrivals in RabbitMQ dead-letter queues. Dead-lettering increments no counter, so an arrival shows only
//! as a greater depth.

use std::{collections::BTreeMap, time::Duration};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{DeadLetterListing, DeadLetterReport, DeadLetterSource, ListedQueue, growth::Growth, tracker::ScanContext};
use crate::{
    Name,
    report::{GroupReport, GroupSummary},
    rules::QueueRole,
    snapshot::{Condition, PartitionRole},
    track::MISSING_RETENTION,
    verdict::VerdictReason,
};

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct QueueTracker {
    /// The last known depth of every queue that is not empty, because any queue can be recognized as a dead-letter
    /// queue later. The depth is `None` if it has been unknown since the first scan.
    depths: BTreeMap<Name, Option<u64>>,
    is_listed: bool,
    states: BTreeMap<Name, QueueState>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct QueueState {
    growth: Growth,
    /// The queue was once known to be a dead-letter queue.
    is_confirmed: bool,
    /// The observed time since the queue last had that role. A queue has none while it has a consumer.
    unrecognized_duration: Duration,
}

impl QueueTracker {
    pub fn observe_listing(&mut self, listing: DeadLetterListing, context: &ScanContext) -> DeadLetterReport {
        let listed_queues: HashMap<_, _> = listing.queues.iter().map(|queue| (&queue.name, queue)).collect();
        let previous_depths = std::mem::take(&mut self.depths);
        let mut previous_states = std::mem::take(&mut self.states);
        let mut dead_letters = DeadLetterReport::default();
        for group in &context.report.groups {
            let summary = &group.summary;
            let name = &summary.name;
            let state = previous_states.remove(name);
            if summary.reasons.first() == Some(&VerdictReason::Deleted) {
                previous_states.extend(state.map(|state| (name.clone(), state)));
                continue;
            }
            let previous_depth = previous_depths.get(name).copied().unwrap_or(self.is_listed.then_some(0));
            let depth = summary.lag.or(previous_depth);
            self.depths.extend((depth != Some(0)).then(|| (name.clone(), depth)));

            let Some(mut state) = update_role(state, summary, context) else { continue };
            if summary.dead_letter_count.is_some() {
                let increase = summary.lag.zip(previous_depth).map(|(depth, previous)| depth.saturating_sub(previous));
                state.growth.record_arrivals(increase.unwrap_or(0), context.tick.now);
            }
            let mut source = build_source(group, listed_queues.get(name).copied(), context);
            source.is_ambiguous = !state.is_confirmed;
            state.growth.fill_source(&mut source, context.tick, |source| context.get_stall_after(source));
            dead_letters.sources.push(source);
            self.states.insert(name.clone(), state);
        }
        for (name, mut state) in previous_states {
            state.unrecognized_duration += context.tick.elapsed;
            if state.unrecognized_duration < MISSING_RETENTION {
                dead_letters.deleted_names.push(name.clone());
                self.states.insert(name, state);
            }
        }
        self.is_listed |= !listing.is_stale;
        dead_letters
    }
}

/// Returns the state of the queue that `summary` describes, or `None` if it is no dead-letter queue.
fn update_role(state: Option<QueueState>, summary: &GroupSummary, context: &ScanContext) -> Option<QueueState> {
    let has_condition = |condition| summary.reasons.contains(&VerdictReason::Condition(condition));
    if summary.dead_letter_count.is_some() {
        let state = state.unwrap_or_default();
        let is_confirmed = state.is_confirmed || has_condition(Condition::DeadLetterQueue { is_certain: true });
        return Some(QueueState { is_confirmed, unrecognized_duration: Duration::ZERO, ..state });
    }
    let mut state = state?;
    if summary.lag.is_none() {
        return Some(state);
    }
    let role = context.rules.match_group(&context.report.name, &summary.name, &summary.topics).get_queue_role();
    let has_other_role = role.is_some_and(|role| role != QueueRole::DeadLetter)
        || has_condition(Condition::DelayQueue)
        || has_condition(Condition::DelayQueueTarget);
    state.unrecognized_duration += context.tick.elapsed;
    (state.is_confirmed && !has_other_role && state.unrecognized_duration < MISSING_RETENTION).then_some(state)
}

fn build_source(group: &GroupReport, listed: Option<&ListedQueue>, context: &ScanContext) -> DeadLetterSource {
    let summary = &group.summary;
    let main_partition = group.partitions.iter().find(|partition| partition.role == PartitionRole::Main);
    let has_ttl = listed.is_some_and(|queue| queue.has_ttl);
    let describe_error = || context.report.error.clone().unwrap_or("the broker reports no depth for the queue".into());
    DeadLetterSource {
        name: summary.name.clone(),
        topic: summary.name.clone(),
        groups: listed.map(|queue| queue.origins.clone()).unwrap_or_default(),
        depth: summary.lag,
        error: summary.lag.is_none().then(describe_error),
        expiring_queue_ack_count: main_partition.and_then(|partition| partition.finished_count).filter(|_| has_ttl),
        ..DeadLetterSource::default()
    }
}
