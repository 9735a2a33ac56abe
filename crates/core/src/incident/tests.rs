use proptest::prelude::*;

use super::{Event::*, *};
use crate::Tick;
use crate::{
    glob::Glob,
    rules::{Rule, Rules},
    snapshot::{Condition, Failures, Group, Snapshot},
    testing::*,
};

fn build_lagging_group(committed: i64, lag: i64) -> Group {
    build_group(1, [build_partition(0, committed, committed + lag)])
}

#[test]
fn stall_with_no_rules_opens_reminds_and_resolves_once() {
    let mut harness = TestHarness::new([]);
    harness.scan_repeatedly(610 + 3600, build_lagging_group(7, 1));
    harness.simulate_restart();
    harness.scan_repeatedly(60, build_lagging_group(7, 1));
    harness.scan_repeatedly(3600, build_lagging_group(8, 0));
    assert_eq!(harness.list_events(), [Opened, Reminder, Resolved]);
    assert!(harness.notifications.iter().all(|(recipient, _)| *recipient == Recipient::Channel("ops".into())));
}

#[test]
fn abandoned_group_opens_incident_only_if_a_rule_matches() {
    let offline_group = build_group(0, [build_partition(0, 7, 900)]);
    let mut harness = TestHarness::new([]);
    harness.scan_repeatedly(7200, offline_group.clone());
    assert_eq!(harness.list_events(), []);
    harness.scan_group(build_lagging_group(7, 893));
    harness.scan_repeatedly(20, offline_group.clone());
    assert_eq!(harness.list_events(), [Opened]);

    let mut harness = TestHarness::new([build_rule("billing")]);
    harness.scan_repeatedly(700, offline_group);
    assert_eq!(harness.list_events(), [Opened]);
}

#[test]
fn lag_oscillating_around_limit_opens_one_incident() {
    let mut harness =
        TestHarness::new([Rule { max_lag: Some(100), reminder_interval: Some(secs(0)), ..build_rule("*") }]);
    (0..1000).for_each(|index| {
        drop(harness.scan_group(build_lagging_group(index * 10, if index % 20 < 3 { 101 } else { 95 })))
    });
    assert_eq!(harness.list_events(), [Opened]);
    (1000..1003).for_each(|index| drop(harness.scan_group(build_lagging_group(index * 10 + 100, 10))));
    assert_eq!(harness.list_events(), [Opened, Resolved]);
}

#[test]
fn violation_waits_for_fire_after_and_later_stall_notifies_once() {
    let mut harness = TestHarness::new([Rule { max_lag: Some(100), fire_after: Some(secs(60)), ..build_rule("*") }]);
    harness.scan_repeatedly(60, build_lagging_group(0, 500));
    harness.scan_group(build_lagging_group(500, 0));
    harness.scan_repeatedly(60, build_lagging_group(500, 500));
    assert_eq!(harness.list_events(), []);
    harness.scan_repeatedly(1200, build_lagging_group(500, 500));
    assert_eq!(harness.list_events(), [Opened, Worsened]);
}

#[test]
fn outage_is_one_incident_and_resolves_no_other() {
    let mut harness = TestHarness::new([build_rule("*")]);
    let build_snapshot = |lag| Snapshot {
        groups: (0..50)
            .map(|index| Group {
                name: format!("g{index}").into(),
                ..build_lagging_group(7, if index == 0 { lag } else { 0 })
            })
            .collect(),
        ..Snapshot::default()
    };
    (0..70).for_each(|_| drop(harness.scan_snapshot(build_snapshot(1))));
    harness.simulate_outage(1800);
    (0..3).for_each(|_| drop(harness.scan_snapshot(build_snapshot(1))));
    let events: Vec<_> =
        harness.notifications.iter().map(|(_, notification)| (notification.key.kind, notification.event)).collect();
    assert_eq!(
        events,
        [(IncidentKind::Consumption, Opened), (IncidentKind::Outage, Opened), (IncidentKind::Outage, Resolved)]
    );
}

#[test]
fn monitored_group_that_stays_unknown_or_blocked_opens_incident() {
    let blocked_group = Group { conditions: vec![Condition::ConsumptionDisabled], ..build_lagging_group(0, 5) };
    for group in [Group::unreadable("billing".into(), "denied"), blocked_group] {
        let mut monitored_harness = TestHarness::new([build_rule("*")]);
        let mut unmonitored_harness = TestHarness::new([]);
        monitored_harness.scan_repeatedly(600, group.clone());
        assert_eq!(monitored_harness.list_events(), []);
        monitored_harness.scan_group(group.clone());
        unmonitored_harness.scan_repeatedly(3600, group);
        assert_eq!((monitored_harness.list_events(), unmonitored_harness.list_events()), (vec![Opened], vec![]));
    }
}

#[test]
fn deleted_monitored_group_opens_incident_and_never_resolves() {
    let mut harness = TestHarness::new([Rule { reminder_interval: Some(secs(0)), ..build_rule("*") }]);
    harness.scan_group(build_lagging_group(0, 0));
    (0..100).for_each(|_| drop(harness.scan_snapshot(Snapshot::default())));
    assert_eq!(harness.list_events(), [Opened]);
    harness.now += crate::track::MISSING_RETENTION;
    harness.scan_snapshot(Snapshot::default());
    assert_eq!(harness.list_events(), [Opened, Withdrawn]);
}

#[test]
fn silence_expires_and_never_suppresses_closing_notification() {
    let mut harness = TestHarness::new([Rule { max_lag: Some(0), ..build_rule("*") }]);
    let build_silence = |until| Silence {
        cluster: Glob::new("*"),
        group: Glob::new("bill*"),
        until,
        comment: String::new(),
        author: String::new(),
    };
    harness.incident_tracker.silences.push(build_silence(harness.now + secs(100)));
    harness.scan_repeatedly(90, build_lagging_group(0, 5));
    assert_eq!(harness.list_events(), []);
    harness.scan_group(build_lagging_group(0, 5));
    harness.incident_tracker.silences.push(build_silence(harness.now + secs(86400)));
    harness.scan_repeatedly(7200, build_lagging_group(0, 5));
    harness.scan_repeatedly(30, build_lagging_group(5, 0));
    assert_eq!(harness.list_events(), [Opened, Resolved]);
}

#[test]
fn notified_recipients_receive_closing_notification_after_rule_change() {
    let build_email_rule = |address: &str| Rule { max_lag: Some(0), email: vec![address.into()], ..build_rule("*") };
    let mut harness = TestHarness::new([build_email_rule("a@example.com")]);
    harness.scan_group(build_lagging_group(0, 5));
    harness.rules = Rules::new(vec![build_email_rule("b@example.com")]);
    harness.scan_group(build_lagging_group(0, 5));
    harness.rules = Rules::new(vec![Rule { ignore: Some(true), ..build_rule("billing") }]);
    harness.scan_group(build_lagging_group(0, 5));
    assert_eq!(harness.list_events(), [Opened, Opened, Withdrawn, Withdrawn]);
}

#[test]
fn dead_letters_added_during_server_restart_are_detected() {
    let build_dead_letter_group = |consumed, count| Group {
        failures: Some(Failures { dead_letters: vec![(None, count)], ..Failures::default() }),
        ..build_lagging_group(consumed, 0)
    };
    let mut harness = TestHarness::new([Rule { max_new_dead_letters: Some(0), ..build_rule("*") }]);
    harness.scan_repeatedly(100, build_dead_letter_group(100, 40));
    assert_eq!(harness.list_events(), []);
    harness.simulate_restart();
    harness.scan_repeatedly(700, build_dead_letter_group(200, 41));
    assert_eq!(harness.list_events(), [Opened, Withdrawn]);
    assert_eq!(harness.notifications[0].1.key.kind, IncidentKind::DeadLetters);
}

proptest! {
    #![proptest_config(build_proptest_config())]

    #[test]
    fn each_recipient_receives_opening_first_and_exactly_one_closing(
        steps in prop::collection::vec((0u8..6, any::<bool>(), any::<bool>(), 0u8..4), 1..100),
    ) {
        let key = IncidentKey { subject: "c".into(), group: None, kind: IncidentKind::Outage };
        let detail = Arc::new(Detail::Cluster { error: None });
        let mut incident_tracker = IncidentTracker::default();
        let mut now = Timestamp::UNIX_EPOCH;
        let mut notified_recipients = BTreeSet::new();
        for (step, is_critical, is_silenced, mask) in steps.into_iter().chain([(5, false, false, 0)]) {
            now += secs(10);
            let targets = (0..2).filter(|bit| mask >> bit & 1 == 1).map(|bit| Recipient::Channel(bit.to_string()));
            let recipients = Recipients { targets: targets.collect(), ..Recipients::default() };
            let detail = detail.clone();
            let severity = if is_critical { Severity::Critical } else { Severity::Warning };
            let match_all = crate::glob::Glob::new("*");
            let until = if is_silenced { Timestamp::MAX } else { now };
            incident_tracker.silences = vec![Silence { cluster: match_all.clone(), group: match_all, until, comment: String::new(), author: String::new() }];
            let evaluation = match step {
                0..=2 => Evaluation::Firing(Firing { delay: secs(10), severity, detail, recipients, reminder_interval: secs(30) }),
                3 => Evaluation::Clear { delay: secs(10), detail },
                4 => Evaluation::Unknown,
                _ => Evaluation::Withdrawn(CloseReason::Ignored),
            };
            let change = incident_tracker.apply_evaluation(&key, evaluation, Tick { now, elapsed: secs(10) });
            prop_assert!(step != 4 || change.is_none());
            for (recipient, notification) in change.into_iter().flat_map(|change| change.notifications) {
                prop_assert!(notification.event.is_closing() || !is_silenced);
                let is_consistent = match notification.event {
                    Repeated | Reported | Acknowledged | Escalated | Assigned => unreachable!("`apply_evaluation` never emits {:?}", notification.event),
                    Opened => notified_recipients.insert(recipient),
                    Worsened | Reminder => notified_recipients.contains(&recipient),
                    Resolved | Withdrawn => notified_recipients.remove(&recipient),
                };
                prop_assert!(is_consistent);
            }
        }
        prop_assert!(notified_recipients.is_empty());
    }
}
