//! What a search has and has not read.

use std::collections::BTreeMap;

use jiff::Timestamp;
use mqwarden_core::search::{Coverage, PartitionCoverage, PipelineCoverage, StopReason};

use crate::{Translator, format_number, sanitize_text};

const MAX_LISTED_ITEMS: usize = 12;

fn format_time(time: Timestamp) -> String {
    format!("{time:.0}")
}

/// Formats each non-empty range of offsets as `PARTITION [FIRST..LAST]`.
fn format_ranges(coverage: &Coverage, get_bounds: fn(&PartitionCoverage) -> (i64, i64)) -> Vec<String> {
    let format_range = |partition: &PartitionCoverage| {
        let (start, end) = get_bounds(partition);
        (start < end).then(|| format!("{} [{start}..{}]", partition.partition, end - 1))
    };
    coverage.partitions.iter().filter_map(format_range).collect()
}

impl Translator {
    /// Returns one sentence for each fact, starting with the totals.
    pub fn describe_coverage(&self, coverage: &Coverage) -> Vec<String> {
        let mut lines = Vec::new();
        if coverage.is_queue {
            lines.push(self.get_message("search-queue"));
        } else if !coverage.partitions.is_empty() {
            lines.extend(self.describe_totals(coverage));
            lines.extend(self.describe_index(coverage));
            lines.extend(self.describe_offsets(coverage));
            lines.extend(self.describe_retention(coverage));
            lines.extend(self.describe_unreadable(coverage));
        }
        lines.extend(coverage.error.as_deref().map(|error| self.format_with_error("search-topic-failed", error)));
        lines.extend(self.describe_pipelines(&coverage.pipelines));
        lines
    }

    pub fn format_unlisted_groups(&self, error: &str) -> String {
        self.format_with_error("search-groups-failed", error)
    }

    pub fn format_unlisted_skips(&self, error: &str) -> String {
        self.format_with_error("search-skips-failed", error)
    }

    /// `groups` are RocketMQ groups that have retries or dead letters.
    pub fn format_failing_groups(&self, groups: &[&str]) -> String {
        self.format_message("search-failing-groups", &[("list", &self.format_list(groups, MAX_LISTED_ITEMS))])
    }

    fn format_with_error(&self, id: &str, error: &str) -> String {
        self.format_message(id, &[("error", &sanitize_text(error))])
    }

    /// Returns `None` if `items` is empty.
    fn format_with_list<T: AsRef<str>>(&self, id: &str, items: &[T]) -> Option<String> {
        (!items.is_empty()).then(|| self.format_message(id, &[("list", &self.format_list(items, MAX_LISTED_ITEMS))]))
    }

    fn describe_totals(&self, coverage: &Coverage) -> [String; 2] {
        let format_sum = |get_count: fn(&PartitionCoverage) -> u64| format_number(coverage.sum_counts(get_count));
        let totals = self.format_message(
            "search-totals",
            &[
                ("matches", &format_sum(|partition| partition.match_count)),
                ("messages", &format_sum(|partition| partition.read_count)),
                (
                    "finished",
                    &format_sum(|partition| (partition.error.is_none() && partition.next == partition.end).into()),
                ),
                ("partitions", &format_number(coverage.partitions.len())),
            ],
        );
        let since = coverage.since.map_or_else(|| self.get_message("search-since-oldest"), format_time);
        let until = coverage.until.map_or_else(|| self.get_message("search-until-start"), format_time);
        [totals, self.format_message("search-time-range", &[("since", &since), ("until", &until)])]
    }

    fn describe_index(&self, coverage: &Coverage) -> Option<String> {
        let index = coverage.index.as_ref()?;
        let match_count = coverage.sum_counts(|partition| partition.indexed_offsets.len() as u64);
        let id = match (&index.error, index.is_truncated, match_count) {
            (Some(error), ..) => return Some(self.format_with_error("search-index-failed", error)),
            (None, true, _) => "search-index-truncated",
            (None, false, 0) => "search-index-empty",
            (None, false, _) => "search-index-matched",
        };
        Some(self.format_message(id, &[("n", &format_number(match_count))]))
    }

    fn describe_offsets(&self, coverage: &Coverage) -> impl Iterator<Item = String> {
        let read_ranges = format_ranges(coverage, |partition| (partition.start, partition.next));
        let unread_ranges = format_ranges(coverage, |partition| (partition.next, partition.end));
        let key_partition = coverage.key_partition.as_ref().map(ToString::to_string).unwrap_or_default();
        let stop_reason = coverage.get_stop_reason().map(|reason| match reason {
            StopReason::Limit => self.format_message("search-stop-limit", &[("n", &format_number(coverage.limit))]),
            StopReason::KeyPartition => self.format_message("search-stop-key", &[("partition", &key_partition)]),
            StopReason::Index => self.get_message("search-stop-index"),
        });
        let lines = [
            self.format_with_list("search-read", &read_ranges),
            self.format_with_list("search-unread", &unread_ranges),
            stop_reason,
        ];
        lines.into_iter().flatten()
    }

    fn describe_retention(&self, coverage: &Coverage) -> Option<String> {
        let limited = coverage.partitions.iter().filter(|partition| partition.is_limited_by_retention());
        let starts = limited.map(|partition| {
            let time = partition.retained_since.map(|time| format!(" ({})", format_time(time)));
            format!("{} [{}]{}", partition.partition, partition.retained_start, time.unwrap_or_default())
        });
        self.format_with_list("search-retention", &Vec::from_iter(starts))
    }

    fn describe_unreadable(&self, coverage: &Coverage) -> Vec<String> {
        let counts = [
            ("search-deleted", coverage.sum_counts(|partition| partition.deleted_count)),
            ("search-undecodable", coverage.sum_counts(|partition| partition.undecodable_count)),
        ];
        let counts = counts.into_iter().filter(|(_, count)| *count > 0);
        let mut lines =
            Vec::from_iter(counts.map(|(id, count)| self.format_message(id, &[("n", &format_number(count))])));
        let mut by_error = BTreeMap::<&str, Vec<String>>::new();
        for PartitionCoverage { partition, error, .. } in &coverage.partitions {
            if let Some(error) = error {
                by_error.entry(error).or_default().push(partition.to_string());
            }
        }
        for (error, partitions) in by_error {
            let list = self.format_list(&partitions, MAX_LISTED_ITEMS);
            lines.push(
                self.format_message("search-partitions-failed", &[("list", &list), ("error", &sanitize_text(error))]),
            );
        }
        lines
    }

    fn describe_pipelines(&self, pipelines: &[PipelineCoverage]) -> Vec<String> {
        if pipelines.is_empty() {
            return vec![self.get_message("search-no-pipelines")];
        }
        let describe_selected = |id: &str, is_selected: fn(&PipelineCoverage) -> bool| {
            let labels = pipelines.iter().filter(|pipeline| is_selected(pipeline)).map(|pipeline| &pipeline.label);
            self.format_with_list(id, &Vec::from_iter(labels))
        };
        let lines = [
            describe_selected("search-pipelines", |pipeline| pipeline.error.is_none() && !pipeline.is_forbidden),
            describe_selected("search-pipelines-truncated", |pipeline| pipeline.is_truncated),
            describe_selected("search-pipelines-forbidden", |pipeline| pipeline.is_forbidden),
            describe_selected("search-pipelines-without-sent", |pipeline| pipeline.discards_sent),
        ];
        let failures = pipelines.iter().filter_map(|pipeline| {
            let error = format!("{}: {}", pipeline.label, pipeline.error.as_ref()?);
            Some(self.format_with_error("search-pipeline-failed", &error))
        });
        lines.into_iter().flatten().chain(failures).collect()
    }
}
