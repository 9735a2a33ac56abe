//! Several instances on one store, and an instance whose store is down.

use std::time::Instant;

use mqwarden_lab::{Endpoint, databases::Database};

use crate::support::*;

/// Sends `signal` to the first instance during a stall, and asserts that the second continues the stall timer.
fn assert_failover_retains_stall_timer(database: Database, signal: Signal) {
    let mut broker = BrokerFixture::connect_shared("kafka");
    let chat = MockDingTalk::start();
    start_healthy_consumer(&mut broker, 1, json!({}));
    let rules = format_isolation_rules(&broker.name).replace(&format!("{STALL_AFTER_SECONDS}s"), "12s");
    let config = [broker.target.format_section("trade"), chat.format_section("ops"), rules].concat();
    let config = format!(
        "{ADMIN_CONFIG}store = \"{}\"\nnotify = \"ops\"\n{config}",
        database.create(&make_unique_name("store")).unwrap()
    );
    let first_instance = InstanceFixture::start_new(&config);
    let name = broker.name.clone();
    let get_stall_seconds = |instance: &InstanceFixture| instance.get_metric("mqwarden_group_stall_seconds", &[&name]);
    wait_until(|| get_stall_seconds(&first_instance), Option::is_some);
    let second_instance = InstanceFixture::start_new(&config);
    broker.call("send", json!({"body": "hang"}));
    wait_until(|| get_stall_seconds(&second_instance), |seconds| *seconds >= Some(6.0));
    first_instance.send_signal(signal);
    let stopped_at = Instant::now();
    let stop_time = jiff::Timestamp::now().as_second() as f64;
    let before = get_stall_seconds(&second_instance);
    // The second instance serves the first one's stored report until it has acquired the lease and scanned.
    let get_scan_time = || second_instance.get_metric("mqwarden_cluster_scan_timestamp_seconds", &["trade"]);
    wait_until(get_scan_time, |scan_time| *scan_time > Some(stop_time));
    let after = wait_until(|| get_stall_seconds(&second_instance), |seconds| *seconds != before);
    assert!(after > before, "{before:?} {after:?} {:?}", stopped_at.elapsed());
    assert!(stopped_at.elapsed().as_secs() < 15, "{before:?} {after:?} {:?}", stopped_at.elapsed());
    chat.wait_for_messages("[Alert]", 1);
    first_instance.send_signal(Signal::CONT);
    broker.call("release", json!({}));
    chat.wait_for_messages("[Resolved]", 1);
    assert_eq!(chat.find_messages("").len(), 2);
    assert_eq!(second_instance.call_admin_api("GET", "incidents", Value::Null)["items"].as_array().unwrap().len(), 1);
}

#[test]
fn killed_instance_fails_over() {
    assert_failover_retains_stall_timer(get_lab().mysql, Signal::KILL);
}

#[test]
fn suspended_instance_fails_over_and_sends_no_duplicates_on_resume() {
    assert_failover_retains_stall_timer(get_lab().postgres, Signal::STOP);
}

#[test]
fn second_instance_on_sqlite_file_is_rejected() {
    InstanceFixture::start_new("")
        .run_cli(&["serve", "--listen", "127.0.0.1:0"])
        .assert_failure(69, &["another `mqwarden serve` is using the SQLite file"]);
}

#[test]
fn store_outage_continues_scans_suppresses_restarts_and_notifies() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    let chat = MockDingTalk::start();
    let watchdog = Endpoint::start(|_| 200).unwrap();
    let name = make_unique_name("store");
    let (database, proxy) = get_lab().postgres.start_proxy().unwrap();
    get_lab().postgres.create(&name).unwrap();
    start_healthy_consumer(&mut broker, 1, json!({}));
    let heartbeat = format!("heartbeat_url = \"{}\"\nheartbeat_every = \"1s\"", watchdog.url);
    let config =
        [broker.target.format_section("trade"), chat.format_section("ops"), format_isolation_rules(&broker.name)]
            .concat();
    let instance = InstanceFixture::start_new(&format!(
        "store = \"{}\"\nnotify = \"ops\"\n{heartbeat}\n{config}on_stall = [\"/bin/touch\", \"ran\"]",
        database.get_url(&name)
    ));
    wait_until(|| watchdog.get_accepted_requests().len(), |heartbeat_count| *heartbeat_count > 1);
    proxy.set_blackhole(true);
    broker.call("send", json!({"body": "hang"}));
    assert_contains_all(&chat.wait_for_messages("cannot use its store", 1)[0], &["[Alert]", "on_stall", &broker.name]);
    let heartbeat_count = watchdog.get_accepted_requests().len();
    instance.wait_for_metric("mqwarden_group_verdict", &[&broker.name, "stalled"], 1.0);
    // Three times `heartbeat_every`.
    instance.wait_for_observed_seconds("trade", 3.0);
    assert_eq!(watchdog.get_accepted_requests().len(), heartbeat_count);
    assert!(!instance.get_path("ran").exists());
    proxy.set_disconnected(true);
    proxy.set_blackhole(false);
    proxy.set_disconnected(false);
    chat.wait_for_messages("can use its store again", 1);
    assert_contains_all(
        &chat.wait_for_messages("[Alert] stalled for ", 1)[0],
        &[&format!(": trade / {}", broker.name)],
    );
    wait_until(
        || watchdog.get_accepted_requests().len() > heartbeat_count && instance.get_path("ran").exists(),
        |is_resumed| *is_resumed,
    );
    assert!(!instance.read_log().contains("secret-token"));
}
