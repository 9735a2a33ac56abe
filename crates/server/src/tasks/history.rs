//! Writes each report of a cluster to the history. It is separate from the scan, so that a slow write delays neither a
//! scan nor a notification.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;
use mqwarden_core::{
    Name,
    history::{Point, TIERS, insert_point},
};
use mqwarden_runtime::{error_log::DeduplicatedErrorLog, lease::run_as_leader};
use mqwarden_store::{Lease, LeaseName, Result, Store};
use tokio_util::sync::CancellationToken;

use super::runner::sleep_unless_stopped;
use crate::state::ReportCache;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// A tier is written once in each of its steps, but no more often than this.
const MIN_FLUSH_INTERVAL_SECONDS: i64 = 30;

/// Buffers the unwritten points of each tier and group.
#[derive(Default)]
pub struct HistoryRecorder([HashMap<Name, Vec<(i64, Point)>>; TIERS.len()]);

impl HistoryRecorder {
    pub fn add_point(&mut self, tier_index: usize, group: &Name, scanned_at: Timestamp, point: Point) {
        let step_index = scanned_at.as_second().div_euclid(TIERS[tier_index].step_seconds);
        insert_point(self.0[tier_index].entry(group.clone()).or_default(), step_index, point);
    }

    /// Discards the tier's points even if the write fails, so that memory stays bounded during an outage of the store.
    pub async fn flush_tier(&mut self, store: &Store, lease: &Lease, cluster: &str, tier_index: usize) -> Result<()> {
        let points_by_group = std::mem::take(&mut self.0[tier_index]);
        let series = Vec::from_iter(points_by_group.iter().map(|(group, points)| (&**group, &points[..])));
        store.add_history(lease, cluster, tier_index, &series).await
    }
}

pub struct HistoryTask {
    pub cluster: Name,
    pub store: Store,
    pub reports: ReportCache,
}

impl HistoryTask {
    pub async fn run(self, stop: CancellationToken) {
        let lease_name = LeaseName::History { cluster: &self.cluster }.to_string();
        run_as_leader(&self.store, &lease_name, &stop, |lease| self.record_reports(lease, &stop)).await;
    }

    async fn record_reports(&self, lease: Lease, stop: &CancellationToken) {
        let mut recorder = HistoryRecorder::default();
        let mut last_scanned_at = None;
        let error_log = DeduplicatedErrorLog::default();
        while sleep_unless_stopped(POLL_INTERVAL, stop).await {
            let Some(report) = self.reports.get_report(&self.cluster) else { continue };
            let previous_scanned_at = last_scanned_at.replace(report.scanned_at);
            if previous_scanned_at == Some(report.scanned_at) {
                continue;
            }
            for (tier_index, tier) in TIERS.iter().enumerate() {
                let flush_interval_seconds = tier.step_seconds.max(MIN_FLUSH_INTERVAL_SECONDS);
                let get_period = |time: Timestamp| time.as_second().div_euclid(flush_interval_seconds);
                if previous_scanned_at.is_some_and(|previous| get_period(previous) != get_period(report.scanned_at)) {
                    let result = recorder.flush_tier(&self.store, &lease, &self.cluster, tier_index).await;
                    error_log.record_result("writing the history", result.err().map(|error| error.to_string()));
                }
                for group in &report.groups {
                    recorder.add_point(
                        tier_index,
                        &group.summary.name,
                        report.scanned_at,
                        Point::from_summary(&group.summary),
                    );
                    for series in group.summary.producers.iter().filter_map(|status| status.series.as_ref()) {
                        let point = Point { produce_rate: series.produce_rate, scan_count: 1, ..Point::default() };
                        recorder.add_point(tier_index, &series.name, report.scanned_at, point);
                    }
                }
            }
        }
        for tier_index in 0..TIERS.len() {
            recorder.flush_tier(&self.store, &lease, &self.cluster, tier_index).await.ok();
        }
    }
}
