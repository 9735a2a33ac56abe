//! Loads what other tasks have reported about a group, so that one failure causes one notification.

use std::collections::BTreeMap;

use mqwarden_alerting::process::build_incident_key;
use mqwarden_brokers::subscribe::Subscription;
use mqwarden_config::Config;
use mqwarden_core::{
    incident::{Incident, Overlaps, Subject, find_stalled_group},
    records::IncidentFilter,
    report::ClusterReport,
    restart::{SupervisorState, SupervisorStatus},
    verdict::Verdict,
};
use mqwarden_store::{Result, Store};

use crate::state::{MAX_PROCESSES, ReportCache, get_effective_status};

/// The number of a group's latest incidents that are searched for its stall.
const MAX_GROUP_INCIDENTS: u64 = 10;

/// Returns the routes and the supervised processes that consume the groups in `report`.
pub async fn load_overlaps(store: &Store, config: &Config, report: &ClusterReport) -> Result<Overlaps> {
    let mut overlaps = Overlaps::default();
    for route in config.routes.values().filter(|route| route.cluster.name == report.name) {
        if let Subscription::Topic { group, .. } = &route.subscription {
            overlaps.route_groups.insert(group.as_str().into());
        }
    }
    if report.groups.iter().all(|group| group.summary.verdict == Verdict::Ok && group.summary.violations.is_empty()) {
        return Ok(overlaps);
    }
    let mut stored_processes = store.list_processes(0, MAX_PROCESSES).await?;
    stored_processes.retain(|stored| {
        !stored.process.is_stopped && get_effective_status(stored, report.scanned_at).state != SupervisorState::Lost
    });
    let has_failing_process = stored_processes.iter().any(|stored| stored.process.status.severity.is_some());
    let incidents = if has_failing_process {
        store.list_open_incidents(Subject::Processes.as_str(), None).await?
    } else {
        Vec::new()
    };
    let incidents_by_key = BTreeMap::from_iter(incidents.iter().map(|incident| (&incident.key, incident)));
    for stored in &stored_processes {
        overlaps.add_process(&stored.process, incidents_by_key.get(&build_incident_key(&stored.process)).copied());
    }
    Ok(overlaps)
}

/// Returns the latest incidents of the group whose stall `status` reports, on every cluster that has the group.
pub async fn load_group_incidents(
    store: &Store,
    reports: &ReportCache,
    status: &SupervisorStatus,
) -> Result<Vec<Incident>> {
    let mut incidents = Vec::new();
    let Some(group) = find_stalled_group(status) else { return Ok(incidents) };
    for report in reports.list_reports() {
        if report.find_group(group).is_some() {
            let filter = IncidentFilter { open_only: false, group: Some((&report.name, group)) };
            let stored_incidents = store.list_incidents(&filter, 0, MAX_GROUP_INCIDENTS).await?;
            incidents.extend(stored_incidents.into_iter().map(|stored| stored.incident));
        }
    }
    Ok(incidents)
}
