use proptest::prelude::*;

use super::*;
use crate::{
    glob::Glob,
    rules::Rule,
    snapshot::*,
    testing::*,
    verdict::{ThresholdViolation, Verdict},
};

fn get_offsets_mut(partition: &mut Partition) -> &mut Offsets {
    let Position::Offsets(offsets) = &mut partition.position else { unreachable!() };
    offsets
}

fn with_offsets(mut partition: Partition, change: impl FnOnce(&mut Offsets)) -> Partition {
    change(get_offsets_mut(&mut partition));
    partition
}

#[test]
fn idle_time_does_not_count_towards_a_stall() {
    let mut harness = TestHarness::new([]);
    assert_eq!(harness.scan_repeatedly(5 * 3600, build_group(1, [build_partition(0, 7, 7)])).verdict, Verdict::Ok);
    assert_eq!(harness.scan_repeatedly(600, build_group(1, [build_partition(0, 7, 8)])).verdict, Verdict::Ok);
    let summary = harness.scan_group(build_group(1, [build_partition(0, 7, 8)]));
    assert_eq!((summary.verdict, summary.stall_duration), (Verdict::Stalled, secs(600)));
}

#[test]
fn one_stalled_partition_makes_the_group_stalled() {
    let mut harness = TestHarness::new([]);
    let summary = (0..61)
        .map(|index| {
            harness.scan_group(build_group(2, [build_partition(0, index, index + 5), build_partition(3, 1204, 1241)]))
        })
        .last()
        .unwrap();
    let VerdictReason::Stall(stall) = &summary.reasons[0] else { panic!("{summary:?}") };
    assert_eq!(
        (stall.partition_id.index, stall.committed, stall.backlog_count, stall.other_count),
        (Some(3), Some(1204), 37, 0)
    );
}

#[test]
fn slow_consumer_is_never_stalled() {
    let mut harness = TestHarness::new([]);
    for committed in 0..20 {
        assert_eq!(
            harness.scan_repeatedly(590, build_group(1, [build_partition(0, committed, 1000)])).verdict,
            Verdict::Ok
        );
    }
}

#[test]
fn stall_timers_pause_during_outage_and_are_persisted() {
    let mut harness = TestHarness::new([]);
    let stalled_group = build_group(1, [build_partition(0, 7, 8)]);
    assert_eq!(harness.scan_repeatedly(310, stalled_group.clone()).stall_duration, secs(300));
    let summaries = harness.simulate_outage(3600);
    assert_eq!((summaries[0].verdict, summaries[0].lag), (Verdict::Unknown, None));
    assert_eq!(harness.scan_group(stalled_group.clone()).stall_duration, secs(300));
    harness.simulate_restart();
    assert_eq!(harness.scan_group(stalled_group.clone()).stall_duration, secs(300));
    assert_eq!(harness.scan_repeatedly(300, stalled_group).verdict, Verdict::Stalled);
}

#[test]
fn stalled_offset_is_probed_once_per_ttl() {
    let mut harness = TestHarness::new([]);
    let build_snapshot = || Snapshot {
        groups: vec![
            build_group(1, [build_partition(0, 7, 8)]),
            Group { name: "twin".into(), ..build_group(1, [build_partition(0, 7, 8)]) },
        ],
        ..Snapshot::default()
    };
    (0..60).for_each(|_| drop(harness.scan_snapshot(build_snapshot())));
    assert_eq!(harness.probe_count, 2);
}

#[test]
fn undeliverable_offsets_are_no_backlog_however_many_probes_it_takes() {
    let mut harness = TestHarness::new([]);
    harness.respond_to_probe = |probe, _| {
        ProbeResult::Read(ProbeRead { reached_offset: (probe.from + 10).min(probe.until), ..ProbeRead::default() })
    };
    let lags: Vec<_> =
        (0..4).map(|_| harness.scan_group(build_group(1, [build_partition(0, 0, 25)])).lag.unwrap()).collect();
    assert_eq!((lags, harness.probe_count), (vec![15, 5, 0, 0], 3));
    assert_eq!(harness.scan_repeatedly(3600, build_group(1, [build_partition(0, 0, 25)])).verdict, Verdict::Ok);
}

#[test]
fn unverified_backlog_is_stalled_only_when_it_is_too_large_to_be_markers() {
    let mut harness = TestHarness::new([]);
    harness.respond_to_probe = |_, _| ProbeResult::Denied("no Read".into());
    assert_eq!(harness.scan_repeatedly(700, build_group(1, [build_partition(0, 7, 8)])).verdict, Verdict::Unknown);
    assert_eq!(harness.scan_group(build_group(1, [build_partition(0, 7, 500)])).verdict, Verdict::Stalled);
    harness.respond_to_probe = |_, _| ProbeResult::Deferred;
    assert_eq!(harness.scan_repeatedly(700, build_group(1, [build_partition(0, 9, 500)])).verdict, Verdict::Unknown);
}

#[test]
fn only_a_transaction_that_stays_open_blocks() {
    let mut harness = TestHarness::new([]);
    let build_open_transaction_group = |committed| {
        build_group(
            1,
            [with_offsets(build_partition(0, committed, committed + 3), |offsets| offsets.stable = committed)],
        )
    };
    assert_eq!(harness.scan_group(build_open_transaction_group(0)).verdict, Verdict::Blocked);
    assert!(
        (1..100).all(|committed| harness.scan_group(build_open_transaction_group(committed)).verdict == Verdict::Ok)
    );
    let summary = harness.scan_repeatedly(3600, build_open_transaction_group(100));
    assert_eq!((summary.verdict, summary.lag), (Verdict::Blocked, Some(0)));
}

#[test]
fn group_without_commit_is_unknown_until_new_messages_stall() {
    let mut harness = TestHarness::new([]);
    let summary = harness.scan_repeatedly(3600, build_group(1, [build_partition(0, None, 50)]));
    assert_eq!((summary.verdict, summary.lag), (Verdict::Unknown, None));
    let summary = harness.scan_repeatedly(610, build_group(1, [build_partition(0, None, 52)]));
    assert_eq!((summary.verdict, summary.lag, summary.is_lag_partial), (Verdict::Stalled, Some(2), true));
}

#[test]
fn idle_uncommitted_partition_does_not_make_active_group_unknown() {
    let mut harness = TestHarness::new([]);
    assert_eq!(
        harness.scan_group(build_group(1, [build_partition(0, None, 50), build_partition(1, 1, 1)])).verdict,
        Verdict::Unknown
    );
    let summary = harness.scan_repeatedly(60, build_group(1, [build_partition(0, None, 50), build_partition(1, 2, 2)]));
    assert_eq!((summary.verdict, summary.is_lag_partial), (Verdict::Ok, true));
}

#[test]
fn unsubscribed_topic_stays_unsubscribed_when_consumers_stop() {
    let mut harness = TestHarness::new([]);
    let other = Partition {
        partition_id: PartitionId { topic: "new".into(), ..(*build_partition(0, 0, 0).partition_id).clone() }.into(),
        ..build_partition(0, 5, 5)
    };
    let offline = build_group(0, [build_partition(0, 7, 900), other.clone()]);
    let online =
        Group { consumer_count: Some(1), subscriptions: Some([("new".into(), None)].into()), ..offline.clone() };
    assert_eq!(harness.scan_repeatedly(700, online).lag, Some(0));
    harness.simulate_restart();
    assert_eq!(harness.scan_repeatedly(700, offline).verdict, Verdict::Ok);
    assert_eq!(harness.scan_group(build_group(0, [build_partition(0, 8, 900), other])).lag, Some(892));
}

#[test]
fn recreated_topic_resets_stall_timer() {
    let mut harness = TestHarness::new([]);
    assert_eq!(harness.scan_repeatedly(700, build_group(1, [build_partition(0, 7, 100)])).verdict, Verdict::Stalled);
    assert_eq!(harness.scan_group(build_group(1, [build_partition(0, 7, 9)])).stall_duration, secs(0));
}

#[test]
fn unobserved_time_does_not_make_a_group_abandoned() {
    let interruptions: [fn(&mut TestHarness); 2] =
        [TestHarness::simulate_restart, |harness| drop(harness.simulate_outage(10))];
    for interrupt_scans in interruptions {
        let mut harness = TestHarness::new([]);
        harness.scan_group(build_group(1, [build_partition(0, 7, 7)]));
        interrupt_scans(&mut harness);
        harness.now += secs(30 * 24 * 3600);
        assert!(!harness.scan_repeatedly(700, build_group(0, [build_partition(0, 7, 8)])).is_abandoned);
        assert_eq!(harness.list_events(), [crate::incident::Event::Opened]);
    }
}

#[test]
fn group_stored_without_unattended_duration_stays_abandoned() {
    let mut harness = TestHarness::new([]);
    harness.tracker = serde_json::from_str(r#"{"groups":{"billing":{"last_alive":"2026-01-01T00:00:00Z"}}}"#).unwrap();
    assert!(harness.scan_repeatedly(20, build_group(0, [build_partition(0, 7, 8)])).is_abandoned);
}

#[test]
fn missing_broker_marks_totals_as_partial() {
    let build_broker_partition = |broker: &str| {
        let partition_id =
            PartitionId { broker: Some(broker.into()), ..(*build_partition(0, 0, 0).partition_id).clone() };
        Partition { partition_id: partition_id.into(), ..build_partition(0, 5, 9) }
    };
    let build_snapshot = |brokers: &[&str]| Snapshot {
        groups: vec![build_group(1, brokers.iter().map(|broker| build_broker_partition(broker)))],
        brokers: brokers.iter().map(|name| Broker { name: (*name).into(), cluster: None }).collect(),
        ..Snapshot::default()
    };
    let mut harness = TestHarness::new([]);
    assert!(!harness.scan_snapshot(build_snapshot(&["a", "b"]))[0].is_lag_partial);
    // A failing broker can still be listed after its routes have been removed.
    let failing_snapshot = Snapshot {
        groups: build_snapshot(&["a"]).groups,
        errors: vec!["refused".into()],
        ..build_snapshot(&["a", "b"])
    };
    assert!(harness.scan_snapshot(failing_snapshot)[0].is_lag_partial);
    harness.simulate_restart();
    assert!((0..5).all(|_| harness.scan_snapshot(build_snapshot(&["a"]))[0].is_lag_partial));
    harness.now += MISSING_RETENTION;
    assert!(harness.scan_snapshot(build_snapshot(&["a"]))[0].is_lag_partial, "a clock step has expired the broker");
    harness.simulate_restart();
    harness.now += MISSING_RETENTION;
    assert!(harness.scan_snapshot(build_snapshot(&["a"]))[0].is_lag_partial, "downtime has expired the broker");
    for _ in 0..MISSING_RETENTION.as_secs() / 10 {
        harness.scan_snapshot(build_snapshot(&["a"]));
    }
    assert!(!harness.scan_snapshot(build_snapshot(&["a"]))[0].is_lag_partial);
}

#[test]
fn rates_and_time_to_catch_up_come_from_observed_changes() {
    let mut harness = TestHarness::new([]);
    assert_eq!(harness.scan_group(build_group(1, [build_partition(0, 0, 5000)])).consume_rate, None);
    let summary = (1..=10)
        .map(|index| harness.scan_group(build_group(1, [build_partition(0, index * 300, 5000 + index * 100)])))
        .last()
        .unwrap();
    assert_eq!((summary.consume_rate, summary.produce_rate), (Some(30.0), Some(10.0)));
    assert_eq!(summary.estimate_catch_up_time(), Some(secs(150)));
    let stopped = harness.scan_repeatedly(70, build_group(1, [build_partition(0, 3000, 6000)]));
    assert_eq!((stopped.consume_rate, stopped.estimate_catch_up_time()), (Some(0.0), None));
}

#[test]
fn limits_are_strict_and_a_topic_rule_measures_only_its_topics() {
    let payments = Rule { topic: vec![Glob::new("pay")], max_lag: Some(5), ..build_rule("*") };
    let mut harness =
        TestHarness::new([Rule { max_lag: Some(100), min_consumers: Some(2), ..build_rule("*") }, payments]);
    let build_payment_partition = |end| Partition {
        partition_id: PartitionId { topic: "pay".into(), ..(*build_partition(0, 0, 0).partition_id).clone() }.into(),
        ..build_partition(0, 0, end)
    };
    assert_eq!(
        harness.scan_group(build_group(2, [build_partition(0, 0, 100), build_payment_partition(5)])).violations,
        []
    );
    assert_eq!(
        harness.scan_group(build_group(2, [build_partition(0, 0, 100), build_payment_partition(6)])).violations,
        [ThresholdViolation::Lag { actual: 6, max: 5 }]
    );
    let expected =
        [ThresholdViolation::Lag { actual: 101, max: 100 }, ThresholdViolation::Consumers { actual: 1, min: 2 }];
    assert_eq!(
        harness.scan_group(build_group(1, [build_partition(0, 0, 101), build_payment_partition(0)])).violations,
        expected
    );
}

#[test]
fn tolerance_covers_applications_that_commit_the_last_offset_read() {
    let mut harness = TestHarness::new([Rule { lag_tolerance: Some(1), ..build_rule("*") }]);
    assert_eq!(harness.scan_repeatedly(3600, build_group(1, [build_partition(0, 7, 8)])).verdict, Verdict::Ok);
    assert_eq!(harness.scan_repeatedly(610, build_group(1, [build_partition(0, 7, 9)])).verdict, Verdict::Stalled);
}

#[test]
fn only_high_failure_ratio_makes_group_lagging() {
    let build_failing_group = |consumed, retry_count: i64| Group {
        failures: Some(Failures { retry_count: retry_count as u64, ..Failures::default() }),
        ..build_group(1, [build_partition(0, consumed, consumed)])
    };
    let mut harness = TestHarness::new([]);
    assert!(
        (0..100).all(|index| harness.scan_group(build_failing_group(index * 100, index * 3)).verdict == Verdict::Ok)
    );
    let mut harness = TestHarness::new([]);
    assert_eq!(
        (0..3).map(|index| harness.scan_group(build_failing_group(index * 100, index * 100))).last().unwrap().verdict,
        Verdict::Lagging
    );
}

proptest! {
    #![proptest_config(build_proptest_config())]

    /// The reference model counts, scan by scan, how long the same commit has been observed below the end offset.
    #[test]
    fn stalled_verdict_matches_reference_model(steps in prop::collection::vec(0u8..12, 1..120)) {
        let mut harness = TestHarness::new([Rule { stall_after: Some(secs(50)), ..build_rule("*") }]);
        let mut committed = 0;
        let mut end = 0;
        let mut expected_stall_seconds = 0;
        let mut was_waiting = false;
        let mut last_committed = 0;
        for step in steps {
            match step {
                0 | 1 => end += 1,
                2 if committed < end => committed += 1,
                3 => { harness.simulate_outage(10); was_waiting = false; continue }
                4 => { harness.simulate_restart(); was_waiting = false; continue }
                _ => {}
            }
            if committed != last_committed || committed == end {
                expected_stall_seconds = 0;
            } else if was_waiting {
                expected_stall_seconds += 10;
            }
            was_waiting = committed < end;
            last_committed = committed;
            let summary = harness.scan_group(build_group(1, [build_partition(0, committed, end)]));
            prop_assert_eq!(summary.verdict == Verdict::Stalled, expected_stall_seconds >= 50);
            prop_assert_eq!(summary.lag, Some((end - committed) as u64));
        }
    }

    #[test]
    fn any_offsets_give_a_lag_within_the_log(committed in prop::option::of(0i64..40), bounds in [0i64..30, 0..30, 0..30]) {
        let mut bounds = bounds;
        bounds.sort_unstable();
        let [start, stable, end] = bounds;
        let partition = with_offsets(build_partition(0, committed, end), |offsets| (offsets.start, offsets.stable) = (start, stable));
        let summary = TestHarness::new([]).scan_group(build_group(1, [partition]));
        let readable_end = if committed > Some(stable) { end } else { stable };
        prop_assert!(summary.lag.unwrap_or(0) <= (readable_end - start) as u64);
        prop_assert_ne!(summary.verdict, Verdict::Stalled);
        prop_assert_eq!(summary.lag.is_none(), committed.map_or(end > start, |committed| committed > end));
        prop_assert_eq!(summary.lag.is_none(), summary.verdict == Verdict::Unknown);
    }
}
