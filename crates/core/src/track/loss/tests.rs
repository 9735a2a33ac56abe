use std::sync::Arc;

use proptest::prelude::*;

use crate::{
    gap::GapCause,
    incident::{CloseReason, DataLoss, Detail, Event, IncidentKind},
    rules::{Rule, Rules},
    snapshot::*,
    testing::*,
    track::{ProbeRead, ProbeResult},
};

/// Returns a group with one partition whose log spans `start..end`.
fn build_log_group(consumer_count: u32, committed: impl Into<Option<i64>>, start: i64, end: i64) -> Group {
    let mut partition = build_partition(0, committed, end);
    if let Position::Offsets(offsets) = &mut partition.position {
        offsets.start = start;
    }
    build_group(consumer_count, [partition])
}

fn modify_partition_id(mut group: Group, modify: impl FnOnce(&mut PartitionId)) -> Group {
    modify(Arc::make_mut(&mut group.partitions[0].partition_id));
    group
}

fn build_queue(consumer_count: u32, backlog_count: u64, finished_count: u64) -> Group {
    let counter = Counter {
        backlog_count,
        finished_count: Some(finished_count),
        published_count: Some(100),
        ..Counter::default()
    };
    build_group(consumer_count, [Partition { position: Position::Counter(counter), ..build_partition(0, 0, 0) }])
}

fn get_open_loss(harness: &TestHarness) -> Option<DataLoss> {
    harness.incident_tracker.iter_open().find_map(|incident| match &*incident.detail {
        Detail::DataLoss(loss) => Some(loss.clone()),
        _ => None,
    })
}

fn get_lost_count(harness: &TestHarness) -> Option<u64> {
    get_open_loss(harness).map(|loss| loss.totals.lost_count)
}

fn list_notifications(harness: &TestHarness) -> Vec<(IncidentKind, Event, Option<CloseReason>)> {
    harness
        .notifications
        .iter()
        .map(|(_, notification)| (notification.key.kind, notification.event, notification.close_reason))
        .collect()
}

#[test]
fn deleting_the_backlog_of_an_offline_group_is_a_loss_and_no_recovery() {
    let mut harness = TestHarness::new([build_rule("*")]);
    harness.scan_repeatedly(700, build_log_group(0, 10, 0, 60));
    harness.scan_repeatedly(100, build_log_group(0, 10, 60, 60));
    let expected = [
        (IncidentKind::Consumption, Event::Opened, None),
        (IncidentKind::DataLoss, Event::Opened, None),
        (IncidentKind::Consumption, Event::Withdrawn, Some(CloseReason::MessagesLost)),
    ];
    assert_eq!(list_notifications(&harness), expected);
    let gap = get_open_loss(&harness).unwrap().gaps.remove(0);
    assert_eq!((gap.partition.as_str(), gap.expected_offset, gap.resumed_offset), ("orders[0]", 10, 60));
}

#[test]
fn jump_past_the_gap_is_a_loss_and_no_consumption_also_across_a_restart() {
    for is_restarted in [false, true] {
        let mut harness = TestHarness::new([]);
        for committed in 40..=44 {
            harness.scan_group(build_log_group(1, committed, 0, 1000));
        }
        if is_restarted {
            harness.simulate_restart();
        }
        harness.scan_group(build_log_group(1, 901, 900, 1000));
        let summary = harness.scan_group(build_log_group(1, 902, 900, 1000));
        assert_eq!(get_lost_count(&harness), Some(856));
        assert_eq!(summary.consume_rate, Some(if is_restarted { 0.1 } else { 5.0 / 60.0 }));
        assert_eq!(harness.simulate_outage(10)[0].loss.totals.lost_count, 856);
    }
}

#[test]
fn skipping_a_reported_gap_is_neither_a_second_loss_nor_consumption() {
    let mut harness = TestHarness::new([]);
    harness.scan_repeatedly(30, build_log_group(1, 44, 0, 1000));
    harness.scan_repeatedly(30, build_log_group(1, 44, 900, 1000));
    harness.simulate_restart();
    harness.scan_group(build_log_group(1, 44, 900, 1000));
    assert_eq!(harness.scan_group(build_log_group(1, 1000, 900, 1000)).consume_rate, Some(0.0));
    assert_eq!(get_lost_count(&harness), Some(856));
}

#[test]
fn new_gaps_join_the_open_incident_and_reopen_it_after_an_acknowledgement() {
    let mut harness = TestHarness::new([]);
    harness.scan_group(build_log_group(1, 0, 0, 100));
    harness.scan_repeatedly(30, build_log_group(1, 0, 20, 100));
    harness.scan_repeatedly(30, build_log_group(1, 0, 50, 100));
    assert_eq!(get_lost_count(&harness), Some(50));
    harness.incident_tracker.acknowledged_ids =
        harness.incident_tracker.iter_open().map(|incident| incident.id.clone()).collect();
    harness.scan_group(build_log_group(1, 0, 50, 100));
    harness.simulate_restart();
    harness.scan_repeatedly(30, build_log_group(1, 0, 50, 100));
    assert_eq!(get_lost_count(&harness), None);
    assert_eq!(harness.scan_repeatedly(30, build_log_group(1, 0, 70, 100)).loss.totals.lost_count, 70);
    assert_eq!(get_lost_count(&harness), Some(20));
    assert_eq!(harness.list_events(), [Event::Opened, Event::Acknowledged, Event::Opened]);
}

#[test]
fn incident_outlives_its_group_and_counts_the_losses_of_a_successor() {
    let mut harness = TestHarness::new([]);
    for _ in 0..2 {
        harness.scan_group(build_log_group(0, 0, 0, 50));
        harness.scan_repeatedly(30, build_log_group(0, 0, 50, 50));
        for _ in 0..30 {
            harness.scan_snapshot(Snapshot::default());
        }
    }
    assert_eq!(get_lost_count(&harness), Some(100));
    assert_eq!(harness.list_events(), [Event::Opened]);
}

#[test]
fn loss_before_the_first_scan_is_reported_unless_the_group_is_abandoned() {
    let mut harness = TestHarness::new([]);
    assert_eq!(harness.scan_repeatedly(100, build_log_group(0, 44, 900, 1000)).lost_count, 856);
    assert_eq!(get_lost_count(&harness), None);
    harness.scan_group(build_log_group(1, 950, 900, 1000));
    assert_eq!(get_lost_count(&harness), Some(856));

    let mut harness = TestHarness::new([build_rule("*")]);
    harness.scan_repeatedly(20, build_log_group(0, 44, 900, 1000));
    assert_eq!(get_lost_count(&harness), Some(856));
}

#[test]
fn truncation_and_recreation_report_the_unread_messages_as_a_lower_bound() {
    let with_id = |group, topic_id| modify_partition_id(group, |partition_id| partition_id.topic_id = topic_id);
    let cases = [
        (build_log_group(1, 10, 0, 100), build_log_group(1, 10, 0, 60), GapCause::Truncation, Some(40)),
        (build_log_group(1, 100, 0, 100), build_log_group(1, 100, 0, 60), GapCause::Truncation, None),
        (build_log_group(1, 10, 0, 100), build_log_group(1, None, 0, 0), GapCause::TopicRecreated, Some(90)),
        (
            with_id(build_log_group(1, 10, 0, 100), 1),
            with_id(build_log_group(1, None, 0, 500), 2),
            GapCause::TopicRecreated,
            Some(90),
        ),
    ];
    for (before, after, cause, expected_count) in cases {
        let mut harness = TestHarness::new([]);
        harness.scan_repeatedly(20, before);
        harness.scan_repeatedly(50, after);
        let loss = get_open_loss(&harness).unwrap();
        assert_eq!(loss.gaps.iter().map(|gap| gap.cause).collect::<Vec<_>>(), [cause]);
        assert_eq!(loss.totals.get_known_count(), expected_count);
    }
}

#[test]
fn topic_that_is_recreated_after_a_pause_is_compared_with_its_predecessor() {
    let mut harness = TestHarness::new([]);
    harness.scan_group(build_log_group(1, 10, 0, 100));
    harness.scan_repeatedly(100, build_group(1, []));
    harness.simulate_restart();
    harness.scan_repeatedly(20, build_log_group(1, 3, 0, 5));
    assert_eq!(get_open_loss(&harness).unwrap().gaps[0].cause, GapCause::TopicRecreated);
    assert_eq!(get_lost_count(&harness), Some(90));
}

#[test]
fn seeks_purged_repartition_topics_and_one_stale_end_are_no_loss() {
    let repartition =
        |group| modify_partition_id(group, |partition_id| partition_id.topic = "app-store-repartition".into());
    let scenarios = [
        [build_log_group(0, 44, 0, 1000), build_log_group(0, 950, 0, 1000), build_log_group(0, 950, 900, 1000)],
        [build_log_group(0, 950, 900, 1000), build_log_group(0, 0, 900, 1000), build_log_group(1, 905, 900, 1000)],
        [
            repartition(build_log_group(1, 0, 0, 900)),
            repartition(build_log_group(1, 900, 900, 900)),
            repartition(build_log_group(1, 900, 900, 900)),
        ],
    ];
    for scenario in scenarios {
        let mut harness = TestHarness::new([build_rule("*")]);
        for group in scenario {
            harness.scan_repeatedly(50, group);
        }
        assert_eq!(get_open_loss(&harness), None);
    }
    let mut harness = TestHarness::new([]);
    for end in [100, 90, 100, 90, 110] {
        harness.scan_group(build_log_group(1, 10, 0, end));
    }
    assert_eq!(get_open_loss(&harness), None);
}

#[test]
fn expired_markers_and_compacted_offsets_are_no_loss() {
    let mut harness = TestHarness::new([build_rule("*")]);
    harness.respond_to_probe =
        |probe, _| ProbeResult::Read(ProbeRead { reached_offset: probe.until, ..ProbeRead::default() });
    harness.scan_repeatedly(30, build_log_group(1, 100, 0, 150));
    harness.simulate_restart();
    harness.scan_repeatedly(100, build_log_group(1, 100, 150, 150));
    assert_eq!(harness.list_events(), []);

    // The marker after the last transaction expired before the first scan.
    let mut harness = TestHarness::new([build_rule("*")]);
    harness.scan_repeatedly(100, build_log_group(1, 100, 101, 101));
    assert_eq!(harness.list_events(), []);
}

#[test]
fn group_that_a_route_reads_or_a_rule_ignores_has_no_incident() {
    let mut route_harness = TestHarness::new([]);
    route_harness.incident_tracker.overlaps.route_groups.insert("billing".into());
    for mut harness in [route_harness, TestHarness::new([Rule { ignore: Some(true), ..build_rule("*") }])] {
        harness.scan_group(build_log_group(1, 0, 0, 50));
        harness.scan_repeatedly(30, build_log_group(1, 0, 50, 50));
        harness.rules = Rules::default();
        assert_eq!(harness.scan_group(build_log_group(1, 0, 50, 50)).loss.totals.lost_count, 50);
        assert_eq!(harness.list_events(), []);
    }
}

#[test]
fn queue_that_empties_with_no_consumer_and_no_ack_has_lost_its_messages() {
    let mut harness = TestHarness::new([build_rule("*")]);
    harness.scan_repeatedly(700, build_queue(0, 50, 7));
    harness.simulate_restart();
    harness.scan_repeatedly(100, build_queue(0, 0, 7));
    assert_eq!(get_lost_count(&harness), Some(50));
    assert_eq!(
        list_notifications(&harness)[2..],
        [(IncidentKind::Consumption, Event::Withdrawn, Some(CloseReason::MessagesLost))]
    );
}

#[test]
fn late_statistics_and_dead_lettering_are_no_loss() {
    let with_exchange = |group| Group { has_dead_letter_exchange: true, ..group };
    let scenarios = [
        [build_queue(0, 0, 0), build_queue(0, 0, 50)],
        [build_queue(0, 50, 50), build_queue(0, 0, 50)],
        [with_exchange(build_queue(0, 0, 0)), with_exchange(build_queue(0, 0, 0))],
    ];
    for [first, last] in scenarios {
        let mut harness = TestHarness::new([]);
        harness.scan_repeatedly(50, build_queue(0, 50, 0));
        harness.scan_group(first);
        harness.scan_repeatedly(100, last);
        assert_eq!(get_open_loss(&harness), None);
    }
}

proptest! {
    #![proptest_config(build_proptest_config())]

    /// The application deletes what it has committed, and the start is read after the commit.
    #[test]
    fn group_that_keeps_up_with_a_moving_start_loses_nothing(steps in prop::collection::vec((0..5000i64, any::<bool>(), 0..10u8), 1..60)) {
        let mut harness = TestHarness::new([build_rule("*")]);
        let mut end = 0;
        for (produced_count, is_start_ahead, fault) in steps {
            let committed = end;
            end += produced_count;
            match fault {
                0 => harness.simulate_restart(),
                1 => drop(harness.simulate_outage(10)),
                _ => {}
            }
            harness.scan_group(build_log_group(1, committed, if is_start_ahead { end } else { committed }, end));
        }
        prop_assert_eq!(get_open_loss(&harness), None);
    }

    #[test]
    fn each_offset_that_an_offline_group_loses_is_counted_once(steps in prop::collection::vec((0..40i64, 0..10u8), 1..40)) {
        let mut harness = TestHarness::new([]);
        harness.scan_repeatedly(20, build_log_group(0, 0, 0, 10_000));
        let mut start = 0;
        for (deleted_count, fault) in steps {
            start += deleted_count;
            match fault {
                0 => harness.simulate_restart(),
                1 => drop(harness.simulate_outage(10)),
                _ => {}
            }
            harness.scan_group(build_log_group(0, 0, start, 10_000));
        }
        harness.scan_repeatedly(20, build_log_group(0, 0, start, 10_000));
        prop_assert_eq!(get_lost_count(&harness).unwrap_or(0), start.unsigned_abs());
    }
}
