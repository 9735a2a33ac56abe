//! Notifies of a job's run that failed during a silence, once the silence has ended. Other incidents need no such step,
//! because their tasks evaluate them periodically.

use std::time::Duration;

use jiff::Timestamp;
use mqwarden_config::Config;
use mqwarden_core::{
    Tick,
    incident::{Detail, Incident, IncidentKey, IncidentKind, IncidentTracker, Subject},
    rules::Recipient,
};
use mqwarden_store::{Lease, Result};

use crate::{
    jobs::{create_incident_manager, get_job_recipients, run_with_job_lease},
    queue::NotificationQueue,
};

/// Returns the key of the run incident of `job_name`.
pub fn build_run_key(job_name: &str) -> IncidentKey {
    IncidentKey { subject: Subject::Jobs, group: Some(job_name.into()), kind: IncidentKind::Run }
}

/// Notifies the job's recipients and `robot` of the open run `incident`, except those that have been notified of it.
pub async fn announce_held_run(
    queue: &NotificationQueue,
    config: &Config,
    incident: &Incident,
    robot: Option<Recipient>,
) -> Result<()> {
    let Detail::Run(evaluated_run) = &*incident.detail else { return Ok(()) };
    let job_name = &*evaluated_run.run.job;
    let mut recipients = get_job_recipients(config, job_name);
    recipients.targets.extend(robot);
    if !evaluated_run.run.is_notified {
        recipients = recipients.with_fallback(&config.get_fallback_rule());
    }
    if recipients.is_empty() {
        return Ok(());
    }
    let policy = config.jobs.get(job_name).map(|job| job.policy.clone()).unwrap_or_default();
    let evaluation = policy.evaluate_incident(evaluated_run, &recipients);
    let update = |tracker: &mut IncidentTracker| {
        // A later run may have changed or closed the incident since it was listed.
        if tracker.get(&incident.key).is_none_or(|current| current.detail != incident.detail) {
            return Vec::new();
        }
        let tick = Tick { now: Timestamp::now(), elapsed: Duration::ZERO };
        Vec::from_iter(tracker.apply_evaluation(&incident.key, evaluation, tick))
    };
    let announce = async |lease: &Lease| create_incident_manager(job_name).update_incidents(queue, lease, update).await;
    run_with_job_lease(&queue.store, job_name, announce).await
}
