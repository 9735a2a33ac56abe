//! Evaluates a job's run against its policy, to find the anomalies that open an incident.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Run, Schedule};

/// The baseline row count is the median of this many recent runs. It needs at least `MIN_BASELINE_RUNS`.
const MAX_BASELINE_RUNS: usize = 10;
const MIN_BASELINE_RUNS: usize = 3;
/// Below this row count, a change by any factor is treated as noise.
const MIN_ANOMALY_ROW_COUNT: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DirtyRowLimit {
    Rows(u64),
    Ratio(f64),
}

#[derive(Clone, Debug)]
pub struct JobPolicy {
    pub schedule: Option<Schedule>,
    pub grace_period: Duration,
    pub finish_within: Option<Duration>,
    /// If false, only incidents are notified.
    pub notifies_every_run: bool,
    pub consecutive_failure_threshold: usize,
    pub max_dirty: DirtyRowLimit,
    /// The factor by which the row count may differ from the median.
    pub max_row_change: Option<u64>,
}

impl Default for JobPolicy {
    fn default() -> Self {
        Self {
            schedule: None,
            grace_period: Duration::from_secs(600),
            finish_within: None,
            notifies_every_run: true,
            consecutive_failure_threshold: 1,
            max_dirty: DirtyRowLimit::Rows(0),
            max_row_change: Some(10),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Anomaly {
    /// The number of consecutive failures, including this run.
    Failures(usize),
    #[serde(rename = "dirty")]
    DirtyRows,
    #[serde(rename = "rows")]
    RowCount {
        #[serde(rename = "usual")]
        median: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EvaluatedRun {
    pub run: Run,
    #[serde(rename = "concerns")]
    pub anomalies: Vec<Anomaly>,
}

impl JobPolicy {
    /// Returns the number of earlier runs that `evaluate_run` needs.
    pub fn get_history_length(&self) -> usize {
        self.consecutive_failure_threshold + MAX_BASELINE_RUNS * 3
    }

    /// Returns `run` with its anomalies. `earlier_runs` must be sorted newest first.
    pub fn evaluate_run(&self, run: &Run, earlier_runs: &[Run]) -> EvaluatedRun {
        let iter_ended_runs = || earlier_runs.iter().filter(|other| other.id != run.id && !other.is_running());
        let mut anomalies = Vec::new();
        if run.outcome.is_success() {
            let read_count = run.stats.read_count.unwrap_or(0);
            let dirty_count = run.stats.dirty_count.unwrap_or(0);
            let exceeds_dirty_limit = match self.max_dirty {
                DirtyRowLimit::Rows(limit) => dirty_count > limit,
                DirtyRowLimit::Ratio(limit) => dirty_count as f64 > read_count as f64 * limit,
            };
            anomalies.extend(exceeds_dirty_limit.then_some(Anomaly::DirtyRows));
            let successful_runs = iter_ended_runs().filter(|other| other.outcome.is_success());
            let mut row_counts =
                Vec::from_iter(successful_runs.filter_map(|other| other.stats.written_count).take(MAX_BASELINE_RUNS));
            row_counts.sort_unstable();
            if let (Some(factor), Some(row_count), true) =
                (self.max_row_change, run.stats.written_count, row_counts.len() >= MIN_BASELINE_RUNS)
            {
                let median = row_counts[row_counts.len() / 2];
                let min_count = row_count.min(median);
                let max_count = row_count.max(median);
                anomalies.extend(
                    (max_count >= MIN_ANOMALY_ROW_COUNT && max_count > min_count.saturating_mul(factor))
                        .then_some(Anomaly::RowCount { median }),
                );
            }
        } else {
            anomalies
                .push(Anomaly::Failures(1 + iter_ended_runs().take_while(|other| !other.outcome.is_success()).count()));
        }
        EvaluatedRun { run: run.clone(), anomalies }
    }
}
