//! Tests of the text of severities, labels, escalations and acknowledgements.

use mqwarden_core::rules::SeverityLevel;

use super::*;
use crate::render::Templates;

fn build_labelled_notification(team: &str) -> Notification {
    let mut notification = build_stalled_notification();
    notification.classification.current.severity = Some(SeverityLevel::Info);
    notification.classification.current.labels.insert("team".into(), team.into());
    notification.classification.is_severity_configured = true;
    notification
}

#[test]
fn body_shows_a_severity_only_if_it_is_configured() {
    let mut notification = build_labelled_notification("trade");
    assert!(render_message(&notification, Language::English).body.contains("\nSeverity: info; Labels: team=trade\n"));
    assert!(render_message(&notification, Language::Chinese).body.contains("\n级别：提示；标签：team=trade\n"));
    notification.classification.is_severity_configured = false;
    notification.classification.current.labels.clear();
    assert_eq!(
        render_message(&notification, Language::English),
        render_message(&build_stalled_notification(), Language::English)
    );
}

#[test]
fn digest_separates_labels_and_actors() {
    let build_assignment = |actor: &str| Notification {
        acknowledged_by: Some(actor.into()),
        ..change_event(build_stalled_notification(), Event::Assigned)
    };
    let [trade, audit] = ["trade", "audit"].map(build_labelled_notification);
    let [ann, bob] = ["ann", "bob"].map(build_assignment);
    let notifications = [&trade, &trade, &audit, &ann, &ann, &bob];
    let (message, _) = digest::compose_message(&notifications, &build_renderer(Language::English), false, &|_| true);
    for expected in [
        "[Alert] stalled (2): trade\nSeverity: info; Labels: team=trade\n",
        "trade / billing\nSeverity: info; Labels: team=audit\n",
        "[Acknowledged] taken by ann (2): trade\n",
        "[Acknowledged] taken by bob, stalled for 11m: trade / billing",
    ] {
        assert!(message.body.contains(expected), "{expected:?} is not in {}", message.body);
    }
}

#[test]
fn template_reads_labels_and_a_missing_label_is_empty() {
    let source = "{{ severity | upper }} {{ labels.team }} {{ labels.env or 'prod' }}\
                  {% for name, value in labels | items %} {{ name }}:{{ value }}{% endfor %}";
    let templates = Templates { subject: Some(Templates::validate_source(source).unwrap()), body: None };
    let renderer = Renderer { templates, ..build_renderer(Language::English) };
    let message = renderer.render_notification(&build_labelled_notification("{{ 1 }}"), usize::MAX);
    assert_eq!(message.subject, "INFO {{ 1 }} prod team:{{ 1 }}");
}
