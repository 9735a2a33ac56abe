//! Typed and static topics, directly and through a proxy's remoting port.

use mqwarden_lab::Endpoint;

use crate::{
    rocketmq::{cluster::start_cluster, fixture::*},
    routes::format_source,
    support::*,
};

fn build_keyed_messages(count: usize) -> impl Iterator<Item = Value> {
    (0..count).map(|index| json!({"key": format!("k{}", index % 5), "body": format!("m-{index:03}")}))
}

#[track_caller]
fn assert_grouped_by_key(broker: &mut BrokerFixture, topic: &str, count: usize) {
    broker.read_messages(topic, count);
    let messages = broker.call("read", json!({"topic": topic})).as_array().unwrap().clone();
    for key in (0..5).map(|index| format!("k{index}")) {
        let group = Vec::from_iter(messages.iter().filter(|message| message["key"] == key));
        assert_eq!(group.len(), count / 5);
        assert!(group.is_sorted_by_key(|message| message["body"].as_str()), "{group:#?}");
        assert!(group.iter().all(|message| message["properties"]["__SHARDINGKEY"] == key), "{group:#?}");
    }
}

#[test]
fn fifo_topic_uses_key_as_message_group_and_static_topic_is_rejected() {
    let mut broker = BrokerFixture::connect_shared("rocketmq");
    let topic = broker.name.clone();
    broker.call("create", json!({"partitions": 4, "type": "FIFO"}));
    let instance = InstanceFixture::start_new(&(format_cluster(&broker) + OUTBOX));
    enqueue_messages(&instance, &topic, build_keyed_messages(50));
    assert_grouped_by_key(&mut broker, &topic, 50);

    let static_topic = make_unique_name("static");
    broker.call("create_static", json!({"topic": static_topic}));
    for (source, target) in [(&topic, &static_topic), (&static_topic, &topic)] {
        let destination = format!("to = {{ cluster = \"rocketmq\", topic = \"{target}\" }}");
        let instance = InstanceFixture::new(&format!(
            "{}[routes.copy]\n{}{destination}",
            format_cluster(&broker),
            format_source(&broker, source, "latest")
        ));
        wait_until(|| instance.run_cli(&["check", "--connect"]), |output| output.stderr.contains("is a static topic"))
            .assert_failure(69, &[]);
    }
}

#[test]
#[ignore = "starts a cluster with a proxy"]
fn outboxes_and_routes_work_through_proxy_on_topics_of_each_type() {
    let (mut cluster, mut broker) = start_cluster(get_lab().versions.rocketmq_options(), &[], &[]);
    let fifo = broker.name.clone();
    for (topic, message_type) in [(&*fifo, "FIFO"), ("normal", "NORMAL"), ("priority", "PRIORITY"), ("delay", "DELAY")]
    {
        broker.call("create", json!({"topic": topic, "partitions": 4, "type": message_type}));
    }
    let (_, remoting_port) = cluster.add_proxy().unwrap();
    let proxy = BrokerTarget::new("rocketmq", remoting_port);
    proxy.run_lag("*").assert_failure(69, &["is a proxy", "give a name server"]);
    let endpoint = Endpoint::start(|_| 200).unwrap();
    let route = format_route(&broker, "latest", &endpoint);
    let copy = format!(
        "[routes.copy]\nfrom = {{ cluster = \"rocketmq\", topic = \"{fifo}\", group = \"copy\", start = \"earliest\" }}\n\
         to = {{ cluster = \"rocketmq\", topic = \"normal\" }}\n"
    );
    let instance =
        InstanceFixture::start_new(&format!("{ADMIN_CONFIG}{}{OUTBOX}{route}{copy}", proxy.format_section("rocketmq")));
    broker.wait_for_group(json!({"lag": 0}));

    enqueue_messages(&instance, &fifo, build_keyed_messages(200));
    assert_grouped_by_key(&mut broker, &fifo, 200);
    wait_for_deliveries(&endpoint, &[("m", 200)]);
    broker.wait_for_group(json!({"lag": 0}));
    for copy in broker.read_messages("normal", 200) {
        let properties = &copy["properties"];
        assert_eq!(properties.get("__SHARDINGKEY").or(properties.get("mqwarden-group")), Some(&copy["key"]));
    }
    enqueue_messages(&instance, "priority", build_keyed_messages(5));
    assert_matches_json(&broker.read_messages("priority", 5)[0], json!({"properties": {"_SYS_MSG_PRIORITY_": "0"}}));
    enqueue_messages(&instance, "delay", build_keyed_messages(1));
    instance.wait_for_outbox(json!({"dead": 1, "delivered": 205}));
    assert_contains_all(&instance.run_cli(&["dead", "list", "shop", "--output", "json"]).assert_success(), &["DELAY"]);
    let check = instance.run_cli(&["check", "--connect"]);
    assert_contains_all(&check.stdout, &["ok: route hook", "ok: route copy", "ok: outbox shop"]);
}
