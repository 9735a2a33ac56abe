//! Every stall and loss is notified, a healthy group has no incident, and an incident closes only for a valid reason.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Result, bail, ensure};
use mqwarden_core::{
    incident::{Change, CloseReason, Detail, Incident, IncidentKey, IncidentKind, IncidentTracker},
    report::GroupSummary,
    rules::MatchedRules,
    snapshot::{PartitionId, PartitionRole},
    verdict::{ThresholdViolation, VerdictReason},
};

use super::{NotificationChecker, StallTimer};
use crate::alerting::{
    monitor::{CLUSTER_NAME, build_fallback_rule},
    scan::{GroupFacts, Scan, get_group_name},
    schedule::ScanFault,
};

/// A deleted commit is notified within this many consecutive fault-free scans, which rule out a late commit.
const LOSS_CONFIRMATION_SCAN_COUNT: u32 = 4;

/// The preconditions for resolving a group's open incident.
#[derive(Default)]
struct RequiredEvidence {
    /// For each partition that the incident has reported as stuck, its consumed count at that scan.
    stuck_counts: BTreeMap<Arc<PartitionId>, u64>,
    /// For each prefetch that the incident has reported as stuck, the start of that wait.
    prefetch_wait_starts: BTreeMap<Arc<PartitionId>, Option<Duration>>,
    /// The `max_lag` that was exceeded at the last scan at which the incident fired, until the lag is within the limit.
    max_lag: Option<u64>,
}

/// Checks the server's incidents about one group.
pub struct IncidentChecker {
    group_index: usize,
    scan_interval: Duration,
    stall_timer: StallTimer,
    required_evidence: RequiredEvidence,
    last_detail: Option<Arc<Detail>>,
    /// The number of consecutive fault-free scans that have shown a commit below the start of its log.
    deleted_commit_scan_count: u32,
    /// A loss while a rule ignores the group is never notified.
    was_ignored: bool,
    /// The group's consumed count at the first of the consecutive scans that have listed it without members.
    unattended_consumed_count: Option<u64>,
    /// `unattended_consumed_count` before the last scan, which a restart may lose.
    previous_unattended_consumed_count: Option<u64>,
    /// A consumer has joined, committed and left between two such scans. The scans match those of an offset reset,
    /// so no observation can distinguish the two, and an offset reset must not resolve an incident.
    has_unobserved_consumer: bool,
    /// An event has occurred that can make messages wait for `stall_after`.
    pub may_stall: bool,
    pub has_lost_messages: bool,
    /// Retention followed a stale scan, so consumption since then cannot be distinguished from an offset jump.
    pub has_ambiguous_retention: bool,
    pub has_rule_change: bool,
}

impl IncidentChecker {
    pub fn new(group_index: usize, scan_interval: Duration) -> Self {
        Self {
            group_index,
            scan_interval,
            stall_timer: StallTimer::default(),
            required_evidence: RequiredEvidence::default(),
            last_detail: None,
            deleted_commit_scan_count: 0,
            was_ignored: false,
            unattended_consumed_count: None,
            previous_unattended_consumed_count: None,
            has_unobserved_consumer: false,
            may_stall: false,
            has_lost_messages: false,
            has_ambiguous_retention: false,
            has_rule_change: false,
        }
    }

    fn may_report_loss(&self) -> bool {
        self.has_lost_messages || self.has_ambiguous_retention
    }

    fn build_key(&self, kind: IncidentKind) -> IncidentKey {
        IncidentKey { subject: CLUSTER_NAME.into(), group: Some(get_group_name(self.group_index).into()), kind }
    }

    /// The server restarts, and may have lost its last scan.
    pub fn record_server_restart(&mut self, incident_tracker: &IncidentTracker) {
        self.deleted_commit_scan_count = 0;
        self.unattended_consumed_count = self.previous_unattended_consumed_count.or(self.unattended_consumed_count);
        let timer = &mut self.stall_timer;
        timer.is_running = false;
        timer.observed_duration = timer.observed_duration.saturating_sub(self.scan_interval);
        self.last_detail =
            incident_tracker.get(&self.build_key(IncidentKind::Consumption)).map(|incident| incident.detail.clone());
    }

    pub fn check_change(&mut self, change: &Change, scan: &Scan) -> Result<()> {
        let Some(incident) = &change.incident else { return Ok(()) };
        let name = get_group_name(self.group_index);
        match incident.key.kind {
            IncidentKind::DataLoss => {
                ensure!(self.may_report_loss(), "{name} has lost nothing, and has a data-loss incident");
                let is_ignored = incident.close_reason == Some(CloseReason::Ignored) && self.has_rule_change;
                ensure!(incident.closed_at.is_none() || is_ignored, "the loss of {name} closes unacknowledged");
            }
            IncidentKind::Consumption if incident.closed_at.is_some() => self.check_close(incident, scan)?,
            IncidentKind::Consumption => {}
            kind => bail!("{name} has an incident of kind {kind:?}, which no schedule causes"),
        }
        Ok(())
    }

    fn check_close(&mut self, incident: &Incident, scan: &Scan) -> Result<()> {
        let name = get_group_name(self.group_index);
        let required_evidence = std::mem::take(&mut self.required_evidence);
        let is_true = match incident.close_reason {
            Some(CloseReason::Recovered) => {
                let is_visible = matches!(scan.fault, None | Some(ScanFault::Stale));
                ensure!(is_visible, "{name} is resolved by a scan with the fault {:?}", scan.fault);
                return required_evidence.check_recovery(name, &scan.groups[self.group_index]);
            }
            Some(CloseReason::RuleRemoved | CloseReason::RuleChanged | CloseReason::Ignored) => self.has_rule_change,
            Some(CloseReason::BacklogRemoved) if self.has_unobserved_consumer => true,
            Some(CloseReason::MessagesLost | CloseReason::BacklogRemoved) => self.may_report_loss(),
            // This reason does not imply recovery. If the stall continues, `check_incidents` requires a new incident.
            Some(CloseReason::NoProgressSeen) => true,
            _ => false,
        };
        ensure!(is_true, "the incident of {name} closes as {:?}, which has not happened", incident.close_reason);
        Ok(())
    }

    /// `facts` must come from a scan that lists the group.
    fn record_attendance(&mut self, facts: &GroupFacts, has_incident: bool) {
        self.previous_unattended_consumed_count = self.unattended_consumed_count;
        if facts.sessions.is_empty() {
            // RabbitMQ counts acknowledgements, which no offset reset can imitate.
            let log_partitions = facts.partitions.iter().filter(|partition| partition.partition_id.index.is_some());
            let consumed_count = log_partitions.map(|partition| partition.consumed_count).sum();
            self.has_unobserved_consumer |=
                consumed_count > *self.unattended_consumed_count.get_or_insert(consumed_count);
        } else {
            self.unattended_consumed_count = None;
            self.has_unobserved_consumer &= has_incident;
        }
    }

    /// Checks the state of the incidents after `scan`.
    pub fn check_incidents(
        &mut self,
        incident_tracker: &IncidentTracker,
        notifications: &NotificationChecker,
        matched_rules: &MatchedRules,
        scan: &Scan,
    ) -> Result<()> {
        let name = get_group_name(self.group_index);
        let facts = &scan.groups[self.group_index];
        let incident = incident_tracker.get(&self.build_key(IncidentKind::Consumption));
        let last_detail = std::mem::replace(&mut self.last_detail, incident.map(|incident| incident.detail.clone()));
        // An incident gets a new detail at each scan at which it fires.
        if let Some(incident) = incident
            && last_detail.is_none_or(|detail| !Arc::ptr_eq(&detail, &incident.detail))
            && let Detail::Group { summary, .. } = &*incident.detail
        {
            let is_stuck = matches!(summary.reasons.first(), Some(VerdictReason::Stall(_)));
            ensure!(self.may_stall || !is_stuck, "{name} is healthy, and is announced as stalled");
            self.required_evidence.record_firing(summary, facts);
        }

        if !scan.snapshot.groups.is_empty() {
            self.record_attendance(facts, incident.is_some());
        }
        self.required_evidence.max_lag.take_if(|max_lag| facts.lag <= *max_lag);
        self.stall_timer.record_scan(scan, facts, self.scan_interval);
        self.was_ignored |= matched_rules.is_ignored();
        let shows_loss = facts.has_certain_loss && scan.fault.is_none() && !self.was_ignored;
        self.deleted_commit_scan_count = if shows_loss { self.deleted_commit_scan_count + 1 } else { 0 };
        if matched_rules.is_ignored() || scan.fault.is_some() {
            return Ok(());
        }
        let is_announced = |incident| {
            notifications.is_announced(incident, &matched_rules.get_recipients(&build_fallback_rule()).targets)
        };
        ensure!(
            !self.stall_timer.exceeds(matched_rules.get_stall_after()) || is_announced(incident),
            "{name} has been seen to be stalled for {:?}, and that is not announced",
            self.stall_timer.observed_duration
        );
        ensure!(
            self.deleted_commit_scan_count < LOSS_CONFIRMATION_SCAN_COUNT
                || is_announced(incident_tracker.get(&self.build_key(IncidentKind::DataLoss))),
            "retention has deleted unread messages of {name}, and that is not announced"
        );
        Ok(())
    }
}

impl RequiredEvidence {
    fn record_firing(&mut self, summary: &GroupSummary, facts: &GroupFacts) {
        self.max_lag = summary.violations.iter().find_map(|violation| match violation {
            ThresholdViolation::Lag { max, .. } => Some(*max),
            _ => None,
        });
        if let Some(VerdictReason::Stall(stuck)) = summary.reasons.first()
            && let Some(partition) = facts.find_partition(&stuck.partition_id)
        {
            if stuck.role == PartitionRole::Prefetch {
                self.prefetch_wait_starts.insert(stuck.partition_id.clone(), partition.waiting_since);
            } else {
                self.stuck_counts.insert(stuck.partition_id.clone(), partition.consumed_count);
            }
        }
    }

    fn check_recovery(&self, name: &str, facts: &GroupFacts) -> Result<()> {
        for partition in &facts.partitions {
            let partition_id = &partition.partition_id;
            let is_unmoved = self.stuck_counts.get(partition_id) == Some(&partition.consumed_count)
                || self.prefetch_wait_starts.get(partition_id) == Some(&partition.waiting_since);
            ensure!(!is_unmoved, "{name} is resolved, and nothing has been consumed from {partition_id:?}");
        }
        let lag = facts.lag;
        ensure!(self.max_lag.is_none_or(|max_lag| lag <= max_lag), "{name} is resolved with its lag still at {lag}");
        Ok(())
    }
}
