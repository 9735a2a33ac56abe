//! The Teams and PagerDuty channels.

use super::{acknowledge_incident, create_editor, mocks::*};
use crate::support::*;

#[test]
fn burst_of_incidents_stays_within_limits_and_pagerduty_gets_one_alert_for_each() {
    const GROUP_COUNT: usize = 20;
    let mut groups = GroupSetFixture::new(GROUP_COUNT);
    let teams = MockService::start_teams();
    let pagerduty = MockService::start_pagerduty();
    pagerduty.lock_state().injected_responses.extend([(429, "Request Limit Exceeded"), (503, "")]);
    teams.lock_state().injected_responses.push_back((429, ""));
    groups.commit_offsets(0..GROUP_COUNT, 0);
    // The template exceeds the size limits of both services.
    let sections = format!(
        "{}{}[templates]\nsubject = \"{{{{ subject }}}} {{{{ '长' * 2000 }}}}\"\nbody = \"{{{{ body }}}}\\n{{{{ 'x' * 600000 }}}}\"\n",
        teams.format_teams_section("teams"),
        pagerduty.format_pagerduty_section("pager", ROUTING_KEY),
    );
    let rule = "notify = [\"teams\", \"pager\"]\nseverity = \"critical\"\nlabels.team = \"<at>all</at> {{DATE(1)}}\"";
    let instance = InstanceFixture::start_new(&format!("{ADMIN_CONFIG}{}", groups.format_config(&sections, rule)));

    wait_until(|| pagerduty.list_alert_actions(), |actions| *actions == ["trigger"; GROUP_COUNT]);
    let trigger = pagerduty.lock_state().accepted_bodies[0].clone();
    assert_matches_json(
        &trigger,
        json!({
            "payload": {
                "summary": "~[Alert] backlog too high",
                "severity": "critical",
                "source": "trade",
                "class": "consumption",
                "custom_details": {"labels": {"team": "<at>all</at> {{DATE(1)}}"}},
            },
            "links": [{"href": "~/group?cluster=trade"}],
        }),
    );
    let card_text = wait_until(|| teams.get_card_text(), |text| groups.names.iter().all(|name| text.contains(name)));
    assert_contains_all(&card_text, &["Severity: critical; Labels: team=＜at>all＜/at> ｛｛DATE(1)}}"]);

    let incident_id = json!(trigger["dedup_key"].as_str().unwrap().strip_prefix("mqwarden-"));
    acknowledge_incident(&instance, &create_editor(&instance, "ann"), &incident_id);
    let count_acknowledged = || pagerduty.list_alert_actions().iter().filter(|action| *action == "acknowledge").count();
    wait_until(count_acknowledged, |count| *count == 1);
    wait_until(|| teams.get_card_text(), |text| text.contains("[Acknowledged] taken by ann, backlog too high"));

    groups.commit_offsets(0..GROUP_COUNT, 10);
    wait_until(|| pagerduty.list_alert_actions(), |actions| *actions == ["resolve"; GROUP_COUNT]);
    wait_until(|| teams.get_card_text(), |text| text.contains("[Resolved]"));
    assert_eq!(pagerduty.lock_state().accepted_bodies.len(), GROUP_COUNT * 2 + 1);
    let log = instance.read_log();
    assert!(log.contains("HTTP 503") && !log.contains(ROUTING_KEY) && !log.contains(TEAMS_SIGNATURE), "{log}");
}

#[test]
#[ignore = "waits for PagerDuty's rate limit window"]
fn more_incidents_than_the_rate_limit_all_reach_pagerduty() {
    const GROUP_COUNT: usize = 130;
    let mut groups = GroupSetFixture::new(GROUP_COUNT);
    let pagerduty = MockService::start_pagerduty();
    groups.commit_offsets(0..GROUP_COUNT, 0);
    let section = pagerduty.format_pagerduty_section("pager", ROUTING_KEY);
    let _instance = InstanceFixture::start_new(&groups.format_config(&section, "notify = \"pager\""));
    wait_until(|| pagerduty.list_alert_actions().len(), |count| *count >= 100);
    wait_until(|| pagerduty.list_alert_actions().len(), |count| *count == GROUP_COUNT);
}

#[test]
#[ignore = "sends 30 test messages, which takes over 10 s"]
fn test_messages_stop_at_the_teams_rate_limit() {
    let teams = MockService::start_teams();
    let instance = InstanceFixture::start_new(&format!("{ADMIN_CONFIG}{}", teams.format_teams_section("teams")));
    let send_test = || instance.call_api(ADMIN_TOKEN, "POST", "channels/test", json!({"to": "teams"})).0;
    let statuses = Vec::from_iter((0..30).map(|_| send_test()));
    assert_eq!(statuses, [vec![200; 23], vec![429; 7]].concat());
    assert_eq!(teams.lock_state().accepted_bodies.len(), 23);
}

#[test]
fn notify_and_check_report_errors_without_secrets() {
    let teams = MockService::start_teams();
    let pagerduty = MockService::start_pagerduty();
    let config = teams.format_teams_section("teams") + &pagerduty.format_pagerduty_section("pager", ROUTING_KEY);
    let run_cli = |config: &str, arguments: &[&str]| InstanceFixture::new(config).run_cli(arguments);
    assert_contains_all(&run_cli(&config, &["check"]).assert_success(), &["2 channel(s)"]);
    assert_contains_all(&run_cli(&config, &["notify", "teams"]).assert_success(), &["teams: sent: HTTP 202"]);
    assert_contains_all(&teams.get_card_text(), &["Test notification"]);
    assert_contains_all(&run_cli(&config, &["notify", "pager"]).assert_success(), &["pager: sent: HTTP 202"]);
    assert_eq!(pagerduty.list_alert_actions(), ["resolve"]);

    let unknown_secret = "f".repeat(32);
    let wrong_config = config.replace(ROUTING_KEY, &unknown_secret).replace(TEAMS_SIGNATURE, &unknown_secret);
    teams.lock_state().injected_responses.push_back((400, r#"{"error":{"code":"WorkflowTriggerIsNotEnabled"}}"#));
    for (channel, advice) in
        [("teams", "turn the workflow on"), ("teams", "check `url`"), ("pager", "check `routing_key` and `region`")]
    {
        let output = run_cli(&wrong_config, &["notify", channel]).assert_failure(69, &[advice]);
        assert!(!output.stderr.contains(&unknown_secret), "{output:?}");
    }
    let output = run_cli(&(config.replace(ROUTING_KEY, "short-secret") + "region = \"eu\""), &["check"])
        .assert_failure(78, &["channels.pager.routing_key", "32 letters and digits", "both region and url"]);
    assert!(!output.stderr.contains("short-secret"), "{output:?}");
    // `check` sends nothing.
    let connector = "[channels.old]\nkind = \"teams\"\nurl = \"https://example.webhook.office.com/webhookb2/1\"";
    assert_contains_all(&run_cli(connector, &["check"]).assert_success(), &["retired Office 365 connector"]);
}

#[test]
fn job_reports_are_change_events_and_each_routing_key_has_its_own_queue() {
    let pagerduty = MockService::start_pagerduty();
    let instance = InstanceFixture::new(&format!(
        "notify = [\"service\", \"ruleset\"]\n{}{}",
        pagerduty.format_pagerduty_section("service", ROUTING_KEY),
        pagerduty.format_pagerduty_section("ruleset", RULESET_KEY),
    ));
    let run_job = |script: &str| {
        let flags = ["job", "--name", "backup", "--state-dir", "state", "--config", "mqwarden.toml"];
        let output = instance.run_cli(&[&flags[..], &["--", "/bin/sh", "-c", script]].concat());
        assert_eq!(output.stderr.matches("sent notifications").count(), 2, "{output:?}");
    };
    run_job("true");
    assert_eq!(pagerduty.lock_state().change_event_count, 1);
    assert!(pagerduty.list_alert_actions().is_empty());
    run_job("false");
    run_job("false");
    assert_eq!(pagerduty.list_alert_actions(), ["trigger"; 2]);
    run_job("true");
    assert_eq!(pagerduty.list_alert_actions(), ["resolve"; 2]);
}
