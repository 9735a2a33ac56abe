//! Skip notices, poison suspects and stop commands.

use super::*;

fn build_notice(kind: SkipKind, progress: i64) -> SkipNotice {
    SkipNotice {
        kind,
        group: "billing".into(),
        partition_id: build_partition(0, 0, 0).partition_id,
        offsets: Some(progress - 1..progress),
        message_count: 1,
        progress: Some(progress),
        owner: Some(build_member("c")),
        actor: "admin".into(),
        created_at: Timestamp::UNIX_EPOCH,
        is_target: true,
    }
}

fn find_suspect_commit(fixture: &SupervisorFixture) -> Option<i64> {
    fixture.restarter.get_poison_suspect(fixture.constraints)?.committed
}

/// Returns a process whose three restarts have failed at offset 5.
fn exhaust_budget() -> SupervisorFixture {
    let mut fixture = SupervisorFixture::new(Some(60), Some("c"));
    while fixture.run_scans(10, build_billing_group(&["c"], 5, 50)).state.as_str() != "gave_up" {
        assert_eq!(find_suspect_commit(&fixture), None);
    }
    assert_eq!((fixture.restart_times.len(), find_suspect_commit(&fixture)), (3, Some(5)));
    fixture
}

#[test]
fn suspect_is_suppressed_like_a_restart() {
    let mut fixture = exhaust_budget();
    let unconstrained = RestartConstraints::default();
    for constraints in [
        RestartConstraints { is_paused: true, ..unconstrained },
        RestartConstraints { is_silenced: true, ..unconstrained },
    ] {
        assert_eq!(fixture.restarter.get_poison_suspect(constraints), None);
    }
    for condition in [Condition::Rebalancing, Condition::Temporary] {
        fixture.run_scans(10, with_condition(build_billing_group(&["c"], 5, 50), condition));
        assert_eq!(find_suspect_commit(&fixture), None);
    }
    fixture.run_scans(10, None);
    assert_eq!(find_suspect_commit(&fixture), None);
}

#[test]
fn manual_skip_restarts_once_resumed_and_renews_the_budget() {
    let mut fixture = exhaust_budget();
    fixture.constraints = RestartConstraints { is_paused: true, is_silenced: true, ..RestartConstraints::default() };
    fixture.restarter.record_skip(build_notice(SkipKind::Manual, 6));
    assert_eq!(fixture.run_scans(30, build_billing_group(&["c"], 6, 50)).state.as_str(), "held");
    fixture.constraints.is_paused = false;
    let status = fixture.run_scans(10, build_billing_group(&["c"], 6, 50));
    assert_eq!((fixture.restart_times.len(), status.remaining_restart_count, status.severity), (4, 3, None));
}

#[test]
fn stall_during_a_trial_is_a_suspect_without_further_restarts() {
    let mut fixture = exhaust_budget();
    fixture.restarter.record_skip(build_notice(SkipKind::Automatic, 6));
    fixture.run_scans(50, build_billing_group(&["c"], 6, 50));
    assert_eq!(find_suspect_commit(&fixture), None);
    fixture.run_scans(300, build_billing_group(&["c"], 6, 50));
    assert_eq!((fixture.restart_times.len(), find_suspect_commit(&fixture)), (4, Some(6)));
    assert_eq!(fixture.run_scans(10, build_billing_group(&["c"], 7, 50)).remaining_restart_count, 3);
}

#[test]
fn automatic_skip_and_its_restart_count_towards_the_delivery_limit() {
    let build_limited_group =
        |committed: i64| with_condition(build_billing_group(&["c"], committed, 50), Condition::DeliveryLimit(20));
    let get_return_count =
        |fixture: &SupervisorFixture| fixture.restarter.get_poison_suspect(fixture.constraints)?.remaining_return_count;
    let mut fixture = SupervisorFixture::new(Some(60), Some("c"));
    fixture.run_scans(3000, build_limited_group(5));
    assert_eq!(get_return_count(&fixture), Some(17));
    fixture.restarter.record_skip(build_notice(SkipKind::Automatic, 6));
    fixture.run_scans(350, build_limited_group(6));
    assert_eq!(get_return_count(&fixture), Some(14));
}

#[test]
fn crash_loop_at_one_position_is_a_suspect() {
    let mut fixture = SupervisorFixture::new(Some(60), None);
    fixture.harness.scan_repeatedly(100, build_billing_group(&[], 5, 50));
    let report = fixture.harness.report.clone().unwrap();
    let groups = vec![(&report.groups[0], fixture.stall_after)];
    let input = RestartInput { cluster: Some((BrokerKind::Kafka, None)), groups, has_heartbeat: false };
    for crash_count in 1..=5 {
        fixture.restarter.record_restart(RestartCause::Exited(Exit::Status(1)), &input, report.scanned_at);
        fixture.restarter.record_stop();
        fixture.restarter.observe_stopped(&input, Tick { now: report.scanned_at, elapsed: secs(10) });
        assert_eq!(find_suspect_commit(&fixture), (crash_count == 5).then_some(5));
    }
}

#[test]
fn overridden_stop_command_is_not_applied_again() {
    let mut restarter = exhaust_budget().restarter;
    let command = RunCommand { is_stop: true, actor: "admin".into(), created_at: Timestamp::UNIX_EPOCH };
    assert!(restarter.apply_run_command(&command));
    assert_eq!(restarter.get_status(RestartConstraints::default()).state.as_str(), "stopped");
    assert_eq!(restarter.get_poison_suspect(RestartConstraints::default()), None);
    restarter.record_manual_start();
    assert!(!restarter.apply_run_command(&command));
    assert_eq!(restarter.history.get_stop_command(), None);
}
