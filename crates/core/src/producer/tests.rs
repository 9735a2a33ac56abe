use std::{sync::Arc, time::Duration};

use jiff::{Timestamp, civil::DateTime, tz::TimeZone};

use super::{ArrivalProfile, IdleLimit};
use crate::{
    glob::Glob,
    history::Point,
    incident::{CloseReason, Event, IncidentKind},
    rules::{Rule, Rules},
    snapshot::{Counter, Group, Partition, PartitionId, Position},
    testing::{TestHarness, build_group, build_partition, build_rule, secs},
    verdict::{Verdict, VerdictReason},
};

const HOUR: u64 = 3600;

fn build_idle_rule(limit: IdleLimit) -> Rule {
    Rule { max_producer_idle: Some(limit), reminder_interval: Some(Duration::ZERO), ..build_rule("*") }
}

fn create_harness(limit_seconds: u64) -> TestHarness {
    TestHarness::new([build_idle_rule(IdleLimit::Fixed(secs(limit_seconds)))])
}

fn build_log_group(end: i64) -> Group {
    build_group(1, [build_partition(0, end, end)])
}

fn build_queue(published_count: u64) -> Group {
    let count = Some(published_count);
    let counter = Counter { published_count: count, finished_count: count, ..Counter::default() };
    build_group(1, [Partition { position: Position::Counter(counter), ..build_partition(0, 0, 0) }])
}

fn list_idle_events(harness: &TestHarness) -> Vec<Event> {
    let notifications = harness.notifications.iter().map(|(_, notification)| notification);
    let selected = notifications.filter(|notification| notification.key.kind == IncidentKind::ProducerIdle);
    selected.map(|notification| notification.event).collect()
}

#[test]
fn fixed_limit_alerts_and_only_an_arrival_resolves() {
    let mut harness = create_harness(60);
    harness.scan_repeatedly(70, build_log_group(5));
    assert_eq!(harness.list_events(), []);
    assert_eq!(harness.scan_group(build_log_group(5)).verdict, Verdict::Ok);
    assert_eq!(harness.list_events(), [Event::Opened]);

    // The topic is re-created, and the stored timers are lost.
    harness.scan_repeatedly(40, build_log_group(0));
    harness.tracker = Default::default();
    harness.scan_repeatedly(50, build_log_group(0));
    assert_eq!(harness.list_events(), [Event::Opened]);
    harness.scan_repeatedly(30, build_log_group(1));
    assert_eq!(harness.list_events(), [Event::Opened, Event::Resolved]);
}

#[test]
fn downtime_is_idle_time_only_if_the_counter_proves_it() {
    for (before, after, expected_seconds) in [
        (build_log_group(5), build_log_group(5), HOUR + 90),
        (build_log_group(5), build_log_group(6), 0),
        (build_queue(5), build_queue(5), HOUR + 90),
        (build_queue(5), build_queue(0), 0),
        (build_queue(0), build_queue(0), 0),
    ] {
        let mut harness = create_harness(600);
        harness.scan_repeatedly(30, before);
        harness.simulate_outage(60);
        harness.simulate_restart();
        harness.now += secs(HOUR);
        assert_eq!(harness.scan_group(after).producers[0].idle_duration, Some(secs(expected_seconds)));
        assert_eq!(list_idle_events(&harness).len(), usize::from(expected_seconds > 0));
    }
}

#[test]
fn topic_rule_measures_only_its_topics_and_removing_it_is_no_recovery() {
    let rule = Rule { topic: vec![Glob::new("pay*")], ..build_idle_rule(IdleLimit::Fixed(secs(30))) };
    let mut harness = TestHarness::new([rule]);
    let partition_id = Arc::new(PartitionId { topic: "payments".into(), broker: None, index: Some(0), topic_id: 0 });
    let idle_partition = Partition { partition_id, ..build_partition(0, 7, 7) };
    for end in 0..6 {
        harness.scan_group(build_group(1, [build_partition(0, end, end), idle_partition.clone()]));
    }
    assert_eq!(list_idle_events(&harness), [Event::Opened]);
    harness.rules = Rules::default();
    assert_eq!(harness.scan_group(build_group(1, [build_partition(0, 9, 9), idle_partition])).producers, []);
    assert_eq!(harness.notifications[1].1.close_reason, Some(CloseReason::RuleRemoved));
}

fn get_berlin_time_zone() -> TimeZone {
    TimeZone::get("Europe/Berlin").unwrap()
}

fn parse_local_time(text: &str) -> Timestamp {
    get_berlin_time_zone().to_timestamp(text.parse::<DateTime>().unwrap()).unwrap()
}

/// Returns the history of a topic that has messages from 09:00 to 18:00 on weekdays, except during `outage`.
fn build_office_history(from: &str, until: &str, outage: [&str; 2]) -> Vec<(i64, Point)> {
    let [from, until, outage_from, outage_until] =
        [from, until, outage[0], outage[1]].map(|text| parse_local_time(text).as_second() / 1800);
    let build_point = |index: i64| {
        let time = get_berlin_time_zone().to_datetime(Timestamp::from_second(index * 1800).unwrap());
        let is_active = (9..18).contains(&time.hour())
            && time.weekday().to_monday_zero_offset() < 5
            && !(outage_from..outage_until).contains(&index);
        (index, Point { produce_rate: Some(f32::from(is_active)), ..Point::default() })
    };
    (from..until).map(build_point).collect()
}

fn build_office_profile(outage: [&str; 2]) -> ArrivalProfile {
    let history = build_office_history("2026-02-25T00:00", "2026-03-27T00:00", outage);
    ArrivalProfile::from_history(&history, &[], &get_berlin_time_zone()).unwrap()
}

const NO_OUTAGE: [&str; 2] = ["2026-01-01T00:00"; 2];

#[test]
fn profile_allows_nights_and_a_weekend_with_a_clock_change_and_ignores_past_outages() {
    for outage in [NO_OUTAGE, ["2026-03-17T11:00", "2026-03-19T16:00"], ["2026-03-24T11:00", "2026-04-01T00:00"]] {
        let profile = build_office_profile(outage);
        for (idle_since, earliest, latest) in [
            ("2026-03-31T12:00", "2026-03-31T13:00", "2026-03-31T13:45"),
            ("2026-03-31T18:00", "2026-04-01T10:00", "2026-04-01T10:45"),
            ("2026-03-27T18:00", "2026-03-30T10:00", "2026-03-30T10:45"),
        ] {
            let idle_since = parse_local_time(idle_since);
            let alert_at = idle_since + profile.compute_idle_limit(idle_since);
            assert!(
                (parse_local_time(earliest)..=parse_local_time(latest)).contains(&alert_at),
                "{outage:?} {alert_at}"
            );
        }
    }
}

#[test]
fn auto_limit_reports_learning_until_the_history_covers_a_week() {
    let history = build_office_history("2026-03-02T00:00", "2026-03-07T00:00", NO_OUTAGE);
    let profile = ArrivalProfile::from_history(&history, &[], &get_berlin_time_zone());
    let mut harness = TestHarness::new([build_idle_rule(IdleLimit::Auto)]);
    harness.scan_group(build_log_group(5));
    let request = harness.tracker.list_profile_requests(harness.now).remove(0);
    harness.tracker.record_profile(&request, profile, harness.now);
    assert_eq!(harness.tracker.list_profile_requests(harness.now), []);
    let summary = harness.scan_repeatedly(5 * HOUR, build_log_group(5));
    assert!(summary.reasons.contains(&VerdictReason::LearningArrivals));
    assert_eq!(harness.list_events(), []);
}

#[test]
fn auto_incident_outlasts_the_night_a_restart_and_a_new_profile() {
    let mut harness = TestHarness::new([build_idle_rule(IdleLimit::Auto)]);
    harness.now = parse_local_time("2026-03-31T12:00");
    harness.scan_group(build_log_group(5));
    let request = harness.tracker.list_profile_requests(harness.now).remove(0);
    harness.tracker.record_profile(&request, Some(build_office_profile(NO_OUTAGE)), harness.now);
    harness.scan_repeatedly(2 * HOUR, build_log_group(5));
    assert_eq!(harness.list_events(), [Event::Opened]);

    harness.simulate_restart();
    harness.now = parse_local_time("2026-04-01T01:00");
    harness.scan_group(build_log_group(5));
    harness.tracker.record_profile(&request, None, harness.now);
    assert_eq!(harness.scan_repeatedly(600, build_log_group(5)).violations.len(), 1);
    harness.scan_repeatedly(30, build_log_group(6));
    assert_eq!(harness.list_events(), [Event::Opened, Event::Resolved]);
}
