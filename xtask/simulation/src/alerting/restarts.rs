//! The product's restart policy for the first group, called as `supervise` or `on_stall` calls it.

use std::time::Duration;

use mqwarden_core::{
    Tick,
    incident::{Change, IncidentKey, IncidentKind, IncidentTracker, Subject},
    report::ClusterReport,
    restart::{self, DEFAULT_MAX_RESTARTS, RestartConstraints, RestartHistory, RestartInput, Restarter},
    rules::Recipients,
    track::Tracker,
};

use super::{
    monitor::{build_fallback_rule, reload, reload_incidents},
    scan::get_group_name,
    schedule::{RestartMode, Settings},
};

/// A supervisor of one replica, or the `on_stall` loop of the whole group.
pub struct RestartAgent {
    pub restarter: Restarter,
    pub incident_tracker: IncidentTracker,
    pub key: IncidentKey,
    /// The supervisor's local tracker, which is not persisted.
    pub tracker: Tracker,
    pub report: Option<ClusterReport>,
    pub child_started_at: Duration,
    /// Set while a supervisor waits to start a process that has exited.
    pub next_start_at: Option<Duration>,
    stall_after: Option<Duration>,
}

fn build_scene(report: Option<&ClusterReport>, stall_after: Option<Duration>) -> RestartInput<'_> {
    let Some(report) = report else { return RestartInput::default() };
    let groups = Vec::from_iter(report.find_group(get_group_name(0)).map(|group| (group, stall_after)));
    RestartInput { cluster: Some((report.kind, report.error.as_deref())), groups, has_heartbeat: false }
}

impl RestartAgent {
    pub fn new(settings: &Settings, replica_index: usize, memory: RestartHistory, now: Duration) -> Self {
        let policy = restart::RestartSettings {
            stall_after: settings.timing.stall_after,
            start_grace: settings.timing.start_grace,
            max_restarts: DEFAULT_MAX_RESTARTS,
            restarts_any_owner: settings.restart_mode == RestartMode::OnStall,
            ..restart::RestartSettings::default()
        };
        let name = format!("replica-{replica_index}");
        Self {
            restarter: Restarter::new(policy, memory),
            incident_tracker: IncidentTracker::default(),
            key: IncidentKey { subject: Subject::Processes, group: Some(name.into()), kind: IncidentKind::Restarts },
            tracker: Tracker::default(),
            report: None,
            child_started_at: now,
            next_start_at: None,
            stall_after: settings.timing.stall_after,
        }
    }

    /// Returns a new agent that starts from the persisted state of `self`.
    pub fn create_successor(&self, settings: &Settings, replica_index: usize, now: Duration) -> Self {
        let memory = reload(&self.restarter.history);
        Self {
            incident_tracker: reload_incidents(&self.incident_tracker),
            ..Self::new(settings, replica_index, memory, now)
        }
    }

    /// Returns the reason to restart now, if there is one.
    pub fn observe_report(
        &mut self,
        report: ClusterReport,
        sockets: restart::ProcessSockets,
        tick: Tick,
    ) -> Option<restart::RestartCause> {
        self.report = Some(report);
        let scene = build_scene(self.report.as_ref(), self.stall_after);
        if self.next_start_at.is_some() {
            self.restarter.observe_stopped(&scene, tick);
            return None;
        }
        self.restarter.observe_scan(&scene, || sockets, tick);
        self.restarter.decide_restart(RestartConstraints::default()).cloned()
    }

    pub fn record_restart(&mut self, cause: restart::RestartCause, tick: Tick) {
        self.restarter.record_restart(cause, &build_scene(self.report.as_ref(), self.stall_after), tick.now);
    }

    pub fn update_incident(&mut self, tick: Tick) -> Option<Change> {
        let mut audience = Recipients::default();
        audience.add_rule(&build_fallback_rule());
        let evaluation = self.restarter.get_status(RestartConstraints::default()).evaluate_incident(audience);
        self.incident_tracker.apply_evaluation(&self.key, evaluation, tick)
    }
}
