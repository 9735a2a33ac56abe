//! Tests of severities, labels, escalations and acknowledgements.

use std::collections::HashMap;

use proptest::prelude::*;

use super::{Event::*, *};
use crate::{
    Tick,
    glob::Glob,
    restart::{RestartCause, SupervisorState},
    rules::{Classification, Labels, Rule, Rules},
    testing::*,
};

const ESCALATION_DELAY: Duration = secs(60);
const STEP: Duration = secs(10);

fn build_labels(pairs: &[(&str, &str)]) -> Labels {
    pairs.iter().map(|(name, value)| ((*name).to_owned(), (*value).to_owned())).collect()
}

fn build_escalating_rule(groups: &str) -> Rule {
    Rule {
        notify: vec!["ops".into()],
        escalate_after: Some(ESCALATION_DELAY),
        escalate_to: vec!["leads".into()],
        ..build_rule(groups)
    }
}

/// One incident key, with the calls that an `IncidentManager` makes and the store that it writes.
struct IncidentFixture {
    tracker: IncidentTracker,
    key: IncidentKey,
    now: Timestamp,
    stored_json: Option<String>,
    actors: HashMap<String, String>,
}

impl IncidentFixture {
    fn new() -> Self {
        Self {
            tracker: IncidentTracker::default(),
            key: IncidentKey { subject: "trade".into(), group: None, kind: IncidentKind::Outage },
            now: Timestamp::from_second(1_800_000_000).unwrap(),
            stored_json: None,
            actors: HashMap::new(),
        }
    }

    fn build_firing(rule: &Rule, severity: Severity) -> Evaluation {
        Evaluation::Firing(Firing {
            delay: Duration::ZERO,
            severity,
            detail: Arc::new(Detail::Cluster { error: None }),
            recipients: Recipients::from_rules([rule]),
            reminder_interval: secs(100),
        })
    }

    fn set_silenced(&mut self, is_silenced: bool) {
        let silence = serde_json::json!({
            "cluster": "*", "group": "*", "until": Timestamp::MAX, "comment": "", "author": "",
        });
        self.tracker.silences = Vec::from_iter(is_silenced.then(|| serde_json::from_value(silence).unwrap()));
    }

    fn acknowledge(&mut self, actor: &str) {
        if let Some(incident) = self.tracker.get(&self.key) {
            self.actors.entry(incident.id.clone()).or_insert_with(|| actor.to_owned());
        }
    }

    /// Discards everything but the last committed incident.
    fn restart(&mut self) {
        let silences = std::mem::take(&mut self.tracker).silences;
        self.tracker.silences = silences;
        self.tracker
            .restore_incidents(self.stored_json.iter().map(|json| serde_json::from_str(json).unwrap()).collect());
    }

    fn apply(&mut self, evaluation: Evaluation) -> Vec<(Recipient, Notification)> {
        self.now += STEP;
        self.tracker.set_acknowledgements(self.actors.clone());
        let tick = Tick { now: self.now, elapsed: STEP };
        let mut changes = Vec::from_iter(self.tracker.apply_evaluation(&self.key, evaluation, tick));
        changes.extend(self.tracker.follow_up_incidents(self.now));
        for incident in changes.iter().filter_map(|change| change.incident.as_ref()) {
            self.stored_json = incident.closed_at.is_none().then(|| serde_json::to_string(incident).unwrap());
        }
        changes.into_iter().flat_map(|change| change.notifications).collect()
    }

    /// Fires `step_count` times, and returns each notification as `STEP_INDEX EVENT CHANNEL`.
    fn fire_repeatedly(&mut self, rule: &Rule, step_count: usize) -> Vec<String> {
        let mut lines = Vec::new();
        for index in 0..step_count {
            for (recipient, notification) in self.apply(Self::build_firing(rule, Severity::Warning)) {
                let (Recipient::Channel(name) | Recipient::Email(name)) = recipient;
                lines.push(format!("{index} {} {name}", notification.event.as_str()));
            }
        }
        lines
    }
}

#[test]
fn recovered_process_does_not_escalate_until_it_fails_again() {
    let mut fixture = IncidentFixture::new();
    let recipients = Recipients::from_rules([&build_escalating_rule("*")]);
    let mut report_state = |state: SupervisorState, step_count: usize| {
        let status = SupervisorStatus { state, severity: Some(Severity::Critical), ..SupervisorStatus::default() };
        let notifications = (0..step_count).flat_map(|_| fixture.apply(status.evaluate_incident(recipients.clone())));
        Vec::from_iter(notifications.map(|(_, notification)| notification.event))
    };
    let cause = RestartCause::Missing { group: "billing".into(), duration: secs(600) };
    assert_eq!(report_state(SupervisorState::Restarted(cause.clone()), 2), [Opened]);
    assert!(report_state(SupervisorState::Recovered(cause.clone()), 30).is_empty());
    assert!(!report_state(SupervisorState::Restarted(cause.clone()), 4).contains(&Escalated));
    assert_eq!(report_state(SupervisorState::Restarted(cause), 1), [Escalated]);
}

#[test]
fn dead_letter_topic_is_silenced_only_with_all_its_groups() {
    for (groups, expected_count) in [(vec!["batch-a", "batch-b"], 0), (vec!["batch-a", "billing"], 2), (Vec::new(), 2)]
    {
        let mut fixture = IncidentFixture::new();
        fixture.key.group = Some("orders.DLT".into());
        fixture.key.kind = IncidentKind::DeadLetters;
        fixture.set_silenced(true);
        fixture.tracker.silences[0].group = Glob::new("batch-*");
        let groups = Vec::from_iter(groups.into_iter().map(Name::from));
        let evaluation = Evaluation::Firing(Firing {
            delay: Duration::ZERO,
            severity: Severity::Warning,
            detail: Arc::new(Detail::DeadLetters(DeadLetters { groups, ..DeadLetters::default() })),
            recipients: Recipients::from_rules([&build_escalating_rule("*")]),
            reminder_interval: Duration::ZERO,
        });
        let notification_count: usize = (0..10).map(|_| fixture.apply(evaluation.clone()).len()).sum();
        assert_eq!(notification_count, expected_count);
    }
}

#[test]
fn escalation_recipients_get_reminders_and_the_acknowledgement() {
    let mut fixture = IncidentFixture::new();
    let rule = Rule { email: vec!["ann@example.com".into()], notify: Vec::new(), ..build_escalating_rule("*") };
    let expected =
        ["0 opened ann@example.com", "6 escalated leads", "10 reminder leads", "10 reminder ann@example.com"];
    assert_eq!(fixture.fire_repeatedly(&rule, 12), expected);
    fixture.acknowledge("Ann@example.com");
    assert_eq!(fixture.fire_repeatedly(&rule, 30), ["0 assigned leads"]);
}

#[test]
fn silence_pauses_the_timer_which_starts_with_the_first_notification() {
    let mut fixture = IncidentFixture::new();
    let rule = build_escalating_rule("*");
    fixture.set_silenced(true);
    assert!(fixture.fire_repeatedly(&rule, 20).is_empty());
    fixture.set_silenced(false);
    assert_eq!(fixture.fire_repeatedly(&rule, 2), ["0 opened ops"]);
    fixture.set_silenced(true);
    assert!(fixture.fire_repeatedly(&rule, 20).is_empty());
    fixture.set_silenced(false);
    assert_eq!(fixture.fire_repeatedly(&rule, 6), ["0 reminder ops", "4 escalated leads"]);
}

#[test]
fn backward_clock_step_delays_an_escalation_by_at_most_its_delay() {
    let mut fixture = IncidentFixture::new();
    let rule = build_escalating_rule("*");
    fixture.fire_repeatedly(&rule, 3);
    fixture.now -= secs(86_400);
    assert_eq!(fixture.fire_repeatedly(&rule, 10), ["6 escalated leads"]);
}

#[test]
fn settings_merge_by_precedence_within_a_group_and_by_urgency_across_groups() {
    let rules = Rules::new(vec![
        Rule {
            severity: Some(SeverityLevel::Critical),
            labels: build_labels(&[("team", "trade")]),
            escalate_after: Some(secs(5)),
            ..build_escalating_rule("order-*")
        },
        Rule {
            severity: Some(SeverityLevel::Info),
            labels: build_labels(&[("team", "platform"), ("env", "prod")]),
            ..build_escalating_rule("*")
        },
    ]);
    let recipients = rules.match_group("c", "order-pay", &["t"]).get_recipients(&build_ops_rule());
    let labels = build_labels(&[("team", "trade"), ("env", "prod")]);
    assert_eq!(recipients.classification, Classification { severity: Some(SeverityLevel::Critical), labels });

    let mut recipients = Recipients::default();
    for group in ["audit", "order-pay"] {
        recipients.add_rules(rules.match_group("c", group, &["t"]).rules().iter().copied());
    }
    assert_eq!(recipients.classification.severity, Some(SeverityLevel::Critical));
    assert_eq!(recipients.escalation.unwrap().delay, secs(5));
}

#[test]
fn incident_worsens_with_or_without_a_configured_severity() {
    use SeverityLevel::{Critical, Info, Warning};
    for (severity, expected_levels) in [(None, [Warning, Critical]), (Some(Info), [Info, Info])] {
        let mut harness = TestHarness::new([Rule { severity, max_lag: Some(0), ..build_rule("*") }]);
        harness.scan_repeatedly(700, build_group(1, [build_partition(0, 7, 8)]));
        assert_eq!(harness.list_events(), [Opened, Worsened]);
        let levels = harness.notifications.iter().map(|(_, notification)| notification.classification.current.severity);
        assert_eq!(Vec::from_iter(levels), expected_levels.map(Some));
        assert_eq!(harness.incident_tracker.iter_open().next().unwrap().severity, Severity::Critical);
    }
}

#[test]
fn cluster_outage_takes_its_settings_only_from_rules_for_all_groups() {
    let mut harness = TestHarness::new([
        Rule { labels: build_labels(&[("env", "prod")]), cluster: vec![Glob::new("trade")], ..build_rule("*") },
        Rule { severity: Some(SeverityLevel::Info), labels: build_labels(&[("team", "a")]), ..build_rule("batch-*") },
    ]);
    harness.simulate_outage(60);
    let labels = build_labels(&[("env", "prod")]);
    let expected = Classification { severity: Some(SeverityLevel::Critical), labels };
    assert_eq!(harness.notifications[0].1.classification.current, expected);
}

#[derive(Clone, Debug)]
enum Step {
    Fire { is_critical: bool, has_target: bool, team: u8 },
    Unknown,
    Clear,
    Acknowledge,
    ToggleSilence,
    Restart,
}

fn generate_step() -> impl Strategy<Value = Step> {
    let fire = (any::<bool>(), prop::bool::weighted(0.8), 0u8..3)
        .prop_map(|(is_critical, has_target, team)| Step::Fire { is_critical, has_target, team });
    prop_oneof![
        24 => fire,
        4 => Just(Step::Unknown),
        4 => Just(Step::Clear),
        1 => Just(Step::Acknowledge),
        3 => Just(Step::ToggleSilence),
        4 => Just(Step::Restart),
    ]
}

/// What the recipients of the open incident have been sent.
#[derive(Default)]
struct IncidentModel {
    notified: BTreeSet<Recipient>,
    /// The time since the first notification, excluding silences.
    unsilenced_time: Duration,
    is_timer_running: bool,
    is_escalated: bool,
    is_acknowledged: bool,
    is_acknowledgement_due: bool,
    /// The label sets that an Alertmanager named `ops` shows as firing.
    firing_alerts: Vec<Classification>,
}

impl IncidentModel {
    fn record_notification(&mut self, recipient: Recipient, notification: &Notification) {
        let IncidentClassification { current, superseded, .. } = &notification.classification;
        if recipient == Recipient::Channel("ops".into()) {
            self.firing_alerts.retain(|alert| alert != current && !superseded.contains(alert));
            self.firing_alerts.extend((!notification.event.is_closing()).then(|| current.clone()));
            assert_eq!(self.firing_alerts.len(), usize::from(!notification.event.is_closing()), "a stale alert fires");
        }
        let is_in_order = match notification.event {
            Opened | Escalated => self.notified.insert(recipient),
            Resolved => self.notified.remove(&recipient),
            Reminder => self.notified.contains(&recipient) && !self.is_acknowledged,
            _ => self.notified.contains(&recipient),
        };
        assert!(is_in_order, "{:?} is out of order", notification.event);
    }
}

proptest! {
    #![proptest_config(build_proptest_config())]

    #[test]
    fn escalation_and_acknowledgement_are_notified_exactly_once_and_on_time(
        steps in prop::collection::vec(generate_step(), 1..200),
    ) {
        let mut fixture = IncidentFixture::new();
        let mut model = IncidentModel::default();
        let mut is_silenced = false;
        for step in steps {
            let is_clear = matches!(step, Step::Clear);
            let evaluation = match step {
                Step::Fire { is_critical, has_target, team } => {
                    let mut rule = Rule { labels: build_labels(&[("team", &team.to_string())]), ..build_escalating_rule("*") };
                    rule.notify.retain(|_| has_target);
                    IncidentFixture::build_firing(&rule, if is_critical { Severity::Critical } else { Severity::Warning })
                }
                Step::Unknown => Evaluation::Unknown,
                Step::Clear => Evaluation::Clear { delay: STEP, detail: Arc::new(Detail::Cluster { error: None }) },
                Step::Acknowledge => {
                    fixture.acknowledge("ann");
                    model.is_acknowledgement_due |= !model.is_acknowledged && fixture.stored_json.is_some();
                    model.is_acknowledged |= model.is_acknowledgement_due;
                    continue;
                }
                Step::ToggleSilence => {
                    is_silenced = !is_silenced;
                    fixture.set_silenced(is_silenced);
                    continue;
                }
                Step::Restart => {
                    fixture.restart();
                    continue;
                }
            };
            let notifications = fixture.apply(evaluation);
            let count_events = |event| notifications.iter().filter(|(_, notification)| notification.event == event).count();
            for (recipient, notification) in &notifications {
                prop_assert!(!is_silenced || matches!(notification.event, Resolved | Assigned));
                model.record_notification(recipient.clone(), notification);
            }
            if fixture.stored_json.is_none() {
                prop_assert!(model.notified.is_empty() && model.firing_alerts.is_empty());
                model = IncidentModel::default();
                continue;
            }

            let is_acknowledgement_due = std::mem::take(&mut model.is_acknowledgement_due);
            prop_assert_eq!(count_events(Assigned), if is_acknowledgement_due { model.notified.len() } else { 0 });
            if model.is_timer_running {
                model.unsilenced_time += STEP;
            }
            model.is_timer_running = !is_silenced && !model.notified.is_empty();
            let is_escalation_due = model.is_timer_running
                && model.unsilenced_time >= ESCALATION_DELAY
                && !(is_clear || model.is_acknowledged || model.is_escalated);
            prop_assert_eq!(count_events(Escalated), usize::from(is_escalation_due));
            model.is_escalated |= is_escalation_due;
        }
    }
}
