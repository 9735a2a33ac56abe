//! The product's tracker and incidents, called in the order in which the engine calls them.

use std::time::Duration;

use mqwarden_core::{
    Tick,
    incident::{Change, ClusterEvaluator, Incident, IncidentTracker},
    report::ClusterReport,
    rules::{Rule, Rules},
    snapshot::{BrokerKind, Snapshot},
    track::{MessageRef, ProbeRead, ProbeResult, Tracker},
};
use serde::{Serialize, de::DeserializeOwned};

pub const CLUSTER_NAME: &str = "trade";

/// Returns `value` as a new process would load it.
pub fn reload<T: Serialize + DeserializeOwned>(value: &T) -> T {
    let text = serde_json::to_string(value).expect("stored state can be serialized");
    serde_json::from_str(&text).expect("stored state can be loaded")
}

/// Returns an `IncidentTracker` that has only the stored incidents of `incident_tracker`.
pub fn reload_incidents(incident_tracker: &IncidentTracker) -> IncidentTracker {
    let mut reloaded = IncidentTracker::default();
    reloaded.restore_incidents(incident_tracker.iter_open().map(reload::<Incident>).collect());
    reloaded
}

pub fn build_report(
    tracker: &mut Tracker,
    broker_kind: BrokerKind,
    mut snapshot: Snapshot,
    rules: &Rules,
    tick: Tick,
) -> ClusterReport {
    rules.iter_expected_groups(CLUSTER_NAME, true).for_each(|group| tracker.expect_group(group));
    tracker.prepare_snapshot(&mut snapshot, tick);
    for probe in tracker.get_pending_probes() {
        let first = MessageRef { offset: probe.from, time: Some(tick.now), ..MessageRef::default() };
        let answer = ProbeResult::Read(ProbeRead {
            reached_offset: probe.from + 1,
            deliverable_count: 1,
            first_message: Some(first),
        });
        tracker.record_probe_result(probe, answer);
    }
    ClusterReport {
        name: CLUSTER_NAME.into(),
        kind: broker_kind,
        scanned_at: tick.now,
        scan_duration: Duration::ZERO,
        error: snapshot.errors.first().cloned(),
        brokers: std::mem::take(&mut snapshot.brokers),
        dead_letters: Default::default(),
        groups: tracker.observe_snapshot(CLUSTER_NAME, snapshot, rules, tick),
    }
}

pub fn build_fallback_rule() -> Rule {
    Rule { notify: vec!["ops".into()], ..Rule::default() }
}

/// The state of `serve` for one cluster.
#[derive(Default)]
pub struct Server {
    pub tracker: Tracker,
    pub incident_tracker: IncidentTracker,
    pub has_scanned: bool,
}

impl Server {
    pub fn update_incidents(
        &mut self,
        report: &ClusterReport,
        rules: &Rules,
        scan_interval: Duration,
        tick: Tick,
    ) -> Vec<Change> {
        let watch = ClusterEvaluator { rules, fallback_rule: &build_fallback_rule(), scan_interval };
        watch.evaluate_report(&mut self.incident_tracker, report, tick)
    }

    /// Returns a new server that starts from the persisted state of `self`.
    pub fn create_successor(&self) -> Self {
        let mut incident_tracker = reload_incidents(&self.incident_tracker);
        incident_tracker.state = reload(&self.incident_tracker.state);
        Self { tracker: reload(&self.tracker), incident_tracker, has_scanned: false }
    }

    /// Loads the incidents of `other`, which are committed before the rest of the state is saved.
    pub fn load_incidents(&mut self, other: &Self) {
        self.incident_tracker.restore_incidents(other.incident_tracker.iter_open().map(reload::<Incident>).collect());
    }
}
