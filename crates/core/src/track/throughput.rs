//! Computes a group's recent consumption, production and failures from the changes in its cumulative counters.

use std::{hash::BuildHasher, time::Duration};

use foldhash::fast::FixedState;
use serde::{Deserialize, Serialize};

use super::CounterDeltas;
use crate::snapshot::{Group, PartitionRole, Position};

const RATE_WINDOW: Duration = Duration::from_secs(60);

/// A sliding sum in two buckets, which covers between half of the window length and all of it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Window([CounterDeltas; 2]);

impl Window {
    fn add_deltas(&mut self, deltas: CounterDeltas, length: Duration) {
        if self.0[1].duration >= length / 2 {
            self.0 = [self.0[1], CounterDeltas::default()];
        }
        self.0[1] = self.0[1].saturating_add(deltas);
    }

    fn get_sum(&self) -> CounterDeltas {
        self.0[0].saturating_add(self.0[1])
    }

    fn has_no_failures(&self) -> bool {
        self.get_sum().get_failure_count() == 0
    }
}

/// A group's cumulative counters at one scan.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Totals {
    /// Identifies the partitions that were summed, since totals over different sets are not comparable.
    #[serde(rename = "shape")]
    partition_set_hash: u32,
    #[serde(rename = "partitions")]
    partition_count: u32,
    #[serde(rename = "consumed")]
    consumed_count: u64,
    #[serde(rename = "produced")]
    produced_count: Option<u64>,
    /// The retry count and the dead-letter count.
    #[serde(rename = "failed")]
    failure_counts: Option<(u64, u64)>,
}

impl Totals {
    fn from_group(group: &Group, is_complete: bool) -> Self {
        let failure_counts = group
            .failures
            .as_ref()
            .filter(|_| is_complete)
            .map(|failures| (failures.retry_count, failures.count_dead_letters()));
        let mut totals = Self { produced_count: Some(0), failure_counts, ..Self::default() };
        for partition in group.partitions.iter().filter(|partition| partition.role == PartitionRole::Main) {
            let (consumed_count, produced_count) = match &partition.position {
                Position::Offsets(offsets) => {
                    (offsets.committed.map(i64::unsigned_abs), Some(offsets.end.unsigned_abs()))
                }
                Position::Counter(counter) => (counter.finished_count, counter.published_count),
                Position::Unreadable { .. } => (None, None),
            };
            let Some(consumed_count) = consumed_count else { continue };
            totals.partition_set_hash =
                totals.partition_set_hash.wrapping_add(FixedState::default().hash_one(&partition.partition_id) as u32);
            totals.partition_count += 1;
            totals.consumed_count = totals.consumed_count.wrapping_add(consumed_count);
            totals.produced_count =
                totals.produced_count.zip(produced_count).map(|(sum, count)| sum.wrapping_add(count));
        }
        totals
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Throughput {
    #[serde(rename = "last")]
    last_totals: Option<Totals>,
    #[serde(skip)]
    rate_window: Window,
    #[serde(rename = "recent", skip_serializing_if = "Window::has_no_failures")]
    recent_window: Window,
    /// The offsets that the commits of the next `record_scan` have passed without consuming them.
    #[serde(skip)]
    pub skipped_count: u64,
}

impl Throughput {
    /// Records one scan, and returns whether the group has progressed since the previous one. `elapsed` is `None` if
    /// the interval was not observed. `is_complete` is false if part of the group could not be read.
    pub fn record_scan(
        &mut self,
        group: &Group,
        is_complete: bool,
        elapsed: Option<Duration>,
        window: Duration,
    ) -> bool {
        let skipped_count = std::mem::take(&mut self.skipped_count);
        let current = Totals::from_group(group, is_complete);
        let Some(previous) = self.last_totals.replace(current) else { return false };
        let mut deltas = CounterDeltas { duration: elapsed.unwrap_or_default(), ..CounterDeltas::default() };
        if let (Some(previous), Some(current)) = (previous.failure_counts, current.failure_counts) {
            deltas.retry_count = current.0.saturating_sub(previous.0);
            deltas.dead_letter_count = current.1.saturating_sub(previous.1);
        }
        let is_comparable = current.partition_count > 0
            && (previous.partition_set_hash, previous.partition_count)
                == (current.partition_set_hash, current.partition_count);
        // A total that decreases is a rewind or a counter reset. It counts as progress, but gives no rate.
        if is_comparable && current.consumed_count >= previous.consumed_count {
            deltas.consumed_count = (current.consumed_count - previous.consumed_count).saturating_sub(skipped_count);
            deltas.produced_count = current
                .produced_count
                .zip(previous.produced_count)
                .map_or(0, |(current, previous)| current.saturating_sub(previous));
            if elapsed.is_some() {
                self.rate_window.add_deltas(deltas, RATE_WINDOW);
            }
        }
        self.recent_window.add_deltas(deltas, window);
        is_comparable && current.consumed_count != previous.consumed_count
    }

    pub fn get_consume_rate(&self) -> Option<f64> {
        self.compute_rate(self.rate_window.get_sum().consumed_count)
    }

    pub fn get_produce_rate(&self) -> Option<f64> {
        self.last_totals?.produced_count?;
        self.compute_rate(self.rate_window.get_sum().produced_count)
    }

    /// Returns `message_count` per second of the rate window, or `None` if no interval or partition was observed.
    fn compute_rate(&self, message_count: u64) -> Option<f64> {
        let duration = self.rate_window.get_sum().duration;
        let has_partitions = self.last_totals.is_some_and(|totals| totals.partition_count > 0);
        (has_partitions && !duration.is_zero()).then(|| message_count as f64 / duration.as_secs_f64())
    }

    pub fn get_recent_deltas(&self) -> CounterDeltas {
        self.recent_window.get_sum()
    }

    /// Returns the cumulative counters since the group was created, with a `duration` of zero.
    pub fn get_lifetime_totals(&self) -> CounterDeltas {
        let last_totals = self.last_totals.unwrap_or_default();
        let (retry_count, dead_letter_count) = last_totals.failure_counts.unwrap_or_default();
        CounterDeltas {
            consumed_count: last_totals.consumed_count,
            retry_count,
            dead_letter_count,
            ..CounterDeltas::default()
        }
    }
}
