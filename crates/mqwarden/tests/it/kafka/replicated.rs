//! A cluster of three brokers, with an unclean election and a quota.

use mqwarden_lab::{Endpoint, kafka::Kafka};

use super::fixture::*;
use crate::support::*;

#[test]
#[ignore = "starts three brokers"]
fn unclean_election_and_quota_cause_no_gaps_or_duplicates() {
    let mut cluster = Kafka::start(get_lab().versions.kafka_options()).unwrap();
    let mut broker = connect_broker(&cluster);
    // Creates the offsets topic while only node 1 exists, which is never stopped.
    broker.call("create", json!({}));
    broker.commit_offsets(&[0]);
    cluster.add_node().unwrap();
    cluster.add_node().unwrap();
    check_quota(&mut broker);
    check_unclean_election(&mut cluster, &mut broker);
}

fn check_quota(broker: &mut BrokerFixture) {
    let [source, target] = [make_unique_name("source"), make_unique_name("target")];
    create_topic(broker, &source, json!({"nodes": [1]}));
    create_topic(broker, &target, json!({"nodes": [[1, 2, 3]], "configs": {"min.insync.replicas": 2}}));
    broker.call("set_quota", json!({"client_id": "mqwarden", "name": "producer_byte_rate", "value": 150_000}));
    broker.call("send", json!({"topic": source, "key": "k", "body": "m-#", "size": 10_000, "count": 450}));
    // Each batch is throttled for longer than the timeout.
    let route = format_route("copy", &source, "earliest", &format_topic_destination("source", &target));
    let instance = InstanceFixture::start_new(&format!(
        "{ADMIN_CONFIG}{}timeout = \"4s\"\n{route}",
        broker.format_section("source")
    ));
    let started_at = std::time::Instant::now();
    instance.wait_for_route("copy", json!({"delivered": 450}));
    assert!(started_at.elapsed().as_secs() >= 10, "the quota had no effect");
    assert!(!instance.read_log().contains("timed out after"), "{}", instance.read_log());
    assert_eq!(read_bodies(broker, &target, 450), build_series("m", 450));
}

fn stop_node(cluster: &mut Kafka, index: usize) {
    let mut node = cluster.nodes[index].take().unwrap();
    node.signal(Signal::TERM);
    node.child.wait().unwrap();
}

fn check_unclean_election(cluster: &mut Kafka, broker: &mut BrokerFixture) {
    let topic = make_unique_name("t");
    create_topic(broker, &topic, json!({"nodes": [[3, 2]]}));
    // One route detects the truncation from its position in memory, and the other from its commit after a restart.
    let [mut running, mut restarted] = ["running", "restarted"].map(|group| {
        let endpoint = Endpoint::start(|_| 200).unwrap();
        let route = format_route("copy", &topic, "earliest", &format_url_destination(&endpoint));
        let route = route.replace(&format!("group = \"{topic}\""), &format!("group = \"{group}\""));
        (InstanceFixture::start_new(&format!("{ADMIN_CONFIG}{}{route}", broker.format_section("source"))), endpoint)
    });
    send_series(broker, &topic, "replicated", 20);
    stop_node(cluster, 1);
    send_series(broker, &topic, "lost", 100);
    for group in ["running", "restarted"] {
        broker.target.wait_for_group(group, json!({"partitions": [{"committed": 120}]}));
    }
    restarted.0.stop();
    stop_node(cluster, 2);
    cluster.start_node(1).unwrap();
    running.0.send_signal(Signal::STOP);
    mqwarden_lab::retry_until_ok("an election", 60, || {
        broker.client.try_call("elect_unclean_leader", json!({"topic": topic}))
    })
    .unwrap();
    // A new producer, whose sequence does not continue the lost records.
    broker.call(
        "send",
        json!({"topic": topic, "key": "k", "body": "new-#", "count": 150, "settings": {"client.id": "new"}}),
    );
    running.0.send_signal(Signal::CONT);
    restarted.0.start();
    let expected = [build_series("replicated", 20), build_series("lost", 100), build_series("new", 150)].concat();
    for (instance, endpoint) in [&mut running, &mut restarted] {
        assert_eq!(wait_for_bodies(endpoint, expected.len()), expected);
        instance.wait_for_log("the log was truncated; expected offset 120, resumed at 20");
    }
}
