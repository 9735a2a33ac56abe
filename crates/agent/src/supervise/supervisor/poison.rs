//! `on_poison` in a supervisor. With `--server` it only reports its suspect, and the server runs the trial.

use std::sync::Arc;

use mqwarden_core::{
    report::GroupReport,
    restart::{PoisonSuspect, SkipSuppression},
};
use mqwarden_recovery::poison::{StepOutcome, TrialStep};
use mqwarden_store::{Location, Store};

use super::Supervisor;
use crate::{state_directory::StateDirectory, supervise::inbox::LocalSupervisors};

impl Supervisor {
    /// Returns the `max_skips` that the flags or the rules set for `group`, or `None` if they do not enable skips.
    fn find_max_skips(&self, group: &GroupReport) -> Result<Option<u32>, SkipSuppression> {
        let Some(cluster) = self.options.config.clusters.values().next() else { return Ok(None) };
        let rules = self.rules.match_group(&cluster.name, &group.summary.name, &group.summary.topics);
        match rules.get_max_skips(self.options.max_skips) {
            // The flag is its own authorization, whereas a rule needs the cluster's.
            Some(_) if self.options.max_skips.is_none() && !cluster.allow_writes => {
                Err(SkipSuppression::WritesDisabled(cluster.name.to_string()))
            }
            max_skips => Ok(max_skips),
        }
    }

    /// Returns the current suspect, and the reason that its message is not skipped.
    pub(super) fn get_poison_status(&self) -> (Option<PoisonSuspect>, Option<SkipSuppression>) {
        let Some(suspect) = self.restarter.get_poison_suspect(self.constraints) else { return (None, None) };
        let group = self.report.as_ref().and_then(|report| report.find_group(&suspect.group));
        let max_skips = group.map_or(Ok(None), |group| self.find_max_skips(group));
        let suppression = match &self.options.server {
            Some(_) => self.server_response.skip_suppression.clone(),
            None => self.trials.get(&suspect.group).and_then(|runner| runner.suppression().cloned()),
        };
        let suspect = PoisonSuspect { max_skips: max_skips.clone().unwrap_or_default(), ..suspect.clone() };
        (Some(suspect), suppression.or(max_skips.err()))
    }

    /// Starts the next step of each trial, if the last scan calls for one.
    pub(super) fn run_local_trials(&mut self) {
        let suspect = self.get_poison_status().0.filter(|suspect| suspect.max_skips.is_some());
        let options = Arc::clone(&self.options);
        let cluster = options.config.clusters.values().next().filter(|_| options.server.is_none());
        let (Some(cluster), Some(report)) = (cluster, &self.report) else { return };
        if let Some(suspect) = &suspect {
            self.trials.entry(suspect.group.clone()).or_default();
        }
        for (group_name, runner) in &mut self.trials {
            for notice in runner.collect_outcome() {
                // The target of a notice announces it. Without one, the supervisor that made the change does.
                if !notice.is_target && notice.build_announcement().is_some() {
                    self.state.send_modify(|state| state.add_announcement(notice));
                }
            }
            let suspect = suspect.clone().filter(|suspect| suspect.group == *group_name);
            if let Some(step) = runner.plan_step(cluster, report, group_name, suspect) {
                runner.spawn_step(execute_step(step, options.state_directory.clone()));
            }
        }
    }
}

async fn execute_step(step: TrialStep, state_directory: StateDirectory) -> StepOutcome {
    let supervisors = LocalSupervisors::load(&state_directory, step.group_name());
    let store = match Store::open(&Location::Sqlite(state_directory.get_store_path())).await {
        Ok(store) => store,
        Err(error) => return StepOutcome::from_error(error),
    };
    let mut outcome = step.execute(&store).await;
    for notice in &mut outcome.notices {
        match supervisors.send_notice(notice) {
            Ok(_) => notice.is_target = supervisors.has_target_process(notice),
            Err(error) => tracing::error!(%error, "requesting the restart after a skip failed"),
        }
    }
    store.close().await;
    outcome
}
