//! Sums the engine runs of one script, which may start DataX or Addax several times, in sequence or in parallel.
//!
//! Their lines carry no run id. The total of the runs that succeed is nevertheless exact, since each prints one
//! summary.
//! Until then, a progress line is attributed to the run with the nearest row count that is not higher.

use std::{collections::VecDeque, time::Duration};

use super::RunStats;

const MAX_OPEN_RUNS: usize = 256;
const MAX_RECENT_PROGRESS: usize = 256;
/// The engines add up each task's share as a float, so a complete run can show 99.99%.
const COMPLETE_PERCENT: u64 = 99;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Progress {
    pub stats: RunStats,
    pub percent: Option<u64>,
}

impl Progress {
    fn is_complete(&self) -> bool {
        self.percent.is_some_and(|percent| percent >= COMPLETE_PERCENT)
    }
}

/// A run that has printed no summary.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct OpenRun {
    progress: Progress,
    has_start_line: bool,
    /// The run had completed or failed when another one started, so later lines are unlikely to belong to it.
    is_superseded: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct EngineRuns {
    /// The sum over the closed runs before `last_closed`.
    earlier_total: Option<RunStats>,
    last_closed: Option<RunStats>,
    open_runs: VecDeque<OpenRun>,
    /// The source of a summary's byte count and waiting times.
    recent_progress: VecDeque<Progress>,
    has_failure: bool,
    has_failure_since_start: bool,
}

fn add_stats(left: RunStats, right: RunStats) -> RunStats {
    fn add_optional<T: Copy>(left: Option<T>, right: Option<T>, add_values: fn(T, T) -> T) -> Option<T> {
        left.into_iter().chain(right).reduce(add_values)
    }
    RunStats {
        read_count: add_optional(left.read_count, right.read_count, u64::saturating_add),
        dirty_count: add_optional(left.dirty_count, right.dirty_count, u64::saturating_add),
        byte_count: add_optional(left.byte_count, right.byte_count, u64::saturating_add),
        reader_wait_time: add_optional(left.reader_wait_time, right.reader_wait_time, Duration::saturating_add),
        writer_wait_time: add_optional(left.writer_wait_time, right.writer_wait_time, Duration::saturating_add),
        ..RunStats::default()
    }
}

impl EngineRuns {
    pub fn record_start(&mut self) {
        let current_run_count = self.open_runs.iter().filter(|run| !run.is_superseded).count();
        let has_only_run_failed = std::mem::take(&mut self.has_failure_since_start) && current_run_count == 1;
        for run in &mut self.open_runs {
            run.is_superseded |= has_only_run_failed || run.progress.is_complete();
        }
        if self.open_runs.len() == MAX_OPEN_RUNS
            && let Some(oldest_run) = self.open_runs.pop_front()
        {
            self.add_closed_run(oldest_run.progress.stats);
        }
        self.open_runs.push_back(OpenRun { has_start_line: true, ..OpenRun::default() });
    }

    /// A dry run prints neither progress nor a summary.
    pub fn record_dry_run(&mut self) {
        if let Some(index) = self.open_runs.iter().rposition(|run| run.progress.stats.read_count.is_none()) {
            self.open_runs.remove(index);
        }
    }

    pub fn record_failure(&mut self) {
        self.has_failure = true;
        self.has_failure_since_start = true;
    }

    pub fn record_progress(&mut self, progress: Progress) {
        match self.find_open_run(progress.stats.read_count) {
            Some(index) => self.open_runs[index].progress = progress,
            None => self.open_runs.push_back(OpenRun { progress, ..OpenRun::default() }),
        }
        if self.recent_progress.len() == MAX_RECENT_PROGRESS {
            self.recent_progress.pop_front();
        }
        self.recent_progress.push_back(progress);
    }

    /// Closes the run whose summary has `read_count` rows, and the speeds in `speeds`.
    pub fn record_summary(&mut self, read_count: u64, speeds: RunStats) {
        let read_row_count = Some(read_count);
        let run = self.find_open_run(read_row_count).and_then(|index| self.open_runs.remove(index));
        let matching_lines = self.recent_progress.iter().filter(|progress| progress.stats.read_count == read_row_count);
        let last_line = matching_lines.max_by_key(|progress| progress.is_complete()).copied();
        let progress = last_line.or(run.map(|run| run.progress)).unwrap_or_default();
        // Some versions of Addax suppress an OutOfMemoryError, and print a summary as if the run had finished.
        self.has_failure |= progress.percent.is_some() && !progress.is_complete();
        let RunStats { rows_per_second, bytes_per_second, .. } = speeds;
        self.add_closed_run(RunStats {
            read_count: read_row_count,
            rows_per_second,
            bytes_per_second,
            ..progress.stats
        });
    }

    /// Sets the count of dirty rows, which follows the count of rows read in a summary.
    pub fn record_dirty_count(&mut self, dirty_count: u64) {
        if let Some(stats) = &mut self.last_closed {
            stats.dirty_count = Some(dirty_count);
        }
    }

    fn add_closed_run(&mut self, stats: RunStats) {
        let previous = self.last_closed.replace(stats);
        self.earlier_total = self.earlier_total.into_iter().chain(previous).reduce(add_stats);
    }

    /// Returns the index of the run that most likely printed a line with `read_count`.
    fn find_open_run(&self, read_count: Option<u64>) -> Option<usize> {
        let candidates = self.open_runs.iter().enumerate();
        let best_match = candidates.max_by_key(|(_, run)| {
            let previous_count = run.progress.stats.read_count;
            let is_possible = previous_count <= read_count;
            (is_possible, !run.is_superseded, previous_count.filter(|_| is_possible))
        });
        best_match.map(|(index, _)| index)
    }

    /// The speeds are set only if there is a single run.
    pub fn get_total(&self) -> Option<RunStats> {
        let open_stats = self.open_runs.iter().map(|run| run.progress.stats).filter(|stats| stats.read_count.is_some());
        self.earlier_total.into_iter().chain(self.last_closed).chain(open_stats).reduce(add_stats)
    }

    pub fn has_failure(&self) -> bool {
        self.has_failure
    }

    /// Returns whether a run has started and not completed. After the script exits, this means that its JVM was killed.
    pub fn has_incomplete_run(&self) -> bool {
        self.open_runs.iter().any(|run| run.has_start_line && !run.progress.is_complete())
    }
}
