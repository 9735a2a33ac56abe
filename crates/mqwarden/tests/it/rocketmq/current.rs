//! Features of RocketMQ 5 only: pop consumers, and gRPC clients behind a proxy.

mod proxy;
mod replication;

use mqwarden_lab::rocketmq::GRPC_CLIENT;

use super::cluster::start_cluster;
use crate::support::*;

/// The current pull client uses a request code that 4.9 does not support.
#[test]
fn pull_consumer_stall_is_detected() {
    super::assert_stall_is_detected("pull");
}

#[test]
fn pop_consumer_is_ok_until_every_message_fails() {
    let mut broker = BrokerFixture::connect_shared("rocketmq");
    start_healthy_consumer(&mut broker, 1, json!({"mode": "pop"}));
    broker.start_watch().assert_stable(json!({"verdict": "ok"}));
    broker.generate_name();
    broker.call("create", json!({}));
    broker.call("group", json!({}));
    broker.call("consume", json!({"mode": "pop", "fails": true}));
    broker.call("send", json!({"count": 5}));
    broker.wait_for_group(json!({"verdict": "lagging", "breaches": ["failing"]}));
}

#[test]
#[ignore = "starts a broker and a proxy"]
fn clients_behind_proxy_are_counted_and_one_that_never_acks_is_not_healthy() {
    let (mut cluster, mut broker) = start_cluster(get_lab().versions.rocketmq_options(), &[], &[]);
    let (grpc_port, remoting_port) = cluster.add_proxy().unwrap();
    let mut client = GRPC_CLIENT.start(&[], &[&format!("127.0.0.1:{grpc_port}")]).unwrap();
    let target_with_proxies = broker.target.with_flags(&["--proxies", &format!("127.0.0.1:{remoting_port}")]);
    let mut start_consumer = |broker: &mut BrokerFixture, fails: bool| {
        broker.generate_name();
        broker.call("create", json!({}));
        broker.commit_offsets(&[0]);
        client.call("consume", json!({"topic": broker.name, "group": broker.name, "fails": fails}));
        broker.call("send", json!({"count": 5}));
    };
    start_consumer(&mut broker, false);
    target_with_proxies.wait_for_group(&broker.name, json!({"verdict": "ok", "consumers": 1, "lag": 0}));
    broker.wait_for_group(json!({"verdict": "ok", "consumers": null, "evidence": "~list the proxies"}));
    let unreachable = broker.target.with_flags(&["--proxies", &format!("127.0.0.1:{}", find_free_port())]);
    assert_matches_json(
        &unreachable.run_lag(&broker.name).assert_failure(69, &["proxy"]).parse_json(),
        json!({"groups": [{"consumers": null, "lag": 0}]}),
    );
    BrokerTarget::new("rocketmq", remoting_port).run_lag("*").assert_failure(69, &["give a name server"]);

    start_consumer(&mut broker, true);
    target_with_proxies
        .wait_for_group(&broker.name, json!({"verdict": "lagging", "consumers": 1, "lag": 0, "breaches": ["failing"]}));
    WatchFixture::start(&target_with_proxies, &broker.name)
        .wait_for_report(json!({"verdict": "lagging", "breaches": ["failing"]}));
}
