//! The readiness check. An unreachable broker does not fail it, because the server must stay up to report that outage.

use std::time::Duration;

use mqwarden_store::Store;

use crate::state::{ConfigHandle, ReportCache};

const STORE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NotReady {
    /// A configured cluster has no report yet.
    ScanPending,
    StoreUnavailable,
}

pub struct HealthService {
    store: Store,
    config: ConfigHandle,
    reports: ReportCache,
}

impl HealthService {
    pub(crate) fn new(store: Store, config: ConfigHandle, reports: ReportCache) -> Self {
        Self { store, config, reports }
    }

    pub async fn check_readiness(&self) -> Result<(), NotReady> {
        if self.reports.list_reports().len() < self.config.get().list_scan_targets().count() {
            return Err(NotReady::ScanPending);
        }
        match tokio::time::timeout(STORE_TIMEOUT, self.store.count_open_incidents()).await {
            Ok(Ok(_)) => Ok(()),
            Ok(Err(_)) | Err(_) => Err(NotReady::StoreUnavailable),
        }
    }
}
