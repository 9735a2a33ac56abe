//! The severity, labels and escalation of jobs and of supervised processes.

use mqwarden_core::{
    incident::Severity,
    restart::{ProcessReport, SupervisorStatus},
    rules::Recipient,
};
use mqwarden_lab::process::Process;

use super::{WebhookFixture, acknowledge_incident, create_editor};
use crate::support::*;

const SETTINGS: &str = "severity = \"warning\"\nlabels = { team = \"data\", env = \"prod\" }\n\
                        escalate_after = \"1s\"\nescalate_to = \"leads\"\n";

/// Returns the `ops` and `leads` channels, and a config that has `SETTINGS` under `heading`.
fn start_channels(heading: &str) -> (WebhookFixture, WebhookFixture, String) {
    let [ops, leads] = [(); 2].map(|()| WebhookFixture::start());
    let sections = ops.format_section("ops") + &leads.format_section("leads");
    (ops, leads, format!("{ADMIN_CONFIG}notify = \"ops\"\n{sections}{heading}\n{SETTINGS}"))
}

fn run_job(instance: &InstanceFixture, flags: &[&str], program: &str) -> CommandOutput {
    let mut command =
        instance.build_command(&["job", "--name", "backup", "--state-dir", "state", "--config", "mqwarden.toml"]);
    run_command(command.args(flags).args(["--", program]).env("MQWARDEN_TOKEN", ADMIN_TOKEN))
}

#[test]
fn server_escalates_a_failed_run_between_runs_and_flags_override_the_config() {
    let (ops, leads, config) = start_channels("[jobs.backup]");
    let instance = InstanceFixture::start_new(&config);
    let server_url = instance.get_url("/");
    run_job(&instance, &["--server", &server_url, "--severity", "info", "--label", "team=a=b"], "/bin/false");
    let expected = json!({"severity": "info", "labels": {"team": "a=b", "env": "prod"}});
    let opened = ops.wait_for_notification(expected.clone());
    assert_matches_json(&leads.wait_for_notification(json!({"event": "escalated"})), expected);

    acknowledge_incident(&instance, &create_editor(&instance, "ann"), &opened["incident"]);
    leads.wait_for_notification(json!({"event": "assigned", "acknowledged_by": "ann"}));
    run_job(&instance, &["--server", &server_url], "/bin/true");
    wait_until(|| leads.list_events(), |events| *events == ["escalated", "assigned", "resolved"]);
    wait_until(|| ops.list_events(), |events| *events == ["opened", "assigned", "resolved"]);

    // The wrapper notifies `ops` itself, and the server still escalates.
    run_job(&instance, &["--server", &server_url, "--notify", "ops"], "/bin/false");
    wait_until(|| leads.list_events(), |events| events[3..] == ["escalated"]);

    let report = json!({"run": {"id": "1", "job": "backup", "classification": {"labels": {"kind": "a"}}}});
    assert_eq!(instance.call_api(ADMIN_TOKEN, "POST", "job-reports", report).0, 422);
}

#[test]
fn job_without_a_server_escalates_at_a_later_failure_and_runs_despite_invalid_flags() {
    let (ops, leads, config) = start_channels("[jobs.backup]");
    let instance = InstanceFixture::new(&config);
    let output = run_job(&instance, &["--severity", "high", "--label", "kind=a"], "/bin/true");
    assert_eq!(output.status, 0);
    assert_contains_all(&output.stderr, &["continuing without --severity", "reserved label name"]);
    ops.wait_for_notification(json!({"event": "reported", "severity": "info", "labels": {"team": "data"}}));

    let fail_job = || {
        run_job(&instance, &["--notify", "ops"], "/bin/false");
        leads.list_events()
    };
    assert!(fail_job().is_empty());
    ops.wait_for_notification(json!({"event": "opened", "severity": "warning", "labels": {"team": "data"}}));
    wait_until(fail_job, |events| !events.is_empty());
    run_job(&instance, &[], "/bin/false");
    run_job(&instance, &[], "/bin/true");
    assert_eq!(leads.list_events(), ["escalated", "repeated", "resolved"]);
}

#[test]
fn escalation_channel_with_an_unavailable_secret_is_logged() {
    let ops = WebhookFixture::start();
    let leads_section =
        "[channels.leads]\nkind = \"webhook\"\nurl = \"http://127.0.0.1:1/\"\nsecret = \"${UNSET_LEADS_SECRET}\"\n";
    let instance = InstanceFixture::new(&format!(
        "{}{leads_section}[jobs.backup]\n{SETTINGS}[[rules]]\ngroups = \"*\"\n{SETTINGS}",
        ops.format_section("ops")
    ));
    let expected_fragments = ["will not escalate", "leads"];
    assert_contains_all(&run_job(&instance, &["--notify", "ops"], "/bin/false").stderr, &expected_fragments);
    ops.wait_for_notification(json!({"event": "opened"}));

    let mut command = instance.build_command(&["supervise", "--name", "app", "--state-dir", "state"]);
    command.args(["--config", "mqwarden.toml", "--notify", "ops", "--heartbeat-file", "none", "--", "/bin/false"]);
    let log_path = instance.get_path("supervisor.log");
    let _supervisor = Process::start(&mut command, &log_path).unwrap();
    let read_log = || std::fs::read_to_string(&log_path).unwrap();
    wait_until(read_log, |log| expected_fragments.iter().all(|fragment| log.contains(fragment)));
}

#[test]
fn supervisor_escalates_by_itself_and_relays_an_acknowledgement_from_the_server() {
    let (ops, leads, config) = start_channels("[[rules]]\ngroups = \"*\"");
    let server = InstanceFixture::start_new(ADMIN_CONFIG);
    let host = InstanceFixture::new(&config);
    let mut command = host.build_command(&["supervise", "--name", "app", "--state-dir", "state"]);
    command.args(["--config", "mqwarden.toml", "--scan-every", "200ms", "--server", &server.get_url("/")]);
    command.args(["--heartbeat-file", "none", "--idle-after", "1h", "--", "/bin/false"]);
    let _supervisor = Process::start(command.env("MQWARDEN_TOKEN", ADMIN_TOKEN), &host.get_path("log")).unwrap();
    ops.wait_for_notification(json!({"kind": "restarts", "severity": "warning", "labels": {"team": "data"}}));
    leads.wait_for_notification(json!({"event": "escalated"}));

    let get_incident_id = || server.call_admin_api("GET", "incidents?open=true", Value::Null)["items"][0]["id"].clone();
    acknowledge_incident(&server, &create_editor(&server, "ann"), &wait_until(get_incident_id, Value::is_string));
    for channel in [ops, leads] {
        channel.wait_for_notification(json!({"event": "assigned", "acknowledged_by": "ann"}));
    }
}

#[test]
fn server_escalates_for_a_supervisor_that_notifies_without_an_escalation_policy() {
    let (ops, leads, config) = start_channels("[[rules]]\ngroups = \"*\"");
    let server = InstanceFixture::start_new(&config);
    for (name, has_escalation) in [("with-policy", true), ("without-policy", false)] {
        let report = ProcessReport {
            name: name.into(),
            host: "host".into(),
            status: SupervisorStatus { severity: Some(Severity::Critical), ..SupervisorStatus::default() },
            report_interval: std::time::Duration::from_secs(60),
            sends_notifications: true,
            recipients: [Recipient::Channel("ops".into())].into(),
            has_escalation,
            ..ProcessReport::default()
        };
        server.call_admin_api("POST", "processes/reports", json!(report));
    }
    leads.wait_for_notification(json!({"event": "escalated", "group": "without-policy@host"}));
    assert_eq!([ops, leads].map(|channel| channel.list_events().len()), [0, 1]);
}
