//! Calls `heartbeat_url` while this instance is healthy, so that an external monitor detects its failure.

use std::time::Duration;

use mqwarden_runtime::error_log::DeduplicatedErrorLog;
use secrecy::{ExposeSecret, SecretString};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::state::{ConfigHandle, ReportCache, StoreHealth};

/// How often the health is checked again while no heartbeat is sent.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

pub struct HeartbeatTask {
    pub store_health: StoreHealth,
    pub config: ConfigHandle,
    pub reports: ReportCache,
}

impl HeartbeatTask {
    pub async fn run(self, stop: CancellationToken) {
        stop.run_until_cancelled(self.send_periodically()).await;
    }

    async fn send_periodically(&self) {
        let error_log = DeduplicatedErrorLog::default();
        let mut config_receiver = self.config.subscribe();
        loop {
            let config = config_receiver.borrow_and_update().clone();
            let delay = match &config.heartbeat_url {
                Some(url) if self.is_healthy() => {
                    let error = send_heartbeat(url).await.err();
                    error_log.record_result("calling heartbeat_url", error.map(|error| format!("{error:#}")));
                    config.heartbeat_interval
                }
                _ => POLL_INTERVAL,
            };
            timeout(delay, config_receiver.changed()).await.ok();
        }
    }

    /// Whether every cluster has a current report and the store accepts writes.
    fn is_healthy(&self) -> bool {
        let statuses = self.reports.list_cluster_statuses();
        statuses.iter().all(|status| status.report.is_some() && !status.is_stale)
            && self.store_health.get_error().is_none()
    }
}

/// The error omits `url`, which is a credential.
async fn send_heartbeat(url: &SecretString) -> anyhow::Result<()> {
    let client = reqwest::Client::builder().timeout(REQUEST_TIMEOUT).build()?;
    let response = client.get(url.expose_secret()).send().await;
    response.and_then(reqwest::Response::error_for_status).map_err(reqwest::Error::without_url)?;
    Ok(())
}
