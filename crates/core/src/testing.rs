//! Builders and a simulated clock for this crate's tests.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use proptest::test_runner::{Config, RngSeed};

use crate::{
    Tick,
    dead_letter_source::{DeadLetterLedger, DeadLetterReport},
    glob::Glob,
    incident::{ClusterEvaluator, Event, IncidentTracker, Notification},
    report::{ClusterReport, GroupSummary},
    rules::{Recipient, Rule, Rules},
    snapshot::*,
    track::{MessageRef, Probe, ProbeRead, ProbeResult, Tracker},
};

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn build_proptest_config() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn build_rule(groups: &str) -> Rule {
    Rule { groups: vec![Glob::new(groups)], ..Rule::default() }
}

pub fn build_ops_rule() -> Rule {
    Rule { notify: vec!["ops".into()], ..Rule::default() }
}

pub fn build_partition(index: i32, committed: impl Into<Option<i64>>, end: i64) -> Partition {
    Partition {
        partition_id: Arc::new(PartitionId { topic: "orders".into(), broker: None, index: Some(index), topic_id: 0 }),
        role: PartitionRole::Main,
        owner: Some(Arc::new(Member { host: "10.0.0.7".into(), port: None, client_id: "c".into() })),
        position: Position::Offsets(Offsets {
            committed: committed.into(),
            start: 0,
            stable: end,
            end,
            density: OffsetDensity::Sparse,
        }),
    }
}

pub fn build_group(consumer_count: u32, partitions: impl IntoIterator<Item = Partition>) -> Group {
    Group {
        name: "billing".into(),
        consumer_count: Some(consumer_count),
        partitions: Vec::from_iter(partitions),
        ..Group::default()
    }
}

/// One cluster under `serve`, scanned every ten seconds.
pub struct TestHarness {
    pub tracker: Tracker,
    pub incident_tracker: IncidentTracker,
    pub rules: Rules,
    pub broker_kind: BrokerKind,
    pub ledger: DeadLetterLedger,
    pub now: Timestamp,
    pub notifications: Vec<(Recipient, Notification)>,
    pub probe_count: usize,
    pub report: Option<ClusterReport>,
    pub respond_to_probe: fn(&Probe, Timestamp) -> ProbeResult,
}

impl TestHarness {
    pub fn new(rules: impl IntoIterator<Item = Rule>) -> Self {
        Self {
            tracker: Tracker::default(),
            incident_tracker: IncidentTracker::default(),
            rules: Rules::new(Vec::from_iter(rules)),
            broker_kind: BrokerKind::Kafka,
            ledger: DeadLetterLedger::default(),
            now: Timestamp::from_second(1_800_000_000).unwrap(),
            notifications: Vec::new(),
            probe_count: 0,
            report: None,
            respond_to_probe: |probe, now| {
                let first_message = MessageRef { offset: probe.from, time: Some(now), ..MessageRef::default() };
                ProbeResult::Read(ProbeRead {
                    reached_offset: probe.from + 1,
                    deliverable_count: 1,
                    first_message: Some(first_message),
                })
            },
        }
    }

    pub fn scan_snapshot(&mut self, mut snapshot: Snapshot) -> Vec<GroupSummary> {
        self.now += secs(10);
        let tick = Tick { now: self.now, elapsed: secs(10) };
        self.tracker.prepare_snapshot(&mut snapshot, tick);
        for probe in self.tracker.get_pending_probes() {
            self.probe_count += 1;
            let response = (self.respond_to_probe)(&probe, self.now);
            self.tracker.record_probe_result(probe, response);
        }
        let listing = snapshot.dead_letters.take();
        let mut report = ClusterReport {
            name: "trade".into(),
            kind: self.broker_kind,
            scanned_at: self.now,
            scan_duration: Duration::ZERO,
            error: snapshot.errors.first().cloned(),
            brokers: Vec::new(),
            dead_letters: DeadLetterReport::default(),
            groups: self.tracker.observe_snapshot("trade", snapshot, &self.rules, tick),
        };
        report.dead_letters = self.tracker.dead_letters.observe_listing(listing, &report, &self.rules, tick);
        report.dead_letters.apply_ledger(&self.ledger);
        let evaluator =
            ClusterEvaluator { rules: &self.rules, fallback_rule: &build_ops_rule(), scan_interval: secs(10) };
        self.notifications.extend(
            evaluator
                .evaluate_report(&mut self.incident_tracker, &report, tick)
                .into_iter()
                .flat_map(|change| change.notifications),
        );
        self.report.insert(report).groups.iter().map(|group| group.summary.clone()).collect()
    }

    pub fn scan_group(&mut self, group: Group) -> GroupSummary {
        self.scan_snapshot(Snapshot { groups: vec![group], ..Snapshot::default() }).remove(0)
    }

    /// Scans `group` every ten seconds for `seconds`, and returns the last summary.
    pub fn scan_repeatedly(&mut self, seconds: u64, group: Group) -> GroupSummary {
        (0..seconds / 10).map(|_| self.scan_group(group.clone())).last().unwrap()
    }

    pub fn simulate_outage(&mut self, seconds: u64) -> Vec<GroupSummary> {
        let build_failed_snapshot = || Snapshot { errors: vec!["connection refused".into()], ..Snapshot::default() };
        (0..seconds / 10).map(|_| self.scan_snapshot(build_failed_snapshot())).last().unwrap()
    }

    /// Serializes and restores the persistent state, and discards the rest.
    pub fn simulate_restart(&mut self) {
        self.tracker = serde_json::from_str(&serde_json::to_string(&self.tracker).unwrap()).unwrap();
        let open_incidents = serde_json::to_string(&self.incident_tracker.iter_open().collect::<Vec<_>>()).unwrap();
        let state = serde_json::to_string(&self.incident_tracker.state).unwrap();
        self.incident_tracker = IncidentTracker::default();
        self.incident_tracker.state = serde_json::from_str(&state).unwrap();
        self.incident_tracker.restore_incidents(serde_json::from_str(&open_incidents).unwrap());
    }

    pub fn list_events(&self) -> Vec<Event> {
        self.notifications.iter().map(|(_, notification)| notification.event).collect()
    }
}
