//! Routes that read several topics, and routes that share connections.

use std::fs;

use mqwarden_lab::Endpoint;

use super::{
    cluster::{ADMINISTRATOR, enable_acl, start_cluster},
    fixture::*,
};
use crate::support::*;

/// Returns a route `hook` for the group of `broker`. `$` in `selection` stands for the name of `broker`.
fn format_list_route(broker: &BrokerFixture, selection: &str, endpoint: &Endpoint) -> String {
    let name = &broker.name;
    let source = format!("cluster = \"rocketmq\", group = \"{name}\", {}", selection.replace('$', name));
    format!("[routes.hook]\nfrom = {{ {source} }}\nto = {{ url = \"{}\" }}\n", endpoint.url)
}

fn start_list_route(broker: &BrokerFixture, selection: &str) -> (InstanceFixture, Endpoint) {
    let endpoint = Endpoint::start(|_| 200).unwrap();
    let config = format_cluster(broker) + &format_list_route(broker, selection, &endpoint);
    (InstanceFixture::start_new(&config), endpoint)
}

/// Sends `count` bodies `PREFIX-N` to each queue of the topic `NAME-SUFFIX`.
fn send_to_topic(broker: &mut BrokerFixture, suffix: &str, prefix: &str, count: usize) {
    let topic = format!("{}-{suffix}", broker.name);
    for partition in 0..3 {
        broker.call(
            "send",
            json!({"topic": topic, "partition": partition, "body": format!("{prefix}-#"), "count": count}),
        );
    }
}

fn create_topics(broker: &mut BrokerFixture, suffixes: &[&str]) {
    for suffix in suffixes {
        let topic = format!("{}-{suffix}", broker.name);
        broker.create_topic(&topic);
    }
}

#[test]
fn list_and_pattern_start_at_latest_and_lose_nothing_of_later_topics() {
    let mut broker = BrokerFixture::connect_shared("rocketmq");
    let name = broker.name.clone();
    create_topics(&mut broker, &["named", "order-paid", "order-test"]);
    send_to_topic(&mut broker, "order-paid", "before", 1);
    let selection = r#"topic = ["$-named", "$-missing", "$-order-*"], exclude = "*-test", start = "latest""#;
    let (mut instance, endpoint) = start_list_route(&broker, selection);
    instance.wait_for_route("hook", json!({"error": format!("~topic {name}-missing does not exist")}));
    assert_contains_all(&format!("{:?}", instance.run_cli(&["check", "--connect"])), &["-missing does not exist"]);
    send_to_topic(&mut broker, "order-test", "excluded", 1);
    send_to_topic(&mut broker, "named", "named", 2);
    send_to_topic(&mut broker, "order-paid", "paid", 2);
    create_topics(&mut broker, &["order-new", "missing"]);
    send_to_topic(&mut broker, "order-new", "new", 2);
    send_to_topic(&mut broker, "missing", "missing", 2);
    let mut expected = vec![("named", 6), ("paid", 6), ("new", 6), ("missing", 6)];
    wait_for_deliveries(&endpoint, &expected);
    instance.wait_for_route("hook", json!({"error": null}));

    instance.stop();
    create_topics(&mut broker, &["order-stopped"]);
    send_to_topic(&mut broker, "order-stopped", "stopped", 2);
    instance.start();
    expected.push(("stopped", 6));
    wait_for_deliveries(&endpoint, &expected);
    for request in endpoint.get_accepted_requests() {
        let (prefix, _) = request.body.split_once('-').unwrap();
        assert!(request.headers["mqwarden-topic"].ends_with(prefix), "{:?}", request.headers);
    }
    broker.wait_for_group(json!({"lag": 0, "consumers": 1}));
    assert!(!instance.read_log().contains("data loss"), "{}", instance.read_log());
}

#[test]
#[ignore = "waits for the list of topics twice"]
fn deleted_match_reports_its_unread_messages_and_blocks_no_other_topic() {
    let mut broker = BrokerFixture::connect_shared("rocketmq");
    let topic = format!("{}-deleted", broker.name);
    create_topics(&mut broker, &["deleted", "kept"]);
    let endpoint = Endpoint::start(|body| if body.starts_with("unread") { 503 } else { 200 }).unwrap();
    let route = format_list_route(&broker, r#"topic = "$-*", start = "earliest""#, &endpoint);
    let instance = InstanceFixture::start_new(&(format_cluster(&broker) + &route));
    broker.call("send", json!({"topic": topic, "body": "unread-#", "key": "k", "count": 5}));
    instance.wait_for_route("hook", json!({"read": 5}));
    broker.call("delete_topic", json!({"topic": topic, "from_name_server": true}));
    instance.wait_for_log("a topic that the route reads was deleted");
    let find_gap = || instance.read_log().lines().find(|line| line.contains("data loss")).map(str::to_owned);
    let gap = wait_until(find_gap, Option::is_some).unwrap();
    assert_contains_all(&gap, &[&format!("{topic}[broker-a:0]"), "lost: 5"]);
    send_to_topic(&mut broker, "kept", "kept", 1);
    wait_for_deliveries(&endpoint, &[("kept", 3)]);
    instance.wait_for_route("hook", json!({"error": null}));
}

#[test]
#[ignore = "starts three instances"]
fn instances_with_different_lists_read_each_topic_once() {
    let mut broker = BrokerFixture::connect_shared("rocketmq");
    create_topics(&mut broker, &["a", "b", "c"]);
    let selections = [r#"["$-a", "$-b"]"#, r#"["$-a", "$-b"]"#, r#"["$-b", "$-c"]"#];
    let routes = selections.map(|topics| start_list_route(&broker, &format!("topic = {topics}, start = \"earliest\"")));
    let count_deliveries = |prefix: &str| {
        routes.each_ref().map(|(_, endpoint)| {
            endpoint.get_accepted_requests().iter().filter(|request| request.body.starts_with(prefix)).count()
        })
    };
    broker.wait_for_group(json!({"consumers": 3}));
    let send_probes = || {
        send_to_topic(&mut broker, "a", "probe", 1);
        count_deliveries("probe")
    };
    wait_until(send_probes, |counts| counts[0] > 0 && counts[1] > 0);
    for suffix in ["a", "b", "c"] {
        send_to_topic(&mut broker, suffix, suffix, 4);
    }
    let [a_counts, b_counts, c_counts] = wait_until(
        || ["a", "b", "c"].map(count_deliveries),
        |counts| counts.iter().all(|by_instance| by_instance.iter().sum::<usize>() >= 12),
    );
    assert!(a_counts == [4, 8, 0] || a_counts == [8, 4, 0], "{a_counts:?}");
    assert_eq!((b_counts.iter().sum::<usize>(), c_counts), (12, [0, 0, 12]));
    broker.wait_for_group(json!({"verdict": "ok", "consumers": 3, "lag": 0}));
}

#[test]
#[ignore = "starts a secured cluster"]
fn denied_match_is_reported_and_blocks_no_other_topic() {
    let account = "- {accessKey: relay-user, secretKey: relay-secret, defaultTopicPerm: DENY, defaultGroupPerm: DENY, \
                   topicPerms: ['orders-a=SUB', 'orders-c=SUB'], groupPerms: ['orders=SUB']}\n";
    let options = enable_acl(get_lab().versions.rocketmq_options(), account);
    let (cluster, mut broker) = start_cluster(options, &ADMINISTRATOR, &[]);
    broker.name = "orders".into();
    create_topics(&mut broker, &["a", "b", "c"]);
    if !cluster.options.version.starts_with("4.") {
        broker.call("user", json!({"user": "relay-user", "password": "relay-secret"}));
        let resources = ["Topic:orders-a", "Topic:orders-c", "Group:orders"];
        broker.call("allow", json!({"user": "relay-user", "resources": resources, "rights": ["Sub"]}));
    }
    let endpoint = Endpoint::start(|_| 200).unwrap();
    let instance = InstanceFixture::start_new(&format!(
        "{}username = \"relay-user\"\npassword = \"relay-secret\"\n{}",
        format_cluster(&broker),
        format_list_route(&broker, r#"topic = "$-*", start = "latest""#, &endpoint),
    ));
    instance.wait_for_route("hook", json!({"error": "~topic orders-b~Sub on the topic"}));
    for suffix in ["a", "b", "c"] {
        send_to_topic(&mut broker, suffix, suffix, 1);
    }
    wait_for_deliveries(&endpoint, &[("a", 3), ("c", 3)]);
    let administrator = broker.target.with_credentials(ADMINISTRATOR[0], ADMINISTRATOR[1]);
    administrator.wait_for_group("orders", json!({"consumers": 1, "lag": 0}));
}

#[test]
fn routes_share_connections_and_a_removed_one_leaves_its_group() {
    const ROUTE_COUNT: usize = 30;
    let mut broker = BrokerFixture::connect_shared("rocketmq");
    create_single_queue_topic(&mut broker);
    let endpoint = Endpoint::start(|_| 200).unwrap();
    let name = broker.name.clone();
    let cluster = format_cluster(&broker);
    let format_config = |route_count: usize| {
        let routes = (0..route_count).map(|index| {
            let source = format!("cluster = \"rocketmq\", topic = \"{name}\", group = \"{name}-{index}x\"");
            let target = format!("url = \"{}\"", endpoint.url);
            format!("[routes.hook{index}]\nfrom = {{ {source}, start = \"earliest\" }}\nto = {{ {target} }}\n")
        });
        cluster.clone() + &String::from_iter(routes)
    };
    let instance = InstanceFixture::start_new(&format_config(ROUTE_COUNT));
    let last_group = format!("{name}-{}x", ROUTE_COUNT - 1);
    broker.target.wait_for_group(&last_group, json!({"consumers": 1}));
    let descriptors = fs::read_dir(format!("/proc/{}/fd", instance.process.as_ref().unwrap().child.id())).unwrap();
    let targets = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    let socket_count = targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count();
    assert!(socket_count < ROUTE_COUNT, "{socket_count} sockets");
    send_numbered_messages(&mut broker, "before", 1);
    wait_for_deliveries(&endpoint, &[("before", ROUTE_COUNT)]);

    instance.reload_config(&format_config(ROUTE_COUNT - 1));
    broker.target.wait_for_group(&last_group, json!({"consumers": 0, "lag": 0}));
    send_numbered_messages(&mut broker, "after", 1);
    wait_for_deliveries(&endpoint, &[("before", ROUTE_COUNT), ("after", ROUTE_COUNT - 1)]);
}

/// A broker limits a pull to 32 messages and to 256 KB, so these sizes make the pipelined pulls overlap and leave holes.
#[test]
fn backlog_of_mixed_sizes_is_read_once_and_in_order() {
    let mut broker = BrokerFixture::connect_shared("rocketmq");
    create_single_queue_topic(&mut broker);
    let name = broker.name.clone();
    let target = format!("{name}-copy");
    broker.create_topic(&target);
    let get_size = |index: usize| if index % 170 >= 140 { 30_000 } else { 20 };
    for indexes in [0..500, 500..1000] {
        let messages = indexes.map(|index| json!({"key": "k", "body": format!("{index}"), "size": get_size(index)}));
        broker.call("publish", json!({"messages": Vec::from_iter(messages)}));
    }
    let source = crate::routes::format_source(&broker, &name, "earliest");
    let route = format!("[routes.copy]\n{source}to = {{ cluster = \"rocketmq\", topic = \"{target}\" }}\n");
    let _instance = InstanceFixture::start_new(&(format_cluster(&broker) + &route));
    broker.wait_for_group(json!({"consumers": 1, "lag": 0, "partial": false}));
    let copies = broker.call("read", json!({"topic": target, "count": 1000}));
    let actual = Vec::from_iter(copies.as_array().unwrap().iter().map(|message| {
        let index = message["body"].as_str().unwrap().trim().parse::<usize>().unwrap();
        (index, message["size"].as_u64().unwrap() as usize)
    }));
    assert_eq!(actual, Vec::from_iter((0..1000).map(|index| (index, get_size(index)))));
}
