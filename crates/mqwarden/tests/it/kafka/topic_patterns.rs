//! Routes that read several topics, and routes that share connections.

use mqwarden_lab::{
    Endpoint,
    kafka::{Kafka, Options},
};

use super::fixture::*;
use crate::support::*;

/// Returns the section of the route `copy`. `topics` is a TOML value, optionally followed by more keys.
fn format_selecting_route(topics: &str, group: &str, start: &str, destination: &str) -> String {
    let route = format_route("copy", group, start, destination);
    route.replacen(&format!("topic = \"{group}\""), &format!("topic = {topics}"), 1)
}

fn format_config(broker: &BrokerFixture, topics: &str, start: &str, destination: &str) -> String {
    let route = format_selecting_route(topics, &broker.name, start, destination);
    format!("{ADMIN_CONFIG}{}{route}", broker.format_section("source"))
}

fn create_topic_with_message(broker: &mut BrokerFixture, topic: &str, prefix: &str) {
    create_topic(broker, topic, json!({}));
    send_series(broker, topic, prefix, 1);
}

/// Waits until `endpoint` has accepted as many requests as `expected` has, and compares their topics and bodies.
#[track_caller]
fn assert_deliveries(endpoint: &Endpoint, expected: &[(&String, &str)]) {
    wait_for_bodies(endpoint, expected.len());
    let requests = endpoint.get_accepted_requests();
    let mut actual =
        Vec::from_iter(requests.iter().map(|request| (&request.headers["mqwarden-topic"], &*request.body)));
    let mut expected = expected.to_vec();
    actual.sort_unstable();
    expected.sort_unstable();
    assert_eq!(actual, expected);
}

#[test]
fn pattern_reads_later_topics_from_their_start_and_skips_reserved_names() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    let name = broker.name.clone();
    let [existing, running, stopped] = ["existing", "running", "stopped"].map(|suffix| format!("{name}-{suffix}"));
    let endpoint = Endpoint::start(|_| 200).unwrap();
    create_topic_with_message(&mut broker, &existing, "history");
    let topics = format!("\"{name}-*\", exclude = \"*-test\"");
    let mut instance =
        InstanceFixture::start_new(&format_config(&broker, &topics, "latest", &format_url_destination(&endpoint)));
    broker.wait_for_group(json!({"consumers": 1, "lag": 0}));
    for suffix in ["existing.DLT", "existing-retry-0", "test"] {
        create_topic_with_message(&mut broker, &format!("{name}-{suffix}"), "skipped");
    }
    create_topic_with_message(&mut broker, &running, "first");
    send_series(&mut broker, &existing, "new", 1);
    assert_deliveries(&endpoint, &[(&existing, "new-0"), (&running, "first-0")]);

    instance.stop();
    create_topic_with_message(&mut broker, &stopped, "first");
    instance.start();
    broker.wait_for_group(json!({"lag": 0, "partitions": [{"committed": 2}, {"committed": 1}, {"committed": 1}]}));
    assert_deliveries(&endpoint, &[(&existing, "new-0"), (&running, "first-0"), (&stopped, "first-0")]);
    let list_readers = |topic: &str| {
        instance.call_admin_api("GET", &format!("topic?cluster=source&name={topic}"), Value::Null)["readers"].take()
    };
    let expected = json!([{"kind": "route", "name": "copy", "group": name}]);
    wait_until(|| list_readers(&stopped), |readers| matches_json(readers, &expected));
    assert_eq!(list_readers(&format!("{existing}.DLT")), json!([]));
}

#[test]
fn added_topic_keeps_dead_letters_and_a_missing_topic_blocks_only_itself() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    let [first, added, missing] = ["first", "added", "missing"].map(make_unique_name);
    let endpoint = Endpoint::start(|body| if body.starts_with("poison") { 422 } else { 200 }).unwrap();
    let format_topics = |broker: &BrokerFixture, topics: String| {
        format_config(broker, &topics, "latest", &format_url_destination(&endpoint)) + "attempts = 1\n"
    };
    create_topic(&mut broker, &first, json!({}));
    create_topic_with_message(&mut broker, &added, "history");
    let instance = InstanceFixture::start_new(&format_topics(&broker, format!("{first:?}")));
    broker.wait_for_group(json!({"consumers": 1, "lag": 0}));
    send_series(&mut broker, &first, "poison", 1);
    instance.wait_for_route("copy", json!({"dead": 1}));

    instance.reload_config(&format_topics(&broker, format!("{:?}", [&first, &added, &missing])));
    let error = format!("topic {missing} does not exist");
    instance.wait_for_route("copy", json!({"dead": 1, "error": format!("~{error}")}));
    // The dead letter blocks its key only on its own topic.
    send_series(&mut broker, &first, "blocked", 1);
    send_series(&mut broker, &added, "new", 1);
    assert_deliveries(&endpoint, &[(&added, "new-0")]);
    instance.wait_for_route("copy", json!({"delivered": 1, "error": format!("~{error}")}));
    let find_stored = |topic: &str| {
        let arguments = ["find", "--cluster", "source", "--topic", topic, "--key", "k", "--output", "json"];
        instance.run_through_server(&arguments).parse_json()["stored"].take()
    };
    wait_until(|| find_stored(&first), |stored| matches_json(stored, &json!([{"name": "copy"}, {"name": "copy"}])));
    assert_eq!(find_stored(&added), json!([]));

    create_topic_with_message(&mut broker, &missing, "first");
    assert_deliveries(&endpoint, &[(&added, "new-0"), (&missing, "first-0")]);
    instance.wait_for_route("copy", json!({"dead": 1, "error": null}));
}

#[test]
fn missing_topic_blocks_only_itself_if_the_target_is_on_the_same_cluster() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    let [existing, missing, target] = ["existing", "missing", "target"].map(make_unique_name);
    create_topic_with_message(&mut broker, &existing, "m");
    create_topic(&mut broker, &target, json!({}));
    let topics = format!("{:?}", [&existing, &missing]);
    let destination = format_topic_destination("source", &target);
    let instance = InstanceFixture::start_new(&format_config(&broker, &topics, "earliest", &destination));
    instance.wait_for_route("copy", json!({"delivered": 1, "error": format!("~topic {missing} does not exist")}));
}

#[test]
fn pattern_skips_the_target_and_a_cycle_is_rejected() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    let name = broker.name.clone();
    let [source, target] = ["source", "all"].map(|suffix| format!("{name}-{suffix}"));
    create_topic_with_message(&mut broker, &source, "m");
    create_topic(&mut broker, &target, json!({}));
    let destination = format_topic_destination("source", &target);
    let config = format_config(&broker, &format!("[\"{name}-*\", \"{name}.*\"]"), "earliest", &destination);
    let mut instance = InstanceFixture::new(&config);
    let output = instance.run_cli(&["check", "--connect"]);
    assert_contains_all(&format!("{output:?}"), &["status: 0", &format!("pattern {name}.* matches no topic yet")]);
    instance.start();
    assert_eq!(read_records(&mut broker, &target, 1)[0]["properties"]["mqwarden-source-topic"], source);
    broker.wait_for_group(json!({"lag": 0, "partitions": [{"committed": 1}]}));
    instance.stop();

    let back_route = format_route("back", &target, "earliest", &format_topic_destination("source", &source));
    let cases = [
        (config + &back_route, "which is a cycle"),
        (format_config(&broker, &format!("{:?}", [&source, &target]), "earliest", &destination), "which is a cycle"),
        (format_config(&broker, "[]", "earliest", &destination), "add topic ="),
        (format_config(&broker, "\"a\", exclude = \"b\"", "earliest", &destination), "applies only to patterns"),
    ];
    for (config, expected) in cases {
        instance.write_config(&config);
        instance.run_cli(&["check"]).assert_failure(78, &[expected]);
    }
}

#[test]
#[ignore = "waits for several rebalances"]
fn instances_with_different_lists_share_the_group() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    let [removed, common, added] = ["removed", "common", "added"].map(make_unique_name);
    create_topic(&mut broker, &removed, json!({}));
    create_topic(&mut broker, &common, json!({"partitions": 2}));
    create_topic_with_message(&mut broker, &added, "history");
    let [old_endpoint, new_endpoint] = [(); 2].map(|()| Endpoint::start(|_| 200).unwrap());
    let start_instance = |topics: [&String; 2], endpoint: &Endpoint, consumer_count: u32| {
        let config = format_config(&broker, &format!("{topics:?}"), "latest", &format_url_destination(endpoint));
        let instance = InstanceFixture::start_new(&config);
        let partitions = vec![json!({}); 2 + consumer_count as usize];
        broker.wait_for_group(json!({"consumers": consumer_count, "lag": 0, "partitions": partitions}));
        instance
    };
    let mut old_instance = start_instance([&removed, &common], &old_endpoint, 1);
    let _new_instance = start_instance([&common, &added], &new_endpoint, 2);
    broker.call("send", json!({"topic": [&removed, &added], "body": "m"}));
    broker.call("send", json!({"topic": common, "partition": [0, 1], "body": "m"}));
    assert_deliveries(&old_endpoint, &[(&removed, "m"), (&common, "m")]);
    assert_deliveries(&new_endpoint, &[(&added, "m"), (&common, "m")]);

    // The group's leader is the old instance, which does not select this topic.
    broker.call("add_partitions", json!({"topic": added, "partitions": 2}));
    broker.call("send", json!({"topic": added, "partition": 1, "body": "m", "settings": {"client.id": "new"}}));
    assert_deliveries(&new_endpoint, &[(&added, "m"), (&added, "m"), (&common, "m")]);
    old_instance.stop();
    let previous_count = new_endpoint.count_accepted_requests();
    broker.call("send", json!({"topic": common, "partition": [0, 1], "body": "last"}));
    assert_eq!(wait_for_bodies(&new_endpoint, previous_count + 2)[previous_count..], ["last", "last"]);
}

#[test]
#[ignore = "waits for a drain while the endpoint is down"]
fn matched_topic_that_is_deleted_with_unread_messages_is_data_loss() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    let name = broker.name.clone();
    let [deleted, remaining] = ["deleted", "remaining"].map(|suffix| format!("{name}-{suffix}"));
    let endpoint = Endpoint::start(|body| if body.starts_with("unread") { 503 } else { 200 }).unwrap();
    create_topic(&mut broker, &deleted, json!({}));
    create_topic(&mut broker, &remaining, json!({}));
    send_series(&mut broker, &deleted, "unread", 30_000);
    let config = format_config(&broker, &format!("\"{name}-*\""), "earliest", &format_url_destination(&endpoint));
    let instance = InstanceFixture::start_new(&config);
    wait_until(|| endpoint.requests().len(), |request_count| *request_count > 0);
    broker.call("delete_topic", json!({"topic": deleted}));
    instance.wait_for_log("a topic that the route's pattern matched has been deleted");
    instance.wait_for_log(&format!("{deleted}[0]: the topic was deleted with unread messages"));
    instance.wait_for_metric("mqwarden_flow_offset_gaps", &["copy"], 1.0);
    send_series(&mut broker, &remaining, "m", 1);
    assert_deliveries(&endpoint, &[(&remaining, "m-0")]);
}

#[test]
#[ignore = "starts a broker with ACLs"]
fn denied_topic_blocks_only_itself() {
    let sasl_port = find_free_port();
    let authorizer = match get_lab().versions.kafka.starts_with("2.") {
        true => "kafka.security.authorizer.AclAuthorizer",
        false => "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    };
    let settings = format!(
        "sasl.enabled.mechanisms=PLAIN
listener.name.sasl.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required user_relay=\"pw-plain\";
authorizer.class.name={authorizer}\nsuper.users=User:ANONYMOUS"
    );
    let listeners = vec![("SASL", "SASL_PLAINTEXT", sasl_port)];
    let cluster = Kafka::start(Options { listeners, settings, ..get_lab().versions.kafka_options() }).unwrap();
    let mut broker = connect_broker(&cluster);
    let [allowed, unreadable, hidden] = ["allowed", "unreadable", "hidden"].map(str::to_owned);
    for topic in [&allowed, &unreadable, &hidden] {
        create_topic_with_message(&mut broker, topic, "m");
    }
    let grant_permission = |broker: &mut BrokerFixture, kind: &str, name: &str, permission: &str| {
        broker.call("allow", json!({"user": "relay", "type": kind, "name": name, "right": permission}));
    };
    grant_permission(&mut broker, "group", "relay", "read");
    grant_permission(&mut broker, "topic", &allowed, "read");
    grant_permission(&mut broker, "topic", &unreadable, "describe");
    let endpoint = Endpoint::start(|_| 200).unwrap();
    let topics = format!("{:?}", [&allowed, &unreadable, &hidden]);
    let instance = InstanceFixture::start_new(&format!(
        "{ADMIN_CONFIG}{}sasl = \"plain\"\nusername = \"relay\"\npassword = \"pw-plain\"\n{}",
        BrokerTarget::new("kafka", sasl_port).format_section("source"),
        format_selecting_route(&topics, "relay", "earliest", &format_url_destination(&endpoint)),
    ));
    let error = "~topic hidden: this account needs Describe~needs Read on topic unreadable";
    instance.wait_for_route("copy", json!({"delivered": 1, "error": error}));
    // More than a route delivers without a commit.
    send_series(&mut broker, &allowed, "backlog", 500);
    instance.wait_for_route("copy", json!({"delivered": 501, "error": error}));
    grant_permission(&mut broker, "topic", &unreadable, "read");
    grant_permission(&mut broker, "topic", &hidden, "read");
    instance.wait_for_route("copy", json!({"delivered": 503, "error": null}));
    assert_eq!(endpoint.count_accepted_requests(), 503);
}

#[test]
#[ignore = "waits until unused connections are closed"]
fn idle_routes_share_connections_and_a_blocked_route_delays_no_other() {
    const TOPIC_COUNT: usize = 20;
    let mut broker = BrokerFixture::connect_shared("kafka");
    let topics = Vec::from_iter((0..TOPIC_COUNT).map(|_| make_unique_name("t")));
    broker.call("create", json!({"topic": topics, "partitions": 2}));
    let endpoint = Endpoint::start(|_| 200).unwrap();
    let failing_endpoint = Endpoint::start(|_| 503).unwrap();
    let mut config = format!("{ADMIN_CONFIG}{}", broker.format_section("source"));
    let backlog_topic = make_unique_name("t");
    create_topic(&mut broker, &backlog_topic, json!({}));
    send_series(&mut broker, &backlog_topic, "backlog", 30_000);
    config += &format_route("blocked", &backlog_topic, "earliest", &format_url_destination(&failing_endpoint));
    // Two groups read each topic.
    for (topic, copy_index) in topics.iter().flat_map(|topic| [(topic, 0), (topic, 1)]) {
        let name = format!("{topic}{copy_index}");
        let route = format_route(&name, topic, "earliest", &format_url_destination(&endpoint));
        config += &route.replace(&format!("group = \"{topic}\""), &format!("group = \"{name}\""));
    }
    let instance = InstanceFixture::start_new(&config);
    broker.call("send", json!({"topic": topics, "body": "first"}));
    wait_for_bodies(&endpoint, 2 * TOPIC_COUNT);
    let process_id = instance.process.as_ref().unwrap().child.id();
    wait_until(|| count_connections(process_id, get_lab().kafka), |count| (1..=10).contains(count));
    // Longer than a session's timeout.
    instance.wait_for_observed_seconds("source", 15.0);
    broker.call("send", json!({"topic": topics, "partition": 1, "body": "second"}));
    assert_eq!(wait_for_bodies(&endpoint, 4 * TOPIC_COUNT)[2 * TOPIC_COUNT..], ["second"; 2 * TOPIC_COUNT]);
    assert!(!instance.read_log().contains("accessing the source"), "{}", instance.read_log());
}

/// Counts the TCP connections of a process to `remote_port`.
fn count_connections(process_id: u32, remote_port: u16) -> usize {
    let descriptors = std::fs::read_dir(format!("/proc/{process_id}/fd")).unwrap().flatten();
    let links = Vec::from_iter(descriptors.filter_map(|entry| std::fs::read_link(entry.path()).ok()));
    let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
    let is_match = |line: &&str| {
        let fields = Vec::from_iter(line.split_whitespace());
        let link = std::path::PathBuf::from(format!("socket:[{}]", fields[9]));
        fields[2].ends_with(&format!(":{remote_port:04X}")) && links.contains(&link)
    };
    sockets.lines().filter(is_match).count()
}
