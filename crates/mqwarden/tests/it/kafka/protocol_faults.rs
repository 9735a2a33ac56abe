//! Routes from and to a private broker that has low limits, behind a proxy that injects faults.

use std::time::Duration;

use mqwarden_lab::{
    Endpoint,
    kafka::{Kafka, Options},
};

use super::{fixture::*, proxy::*};
use crate::support::*;

struct ProxiedBrokerFixture {
    _cluster: Kafka,
    proxy: KafkaProxy,
    /// Connected to the broker behind `proxy`.
    private_broker: BrokerFixture,
    shared_broker: BrokerFixture,
}

impl ProxiedBrokerFixture {
    fn start(settings: &str) -> Self {
        let broker_port = find_free_port();
        let proxy = KafkaProxy::start(broker_port);
        let options = Options {
            proxy_ports: Some((broker_port, proxy.port)),
            settings: settings.into(),
            ..get_lab().versions.kafka_options()
        };
        let cluster = Kafka::start(options).unwrap();
        let mut private_broker = connect_broker(&cluster);
        private_broker.target = BrokerTarget::new("kafka", proxy.port);
        Self { _cluster: cluster, proxy, private_broker, shared_broker: BrokerFixture::connect_shared("kafka") }
    }

    /// Creates a topic on each broker. Returns its name, and an instance with a route from the shared to the private one.
    fn build_publishing_instance(&mut self, target_options: Value) -> (String, InstanceFixture) {
        let topic = make_unique_name("t");
        create_topic(&mut self.shared_broker, &topic, json!({"configs": {"max.message.bytes": 5_000_000}}));
        create_topic(&mut self.private_broker, &topic, target_options);
        let route = format_route("copy", &topic, "earliest", &format_topic_destination("target", &topic));
        let config = format!(
            "{ADMIN_CONFIG}{}{}{route}",
            self.shared_broker.format_section("source"),
            self.private_broker.format_section("target")
        );
        (topic, InstanceFixture::new(&config))
    }

    /// Creates a topic on the private broker. Returns its name, and an instance with a route from it to `endpoint`.
    fn build_consuming_instance(&mut self, endpoint: &Endpoint) -> (String, InstanceFixture) {
        let topic = make_unique_name("t");
        create_topic(&mut self.private_broker, &topic, json!({}));
        let route = format_route("copy", &topic, "earliest", &format_url_destination(endpoint));
        (topic, InstanceFixture::new(&format!("{ADMIN_CONFIG}{}{route}", self.private_broker.format_section("source"))))
    }
}

/// Runs every case even if one fails, since they share a broker that is slow to start.
fn run_cases(mut fixture: ProxiedBrokerFixture, cases: &[fn(&mut ProxiedBrokerFixture)]) {
    let mut failed_indexes = Vec::new();
    for (index, case) in cases.iter().enumerate() {
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| case(&mut fixture))).is_err() {
            failed_indexes.push(index);
        }
        *fixture.proxy.lock_faults() = Faults::default();
    }
    assert!(failed_indexes.is_empty(), "the cases at indexes {failed_indexes:?} failed");
}

#[test]
fn publishing_survives_lost_responses_and_broker_limits() {
    run_cases(
        ProxiedBrokerFixture::start("socket.request.max.bytes=1046528"),
        &[
            check_empty_cluster_without_describe_cluster,
            check_lost_responses_are_deduplicated,
            check_request_size_limit,
            check_cluster_without_idempotence,
            check_rejected_clock_is_an_outage,
        ],
    );
}

#[test]
fn consuming_survives_new_partitions_and_failing_coordinator() {
    run_cases(
        ProxiedBrokerFixture::start("group.initial.rebalance.delay.ms=2000"),
        &[check_final_commit_is_retried, check_partitions_added_during_a_join],
    );
}

#[test]
#[ignore = "waits for a session timeout"]
fn failed_commit_causes_no_redelivery_after_rejoin() {
    let mut fixture = ProxiedBrokerFixture::start("");
    let endpoint = Endpoint::start(|_| 200).unwrap();
    let (topic, mut instance) = fixture.build_consuming_instance(&endpoint);
    instance.start();
    send_series(&mut fixture.private_broker, &topic, "committed", 5);
    fixture.private_broker.target.wait_for_group(&topic, json!({"partitions": [{"committed": 5}]}));
    let join_count = fixture.proxy.count_requests(JOIN_GROUP);
    fixture.proxy.lock_faults().blocked_api = Some(OFFSET_COMMIT);
    send_series(&mut fixture.private_broker, &topic, "uncommitted", 50);
    wait_until(|| fixture.proxy.count_requests(JOIN_GROUP), |count| *count > join_count);
    send_series(&mut fixture.private_broker, &topic, "rejoined", 5);
    let expected = [build_series("committed", 5), build_series("uncommitted", 50), build_series("rejoined", 5)];
    assert_eq!(wait_for_bodies(&endpoint, 60), expected.concat());
    fixture.proxy.lock_faults().blocked_api = None;
    fixture.private_broker.target.wait_for_group(&topic, json!({"partitions": [{"committed": 60}]}));

    // Without commits, a session delivers a bounded number of messages.
    let join_count = fixture.proxy.count_requests(JOIN_GROUP);
    fixture.proxy.lock_faults().blocked_api = Some(OFFSET_COMMIT);
    send_series(&mut fixture.private_broker, &topic, "backlog", 600);
    wait_until(|| fixture.proxy.count_requests(JOIN_GROUP), |count| *count > join_count);
    let uncommitted_count = endpoint.count_accepted_requests() - 60;
    assert!((64..=460).contains(&uncommitted_count), "{uncommitted_count} in at most two sessions");
    fixture.proxy.lock_faults().blocked_api = None;
    assert_eq!(wait_for_bodies(&endpoint, 660)[60..], build_series("backlog", 600));
}

fn check_empty_cluster_without_describe_cluster(fixture: &mut ProxiedBrokerFixture) {
    fixture.proxy.lock_faults().hidden_api = Some(DESCRIBE_CLUSTER);
    let output = fixture.private_broker.target.run_lag("*");
    assert_matches_json(&output.parse_json(), json!({"groups": []}));
    assert_ne!(output.status, 69, "{output:?}");
}

fn check_lost_responses_are_deduplicated(fixture: &mut ProxiedBrokerFixture) {
    let (topic, mut instance) = fixture.build_publishing_instance(json!({}));
    instance.start();
    let mut expected = Vec::new();
    // The first outage ends within one publish, and the second spans several.
    for outage_ms in [100, 3000] {
        fixture.proxy.lock_faults().outage_after_produce = Some(Duration::from_millis(outage_ms));
        for prefix in ["before", "during"] {
            let prefix = format!("{prefix}{outage_ms}");
            send_series(&mut fixture.shared_broker, &topic, &prefix, 200);
            expected.extend(build_series(&prefix, 200));
            wait_until(|| fixture.proxy.lock_faults().outage_after_produce, Option::is_none);
        }
        instance.wait_for_route("copy", json!({"delivered": expected.len()}));
    }
    let bodies = read_bodies(&mut fixture.private_broker, &topic, expected.len());
    assert_eq!(bodies.len(), expected.len());
    assert_eq!(bodies, expected);
}

fn check_request_size_limit(fixture: &mut ProxiedBrokerFixture) {
    let (topic, mut instance) = fixture.build_publishing_instance(json!({"partitions": 4}));
    let settings = json!({"max.request.size": 5_000_000});
    let oversized =
        json!({"topic": topic, "key": "oversized", "size": 1_500_000, "random_bytes": 1_500_000, "settings": settings});
    fixture.shared_broker.call("send", oversized);
    fixture.shared_broker.call("send", json!({"topic": topic, "key": "k#", "body": "#", "size": 10_000, "count": 600}));
    instance.start();
    instance.wait_for_route("copy", json!({"delivered": 600}));
    let mut indexes = Vec::from_iter(
        read_bodies(&mut fixture.private_broker, &topic, 600).iter().map(|body| body.parse::<usize>().unwrap()),
    );
    indexes.sort_unstable();
    assert_eq!(indexes, Vec::from_iter(0..600));
}

fn check_cluster_without_idempotence(fixture: &mut ProxiedBrokerFixture) {
    fixture.proxy.lock_faults().hidden_api = Some(INIT_PRODUCER_ID);
    let (topic, mut instance) = fixture.build_publishing_instance(json!({}));
    send_series(&mut fixture.shared_broker, &topic, "m", 3000);
    instance.start();
    assert_eq!(read_bodies(&mut fixture.private_broker, &topic, 3000), build_series("m", 3000));
    assert_eq!(fixture.proxy.count_requests(INIT_PRODUCER_ID), 0);
}

fn check_rejected_clock_is_an_outage(fixture: &mut ProxiedBrokerFixture) {
    // To the broker, a delayed request looks like one from a host whose clock is behind.
    fixture.proxy.lock_faults().produce_delay = Duration::from_millis(600);
    let (topic, mut instance) = fixture.build_publishing_instance(json!({"configs": {get_max_age_config(): 500}}));
    send_series(&mut fixture.shared_broker, &topic, "m", 3);
    instance.start();
    instance.wait_for_route("copy", json!({"error": "~synchronize the clocks", "dead": 0}));
    fixture.proxy.lock_faults().produce_delay = Duration::ZERO;
    assert_eq!(read_bodies(&mut fixture.private_broker, &topic, 3), build_series("m", 3));
}

fn check_final_commit_is_retried(fixture: &mut ProxiedBrokerFixture) {
    let endpoint = Endpoint::start(|_| 200).unwrap();
    let (topic, mut instance) = fixture.build_consuming_instance(&endpoint);
    instance.start();
    fixture.private_broker.target.wait_for_group(&topic, json!({"partitions": [{"committed": 0}]}));
    fixture.proxy.lock_faults().blocked_api = Some(OFFSET_COMMIT);
    send_series(&mut fixture.private_broker, &topic, "m", 20);
    instance.wait_for_route("copy", json!({"delivered": 20}));
    stop_while_commits_fail(&mut instance, &fixture.proxy);
    let group = find_group(&fixture.private_broker.target.run_lag(&topic).parse_json(), &topic);
    assert_matches_json(&group, json!({"consumers": 0, "partitions": [{"committed": 20}]}));
}

/// Stops `instance`, and unblocks commits after three more have failed.
fn stop_while_commits_fail(instance: &mut InstanceFixture, proxy: &KafkaProxy) {
    let commit_count = proxy.count_requests(OFFSET_COMMIT);
    std::thread::scope(|scope| {
        scope.spawn(|| instance.stop());
        wait_until(|| proxy.count_requests(OFFSET_COMMIT), |count| *count >= commit_count + 3);
        proxy.lock_faults().blocked_api = None;
    });
}

fn check_partitions_added_during_a_join(fixture: &mut ProxiedBrokerFixture) {
    let endpoint = Endpoint::start(|_| 200).unwrap();
    let (topic, mut instance) = fixture.build_consuming_instance(&endpoint);
    instance.start();
    // The first request only obtains a member id. The broker delays its response to the second.
    wait_until(|| fixture.proxy.count_requests(JOIN_GROUP), |count| *count >= 2);
    fixture.private_broker.call("add_partitions", json!({"topic": topic, "partitions": 3}));
    fixture.private_broker.call("send", json!({"topic": topic, "partition": [0, 1, 2]}));
    assert_eq!(wait_for_bodies(&endpoint, 3).len(), 3);
}
