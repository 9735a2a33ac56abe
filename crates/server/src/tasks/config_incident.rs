//! Opens an incident while this instance's last reload has failed. Every instance runs this task, because each has its
//! own config file.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use jiff::Timestamp;
use mqwarden_alerting::{IncidentManager, NotificationQueue};
use mqwarden_core::{
    Tick,
    incident::{IncidentKey, IncidentKind, IncidentTracker, evaluate_reload},
};
use mqwarden_runtime::{error_log::DeduplicatedErrorLog, lease::run_with_lease};
use mqwarden_store::{Lease, LeaseName, Store};
use tokio_util::sync::CancellationToken;

use super::{
    runner::sleep_unless_stopped,
    store_outage::{build_instance_recipients, get_instance_subject},
};
use crate::state::{ConfigHandle, RuleCache};

const POLL_INTERVAL: Duration = Duration::from_secs(3);

pub struct ConfigIncidentTask {
    pub store: Store,
    pub config: ConfigHandle,
    pub rules: RuleCache,
    pub notifications: NotificationQueue,
    pub has_reload_failed: Arc<AtomicBool>,
}

impl ConfigIncidentTask {
    pub async fn run(self, stop: CancellationToken) {
        // `RetentionTask` closes the incident once this lease is free, which covers an instance that has stopped.
        let lease_name = LeaseName::ClusterScan { cluster: get_instance_subject().as_str() }.to_string();
        while sleep_unless_stopped(POLL_INTERVAL, &stop).await {
            if self.has_reload_failed.load(Relaxed) {
                // `StoreOutageTask` reports an unavailable store, and the next iteration tries again.
                run_with_lease(&self.store, &lease_name, |lease| self.track_incident(lease, &stop)).await.ok();
            }
        }
    }

    /// Returns once a reload has succeeded and the incident is closed, or when `stop` is cancelled.
    async fn track_incident(&self, lease: Lease, stop: &CancellationToken) {
        let key = IncidentKey { subject: get_instance_subject(), group: None, kind: IncidentKind::Config };
        let mut incidents = IncidentManager::new(key.subject.clone(), |_| true);
        let error_log = DeduplicatedErrorLog::default();
        while !incidents.is_idle() && sleep_unless_stopped(POLL_INTERVAL, stop).await {
            let recipients = build_instance_recipients(&self.config.get(), &self.rules);
            let evaluation = evaluate_reload(self.has_reload_failed.load(Relaxed), recipients);
            let tick = Tick { now: Timestamp::now(), elapsed: POLL_INTERVAL };
            let apply_evaluation =
                |tracker: &mut IncidentTracker| Vec::from_iter(tracker.apply_evaluation(&key, evaluation, tick));
            let result = incidents.update_incidents(&self.notifications, &lease, apply_evaluation).await;
            error_log.record_result("updating the config incident", result.err().map(|error| error.to_string()));
        }
    }
}
