//! Measures the time since the last arrival, and compares it with `max_producer_idle`.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{ArrivalProfile, IdleLimit, ProducerStatus, profile::MIN_IDLE_LIMIT};
use crate::Name;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct IdleTimer {
    idle_duration: Duration,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_arrival_at: Option<Timestamp>,
    /// The limit that a profile has given for the current idle period.
    #[serde(skip_serializing_if = "Option::is_none")]
    learned_limit: Option<Duration>,
}

impl IdleTimer {
    pub fn idle_duration(&self) -> Duration {
        self.idle_duration
    }

    pub fn record_arrival(&mut self, now: Timestamp) {
        *self = Self { last_arrival_at: Some(now), ..Self::default() };
    }

    pub fn record_idle_time(&mut self, elapsed: Duration) {
        self.idle_duration = self.idle_duration.saturating_add(elapsed);
    }

    /// Records an interval in which messages may have arrived. It restarts the timer, unless `setting` is exceeded.
    pub fn record_unobserved_time(&mut self, setting: IdleLimit) {
        if !self.is_exceeded(setting) {
            *self = Self { last_arrival_at: self.last_arrival_at, ..Self::default() };
        }
    }

    /// Discards the limit of an earlier profile. One that is exceeded stays until a message arrives.
    pub fn reset_learned_limit(&mut self) {
        if !self.is_exceeded(IdleLimit::Auto) {
            self.learned_limit = None;
        }
    }

    fn get_limit(&self, setting: IdleLimit) -> Option<Duration> {
        match setting {
            IdleLimit::Off => None,
            IdleLimit::Auto => self.learned_limit,
            IdleLimit::Fixed(limit) => Some(limit),
        }
    }

    pub fn is_exceeded(&self, setting: IdleLimit) -> bool {
        self.get_limit(setting).is_some_and(|limit| self.idle_duration > limit)
    }

    /// Computes the limit of the current idle period, once that is long enough to exceed one.
    pub fn apply_profile(&mut self, profile: &ArrivalProfile, now: Timestamp) {
        if self.learned_limit.is_none() && self.idle_duration >= MIN_IDLE_LIMIT {
            self.learned_limit = Some(profile.compute_idle_limit(now.checked_sub(self.idle_duration).unwrap_or(now)));
        }
    }

    pub fn build_status(&self, scope: Name, setting: IdleLimit) -> ProducerStatus {
        ProducerStatus {
            scope,
            setting,
            idle_duration: Some(self.idle_duration),
            max_idle: self.get_limit(setting),
            is_learning: false,
            last_arrival_at: self.last_arrival_at,
            series: None,
        }
    }
}
