//! Outboxes under broker, database and process failures.

use mqwarden_lab::{
    kafka::{self, Kafka},
    rocketmq::{self, RocketMq},
    trial,
};

use super::*;

fn run_fault_injection(broker: &str, database: &str) {
    let binary = get_binary_path().as_ref();
    let summary = trial::run(&trial::Plan {
        binary,
        versions: &get_lab().versions,
        broker,
        database,
        messages: 1000,
        soak: None,
    })
    .unwrap();
    println!("{summary:?}");
    assert!(summary.committed >= 1000, "{summary:?}");
    assert!(summary.slowest_takeover.as_secs() < 15, "{summary:?}");
}

#[test]
fn delivery_guarantees_hold_from_postgres_to_kafka() {
    run_fault_injection("kafka", "postgres");
}

#[test]
#[ignore = "takes several minutes"]
fn delivery_guarantees_hold_from_mysql_to_rabbitmq() {
    run_fault_injection("rabbitmq", "mysql");
}

#[test]
#[ignore = "takes several minutes"]
fn delivery_guarantees_hold_from_mysql_to_rocketmq() {
    run_fault_injection("rocketmq", "mysql");
}

fn insert_row_per_key(fixture: &OutboxFixture, round: u32) {
    fixture
        .insert_rows(&Vec::from_iter((0..20).map(|key| format!("('TOPIC', 'k{key}', 'k{key:02}-{round}')"))).join(","));
}

/// Asserts that all rows of `round_count` rounds are delivered with no failed attempt, each key on one partition.
fn assert_key_partitions_are_stable(fixture: &mut OutboxFixture, round_count: usize) {
    fixture.wait_for_status(json!({"delivered": 20 * round_count, "failed": 0, "waiting": 0}));
    let mut messages = fixture.broker.call("read", json!({})).as_array().unwrap().clone();
    messages.sort_by_key(|message| message["key"].to_string());
    assert!(
        messages
            .chunk_by(|left, right| left["key"] == right["key"])
            .all(|key| key.iter().all(|message| message["place"] == key[0]["place"])),
        "{messages:#?}"
    );
}

fn wait_for_partial_delivery(fixture: &OutboxFixture, delivered_before: u64) {
    let get_status = || fixture.instance.call_admin_api("GET", "outboxes", Value::Null)["items"][0].take();
    let get_counts = |outbox: &Value| outbox["delivered"].as_u64().zip(outbox["retrying"].as_u64());
    wait_until(get_status, |outbox| {
        get_counts(outbox).is_some_and(|(delivered_count, retrying_count)| {
            delivered_count > delivered_before
                && retrying_count > 0
                && delivered_count + retrying_count == delivered_before + 20
        })
    });
}

#[test]
#[ignore = "starts a cluster of two brokers"]
fn key_stays_on_its_rocketmq_queue_during_broker_outage() {
    let mut cluster = RocketMq::start(get_lab().versions.rocketmq_options()).unwrap();
    cluster.add_broker("broker-b", 0, find_free_port(), "").unwrap();
    let broker = BrokerFixture::new(
        rocketmq::start_client(cluster.port, &[], &[]).unwrap(),
        BrokerTarget::new("rocketmq", cluster.port),
    );
    let mut fixture = OutboxFixture::start(broker, get_lab().postgres, "");
    insert_row_per_key(&fixture, 1);
    fixture.wait_for_status(json!({"delivered": 20}));
    fixture.instance.stop();
    cluster.brokers[1].process.as_ref().unwrap().signal(Signal::TERM);
    cluster.brokers[1].process.take().unwrap().child.wait().unwrap();
    fixture.instance.start();
    insert_row_per_key(&fixture, 2);
    wait_for_partial_delivery(&fixture, 20);
    cluster.start_broker(1).unwrap();
    assert_key_partitions_are_stable(&mut fixture, 2);

    cluster.brokers[1].process = None;
    insert_row_per_key(&fixture, 3);
    wait_for_partial_delivery(&fixture, 40);
    fixture
        .instance
        .reload_config(&fixture.format_config("").replace("scan_every", "retired_brokers = \"broker-b\"\nscan_every"));
    fixture.wait_for_status(json!({"delivered": 60, "failed": 0}));
}

#[test]
#[ignore = "starts a cluster of two brokers"]
fn suspended_kafka_broker_blocks_only_its_partitions_and_full_outage_notifies() {
    let mut cluster = Kafka::start(get_lab().versions.kafka_options()).unwrap();
    cluster.add_node().unwrap();
    let mut fixture = OutboxFixture::new_topic(
        BrokerFixture::new(kafka::start_client(cluster.port).unwrap(), BrokerTarget::new("kafka", cluster.port)),
        get_lab().mysql,
        "",
    );
    fixture.instance.write_config(&fixture.format_config("").replace("scan_every", "timeout = \"3s\"\nscan_every"));
    fixture.instance.run_cli(&["outbox", "init", "shop"]).assert_success();
    fixture.instance.start();
    insert_row_per_key(&fixture, 1);
    fixture.wait_for_status(json!({"delivered": 20}));
    let signal_node = |node: usize, signal| cluster.nodes[node].as_ref().unwrap().signal(signal);
    signal_node(1, Signal::STOP);
    insert_row_per_key(&fixture, 2);
    wait_for_partial_delivery(&fixture, 20);
    signal_node(0, Signal::STOP);
    insert_row_per_key(&fixture, 3);
    assert_contains_all(
        &fixture.chat.wait_for_messages("cannot deliver", 1)[0],
        &["Outbox shop", "timed out after 3s"],
    );
    (0..2).for_each(|node| signal_node(node, Signal::CONT));
    assert_key_partitions_are_stable(&mut fixture, 3);
    fixture.chat.wait_for_messages("[Resolved] delivering: Outbox shop", 1);
}

#[test]
fn rabbitmq_dead_letters_only_unroutable_messages_and_full_queue_consumes_no_attempts() {
    let mut fixture =
        OutboxFixture::start(BrokerFixture::connect_shared("rabbitmq"), get_lab().postgres, "attempts = 1");
    let rows = "SELECT '', CASE WHEN n % 10 = 0 THEN 'nowhere' ELSE 'TOPIC' END, convert_to(n::text, 'UTF8') FROM generate_series(1, 5000) n";
    fixture.run_sql(&format!("INSERT INTO mqwarden_outbox (topic, tag, payload) {rows}"));
    fixture.wait_for_status(json!({"dead": 500, "delivered": 4500}));
    assert!(get_bodies(&fixture.read_messages(4500)).iter().all(|body| !body.ends_with('0')));

    let full_queue = format!("{}-full", fixture.name);
    fixture
        .broker
        .call("create", json!({"topic": full_queue, "arguments": {"x-max-length": 1, "x-overflow": "reject-publish"}}));
    fixture.run_sql("INSERT INTO mqwarden_outbox (topic, tag, message_key, payload) VALUES ('', 'TOPIC-full', 'k', 'k1'), ('', 'TOPIC-full', 'k', 'k2'), ('', 'TOPIC-full', 'k', 'k3')");
    fixture.wait_for_status(json!({"retrying": 1, "behind": 1, "dead": 500}));
    assert_eq!(
        get_bodies(fixture.broker.call("read", json!({"topic": full_queue, "count": 3})).as_array().unwrap()),
        ["k1", "k2", "k3"]
    );
}
