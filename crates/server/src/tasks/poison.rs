//! Runs the `on_poison` trials of supervised processes and of `on_stall` groups.

use std::{collections::BTreeMap, sync::Arc};

use mqwarden_config::Config;
use mqwarden_core::{
    Name, Tick,
    incident::{Change, IncidentKey, IncidentKind, IncidentTracker, Subject},
    records::StoredProcess,
    report::ClusterReport,
    restart::{PoisonSuspect, SkipNotice, SkipSuppression, SupervisorState},
};
use mqwarden_recovery::poison::{StepOutcome, TrialRunner, TrialStep};
use mqwarden_store::{Result, Store};
use tracing::Instrument;

use crate::state::{RuleSet, SkipRestarts, get_effective_status};

/// What a trial's step needs from its task.
pub struct TrialContext<'a> {
    pub store: &'a Store,
    pub config: &'a Arc<Config>,
    pub rule_set: &'a RuleSet,
}

/// The trials of one task, by cluster and group.
#[derive(Default)]
pub struct Trials {
    runners: BTreeMap<(Name, Name), TrialRunner>,
    /// The changes that have not been announced, with their clusters. `is_target` is set if a supervisor announces one.
    announcements: Vec<(Name, SkipNotice)>,
}

impl Trials {
    /// Advances every trial in `report`, and starts one for each of `suspects` that is to be skipped. Returns why that
    /// is not done, by group.
    pub fn observe_report(
        &mut self,
        context: &TrialContext,
        report: &ClusterReport,
        suspects: Vec<PoisonSuspect>,
    ) -> BTreeMap<Name, SkipSuppression> {
        let mut suppressions = BTreeMap::new();
        let Some(cluster) = context.config.clusters.get(&report.name) else { return suppressions };
        let mut enabled_suspects = BTreeMap::new();
        for suspect in suspects {
            let Some(max_skips) = find_max_skips(context.rule_set, report, &suspect) else { continue };
            if cluster.allow_writes {
                self.runners.entry((report.name.clone(), suspect.group.clone())).or_default();
                enabled_suspects.insert(suspect.group.clone(), PoisonSuspect { max_skips: Some(max_skips), ..suspect });
            } else {
                suppressions.insert(suspect.group, SkipSuppression::WritesDisabled(report.name.to_string()));
            }
        }
        for ((_, group), runner) in self.runners.iter_mut().filter(|((cluster, _), _)| *cluster == report.name) {
            self.announcements.extend(runner.collect_outcome().into_iter().map(|notice| (report.name.clone(), notice)));
            // A rollback writes to the broker too. Its messages remain dead letters until writes are allowed again.
            if !cluster.allow_writes {
                continue;
            }
            if let Some(step) = runner.plan_step(cluster, report, group, enabled_suspects.remove(group)) {
                let span = tracing::error_span!("on_poison", cluster = %report.name);
                let step = execute_step(step, context.store.clone(), context.config.clone(), report.name.clone());
                runner.spawn_step(step.instrument(span));
            }
            suppressions.extend(runner.suppression().map(|suppression| (group.clone(), suppression.clone())));
        }
        suppressions
    }

    /// Like `observe_report`, for the suspects that `processes` report. Stores each suppression for its supervisor.
    pub async fn observe_processes(
        &mut self,
        context: &TrialContext<'_>,
        reports: &[Arc<ClusterReport>],
        processes: &[StoredProcess],
        tick: Tick,
    ) -> Result<()> {
        let mut suppressions = BTreeMap::new();
        let mut suspects = BTreeMap::<&Name, Vec<(&StoredProcess, &PoisonSuspect)>>::new();
        for stored in processes {
            let Some(suspect) = find_current_suspect(stored, tick) else { continue };
            let is_stalled = |report: &&Arc<ClusterReport>| {
                report.find_group(&suspect.group).is_some_and(|group| suspect.is_stalled_in(group))
            };
            match Vec::from_iter(reports.iter().filter(is_stalled))[..] {
                [report] => suspects.entry(&report.name).or_default().push((stored, suspect)),
                _ if suspect.max_skips.is_some() => {
                    suppressions.insert(stored.process.get_id(), SkipSuppression::UnknownCluster);
                }
                _ => {}
            }
        }
        for report in reports {
            let suspects = suspects.remove(&report.name).unwrap_or_default();
            let group_suspects = suspects.iter().map(|(_, suspect)| (*suspect).clone()).collect();
            let group_suppressions = self.observe_report(context, report, group_suspects);
            for (stored, suspect) in suspects {
                let suppression = group_suppressions.get(&suspect.group).cloned();
                suppressions.extend(suppression.map(|suppression| (stored.process.get_id(), suppression)));
            }
        }
        for stored in processes {
            let id = stored.process.get_id();
            let suppression = suppressions.remove(&id);
            if suppression != stored.commands.skip_suppression {
                context
                    .store
                    .update_process_commands(&id, None, |commands| commands.skip_suppression = suppression)
                    .await?;
            }
        }
        Ok(())
    }

    /// Call it once the result of `announce_changes` is committed.
    pub fn clear_announcements(&mut self) {
        self.announcements.clear();
    }

    /// Returns the notifications of the changes since `clear_announcements`. If a change restarts one of `processes`,
    /// its supervisor notifies its own recipients.
    pub fn announce_changes(
        &self,
        context: &TrialContext,
        processes: &[StoredProcess],
        tracker: &mut IncidentTracker,
        tick: Tick,
    ) -> Vec<Change> {
        let mut changes = Vec::new();
        for (cluster, notice) in &self.announcements {
            let rules = context.rule_set.resolved.match_group(cluster, &notice.group, &[&notice.partition_id.topic]);
            let mut recipients = rules.get_recipients(&context.config.get_fallback_rule());
            let is_announcing = |stored: &&StoredProcess| {
                notice.is_target && get_effective_status(stored, tick.now).state != SupervisorState::Lost
            };
            let reports = processes.iter().filter(is_announcing).map(|stored| &stored.process);
            for process in reports.filter(|process| !process.is_stopped && process.groups.contains(&notice.group)) {
                recipients.targets.retain(|recipient| !process.recipients.contains(recipient));
            }
            let group = Some(notice.group.clone());
            let key = IncidentKey { subject: Subject::Cluster(cluster.clone()), group, kind: IncidentKind::Restarts };
            changes.extend(tracker.announce_skip(&key, notice, &recipients, tick));
        }
        changes
    }
}

/// A stored rule can prevent a skip with `ignore`, and never cause one.
fn find_max_skips(rule_set: &RuleSet, report: &ClusterReport, suspect: &PoisonSuspect) -> Option<u32> {
    let summary = &report.find_group(&suspect.group)?.summary;
    let is_ignored = rule_set.resolved.match_group(&report.name, &summary.name, &summary.topics).is_ignored();
    let file_rules = rule_set.from_file.match_group(&report.name, &summary.name, &summary.topics);
    file_rules.get_max_skips(suspect.max_skips).filter(|_| !is_ignored)
}

/// Returns the suspect of `stored`, unless the report is outdated or predates a command.
fn find_current_suspect(stored: &StoredProcess, tick: Tick) -> Option<&PoisonSuspect> {
    let commands = &stored.commands;
    let has_command =
        commands.paused || commands.restart.is_some() || !commands.skips.is_empty() || stored.is_stop_requested();
    stored.process.poison_suspect.as_ref().filter(|_| {
        !has_command
            && !stored.process.is_stopped
            && get_effective_status(stored, tick.now).state != SupervisorState::Lost
    })
}

async fn execute_step(step: TrialStep, store: Store, config: Arc<Config>, cluster: Name) -> StepOutcome {
    let restarts = match SkipRestarts::load(&store, &config, &cluster, step.group_name()).await {
        Ok(restarts) => restarts,
        Err(error) => return StepOutcome::from_error(error),
    };
    let mut outcome = step.execute(&store).await;
    for notice in &mut outcome.notices {
        match restarts.send_notice(notice).await {
            Ok(_) => notice.is_target = restarts.has_target_process(notice),
            Err(error) => tracing::error!(%error, "requesting the restart after a skip failed"),
        }
    }
    outcome
}
