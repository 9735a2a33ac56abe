//! Notifies of the job runs that failed during a silence, when that silence ends. Every instance runs this task, since
//! each holds its own robots; the job's lease keeps them from notifying twice.

use std::time::Duration;

use jiff::Timestamp;
use mqwarden_alerting::{
    NotificationQueue,
    held_runs::{announce_held_run, build_run_key},
    silences::list_active_silences,
};
use mqwarden_core::{
    incident::{IncidentKey, IncidentKind, Subject},
    rules::Recipient,
};
use mqwarden_runtime::error_log::DeduplicatedErrorLog;
use mqwarden_store::{Result, Store};
use tokio_util::sync::CancellationToken;

use super::runner::sleep_unless_stopped;
use crate::state::{ConfigHandle, HeldRobots};

const POLL_INTERVAL: Duration = Duration::from_secs(3);

pub struct HeldRunTask {
    pub store: Store,
    pub config: ConfigHandle,
    pub notifications: NotificationQueue,
    pub held_robots: HeldRobots,
}

impl HeldRunTask {
    pub async fn run(self, stop: CancellationToken) {
        let error_log = DeduplicatedErrorLog::default();
        while sleep_unless_stopped(POLL_INTERVAL, &stop).await {
            let Some(result) = stop.run_until_cancelled(self.announce_runs()).await else { return };
            error_log.record_result("notifying of silenced job runs", result.err().map(|error| error.to_string()));
        }
    }

    async fn announce_runs(&self) -> Result<()> {
        // A robot is inserted after its run is stored, so the incidents that are listed next include those runs.
        let mut robots = self.held_robots.list_robots();
        let mut incidents = self.store.list_open_incidents(Subject::Jobs.as_str(), None).await?;
        incidents.retain(|incident| incident.key.kind == IncidentKind::Run && incident.notified.is_empty());
        if incidents.is_empty() && robots.is_empty() {
            return Ok(());
        }
        let config = self.config.get();
        let silences = list_active_silences(&self.store, &config, Timestamp::now()).await?;
        let is_silenced = |key: &IncidentKey| silences.iter().any(|silence| silence.matches(key));
        robots.retain(|job, _| !is_silenced(&build_run_key(job)));
        for (job, (queue, ad_hoc_settings)) in robots {
            let job_incidents = self.store.list_open_incidents(Subject::Jobs.as_str(), Some(&job)).await?;
            if let Some(incident) = job_incidents.iter().find(|incident| incident.key.kind == IncidentKind::Run) {
                let robot = Recipient::Channel(queue.to_string());
                announce_held_run(&self.notifications, &config, incident, Some(robot)).await?;
                incidents.retain(|other| other.key != incident.key);
            }
            self.held_robots.remove_robot(&job);
            if let Some(settings) = ad_hoc_settings {
                let channels = &self.held_robots.ad_hoc_channels;
                channels.spawn_sender(self.notifications.clone(), config.build_style(), queue, settings);
            }
        }
        for incident in incidents.iter().filter(|incident| !is_silenced(&incident.key)) {
            announce_held_run(&self.notifications, &config, incident, None).await?;
        }
        Ok(())
    }
}
