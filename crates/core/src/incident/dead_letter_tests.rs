//! Timelines of the incidents of dead letters and skipped messages.

use std::{ops::Range, sync::Arc};

use proptest::prelude::*;

use super::{Event::*, *};
use crate::{
    Tick,
    dead_letter_source::{DeadLetterListing, ListedPartition, ListedQueue, ListedTopic},
    glob::Glob,
    log::{LogPartition, LogRange},
    message::Message,
    records::{SkipPosition, SkipState, SkippedMessage},
    rules::{Rule, Rules},
    snapshot::{BrokerKind, Condition, Counter, Failures, Group, Partition, PartitionId, Position, Snapshot},
    testing::*,
};

const TOPIC: &str = "orders.DLT";
const PARTITION: LogPartition = LogPartition { broker: None, index: 0 };

fn build_partition_id(topic: &str) -> Arc<PartitionId> {
    Arc::new(PartitionId { topic: topic.into(), broker: None, index: Some(0), topic_id: 0 })
}

fn build_topic(name: &str, offsets: Range<i64>) -> ListedTopic {
    let partition = ListedPartition { partition_id: build_partition_id(name), offsets, newest_at: None };
    ListedTopic { name: name.into(), partitions: vec![partition], error: None }
}

fn scan_topics(harness: &mut TestHarness, scan_count: usize, groups: &[Group], topics: &[ListedTopic]) {
    for _ in 0..scan_count {
        let dead_letters = Some(DeadLetterListing { topics: topics.to_vec(), ..DeadLetterListing::default() });
        harness.scan_snapshot(Snapshot { groups: groups.to_vec(), dead_letters, ..Snapshot::default() });
    }
}

fn scan_offsets(harness: &mut TestHarness, scan_count: usize, offsets: Range<i64>) {
    scan_topics(harness, scan_count, &[], &[build_topic(TOPIC, offsets)]);
}

fn record_redrive(harness: &mut TestHarness, topic: &str, offsets: Range<i64>) {
    let ledger = harness.ledger.topics.entry(topic.to_owned()).or_default();
    ledger.reconcile_ranges(0, &[LogRange { partition: PARTITION, start: 0, end: i64::MAX }]);
    ledger.insert_range(&PARTITION, offsets, None);
}

fn acknowledge_incidents(harness: &mut TestHarness) {
    let ids = harness.incident_tracker.iter_open().map(|incident| incident.id.clone()).collect();
    harness.incident_tracker.acknowledged_ids = ids;
}

fn list_close_reasons(harness: &TestHarness) -> Vec<CloseReason> {
    harness.notifications.iter().filter_map(|(_, notification)| notification.close_reason).collect()
}

/// Returns a harness in which `TOPIC` had 40 old dead letters, and has received 5 more.
fn open_incident() -> TestHarness {
    let mut harness = TestHarness::new([]);
    scan_offsets(&mut harness, 5, 0..40);
    assert_eq!(harness.list_events(), []);
    harness.simulate_restart();
    scan_offsets(&mut harness, 100, 0..45);
    assert_eq!(harness.list_events(), [Opened]);
    harness
}

#[test]
fn incident_resolves_only_when_every_new_dead_letter_is_handled() {
    let mut harness = open_incident();
    record_redrive(&mut harness, TOPIC, 41..45);
    harness.simulate_restart();
    scan_offsets(&mut harness, 10, 0..45);
    let denied = ListedTopic { partitions: Vec::new(), error: Some("denied".into()), ..build_topic(TOPIC, 0..0) };
    scan_topics(&mut harness, 30, &[], &[denied]);
    let report = harness.report.as_ref().unwrap();
    assert_eq!((report.dead_letters.sources[0].depth, &report.error), (None, &None));
    assert_eq!(harness.list_events(), [Opened]);
    record_redrive(&mut harness, TOPIC, 40..41);
    scan_offsets(&mut harness, 10, 0..45);
    assert_eq!(harness.list_events(), [Opened, Resolved]);
    assert_eq!(harness.report.unwrap().dead_letters.sources[0].pending_count, Some(40));
}

#[test]
fn retention_and_deletion_are_not_recoveries() {
    for topics in [vec![build_topic(TOPIC, 45..45)], Vec::new()] {
        let mut harness = open_incident();
        // A group that is behind the start offset has no lag, and has not consumed the deleted messages.
        let mut partition = Partition { partition_id: build_partition_id(TOPIC), ..build_partition(0, 44, 45) };
        if let Position::Offsets(offsets) = &mut partition.position {
            offsets.start = 45;
        }
        harness.rules = Rules::new(vec![Rule { ignore: Some(true), ..build_rule("billing") }]);
        scan_topics(&mut harness, 20, &[build_group(1, [partition])], &topics);
        assert_eq!(list_close_reasons(&harness), [CloseReason::DeadLettersDeleted]);
    }
}

#[test]
fn topic_that_a_scan_omits_once_has_no_new_dead_letters() {
    let mut harness = TestHarness::new([]);
    scan_offsets(&mut harness, 2, 0..40);
    scan_topics(&mut harness, 2, &[], &[]);
    scan_offsets(&mut harness, 2, 0..40);
    assert_eq!(harness.list_events(), []);
    scan_topics(&mut harness, 2, &[], &[]);
    scan_offsets(&mut harness, 2, 0..3);
    assert_eq!(harness.list_events(), [Opened]);
}

#[test]
fn acknowledgement_closes_the_incident_after_the_burst_and_later_letters_open_another() {
    let mut harness = open_incident();
    acknowledge_incidents(&mut harness);
    (46..60).for_each(|end| scan_offsets(&mut harness, 1, 0..end));
    assert_eq!(list_close_reasons(&harness), []);
    scan_offsets(&mut harness, 100, 0..59);
    assert_eq!(list_close_reasons(&harness), [CloseReason::Acknowledged]);
    scan_offsets(&mut harness, 1, 0..60);
    let (_, notification) = harness.notifications.last().unwrap();
    let Detail::DeadLetters(dead_letters) = &*notification.detail else { panic!("{notification:?}") };
    assert_eq!((notification.event, dead_letters.new_count, dead_letters.pending_count), (Opened, 1, Some(1)));
}

#[test]
fn first_messages_of_a_new_topic_notify_the_readers_of_its_origin() {
    let mut harness = TestHarness::new([Rule { notify: vec!["team".into()], ..build_rule("billing") }]);
    let groups = [build_group(1, [build_partition(0, 5, 5)])];
    scan_topics(&mut harness, 1, &groups, &[]);
    scan_topics(&mut harness, 1, &groups, &[build_topic(TOPIC, 0..2)]);
    let [(recipient, notification)] = &harness.notifications[..] else { panic!("{:?}", harness.notifications) };
    assert_eq!((recipient, notification.key.group.as_deref()), (&Recipient::Channel("team".into()), Some(TOPIC)));
}

#[test]
fn rule_names_a_topic_without_alerting_on_its_old_messages_and_limits_its_rate() {
    let mut harness = TestHarness::new([]);
    scan_topics(&mut harness, 1, &[], &[]);
    let dead_letter_topics = vec![Glob::new("*.failed")];
    let rule = Rule { dead_letter_topics, max_new_dead_letters: Some(3), ..build_rule("billing-*") };
    harness.rules = Rules::new(vec![rule]);
    for end in [40, 43] {
        scan_topics(&mut harness, 70, &[], &[build_topic("orders.failed", 0..end)]);
    }
    assert_eq!(harness.list_events(), []);
    scan_topics(&mut harness, 70, &[], &[build_topic("orders.failed", 0..47)]);
    assert_eq!(list_close_reasons(&harness), [CloseReason::NoNewFailures]);
}

#[test]
fn ignored_dead_letters_stay_old_after_the_rule_is_removed() {
    let mut harness = TestHarness::new([Rule { ignore_dead_letters: Some(true), ..build_rule("orders*") }]);
    scan_offsets(&mut harness, 1, 0..0);
    scan_offsets(&mut harness, 2, 0..5);
    harness.rules = Rules::default();
    scan_offsets(&mut harness, 2, 0..5);
    assert_eq!(harness.list_events(), []);
}

#[test]
fn failures_dead_letters_and_their_redrive_are_one_incident() {
    let topic = "%DLQ%billing";
    let scan_failures = |harness: &mut TestHarness, scan_count, retry_count, dead_count: i64| {
        let dead_letters = vec![(None, dead_count as u64)];
        let failures = Some(Failures { retry_count, dead_letters, ..Failures::default() });
        let group = Group { failures, ..build_group(1, [build_partition(0, 4, 4)]) };
        scan_topics(harness, scan_count, &[group], &[build_topic(topic, 0..dead_count)]);
    };
    for (early_retry_count, scan_count, expected_events) in
        [(0, 3, &[Opened, Resolved][..]), (0, 100, &[Opened, Resolved]), (4, 100, &[Opened, Repeated, Resolved])]
    {
        let mut harness = TestHarness::new([]);
        harness.broker_kind = BrokerKind::RocketMq;
        scan_failures(&mut harness, 1, 0, 0);
        scan_failures(&mut harness, 3, early_retry_count, 0);
        scan_failures(&mut harness, scan_count, early_retry_count, 4);
        harness.simulate_restart();
        // A redrive publishes to the group's retry topic.
        record_redrive(&mut harness, topic, 0..4);
        scan_failures(&mut harness, 100, early_retry_count + 4, 4);
        assert_eq!(harness.list_events(), expected_events);
        assert_eq!(BTreeSet::from_iter(harness.notifications.iter().map(|(_, sent)| &sent.incident_id)).len(), 1);
    }
}

fn scan_queue(harness: &mut TestHarness, scan_count: usize, depth: u64, ack_count: u64) {
    let counter = Counter { backlog_count: depth, finished_count: Some(ack_count), ..Counter::default() };
    let partition = Partition { position: Position::Counter(counter), ..build_partition(0, 0, 0) };
    let conditions = vec![Condition::DeadLetterQueue { is_certain: true }];
    let queue = ListedQueue { name: "billing".into(), origins: Vec::new(), has_ttl: true };
    for _ in 0..scan_count {
        let groups = vec![Group { conditions: conditions.clone(), ..build_group(0, [partition.clone()]) }];
        let dead_letters = Some(DeadLetterListing { queues: vec![queue.clone()], ..DeadLetterListing::default() });
        harness.scan_snapshot(Snapshot { groups, dead_letters, ..Snapshot::default() });
    }
}

#[test]
fn queue_resolves_when_it_and_the_store_are_empty_unless_its_messages_expired() {
    for (collected_count, expected_reason) in [(9, CloseReason::Recovered), (0, CloseReason::DeadLettersDeleted)] {
        let mut harness = TestHarness::new([]);
        harness.broker_kind = BrokerKind::RabbitMq;
        scan_queue(&mut harness, 3, 7, 0);
        assert_eq!(harness.list_events(), []);
        scan_queue(&mut harness, 3, 9, 0);
        harness.ledger.stored_counts.insert("billing".into(), collected_count);
        scan_queue(&mut harness, 10, 0, collected_count);
        assert_eq!(harness.incident_tracker.iter_open().count(), usize::from(collected_count > 0));
        harness.ledger.stored_counts.clear();
        scan_queue(&mut harness, 10, 0, collected_count);
        assert_eq!(list_close_reasons(&harness), [expected_reason]);
    }
}

#[test]
fn each_skip_is_announced_once_and_the_incident_lasts_while_one_is_stored() {
    let mut harness = TestHarness::new([]);
    scan_topics(&mut harness, 1, &[], &[]);
    let started_at = harness.now;
    let build_message = |number, offset, state| SkippedMessage {
        number,
        cluster: "trade".into(),
        group: "billing".into(),
        topic: "orders".into(),
        position: SkipPosition::Log { partition: PARTITION, offset, from: 0, to: 0 },
        fingerprint: 0,
        state,
        skipped_at: started_at,
        actor: "ana".into(),
        size: 0,
        message: Message::default(),
    };
    let mut evaluate = |messages: &[SkippedMessage]| {
        harness.simulate_restart();
        scan_topics(&mut harness, 1, &[], &[]);
        let group =
            SkippedGroup { group: "billing".into(), stored_count: messages.len() as u64, unannounced: messages.into() };
        let groups = Vec::from_iter((!messages.is_empty()).then_some(group));
        let evaluator =
            ClusterEvaluator { rules: &harness.rules, fallback_rule: &build_ops_rule(), scan_interval: secs(10) };
        let tick = Tick { now: harness.now, elapsed: secs(10) };
        let report = harness.report.as_ref().unwrap();
        let changes = evaluator.evaluate_skipped_messages(&mut harness.incident_tracker, report, &groups, tick);
        Vec::from_iter(changes.into_iter().flat_map(|change| change.notifications).map(|(_, notification)| {
            let Detail::Skipped(skipped) = &*notification.detail else { panic!("{notification:?}") };
            (notification.event, Vec::from_iter(skipped.skips.iter().map(|skip| (skip.first_offset, skip.last_offset))))
        }))
    };
    let mut messages = vec![
        build_message(1, 7, SkipState::Skipped),
        build_message(2, 8, SkipState::Skipped),
        build_message(3, 20, SkipState::Pending),
    ];
    assert_eq!(evaluate(&messages), [(Opened, vec![(7, 8)])]);
    assert_eq!(evaluate(&messages), []);
    messages[2].state = SkipState::Skipped;
    assert_eq!(evaluate(&messages), [(Repeated, vec![(20, 20)])]);
    assert_eq!(evaluate(&messages[..1]), []);
    assert_eq!(evaluate(&[]), [(Resolved, vec![])]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..build_proptest_config() })]

    #[test]
    fn incident_is_open_exactly_while_a_new_dead_letter_is_pending(
        steps in prop::collection::vec((0u8..4, 0..8i64, 1..4i64), 1..25),
    ) {
        let mut harness = TestHarness::new([]);
        let mut end = 10;
        let mut pending_offsets = BTreeSet::new();
        scan_offsets(&mut harness, 1, 0..end);
        for (action, distance, count) in steps {
            match action {
                0 => {
                    pending_offsets.extend(end..end + count);
                    end += count;
                }
                1 => {
                    let offsets = end - distance..(end - distance + count).min(end);
                    pending_offsets.retain(|offset| !offsets.contains(offset));
                    record_redrive(&mut harness, TOPIC, offsets);
                }
                2 => harness.simulate_restart(),
                _ => drop(harness.simulate_outage(10)),
            }
            scan_offsets(&mut harness, 4, 0..end);
            let is_open = harness.incident_tracker.iter_open().any(Incident::reports_dead_letters);
            prop_assert_eq!(is_open, !pending_offsets.is_empty());
        }
        prop_assert!(list_close_reasons(&harness).iter().all(|reason| *reason == CloseReason::Recovered));
    }
}
