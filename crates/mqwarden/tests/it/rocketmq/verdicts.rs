//! RocketMQ queues and brokers that are missing from a broker's or a name server's tables.

use mqwarden_lab::rocketmq::Options;

use super::cluster::start_cluster;
use crate::support::*;

#[test]
fn messages_on_removed_queue_are_stranded() {
    let mut broker = BrokerFixture::connect_shared("rocketmq");
    broker.call("create", json!({"partitions": 4}));
    broker.call("send", json!({"partition": 2}));
    broker.call("send", json!({"partition": 3, "count": 3}));
    broker.commit_offsets(&[0, 0, 1, 1]);
    broker.call("create", json!({"partitions": 2}));
    let partitions = json!([{"partition": 0}, {"partition": 1}, {"partition": 3, "lag": 2}]);
    let evidence = "~2 stranded on~[broker-a:3]~readQueueNums";
    broker.wait_for_group(json!({"verdict": "blocked", "lag": 2, "evidence": evidence, "partitions": partitions}));

    broker.call("create", json!({"partitions": 2, "read": 4}));
    broker.call("consume", json!({}));
    broker.wait_for_group(json!({"verdict": "ok", "lag": 0, "consumers": 1}));
}

#[test]
#[ignore = "starts two private brokers"]
fn retired_broker_leaves_no_error_and_no_partial_total() {
    let (mut cluster, mut broker) = start_cluster(get_lab().versions.rocketmq_options(), &[], &[]);
    cluster.add_broker("broker-b", 0, find_free_port(), "").unwrap();
    broker.call("create", json!({}));
    broker.call("send", json!({"count": 5}));
    broker.call("send", json!({"broker": "broker-b", "count": 12}));
    broker.commit_offsets(&[2]);
    let config = broker.target.format_section("c");
    let retired_config = format!("{config}retired_brokers = \"broker-b\"\n");
    // A retired broker's backlog is counted while the broker is still running.
    let instance = InstanceFixture::start_new(&retired_config);
    instance.wait_for_metric("mqwarden_group_lag", &[&broker.name], 13.0);

    instance.reload_config(&config);
    cluster.brokers[1].process = None;
    instance.wait_for_metric("mqwarden_cluster_up", &[], 0.0);
    instance.wait_for_metric("mqwarden_group_verdict", &[&broker.name, "offline"], 1.0);
    instance.reload_config(&retired_config);
    instance.wait_for_metric("mqwarden_cluster_up", &[], 1.0);
    instance.wait_for_metric("mqwarden_group_lag", &[&broker.name], 3.0);
    let document = instance.run_cli(&["lag", "--config", "mqwarden.toml", "--output", "json"]).parse_json();
    assert_matches_json(&find_group(&document, &broker.name), json!({"lag": 3, "partial": false}));
}

mod current {
    use super::*;

    #[test]
    #[ignore = "starts a private broker"]
    fn hung_consumer_of_light_message_queue_is_stalled() {
        let defaults = get_lab().versions.rocketmq_options();
        let settings = format!("{}enableLmq=true\nenableMultiDispatch=true\n", defaults.settings);
        let (_cluster, mut broker) = start_cluster(Options { settings, ..defaults }, &[], &[]);
        // The Java push consumer commits offsets of the parent queue, so each LMQ gets its own parent topic.
        let create_parent_topic = |broker: &mut BrokerFixture| {
            broker.generate_name();
            broker.call("create", json!({}));
            broker.name.clone()
        };
        let send_to_lmq = |broker: &mut BrokerFixture, lmq: &str, body: &str, count: u32| {
            broker.call("send", json!({"body": body, "count": count, "properties": {"INNER_MULTI_DISPATCH": lmq}}));
        };

        // A broker stores the offsets of a group with the LMQ prefix in a separate table.
        let committing_groups = [("ordinary", "%LMQ%first"), ("%LMQ%device", "%LMQ%second")];
        for (group, lmq) in committing_groups {
            let parent_topic = create_parent_topic(&mut broker);
            send_to_lmq(&mut broker, lmq, "done", 1);
            broker.call("consume", json!({"id": group, "group": group, "topic": lmq, "lmq_parent": parent_topic}));
            broker.target.wait_for_group(group, json!({"verdict": "ok", "consumers": 1, "lag": 0}));
            send_to_lmq(&mut broker, lmq, "hang", 8);
        }
        let parent_topic = create_parent_topic(&mut broker);
        send_to_lmq(&mut broker, "%LMQ%third", "hang", 8);
        broker.call("consume", json!({"group": "uncommitted", "topic": "%LMQ%third", "lmq_parent": parent_topic}));

        let watches =
            ["ordinary", "%LMQ%device", "uncommitted"].map(|group| WatchFixture::start(&broker.target, group));
        for watch in watches {
            watch.wait_for_report(
                json!({"verdict": "stalled", "lag": 8, "partial": false, "evidence": "~oldest message"}),
            );
        }
    }
}
