//! A group's history: a timeline of recent verdicts, and data points that are downsampled with age.

use std::ops::RangeInclusive;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use crate::timeline::VerdictTimeline;
use crate::{report::GroupSummary, verdict::Verdict};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tier {
    /// The interval that one point covers.
    pub step_seconds: i64,
    pub retention_seconds: i64,
}

impl Tier {
    /// Returns the indexes of the steps that the tier retains at `now`.
    pub fn get_retained_steps(self, now: Timestamp) -> RangeInclusive<i64> {
        let second = now.as_second();
        (second - self.retention_seconds).div_euclid(self.step_seconds)..=second.div_euclid(self.step_seconds)
    }
}

/// The resolutions, finest first. They total about 3,000 points per group.
pub const TIERS: [Tier; 3] = [
    Tier { step_seconds: 10, retention_seconds: 2 * 3600 },
    Tier { step_seconds: 120, retention_seconds: 25 * 3600 },
    Tier { step_seconds: 1800, retention_seconds: 30 * 24 * 3600 },
];

/// The worst verdict, the maximum lag and age, and the mean rates of one interval.
///
/// The fields are stored in binary in this order, so a change needs a store migration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Point {
    pub verdict: Verdict,
    pub lag: Option<u64>,
    pub age_seconds: Option<u32>,
    pub consume_rate: Option<f32>,
    pub produce_rate: Option<f32>,
    #[serde(rename = "scans")]
    pub scan_count: u16,
}

impl Point {
    pub fn from_summary(summary: &GroupSummary) -> Self {
        Self {
            verdict: summary.verdict,
            lag: summary.lag,
            age_seconds: summary.age.map(|age| age.as_secs().try_into().unwrap_or(u32::MAX)),
            consume_rate: summary.consume_rate.map(|rate| rate as f32),
            produce_rate: summary.produce_rate.map(|rate| rate as f32),
            scan_count: 1,
        }
    }

    /// Combines two points. Lag and age keep their maxima, and an unknown rate is excluded from the mean.
    pub fn merge(self, other: Self) -> Self {
        let weights = (f32::from(self.scan_count), f32::from(other.scan_count));
        let compute_mean = |left: Option<f32>, right: Option<f32>| {
            left.zip(right)
                .map(|(left, right)| (left * weights.0 + right * weights.1) / (weights.0 + weights.1))
                .or(left)
                .or(right)
        };
        Self {
            verdict: self.verdict.min(other.verdict),
            lag: self.lag.max(other.lag),
            age_seconds: self.age_seconds.max(other.age_seconds),
            consume_rate: compute_mean(self.consume_rate, other.consume_rate),
            produce_rate: compute_mean(self.produce_rate, other.produce_rate),
            scan_count: self.scan_count.saturating_add(other.scan_count),
        }
    }
}

/// Inserts `point` into `series`, which is sorted by key, or merges it into the point that has `key`.
pub fn insert_point<K: Ord + Copy>(series: &mut Vec<(K, Point)>, key: K, point: Point) {
    match series.binary_search_by_key(&key, |(key, _)| *key) {
        Ok(index) => series[index].1 = series[index].1.merge(point),
        Err(index) => series.insert(index, (key, point)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merge_retains_maxima_and_excludes_unknown_values() {
        let build_point =
            |lag, rate| Point { verdict: Verdict::Ok, lag, consume_rate: rate, scan_count: 1, ..Point::default() };
        let merged =
            build_point(Some(900), Some(2.0)).merge(build_point(Some(1), Some(4.0))).merge(build_point(None, None));
        assert_eq!((merged.lag, merged.consume_rate, merged.age_seconds), (Some(900), Some(3.0), None));
    }
}
