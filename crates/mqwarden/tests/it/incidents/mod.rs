//! Data loss of groups, close reasons of incidents, and deduplication of notifications with one cause.

mod current;

use crate::{supervise::SupervisorFixture, support::*};

/// Returns the incidents of `group` on the cluster `trade` that have `kind`, newest first.
pub fn list_incidents(instance: &InstanceFixture, group: &str, kind: &str) -> Vec<Value> {
    let page = instance.call_admin_api("GET", &format!("incidents?cluster=trade&group={group}"), Value::Null);
    page["items"].as_array().unwrap().iter().filter(|incident| incident["kind"] == kind).cloned().collect()
}

/// Waits until `group` has exactly one incident of `kind`, which matches `expected`, and returns it.
#[track_caller]
pub fn wait_for_incident(instance: &InstanceFixture, group: &str, kind: &str, expected: Value) -> Value {
    let is_expected = |incidents: &Vec<Value>| incidents.len() == 1 && matches_json(&incidents[0], &expected);
    wait_until(|| list_incidents(instance, group, kind), is_expected).remove(0)
}

/// Starts a new topic with `message_count` messages and a group of the same name at `committed`. Returns the name.
fn create_backlog(broker: &mut BrokerFixture, message_count: u32, committed: i64) -> String {
    broker.generate_name();
    broker.call("create", json!({}));
    broker.call("send", json!({"count": message_count}));
    broker.commit_offsets(&[committed]);
    broker.name.clone()
}

fn format_config(broker: &BrokerFixture, chat: &MockDingTalk, rules: &str) -> String {
    format!(
        "{ADMIN_CONFIG}notify = \"ops\"\n{}{}{rules}",
        broker.target.format_section("trade"),
        chat.format_section("ops")
    )
}

fn wait_for_notification(chat: &MockDingTalk, parts: &[&str]) {
    wait_until(
        || chat.find_messages(""),
        |texts| texts.iter().any(|text| parts.iter().all(|part| text.contains(part))),
    );
}

#[test]
fn kafka_deleted_records_are_data_loss_with_no_rule_and_seek_is_not() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    let chat = MockDingTalk::start();
    let offline_group = create_backlog(&mut broker, 60, 10);
    let seeking_group = create_backlog(&mut broker, 60, 10);
    let slow_group = create_backlog(&mut broker, 1000, 43);
    let rule = format!("[[rules]]\ngroups = \"{offline_group}\"\nmax_lag = 5\n");
    let mut instance = InstanceFixture::start_new(&format_config(&broker, &chat, &rule));
    wait_for_incident(&instance, &offline_group, "consumption", json!({"close_reason": null}));
    instance.wait_for_metric("mqwarden_group_lag", &[&slow_group], 957.0);
    instance.wait_for_metric("mqwarden_group_lost", &[&slow_group], 0.0);

    broker
        .call("commit", json!({"groups": {&slow_group: {&slow_group: [44]}, &seeking_group: {&seeking_group: [55]}}}));
    instance.wait_for_metric("mqwarden_group_lag", &[&slow_group], 956.0);
    instance.wait_for_metric("mqwarden_group_lag", &[&seeking_group], 5.0);
    broker.call("truncate", json!({"topic": seeking_group, "before": 50}));
    broker.call("truncate", json!({"topic": offline_group, "before": 60}));
    let expected =
        json!({"state": "50 message(s) lost", "reason": format!("~{offline_group}[0]~offset 10, resumed at 60")});
    let loss_incident = wait_for_incident(&instance, &offline_group, "data_loss", expected);
    wait_for_incident(&instance, &offline_group, "consumption", json!({"close_reason": "messages_lost"}));
    wait_for_notification(&chat, &["50 message(s) lost", &offline_group]);
    instance.call_admin_api(
        "POST",
        &format!("incidents/{}/acknowledge", loss_incident["id"].as_str().unwrap()),
        json!({}),
    );
    wait_for_incident(&instance, &offline_group, "data_loss", json!({"close_reason": "acknowledged"}));
    instance.wait_for_scans("trade", 2);

    // The instance is stopped, so that no scan observes the commit below the log start offset.
    instance.stop();
    broker.call("truncate", json!({"before": 900}));
    broker.call("consume", json!({}));
    broker.wait_for_group(json!({"lag": 0, "consumers": 1}));
    instance.start();
    let expected = json!({"state": "856 message(s) lost", "reason": "~offset 44, resumed at 900", "closed_at": null});
    wait_for_incident(&instance, &slow_group, "data_loss", expected);
    instance.wait_for_metric("mqwarden_group_lost", &[&slow_group], 856.0);
    instance.wait_for_metric("mqwarden_group_lost", &[&offline_group], 50.0);
    wait_for_incident(&instance, &offline_group, "data_loss", json!({"close_reason": "acknowledged"}));
    assert_eq!(list_incidents(&instance, &seeking_group, "data_loss"), [Value::Null; 0]);
    assert!(!chat.find_messages("Resolved").concat().contains(&offline_group), "{:?}", chat.find_messages(""));
}

fn check_recreated_topic(mut broker: BrokerFixture) {
    let chat = MockDingTalk::start();
    let name = create_backlog(&mut broker, 30, 10);
    let instance = InstanceFixture::start_new(&format_config(&broker, &chat, ""));
    instance.wait_for_metric("mqwarden_group_lag", &[&name], 20.0);
    broker.call("delete_topic", json!({}));
    wait_until(|| instance.get_metric("mqwarden_group_lag", &[&name]), Option::is_none);
    let topic = json!({"topic": name});
    mqwarden_lab::retry_until_ok("a new topic", 30, || broker.client.try_call("create", topic.clone())).unwrap();
    // Kafka deletes the commits of the old topic asynchronously, and may delete the new commit too.
    let commit_and_list = || {
        broker.commit_offsets(&[0]);
        list_incidents(&instance, &name, "data_loss")
    };
    let incidents = wait_until(commit_and_list, |incidents| !incidents.is_empty());
    assert_matches_json(&json!(incidents), json!([{"state": "at least 20 message(s) lost", "reason": "~re-created"}]));
}

#[test]
fn kafka_topic_recreated_with_unread_messages_is_data_loss() {
    check_recreated_topic(BrokerFixture::connect_shared("kafka"));
}

#[test]
fn rocketmq_topic_recreated_with_unread_messages_is_data_loss() {
    check_recreated_topic(BrokerFixture::connect_shared("rocketmq"));
}

#[test]
fn rabbitmq_purge_of_queue_with_no_consumer_is_data_loss() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    let chat = MockDingTalk::start();
    let name = broker.name.clone();
    broker.call("create", json!({}));
    broker.call("send", json!({"count": 50}));
    let queue_path = format!("queues/%2F/{name}");
    let get_queue = || crate::rabbitmq::call_management_api("GET", &queue_path, Value::Null);
    wait_until(get_queue, |queue| matches_json(queue, &json!({"messages": 50, "message_stats": {"publish": 50}})));
    let instance = InstanceFixture::start_new(&format_config(
        &broker,
        &chat,
        &format!("{}max_lag = 5\n", format_isolation_rules(&name)),
    ));
    wait_for_incident(&instance, &name, "consumption", json!({"close_reason": null}));
    instance.wait_for_scans("trade", 2);
    crate::rabbitmq::call_management_api("DELETE", &format!("{queue_path}/contents"), Value::Null);
    wait_for_incident(&instance, &name, "data_loss", json!({"state": "50 message(s) lost", "reason": "~from 50 to 0"}));
    wait_for_incident(&instance, &name, "consumption", json!({"close_reason": "messages_lost"}));
    instance.wait_for_metric("mqwarden_group_lost", &[&name], 50.0);
}

#[test]
fn for_timer_persists_across_restarts_and_rule_removal_is_not_recovery() {
    let mut groups = GroupSetFixture::new(1);
    let chat = MockDingTalk::start();
    groups.commit_offsets(0..1, 0);
    let name = &groups.names[0];
    let rule = format!("[[rules]]\ngroups = \"{name}\"\nmax_lag = 0\nfor = \"3s\"\n");
    let mut instance = InstanceFixture::start_new(&format_config(&groups.broker, &chat, &rule));
    // Three scans span at most 2 s of observed time, unless the machine is overloaded.
    let restart_and_list = || {
        instance.wait_for_scans("trade", 3);
        let incidents = list_incidents(&instance, name, "consumption");
        instance.stop();
        instance.start();
        incidents
    };
    wait_until(restart_and_list, |incidents| !incidents.is_empty());
    instance.reload_config(&format_config(&groups.broker, &chat, ""));
    wait_for_incident(&instance, name, "consumption", json!({"close_reason": "rule_removed"}));
    wait_for_notification(&chat, &["its rule was removed", name]);
    assert!(!chat.find_messages("Resolved").concat().contains(name), "{:?}", chat.find_messages(""));
}

#[test]
#[ignore = "waits for the absence of a group to be confirmed"]
fn rocketmq_deleted_group_is_removed_despite_persistent_scan_error() {
    let mut broker = BrokerFixture::connect_shared("rocketmq");
    let name = create_backlog(&mut broker, 5, 0);
    let instance = InstanceFixture::start_new(&format!(
        "{}proxies = \"127.0.0.1:{}\"\n",
        broker.target.format_section("trade"),
        find_free_port()
    ));
    instance.wait_for_metric("mqwarden_group_lag", &[&name], 5.0);
    instance.wait_for_metric("mqwarden_cluster_up", &[], 0.0);
    broker.call("delete_group", json!({}));
    instance.wait_for_metric("mqwarden_group_verdict", &[&name, "unknown"], 1.0);
    wait_until(|| instance.get_metric("mqwarden_group_verdict", &[&name, "unknown"]), Option::is_none);
}

/// Stalls a supervised consumer whose group the server scans. `supervisor_flags` select which of them notifies.
fn check_one_notification(supervisor_flags: &[&str]) {
    let mut fixture = SupervisorFixture::new(BrokerFixture::connect_shared("rabbitmq"), json!({}));
    let name = fixture.broker.name.clone();
    let ignore_all = "[[rules]]\ngroups = \"*\"\nignore = true\n";
    let server = InstanceFixture::start_new(&format_config(&fixture.broker, &fixture.chat, ignore_all));
    let server_url = server.get_url("");
    let flags = [&["--dry-run", "--server", &server_url], supervisor_flags].concat();
    let _supervisor = fixture.start_supervisor("sms", &flags, json!({}));
    fixture.assert_messages_are_consumed();
    fixture.send_message(0, "hang");
    fixture.chat.wait_for_messages("Process sms@", 1);
    wait_until(|| server.call_admin_api("GET", "processes", Value::Null), |page| page["items"][0]["state"] == "held");

    server.reload_config(&format_config(&fixture.broker, &fixture.chat, &format_isolation_rules(&name)));
    let incident = wait_for_incident(&server, &name, "consumption", json!({"closed_at": null}));
    server.wait_for_scans("trade", 3);
    let details = server.call_admin_api("GET", &format!("incidents/{}", incident["id"].as_str().unwrap()), Value::Null);
    assert_eq!(details["notices"], json!([]));
    assert_eq!(fixture.chat.find_messages("").len(), 1, "{:?}", fixture.chat.find_messages(""));
}

#[test]
fn stall_notifies_once_for_supervised_process_and_its_group() {
    check_one_notification(&[]);
}

#[test]
#[ignore = "a variant of a test that always runs"]
fn server_does_not_duplicate_supervisor_stall_notification() {
    check_one_notification(&["--notify", "ops"]);
}
