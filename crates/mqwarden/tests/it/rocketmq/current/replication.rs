//! A master with a slave: durability warnings, a missing replica, and a failover that truncates the log.

use mqwarden_lab::{Endpoint, rocketmq::RocketMq};

use crate::{rocketmq::fixture::*, support::*};

#[test]
#[ignore = "starts a master and a slave, and fails over"]
fn missing_slave_is_outage_and_failover_skips_nothing() {
    let mut cluster = RocketMq::start_name_server(get_lab().versions.rocketmq_options()).unwrap();
    let settings = "brokerRole=SYNC_MASTER\nflushDiskType=SYNC_FLUSH\ntotalReplicas=2\nslaveTimeout=1000";
    cluster.add_broker("broker-a", 0, find_free_port(), settings).unwrap();
    let client = mqwarden_lab::rocketmq::start_client(cluster.port, &[], &[]).unwrap();
    let mut broker = BrokerFixture::new(client, BrokerTarget::new("rocketmq", cluster.port));
    let topic = broker.name.clone();
    create_single_queue_topic(&mut broker);
    let endpoint = Endpoint::start(|_| 200).unwrap();
    let instance =
        InstanceFixture::start_new(&(format_cluster(&broker) + OUTBOX + &format_route(&broker, "earliest", &endpoint)));
    let run_check = || format!("{:?}", instance.run_cli(&["check", "--connect"]));
    assert_contains_all(&run_check(), &["inSyncReplicas=1, so it waits for no slave"]);

    // With these settings, the broker rejects every send with the general error code.
    broker.call("configure", json!({"settings": {"inSyncReplicas": "2", "enableSlaveActingMaster": "true"}}));
    assert!(!run_check().contains("can still be lost"));
    let build_messages = |prefix: &'static str, count: usize| {
        (0..count).map(move |index| json!({"key": format!("k{index}"), "body": format!("{prefix}-{index}")}))
    };
    enqueue_messages(&instance, &topic, build_messages("replicated", 100));
    instance.wait_for_outbox(json!({"error": "~replicas not enough"}));
    // The outage lasts for many times `retry_after`, and must consume no attempt.
    instance.wait_for_observed_seconds("rocketmq", 3.0);
    instance.wait_for_outbox(json!({"dead": 0, "failed": 0, "delivered": 0}));
    broker.call("configure", json!({"settings": {"enableSlaveActingMaster": "false"}}));

    // The broker now stores each message, and responds that no slave has a copy.
    instance.wait_for_outbox(json!({"error": "~code 12"}));
    cluster.add_broker("broker-a", 1, find_free_port(), "").unwrap();
    instance.wait_for_outbox(json!({"dead": 0, "failed": 0, "delivered": 100}));
    let replicated_count = broker.call("read", json!({})).as_array().unwrap().len();
    println!("100 messages were stored {replicated_count} times");
    assert!(replicated_count < 260, "{replicated_count}");

    cluster.brokers[1].process = None;
    broker.call("configure", json!({"settings": {"inSyncReplicas": "1"}}));
    send_numbered_messages(&mut broker, "unreplicated", 30);
    wait_for_deliveries(&endpoint, &[("replicated", replicated_count), ("unreplicated", 30)]);
    instance.send_signal(Signal::STOP);
    cluster.brokers[0].process = None;
    let slave_store = "storePathRootDir=broker-a-1\nstorePathCommitLog=broker-a-1/commitlog";
    cluster.add_broker("broker-a", 0, find_free_port(), slave_store).unwrap();
    broker.client = mqwarden_lab::rocketmq::start_client(cluster.port, &[], &[]).unwrap();
    create_single_queue_topic(&mut broker);
    send_numbered_messages(&mut broker, "promoted", 50);
    instance.send_signal(Signal::CONT);
    wait_for_deliveries(&endpoint, &[("replicated", replicated_count), ("unreplicated", 30), ("promoted", 50)]);
    assert_contains_all(&wait_for_gap(&instance, &broker), &["the log was truncated"]);
    broker.wait_for_group(json!({"lag": 0}));
}
