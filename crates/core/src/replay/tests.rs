use super::*;
use crate::{
    glob::Glob,
    testing::{build_rule, secs},
};

/// Replays steps of two minutes. Each character of `pattern` is one step: `.` is healthy, `L` has a lag of 500, `S` is
/// stalled, `I` has no arrivals, `?` is unreadable, and a space has no point.
fn replay_pattern(pattern: &str, rules: impl IntoIterator<Item = Rule>) -> ReplayResult {
    let healthy = Point {
        verdict: Verdict::Ok,
        lag: Some(5),
        age_seconds: Some(1),
        consume_rate: Some(1.0),
        produce_rate: Some(1.0),
        scan_count: 12,
    };
    let steps = Vec::from_iter(pattern.chars().zip(0..).filter_map(|(symbol, index)| {
        let point = match symbol {
            '.' => healthy,
            'L' => Point { lag: Some(500), ..healthy },
            'S' => Point { verdict: Verdict::Stalled, ..healthy },
            'I' => Point { produce_rate: Some(0.0), ..healthy },
            '?' => Point::default(),
            _ => return None,
        };
        Some(ReplayStep { start: Timestamp::from_second(index * 120).unwrap(), duration: secs(120), point })
    }));
    let input = ReplayInput {
        cluster: &"trade".into(),
        broker_kind: BrokerKind::Kafka,
        scan_interval: secs(10),
        group: &"billing".into(),
        topics: &["orders".into(), "payments".into()],
        is_holding_queue: false,
        recorded_stall_after: secs(600),
        steps: &steps,
        profile_points: &[],
        time_zone: &TimeZone::UTC,
    };
    replay_history(&input, &Rules::new(Vec::from_iter(rules)))
}

fn build_lag_rule() -> Rule {
    Rule { max_lag: Some(100), ..build_rule("*") }
}

#[test]
fn delays_and_precedence_apply_as_in_a_scan() {
    let count_alerts = |rules: &[Rule]| replay_pattern(".L.LLLL.LLLL......L", rules.to_vec()).incidents.len();
    assert_eq!(count_alerts(&[build_lag_rule()]), 4);
    assert_eq!(count_alerts(&[Rule { fire_after: Some(secs(300)), ..build_lag_rule() }]), 2);
    assert_eq!(count_alerts(&[Rule { resolve_after: Some(secs(600)), ..build_lag_rule() }]), 2);
    assert_eq!(count_alerts(&[Rule { max_lag: Some(900), ..build_rule("bill*") }, build_lag_rule()]), 0);
    assert_eq!(count_alerts(&[Rule { max_lag: Some(900), ..build_rule("*") }, build_lag_rule()]), 4);
    assert_eq!(count_alerts(&[Rule { ignore: Some(true), ..build_lag_rule() }]), 0);
}

#[test]
fn gaps_neither_resolve_an_incident_nor_count_as_idle_time() {
    let result = replay_pattern("L???    L", [build_lag_rule()]);
    assert_eq!((result.incidents.len(), result.incidents[0].closed_at), (1, None));
    assert_eq!(result.observed_duration, secs(240));

    let rule = Rule { max_producer_idle: Some(IdleLimit::Fixed(secs(300))), ..build_rule("*") };
    let result = replay_pattern(".II   II.III?I..", [rule]);
    assert_eq!(Vec::from_iter(result.incidents.iter().map(|incident| incident.kind)), [IncidentKind::ProducerIdle]);
    assert!(result.incidents[0].closed_at >= Timestamp::from_second(14 * 120).ok());
}

#[test]
fn stall_is_measured_against_the_replayed_timeout() {
    let count_alerts = |seconds| {
        replay_pattern(".S..SSSSSS..", [Rule { stall_after: Some(secs(seconds)), ..build_rule("*") }]).incidents.len()
    };
    assert_eq!([600, 900, 3600].map(count_alerts), [2, 1, 0]);
}

#[test]
fn limit_on_some_topics_is_reported_as_not_replayed() {
    let result = replay_pattern(".L.", [Rule { topic: vec![Glob::new("orders")], ..build_lag_rule() }]);
    assert_eq!((result.incidents.len(), result.has_topic_limit), (0, true));
}
