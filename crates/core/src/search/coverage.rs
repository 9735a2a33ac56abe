//! What a search has and has not read. It is the whole state of a search, so any server instance can continue from it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::log::{LogPartition, LogRange};

/// A higher offset is rejected in a cursor. It is far below `i64::MAX`, which would follow a partition without end.
const MAX_OFFSET: i64 = 1 << 60;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Coverage {
    /// `since` and `until` are inclusive.
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// The maximum number of matches.
    pub limit: u64,
    /// Matches in `key_partition` or in the index do not end the search.
    pub all_partitions: bool,
    /// The subject is a RabbitMQ queue, which cannot be read without deliveries.
    pub is_queue: bool,
    pub topic_id: u32,
    /// Why the topic could not be opened.
    pub error: Option<String>,
    /// The partition to which Kafka's Java client sends the key. It is read first.
    pub key_partition: Option<LogPartition>,
    /// Set if RocketMQ's index was queried.
    pub index: Option<IndexCoverage>,
    pub partitions: Vec<PartitionCoverage>,
    pub pipelines: Vec<PipelineCoverage>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct IndexCoverage {
    /// The index may have more matches than it returned.
    pub is_truncated: bool,
    pub error: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartitionCoverage {
    #[serde(flatten)]
    pub partition: LogPartition,
    /// Retention has deleted the offsets below this one.
    pub retained_start: i64,
    /// The timestamp of the message at `retained_start`, if retention limits the search and it could be read.
    pub retained_since: Option<Timestamp>,
    /// The time range is in `start..end`, of which `start..next` has been read.
    pub start: i64,
    pub next: i64,
    pub end: i64,
    pub read_count: u64,
    pub match_count: u64,
    /// The offsets that retention deleted during the search, before they were read.
    pub deleted_count: u64,
    /// The messages on which the filter could not be evaluated.
    pub undecodable_count: u64,
    /// The matches that the index returned. Reading the partition does not return them again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub indexed_offsets: Vec<i64>,
    /// Why the partition could not be read, from `next` on.
    pub error: Option<String>,
}

/// The lookup in one outbox or route.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PipelineCoverage {
    /// `outbox NAME` or `route NAME`.
    pub label: String,
    /// It is an outbox that has no record of the messages that it has sent.
    pub discards_sent: bool,
    /// It holds more messages than were read or returned.
    pub is_truncated: bool,
    /// The account may not read its payloads, so a filter was not evaluated on its messages.
    pub is_forbidden: bool,
    pub error: Option<String>,
}

/// Why a search ends although readable offsets remain.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StopReason {
    Limit,
    KeyPartition,
    Index,
}

impl PartitionCoverage {
    /// Returns the coverage of a search of all of `retained` that has read nothing yet.
    pub fn new(retained: LogRange) -> Self {
        Self {
            partition: retained.partition,
            retained_start: retained.start,
            retained_since: None,
            start: retained.start,
            next: retained.start,
            end: retained.end,
            read_count: 0,
            match_count: 0,
            deleted_count: 0,
            undecodable_count: 0,
            indexed_offsets: Vec::new(),
            error: None,
        }
    }

    /// Returns whether retention has deleted messages that may have been in the time range.
    pub fn is_limited_by_retention(&self) -> bool {
        self.retained_start > 0 && self.start == self.retained_start
    }

    fn is_pending(&self) -> bool {
        self.error.is_none() && self.next < self.end
    }

    fn to_unread_range(&self) -> LogRange {
        LogRange { partition: self.partition.clone(), start: self.next, end: self.end }
    }
}

impl Coverage {
    /// Returns whether every partition's offsets are in order. A client can alter a cursor.
    pub fn is_valid(&self) -> bool {
        let is_ordered = |partition: &PartitionCoverage| {
            [0, partition.retained_start, partition.start, partition.next, partition.end, MAX_OFFSET].is_sorted()
        };
        self.partitions.iter().all(is_ordered)
    }

    pub fn find_partition_mut(&mut self, partition: &LogPartition) -> Option<&mut PartitionCoverage> {
        self.partitions.iter_mut().find(|candidate| candidate.partition == *partition)
    }

    /// Returns the sum of `get_count` over all partitions.
    pub fn sum_counts(&self, get_count: impl Fn(&PartitionCoverage) -> u64) -> u64 {
        self.partitions.iter().map(get_count).fold(0, u64::saturating_add)
    }

    /// Returns the number of further matches that `limit` allows.
    pub fn get_remaining_limit(&self) -> u64 {
        self.limit.saturating_sub(self.sum_counts(|partition| partition.match_count))
    }

    /// Returns whether `timestamp_ms` is in the time range. A message without a timestamp is never excluded.
    pub fn contains_time(&self, timestamp_ms: Option<i64>) -> bool {
        timestamp_ms.is_none_or(|timestamp_ms| {
            self.since.is_none_or(|since| timestamp_ms >= since.as_millisecond())
                && self.until.is_none_or(|until| timestamp_ms <= until.as_millisecond())
        })
    }

    /// Returns the partition that is read before the others, if there is one.
    fn find_preferred_partition(&self) -> Option<&PartitionCoverage> {
        let key_partition = self.key_partition.as_ref().filter(|_| !self.all_partitions)?;
        self.partitions.iter().find(|candidate| candidate.partition == *key_partition)
    }

    pub fn get_stop_reason(&self) -> Option<StopReason> {
        let has_complete_index = self.index.as_ref().is_some_and(|index| !index.is_truncated && index.error.is_none());
        let has_index_match = self.partitions.iter().any(|partition| !partition.indexed_offsets.is_empty());
        let has_all_key_matches = |key_partition: &PartitionCoverage| {
            key_partition.match_count > 0 && key_partition.next == key_partition.end
        };
        if !self.partitions.iter().any(PartitionCoverage::is_pending) {
            None
        } else if self.get_remaining_limit() == 0 {
            Some(StopReason::Limit)
        } else if has_complete_index && has_index_match && !self.all_partitions {
            Some(StopReason::Index)
        } else {
            self.find_preferred_partition().is_some_and(has_all_key_matches).then_some(StopReason::KeyPartition)
        }
    }

    /// Returns the ranges to read next. The search has ended if there are none.
    pub fn list_next_ranges(&self) -> Vec<LogRange> {
        if self.error.is_some() || self.get_stop_reason().is_some() {
            return Vec::new();
        }
        if let Some(key_partition) = self.find_preferred_partition().filter(|partition| partition.is_pending()) {
            return vec![key_partition.to_unread_range()];
        }
        let pending = self.partitions.iter().filter(|partition| partition.is_pending());
        pending.map(PartitionCoverage::to_unread_range).collect()
    }

    /// Returns whether the topic, a partition, an outbox or a route could not be read.
    pub fn has_failure(&self) -> bool {
        self.error.is_some()
            || self.partitions.iter().any(|partition| partition.error.is_some())
            || self.pipelines.iter().any(|pipeline| pipeline.error.is_some())
    }

    /// Returns whether every retained message in the time range has been examined, in the topic and the pipelines.
    pub fn is_complete(&self) -> bool {
        let is_read = |partition: &PartitionCoverage| {
            partition.next == partition.end && partition.deleted_count == 0 && partition.undecodable_count == 0
        };
        !self.is_queue
            && !self.has_failure()
            && self.partitions.iter().all(is_read)
            && self.pipelines.iter().all(|pipeline| !pipeline.is_truncated && !pipeline.is_forbidden)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::build_proptest_config())]

        /// Each partition is a list that says for each offset whether it matches. Each step reads one offset.
        #[test]
        fn search_without_a_match_reads_every_available_partition(
            logs in prop::collection::vec(prop::collection::vec(prop::bool::weighted(0.1), 0..6), 1..5),
            key_index in prop::option::of(0..4i32),
            failed_index in prop::option::of(0..4i32),
            all_partitions: bool,
            limit in 1..4u64,
        ) {
            let build_partition = |index| LogPartition { broker: None, index };
            let partitions = (0..).zip(&logs).map(|(index, log)| PartitionCoverage {
                error: (failed_index == Some(index)).then(String::new),
                ..PartitionCoverage::new(LogRange { partition: build_partition(index), start: 0, end: log.len() as i64 })
            });
            let mut coverage = Coverage {
                limit,
                all_partitions,
                key_partition: key_index.map(build_partition),
                partitions: partitions.collect(),
                ..Coverage::default()
            };
            while let Some(range) = coverage.list_next_ranges().pop() {
                let partition = coverage.find_partition_mut(&range.partition).unwrap();
                partition.match_count += u64::from(logs[range.partition.index as usize][range.start as usize]);
                partition.next += 1;
            }
            let match_count = coverage.sum_counts(|partition| partition.match_count);
            let total_count = logs.concat().into_iter().filter(|is_match| *is_match).count() as u64;
            let has_unread = coverage.partitions.iter().any(PartitionCoverage::is_pending);
            prop_assert!(coverage.is_valid() && match_count <= limit);
            prop_assert_eq!(has_unread, coverage.get_stop_reason().is_some());
            let min_match_count = if all_partitions { limit } else { 1 };
            prop_assert!(!has_unread || match_count >= min_match_count);
            prop_assert!(!coverage.is_complete() || match_count == total_count);
        }
    }
}
