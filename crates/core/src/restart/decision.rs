//! Decides from the last scan whether to restart now, and derives the supervisor's status.

use super::{
    RestartCause, Restarter, SkipKind, SupervisorState, SupervisorStatus, SuppressionReason,
    membership::RestartCandidate,
};
use crate::{delivery::Backoff, severity::Severity};

/// This many consecutive short runs are a crash loop.
pub(super) const CRASH_LOOP_THRESHOLD: u32 = 5;

/// The restrictions that operators and other replicas place on a restart.
#[derive(Clone, Copy, Debug, Default)]
pub struct RestartConstraints {
    pub is_silenced: bool,
    pub is_paused: bool,
    pub restart_slot: RestartSlot,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum RestartSlot {
    #[default]
    Granted,
    Denied,
    /// No server assigns slots. The replica waits this fraction, from 0 to 1, of the grace period.
    Jitter(f64),
}

enum Decision<'a> {
    Restart(&'a RestartCause),
    NoRestart(Box<SupervisorState>),
}

impl Restarter {
    /// Returns the reason to restart now, if there is one and nothing suppresses it.
    pub fn decide_restart(&self, constraints: RestartConstraints) -> Option<&RestartCause> {
        match self.evaluate_candidate(constraints) {
            Decision::Restart(cause) => Some(cause),
            Decision::NoRestart(_) => None,
        }
    }

    pub fn get_status(&self, constraints: RestartConstraints) -> SupervisorStatus {
        if let Some(command) = self.history.get_stop_command() {
            let state = SupervisorState::Stopped { stopped_by: command.actor.clone(), stopped_at: command.created_at };
            return SupervisorStatus {
                severity: self.get_severity(&state),
                state,
                remaining_restart_count: self.get_remaining_restart_count(),
                is_unverified: true,
                ..SupervisorStatus::default()
            };
        }
        let is_stopped_with_backlog = self.stopped_duration.is_some() && self.run.deliveries.has_backlog();
        let start_suppression = self.history.get_start_suppression().filter(|_| is_stopped_with_backlog);
        let is_start_suppressed = start_suppression.is_some();
        let state = match (start_suppression, self.evaluate_candidate(constraints)) {
            (Some(suppression), _) => SupervisorState::Suppressed { cause: self.last_cause.clone(), suppression },
            (None, Decision::Restart(cause)) => SupervisorState::Restarted(cause.clone()),
            (None, Decision::NoRestart(state)) => *state,
        };
        SupervisorStatus {
            severity: if is_start_suppressed { Some(Severity::Escalated) } else { self.get_severity(&state) },
            state,
            restart_count: self.restart_count,
            remaining_restart_count: self.get_remaining_restart_count(),
            last_restart_at: self.last_restart_at,
            is_unverified: !self.verification.is_verified(),
            // Until the grace period ends, the process may only be joining its groups.
            unobservable_reason: self
                .run
                .busy
                .unobservable_reason
                .filter(|_| self.get_uptime() >= self.timeouts.grace_period),
            ..SupervisorStatus::default()
        }
    }

    fn evaluate_candidate(&self, constraints: RestartConstraints) -> Decision<'_> {
        if let Some(cause) = &self.run.pending_skip {
            return self.evaluate_skip_restart(cause, constraints);
        }
        let Some(candidate) = &self.candidate else {
            return Decision::NoRestart(Box::new(self.get_state_without_candidate()));
        };
        let cause = candidate.cause.clone();
        let restart_after = candidate.timeouts.restart_after;
        let scan_suppression = self.suppression.as_ref().or(candidate.suppression.as_ref()).cloned();
        let state = if candidate.duration < restart_after {
            SupervisorState::Waiting { cause, restart_after }
        } else if scan_suppression.is_none() && self.get_remaining_restart_count() == 0 {
            SupervisorState::BudgetExhausted(cause)
        } else {
            let suppression = scan_suppression.or_else(|| self.find_policy_suppression(candidate, constraints));
            match (suppression, &self.last_cause) {
                (None, _) => return Decision::Restart(&candidate.cause),
                (Some(SuppressionReason::Starting), Some(last_cause)) => SupervisorState::Restarted(last_cause.clone()),
                (Some(suppression), _) => SupervisorState::Suppressed { cause: Some(cause), suppression },
            }
        };
        Decision::NoRestart(Box::new(state))
    }

    /// The message is already gone, so neither a timeout, a backoff, the budget nor a silence delays this restart.
    fn evaluate_skip_restart<'a>(&self, cause: &'a RestartCause, constraints: RestartConstraints) -> Decision<'a> {
        let suppression = (constraints.is_paused.then_some(SuppressionReason::Paused))
            .or(self.settings.dry_run.then_some(SuppressionReason::DryRun))
            .or(self.data_loss_suppression.clone());
        match suppression {
            None => Decision::Restart(cause),
            Some(suppression) => {
                Decision::NoRestart(Box::new(SupervisorState::Suppressed { cause: Some(cause.clone()), suppression }))
            }
        }
    }

    /// Returns the suppression that follows from the backoff, the settings or `constraints`.
    fn find_policy_suppression(
        &self,
        candidate: &RestartCandidate,
        constraints: RestartConstraints,
    ) -> Option<SuppressionReason> {
        let timeouts = candidate.timeouts;
        let backoff = Backoff { initial_delay: timeouts.restart_after, max_delay: timeouts.restart_after * 8 };
        let failed_restart_count = self.history.failed_restart_count;
        let has_slot = match constraints.restart_slot {
            RestartSlot::Granted => true,
            RestartSlot::Denied => false,
            RestartSlot::Jitter(fraction) => self.slot_wait_duration >= timeouts.grace_period.mul_f64(fraction),
        };
        if failed_restart_count > 0 && self.get_uptime() < backoff.get_delay(failed_restart_count) {
            Some(SuppressionReason::BackingOff)
        } else if constraints.is_paused {
            Some(SuppressionReason::Paused)
        } else if constraints.is_silenced {
            Some(SuppressionReason::Silenced)
        } else if self.settings.dry_run {
            Some(SuppressionReason::DryRun)
        } else {
            (candidate.is_contested && !has_slot).then_some(SuppressionReason::AwaitingSlot)
        }
    }

    fn get_state_without_candidate(&self) -> SupervisorState {
        match (&self.last_cause, &self.suppression) {
            (Some(RestartCause::Exited(exit)), _) if self.crash_count >= CRASH_LOOP_THRESHOLD => {
                SupervisorState::Crashing(exit.clone())
            }
            (Some(last_cause), _)
                if self.get_uptime() < self.timeouts.grace_period && self.healthy_duration.is_zero() =>
            {
                SupervisorState::Restarted(last_cause.clone())
            }
            (_, Some(suppression)) => SupervisorState::Suppressed { cause: None, suppression: suppression.clone() },
            (Some(last_cause), None) if self.healthy_duration.is_zero() => {
                SupervisorState::Restarted(last_cause.clone())
            }
            (Some(last_cause), None) => SupervisorState::Recovered(last_cause.clone()),
            (None, None) => SupervisorState::Running,
        }
    }

    fn get_severity(&self, state: &SupervisorState) -> Option<Severity> {
        match state {
            SupervisorState::Running => None,
            SupervisorState::Waiting { .. } | SupervisorState::Stopped { .. } => Some(Severity::Warning),
            SupervisorState::Suppressed { suppression, .. } => {
                let is_reported_immediately = matches!(
                    suppression,
                    SuppressionReason::DataLossRisk { .. }
                        | SuppressionReason::Paused
                        | SuppressionReason::Silenced
                        | SuppressionReason::DryRun
                );
                let is_overdue = || self.suppressed_duration >= self.timeouts.alert_after + self.timeouts.grace_period;
                (is_reported_immediately || is_overdue()).then_some(Severity::Warning)
            }
            // A restart that a user requested opens no incident.
            SupervisorState::Restarted(RestartCause::Requested { .. })
            | SupervisorState::Recovered(RestartCause::Requested { .. }) => None,
            SupervisorState::Restarted(RestartCause::Skipped(notice))
            | SupervisorState::Recovered(RestartCause::Skipped(notice))
                if notice.kind == SkipKind::Manual =>
            {
                None
            }
            SupervisorState::Restarted(_) | SupervisorState::Recovered(_) | SupervisorState::Lost => {
                Some(Severity::Critical)
            }
            // Only a rise in severity is notified, so this stays below that of the suppressed start that follows.
            SupervisorState::Crashing(_)
                if self.history.is_near_delivery_limit() && self.run.deliveries.has_backlog() =>
            {
                Some(Severity::Critical)
            }
            SupervisorState::Crashing(_) | SupervisorState::BudgetExhausted(_) => Some(Severity::Escalated),
        }
    }
}
