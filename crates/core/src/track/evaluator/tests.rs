use super::*;
use crate::{
    snapshot::{Group, OffsetDensity, Offsets, Partition, Position},
    testing::{TestHarness, build_group, build_partition},
    track::{MessageRef, ProbeRead, ProbeResult},
};

fn with_offsets(mut partition: Partition, update: impl FnOnce(&mut Offsets)) -> Partition {
    let Position::Offsets(offsets) = &mut partition.position else { unreachable!() };
    update(offsets);
    partition
}

#[test]
fn group_without_commits_stalls_only_if_it_has_committed_before() {
    let build_uncommitted_group =
        |end| Group { conditions: vec![Condition::NoCommits], ..build_group(1, [build_partition(0, None, end)]) };
    let mut harness = TestHarness::new([]);
    assert_eq!(harness.scan_group(build_uncommitted_group(0)).verdict, Verdict::Ok);
    let summary = harness.scan_repeatedly(3600, build_uncommitted_group(5));
    assert_eq!((summary.verdict, summary.lag, summary.stall_duration), (Verdict::Unknown, None, Duration::ZERO));
    assert_eq!(harness.list_events(), []);

    harness.scan_group(build_group(1, [build_partition(0, 5, 5)]));
    harness.simulate_restart();
    harness.scan_group(build_uncommitted_group(0));
    assert_eq!(harness.scan_repeatedly(700, build_uncommitted_group(2)).verdict, Verdict::Stalled);
}

#[test]
fn commit_inside_a_transaction_stays_stalled_after_the_transaction_aborts() {
    let mut harness = TestHarness::new([]);
    // Every record belongs to the transaction.
    harness.respond_to_probe = |probe, _| {
        let first_message = probe.reads_uncommitted.then(|| MessageRef { offset: probe.from, ..MessageRef::default() });
        let deliverable_count = if probe.reads_uncommitted { probe.until.abs_diff(probe.from) } else { 0 };
        ProbeResult::Read(ProbeRead { reached_offset: probe.until, deliverable_count, first_message })
    };
    harness
        .scan_repeatedly(60, build_group(1, [with_offsets(build_partition(0, 3, 23), |offsets| offsets.stable = 1)]));
    harness.simulate_restart();
    let summary = harness.scan_repeatedly(600, build_group(1, [build_partition(0, 3, 23)]));
    assert_eq!((summary.verdict, summary.lag), (Verdict::Stalled, Some(20)));
    assert_eq!(harness.scan_group(build_group(1, [build_partition(0, 4, 23)])).lag, Some(0));
}

#[test]
fn owners_unfinished_offset_is_retained_while_there_is_no_commit() {
    let mut harness = TestHarness::new([]);
    assert_eq!(harness.scan_group(build_group(1, [build_partition(0, None, 8)])).lag, None);
    harness.scan_group(build_group(
        1,
        [with_offsets(build_partition(0, None, 8), |offsets| offsets.density = OffsetDensity::DenseFrom(0))],
    ));
    let summary = harness.scan_repeatedly(600, build_group(1, [build_partition(0, None, 8)]));
    assert_eq!((summary.verdict, summary.lag, summary.is_lag_partial), (Verdict::Stalled, Some(8), false));
}

#[test]
fn stranded_messages_are_never_a_stall_and_do_not_hide_one() {
    let stranded = Partition { role: PartitionRole::Stranded, ..build_partition(3, 1, 3) };
    let mut harness = TestHarness::new([]);
    let summary = harness.scan_repeatedly(3600, build_group(1, [build_partition(0, 5, 5), stranded.clone()]));
    assert_eq!((summary.verdict, summary.lag, summary.stall_duration), (Verdict::Blocked, Some(2), Duration::ZERO));
    let summary = harness.scan_repeatedly(700, build_group(1, [build_partition(0, 5, 6), stranded]));
    assert_eq!(summary.verdict, Verdict::Stalled);
    assert!(
        summary
            .reasons
            .iter()
            .any(|verdict_reason| matches!(verdict_reason, VerdictReason::Stranded { backlog_count: 2, .. }))
    );
}

#[test]
fn lag_is_an_upper_bound_when_a_probe_finds_undeliverable_offsets_and_stops_early() {
    let mut harness = TestHarness::new([]);
    assert!(
        !harness
            .scan_group(build_group(1, [build_partition(0, 0, 100)]))
            .reasons
            .contains(&VerdictReason::LagIsUpperBound)
    );
    harness.respond_to_probe = |probe, _| {
        ProbeResult::Read(ProbeRead {
            reached_offset: probe.from + 10,
            deliverable_count: 5,
            first_message: Some(MessageRef::default()),
        })
    };
    assert!(
        harness
            .scan_group(build_group(1, [build_partition(0, 1, 100)]))
            .reasons
            .contains(&VerdictReason::LagIsUpperBound)
    );
    assert!(
        !harness
            .scan_group(build_group(1, [build_partition(0, 90, 100)]))
            .reasons
            .contains(&VerdictReason::LagIsUpperBound)
    );
}

#[test]
fn sql_filter_is_retained_while_the_group_is_offline() {
    let mut harness = TestHarness::new([]);
    let subscriptions = Some([("orders".into(), None)].into());
    harness.scan_group(Group {
        subscriptions,
        conditions: vec![Condition::SqlFilter],
        ..build_group(1, [build_partition(0, 5, 5)])
    });
    assert!(
        harness
            .scan_group(build_group(0, [build_partition(0, 5, 9)]))
            .reasons
            .contains(&VerdictReason::Condition(Condition::SqlFilter))
    );
}
