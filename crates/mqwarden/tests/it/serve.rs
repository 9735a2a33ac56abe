//! `serve`: config reloads, silences, health endpoints and startup.

use crate::support::*;

#[test]
fn valid_reload_is_applied_and_invalid_reload_is_rejected() {
    let mut groups = GroupSetFixture::new(1);
    let chat = MockDingTalk::start();
    groups.commit_offsets(0..1, 0);
    let strict_config = format!("notify = \"ops\"\n{}", groups.format_config(&chat.format_section("ops"), ""));
    let instance = InstanceFixture::start_new(&strict_config.replace("max_lag = 0", "max_lag = 10"));
    let get_stall_seconds = || instance.get_metric("mqwarden_group_stall_seconds", &[&groups.names[0]]);
    wait_until(get_stall_seconds, |seconds| *seconds >= Some(2.0));

    for invalid_config in
        [strict_config.replace("max_lag", "max_lagg"), format!("store = \"sqlite://other.db\"\n{strict_config}")]
    {
        instance.reload_config(&invalid_config);
        assert_eq!(instance.get_metric("mqwarden_config_last_reload_successful", &[]), Some(0.0));
    }
    assert_contains_all(
        &instance.read_log(),
        &["mqwarden.toml:", "did you mean \"max_lag\"", "only with a restart", "nothing has changed"],
    );
    instance.wait_for_observed_seconds("trade", 1.5);
    assert_eq!(chat.find_messages("").len(), 0, "a lag equal to max_lag must not notify");

    instance.reload_config(&strict_config);
    assert_contains_all(&chat.wait_for_messages("[Alert]", 1)[0], &["backlog too high (10 > 0)"]);
    assert!(get_stall_seconds() >= Some(3.0));
    assert_eq!(instance.get_metric("mqwarden_config_last_reload_successful", &[]), Some(1.0));
    // An incident that has been notified gets its closing notification, even if its cluster is removed from the config.
    instance.reload_config(&chat.format_section("ops"));
    chat.wait_for_messages("[Closed]", 1);
    assert_eq!(chat.find_messages("").len(), 2);
    assert_eq!(get_stall_seconds(), None);
}

#[test]
fn silence_suppresses_notifications_until_expiry() {
    let mut groups = GroupSetFixture::new(2);
    let chat = MockDingTalk::start();
    let instance = InstanceFixture::start_new(&groups.format_config(&chat.format_section("ops"), "notify = \"ops\""));
    let first_group = groups.names[0].clone();
    let second_group = groups.names[1].clone();
    instance.run_cli(&["silence", "add", &first_group, "--for", "8s", "--comment", "发布中"]).assert_success();
    instance.run_cli(&["silence", "add", &second_group, "--for", "1h", "--config", "mqwarden.toml"]).assert_success();
    groups.commit_offsets(0..2, 0);
    instance.wait_for_metric("mqwarden_incidents_open", &["trade"], 2.0);
    assert_eq!(chat.find_messages("").len(), 0);
    assert_contains_all(
        &instance.run_cli(&["silence", "list"]).assert_success(),
        &[&first_group, "发布中", &second_group],
    );
    chat.wait_for_messages(&first_group, 1);
    assert_eq!(chat.find_messages(&second_group).len(), 0);
    assert_eq!(instance.run_cli(&["silence", "list"]).assert_success().lines().count(), 1);
    instance.run_cli(&["silence", "remove", "2"]).assert_success();
    instance.run_cli(&["silence", "remove", "2"]).assert_failure(64, &["no such silence"]);
    chat.wait_for_messages(&second_group, 1);
}

#[test]
fn too_few_consumers_and_missing_group_open_incidents() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    let chat = MockDingTalk::start();
    broker.call("create", json!({}));
    broker.call("consume", json!({}));
    broker.wait_for_group(json!({"consumers": 1, "lag": 0}));
    let config =
        [broker.target.format_section("c"), chat.format_section("ops"), format_isolation_rules(&broker.name)].concat();
    let _instance = InstanceFixture::start_new(&format!("notify = \"ops\"\n{config}min_consumers = 2"));
    assert_contains_all(&chat.wait_for_messages("", 1)[0], &["[Alert] too few consumers (1 < 2): c / ", "Backlog: 0"]);
    broker.call("consume", json!({"id": "second"}));
    chat.wait_for_messages("[Resolved]", 1);
    broker.call("delete_topic", json!({}));
    assert_contains_all(
        &chat.wait_for_messages("vanished", 1)[0],
        &["the broker does not have this group", "may_vanish"],
    );
}

#[test]
fn unresponsive_cluster_does_not_delay_other_clusters() {
    let mut groups = GroupSetFixture::new(1);
    let chat = MockDingTalk::start();
    let proxy = FaultProxy::start(get_lab().kafka).unwrap();
    proxy.set_blackhole(true);
    let unresponsive_cluster = BrokerTarget::new("kafka", proxy.port).format_section("hung") + "timeout = \"10m\"\n";
    let mut instance = InstanceFixture::start_new(
        &groups.format_config(&(unresponsive_cluster + &chat.format_section("ops")), "notify = \"ops\""),
    );
    groups.commit_offsets(0..1, 0);
    chat.wait_for_messages("[Alert] backlog too high (10 > 0): trade", 1);
    assert_eq!(instance.http_get("/-/healthy").0, 200);
    assert_eq!(instance.http_get("/-/ready").0, 503);
    instance.stop();
}

#[test]
fn serve_starts_with_empty_config_and_logs_warnings() {
    let mut instance = InstanceFixture::new("");
    instance.start();
    assert_eq!(instance.http_get("/-/ready").0, 200);
    assert_contains_all(&instance.read_log(), &["no cluster is configured", "go to nobody"]);
    instance
        .run_cli(&["serve", "--listen", "127.0.0.1:0"])
        .assert_failure(69, &["another `mqwarden serve` is using the SQLite file"]);
    instance.run_cli(&["serve", "--store", "sqlite://other.db"]).assert_failure(69, &["cannot listen", "--listen"]);
    instance.stop();
}
