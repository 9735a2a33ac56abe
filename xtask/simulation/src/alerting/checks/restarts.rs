//! A healthy consumer is never restarted, a hung consumer is restarted, and ineffective restarts are limited.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use mqwarden_core::{
    incident::{Change, Event},
    restart::{DEFAULT_MAX_RESTARTS, RestartCause, RestartConstraints, SupervisorState},
    snapshot::PartitionId,
};

use super::StallTimer;
use crate::alerting::{
    group::{Group, Process},
    restarts::RestartAgent,
    scan::{GroupFacts, Scan},
    schedule::Timing,
};

/// One wait on one partition.
#[derive(Clone, PartialEq)]
struct Wait {
    partition_id: Arc<PartitionId>,
    start: Duration,
}

fn find_wait(cause: &RestartCause, facts: &GroupFacts) -> Option<Wait> {
    let RestartCause::Stalled { stall: stuck, .. } = cause else { return None };
    Some(Wait {
        partition_id: stuck.partition_id.clone(),
        start: facts.find_partition(&stuck.partition_id)?.waiting_since?,
    })
}

/// Checks one supervisor, or the `on_stall` loop.
pub struct RestartChecker {
    timing: Timing,
    /// Runs while the process is hung and no scan has a fault.
    stall_timer: StallTimer,
    /// The last wait that the agent has reported.
    reported_wait: Option<Wait>,
    /// The supervisor cannot know that the partition of `reported_wait` exists: its predecessor reported the wait and
    /// stored no restart for it, and the name server has omitted its broker, without an error, from every scan since.
    is_wait_unobservable: bool,
    /// The wait that caused the last restart, and the number of consecutive restarts that the wait has caused.
    restart_wait: Option<Wait>,
    restart_count: u32,
}

impl RestartChecker {
    pub fn new(timing: Timing) -> Self {
        Self {
            timing,
            stall_timer: StallTimer::default(),
            reported_wait: None,
            is_wait_unobservable: false,
            restart_wait: None,
            restart_count: 0,
        }
    }

    pub fn reset_timer(&mut self) {
        self.stall_timer = StallTimer::default();
    }

    pub fn record_supervisor_restart(&mut self) {
        self.reset_timer();
        self.is_wait_unobservable = self.reported_wait != self.restart_wait;
    }

    fn record_listed_brokers(&mut self, scan: &Scan) {
        // Only a RocketMQ queue has both a broker and an index.
        let queue_id = self.reported_wait.as_ref().map(|wait| &wait.partition_id).filter(|id| id.index.is_some());
        self.is_wait_unobservable &= queue_id
            .and_then(|queue_id| queue_id.broker.as_ref())
            .is_some_and(|name| scan.snapshot.brokers.iter().all(|broker| broker.name != *name));
    }

    /// `processes` are the processes that the restart stops.
    pub fn check_restart(
        &mut self,
        cause: &RestartCause,
        group: &Group,
        processes: &[Process],
        scan: &Scan,
        now: Duration,
    ) -> Result<()> {
        // A process that has just recovered cannot be distinguished from a hung one until its next commit is seen.
        let tolerance = group.settings.commit_interval + self.timing.get_measurement_error();
        let is_faulty = |process: &Process| process.last_faulty_at.is_some_and(|at| now <= at + tolerance);
        ensure!(processes.iter().any(is_faulty), "a healthy consumer is restarted: {cause:?}");
        let wait = find_wait(cause, &scan.groups[0]);
        self.restart_count = if wait.is_some() && wait == self.restart_wait { self.restart_count + 1 } else { 1 };
        ensure!(self.restart_count <= DEFAULT_MAX_RESTARTS, "one stall causes {} restarts", self.restart_count);
        self.reported_wait.clone_from(&wait);
        self.restart_wait = wait;
        self.reset_timer();
        Ok(())
    }

    /// Checks the agent after a scan. `is_blocking` means that its process is hung and holds messages.
    pub fn check_agent(&mut self, agent: &RestartAgent, is_blocking: bool, scan: &Scan) -> Result<()> {
        let facts = &scan.groups[0];
        let state = agent.restarter.get_status(RestartConstraints::default()).state;
        if let SupervisorState::Waiting { cause, .. }
        | SupervisorState::Suppressed { cause: Some(cause), .. }
        | SupervisorState::BudgetExhausted(cause) = &state
        {
            self.reported_wait = find_wait(cause, facts).or(self.reported_wait.take());
        }
        self.record_listed_brokers(scan);
        if !is_blocking || scan.fault.is_some() {
            self.reset_timer();
        }
        self.stall_timer.record_scan(scan, facts, self.timing.scan_interval);
        let timeout = self.timing.get_stall_after() + self.timing.get_start_grace() * 2;
        if self.stall_timer.exceeds(timeout + self.timing.get_stall_after()) {
            ensure!(
                agent.incident_tracker.get(&agent.key).is_some(),
                "a hung process has no incident, and is {state:?}"
            );
        }
        // Without `stall_after` the restart time depends on the broker and on earlier waits.
        let must_restart = self.timing.stall_after.is_some() && agent.restarter.history.failed_restart_count == 0;
        let is_overdue = must_restart && !facts.has_deleted_commit && self.stall_timer.exceeds(timeout);
        ensure!(!is_overdue, "a hung process is not restarted, and is {state:?}");
        Ok(())
    }

    pub fn check_change(&mut self, change: &Change, scan: &Scan) -> Result<()> {
        self.record_listed_brokers(scan);
        if change.notifications.iter().any(|(_, notification)| notification.event == Event::Resolved)
            && let Some(wait) = self.reported_wait.take()
            && !self.is_wait_unobservable
        {
            let partition = scan.groups[0].find_partition(&wait.partition_id);
            let is_waiting = partition.is_some_and(|partition| partition.waiting_since == Some(wait.start));
            ensure!(!is_waiting, "the incident of a process is resolved, and {:?} is still stuck", wait.partition_id);
        }
        Ok(())
    }
}
