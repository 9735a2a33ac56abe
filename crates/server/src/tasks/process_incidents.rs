//! Updates the incidents of supervised processes from their supervisors' reports.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use mqwarden_alerting::{
    IncidentManager, NotificationQueue, process::build_incident_key, silences::list_active_silences,
};
use mqwarden_config::Config;
use mqwarden_core::{
    Tick,
    incident::{CloseReason, Evaluation, IncidentTracker, Subject, exclude_notified},
    restart::{ProcessReport, SupervisorState},
    rules::{Recipients, Rule},
};
use mqwarden_runtime::{error_log::DeduplicatedErrorLog, lease::run_as_leader};
use mqwarden_store::{Lease, LeaseName, Result, Store};
use tokio_util::sync::CancellationToken;

use super::{
    overlaps::load_group_incidents,
    poison::{TrialContext, Trials},
    runner::sleep_unless_stopped,
};
use crate::state::{
    ConfigHandle, MAX_PROCESSES, ReportCache, RuleCache, find_process_silence_end, get_effective_status,
};

const POLL_INTERVAL: Duration = Duration::from_secs(2);

pub struct ProcessIncidentTask {
    pub store: Store,
    pub config: ConfigHandle,
    pub reports: ReportCache,
    pub rules: RuleCache,
    pub notifications: NotificationQueue,
}

impl ProcessIncidentTask {
    pub async fn run(self, stop: CancellationToken) {
        let work = async |lease: Lease| {
            let mut incidents = IncidentManager::new(Subject::Processes, |_| true);
            let mut trials = Trials::default();
            let error_log = DeduplicatedErrorLog::default();
            while sleep_unless_stopped(POLL_INTERVAL, &stop).await {
                let result = self.update_incidents(&lease, &mut incidents, &mut trials).await;
                error_log.record_result("updating process incidents", result.err().map(|error| error.to_string()));
            }
        };
        run_as_leader(&self.store, &LeaseName::ProcessIncidents.to_string(), &stop, work).await;
    }

    async fn update_incidents(
        &self,
        lease: &Lease,
        incidents: &mut IncidentManager,
        trials: &mut Trials,
    ) -> Result<()> {
        let tick = Tick { now: Timestamp::now(), elapsed: POLL_INTERVAL };
        let silences = list_active_silences(&self.store, &self.config.get(), tick.now).await?;
        let clusters = self.reports.list_cluster_statuses();
        let mut evaluations = BTreeMap::new();
        let mut group_incidents = BTreeMap::new();
        let processes = self.store.list_processes(0, MAX_PROCESSES).await?;
        let config = self.config.get();
        let rule_set = self.rules.load_rule_set().await;
        let trial_context = TrialContext { store: &self.store, config: &config, rule_set: &rule_set };
        trials.observe_processes(&trial_context, &self.reports.list_reports(), &processes, tick).await?;
        for stored in &processes {
            let process = &stored.process;
            let key = build_incident_key(process);
            if process.is_stopped {
                evaluations.insert(key, Evaluation::Withdrawn(CloseReason::ProcessStopped));
                continue;
            }
            let status = get_effective_status(stored, tick.now);
            let is_lost = status.state == SupervisorState::Lost;
            let is_alerting =
                status.severity.is_some() && find_process_silence_end(&silences, process, &clusters).is_none();
            // A supervisor with its own channels sends its own notifications, unless it is lost.
            let should_notify = is_alerting && (is_lost || !process.sends_notifications);
            let mut recipients = Recipients::default();
            if status.severity.is_some() {
                recipients = self.find_recipients(process).await;
            }
            if should_notify {
                group_incidents.insert(key.clone(), load_group_incidents(&self.store, &self.reports, &status).await?);
            } else if is_alerting && !process.has_escalation && recipients.targets.is_subset(&process.recipients) {
                // The group's incident omits the supervisor's recipients, so it notifies nobody and cannot escalate.
                recipients.clear_targets();
                recipients.has_external_targets = true;
            } else {
                recipients = recipients.into_muted();
            }
            let mut evaluation = status.evaluate_incident(recipients);
            if is_lost && let Evaluation::Firing(firing) = &mut evaluation {
                // The reports may be missing because this server was down, so wait for three more.
                firing.delay = process.report_interval.saturating_mul(3);
            }
            evaluations.insert(key, evaluation);
        }
        let apply_evaluations = |tracker: &mut IncidentTracker| {
            for (key, overlapping_incidents) in &group_incidents {
                if let Some(evaluation) = evaluations.get_mut(key) {
                    exclude_notified(evaluation, tracker.get(key), overlapping_incidents);
                }
            }
            let mut changes = tracker.apply_evaluations(evaluations, CloseReason::Forgotten, tick);
            changes.extend(trials.announce_changes(&trial_context, &processes, tracker, tick));
            changes
        };
        incidents.update_incidents(&self.notifications, lease, apply_evaluations).await?;
        trials.clear_announcements();
        Ok(())
    }

    /// Returns the recipients of the rules that match the groups of `process`, on every cluster that has those groups.
    async fn find_recipients(&self, process: &ProcessReport) -> Recipients {
        let rule_set = self.rules.load_rule_set().await;
        let config = self.config.get();
        let mut recipients = Recipients::default();
        for report in self.reports.list_reports() {
            for summary in process.groups.iter().filter_map(|name| Some(&report.find_group(name)?.summary)) {
                let matched_rules = rule_set.all.match_group(&report.name, &summary.name, &summary.topics);
                let rules = matched_rules.rules().iter().map(|rule| restrict_channels(&config, rule, &process.name));
                recipients.add_rules(&Vec::from_iter(rules));
            }
        }
        if process.groups.is_empty() {
            recipients.add_catch_all_settings(&rule_set.resolved, Subject::Processes.as_str());
        }
        recipients.with_fallback(&config.get_fallback_rule())
    }
}

/// Returns `rule` without the channels whose owners do not include `process_name`, and with its email channels
/// expanded. A report can list any group, but only a name within the reporter's scope.
fn restrict_channels(config: &Config, rule: &Rule, process_name: &str) -> Rule {
    let mut rule = rule.clone();
    for names in [&mut rule.notify, &mut rule.escalate_to] {
        names.retain(|name| config.can_report_to_channel(process_name, name));
    }
    config.expand_email_channels(rule)
}
