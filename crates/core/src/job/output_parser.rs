//! Parses statistics from a job's output: the log lines of DataX and Addax, and `mqwarden-job:` lines.

use std::{sync::LazyLock, time::Duration};

use regex::{Regex, bytes};

use super::{
    RunStats,
    engine_runs::{EngineRuns, Progress},
};

/// The bytes of a line that are retained on each side of a marker. This is ample for a scheduler's line prefix.
const MAX_CONTEXT_BYTES: usize = 2048;
const STATS_LINE_PREFIX: &str = "mqwarden-job:";
const START_MARKERS: [&str; 2] = ["jobContainer starts job", "jobContainer begins to process"];
const DRY_RUN_MARKERS: [&str; 2] = ["jobContainer starts to do preCheck", "jobContainer begins to perform pre-check"];
/// ASCII, and so intact in any encoding. DataX logs the first, and both engines log the second as they exit.
const ERROR_MARKERS: [&str; 2] = [JOB_ERROR, "ERROR Engine "];
const JOB_ERROR: &str = "Exception when job run";
pub(super) const FAILURE_HEADINGS: [&str; 2] = ["经DataX智能分析", "intelligent analysis by DataX"];
const READ_COUNT_LABELS: [&str; 2] = ["读出记录总数", "Number of rec"];
const DIRTY_COUNT_LABELS: [&str; 2] = ["读写失败总数", "Failed record"];
/// Identifies a summary even if its labels are garbled. The next two lines have the counts of read and dirty rows.
const ROW_SPEED_UNIT: &str = "rec/s";
const BYTE_SPEED_LABELS: [&str; 2] = ["任务平均流量", "Average   bps"];

/// Contains only literals, so that the regex crate uses its fast multi-substring search.
static MARKERS: LazyLock<bytes::Regex> = LazyLock::new(|| {
    let pairs = [
        START_MARKERS,
        DRY_RUN_MARKERS,
        ERROR_MARKERS,
        FAILURE_HEADINGS,
        READ_COUNT_LABELS,
        DIRTY_COUNT_LABELS,
        BYTE_SPEED_LABELS,
    ];
    let markers = pairs.into_iter().flatten().chain([STATS_LINE_PREFIX, "bytes | Speed", ROW_SPEED_UNIT]);
    bytes::Regex::new(&Vec::from_iter(markers.map(regex::escape)).join("|"))
        .expect("the escaped markers must compile as a regex")
});

/// The line that an engine logs as it exits with an error. Addax pads its fields, and appends the exception.
pub(super) static ENGINE_ERROR: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?:main|job-[0-9]+)\] ERROR Engine +-(.*)").expect("the constant regex must compile")
});

static PROGRESS: LazyLock<Regex> = LazyLock::new(|| {
    let counts = r"Total ([0-9]+) records, ([0-9]+) bytes \| Speed [^|]*\| Error ([0-9]+) records";
    let wait_times = r"(?:.*WaitWriterTime ([0-9.,]+)s.*WaitReaderTime ([0-9.,]+)s)?(?:.*Percentage ([0-9]+))?";
    Regex::new(&format!("{counts}{wait_times}")).expect("the constant regex must compile")
});

/// Finds the lines that contain a marker in one output stream, which arrives in chunks.
#[derive(Default)]
pub struct LineScanner {
    /// The last `MAX_CONTEXT_BYTES` of the unterminated line.
    partial_line: Vec<u8>,
    /// The number of following lines that are emitted even without a marker.
    pending_line_count: usize,
}

impl LineScanner {
    pub fn push(&mut self, chunk: &[u8], mut on_line: impl FnMut(&str)) {
        let mut remainder = chunk;
        if let (Some(first_newline), Some(last_newline)) = (memchr::memchr(b'\n', chunk), memchr::memrchr(b'\n', chunk))
        {
            self.append_partial_line(&chunk[..first_newline]);
            let mut first_line = std::mem::take(&mut self.partial_line);
            first_line.push(b'\n');
            self.search_lines(&first_line, &mut on_line);
            self.search_lines(&chunk[first_newline + 1..=last_newline], &mut on_line);
            remainder = &chunk[last_newline + 1..];
        }
        self.append_partial_line(remainder);
    }

    /// Each line of `lines` ends with a newline.
    fn search_lines(&mut self, lines: &[u8], on_line: &mut impl FnMut(&str)) {
        let mut offset = 0;
        while offset < lines.len() {
            let marker = if self.pending_line_count > 0 {
                self.pending_line_count -= 1;
                offset..offset
            } else {
                let Some(marker) = MARKERS.find_at(lines, offset) else { return };
                marker.range()
            };
            let min_start = marker.start.saturating_sub(MAX_CONTEXT_BYTES).max(offset);
            let start = memchr::memrchr(b'\n', &lines[min_start..marker.start])
                .map_or(min_start, |index| min_start + index + 1);
            let suffix = &lines[marker.end..lines.len().min(marker.end + MAX_CONTEXT_BYTES)];
            let newline_index = memchr::memchr(b'\n', suffix);
            let end = marker.end + newline_index.unwrap_or(suffix.len());
            offset = end + usize::from(newline_index.is_some());
            let line = String::from_utf8_lossy(&lines[start..end]);
            if parse_row_speed(&line).is_some() {
                self.pending_line_count = 2;
            }
            on_line(&line);
        }
    }

    fn append_partial_line(&mut self, part: &[u8]) {
        self.partial_line.extend(&part[part.len().saturating_sub(MAX_CONTEXT_BYTES)..]);
        self.partial_line.drain(..self.partial_line.len().saturating_sub(MAX_CONTEXT_BYTES));
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum SummaryLine {
    ReadCount,
    DirtyCount,
}

/// Accumulates the statistics and the failure indicators of a job's output.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OutputParser {
    engine_runs: EngineRuns,
    /// The speeds of the summary that is being read.
    summary_speeds: RunStats,
    next_summary_line: Option<SummaryLine>,
    /// The statistics from `mqwarden-job:` lines, which override the engine's.
    explicit_stats: Option<RunStats>,
    /// When the counts last changed. `reported_at` is when they were last printed.
    changed_at: Duration,
    reported_at: Duration,
}

fn parse_integer(text: &str) -> Option<u64> {
    text.replace([',', '_'], "").parse().ok()
}

fn parse_seconds(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(text.replace(',', "").parse().ok()?).ok()
}

/// Parses a speed such as `17.58KB/s` or `3000rec/s`.
fn parse_speed(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(|character: char| character.is_ascii_alphabetic())?);
    let power = "KMGT".find(&unit[..1]).map_or(0, |index| index as i32 + 1);
    Some((number.parse::<f64>().ok()? * 1024f64.powi(power)) as u64)
}

/// Returns the value of a summary line, which follows its last colon.
fn get_summary_value(line: &str) -> Option<&str> {
    Some(line.rsplit_once(": ")?.1.trim())
}

fn parse_row_speed(line: &str) -> Option<u64> {
    parse_integer(get_summary_value(line)?.strip_suffix(ROW_SPEED_UNIT)?)
}

impl RunStats {
    /// Sets the count `name` from a `mqwarden-job:` line or a ping. Returns `None` if `name` or `value` is invalid.
    pub fn set_count(&mut self, name: &str, value: &str) -> Option<()> {
        let value = parse_integer(value)?;
        *match name.to_ascii_lowercase().as_str() {
            "read" | "rows" => &mut self.read_count,
            "written" => &mut self.written_count,
            "dirty" => &mut self.dirty_count,
            "bytes" => &mut self.byte_count,
            _ => return None,
        } = Some(value);
        Some(())
    }
}

impl OutputParser {
    /// Parses one output line. `elapsed` is the time since the run started.
    pub fn parse_line(&mut self, line: &str, elapsed: Duration) {
        let get_counts = |parser: &Self| {
            let stats = parser.explicit_stats.or_else(|| parser.engine_runs.get_total());
            stats.map(|stats| (stats.read_count, stats.written_count, stats.byte_count))
        };
        let previous_counts = get_counts(self);
        if let Some((_, counts)) = line.split_once(STATS_LINE_PREFIX) {
            for (name, value) in counts.split_whitespace().filter_map(|pair| pair.split_once('=')) {
                self.explicit_stats.get_or_insert_default().set_count(name, value.trim_end_matches([',', ';']));
            }
        } else if let Some(captures) = PROGRESS.captures(line) {
            let get_capture = |index| captures.get(index).map_or("", |get_capture| get_capture.as_str());
            let stats = RunStats {
                read_count: parse_integer(get_capture(1)),
                byte_count: parse_integer(get_capture(2)),
                dirty_count: parse_integer(get_capture(3)),
                writer_wait_time: parse_seconds(get_capture(4)),
                reader_wait_time: parse_seconds(get_capture(5)),
                ..RunStats::default()
            };
            self.engine_runs.record_progress(Progress { stats, percent: parse_integer(get_capture(6)) });
        } else if self.parse_summary_line(line) || self.parse_lifecycle_line(line) {
            self.changed_at = elapsed;
        } else {
            return;
        }
        self.reported_at = elapsed;
        if get_counts(self) != previous_counts {
            self.changed_at = elapsed;
        }
    }

    /// Returns whether `line` is part of a summary.
    fn parse_summary_line(&mut self, line: &str) -> bool {
        let get_labelled_value = |labels: [&str; 2]| {
            labels.iter().find_map(|label| Some(line.split_once(label)?.1.trim_start().strip_prefix(':')?.trim()))
        };
        let expected_line = self.next_summary_line.take();
        let parse_count = |summary_line, labels| {
            let positional_value = get_summary_value(line).filter(|_| expected_line == Some(summary_line));
            get_labelled_value(labels).or(positional_value).and_then(parse_integer)
        };
        if let Some(rows_per_second) = parse_row_speed(line) {
            self.summary_speeds.rows_per_second = Some(rows_per_second);
            // An engine prints a progress line before its summary. Another program may print a similar speed.
            self.next_summary_line = self.engine_runs.get_total().and(Some(SummaryLine::ReadCount));
        } else if let Some(read_count) = parse_count(SummaryLine::ReadCount, READ_COUNT_LABELS) {
            self.engine_runs.record_summary(read_count, std::mem::take(&mut self.summary_speeds));
            self.next_summary_line = Some(SummaryLine::DirtyCount);
        } else if let Some(dirty_count) = parse_count(SummaryLine::DirtyCount, DIRTY_COUNT_LABELS) {
            self.engine_runs.record_dirty_count(dirty_count);
        } else if let Some(bytes_per_second) = get_labelled_value(BYTE_SPEED_LABELS).and_then(parse_speed) {
            self.summary_speeds.bytes_per_second = Some(bytes_per_second);
        } else {
            return false;
        }
        true
    }

    /// Returns whether `line` reports the start or the failure of an engine.
    fn parse_lifecycle_line(&mut self, line: &str) -> bool {
        let contains_any = |markers: [&str; 2]| markers.iter().any(|marker| line.contains(marker));
        if contains_any(START_MARKERS) {
            self.engine_runs.record_start();
        } else if contains_any(DRY_RUN_MARKERS) {
            self.engine_runs.record_dry_run();
        } else if contains_any(FAILURE_HEADINGS) || line.contains(JOB_ERROR) || ENGINE_ERROR.is_match(line) {
            self.engine_runs.record_failure();
        } else {
            return false;
        }
        true
    }

    pub fn get_stats(&self) -> RunStats {
        self.explicit_stats.or_else(|| self.engine_runs.get_total()).unwrap_or_default().with_written_count()
    }

    /// Returns whether an engine failed or was killed, regardless of the exit status. Valid only after the job exits.
    pub fn has_failed(&self) -> bool {
        self.engine_runs.has_failure() || self.engine_runs.has_incomplete_run()
    }

    /// Returns whether an engine has started, and has neither completed nor logged an error.
    pub fn is_interrupted(&self) -> bool {
        self.engine_runs.has_incomplete_run() && !self.engine_runs.has_failure()
    }

    /// Returns how long the job has repeated the same counts. Time without output is excluded, since the job may be
    /// running its `postSql`.
    pub fn get_stall_duration(&self) -> Duration {
        self.reported_at.saturating_sub(self.changed_at)
    }
}
