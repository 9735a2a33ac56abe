//! The dead-letter topics and queues in a cluster's report.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Name, log::LogPartition, redrive::Ledger, snapshot::PartitionId};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeadLetterReport {
    /// Sorted by name.
    pub sources: Vec<DeadLetterSource>,
    /// Why `sources` may be incomplete.
    pub error: Option<String>,
    /// The sources that earlier scans found and that no longer exist, sorted.
    #[serde(skip)]
    pub deleted_names: Vec<Name>,
}

/// A topic or a queue of dead letters. An unknown count is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeadLetterSource {
    /// The RocketMQ group, the Kafka topic or the RabbitMQ queue. It names the incident, and `dead` accepts it.
    pub name: Name,
    /// It differs from `name` only on RocketMQ.
    pub topic: Name,
    /// The Kafka topic from which the messages come, according to the name of `topic`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<Name>,
    /// The groups whose failures it holds.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<Name>,
    /// The messages that the broker retains. On Kafka it includes transaction markers.
    pub depth: Option<u64>,
    /// The dead letters that were not redriven, dropped or consumed.
    pub pending_count: Option<u64>,
    /// The dead letters that have arrived since the first scan.
    pub arrival_count: u64,
    /// The dead letters that have arrived within `stall_after`.
    pub recent_count: u64,
    /// RocketMQ reports it. On other brokers it is the time of the scan that last found an arrival.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub newest_at: Option<Timestamp>,
    /// Why `depth` is unknown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The queue may be a work queue.
    #[serde(skip)]
    pub is_ambiguous: bool,
    /// The queue's cumulative count of acknowledged messages, if its messages can also expire.
    #[serde(skip)]
    pub expiring_queue_ack_count: Option<u64>,
    /// The partitions that have ever had a message. One that could not be read has its last known offsets.
    #[serde(skip)]
    pub partitions: Vec<DeadLetterPartition>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeadLetterPartition {
    pub partition_id: Arc<PartitionId>,
    /// Incremented when a topic without an id is created again.
    pub generation: u32,
    /// The messages before this offset predate the first scan.
    pub baseline: i64,
    pub start: i64,
    pub end: i64,
    /// The offsets that were redriven, dropped or consumed, in any order.
    #[serde(skip)]
    pub handled_ranges: Vec<Range<i64>>,
}

/// What redrives and drops have done in one cluster.
#[derive(Clone, Debug, Default)]
pub struct DeadLetterLedger {
    pub topics: BTreeMap<String, Ledger>,
    /// By RabbitMQ queue, the messages that were moved into the store and are still there.
    pub stored_counts: BTreeMap<Name, u64>,
}

impl DeadLetterPartition {
    fn apply_ledger(&mut self, ledger: &Ledger) {
        let partition = LogPartition::from_partition_id(&self.partition_id);
        let mut entries = ledger.list_handled_ranges().into_iter();
        let Some((_, ranges)) = entries.find(|(other, _)| Some(other) == partition.as_ref()) else { return };
        // Otherwise the entries belong to an earlier topic of this name, or are newer than the scan.
        if [0, ledger.topic_id()].contains(&self.partition_id.topic_id)
            && ranges.iter().all(|range| range.end <= self.end)
        {
            self.handled_ranges.extend(ranges);
        }
    }

    /// Returns the parts of `offsets` that no range in `handled_ranges` covers, in ascending order.
    pub fn list_pending_ranges(&self, offsets: Range<i64>) -> Vec<Range<i64>> {
        let mut handled_ranges = Vec::from_iter(self.handled_ranges.iter().filter(|range| !range.is_empty()).cloned());
        handled_ranges.sort_unstable_by_key(|range| range.start);
        let mut pending_ranges = Vec::new();
        let mut next_offset = offsets.start;
        for handled in handled_ranges {
            pending_ranges.push(next_offset..handled.start.min(offsets.end));
            next_offset = next_offset.max(handled.end);
        }
        pending_ranges.push(next_offset..offsets.end);
        pending_ranges.retain(|range| !range.is_empty());
        pending_ranges
    }

    /// Counts the retained offsets from `first_offset` that were not handled.
    pub fn count_pending(&self, first_offset: i64) -> u64 {
        let pending_ranges = self.list_pending_ranges(first_offset.max(self.start)..self.end);
        pending_ranges.iter().map(|range| range.end.abs_diff(range.start)).sum()
    }
}

impl DeadLetterSource {
    pub(super) fn update_pending_count(&mut self) {
        self.pending_count = match &self.partitions[..] {
            [] => self.depth,
            partitions => self.depth.map(|_| partitions.iter().map(|partition| partition.count_pending(0)).sum()),
        };
    }
}

impl DeadLetterReport {
    pub fn find_source(&self, name: &str) -> Option<&DeadLetterSource> {
        self.sources.binary_search_by(|source| (*source.name).cmp(name)).ok().map(|index| &self.sources[index])
    }

    /// Corrects each `pending_count` by `ledger`. Call it once for a report.
    pub fn apply_ledger(&mut self, ledger: &DeadLetterLedger) {
        let mut stored_counts = ledger.stored_counts.clone();
        for source in &mut self.sources {
            if let Some(topic_ledger) = ledger.topics.get(&*source.topic) {
                source.partitions.iter_mut().for_each(|partition| partition.apply_ledger(topic_ledger));
                source.update_pending_count();
            }
            let stored_count = stored_counts.remove(&source.name).unwrap_or(0);
            source.pending_count = source.pending_count.map(|count| count + stored_count);
        }
        // The stored messages outlive their queue.
        self.sources.extend(stored_counts.into_iter().map(|(name, stored_count)| DeadLetterSource {
            topic: name.clone(),
            name,
            pending_count: Some(stored_count),
            ..DeadLetterSource::default()
        }));
        self.sources.sort_by(|left, right| left.name.cmp(&right.name));
    }

    /// Records that the ledger could not be read.
    pub fn clear_pending_counts(&mut self) {
        self.sources.iter_mut().for_each(|source| source.pending_count = None);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{build_partition, build_proptest_config};

    proptest! {
        #![proptest_config(build_proptest_config())]

        #[test]
        fn pending_count_equals_the_number_of_uncovered_offsets(
            bounds in prop::collection::vec((0..30i64, 0..30i64), 0..6),
            start in 0..30i64,
            end in 0..30i64,
        ) {
            let handled_ranges = Vec::from_iter(bounds.into_iter().map(|(start, end)| start..end));
            let is_pending = |offset: &i64| !handled_ranges.iter().any(|range| range.contains(offset));
            let expected_count = (start..end).filter(is_pending).count() as u64;
            let partition_id = build_partition(0, 0, 0).partition_id;
            let partition = DeadLetterPartition { partition_id, generation: 0, baseline: 0, start, end, handled_ranges };
            prop_assert_eq!(partition.count_pending(0), expected_count);
        }
    }
}
