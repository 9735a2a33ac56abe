//! Decides whether a partition's backlog will reach a retention limit before the group has read it.

use std::time::Duration;

const MIN_HORIZON: Duration = Duration::from_secs(10);
/// Up to this horizon, the default is half of the retention instead of a quarter.
const SHORT_HORIZON: Duration = Duration::from_secs(3600);
const MAX_HORIZON: Duration = Duration::from_secs(24 * 3600);
/// A backlog that is read within this time can be the effect of the commit interval alone.
const MAX_COMMIT_INTERVAL_SECONDS: f64 = 30.0;
/// A smaller `Trend::slope` is measurement noise.
const MIN_GAINING_SLOPE: f64 = 0.05;
/// The assumed slope of a constant margin. RabbitMQ deletes continuously, which holds the margin just above zero.
const CONSTANT_MARGIN_SLOPE: f64 = -0.2;
/// A risk ends when the margin and its projection exceed this fraction of the horizon.
const RECOVERY_RATIO: f64 = 1.0 / 3.0;

/// The distance between the oldest unread message and one limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Margin {
    /// Negative if the message is past the limit.
    pub seconds: f64,
    /// How long the limit retains a new message.
    pub retention_seconds: f64,
}

/// The recent change of a partition's backlog.
#[derive(Clone, Copy, Debug)]
pub struct Trend {
    /// The change of `Margin::seconds` per second. It is -1 for a group that reads nothing.
    pub slope: f64,
    /// The time to read the current backlog. Infinite for a group that reads nothing.
    pub drain_seconds: f64,
}

/// Converts `seconds`, saturating at zero and at `Duration::MAX`.
pub fn to_duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
}

impl Margin {
    pub fn from_age(age: Duration, max_age: Duration) -> Self {
        Self { seconds: max_age.as_secs_f64() - age.as_secs_f64(), retention_seconds: max_age.as_secs_f64() }
    }

    /// `produce_rate` is in messages per second, and must be positive.
    pub fn from_backlog(backlog_count: u64, capacity: u64, produce_rate: f64) -> Self {
        let capacity = capacity as f64;
        Self { seconds: (capacity - backlog_count as f64) / produce_rate, retention_seconds: capacity / produce_rate }
    }

    /// Returns the horizon that applies without `min_time_to_expiry`.
    pub fn get_default_horizon(self) -> Duration {
        let retention = to_duration(self.retention_seconds);
        (retention / 2).min(SHORT_HORIZON).max(retention / 4).clamp(MIN_HORIZON, MAX_HORIZON)
    }

    /// Returns whether `trend` exhausts the margin within `horizon`. `was_at_risk` applies hysteresis.
    pub fn is_at_risk(self, trend: Trend, horizon: Duration, was_at_risk: bool) -> bool {
        let commit_interval_seconds = MAX_COMMIT_INTERVAL_SECONDS.min(self.retention_seconds / 2.0);
        if trend.drain_seconds <= self.seconds.max(commit_interval_seconds) {
            return false;
        }
        let horizon_seconds = horizon.as_secs_f64();
        let project_margin = |slope: f64| self.seconds + slope.max(-1.0) * horizon_seconds;
        if was_at_risk {
            self.seconds.min(project_margin(trend.slope)) <= horizon_seconds * RECOVERY_RATIO
        } else if trend.slope > MIN_GAINING_SLOPE {
            project_margin(trend.slope) <= 0.0
        } else {
            project_margin(trend.slope.min(CONSTANT_MARGIN_SLOPE)) <= 0.0
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::secs;

    #[test]
    fn default_horizon_grows_with_the_retention_up_to_one_day() {
        let get_horizon = |seconds| Margin::from_age(secs(0), secs(seconds)).get_default_horizon().as_secs();
        assert_eq!(
            [0, 60, 3600, 3 * 3600, 72 * 3600, 168 * 3600].map(get_horizon),
            [10, 30, 1800, 3600, 18 * 3600, 24 * 3600]
        );
    }

    proptest! {
        #![proptest_config(crate::testing::build_proptest_config())]

        #[test]
        fn risk_is_monotonic_in_age_and_hysteresis_only_extends_it(
            age in 0..2000u64,
            extra_age in 0..2000u64,
            slope in -1.5..3.0f64,
            drain_seconds in 0.0..5000.0f64,
        ) {
            let is_at_risk = |age, was_at_risk| {
                let margin = Margin::from_age(secs(age), secs(1000));
                margin.is_at_risk(Trend { slope, drain_seconds }, margin.get_default_horizon(), was_at_risk)
            };
            if is_at_risk(age, false) {
                prop_assert!(age >= 500);
                prop_assert!(is_at_risk(age + extra_age, false));
                prop_assert!(is_at_risk(age, true));
            }
        }
    }
}
