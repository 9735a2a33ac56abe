//! `heartbeat_when_busy`, with an `idle_after` of one minute.

use super::*;

fn create_fixture(client_id: &str) -> SupervisorFixture {
    let mut fixture = SupervisorFixture::new(Some(600), Some(client_id));
    let settings =
        RestartSettings { idle_after: Some(secs(60)), heartbeat_when_busy: true, ..fixture.restarter.settings.clone() };
    fixture.restarter = Restarter::new(settings, RestartHistory::default());
    fixture
}

fn record_heartbeat(fixture: &mut SupervisorFixture, group: Group) {
    fixture.has_heartbeat = true;
    fixture.run_scans(10, group);
    fixture.has_heartbeat = false;
}

#[test]
fn delivery_after_the_last_heartbeat_stays_owed_when_traffic_stops() {
    let mut fixture = create_fixture("c");
    record_heartbeat(&mut fixture, build_billing_group(&["c"], 5, 5));
    assert_eq!(fixture.run_scans(3600, build_billing_group(&["c"], 5, 5)).state, SupervisorState::Running);
    let status = fixture.run_scans(80, build_billing_group(&["c"], 505, 505));
    assert!(
        matches!(status.state, SupervisorState::Restarted(RestartCause::BusyWithoutHeartbeat { .. })),
        "{status:?}"
    );
    fixture.run_scans(3600, build_billing_group(&["c"], 505, 505));
    assert_eq!(fixture.restart_times, [3690]);
}

#[test]
fn backlog_that_is_committed_without_heartbeats_is_owed_from_the_third_commit() {
    for (commits, restart_count) in [(&[100, 200][..], 0), (&[100, 200, 300], 1)] {
        let mut fixture = create_fixture("c");
        record_heartbeat(&mut fixture, build_billing_group(&["c"], 0, 300));
        for committed in commits {
            fixture.run_scans(10, build_billing_group(&["c"], *committed, 300));
        }
        fixture.run_scans(200, build_billing_group(&["c"], commits[commits.len() - 1], 300));
        assert_eq!(fixture.restart_times.len(), restart_count);
    }
}

#[test]
fn offsets_without_a_deliverable_message_are_not_owed() {
    let mut fixture = create_fixture("c");
    fixture.respond_to_check = |check| DeliveryCheckResult::EmptyUntil(check.offsets.end);
    for committed in 0..100 {
        fixture.run_scans(10, build_billing_group(&["c"], committed, committed));
    }
    fixture.respond_to_check = |_| DeliveryCheckResult::Unobservable(UnobservableReason::SqlFilter);
    let status = fixture.run_scans(600, build_billing_group(&["c"], 200, 200));
    assert_eq!((fixture.restart_times.len(), status.unobservable_reason), (0, Some(UnobservableReason::SqlFilter)));
}

#[test]
fn commits_of_another_replica_are_not_owed() {
    let mut fixture = create_fixture("idle");
    for committed in 0..100 {
        fixture.run_scans(10, build_billing_group(&["c", "idle"], committed, committed));
    }
    assert_eq!(fixture.restart_times.len(), 0);
}

#[test]
fn unidentified_process_is_reported_and_not_restarted() {
    let mut fixture = create_fixture("other");
    fixture.run_scans(10, build_billing_group(&["c"], 0, 0));
    let status = fixture.run_scans(600, build_billing_group(&["c"], 9, 9));
    assert_eq!((fixture.restart_times.len(), status.unobservable_reason), (0, Some(UnobservableReason::Unidentified)));
}

#[test]
fn commit_that_moves_in_a_rebalance_or_a_reset_is_not_owed() {
    let mut fixture = create_fixture("c");
    fixture.run_scans(20, build_billing_group(&["c"], 5, 5));
    fixture.run_scans(10, with_condition(build_billing_group(&["c"], 9, 9), Condition::Rebalancing));
    fixture.run_scans(100, build_billing_group(&["c"], 9, 50));
    fixture.run_scans(600, build_billing_group(&["c"], 50, 50));
    assert_eq!(fixture.restart_times.len(), 0);
}

#[test]
fn channel_deliveries_are_owed_only_after_the_statistics_delay() {
    let mut fixture = SupervisorFixture { kind: BrokerKind::RabbitMq, ..create_fixture("c") };
    let build_queue = || with_condition(build_billing_group(&["c"], 0, 0), Condition::AutoAck);
    record_heartbeat(&mut fixture, build_queue());
    for (delivery_count, restart_count) in [(500, 0), (501, 1)] {
        fixture.channels = vec![ChannelDeliveries {
            group: "billing".into(),
            channel: "channel".into(),
            owner: build_member("c"),
            delivery_count: Some(delivery_count),
        }];
        fixture.run_scans(100, build_queue());
        assert_eq!(fixture.restart_times.len(), restart_count);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..build_proptest_config() })]

    #[test]
    fn healthy_consumer_is_never_restarted(
        produced_counts in prop::collection::vec(prop_oneof![15 => Just(0), 1 => 1..500i64], 150),
        commit_interval in 1..20usize,
    ) {
        let mut fixture = create_fixture("c");
        let mut committed = 0;
        let mut end = 0;
        for (scan_index, produced_count) in produced_counts.into_iter().enumerate() {
            if scan_index % commit_interval == 0 {
                committed = end;
            }
            end += produced_count;
            fixture.has_heartbeat = produced_count > 0;
            fixture.run_scans(10, build_billing_group(&["c"], committed, end));
        }
        prop_assert_eq!(fixture.restart_times.len(), 0);
    }
}
