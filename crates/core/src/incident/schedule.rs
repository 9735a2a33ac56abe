//! Determines the close reason of a job's `schedule` incident.

use std::{sync::Arc, time::Duration};

use super::{CloseReason, Detail, Evaluation, Incident};
use crate::job::{JobPolicy, JobStatus, MAX_CLOCK_SKEW, ScheduleViolation};

/// Returns the evaluation for the open `incident` of a job that has no schedule violation under `policy`.
pub fn build_schedule_end(incident: &Incident, policy: &JobPolicy, job_status: &JobStatus) -> Evaluation {
    let reason = match &*incident.detail {
        Detail::Schedule(Some(violation)) => find_close_reason(violation, policy, job_status),
        _ => CloseReason::Recovered,
    };
    match reason {
        CloseReason::Recovered => Evaluation::Clear { delay: Duration::ZERO, detail: Arc::new(Detail::Schedule(None)) },
        reason => Evaluation::Withdrawn(reason),
    }
}

fn find_close_reason(violation: &ScheduleViolation, policy: &JobPolicy, job_status: &JobStatus) -> CloseReason {
    let latest_run = job_status.latest_run.as_ref();
    match violation {
        ScheduleViolation::NotStarted { due_at, .. } => {
            if latest_run.is_some_and(|run| run.started_at >= *due_at - MAX_CLOCK_SKEW) {
                CloseReason::Recovered
            } else if policy.schedule.is_none() {
                CloseReason::RemovedFromConfig
            } else {
                CloseReason::RuleChanged
            }
        }
        ScheduleViolation::NotFinished { started_at, last_seen_at: seen_at } => match latest_run {
            None => CloseReason::Forgotten,
            Some(run) if run.outcome.is_success() => CloseReason::Recovered,
            Some(run) if run.started_at != *started_at || !run.is_running() => CloseReason::Superseded,
            Some(run) if run.last_seen_at > *seen_at => CloseReason::Recovered,
            Some(_) => CloseReason::RuleChanged,
        },
    }
}
