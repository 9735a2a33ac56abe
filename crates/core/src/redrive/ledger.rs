//! The offsets of a dead-letter topic that have been redriven or dropped. A log cannot delete single messages.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{
    log::{LogPartition, LogRange},
    message::Message,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    /// 0 if the broker has no topic ids.
    topic_id: u32,
    /// Sorted by partition.
    partitions: Vec<PartitionLedger>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct PartitionLedger {
    partition: LogPartition,
    /// The start and the exclusive end of each range. They are sorted, and neither overlap nor touch.
    handled: Vec<(i64, i64)>,
    anchor: Option<Anchor>,
}

/// The last handled message of a partition. Another message at its offset shows that the log has been replaced, which
/// a broker without topic ids does not report.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Anchor {
    pub offset: i64,
    fingerprint: u64,
}

impl Anchor {
    pub fn new(offset: i64, message: &Message) -> Self {
        let seed = xxhash_rust::xxh3::xxh3_64(message.id.as_bytes()) ^ message.timestamp.unwrap_or_default() as u64;
        Self { offset, fingerprint: xxhash_rust::xxh3::xxh3_64_with_seed(&message.payload, seed) }
    }
}

impl Ledger {
    pub fn is_empty(&self) -> bool {
        self.partitions.is_empty()
    }

    pub fn topic_id(&self) -> u32 {
        self.topic_id
    }

    /// Returns each partition's handled offsets, which are sorted.
    pub fn list_handled_ranges(&self) -> Vec<(LogPartition, Vec<Range<i64>>)> {
        let list_ranges =
            |entry: &PartitionLedger| Vec::from_iter(entry.handled.iter().map(|(start, end)| *start..*end));
        self.partitions.iter().map(|entry| (entry.partition.clone(), list_ranges(entry))).collect()
    }

    fn find_index(&self, partition: &LogPartition) -> Result<usize, usize> {
        self.partitions.binary_search_by(|entry| entry.partition.cmp(partition))
    }

    fn get_handled(&self, partition: &LogPartition) -> &[(i64, i64)] {
        self.find_index(partition).map_or(&[], |index| &self.partitions[index].handled)
    }

    /// Removes the entries of an earlier topic of the same name, and those that retention has deleted. `ranges` are the
    /// retained offsets of the topic `topic_id`. The entries of a partition that `ranges` omits are retained.
    pub fn reconcile_ranges(&mut self, topic_id: u32, ranges: &[LogRange]) {
        if topic_id != 0 && std::mem::replace(&mut self.topic_id, topic_id) != topic_id {
            self.partitions.clear();
        }
        self.partitions.retain_mut(|entry| {
            let Some(range) = ranges.iter().find(|range| range.partition == entry.partition) else { return true };
            entry.handled.retain(|(_, end)| *end > range.start);
            entry.handled.last().is_some_and(|(_, end)| *end <= range.end)
        });
    }

    pub fn list_anchors(&self) -> Vec<(LogPartition, Anchor)> {
        self.partitions.iter().filter_map(|entry| Some((entry.partition.clone(), entry.anchor?))).collect()
    }

    pub fn clear_partition(&mut self, partition: &LogPartition) {
        self.partitions.retain(|entry| entry.partition != *partition);
    }

    /// Records `offsets` as handled. `anchor` is the last message among them, if there is one.
    pub fn insert_range(&mut self, partition: &LogPartition, offsets: Range<i64>, anchor: Option<Anchor>) {
        if offsets.is_empty() {
            return;
        }
        let index = self.find_index(partition).unwrap_or_else(|index| {
            let entry = PartitionLedger { partition: partition.clone(), handled: Vec::new(), anchor: None };
            self.partitions.insert(index, entry);
            index
        });
        let entry = &mut self.partitions[index];
        entry.anchor = entry.anchor.into_iter().chain(anchor).max_by_key(|anchor| anchor.offset);
        let first_index = entry.handled.partition_point(|(_, end)| *end < offsets.start);
        let end_index = entry.handled.partition_point(|(start, _)| *start <= offsets.end);
        let touched = entry.handled[first_index..end_index].iter();
        let merged = touched.fold((offsets.start, offsets.end), |all, one| (all.0.min(one.0), all.1.max(one.1)));
        entry.handled.splice(first_index..end_index, [merged]);
    }

    /// Returns the first offset at or after `offset` that is not handled.
    pub fn find_unhandled_offset(&self, partition: &LogPartition, offset: i64) -> i64 {
        let handled = self.get_handled(partition);
        let range = handled.get(handled.partition_point(|(_, end)| *end <= offset));
        range.filter(|(start, _)| *start <= offset).map_or(offset, |(_, end)| *end)
    }

    /// Returns the number of offsets in `range` that are not handled.
    pub fn count_unhandled(&self, range: &LogRange) -> u64 {
        let count_overlap = |&(start, end): &(i64, i64)| (end.min(range.end) - start.max(range.start)).max(0);
        let handled_count: i64 = self.get_handled(&range.partition).iter().map(count_overlap).sum();
        (range.end - range.start - handled_count).max(0) as u64
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    const PARTITION: LogPartition = LogPartition { broker: None, index: 0 };

    fn build_range(start: i64, end: i64) -> LogRange {
        LogRange { partition: PARTITION, start, end }
    }

    #[test]
    fn entries_of_a_recreated_topic_are_removed() {
        let mut ledger = Ledger::default();
        ledger.reconcile_ranges(7, &[build_range(0, 10)]);
        ledger.insert_range(&PARTITION, 0..8, None);
        assert_eq!(ledger.count_unhandled(&build_range(0, 10)), 2);
        for (topic_id, end) in [(8, 10), (0, 5)] {
            let mut reconciled = ledger.clone();
            reconciled.reconcile_ranges(topic_id, &[build_range(0, end)]);
            assert!(reconciled.is_empty());
        }
    }

    proptest! {
        #![proptest_config(crate::testing::build_proptest_config())]

        #[test]
        fn ledger_equals_a_set_of_offsets(
            insertions in prop::collection::vec((0..50i64, 0..6i64), 0..20),
            log_start in 0..60i64,
        ) {
            let mut ledger = Ledger::default();
            let mut expected = BTreeSet::new();
            for (start, length) in insertions {
                ledger.insert_range(&PARTITION, start..start + length, None);
                expected.extend(start..start + length);
            }
            prop_assert!(ledger.get_handled(&PARTITION).is_sorted_by(|left, right| left.1 < right.0));
            let retained = build_range(log_start, 60);
            ledger.reconcile_ranges(0, std::slice::from_ref(&retained));
            prop_assert_eq!(ledger.is_empty(), expected.range(log_start..).next().is_none());
            let unhandled = Vec::from_iter((log_start..=60).filter(|offset| !expected.contains(offset)));
            prop_assert_eq!(ledger.count_unhandled(&retained), unhandled.len() as u64 - 1);
            for offset in log_start..60 {
                let first_unhandled = unhandled.iter().find(|other| **other >= offset);
                prop_assert_eq!(Some(&ledger.find_unhandled_offset(&PARTITION, offset)), first_unhandled);
            }
        }
    }
}
