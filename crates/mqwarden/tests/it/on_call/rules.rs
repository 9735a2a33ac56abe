//! The severity, labels and escalation of rules.

use mqwarden_lab::external_services;

use super::{WebhookFixture, acknowledge_incident, create_editor};
use crate::{console, support::*};

#[test]
fn escalation_survives_a_restart_on_postgres_and_an_acknowledgement_is_notified_once() {
    let mut groups = GroupSetFixture::new(1);
    let ops = WebhookFixture::start();
    let mut mailbox = SmtpFixture::start();
    let store = get_lab().postgres.create(&make_unique_name("oncall")).unwrap();
    let sections = format!(
        "{}{}[channels.leads]\nkind = \"email\"\nto = \"lead@example.com\"\n",
        ops.format_section("ops"),
        mailbox.format_section()
    );
    let rule = "notify = \"ops\"\nseverity = \"info\"\nlabels = { team = \"trade\" }\n\
                escalate_after = \"3s\"\nescalate_to = [\"leads\"]";
    groups.commit_offsets(0..1, 0);
    let config = format!("{ADMIN_CONFIG}store = \"{store}\"\n{}", groups.format_config(&sections, rule));
    let mut instance = InstanceFixture::start_new(&config);
    let opened = ops.wait_for_notification(json!({"event": "opened", "severity": "info", "labels": {"team": "trade"}}));
    instance.stop();
    instance.start();

    let mail = mailbox.wait_for_mails("lead@example.com", 1).remove(0);
    assert_contains_all(&mail.subject, &["[Escalated] backlog too high"]);
    assert_contains_all(&mail.body, &["Severity: info; Labels: team=trade", "Nobody has acknowledged"]);
    instance.stop();
    instance.start();
    for name in ["ann", "bob"] {
        acknowledge_incident(&instance, &create_editor(&instance, name), &opened["incident"]);
    }
    ops.wait_for_notification(json!({"event": "assigned", "acknowledged_by": "ann", "close_reason": null}));
    assert_matches_json(
        &instance.call_admin_api("GET", "incidents?open=true", Value::Null)["items"],
        json!([{"severity": "info", "labels": {"team": "trade"}, "acknowledged_by": "ann", "escalated_at": "~Z"}]),
    );

    groups.commit_offsets(0..1, 10);
    ops.wait_for_notification(json!({"event": "resolved"}));
    assert_eq!(ops.list_events(), ["opened", "assigned", "resolved"]);
    let mails = mailbox.wait_for_mails("lead@example.com", 3);
    assert_matches_json(
        &Value::from_iter(mails.into_iter().map(|mail| mail.subject)),
        json!(["~[Escalated]", "~[Acknowledged] taken by ann", "~[Resolved]"]),
    );
}

#[test]
#[ignore = "waits out two escalation delays; the property tests of core cover the same decisions"]
fn silenced_or_acknowledged_incident_does_not_escalate() {
    let mut groups = GroupSetFixture::new(2);
    let [ops, leads] = [(); 2].map(|()| WebhookFixture::start());
    let sections = ops.format_section("ops") + &leads.format_section("leads");
    let rule = "notify = \"ops\"\nescalate_after = \"3s\"\nescalate_to = \"leads\"";
    let instance = InstanceFixture::start_new(&format!("{ADMIN_CONFIG}{}", groups.format_config(&sections, rule)));
    let silence = instance.call_admin_api("POST", "silences", json!({"group": "*", "for": "1h"}));
    groups.commit_offsets(0..2, 0);
    let list_incidents = || instance.call_admin_api("GET", "incidents?open=true", Value::Null)["items"].take();
    let incidents = wait_until(list_incidents, |incidents| incidents.as_array().unwrap().len() == 2);
    acknowledge_incident(&instance, ADMIN_TOKEN, &incidents[0]["id"]);
    instance.wait_for_observed_seconds("trade", 3.5);
    assert!(ops.list_events().is_empty() && leads.list_events().is_empty());

    instance.call_admin_api("DELETE", &format!("silences/{}", silence["id"]), Value::Null);
    let opened = ops.wait_for_notification(json!({"event": "opened", "incident": incidents[1]["id"]}));
    let escalated = leads.wait_for_notification(json!({"event": "escalated", "incident": incidents[1]["id"]}));
    let [opened_at, escalated_at] = [opened, escalated]
        .map(|notification| notification["at"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
    assert!(escalated_at.duration_since(opened_at).as_secs() >= 3, "{opened_at} {escalated_at}");
    instance.wait_for_scans("trade", 2);
    assert_eq!(leads.list_events(), ["escalated"]);
}

#[test]
fn alertmanager_keeps_one_alert_when_severity_and_labels_change() {
    let mut groups = GroupSetFixture::new(1);
    let port = find_free_port();
    let _alertmanager = external_services::start_alertmanager(port).unwrap();
    let wait_for_alerts = |expected: Value| {
        let list_alerts = || {
            let request = mqwarden_lab::build_http_client().get(format!("http://127.0.0.1:{port}/api/v2/alerts"));
            serde_json::from_str::<Value>(&request.call().unwrap().body_mut().read_to_string().unwrap()).unwrap()
        };
        wait_until(list_alerts, |alerts| matches_json(alerts, &expected));
    };
    let section = format!("[channels.am]\nkind = \"alertmanager\"\nurl = \"http://127.0.0.1:{port}\"\n");
    let config = groups.format_config(&section, "notify = \"am\"\nremind_every = \"1s\"");
    groups.commit_offsets(0..1, 0);
    let instance = InstanceFixture::start_new(&config);
    wait_for_alerts(json!([{"labels": {"alertname": "MqwardenIncident", "severity": "warning"}}]));
    instance.reload_config(&format!("{config}severity = \"critical\"\nlabels = {{ team = \"交易\" }}"));
    wait_for_alerts(json!([{"labels": {"severity": "critical", "team": "交易", "kind": "consumption"}}]));
    instance.reload_config(&config);
    wait_for_alerts(json!([{"labels": {"severity": "warning"}}]));
    // With no reminder, the closing notification may be the first to report this change.
    instance.reload_config(&format!("{}severity = \"info\"", config.replace("remind_every = \"1s\"", "")));
    instance.wait_for_scans("trade", 2);
    groups.commit_offsets(0..1, 10);
    wait_for_alerts(json!([]));
}

#[test]
fn invalid_settings_are_reported_with_their_fix() {
    let channel = "[channels.leads]\nkind = \"webhook\"\nurl = \"http://127.0.0.1:1\"\n";
    for (setting, expected) in [
        ("escalate_after = \"15m\"", "add escalate_to = [\"CHANNEL\"]"),
        ("escalate_after = \"15m\"\nescalate_to = []", "add escalate_to = [\"CHANNEL\"]"),
        ("escalate_to = \"leads\"", "add escalate_after = \"15m\""),
        ("escalate_after = \"15m\"\nescalate_to = \"lead\"", "did you mean \"leads\""),
        ("severity = \"critcal\"", "did you mean \"critical\""),
        ("labels = { cluster = \"a\" }", "reserved label name"),
        ("labels = { on-call = \"a\" }", "not a label name"),
        ("labels = { team = [\"a\"] }", "write a single value"),
        ("labels = \"trade\"", "write NAME=VALUE"),
    ] {
        for heading in ["[[rules]]\ngroups = \"*\"", "[jobs.backup]"] {
            let instance = InstanceFixture::new(&format!("{channel}{heading}\n{setting}"));
            instance.run_cli(&["check"]).assert_failure(78, &[expected]);
        }
    }
}

#[test]
#[ignore = "starts a browser and a JVM"]
fn console_edits_the_settings_and_shows_labels_as_text() {
    let mut groups = GroupSetFixture::new(1);
    let leads = WebhookFixture::start();
    let config = groups.format_config(&leads.format_section("leads"), "labels = { env = \"prod\", team = \"none\" }");
    let instance = InstanceFixture::start_new(&format!("{ADMIN_CONFIG}{config}"));
    let browser = console::start_signed_in_browser(&instance, "zh-CN");
    browser.open(&instance.get_url("/rule"));
    browser.fill("[name=groups]", &groups.names[0]);
    browser.click("#rule summary");
    browser.click("[name=severity] [value=critical]");
    browser.fill("[name=labels]", "team=<b>交易</b>\ntier=1");
    browser.fill("[name=escalate_after]", "15m");
    browser.click("[name=escalate_to]");
    browser.click("#save");
    console::wait_for_text(&browser, "main", &["team=<b>交易</b>, tier=1"]);
    let rules = instance.call_admin_api("GET", "rules", Value::Null)["items"].take();
    let stored = rules.as_array().unwrap().iter().find(|rule| !rule["id"].is_null()).unwrap();
    let labels = json!({"team": "<b>交易</b>", "tier": "1"});
    assert_matches_json(
        &stored["rule"],
        json!({"severity": "critical", "labels": labels, "escalate_after": "15m", "escalate_to": ["leads"]}),
    );

    browser.open(&instance.get_url(&format!("/rule?id={}", stored["id"])));
    let read_controls = "(({severity, labels, escalate_to}) => [severity.value, labels.value, escalate_to.checked])\
                         (document.querySelector('#rule').elements)";
    assert_eq!(browser.eval(read_controls), json!(["critical", "team=<b>交易</b>\ntier=1", true]));
    console::assert_page_is_valid(&browser, "rule-on-call");

    groups.commit_offsets(0..1, 0);
    instance.wait_for_metric("mqwarden_incidents_open", &["trade"], 1.0);
    browser.open(&instance.get_url("/incidents"));
    console::wait_for_text(&browser, ".tags", &["严重", "env=prod", "team=<b>交易</b>"]);
    console::assert_page_is_valid(&browser, "incidents-on-call");
}
