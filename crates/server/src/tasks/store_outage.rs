//! Sends notifications while the store is unavailable. The incident is kept in an in-memory store, so that the usual
//! incident and delivery code handles it. Every instance runs this task, because no lease can be acquired.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use mqwarden_alerting::{IncidentManager, NotificationQueue, drain::drain_continuously, repost::Reposter};
use mqwarden_config::Config;
use mqwarden_core::{
    Tick,
    incident::{
        Detail, Evaluation, Firing, IncidentKey, IncidentKind, IncidentTracker, Severity, Silence, Subject,
        resolve_active_silences,
    },
    rules::{DEFAULT_REMINDER_INTERVAL, Recipients},
};
use mqwarden_process::get_host_name;
use mqwarden_store::{LeaseName, Store};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::store_probe::PROBE_INTERVAL;
use crate::state::{ConfigHandle, ReportCache, RuleCache, StoreHealth};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A shorter outage is usually a restart or a failover of the database.
const MIN_OUTAGE_DURATION: Duration = Duration::from_secs(15);
/// The minimum interval between notifications that list newly stalled groups.
const MIN_UPDATE_INTERVAL: Duration = Duration::from_mins(1);
const RETRY_DELAY: Duration = Duration::from_mins(1);
/// After the incident has closed, unsent notifications are discarded once the last group list is this old.
const DRAIN_TIMEOUT: Duration = Duration::from_hours(1);
const MAX_LISTED_GROUPS: usize = 200;

pub struct StoreOutageTask {
    pub store_health: StoreHealth,
    pub config: ConfigHandle,
    pub reports: ReportCache,
    pub rules: RuleCache,
}

impl StoreOutageTask {
    pub async fn run(self, stop: CancellationToken) {
        stop.run_until_cancelled(self.report_outages()).await;
    }

    async fn report_outages(&self) {
        loop {
            self.store_health.wait_for_outage().await;
            if let Err(error) = self.report_outage().await {
                tracing::error!(%error, "sending notifications about the store outage failed");
                sleep(RETRY_DELAY).await;
            }
        }
    }

    /// Returns when the outage has ended and its notifications are sent.
    async fn report_outage(&self) -> mqwarden_store::Result<()> {
        let config = self.config.get();
        let notifications = NotificationQueue::with_destination_queues(Store::in_memory().await?, &config);
        let stop = CancellationToken::new();
        tokio::select! {
            result = self.track_incident(&notifications, &config) => result,
            () = drain_continuously(&notifications, &config, &stop) => Ok(()),
        }
    }

    async fn track_incident(&self, notifications: &NotificationQueue, config: &Config) -> mqwarden_store::Result<()> {
        let subject = get_instance_subject();
        let mut recipients = build_instance_recipients(config, &self.rules);
        // Nobody can acknowledge an incident while the store is unavailable.
        recipients.escalation = None;
        let key = IncidentKey { subject: subject.clone(), group: None, kind: IncidentKind::Outage };
        let lease = notifications.store.force_acquire_lease(&LeaseName::StoreOutage.to_string()).await?;
        let mut incidents = IncidentManager::new(subject, |_| true);
        let mut reposter = Reposter::new(config);
        let mut listed_groups = BTreeSet::new();
        let mut listed_at = Instant::now();
        let mut last_poll_at = Instant::now();
        loop {
            let tick = Tick { now: Timestamp::now(), elapsed: last_poll_at.elapsed() };
            last_poll_at = Instant::now();
            let error = self.store_health.get_error();
            let is_unavailable = error.is_some();
            let stalled_groups = self.list_stalled_groups(&resolve_active_silences(&config.maintenance, tick.now));
            let first_groups = stalled_groups.iter().take(MAX_LISTED_GROUPS).cloned().collect();
            let detail = Arc::new(Detail::Store { error, stalled_groups: first_groups });
            let evaluation = build_evaluation(is_unavailable, detail.clone(), &recipients);
            let apply_evaluation = |tracker: &mut IncidentTracker| {
                let is_open = tracker.get(&key).is_some();
                let has_new_stall = is_unavailable && !stalled_groups.is_subset(&listed_groups);
                let is_update_due = is_open && has_new_stall && listed_at.elapsed() >= MIN_UPDATE_INTERVAL;
                if is_update_due || !is_open {
                    listed_groups = stalled_groups;
                    listed_at = Instant::now();
                }
                let update_recipients = is_update_due.then_some(&recipients);
                let mut changes =
                    Vec::from_iter(tracker.record_event(&key, evaluation, detail, update_recipients, tick));
                changes.extend(reposter.collect_due_reminders(tracker));
                changes
            };
            incidents.update_incidents(notifications, &lease, apply_evaluation).await?;
            if incidents.is_idle()
                && (notifications.count_pending(None).await? == 0 || listed_at.elapsed() > DRAIN_TIMEOUT)
            {
                return Ok(());
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Returns `cluster / group` for each stalled group that none of the active `silences` covers. Their own incidents
    /// cannot be stored during the outage.
    fn list_stalled_groups(&self, silences: &[Silence]) -> BTreeSet<String> {
        let rule_set = self.rules.get_cached_rule_set();
        let mut names = BTreeSet::new();
        for report in self.reports.list_reports() {
            let summaries = report.groups.iter().map(|group| &group.summary);
            for summary in summaries.filter(|summary| summary.verdict.is_stalled_or_offline()) {
                let matched_rules = rule_set.resolved.match_group(&report.name, &summary.name, &summary.topics);
                let group = Some(summary.name.clone());
                let key = IncidentKey { subject: report.get_subject(), group, kind: IncidentKind::Consumption };
                let is_exempt = matched_rules.is_ignored() || silences.iter().any(|silence| silence.matches(&key));
                if summary.has_active_stall(matched_rules.is_monitored()) && !is_exempt {
                    names.insert(format!("{} / {}", report.name, summary.name));
                }
            }
        }
        names
    }
}

/// Returns the subject of the incidents about this instance.
pub(super) fn get_instance_subject() -> Subject {
    Subject::Cluster(format!("mqwarden@{}", get_host_name()).into())
}

/// Returns the recipients of the incidents about this instance: the top-level `notify`, or else those of every rule.
pub(super) fn build_instance_recipients(config: &Config, rules: &RuleCache) -> Recipients {
    let rule_set = rules.get_cached_rule_set();
    let mut recipients =
        Recipients::from_rules([&config.get_fallback_rule()]).with_fallback_rules(rule_set.resolved.as_slice());
    recipients.add_catch_all_settings(&rule_set.resolved, get_instance_subject().as_str());
    recipients
}

fn build_evaluation(is_unavailable: bool, detail: Arc<Detail>, recipients: &Recipients) -> Evaluation {
    if !is_unavailable {
        return Evaluation::Clear { delay: PROBE_INTERVAL * 2, detail };
    }
    Evaluation::Firing(Firing {
        delay: MIN_OUTAGE_DURATION,
        severity: Severity::Critical,
        detail,
        recipients: recipients.clone(),
        reminder_interval: DEFAULT_REMINDER_INTERVAL,
    })
}
