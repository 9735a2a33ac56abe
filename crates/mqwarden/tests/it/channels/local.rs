//! Notifications that `serve`'s queues do not send: those of `job`, of `supervise` and of a store outage.

use jiff::{SignedDuration, Timestamp};
use mqwarden_lab::{Endpoint, Supervisor, external_services};

use crate::support::*;

fn format_alertmanager_config(port: u16) -> String {
    format!("notify = \"am\"\n[channels.am]\nkind = \"alertmanager\"\nurl = \"http://127.0.0.1:{port}\"\n")
}

fn list_active_alerts(port: u16) -> Vec<Value> {
    let mut response =
        mqwarden_lab::build_http_client().get(format!("http://127.0.0.1:{port}/api/v2/alerts")).call().unwrap();
    serde_json::from_str(&response.body_mut().read_to_string().unwrap()).unwrap()
}

fn supervise_crashing_process(instance: &InstanceFixture) -> Supervisor {
    let mut command =
        instance.build_command(&["supervise", "--name", "app", "--state-dir", "state", "--scan-every", "200ms"]);
    command.args(["--config", "mqwarden.toml", "--heartbeat-file", "none", "--idle-after", "1h"]);
    command.args(["--", "/bin/sh", "-c", "exit 1"]);
    Supervisor::start(&mut command, &instance.get_path("supervisor.log")).unwrap()
}

#[test]
fn failed_job_alert_stays_active_until_next_success() {
    let port = find_free_port();
    let _alertmanager = external_services::start_alertmanager(port).unwrap();
    let instance = InstanceFixture::new(&format_alertmanager_config(port));
    // Under load, reporting can time out and the next run sends the report, so each run is repeated until it is reported.
    let run_job = |script: &str| {
        instance.run_cli(&["job", "--name", "backup", "--state-dir", "state", "--", "/bin/sh", "-c", script]);
        list_active_alerts(port)
    };

    let alerts = wait_until(|| run_job("exit 1"), |alerts| alerts.len() == 1);
    assert_matches_json(&alerts[0], json!({"labels": {"alertname": "MqwardenIncident", "group": "backup"}}));
    let ends_at: Timestamp = alerts[0]["endsAt"].as_str().unwrap().parse().unwrap();
    assert!(ends_at > Timestamp::now() + SignedDuration::from_hours(31 * 24), "{ends_at}");
    wait_until(|| run_job("exit 0"), Vec::is_empty);
}

#[test]
fn unreachable_supervisor_channel_does_not_delay_other_channels() {
    let webhook = Endpoint::start(|_| 200).unwrap();
    let instance = InstanceFixture::new(&format!(
        "notify = [\"dead\", \"hook\"]\n{}[channels.hook]\nkind = \"webhook\"\nurl = \"{}\"",
        format_dingtalk_section("dead", find_free_port()),
        webhook.url
    ));
    let has_received = |event: &str| webhook.get_accepted_requests().iter().any(|request| request.body.contains(event));
    let supervisor = supervise_crashing_process(&instance);
    wait_until(|| has_received("\"opened\""), |is_received| *is_received);
    // Wait for another restart, so that the webhook's queue is idle when the next notification is stored.
    let start_count = supervisor.list_child_pids().len();
    wait_until(|| supervisor.list_child_pids().len(), |count| *count > start_count);
    supervisor.0.signal(Signal::TERM);
    wait_until(|| has_received("\"withdrawn\""), |is_received| *is_received);
}

#[test]
#[ignore = "waits for a store outage and for a repost interval"]
fn supervisor_and_store_outage_alerts_are_reposted_after_alertmanager_restart() {
    let port = find_free_port();
    let alertmanager = external_services::start_alertmanager(port).unwrap();
    let instance = InstanceFixture::new(&format_alertmanager_config(port));
    let _supervisor = supervise_crashing_process(&instance);
    let database_name = make_unique_name("store");
    get_lab().postgres.create(&database_name).unwrap();
    let (database, proxy) = get_lab().postgres.start_proxy().unwrap();
    let store_url = database.get_url(&database_name);
    let _server = InstanceFixture::start_new(&format!("store = \"{store_url}\"\n{}", format_alertmanager_config(port)));
    proxy.set_disconnected(true);

    let list_kinds = || {
        let mut kinds =
            Vec::from_iter(list_active_alerts(port).iter().map(|alert| alert["labels"]["kind"].to_string()));
        kinds.sort();
        kinds.join(" ")
    };
    wait_until(list_kinds, |kinds| kinds == r#""outage" "restarts""#);
    drop(alertmanager);
    let _alertmanager = external_services::start_alertmanager(port).unwrap();
    wait_until(list_kinds, |kinds| kinds == r#""outage" "restarts""#);
    proxy.set_disconnected(false);
    wait_until(list_kinds, |kinds| kinds == r#""restarts""#);
}
