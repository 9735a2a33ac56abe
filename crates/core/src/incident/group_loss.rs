//! The `data_loss` incident of a consumer group. It accumulates the tracker's gaps until it is acknowledged.

use std::{sync::Arc, time::Duration};

use super::{
    Change, CloseReason, ClusterEvaluator, DataLoss, Detail, Evaluation, Firing, IncidentKey, IncidentKind,
    IncidentTracker, LossTotals, Severity,
};
use crate::{
    Tick,
    loss_totals::MAX_LISTED_GAPS,
    report::{ClusterReport, GroupSummary},
    rules::{DEFAULT_REMINDER_INTERVAL, MatchedRules},
};

impl ClusterEvaluator<'_> {
    /// Opens or updates the incident `key` with the gaps in `summary` that no incident covers yet.
    pub(super) fn evaluate_data_loss(
        &self,
        incident_tracker: &mut IncidentTracker,
        key: &IncidentKey,
        summary: &GroupSummary,
        matched_rules: &MatchedRules,
        tick: Tick,
    ) -> Option<Change> {
        let totals = summary.loss.totals;
        let open_loss = get_open_loss(incident_tracker, key).cloned();
        if totals.is_empty() && open_loss.is_none() {
            return None;
        }
        // A route reports its own gaps.
        if matched_rules.is_ignored()
            || (incident_tracker.overlaps.route_groups.contains(&summary.name) && open_loss.is_none())
        {
            incident_tracker.state.closed_losses.insert(summary.name.clone(), totals);
            return incident_tracker.apply_evaluation(key, Evaluation::Withdrawn(CloseReason::Ignored), tick);
        }
        let closed_totals = incident_tracker.state.closed_losses.get(&summary.name).copied().unwrap_or_default();
        let mut loss = open_loss.unwrap_or(DataLoss { cumulative_totals: closed_totals, ..DataLoss::default() });
        let new_totals = totals.subtract(loss.cumulative_totals);
        if !new_totals.is_empty() {
            let new_gaps = summary.loss.gaps.iter().take(new_totals.gap_count as usize);
            loss.gaps = new_gaps.chain(&loss.gaps).take(MAX_LISTED_GAPS).cloned().collect();
            loss.totals = loss.totals.merge(new_totals);
            loss.cumulative_totals = totals;
        }
        if loss.totals.is_empty() {
            return None;
        }
        let reminder_interval = if summary.is_abandoned && !matched_rules.is_monitored() {
            Duration::ZERO
        } else {
            matched_rules.get_setting(|rule| rule.reminder_interval).unwrap_or(DEFAULT_REMINDER_INTERVAL)
        };
        // Retention deletes a segment every few minutes, so new gaps are stored, and only reminders notify of them.
        let firing = Firing {
            delay: Duration::ZERO,
            severity: Severity::Critical,
            detail: Arc::new(Detail::DataLoss(loss)),
            recipients: matched_rules.get_recipients(self.fallback_rule),
            reminder_interval,
        };
        let change = incident_tracker.apply_evaluation(key, Evaluation::Firing(firing), tick);
        if change.is_none() && !new_totals.is_empty() {
            incident_tracker.get(key).map(Change::from_update)
        } else {
            change
        }
    }
}

fn get_open_loss<'a>(incident_tracker: &'a IncidentTracker, key: &IncidentKey) -> Option<&'a DataLoss> {
    match &*incident_tracker.get(key)?.detail {
        Detail::DataLoss(loss) => Some(loss),
        _ => None,
    }
}

impl IncidentTracker {
    /// Closes the acknowledged `data_loss` incidents. The others stay open even if their group is deleted.
    pub(super) fn close_acknowledged_losses(&mut self, report: &ClusterReport, tick: Tick) -> Vec<Change> {
        let keys = Vec::from_iter(self.keys().filter(|key| key.kind == IncidentKind::DataLoss).cloned());
        let mut changes = Vec::new();
        for key in keys {
            let (Some(name), Some(loss)) = (&key.group, get_open_loss(self, &key).cloned()) else { continue };
            if self.get(&key).is_some_and(|incident| self.acknowledged_ids.contains(&incident.id)) {
                self.state.closed_losses.insert(name.clone(), loss.cumulative_totals);
                changes.extend(self.close_acknowledged(&key, tick));
            } else if report.find_group(name).is_none()
                && !loss.cumulative_totals.is_empty()
                && let Some(incident) = self.get_mut(&key)
            {
                // The totals of a later group with this name start at zero.
                let detail = Detail::DataLoss(DataLoss { cumulative_totals: LossTotals::default(), ..loss });
                incident.detail = Arc::new(detail);
                changes.push(Change::from_update(incident));
            }
        }
        self.state.closed_losses.retain(|name, closed_totals| {
            let Some(totals) = report.find_group(name).map(|group| group.summary.loss.totals) else { return false };
            if totals.gap_count < closed_totals.gap_count {
                *closed_totals = totals;
            }
            true
        });
        changes
    }
}
