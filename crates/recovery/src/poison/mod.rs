//! Executes the trials of `on_poison = "skip"`, for a server or for a supervisor without one.

mod rollback;
mod step;

use std::fmt::Display;

use futures::FutureExt;
use jiff::Timestamp;
use mqwarden_config::Cluster;
use mqwarden_core::{
    report::ClusterReport,
    restart::{PoisonSuspect, SkipNotice, SkipSuppression, Trial},
};
pub use step::TrialStep;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

/// The actor in the audit log and on the dead letters.
const ACTOR: &str = "(on_poison)";

#[derive(Default)]
pub struct StepOutcome {
    /// The changes that were made. Each must be sent to the group's supervisors, even after an error.
    pub notices: Vec<SkipNotice>,
    /// The stored trial, if the step has read it.
    trial: Option<Trial>,
    error: Option<String>,
}

impl StepOutcome {
    pub fn from_error(error: impl Display) -> Self {
        Self { error: Some(error.to_string()), ..Self::default() }
    }
}

/// Runs the steps of one group's trial in the background, one at a time.
///
/// It decides on a copy of the stored trial whether a step is needed, so that a scan normally causes no I/O. The step
/// decides again on the stored trial, which other replicas may have changed.
#[derive(Default)]
pub struct TrialRunner {
    trial: Trial,
    suppression: Option<SkipSuppression>,
    running_step: Option<AbortOnDropHandle<StepOutcome>>,
}

impl TrialRunner {
    pub fn suppression(&self) -> Option<&SkipSuppression> {
        self.suppression.as_ref()
    }

    /// Returns the notices of the step that has finished since the last call, if any.
    pub fn collect_outcome(&mut self) -> Vec<SkipNotice> {
        let finished_step = self.running_step.take_if(|step| step.is_finished());
        let Some(result) = finished_step.and_then(FutureExt::now_or_never) else { return Vec::new() };
        let outcome = result.unwrap_or_else(StepOutcome::from_error);
        if let Some(trial) = outcome.trial {
            self.trial = trial;
        }
        self.suppression = outcome.error.map(SkipSuppression::Failed);
        outcome.notices
    }

    /// Returns the step that `report` calls for. `suspect` counts only if it has `max_skips`.
    pub fn plan_step(
        &mut self,
        cluster: &Cluster,
        report: &ClusterReport,
        group_name: &str,
        suspect: Option<PoisonSuspect>,
    ) -> Option<TrialStep> {
        if self.running_step.is_some() || report.error.is_some() {
            return None;
        }
        let group = report.find_group(group_name)?;
        let scan_started_at = report.scanned_at.checked_sub(report.scan_duration).ok()?;
        let mut observed_trial = self.trial.clone();
        observed_trial.observe_group(group, scan_started_at);
        let decision = observed_trial.decide_action(suspect.as_ref(), Timestamp::now());
        match &decision {
            Err(suppression) => self.suppression = Some(suppression.clone()),
            Ok(_) => drop(self.suppression.take_if(|reason| suspect.is_none() || !reason.is_failure())),
        }
        let is_needed = observed_trial != self.trial || matches!(decision, Ok(Some(_)));
        is_needed.then(|| TrialStep { cluster: cluster.clone(), group: group.clone(), scan_started_at, suspect })
    }

    /// Runs `step`, which calls `TrialStep::execute` and sends the notices.
    pub fn spawn_step(&mut self, step: impl Future<Output = StepOutcome> + Send + 'static) {
        self.running_step = Some(AbortOnDropHandle::new(tokio::spawn(step.in_current_span())));
    }
}
