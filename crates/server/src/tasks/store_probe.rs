//! Checks that the store accepts writes. Every instance runs it, because each has its own connections.

use std::time::Duration;

use mqwarden_runtime::error_log::DeduplicatedErrorLog;
use mqwarden_store::Store;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::state::StoreHealth;

pub const PROBE_INTERVAL: Duration = Duration::from_secs(2);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct StoreProbeTask {
    pub store: Store,
    pub store_health: StoreHealth,
}

impl StoreProbeTask {
    pub async fn run(self, stop: CancellationToken) {
        stop.run_until_cancelled(self.probe_periodically()).await;
    }

    async fn probe_periodically(&self) {
        let error_log = DeduplicatedErrorLog::default();
        loop {
            let error = match timeout(PROBE_TIMEOUT, self.store.probe_write()).await {
                Ok(result) => result.err().map(|error| error.to_string()),
                Err(_) => Some(format!("the write probe timed out after {PROBE_TIMEOUT:?}")),
            };
            error_log.record_result("writing to the store", error.clone());
            self.store_health.record_probe_result(error);
            sleep(PROBE_INTERVAL).await;
        }
    }
}
