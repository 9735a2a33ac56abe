//! Who may change a channel, and who may make it receive something.

use mqwarden_core::{
    incident::Severity,
    restart::{ProcessReport, SupervisorStatus},
};

use super::*;

#[test]
fn only_owners_and_admins_change_test_or_name_a_channel() {
    let chat = MockDingTalk::start();
    let file_channels =
        format!("{}{}owners = [\"order-*\"]\n", chat.format_section("shared"), chat.format_section("filed"));
    let instance =
        InstanceFixture::start_new(&format!("{ADMIN_CONFIG}{}{file_channels}", format_policy(FIRST_KEY, &[chat.port])));
    let [owner, other] = ["order-*", "pay-*"].map(|scope| instance.create_token("editor", scope));
    let viewer = instance.create_token("viewer", "");
    let get_status = |token: &str, method, path: &str, body| instance.call_api(token, method, path, body).0;
    let request = build_robot_request(chat.port);
    let statuses = [&viewer, &other, &owner].map(|token| get_status(token, "POST", "team-channels", request.clone()));
    assert_eq!(statuses, [403, 422, 201]);

    for channel in ["orders", "filed"] {
        let rule = json!({"groups": "pay-*", "notify": channel});
        for (path, body) in [
            ("channels/test", json!({"to": channel})),
            ("channels/retry", json!({"to": channel})),
            ("rules", json!({"groups": "pay-*", "escalate_after": "5m", "escalate_to": channel})),
            ("rules/import", json!({"rules": [&rule]})),
            ("rules", rule),
        ] {
            let (status, response) = instance.call_api(&other, "POST", path, body);
            assert_eq!(status, 403, "{path} {response}");
            assert_contains_all(&response.to_string(), &[channel]);
        }
    }
    let takeover = merge_objects(request, json!({"owners": "pay-*"}));
    assert_eq!(get_status(&other, "PUT", "team-channels/orders", takeover), 403);
    assert_eq!(get_status(&other, "DELETE", "team-channels/orders", Value::Null), 403);
    assert_eq!(chat.lock_state().request_targets, [""; 0]);
    for (token, channel) in [(&owner, "orders"), (&owner, "filed"), (&other, "shared")] {
        assert_test_is_sent(&instance, token, channel);
    }

    // An editor can keep the channel that an admin has put in a rule, but cannot point it at other groups.
    let rule = json!({"name": "payments", "groups": "pay-a", "escalate_after": "5m", "escalate_to": "orders"});
    let path = format!("rules/{}", instance.call_admin_api("POST", "rules", rule.clone())["id"]);
    let changes = [json!({"max_lag": 5}), json!({"groups": "pay-*"}), json!({"notify": "orders"})];
    let statuses = changes.map(|change| get_status(&other, "PUT", &path, merge_objects(rule.clone(), change)));
    assert_eq!(statuses, [200, 403, 403]);

    let (_, response) = instance.call_api(&owner, "DELETE", "team-channels/orders", Value::Null);
    assert_matches_json(&response, json!({"error": {"code": "conflict", "message": "~\"payments\" (id 1)"}}));
    instance.call_admin_api("DELETE", &path, Value::Null);
    assert_eq!([(); 2].map(|()| get_status(&owner, "DELETE", "team-channels/orders", Value::Null)), [204, 404]);
}

#[test]
fn job_report_reaches_only_a_channel_that_owns_the_job() {
    let chat = MockDingTalk::start();
    let mut instance = InstanceFixture::new(&format!("{ADMIN_CONFIG}{}", format_policy(FIRST_KEY, &[chat.port])));
    instance.start_with_robot_service(&chat);
    instance.call_admin_api("POST", "team-channels", build_robot_request(chat.port));
    let reporter = instance.create_token("reporter", "order-sync, pay-sync");
    let report_run = |job| instance.call_api(&reporter, "POST", "job-reports", build_failed_run_report(job, "")).0;
    assert_eq!(["pay-sync", "order-sync"].map(report_run), [403, 200]);
    assert_matches_json(&json!(chat.wait_for_messages("", 1)), json!(["~order-sync"]));
}

#[test]
#[ignore = "starts a JVM"]
fn process_report_reaches_only_a_channel_that_owns_the_process() {
    let groups = GroupSetFixture::new(1);
    let [team_chat, fallback_chat] = [(); 2].map(|()| MockDingTalk::start());
    let sections = [format_policy(FIRST_KEY, &[team_chat.port]), fallback_chat.format_section("ops")].concat();
    let config = format!("{ADMIN_CONFIG}notify = \"ops\"\n{}", groups.format_config(&sections, ""));
    let instance = InstanceFixture::start_new(&config);
    instance.call_admin_api("POST", "team-channels", build_robot_request(team_chat.port));
    instance.call_admin_api("POST", "rules", json!({"groups": groups.names, "notify": "orders"}));
    instance.wait_for_scans("trade", 2);
    for name in ["pay-app", "order-app"] {
        let report = ProcessReport {
            name: name.into(),
            host: "host".into(),
            groups: vec![groups.names[0].as_str().into()],
            status: SupervisorStatus { severity: Some(Severity::Critical), ..SupervisorStatus::default() },
            report_interval: Duration::from_secs(60),
            ..ProcessReport::default()
        };
        instance.call_admin_api("POST", "processes/reports", json!(report));
    }
    team_chat.wait_for_messages("order-app", 1);
    fallback_chat.wait_for_messages("pay-app", 1);
    assert_eq!(team_chat.find_messages("pay-app"), [""; 0]);
}
