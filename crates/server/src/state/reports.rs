//! The latest scan report of each cluster.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use mqwarden_brokers::DEFAULT_TIMEOUT;
use mqwarden_core::{Name, get_elapsed, report::ClusterReport, snapshot::BrokerKind};
use parking_lot::Mutex;

use super::ConfigHandle;

/// A report is stale after this many scan intervals, plus the request timeout and the duration of its scan.
const MAX_REPORT_AGE_INTERVALS: u32 = 3;

/// A configured cluster with its latest report.
pub struct ClusterStatus {
    pub name: Name,
    pub kind: BrokerKind,
    /// `None` until the first scan ends.
    pub report: Option<Arc<ClusterReport>>,
    /// Whether `report` is older than a slow scan can explain.
    pub is_stale: bool,
}

/// Never returns the report of a cluster that a reload has removed.
#[derive(Clone)]
pub struct ReportCache {
    config: ConfigHandle,
    reports: Arc<Mutex<BTreeMap<Name, Arc<ClusterReport>>>>,
}

impl ReportCache {
    pub fn new(config: ConfigHandle) -> Self {
        Self { config, reports: Arc::default() }
    }

    /// Returns the reports in order of cluster name.
    pub fn list_reports(&self) -> Vec<Arc<ClusterReport>> {
        let config = self.config.get();
        let mut reports = self.reports.lock();
        reports.retain(|cluster, _| config.get_scan_interval(cluster).is_some());
        reports.values().cloned().collect()
    }

    pub fn get_report(&self, cluster: &str) -> Option<Arc<ClusterReport>> {
        self.config.get().get_scan_interval(cluster)?;
        self.reports.lock().get(cluster).cloned()
    }

    pub fn publish_report(&self, report: Arc<ClusterReport>) {
        // The binding defers freeing the previous report, which can be large, until the lock is released.
        let _previous = self.reports.lock().insert(report.name.clone(), report);
    }

    pub fn list_cluster_statuses(&self) -> Vec<ClusterStatus> {
        let config = self.config.get();
        let now = Timestamp::now();
        let build_status = |name: Name| {
            let settings = config.clusters.get(&name).map(|cluster| &cluster.settings);
            let max_age = config.get_scan_interval(&name).unwrap_or_default() * MAX_REPORT_AGE_INTERVALS
                + settings.map_or(DEFAULT_TIMEOUT, |settings| settings.timeout);
            let report = self.get_report(&name);
            let is_stale = report
                .as_ref()
                .is_some_and(|report| get_elapsed(report.scanned_at, now) > max_age + report.scan_duration);
            let kind = settings.map_or(BrokerKind::Outbox, |settings| settings.kind());
            ClusterStatus { name, kind, report, is_stale }
        };
        config.list_scan_targets().map(build_status).collect()
    }
}
