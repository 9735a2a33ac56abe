//! Tests of close reasons, and of the removal of deleted groups.

use super::*;
use crate::{
    Tick,
    job::{JobPolicy, JobStatus, Run, RunOutcome, ScheduleViolation},
    restart::{ProcessReport, RestartCause, SupervisorState},
    rules::{Rule, Rules},
    snapshot::{Counter, Failures, Group, GroupListing, Partition, PartitionRole, Position, Snapshot},
    testing::*,
    track::{ABSENCE_SCAN_COUNT, MISSING_RETENTION, MessageRef, Probe, ProbeRead, ProbeResult},
    verdict::{Verdict, VerdictReason},
};

fn build_offset_group(consumer_count: u32, committed: i64, end: i64) -> Group {
    build_group(consumer_count, [build_partition(0, committed, end)])
}

fn list_close_reasons(harness: &TestHarness) -> Vec<CloseReason> {
    harness.notifications.iter().filter_map(|(_, notification)| notification.close_reason).collect()
}

/// Scans a cluster that lists only the group `other`, and returns the summary of `billing`.
fn scan_without_group(harness: &mut TestHarness, group_listing: GroupListing, errors: &[&str]) -> Option<GroupSummary> {
    let groups = vec![Group { name: "other".into(), ..build_offset_group(1, 0, 0) }];
    let errors = errors.iter().map(ToString::to_string).collect();
    let summaries = harness.scan_snapshot(Snapshot { groups, errors, group_listing, ..Snapshot::default() });
    summaries.into_iter().find(|summary| &*summary.name == "billing")
}

#[test]
fn group_omitted_by_loading_coordinator_retains_stall_timer_and_incident() {
    let mut harness = TestHarness::new([]);
    let stall_duration = harness.scan_repeatedly(700, build_offset_group(1, 7, 8)).stall_duration;
    for _ in 0..3 {
        for _ in 1..ABSENCE_SCAN_COUNT {
            let summary = scan_without_group(&mut harness, GroupListing::Unverified, &[]).unwrap();
            assert_eq!((summary.verdict, summary.reasons), (Verdict::Unknown, vec![VerdictReason::Unlisted]));
        }
        harness.simulate_restart();
        harness.now += MISSING_RETENTION;
        scan_without_group(&mut harness, GroupListing::Incomplete, &["loading"]);
    }
    assert_eq!(harness.scan_group(build_offset_group(1, 7, 8)).stall_duration, stall_duration);
    assert_eq!(list_close_reasons(&harness), []);
}

#[test]
fn deleted_group_is_removed_despite_persistent_scan_error() {
    let day_of_scans = MISSING_RETENTION.as_secs() / 10;
    let cases = [
        (GroupListing::Complete, u64::from(ABSENCE_SCAN_COUNT), CloseReason::GroupDeleted),
        (GroupListing::Incomplete, day_of_scans, CloseReason::Unobserved),
    ];
    for (group_listing, scan_count, expected_reason) in cases {
        let mut harness = TestHarness::new([]);
        harness.scan_repeatedly(700, build_offset_group(1, 7, 8));
        for _ in 0..scan_count {
            assert_eq!(list_close_reasons(&harness), []);
            assert!(scan_without_group(&mut harness, group_listing, &["no leader"]).is_some());
        }
        assert!(scan_without_group(&mut harness, group_listing, &["no leader"]).is_none());
        assert_eq!(list_close_reasons(&harness), [expected_reason]);
    }
}

#[test]
fn missing_group_that_a_rule_names_is_one_incident_until_the_rule_is_removed() {
    let mut harness = TestHarness::new([Rule { reminder_interval: Some(secs(0)), ..build_rule("billing") }]);
    for _ in 0..20 {
        harness.tracker.expect_group("billing");
        harness.scan_snapshot(Snapshot::default());
        harness.now += MISSING_RETENTION / 3;
    }
    assert_eq!(harness.list_events(), [Event::Opened]);
    harness.rules = Rules::default();
    harness.scan_snapshot(Snapshot::default());
    assert_eq!(list_close_reasons(&harness), [CloseReason::RuleRemoved]);
}

#[test]
fn removing_or_relaxing_a_rule_is_no_recovery() {
    let build_lag_rule = |max_lag| Rule { max_lag: Some(max_lag), ..build_rule("*") };
    let cases = [
        (build_lag_rule(5), vec![], CloseReason::RuleRemoved),
        (build_lag_rule(5), vec![build_lag_rule(500)], CloseReason::RuleChanged),
        (build_lag_rule(5), vec![Rule { ignore: Some(true), ..build_lag_rule(5) }], CloseReason::Ignored),
        (Rule { stall_after: Some(secs(20)), ..build_rule("*") }, vec![build_rule("*")], CloseReason::RuleChanged),
    ];
    for (old_rule, new_rules, expected_reason) in cases {
        let mut harness = TestHarness::new([old_rule]);
        harness.scan_repeatedly(50, build_offset_group(1, 0, 50));
        harness.simulate_restart();
        harness.rules = Rules::new(new_rules);
        harness.scan_repeatedly(50, build_offset_group(1, 0, 50));
        assert_eq!(harness.list_events(), [Event::Opened, Event::Withdrawn]);
        assert_eq!(list_close_reasons(&harness), [expected_reason]);
    }
}

#[test]
fn recovery_under_a_changed_rule_that_still_fired_is_a_recovery() {
    let mut harness = TestHarness::new([Rule { max_lag: Some(5), ..build_rule("*") }]);
    harness.scan_group(build_offset_group(1, 0, 50));
    harness.rules = Rules::new(vec![Rule { max_lag: Some(10), ..build_rule("*") }]);
    harness.scan_group(build_offset_group(1, 0, 50));
    harness.scan_repeatedly(50, build_offset_group(1, 50, 50));
    assert_eq!(list_close_reasons(&harness), [CloseReason::Recovered]);
}

#[test]
fn backlog_that_disappears_unconsumed_is_no_recovery() {
    let build_queue = |backlog_count| {
        let position = Position::Counter(Counter { backlog_count, finished_count: Some(7), ..Counter::default() });
        build_group(1, [Partition { position, ..build_partition(0, 0, 0) }])
    };
    let cases = [
        (build_offset_group(0, 7, 50), build_offset_group(0, 50, 50), CloseReason::BacklogRemoved),
        (build_queue(50), build_queue(0), CloseReason::BacklogRemoved),
        (build_offset_group(1, 7, 50), build_group(1, [build_partition(1, 3, 3)]), CloseReason::TopicRemoved),
    ];
    for (stalled_group, later_group, expected_reason) in cases {
        let mut harness = TestHarness::new([build_rule("*")]);
        harness.scan_repeatedly(700, stalled_group);
        harness.scan_repeatedly(100, later_group);
        assert_eq!(list_close_reasons(&harness), [expected_reason]);
    }
}

#[test]
fn offset_reset_while_the_server_is_down_is_no_recovery() {
    let mut harness = TestHarness::new([build_rule("*")]);
    harness.scan_repeatedly(700, build_offset_group(0, 7, 50));
    harness.simulate_restart();
    harness.scan_repeatedly(100, build_offset_group(0, 50, 50));
    assert_eq!(list_close_reasons(&harness), [CloseReason::BacklogRemoved]);
}

#[test]
fn advance_of_an_unreadable_partition_is_a_seek_only_if_no_member_was_listed_meanwhile() {
    for (consumer_count, expected_reason) in [(1, CloseReason::Recovered), (0, CloseReason::BacklogRemoved)] {
        let build_unreadable_group = |consumer_count| {
            let position = Position::Unreadable { committed: None, reason: "no leader".into() };
            build_group(consumer_count, [Partition { position, ..build_partition(0, 0, 0) }])
        };
        let mut harness = TestHarness::new([build_rule("*")]);
        harness.scan_repeatedly(700, build_offset_group(0, 7, 50));
        harness.scan_group(build_unreadable_group(consumer_count));
        harness.scan_group(build_unreadable_group(0));
        harness.scan_repeatedly(100, build_offset_group(0, 50, 50));
        assert_eq!(list_close_reasons(&harness), [expected_reason]);
    }
}

#[test]
fn progress_of_a_queue_is_no_recovery_of_a_prefetch_that_stalled_earlier() {
    let build_counter = |backlog_count, finished_count| {
        Position::Counter(Counter { backlog_count, finished_count: Some(finished_count), ..Counter::default() })
    };
    let build_lone_consumer_queue = |finished_count| {
        let partition = Partition { position: build_counter(9, finished_count), ..build_partition(0, 0, 0) };
        Group { members: Vec::from_iter(partition.owner.clone()), ..build_group(1, [partition]) }
    };
    let build_shared_queue = |finished_count, prefetch_finished_count| {
        let queue = Partition { position: build_counter(9, finished_count), ..build_partition(0, 0, 0) };
        let position = build_counter(1, prefetch_finished_count);
        build_group(2, [queue, Partition { role: PartitionRole::Prefetch, position, ..build_partition(1, 0, 0) }])
    };
    let mut harness = TestHarness::new([]);
    for finished_count in 0..70 {
        harness.scan_group(build_shared_queue(finished_count, 0));
    }
    assert_eq!(harness.scan_repeatedly(700, build_lone_consumer_queue(70)).verdict, Verdict::Stalled);
    harness.simulate_restart();
    harness.scan_repeatedly(100, build_shared_queue(80, 0));
    assert_eq!(harness.list_events(), [Event::Opened]);
    harness.scan_repeatedly(100, build_shared_queue(81, 1));
    assert_eq!(list_close_reasons(&harness), [CloseReason::Recovered]);
}

#[test]
fn stranded_messages_of_a_live_group_are_an_incident_with_no_rule() {
    for (consumer_count, expected_events) in [(1, vec![Event::Opened]), (0, vec![])] {
        let mut harness = TestHarness::new([]);
        harness.scan_repeatedly(
            700,
            build_group(
                consumer_count,
                [build_partition(0, 5, 5), Partition { role: PartitionRole::Stranded, ..build_partition(3, 0, 2) }],
            ),
        );
        assert_eq!(harness.list_events(), expected_events);
    }
}

#[test]
fn rewind_that_resets_the_stall_timer_leaves_the_incident_open() {
    let mut harness = TestHarness::new([]);
    harness.scan_repeatedly(700, build_offset_group(1, 7, 50));
    harness.scan_repeatedly(2000, build_offset_group(1, 3, 50));
    assert_eq!(harness.list_events(), [Event::Opened]);
}

#[test]
fn pending_timer_survives_restarts_and_a_limit_that_cannot_be_checked() {
    let mut harness =
        TestHarness::new([Rule { max_age: Some(secs(5)), fire_after: Some(secs(60)), ..build_rule("*") }]);
    let read_old_message = |probe: &Probe, now: Timestamp| {
        let first_message = MessageRef { offset: probe.from, time: Some(now - secs(100)), ..Default::default() };
        ProbeResult::Read(ProbeRead {
            reached_offset: probe.until,
            deliverable_count: 1,
            first_message: Some(first_message),
        })
    };
    for committed in 0..7 {
        assert_eq!(harness.list_events(), []);
        harness.simulate_restart();
        harness.respond_to_probe = |_, _| ProbeResult::Deferred;
        harness.scan_group(build_offset_group(1, committed, 100));
        harness.respond_to_probe = read_old_message;
        harness.scan_group(build_offset_group(1, committed, 100));
    }
    assert_eq!(harness.list_events(), [Event::Opened]);
}

#[test]
fn failures_and_dead_letters_share_one_incident_that_closes_without_recovery() {
    let build_failing_group = |retries, dead_count| Group {
        failures: Some(Failures {
            retry_count: retries,
            dead_letters: vec![(None, dead_count)],
            ..Failures::default()
        }),
        ..build_offset_group(1, 4, 4)
    };
    for (max_new_dead_letters, early_retry_count) in [(Some(0), 0), (Some(0), 4), (None, 0)] {
        let mut harness = TestHarness::new([Rule { max_new_dead_letters, ..build_rule("*") }]);
        harness.scan_group(build_failing_group(0, 0));
        harness.scan_repeatedly(30, build_failing_group(early_retry_count, 0));
        harness.scan_repeatedly(2000, build_failing_group(early_retry_count, 4));
        assert_eq!(harness.list_events(), [Event::Opened, Event::Withdrawn]);
        assert_eq!(list_close_reasons(&harness), [CloseReason::NoNewFailures]);
    }
}

fn build_stalled_process(
    summary: &GroupSummary,
    state: fn(RestartCause) -> SupervisorState,
    severity: Severity,
) -> ProcessReport {
    let Some(stall) = summary.find_stall() else { panic!("{summary:?} is not stalled") };
    let state = state(RestartCause::Stalled { group: summary.name.clone(), stall: Box::new(stall.clone()) });
    let status = SupervisorStatus { state, severity: Some(severity), ..SupervisorStatus::default() };
    ProcessReport { groups: vec![summary.name.clone()], status, report_interval: secs(10), ..ProcessReport::default() }
}

#[test]
fn group_incident_waits_for_supervisor_and_skips_notified_recipients() {
    let healthy_process =
        ProcessReport { groups: vec!["billing".into()], report_interval: secs(10), ..ProcessReport::default() };
    for is_reported in [false, true] {
        let mut harness = TestHarness::new([Rule { notify: vec!["ops".into(), "team".into()], ..build_rule("*") }]);
        harness.incident_tracker.overlaps.add_process(&healthy_process, None);
        let summary = harness.scan_repeatedly(620, build_offset_group(1, 7, 8));
        assert_eq!((summary.verdict, harness.list_events()), (Verdict::Stalled, vec![]));
        if is_reported {
            let recipients = [Recipient::Channel("ops".into())].into();
            let process = ProcessReport {
                recipients,
                ..build_stalled_process(&summary, SupervisorState::Restarted, Severity::Critical)
            };
            harness.incident_tracker.overlaps.add_process(&process, None);
        }
        harness.scan_repeatedly(60, build_offset_group(1, 7, 8));
        let recipients = Vec::from_iter(harness.notifications.iter().map(|(recipient, _)| recipient.clone()));
        let expected_names: &[&str] = if is_reported { &["team"] } else { &["ops", "team"] };
        assert_eq!(recipients, Vec::from_iter(expected_names.iter().map(|name| Recipient::Channel((*name).into()))));
    }
}

#[test]
fn process_notifies_the_recipients_of_its_group_only_when_restarts_have_failed() {
    let mut harness = TestHarness::new([]);
    let summary = harness.scan_repeatedly(700, build_offset_group(1, 7, 8));
    let group_incidents = Vec::from_iter(harness.incident_tracker.iter_open().cloned());
    let mut recipients = Recipients::default();
    recipients.add_rule(&build_ops_rule());
    let count_recipients = |evaluation| match evaluation {
        Evaluation::Firing(firing) => firing.recipients.targets.len(),
        other => panic!("{other:?} does not fire"),
    };

    let restarted = build_stalled_process(&summary, SupervisorState::Restarted, Severity::Critical).status;
    assert_eq!(find_stalled_group(&restarted), Some(&summary.name));
    let mut evaluation = restarted.evaluate_incident(recipients.clone());
    exclude_notified(&mut evaluation, None, &group_incidents);
    assert_eq!(count_recipients(evaluation), 0);
    assert_eq!(count_recipients(build_on_stall_evaluation(&restarted, recipients.clone())), 0);

    let gave_up = build_stalled_process(&summary, SupervisorState::BudgetExhausted, Severity::Escalated).status;
    assert_eq!(find_stalled_group(&gave_up), None);
    assert_eq!(count_recipients(build_on_stall_evaluation(&gave_up, recipients)), 1);
}

#[test]
fn schedule_incident_recovers_only_through_a_run() {
    let due_at = Timestamp::from_second(1_800_000_000).unwrap();
    let find_reason = |violation, latest_run: Option<Run>| {
        let key = IncidentKey { subject: Subject::Jobs, group: Some("backup".into()), kind: IncidentKind::Schedule };
        let incident = Incident::new(&key, Arc::new(Detail::Schedule(Some(violation))), Severity::Critical, due_at);
        let evaluation =
            build_schedule_end(&incident, &JobPolicy::default(), &JobStatus { latest_run, ..JobStatus::default() });
        let mut incident_tracker = IncidentTracker::default();
        incident_tracker.restore_incidents(vec![incident]);
        incident_tracker
            .apply_evaluation(&key, evaluation, Tick { now: due_at, elapsed: secs(1) })?
            .incident?
            .close_reason
    };
    let build_run = |outcome| Some(Run { started_at: due_at, ended_at: Some(due_at), outcome, ..Run::default() });
    let not_started = ScheduleViolation::NotStarted { due_at, was_server_down: false };
    assert_eq!(find_reason(not_started.clone(), None), Some(CloseReason::RemovedFromConfig));
    assert_eq!(find_reason(not_started, build_run(RunOutcome::Succeeded)), Some(CloseReason::Recovered));
    let not_finished = ScheduleViolation::NotFinished { started_at: due_at, last_seen_at: due_at };
    assert_eq!(find_reason(not_finished.clone(), build_run(RunOutcome::Failed)), Some(CloseReason::Superseded));
    assert_eq!(find_reason(not_finished, build_run(RunOutcome::Succeeded)), Some(CloseReason::Recovered));
}
