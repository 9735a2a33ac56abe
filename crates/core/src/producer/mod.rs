//! Detects that no message arrives on a group's topics. docs/idle-producers.md describes the rules.

mod profile;
#[cfg(test)]
mod tests;
mod timer;
mod training;

use std::time::Duration;

use jiff::Timestamp;
pub use profile::{ArrivalProfile, MIN_IDLE_LIMIT};
use serde::{Deserialize, Serialize};
pub use timer::IdleTimer;

use crate::Name;

/// The value of `max_producer_idle`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IdleLimit {
    /// Overrides a less specific rule.
    Off,
    /// The limit comes from an `ArrivalProfile`.
    Auto,
    Fixed(Duration),
}

/// The arrivals on those topics of a group for which one rule sets `max_producer_idle`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProducerStatus {
    /// The rule's topic patterns, separated by commas. Empty if it has none.
    pub scope: Name,
    pub setting: IdleLimit,
    /// The time in which no message is known to have arrived. `None` if the scan could not read the topics.
    pub idle_duration: Option<Duration>,
    /// The limit of `idle_duration`. With `IdleLimit::Auto`, it is computed once the minimum limit has passed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_idle: Option<Duration>,
    /// The history is too short for `IdleLimit::Auto`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_learning: bool,
    /// The last scan that observed an arrival.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_arrival_at: Option<Timestamp>,
    /// Set if the scope excludes some topics of the group, so that the group's own history does not describe it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub series: Option<ScopeSeries>,
}

/// The history series of a scope, and its value at one scan.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScopeSeries {
    pub name: Name,
    /// In messages per second since the previous scan.
    pub produce_rate: Option<f32>,
}

impl ProducerStatus {
    /// Returns `idle_duration` and `max_idle`, if the former exceeds the latter.
    pub fn find_excess(&self) -> Option<(Duration, Duration)> {
        self.idle_duration.zip(self.max_idle).filter(|(idle_duration, max_idle)| idle_duration > max_idle)
    }
}
