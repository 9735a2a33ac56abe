//! `on_poison = "skip"`, with stock clients that commit by batch.

use std::path::PathBuf;

use mqwarden_core::records::SkippedFilter;
use mqwarden_store::{Location, Store};

use super::*;

const TRIAL_FLAGS: &[&str] = &["--stall-after", "3s", "--max-restarts", "1"];
const SKIP_HEADLINE: &str = "skipped a poison message";

fn read_dead_bodies(store_path: PathBuf) -> Vec<String> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let store = Store::open(&Location::Sqlite(store_path)).await.unwrap();
        let mut bodies = Vec::new();
        for listed in store.list_skipped_messages(&SkippedFilter::default(), 0, 100).await.unwrap() {
            let skipped = store.get_skipped_message(listed.number).await.unwrap().unwrap();
            bodies.push(String::from_utf8_lossy(&skipped.message.payload).into_owned());
        }
        store.close().await;
        bodies
    })
}

fn send_bodies(fixture: &mut SupervisorFixture, bodies: &[&str]) {
    for body in bodies {
        fixture.broker.call("send", json!({"partition": 0, "body": body}));
    }
}

/// A RocketMQ client that shuts down interrupts its hung listener, and sends a copy of the batch to its retry topic.
fn build_consumer_options(kind: &str) -> Value {
    json!({"batch": 20, "blocks": true, "ignores_term": kind == "rocketmq"})
}

/// Each start of the JVM gets its own timeout.
fn wait_for_starts(supervisor: &Supervisor, start_count: usize) {
    for count in 2..=start_count {
        wait_until(|| supervisor.read_log(), |log| log.matches("started the child process").count() >= count);
    }
}

/// The server runs the trial. On Kafka its rule enables it, and elsewhere the supervisor's flag does.
fn culprit_within_a_batch_is_skipped(kind: &'static str) {
    let mut fixture = SupervisorFixture::new(BrokerFixture::connect_shared(kind), json!({}));
    let server = fixture.start_server(if kind == "kafka" { "on_poison = \"skip\"\n" } else { "" });
    send_bodies(&mut fixture, &["before", "hang", "after-1", "after-2"]);
    let server_url = server.get_url("");
    let mut flags = [TRIAL_FLAGS, &["--server", &server_url]].concat();
    flags.extend(["--on-poison", "skip"].into_iter().filter(|_| kind != "kafka"));
    let supervisor = fixture.start_supervisor("sms", &flags, build_consumer_options(kind));

    // One restart fails, and each of two skips causes another.
    wait_for_starts(&supervisor, 4);
    wait_until(|| fixture.read_processed_bodies(), |bodies| bodies.iter().eq(["after-1", "after-2", "before"]));
    fixture.broker.wait_for_group(json!({"lag": 0}));
    assert_eq!(read_dead_bodies(server.get_path("server.db")), ["before", "hang"]);
    assert_contains_all(&fixture.chat.wait_for_messages(SKIP_HEADLINE, 2)[1], &["(on_poison) skipped"]);
    let read_audit_log = || server.call_admin_api("GET", "audit", Value::Null).to_string();
    wait_until(read_audit_log, |audit| audit.matches("group.skip").count() == 2);
    // On RocketMQ 4.9 a skip outlasts this test's restart timeout, which causes further restarts.
    if kind != "rocketmq" || !get_lab().versions.rocketmq.starts_with("4.") {
        assert_eq!(supervisor.list_child_pids().len(), 4, "{}", supervisor.read_log());
    }
    assert!(!fixture.instance.get_path("state/mqwarden.db").exists());
}

/// The supervisor runs the trial.
fn skips_during_an_outage_are_undone(kind: &'static str) {
    let mut fixture = SupervisorFixture::new(BrokerFixture::connect_shared(kind), json!({}));
    let bodies = ["a", "b", "c", "d", "e"];
    send_bodies(&mut fixture, &bodies);
    let outage_path = fixture.instance.get_path("outage");
    fs::write(&outage_path, "").unwrap();
    let write_flags = list_write_flags(kind);
    let mut flags = [TRIAL_FLAGS, NOTIFY_FLAGS, &["--on-poison", "skip", "--max-skips", "2"]].concat();
    flags.extend(write_flags.iter().map(String::as_str));
    let supervisor = fixture.start_supervisor(
        "sms",
        &flags,
        merge_objects(build_consumer_options(kind), json!({"outage_file": outage_path})),
    );

    // One restart fails, and two skips and the rewind each cause another.
    wait_for_starts(&supervisor, 5);
    // On RocketMQ 4.9 each change outlasts this test's restart timeout, and can cause one more start.
    let count_changes = |log: &str| log.matches("on_poison changed").count();
    for start_count in 6..=9 {
        let has_started = |log: &str| log.matches("started the child process").count() >= start_count;
        wait_until(|| supervisor.read_log(), |log| count_changes(log) == 4 || has_started(log));
    }
    assert_contains_all(&fixture.chat.wait_for_messages("were undone", 1)[0], &["group skip --through"]);
    wait_for_log(&supervisor, &["not skipped: nothing more is skipped"]);
    assert_eq!(read_dead_bodies(fixture.instance.get_path("state/mqwarden.db")), [""; 0]);
    assert_eq!(supervisor.read_log().matches("on_poison changed").count(), 4, "{}", supervisor.read_log());

    fs::remove_file(outage_path).unwrap();
    wait_until(|| fixture.read_processed_bodies(), |processed| processed.iter().eq(bodies));
    fixture.broker.wait_for_group(json!({"lag": 0}));
}

macro_rules! test_trial_on_every_broker {
    ($($kind:ident),*) => {$(
        mod $kind {
            #[test]
            #[ignore = "restarts a JVM three times"]
            fn culprit_within_a_batch_is_skipped() {
                super::culprit_within_a_batch_is_skipped(stringify!($kind));
            }

            #[test]
            #[ignore = "restarts a JVM four times"]
            fn skips_during_an_outage_are_undone() {
                super::skips_during_an_outage_are_undone(stringify!($kind));
            }
        }
    )*};
}

test_trial_on_every_broker!(kafka, rocketmq, rabbitmq);

#[test]
#[ignore = "waits for three runs of on_stall and their backoff"]
fn kafka_on_stall_group_is_skipped_only_with_allow_writes() {
    let mut fixture = SupervisorFixture::new(BrokerFixture::connect_shared("kafka"), json!({}));
    let name = fixture.broker.name.clone();
    let rule =
        format!("[[rules]]\ngroups = \"{name}\"\nstall_after = \"2s\"\non_stall = \"/bin/true\"\non_poison = \"skip\"");
    let server = fixture.start_server(&rule);
    let config = fs::read_to_string(server.get_path("mqwarden.toml")).unwrap();
    let config = config.split_once('\n').unwrap().1;
    server.reload_config(&config.replace("allow_writes = true", ""));
    fixture.broker.call("consume", json!({"folder": fixture.instance.directory.path()}));
    send_bodies(&mut fixture, &["hang", "after"]);
    assert_contains_all(&fixture.chat.wait_for_messages("restarts did not help", 1)[0], &["allow_writes = true"]);
    assert_eq!(read_dead_bodies(server.get_path("server.db")), [""; 0]);

    server.reload_config(config);
    fixture.chat.wait_for_messages(SKIP_HEADLINE, 1);
    assert_eq!(read_dead_bodies(server.get_path("server.db")), ["hang"]);
}

#[test]
fn only_the_config_file_can_set_on_poison() {
    let server = InstanceFixture::start_new(ADMIN_CONFIG);
    for fields in [json!({"groups": "*", "on_poison": "skip"}), json!({"groups": "*", "max_skips": 5})] {
        let response = server.call_api(ADMIN_TOKEN, "POST", "rules", fields);
        assert_matches_json(&json!(response), json!([422, {"error": {"message": "~only in the config file"}}]));
    }
}

#[test]
fn rule_does_not_skip_on_a_report_from_outside_the_scope() {
    let server =
        InstanceFixture::start_new(&format!("{ADMIN_CONFIG}[[rules]]\ngroups = \"bill*\"\non_poison = \"skip\"\n"));
    let token = server.create_token("reporter", "sms");
    let get_suppression = |group: &str| {
        let suspect = json!({
            "group": group, "partition_id": {"topic": "orders", "index": 0}, "committed": 5,
            "restart_after": {"secs": 1, "nanos": 0},
        });
        let report = json!({"name": "sms", "host": "app-1", "poison_suspect": suspect});
        server.call_api(&token, "POST", "processes/reports", report).1["skip_suppression"].clone()
    };
    assert_eq!(["billing", "audit"].map(get_suppression), [json!("out_of_scope"), Value::Null]);
}

#[test]
fn token_must_cover_the_group_that_it_asks_to_skip() {
    let server = InstanceFixture::start_new(ADMIN_CONFIG);
    let token = server.create_token("reporter", "sms");
    let get_suppression = |group: &str| {
        let suspect = json!({
            "group": group, "partition_id": {"topic": "orders", "index": 0}, "committed": 5,
            "restart_after": {"secs": 1, "nanos": 0}, "max_skips": 10,
        });
        let report = json!({"name": "sms", "host": "app-1", "poison_suspect": suspect});
        server.call_api(&token, "POST", "processes/reports", report).1["skip_suppression"].clone()
    };
    assert_eq!(get_suppression("billing"), "out_of_scope");
    wait_until(|| get_suppression("sms"), |suppression| suppression == "unknown_cluster");
}
