//! Maintains the `data_loss` incidents of routes from their stored offset gaps. `PipelineIncidentTask` calls it.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use mqwarden_alerting::{IncidentManager, NotificationQueue};
use mqwarden_core::{
    Name, Tick,
    incident::{Detail, GapLog, IncidentKey, IncidentKind, IncidentTracker, Subject},
    rules::DEFAULT_REMINDER_INTERVAL,
};
use mqwarden_relay::{PipelineKind, PipelineRegistry, format_route_key};
use mqwarden_store::{Lease, Result, Store};

use crate::state::{ConfigHandle, RuleCache};

pub struct DataLossIncidents<'a> {
    store: &'a Store,
    notifications: &'a NotificationQueue,
    lease: &'a Lease,
    incidents: IncidentManager,
    /// By route name. An entry is loaded again when the route's `gap_count` exceeds the entry's.
    gap_logs: BTreeMap<Name, GapLog>,
}

impl<'a> DataLossIncidents<'a> {
    pub fn new(store: &'a Store, notifications: &'a NotificationQueue, lease: &'a Lease) -> Self {
        let incidents = IncidentManager::new(Subject::Routes, |key| key.kind == IncidentKind::DataLoss);
        Self { store, notifications, lease, incidents, gap_logs: BTreeMap::new() }
    }

    pub async fn update_incidents(
        &mut self,
        pipelines: &PipelineRegistry,
        rules: &RuleCache,
        config: &ConfigHandle,
        elapsed: Duration,
    ) -> Result<()> {
        let tick = Tick { now: Timestamp::now(), elapsed };
        if !self.incidents.is_idle() {
            self.close_acknowledged_incidents(tick).await?;
        }
        self.refresh_gap_logs(pipelines).await?;

        let rule_set = rules.load_rule_set().await;
        let fallback_rule = config.get().get_fallback_rule();
        let match_route = |name: &Name| rule_set.resolved.match_group(Subject::Routes.as_str(), name, &[name]);
        let mut losses = Vec::new();
        for (name, gap_log) in &self.gap_logs {
            if let Some(loss) = gap_log.get_unacknowledged_loss().filter(|_| !match_route(name).is_ignored()) {
                losses.push((name, loss));
            }
        }
        if losses.is_empty() {
            return Ok(());
        }
        let report_losses = |tracker: &mut IncidentTracker| {
            let mut changes = Vec::new();
            for (name, loss) in losses {
                let key =
                    IncidentKey { subject: Subject::Routes, group: Some(name.clone()), kind: IncidentKind::DataLoss };
                // An incident that was just acknowledged must not be extended with gaps that were never reported.
                if tracker.get(&key).is_some_and(|incident| tracker.acknowledged_ids.contains(&incident.id)) {
                    continue;
                }
                let matched_rules = match_route(name);
                let recipients = matched_rules.get_recipients(&fallback_rule);
                let reminder_interval =
                    matched_rules.get_setting(|rule| rule.reminder_interval).unwrap_or(DEFAULT_REMINDER_INTERVAL);
                changes.extend(tracker.report_data_loss(&key, loss, &recipients, reminder_interval, tick));
            }
            changes
        };
        self.incidents.update_incidents(self.notifications, self.lease, report_losses).await
    }

    /// Includes the incidents of routes that are no longer in the config.
    async fn close_acknowledged_incidents(&mut self, tick: Tick) -> Result<()> {
        let mut acknowledged_incidents = Vec::new();
        let collect_acknowledged = |tracker: &mut IncidentTracker| {
            let incidents = tracker.iter_open().filter(|incident| tracker.acknowledged_ids.contains(&incident.id));
            acknowledged_incidents.extend(incidents.cloned());
            Vec::new()
        };
        self.incidents.update_incidents(self.notifications, self.lease, collect_acknowledged).await?;
        for incident in acknowledged_incidents {
            // Update the gap log first: a crash between the two writes then cannot reopen the incident.
            if let Some(route) = &incident.key.group
                && let Detail::DataLoss(loss) = &*incident.detail
            {
                self.gap_logs.remove(route);
                self.store.acknowledge_data_loss(&format_route_key(route), loss).await?;
            }
            let close_incident =
                |tracker: &mut IncidentTracker| Vec::from_iter(tracker.close_acknowledged(&incident.key, tick));
            self.incidents.update_incidents(self.notifications, self.lease, close_incident).await?;
        }
        Ok(())
    }

    async fn refresh_gap_logs(&mut self, pipelines: &PipelineRegistry) -> Result<()> {
        for route in pipelines.list_pipelines(PipelineKind::Route) {
            let cached_gap_count = self.gap_logs.get(&route.name).map_or(0, |gap_log| gap_log.totals.gap_count);
            if route.get_status().loss.gap_count > cached_gap_count {
                self.gap_logs.insert(route.name.clone(), route.get_gap_log().await?);
            }
        }
        Ok(())
    }
}
