use std::sync::Arc;

use jiff::Timestamp;

use crate::{
    expiry::{Capacity, Expiry, MissingInput, QueueState, Retention, RetentionScope, RetentionTable},
    incident::{CloseReason, Event, IncidentKind},
    report::GroupSummary,
    rules::Rule,
    snapshot::{Condition, Counter, Group, Partition, Position},
    testing::{TestHarness, build_group, build_partition, build_rule, secs},
    track::{MessageRef, ProbeRead, ProbeResult},
    verdict::Verdict,
};

const HOUR: u64 = 3600;
/// The end offset at the start of a test. Ten messages arrive each second.
const INITIAL_END: i64 = 100_000_000;
const START_SECOND: i64 = 1_800_000_000;

/// A group on one partition of a topic with a constant produce rate.
struct LogFixture {
    harness: TestHarness,
    retention: Result<Retention, crate::Name>,
    consumer_count: u32,
    committed: i64,
    start: i64,
}

impl LogFixture {
    fn new(max_age_seconds: u64, age_seconds: u64, rules: impl IntoIterator<Item = Rule>) -> Self {
        let mut harness = TestHarness::new(rules);
        harness.respond_to_probe = |probe, _| {
            let time = Timestamp::from_second(START_SECOND + (probe.from - INITIAL_END) / 10).ok();
            let first_message = Some(MessageRef { offset: probe.from, time, ..MessageRef::default() });
            ProbeResult::Read(ProbeRead { reached_offset: probe.from + 1, deliverable_count: 1, first_message })
        };
        let retention = Ok(Retention { max_age: Some(secs(max_age_seconds)), ..Retention::default() });
        Self { harness, retention, consumer_count: 1, committed: INITIAL_END - age_seconds as i64 * 10, start: 0 }
    }

    /// Consumes `consumed_count` messages in each scan interval, in which 100 arrive. Returns the last summary.
    fn run_scans(&mut self, scan_count: usize, consumed_count: i64) -> GroupSummary {
        (0..scan_count).map(|_| self.run_scan(consumed_count)).last().unwrap()
    }

    fn run_scan(&mut self, consumed_count: i64) -> GroupSummary {
        let end = INITIAL_END + (self.harness.now.as_second() + 10 - START_SECOND) * 10;
        self.committed = end.min(self.committed + consumed_count);
        let mut table = RetentionTable::new(RetentionScope::Topic);
        table.entries.insert("orders".into(), self.retention.clone());
        self.harness.tracker.retention = Some(Arc::new(table));
        let mut partition = build_partition(0, self.committed, end);
        if let Position::Offsets(offsets) = &mut partition.position {
            offsets.start = self.start;
        }
        self.harness.scan_group(build_group(self.consumer_count, [partition]))
    }
}

fn list_events(harness: &TestHarness, kind: IncidentKind) -> Vec<(Event, Option<CloseReason>)> {
    let notifications = harness.notifications.iter().map(|(_, notification)| notification);
    let selected = notifications.filter(|notification| notification.key.kind == kind);
    let events = selected.map(|notification| (notification.event, notification.close_reason));
    events.filter(|(event, _)| *event != Event::Reminder).collect()
}

const OPENED: (Event, Option<CloseReason>) = (Event::Opened, None);
const RESOLVED: (Event, Option<CloseReason>) = (Event::Resolved, Some(CloseReason::Recovered));

#[test]
fn backlog_past_its_retention_alerts_once_although_it_shrinks_slowly() {
    let mut fixture = LogFixture::new(60, 83, []);
    assert_eq!(fixture.run_scans(1, 104).verdict, Verdict::Lagging);
    let summary = fixture.run_scans(5, 104);
    assert_eq!((summary.verdict, summary.get_expiry()), (Verdict::Lagging, Expiry::After(0)));
    assert_eq!(summary.estimate_catch_up_time().unwrap().as_secs() / 60, 33);
    assert_eq!(fixture.harness.list_events(), [Event::Opened]);

    let summary = fixture.run_scans(250, 104);
    assert_eq!((summary.verdict, summary.expiry), (Verdict::Ok, None));
    assert_eq!(list_events(&fixture.harness, IncidentKind::Expiry), [OPENED, RESOLVED]);
}

#[test]
fn groups_that_will_read_their_backlog_in_time_raise_no_alert() {
    // A healthy consumer, one that gains on the limit, one with a constant delay, and a replay from the log's start.
    for (max_age, age, consumed_count) in
        [(20, 5, 100), (HOUR, 3400, 150), (HOUR, 2400, 100), (168 * HOUR, 200 * HOUR, 10_000)]
    {
        let mut fixture = LogFixture::new(max_age, age, []);
        assert_eq!(fixture.run_scans(400, consumed_count).verdict, Verdict::Ok);
        assert_eq!(fixture.harness.list_events(), [], "age {age} of {max_age}");
    }
}

#[test]
fn consumer_that_commits_every_five_minutes_and_gains_raises_no_alert() {
    let mut fixture = LogFixture::new(168 * HOUR, 160 * HOUR, []);
    for _ in 0..30 {
        fixture.run_scans(29, 0);
        fixture.run_scans(1, 6000);
    }
    assert_eq!(fixture.harness.list_events(), []);
}

#[test]
fn nightly_consumer_alerts_only_near_the_end_of_the_retention() {
    let mut fixture =
        LogFixture::new(72 * HOUR, 53 * HOUR, [Rule { stall_after: Some(secs(99 * HOUR)), ..build_rule("*") }]);
    fixture.consumer_count = 0;
    assert_eq!(fixture.run_scans(180, 0).get_expiry(), Expiry::After(18 * HOUR + 1800));
    assert_eq!(fixture.harness.list_events(), []);
    fixture.run_scans(14 * 360 + 30, 0);
    assert_eq!(list_events(&fixture.harness, IncidentKind::Expiry), [OPENED, (Event::Worsened, None)]);
}

#[test]
fn abandoned_ignored_and_disabled_groups_report_the_time_and_raise_no_alert() {
    let ignoring_rule = Rule { ignore: Some(true), ..build_rule("*") };
    let disabling_rule = Rule { min_time_to_expiry: Some(secs(0)), ..build_rule("*") };
    for (consumer_count, rule) in [(0, None), (1, Some(ignoring_rule)), (1, Some(disabling_rule))] {
        let mut fixture = LogFixture::new(60, 83, rule);
        fixture.consumer_count = consumer_count;
        assert_eq!(fixture.run_scans(20, 0).get_expiry(), Expiry::After(0));
        assert_eq!(fixture.harness.list_events(), []);
    }
}

#[test]
fn restart_outage_and_unreadable_settings_do_not_resolve_the_incident() {
    let mut fixture = LogFixture::new(HOUR, 3500, []);
    fixture.run_scans(10, 50);
    fixture.harness.simulate_restart();
    fixture.run_scans(10, 50);
    fixture.harness.simulate_outage(60);
    fixture.retention = Err("denied".into());
    let summary = fixture.run_scans(10, 50);
    assert_eq!(summary.get_expiry(), Expiry::Unknown(MissingInput::UnreadableSettings("denied".into())));
    assert_eq!(summary.verdict, Verdict::Ok);
    assert_eq!(list_events(&fixture.harness, IncidentKind::Expiry), [OPENED]);

    fixture.retention = Ok(Retention::default());
    assert_eq!(fixture.run_scans(4, 50).get_expiry(), Expiry::Never);
    assert_eq!(list_events(&fixture.harness, IncidentKind::Expiry), [OPENED, RESOLVED]);
}

#[test]
fn data_loss_incident_replaces_the_expiry_incident() {
    let mut fixture = LogFixture::new(60, 83, []);
    fixture.run_scans(5, 0);
    fixture.start = fixture.committed + 100;
    fixture.run_scans(20, 0);
    assert_eq!(list_events(&fixture.harness, IncidentKind::DataLoss), [OPENED]);
    let closed = (Event::Withdrawn, Some(CloseReason::MessagesLost));
    assert_eq!(list_events(&fixture.harness, IncidentKind::Expiry), [OPENED, closed]);
}

#[test]
fn size_limit_gives_the_time_in_which_the_producer_fills_it() {
    let mut fixture = LogFixture::new(0, 100, []);
    fixture.retention = Ok(Retention { capacity: Capacity::Messages(10_000), ..Retention::default() });
    assert_eq!(fixture.run_scans(10, 100).get_expiry(), Expiry::After(900));
    assert_eq!(fixture.run_scans(100, 50).get_expiry(), Expiry::After(400));
    assert_eq!(fixture.harness.list_events(), []);
    fixture.run_scans(40, 50);
    assert_eq!(fixture.harness.list_events(), [Event::Opened]);
}

/// Scans a queue with a TTL of 300 s, and messages without timestamps.
fn scan_queue(harness: &mut TestHarness, counts: (u64, u64, u64), condition: Option<Condition>) -> GroupSummary {
    let (published_count, finished_count, backlog_count) = counts;
    let published_count = Some(published_count);
    let mut table = RetentionTable::new(RetentionScope::Queue);
    let queue = Some(QueueState { ready_count: backlog_count, published_count });
    table.entries.insert("billing".into(), Ok(Retention { max_age: Some(secs(300)), queue, ..Retention::default() }));
    harness.tracker.retention = Some(Arc::new(table));
    let counter =
        Counter { backlog_count, published_count, finished_count: Some(finished_count), ..Counter::default() };
    let partition = Partition { position: Position::Counter(counter), ..build_partition(0, 0, 0) };
    let consumer_count = u32::from(condition.is_none());
    harness.scan_group(Group { conditions: Vec::from_iter(condition), ..build_group(consumer_count, [partition]) })
}

#[test]
fn queue_age_comes_from_the_publish_counter_and_continuous_expiry_stays_one_incident() {
    let mut harness = TestHarness::new([]);
    for scan_index in 0..200 {
        let counts = (scan_index * 100, scan_index * 50, (scan_index * 50).min(3000));
        let summary = scan_queue(&mut harness, counts, None);
        if scan_index == 20 {
            assert_eq!(summary.get_expiry(), Expiry::After(200));
            assert_eq!(harness.list_events(), []);
        }
    }
    assert_eq!(list_events(&harness, IncidentKind::Expiry), [OPENED, (Event::Worsened, None)]);
}

#[test]
fn inherited_queue_backlog_has_an_unknown_age_and_a_delay_queue_never_expires() {
    let summary = scan_queue(&mut TestHarness::new([]), (500, 0, 500), None);
    assert_eq!(summary.get_expiry(), Expiry::Unknown(MissingInput::Age));
    let summary = scan_queue(&mut TestHarness::new([]), (500, 0, 500), Some(Condition::DelayQueue));
    assert_eq!(summary.get_expiry(), Expiry::Never);
}
