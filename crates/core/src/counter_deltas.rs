//! The changes in a group's cumulative counters over an interval.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CounterDeltas {
    #[serde(rename = "span")]
    pub duration: Duration,
    #[serde(rename = "consumed")]
    pub consumed_count: u64,
    #[serde(rename = "produced")]
    pub produced_count: u64,
    #[serde(rename = "retried")]
    pub retry_count: u64,
    #[serde(rename = "dead")]
    pub dead_letter_count: u64,
}

impl CounterDeltas {
    pub(crate) fn saturating_add(self, other: Self) -> Self {
        Self {
            duration: self.duration + other.duration,
            consumed_count: self.consumed_count.saturating_add(other.consumed_count),
            produced_count: self.produced_count.saturating_add(other.produced_count),
            retry_count: self.retry_count.saturating_add(other.retry_count),
            dead_letter_count: self.dead_letter_count.saturating_add(other.dead_letter_count),
        }
    }

    pub fn get_failure_count(&self) -> u64 {
        self.retry_count.saturating_add(self.dead_letter_count)
    }
}
