//! Measures how the backlog of one partition changes, over a sliding window.

use std::{sync::Arc, time::Duration};

use super::risk::{Margin, Trend, to_duration};
use crate::snapshot::PartitionId;

/// A trend is usable before its window is full, after this long and after `URGENT_SPAN_RATIO` of the time left.
const MIN_URGENT_SPAN: Duration = Duration::from_secs(60);
const URGENT_SPAN_RATIO: f64 = 0.1;

/// One partition at one scan.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// The observed time since an arbitrary origin.
    pub clock: Duration,
    pub age: Option<Duration>,
    pub backlog_count: u64,
    /// The commit, or the count of finished messages.
    pub progress: i64,
    pub end: Option<i64>,
}

#[derive(Clone, Debug)]
pub struct PartitionTrend {
    pub partition_id: Arc<PartitionId>,
    /// Changes are measured from this sample, which is between one and two windows old.
    older: Sample,
    newer: Sample,
    /// The last positive rate, in messages per second.
    pub produce_rate: Option<f64>,
    pub is_at_risk: bool,
    /// The backlog already existed when the group was first scanned.
    pub is_inherited: bool,
}

impl PartitionTrend {
    pub fn new(partition_id: Arc<PartitionId>, sample: Sample, is_inherited: bool) -> Self {
        Self { partition_id, older: sample, newer: sample, produce_rate: None, is_at_risk: false, is_inherited }
    }

    pub fn record_sample(&mut self, sample: Sample, window: Duration) {
        if sample.clock - self.newer.clock >= window {
            self.older = std::mem::replace(&mut self.newer, sample);
        }
    }

    /// Returns `change` per second since the older sample, or `None` if no time has passed.
    fn compute_rate(&self, sample: Sample, change: f64) -> Option<f64> {
        let span = sample.clock - self.older.clock;
        (!span.is_zero()).then(|| change / span.as_secs_f64())
    }

    pub fn measure_produce_rate(&self, sample: Sample) -> Option<f64> {
        self.compute_rate(sample, sample.end?.saturating_sub(self.older.end?).max(0) as f64)
    }

    /// Returns the slope of the margin to an age limit.
    pub fn measure_age_slope(&self, sample: Sample) -> Option<f64> {
        self.compute_rate(sample, self.older.age?.as_secs_f64() - sample.age?.as_secs_f64())
    }

    /// Returns the slope of the margin to a size limit.
    pub fn measure_size_slope(&self, sample: Sample, produce_rate: f64) -> Option<f64> {
        self.compute_rate(sample, (self.older.backlog_count as f64 - sample.backlog_count as f64) / produce_rate)
    }

    /// Returns `None` until the samples span enough time for a decision on `margin`.
    pub fn build_trend(&self, sample: Sample, slope: f64, margin: Margin, window: Duration) -> Option<Trend> {
        let min_span = to_duration(margin.seconds * URGENT_SPAN_RATIO).max(MIN_URGENT_SPAN).min(window);
        if sample.clock - self.older.clock < min_span {
            return None;
        }
        let consumed_count = sample.progress.saturating_sub(self.older.progress).max(0);
        let consume_rate = self.compute_rate(sample, consumed_count as f64)?;
        Some(Trend { slope, drain_seconds: sample.backlog_count as f64 / consume_rate })
    }
}
