//! The dead letters of one topic or queue that no closed incident covers.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    dead_letter_source::{DeadLetterPartition, DeadLetterSource},
    snapshot::PartitionId,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Burst {
    /// The position of the first dead letter of the burst.
    start: Position,
    /// The source's position when the incident closed. It becomes `start` at the next scan, unless the incident is
    /// open again because the commit of its closing has failed.
    closed_position: Option<Position>,
    /// `DeadLetterSource::arrival_count` at the previous scan.
    previous_arrival_count: u64,
    /// The retained messages that had been handled at the previous scan.
    previous_handled_count: u64,
    /// `DeadLetterSource::expiring_queue_ack_count` before the incident opened.
    initial_ack_count: Option<u64>,
    /// Retention has deleted one of the dead letters before it was handled.
    has_expired_offsets: bool,
    /// The group's current failures were reported as dead letters, or are the retries that a redrive has published. They
    /// open no `consumption` incident.
    pub covers_failures: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Position {
    arrival_count: u64,
    offsets: Vec<PartitionOffset>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct PartitionOffset {
    partition_id: Arc<PartitionId>,
    generation: u32,
    offset: i64,
}

/// A burst at one scan.
pub(super) struct BurstStatus {
    /// The dead letters of the burst.
    pub new_count: u64,
    /// Those that have arrived since the previous scan.
    pub arrival_count: u64,
    /// Those that were not redriven, dropped or consumed. In a queue they cannot be told from older ones.
    pub pending_count: Option<u64>,
    /// Some were deleted by the broker instead.
    pub has_expired: bool,
}

impl PartitionOffset {
    fn new(partition: &DeadLetterPartition, offset: i64) -> Self {
        Self { partition_id: partition.partition_id.clone(), generation: partition.generation, offset }
    }

    fn is_in(&self, partition: &DeadLetterPartition) -> bool {
        self.partition_id == partition.partition_id && self.generation == partition.generation
    }
}

impl Position {
    fn from_end(source: &DeadLetterSource) -> Self {
        let offsets = source.partitions.iter().map(|partition| PartitionOffset::new(partition, partition.end));
        Self { arrival_count: source.arrival_count, offsets: offsets.collect() }
    }
}

impl Burst {
    /// Updates the burst from `source`. `is_open` is whether an incident reports it.
    pub fn observe_source(&mut self, source: &DeadLetterSource, is_open: bool) -> BurstStatus {
        if source.arrival_count < self.previous_arrival_count {
            *self = Self::default();
        }
        if let Some(position) = self.closed_position.take().filter(|_| !is_open) {
            self.start = position;
            self.has_expired_offsets = false;
        }
        if let Some((depth, pending_count)) = source.depth.zip(source.pending_count) {
            let handled_count = depth.saturating_sub(pending_count);
            self.covers_failures |= handled_count > std::mem::replace(&mut self.previous_handled_count, handled_count);
        }
        if !is_open {
            self.initial_ack_count = source.expiring_queue_ack_count;
        }
        let new_count = source.arrival_count.saturating_sub(self.start.arrival_count);
        let previous_arrival_count = std::mem::replace(&mut self.previous_arrival_count, source.arrival_count);
        // An open incident has no new dead letter only after the loss of the stored state, and then covers them all.
        let pending_count = match source.pending_count {
            Some(_) if new_count > 0 && !source.partitions.is_empty() => Some(self.advance_offsets(source)),
            pending_count => pending_count,
        };
        let has_only_expired =
            self.initial_ack_count.is_some() && self.initial_ack_count == source.expiring_queue_ack_count;
        BurstStatus {
            new_count,
            arrival_count: source.arrival_count - previous_arrival_count,
            pending_count,
            has_expired: self.has_expired_offsets || has_only_expired,
        }
    }

    /// Moves each offset of `start` to the first pending message, and returns the number of pending messages.
    fn advance_offsets(&mut self, source: &DeadLetterSource) -> u64 {
        let previous_offsets = std::mem::take(&mut self.start.offsets);
        let mut pending_count = 0;
        for partition in &source.partitions {
            let previous = previous_offsets.iter().find(|previous| previous.is_in(partition));
            let offset = previous.map_or(partition.baseline, |previous| previous.offset).min(partition.end);
            let pending_ranges = partition.list_pending_ranges(offset..partition.end);
            let first_pending = pending_ranges.first().map_or(partition.end, |range| range.start);
            self.has_expired_offsets |= first_pending < partition.start;
            pending_count += partition.count_pending(first_pending);
            self.start.offsets.push(PartitionOffset::new(partition, first_pending));
        }
        pending_count
    }

    /// Ends the burst after the dead letters that `source` has now.
    pub fn close(&mut self, source: &DeadLetterSource) {
        self.closed_position = Some(Position::from_end(source));
    }

    /// Records that the broker has deleted the topic or the queue.
    pub fn record_deletion(&mut self) {
        let closed_position =
            Position { arrival_count: self.previous_arrival_count, offsets: self.start.offsets.clone() };
        self.closed_position = Some(closed_position);
    }
}
