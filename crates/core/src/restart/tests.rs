mod busy;
mod skip;

use std::sync::Arc;

use proptest::prelude::*;

use super::*;
use crate::{
    incident::{Evaluation, Severity},
    rules::{Recipients, Rule},
    snapshot::{Condition, Counter, Group, Member, Offsets, PartitionRole, Position},
    testing::{TestHarness, build_group, build_partition, build_proptest_config, build_rule, secs},
};

/// A supervised process, scanned every ten seconds.
struct SupervisorFixture {
    harness: TestHarness,
    restarter: Restarter,
    kind: BrokerKind,
    stall_after: Option<Duration>,
    constraints: RestartConstraints,
    has_heartbeat: bool,
    respond_to_check: fn(&DeliveryCheck) -> DeliveryCheckResult,
    channels: Vec<ChannelDeliveries>,
    /// The members at the first scan of a run may be dead. Otherwise the process joins as soon as it starts.
    has_predecessors: bool,
    process_sockets: ProcessSockets,
    elapsed_seconds: u64,
    /// The values of `elapsed_seconds` at each restart.
    restart_times: Vec<u64>,
}

fn build_member(client_id: &str) -> Arc<Member> {
    Arc::new(Member { host: "10.0.0.7".into(), port: None, client_id: client_id.into() })
}

/// Returns a group with one partition, which the member "c" owns.
fn build_billing_group(members: &[&str], committed: impl Into<Option<i64>>, end: i64) -> Group {
    let mut partition = build_partition(0, committed, end);
    partition.owner.take_if(|_| !members.contains(&"c"));
    Group {
        members: members.iter().map(|id| build_member(id)).collect(),
        ..build_group(members.len() as u32, [partition])
    }
}

fn with_condition(group: Group, condition: Condition) -> Group {
    Group { conditions: vec![condition], ..group }
}

impl SupervisorFixture {
    fn new(stall_after: Option<u64>, client_id: Option<&str>) -> Self {
        let stall_after = stall_after.map(secs);
        let settings = RestartSettings {
            client_id: client_id.map(Glob::new),
            stall_after,
            max_restarts: 3,
            ..RestartSettings::default()
        };
        Self {
            harness: TestHarness::new([Rule { stall_after, ..build_rule("*") }]),
            restarter: Restarter::new(settings, RestartHistory::default()),
            kind: BrokerKind::Kafka,
            stall_after,
            constraints: RestartConstraints::default(),
            has_heartbeat: false,
            respond_to_check: |_| DeliveryCheckResult::Delivered,
            channels: Vec::new(),
            has_predecessors: false,
            process_sockets: ProcessSockets::default(),
            elapsed_seconds: 0,
            restart_times: Vec::new(),
        }
    }

    /// Scans `group` for `seconds`. A `group` of `None` simulates a broker outage.
    fn run_scans(&mut self, seconds: u64, group: impl Into<Option<Group>>) -> SupervisorStatus {
        let group = group.into();
        for _ in 0..seconds / 10 {
            group
                .clone()
                .map(|group| self.harness.scan_group(group))
                .or_else(|| self.harness.simulate_outage(10).pop());
            let report = self.harness.report.as_ref().unwrap();
            let now = self.harness.now;
            let groups = report.groups.iter().map(|group| (group, self.stall_after)).collect();
            let input = RestartInput {
                cluster: Some((self.kind, report.error.as_deref())),
                groups,
                has_heartbeat: self.has_heartbeat,
            };
            self.restarter.run.has_complete_scan |= !self.has_predecessors;
            let checks = self.restarter.list_delivery_checks().into_iter();
            let deliveries = DeliveryObservations {
                check_results: checks.map(|check| (check.clone(), (self.respond_to_check)(&check))).collect(),
                channels: self.channels.clone(),
                has_concurrent_heartbeat: false,
            };
            let tick = Tick { now, elapsed: secs(10) };
            self.restarter.observe_deliveries(&input, &deliveries, || self.process_sockets.clone(), tick);
            self.elapsed_seconds += 10;
            if let Some(cause) = self.restarter.decide_restart(self.constraints).cloned() {
                self.restarter.record_restart(cause, &input, now);
                self.restart_times.push(self.elapsed_seconds);
            }
        }
        self.restarter.get_status(self.constraints)
    }

    fn expect_suppression(&mut self, seconds: u64, group: impl Into<Option<Group>>) -> SuppressionReason {
        let status = self.run_scans(seconds, group);
        assert_eq!((&self.restart_times[..], status.severity), (&[][..], Some(Severity::Warning)), "{status:?}");
        let SupervisorState::Suppressed { suppression, .. } = status.state else { panic!("{status:?}") };
        suppression
    }
}

#[test]
fn stall_after_long_idle_period_is_restarted_and_progress_resolves_it() {
    let mut fixture = SupervisorFixture::new(Some(300), None);
    assert_eq!(fixture.run_scans(36_000, build_billing_group(&["c"], 5, 5)).state, SupervisorState::Running);
    assert_eq!(fixture.run_scans(310, build_billing_group(&["c"], 5, 6)).state.as_str(), "restarted");
    assert_eq!(fixture.restart_times, [36_310]);
    let status = fixture.run_scans(30, build_billing_group(&["c"], 6, 6));
    assert_eq!((status.state.as_str(), status.remaining_restart_count), ("recovered", 3));
    assert_eq!(fixture.run_scans(600, build_billing_group(&["c"], 6, 6)).state, SupervisorState::Running);
}

#[test]
fn default_alerts_at_ten_minutes_and_restarts_at_broker_timeout() {
    for (kind, minutes) in [(BrokerKind::Kafka, 10), (BrokerKind::RocketMq, 20), (BrokerKind::RabbitMq, 35)] {
        let mut fixture = SupervisorFixture { kind, ..SupervisorFixture::new(None, None) };
        assert_eq!(fixture.run_scans(600, build_billing_group(&["c"], 5, 6)).severity, None);
        assert!(fixture.run_scans(10, build_billing_group(&["c"], 5, 6)).severity.is_some());
        fixture.run_scans(minutes * 60 - 600, build_billing_group(&["c"], 5, 6));
        assert_eq!(fixture.restart_times, [minutes * 60 + 10]);
    }
}

#[test]
fn long_healthy_wait_doubles_timeout_and_is_persisted() {
    let mut fixture = SupervisorFixture::new(None, None);
    fixture.run_scans(20, build_billing_group(&["c"], 5, 5));
    fixture.run_scans(480, build_billing_group(&["c"], 5, 6));
    fixture.run_scans(10, build_billing_group(&["c"], 6, 6));
    let history = serde_json::from_str(&serde_json::to_string(&fixture.restarter.history).unwrap()).unwrap();
    fixture.restarter = Restarter::new(fixture.restarter.settings.clone(), history);
    let status = fixture.run_scans(900, build_billing_group(&["c"], 6, 7));
    assert!(
        matches!(status.state, SupervisorState::Waiting { restart_after, .. } if restart_after == secs(960)),
        "{status:?}"
    );
}

#[test]
fn wait_ended_by_remote_restart_is_not_recorded_as_healthy() {
    let mut fixture = SupervisorFixture::new(None, Some("d"));
    fixture.run_scans(3000, build_billing_group(&["c", "d"], 5, 6));
    fixture.run_scans(10, build_billing_group(&["d"], 5, 6));
    fixture.run_scans(10, build_billing_group(&["c", "d"], 6, 6));
    assert_eq!((fixture.restarter.history, fixture.restart_times), Default::default());
}

#[test]
fn new_owner_of_stalled_partition_gets_full_timeout() {
    for client_id in [Some("d"), None] {
        let mut fixture = SupervisorFixture {
            constraints: RestartConstraints { restart_slot: RestartSlot::Denied, ..RestartConstraints::default() },
            ..SupervisorFixture::new(Some(100), client_id)
        };
        fixture.run_scans(300, build_billing_group(&["c", "d"], 5, 6));
        let mut reassigned_group = build_billing_group(&["d"], 5, 6);
        reassigned_group.partitions[0].owner = Some(build_member("d"));
        fixture.run_scans(110, reassigned_group);
        assert_eq!(fixture.restart_times, [410]);
    }
}

#[test]
fn poison_message_exhausts_budget_with_backoff_and_is_reported() {
    let mut fixture = SupervisorFixture::new(Some(100), None);
    let status = fixture.run_scans(5000, build_billing_group(&["c"], 5, 6));
    assert_eq!(fixture.restart_times, [110, 220, 430]);
    let SupervisorState::BudgetExhausted(RestartCause::Stalled { stall, .. }) = &status.state else {
        panic!("{status:?}")
    };
    assert_eq!((stall.message.as_ref().unwrap().offset, status.severity), (5, Some(Severity::Escalated)));

    fixture.restarter = Restarter::new(fixture.restarter.settings.clone(), fixture.restarter.history.clone());
    assert_eq!(fixture.run_scans(5000, build_billing_group(&["c"], 5, 6)).state.as_str(), "gave_up");
    assert_eq!(
        (fixture.run_scans(10, build_billing_group(&["c"], 6, 9)).remaining_restart_count, fixture.restart_times.len()),
        (3, 3)
    );
}

#[test]
fn progress_on_another_partition_does_not_reset_budget() {
    let mut fixture = SupervisorFixture::new(Some(100), None);
    for offset in 0..500 {
        let mut group = build_billing_group(&["c"], 5, 6);
        group.partitions.push(build_partition(1, offset, offset));
        fixture.run_scans(10, group);
    }
    assert_eq!(fixture.restart_times.len(), 3);
}

#[test]
fn evicted_replica_of_healthy_group_is_restarted() {
    let mut fixture = SupervisorFixture::new(Some(100), Some("d"));
    fixture.run_scans(1000, build_billing_group(&["c"], 5, 5));
    assert!(fixture.restart_times.is_empty(), "it was never known");
    fixture.run_scans(10, build_billing_group(&["c", "d"], 5, 5));
    let status = fixture.run_scans(100, build_billing_group(&["c"], 5, 5));
    assert!(matches!(status.state, SupervisorState::Restarted(RestartCause::Missing { .. })), "{status:?}");
}

#[test]
fn suppressed_restart_reports_its_reason() {
    let create_fixture = || SupervisorFixture::new(Some(100), None);
    let build_stalled_group = || build_billing_group(&["c"], 5, 6);
    assert!(matches!(create_fixture().expect_suppression(500, None), SuppressionReason::Unreadable(_)));
    assert!(matches!(
        create_fixture().expect_suppression(500, with_condition(build_stalled_group(), Condition::ConsumptionDisabled)),
        SuppressionReason::Verdict { .. }
    ));
    assert!(matches!(
        create_fixture()
            .expect_suppression(500, with_condition(build_stalled_group(), Condition::DuplicateClientId("c".into()))),
        SuppressionReason::Verdict { .. }
    ));
    assert_eq!(
        create_fixture().expect_suppression(500, with_condition(build_stalled_group(), Condition::Rebalancing)),
        SuppressionReason::Rebalancing
    );
    assert_eq!(
        SupervisorFixture::new(Some(100), Some("d")).expect_suppression(500, build_billing_group(&["c", "d"], 5, 6)),
        SuppressionReason::RemoteOwner
    );
    let run_with_constraints = |constraints| {
        SupervisorFixture { constraints, ..create_fixture() }
            .expect_suppression(500, build_billing_group(&["c", "d"], 5, 6))
    };
    assert_eq!(
        run_with_constraints(RestartConstraints { is_silenced: true, ..RestartConstraints::default() }),
        SuppressionReason::Silenced
    );
    assert_eq!(
        run_with_constraints(RestartConstraints { is_paused: true, ..RestartConstraints::default() }),
        SuppressionReason::Paused
    );
    assert_eq!(
        run_with_constraints(RestartConstraints { restart_slot: RestartSlot::Denied, ..RestartConstraints::default() }),
        SuppressionReason::AwaitingSlot
    );
}

#[test]
fn data_loss_risk_suppresses_restart() {
    let find_risk = |kind, first_group: Group, next_group: Group| {
        let mut fixture = SupervisorFixture { kind, ..SupervisorFixture::new(Some(100), None) };
        fixture.run_scans(10, first_group);
        let SuppressionReason::DataLossRisk { risk, .. } = fixture.expect_suppression(500, next_group) else {
            panic!("expected SuppressionReason::DataLossRisk")
        };
        risk
    };
    let build_trimmed_group = |committed: Option<i64>, end| {
        let mut group = build_billing_group(&["c"], committed, end);
        let Position::Offsets(offsets) = group.partitions[0].position else { unreachable!() };
        group.partitions[0].position = Position::Offsets(Offsets { start: 3, ..offsets });
        group
    };
    assert!(matches!(
        find_risk(BrokerKind::Kafka, build_billing_group(&["c"], None, 0), build_billing_group(&["c"], None, 1)),
        DataLossRisk::NoCommit(_)
    ));
    assert!(matches!(
        find_risk(BrokerKind::Kafka, build_trimmed_group(Some(1), 9), build_trimmed_group(Some(1), 9)),
        DataLossRisk::OutOfRange(_)
    ));
    assert!(matches!(
        find_risk(BrokerKind::RocketMq, build_trimmed_group(None, 3), build_trimmed_group(None, 4)),
        DataLossRisk::NoCommit(_)
    ));
    let find_queue_risk = |condition| {
        let mut group = with_condition(build_billing_group(&["c"], 0, 0), condition);
        group.partitions[0].position =
            Position::Counter(Counter { backlog_count: 1, finished_count: Some(0), ..Counter::default() });
        find_risk(BrokerKind::RabbitMq, group.clone(), group)
    };
    assert_eq!(find_queue_risk(Condition::Temporary), DataLossRisk::Temporary);
    assert_eq!(find_queue_risk(Condition::AutoAck), DataLossRisk::AutoAck);
    assert_eq!(find_queue_risk(Condition::DeliveryLimit(3)), DataLossRisk::DeliveryLimit(3));
}

#[test]
fn client_gets_grace_period_to_reconnect_after_outage() {
    let mut fixture = SupervisorFixture::new(Some(600), None);
    fixture.run_scans(590, build_billing_group(&["c"], 5, 6));
    fixture.run_scans(300, None);
    fixture.run_scans(100, build_billing_group(&[], 5, 6));
    assert_eq!(
        (fixture.run_scans(10, build_billing_group(&["c"], 6, 6)).state, fixture.restart_times.len()),
        (SupervisorState::Running, 0)
    );
}

#[test]
fn replicas_without_server_wait_for_jitter_and_reevaluate() {
    let mut fixture = SupervisorFixture {
        constraints: RestartConstraints { restart_slot: RestartSlot::Jitter(0.5), ..RestartConstraints::default() },
        ..SupervisorFixture::new(Some(100), None)
    };
    fixture.run_scans(150, build_billing_group(&["c", "d"], 5, 6));
    fixture.run_scans(10, build_billing_group(&["c", "d"], 6, 6));
    assert!(fixture.restart_times.is_empty());
    fixture.run_scans(160, build_billing_group(&["c", "d"], 6, 7));
    assert_eq!(fixture.restart_times, [320]);
}

#[test]
fn heartbeat_timeout_restarts_only_while_broker_is_reachable() {
    let mut fixture = SupervisorFixture::new(None, None);
    fixture.restarter.settings.idle_after = Some(secs(600));
    fixture.has_heartbeat = true;
    assert_eq!(fixture.run_scans(2000, build_billing_group(&["c"], None, 9)).state, SupervisorState::Running);
    fixture.has_heartbeat = false;
    fixture.run_scans(2000, None);
    fixture.run_scans(110, build_billing_group(&["c"], 9, 9));
    assert!(fixture.restart_times.is_empty());
    assert!(matches!(
        fixture.run_scans(10, build_billing_group(&["c"], 9, 9)).state,
        SupervisorState::Restarted(RestartCause::HeartbeatTimeout { .. })
    ));
}

#[test]
fn crashes_are_retried_forever_with_a_capped_wait() {
    let mut fixture = SupervisorFixture::new(None, None);
    let delays = (0..9).map(|_| {
        fixture.restarter.record_restart(
            RestartCause::Exited(Exit::Status(0)),
            &RestartInput::default(),
            fixture.harness.now,
        );
        fixture.restarter.get_crash_delay().as_secs()
    });
    assert_eq!(Vec::from_iter(delays), [1, 2, 4, 8, 16, 32, 60, 60, 60]);
    assert_eq!(
        fixture.run_scans(10, build_billing_group(&["c"], 5, 5)).state,
        SupervisorState::Crashing(Exit::Status(0))
    );
    assert_eq!(fixture.run_scans(1300, build_billing_group(&["c"], 5, 5)).state, SupervisorState::Running);
}

fn create_limited_queue(backlog_count: u64, finished_count: u64) -> Group {
    let mut group = with_condition(build_billing_group(&["c"], 0, 0), Condition::DeliveryLimit(3));
    group.partitions[0].position =
        Position::Counter(Counter { backlog_count, finished_count: Some(finished_count), ..Counter::default() });
    group
}

impl SupervisorFixture {
    fn record_exit(&mut self) {
        self.restarter.record_restart(
            RestartCause::Exited(Exit::Status(1)),
            &RestartInput::default(),
            self.harness.now,
        );
    }

    fn is_start_suppressed(&self) -> bool {
        self.restarter.history.get_start_suppression().is_some()
    }
}

#[test]
fn start_that_could_exceed_delivery_limit_is_suppressed_until_queue_is_empty() {
    let mut fixture = SupervisorFixture { kind: BrokerKind::RabbitMq, ..SupervisorFixture::new(None, None) };
    // Neither an outage nor statistics that may predate the start reset the count.
    for group in [Some(create_limited_queue(50, 0)), None, Some(create_limited_queue(0, 0))] {
        assert!(!fixture.is_start_suppressed());
        fixture.run_scans(10, group);
        fixture.record_exit();
    }
    fixture.restarter.record_stop();
    let stored = serde_json::to_string(&fixture.restarter.history).unwrap();
    assert!(serde_json::from_str::<RestartHistory>(&stored).unwrap().get_start_suppression().is_some());
    for (backlog_count, expected_alarm) in [(50, Some(Severity::Escalated)), (0, Some(Severity::Critical))] {
        fixture.harness.scan_group(create_limited_queue(backlog_count, 0));
        let groups =
            fixture.harness.report.iter().flat_map(|report| &report.groups).map(|group| (group, None)).collect();
        let input = RestartInput { cluster: Some((BrokerKind::RabbitMq, None)), groups, has_heartbeat: false };
        fixture.restarter.observe_stopped(&input, Tick { now: fixture.harness.now, elapsed: secs(10) });
        assert_eq!(fixture.restarter.get_status(RestartConstraints::default()).severity, expected_alarm);
        assert_eq!(fixture.is_start_suppressed(), backlog_count > 0);
    }
}

#[test]
fn occasional_exits_on_busy_queue_never_suppress_start() {
    let mut fixture = SupervisorFixture { kind: BrokerKind::RabbitMq, ..SupervisorFixture::new(None, None) };
    for scan_index in 1..100 {
        fixture.run_scans(10, create_limited_queue(50, scan_index * 100));
        if scan_index % 10 == 0 {
            fixture.record_exit();
        }
        assert!(!fixture.is_start_suppressed());
    }
}

/// Returns a process with a `stall_after` of 20 s and a grace period of 60 s. Its previous run, "c", was just killed.
fn create_successor(client_id: Option<&str>) -> SupervisorFixture {
    let mut fixture = SupervisorFixture::new(Some(20), client_id);
    fixture.run_scans(20, build_billing_group(&["c"], 5, 5));
    let groups = fixture.harness.report.iter().flat_map(|report| &report.groups).map(|group| (group, None)).collect();
    let input = RestartInput { cluster: Some((BrokerKind::Kafka, None)), groups, has_heartbeat: false };
    fixture.restarter.record_restart(RestartCause::Exited(Exit::Signal(9)), &input, fixture.harness.now);
    SupervisorFixture { has_predecessors: true, elapsed_seconds: 0, ..fixture }
}

#[test]
fn dead_member_does_not_end_the_grace_period_of_its_successor() {
    for client_id in [None, Some("c")] {
        let mut fixture = create_successor(client_id);
        fixture.run_scans(20, build_billing_group(&["c"], 5, 6));
        fixture.run_scans(50, build_billing_group(&[], 5, 6));
        assert_eq!(fixture.restart_times, [70], "the first scan is at 10 s");

        let mut fixture = create_successor(client_id);
        fixture.run_scans(20, build_billing_group(&["c"], 5, 6));
        fixture.run_scans(30, build_billing_group(&[], 5, 6));
        fixture.run_scans(30, build_billing_group(&["c"], 5, 6));
        assert_eq!(fixture.restart_times, [80], "it joins at 60 s");
    }
}

#[test]
fn successor_that_equals_the_dead_member_gets_the_grace_period_and_then_the_restart_time() {
    let mut fixture = create_successor(None);
    fixture.run_scans(90, build_billing_group(&["c"], 5, 6));
    assert_eq!(fixture.restart_times, [90]);
}

#[test]
fn successor_is_not_restarted_while_the_dead_member_holds_the_partition() {
    let mut fixture = SupervisorFixture::new(Some(20), None);
    fixture.process_sockets = ProcessSockets { sockets: vec!["10.0.0.7:4000".parse().unwrap()], is_only_client: false };
    fixture.run_scans(30, build_billing_group(&["c"], 5, 6));
    fixture.has_predecessors = true;
    fixture.run_scans(10, build_billing_group(&["c"], 5, 6));
    fixture.run_scans(50, build_billing_group(&["c", "d"], 5, 6));
    assert_eq!(fixture.restart_times, [30]);
}

#[test]
fn another_replica_that_joins_does_not_end_the_grace_period() {
    let mut fixture = create_successor(None);
    fixture.run_scans(10, build_billing_group(&[], 5, 6));
    fixture.run_scans(60, build_billing_group(&["c"], 5, 6));
    assert_eq!(fixture.restart_times, [70]);
}

#[test]
fn successor_that_joins_after_another_replica_is_not_restarted_for_its_dead_member() {
    let build_group_with_replica = |members| {
        let mut group = build_billing_group(members, 5, 6);
        group.members.push(Arc::new(Member { host: "10.0.0.8".into(), port: None, client_id: "replica".into() }));
        Group { consumer_count: Some(group.members.len() as u32), ..group }
    };
    let mut fixture = create_successor(None);
    fixture.run_scans(10, build_billing_group(&["c"], 5, 6));
    fixture.run_scans(30, build_group_with_replica(&["c"]));
    fixture.process_sockets = ProcessSockets { sockets: vec!["10.0.0.7:4000".parse().unwrap()], is_only_client: true };
    fixture.run_scans(20, build_group_with_replica(&["c", "d"]));
    assert!(fixture.restart_times.is_empty(), "restarted at {:?}", fixture.restart_times);
}

#[test]
fn member_with_the_port_of_the_new_process_has_joined() {
    let mut fixture = create_successor(None);
    fixture.process_sockets.sockets = vec!["10.0.0.7:4000".parse().unwrap()];
    let connected = Arc::new(Member { port: Some(4000), ..(*build_member("c")).clone() });
    let mut group = Group { members: vec![connected.clone()], ..build_billing_group(&["c"], 5, 6) };
    group.partitions[0].owner = Some(connected);
    fixture.run_scans(30, group);
    assert_eq!(fixture.restart_times, [30]);
}

#[test]
fn member_that_is_listed_after_an_outage_gets_the_whole_grace_period() {
    let mut fixture = SupervisorFixture::new(Some(20), None);
    fixture.run_scans(10, build_billing_group(&["c"], 5, 5));
    fixture.run_scans(10, None);
    fixture.run_scans(60, build_billing_group(&["c"], 5, 6));
    assert_eq!(fixture.restart_times, [80]);
}

#[test]
fn time_of_a_rebalance_does_not_count_towards_a_restart() {
    let mut fixture = SupervisorFixture::new(Some(100), None);
    fixture.run_scans(60, build_billing_group(&["c"], 5, 6));
    fixture.run_scans(200, with_condition(build_billing_group(&["c"], 5, 6), Condition::Rebalancing));
    fixture.run_scans(50, build_billing_group(&["c"], 5, 6));
    assert_eq!(fixture.restart_times, [310]);
}

#[test]
fn messages_prefetched_by_another_replica_cause_no_restart() {
    let mut fixture = SupervisorFixture { kind: BrokerKind::RabbitMq, ..SupervisorFixture::new(Some(100), Some("d")) };
    let mut queue = build_billing_group(&["c", "d"], 0, 0);
    queue.partitions[0].position =
        Position::Counter(Counter { backlog_count: 1, finished_count: Some(0), ..Counter::default() });
    let mut prefetch = queue.partitions[0].clone();
    prefetch.role = PartitionRole::Prefetch;
    Arc::make_mut(&mut prefetch.partition_id).broker = Some("channel".into());
    queue.partitions[0].owner = None;
    fixture.run_scans(20, queue.clone());
    queue.partitions.push(prefetch);
    assert_eq!(fixture.expect_suppression(500, queue), SuppressionReason::RemoteOwner);
}

#[test]
fn console_rule_delays_a_restart_and_never_advances_it() {
    for (file_seconds, console_seconds, expected_restart) in
        [(Some(100), 1, 110), (Some(100), 300, 310), (None, 1, 1210), (None, 900, 1210), (None, 1500, 1510)]
    {
        let mut fixture =
            SupervisorFixture { kind: BrokerKind::RocketMq, ..SupervisorFixture::new(file_seconds, None) };
        fixture.harness = TestHarness::new([Rule { stall_after: Some(secs(console_seconds)), ..build_rule("*") }]);
        fixture.restarter.set_min_stall_after(secs(console_seconds));
        fixture.run_scans(expected_restart * 2 - 20, build_billing_group(&["c"], 5, 6));
        assert_eq!(fixture.restart_times, [expected_restart]);
    }
}

#[test]
fn new_supervisor_resolves_an_incident_only_after_progress() {
    let is_resolved =
        |status: SupervisorStatus| matches!(status.evaluate_incident(Recipients::default()), Evaluation::Clear { .. });
    let mut fixture = SupervisorFixture::new(Some(100), None);
    assert!(!is_resolved(fixture.restarter.get_status(RestartConstraints::default())));
    assert!(!is_resolved(fixture.run_scans(90, build_billing_group(&["c"], 5, 9))));
    assert!(is_resolved(fixture.run_scans(10, build_billing_group(&["c"], 6, 9))));
}

#[test]
fn replicas_share_a_delivery_limit() {
    let create_queue = |replica_count: u16, backlog_count| {
        let build_connected_member = |port| Arc::new(Member { port: Some(port), ..(*build_member("c")).clone() });
        let members = (0..replica_count).map(build_connected_member).collect();
        with_condition(Group { members, ..create_limited_queue(backlog_count, 0) }, Condition::DeliveryLimit(20))
    };
    let mut fixture = SupervisorFixture { kind: BrokerKind::RabbitMq, ..SupervisorFixture::new(None, None) };
    fixture.run_scans(10, create_queue(4, 0));
    for _ in 0..5 {
        assert!(!fixture.is_start_suppressed());
        fixture.run_scans(10, create_queue(1, 50));
        fixture.record_exit();
    }
    assert!(fixture.is_start_suppressed());
}

proptest! {
    #![proptest_config(build_proptest_config())]

    /// A consumer whose backlog never waits for `stall_after` is not restarted, despite outages and rebalances.
    #[test]
    fn consumer_with_progress_is_never_restarted(steps in prop::collection::vec((0u8..5, 1u64..11), 1..12)) {
        let mut fixture = SupervisorFixture::new(Some(100), Some("c"));
        let mut offset = 0;
        for (action, scan_count) in steps {
            offset += 1;
            match action {
                0 => fixture.run_scans(scan_count * 100, build_billing_group(&["c"], offset, offset)),
                1 => fixture.run_scans(scan_count * 10, build_billing_group(&["c"], offset, offset + 50)),
                2 => fixture.run_scans(scan_count * 100, None),
                3 => fixture.run_scans(scan_count * 100, with_condition(build_billing_group(&["d"], offset, offset + 50), Condition::Rebalancing)),
                _ => fixture.run_scans(scan_count * 100, with_condition(build_billing_group(&["c"], offset, offset + 50), Condition::ConsumptionDisabled)),
            };
        }
        prop_assert_eq!(fixture.restart_times, [0; 0]);
    }
}
