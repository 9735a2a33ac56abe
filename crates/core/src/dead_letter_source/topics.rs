//! Tells the new messages of Kafka and RocketMQ dead-letter topics from those that predate the first scan.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{
    DeadLetterListing, DeadLetterOrigin, DeadLetterPartition, DeadLetterReport, DeadLetterSource, ListedPartition,
    ListedTopic, growth::Growth, is_dead_letter_topic, owners::GroupIndex, parse_dead_letter_topic,
    tracker::ScanContext,
};
use crate::{Name, glob::Glob, snapshot::BrokerKind, track::MISSING_RETENTION};

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct TopicTracker {
    /// A topic that has never had a message needs no state.
    states: BTreeMap<Name, TopicState>,
    /// The patterns of the last listing, if there was one. A topic that it would have found, and did not, is new.
    listed_patterns: Option<Vec<Glob>>,
    /// The RocketMQ masters that a listing has included.
    listed_brokers: BTreeSet<Name>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct TopicState {
    partitions: Vec<DeadLetterPartition>,
    /// The topic may predate the first scan, and no scan has read all of its partitions yet.
    needs_baseline: bool,
    growth: Growth,
    /// The observed time for which the topic has not existed. The state is retained, since a broker that has just
    /// started can omit a topic, whose messages would then all count as new.
    missing_duration: Option<Duration>,
}

impl TopicState {
    /// Records the offsets of `listed`, and returns the number of arrivals. Unless `is_new`, a partition that is read
    /// for the first time has none.
    fn record_partition(&mut self, listed: &ListedPartition, is_new: bool) -> u64 {
        let start = listed.offsets.start;
        let end = listed.offsets.end;
        let Some(partition) = self.partitions.iter_mut().find(|known| known.partition_id == listed.partition_id) else {
            let baseline = if is_new { start } else { end };
            let partition_id = listed.partition_id.clone();
            let handled_ranges = Vec::new();
            self.partitions.push(DeadLetterPartition {
                partition_id,
                generation: 0,
                baseline,
                start,
                end,
                handled_ranges,
            });
            return end.abs_diff(baseline);
        };
        // An end offset also falls when a replica that was behind becomes the master, and then nothing has arrived.
        if self.missing_duration.is_some() && end < partition.end {
            partition.generation += 1;
            partition.baseline = start;
            partition.end = start;
        }
        let arrival_count = (end - partition.end).max(0).unsigned_abs();
        partition.baseline = partition.baseline.min(end);
        partition.start = start;
        partition.end = end;
        arrival_count
    }
}

impl TopicTracker {
    pub fn list_names(&self) -> Vec<Name> {
        self.states.keys().cloned().collect()
    }

    pub fn observe_listing(&mut self, listing: DeadLetterListing, context: &ScanContext) -> DeadLetterReport {
        let kind = context.report.kind;
        self.states.retain(|topic, _| is_dead_letter_topic(kind, topic, &context.patterns));
        let mut previous_states = std::mem::take(&mut self.states);
        let mut observed = Vec::with_capacity(listing.topics.len());
        for topic in &listing.topics {
            let would_be_listed = |patterns: &Vec<Glob>| is_dead_letter_topic(kind, &topic.name, patterns);
            let mut state = previous_states.remove(&topic.name).unwrap_or_else(|| TopicState {
                needs_baseline: !self.listed_patterns.as_ref().is_some_and(would_be_listed),
                ..TopicState::default()
            });
            let source = self.observe_topic(&mut state, topic, context);
            observed.push((state, source));
        }
        let mut dead_letters = DeadLetterReport::default();
        for (topic, mut state) in previous_states {
            let source = build_source(kind, &topic, &state);
            if context.report.error.is_some() && state.missing_duration.is_none() {
                observed.push((state, DeadLetterSource { error: context.report.error.clone(), ..source }));
                continue;
            }
            let missing_duration = state.missing_duration.get_or_insert_default();
            *missing_duration += context.tick.elapsed;
            if *missing_duration < MISSING_RETENTION {
                dead_letters.deleted_names.push(source.name);
                self.states.insert(topic, state);
            }
        }
        if !listing.is_stale {
            self.listed_patterns = Some(context.patterns.clone());
            self.listed_brokers.extend(listing.brokers);
        }

        let mut groups = GroupIndex::new(context, observed.iter().map(|(_, source)| source));
        for (mut state, mut source) in observed {
            groups.fill_source(&mut source);
            state.growth.fill_source(&mut source, context.tick, |source| context.get_stall_after(source));
            if state.needs_baseline || !state.partitions.is_empty() || state.growth.arrival_count > 0 {
                self.states.insert(source.topic.clone(), state);
            }
            dead_letters.sources.push(source);
        }
        dead_letters
    }

    fn observe_topic(&self, state: &mut TopicState, topic: &ListedTopic, context: &ScanContext) -> DeadLetterSource {
        for listed in &topic.partitions {
            let broker = listed.partition_id.broker.as_ref();
            let is_new = !state.needs_baseline && broker.is_none_or(|broker| self.listed_brokers.contains(broker));
            let arrival_count = state.record_partition(listed, is_new);
            state.growth.record_arrivals(arrival_count, context.tick.now);
        }
        state.missing_duration = None;
        let is_listed = |partition: &DeadLetterPartition| {
            topic.partitions.iter().any(|listed| listed.partition_id == partition.partition_id)
        };
        // A scan omits the queues of a RocketMQ master that it could not read.
        let has_omitted_partitions = !state.partitions.iter().all(is_listed);
        let error = topic.error.clone().or_else(|| context.report.error.clone().filter(|_| has_omitted_partitions));
        if error.is_none() {
            state.needs_baseline = false;
            state.partitions.retain(|partition| partition.end > 0 && is_listed(partition));
        }
        let depth = state.partitions.iter().map(|partition| partition.end.abs_diff(partition.start)).sum();
        DeadLetterSource {
            depth: error.is_none().then_some(depth),
            newest_at: topic.partitions.iter().filter_map(|partition| partition.newest_at).max(),
            error,
            ..build_source(context.report.kind, &topic.name, state)
        }
    }
}

fn build_source(kind: BrokerKind, topic: &Name, state: &TopicState) -> DeadLetterSource {
    let source = DeadLetterSource {
        name: topic.clone(),
        topic: topic.clone(),
        partitions: state.partitions.clone(),
        ..DeadLetterSource::default()
    };
    match parse_dead_letter_topic(kind, topic) {
        Some(DeadLetterOrigin::Group(group)) => {
            DeadLetterSource { name: group.into(), groups: vec![group.into()], ..source }
        }
        Some(DeadLetterOrigin::Topic(origin)) => DeadLetterSource { origin: Some(origin.into()), ..source },
        Some(DeadLetterOrigin::Unknown) | None => source,
    }
}
