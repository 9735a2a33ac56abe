//! Tests on private RabbitMQ clusters: failures, security, and assertions on the whole broker state.

use mqwarden_lab::{
    Certificates,
    rabbitmq::{self, RabbitMq},
};

use crate::{contract, support::*};

fn start_cluster(settings: &str) -> (RabbitMq, BrokerFixture) {
    let mut options = get_lab().versions.rabbitmq_options();
    options.settings += settings;
    let cluster = RabbitMq::start(options).unwrap();
    let node = &cluster.nodes[0];
    let broker =
        BrokerFixture::new(rabbitmq::start_client(node.amqp).unwrap(), BrokerTarget::new("rabbitmq", node.management));
    (cluster, broker)
}

#[test]
#[ignore = "starts a broker of its own"]
fn scans_are_read_only_and_outage_opens_one_incident() {
    let (cluster, mut broker) = start_cluster("");
    assert_eq!(run_command(&mut broker.target.build_command("lag")).assert_success(), "no groups\n");
    broker.call("create", json!({}));
    broker.call("send", json!({"count": 5}));
    broker.wait_for_group(json!({"lag": 5}));
    let call_api = |path| rabbitmq::call_management_api(cluster.nodes[0].management, "GET", path, Value::Null).unwrap();
    let depths_path = "queues?columns=name,messages_ready,message_stats.deliver_get,message_stats.redeliver";
    contract::assert_scans_are_read_only(&mut broker, |_| json!([call_api("definitions"), call_api(depths_path)]));
    broker.call("delete_topic", json!({}));
    contract::assert_outage_opens_one_incident(
        broker,
        cluster,
        |cluster| cluster.nodes[0].process = None,
        |cluster| cluster.start_node(0).unwrap(),
    );
}

#[test]
#[ignore = "starts a cluster of two nodes"]
fn resource_alarm_and_unavailable_queues_are_blocked() {
    let (mut cluster, mut broker) = start_cluster("");
    broker.call("create", json!({}));
    broker.call("consume", json!({}));
    broker.call("send", json!({"body": "hang"}));
    cluster.run_rabbitmqctl(0, &["set_vm_memory_high_watermark", "0"]).unwrap();
    let watch = broker.start_watch();
    watch.assert_stable(json!({"verdict": "blocked", "lag": 1, "evidence": "~alarm: memory on node0"}));
    cluster.run_rabbitmqctl(0, &["set_vm_memory_high_watermark", "0.4"]).unwrap();
    watch.wait_for_report(json!({"verdict": "stalled"}));

    cluster.add_node().unwrap();
    let mut second_client = rabbitmq::start_client(cluster.nodes[1].amqp).unwrap();
    second_client.call("create", json!({"topic": "classic"}));
    second_client.call("create", json!({"topic": "quorum", "arguments": {"x-queue-type": "quorum"}}));
    second_client.call("send", json!({"topic": ["classic", "quorum"]}));
    broker.target.wait_for_group("quorum", json!({"lag": 1}));
    cluster.nodes[1].process = None;
    for queue in ["classic", "quorum"] {
        broker
            .target
            .wait_for_group(queue, json!({"verdict": "blocked", "lag": null, "evidence": "~the queue is unavailable"}));
    }
}

#[test]
#[ignore = "starts a broker of its own"]
fn missing_statistics_yield_unknown_verdict() {
    for (settings, evidence) in [
        ("management.rates_mode = none", "~no ack count"),
        ("management_agent.disable_metrics_collector = true", "~no statistics"),
    ] {
        let (_cluster, mut broker) = start_cluster(settings);
        broker.call("create", json!({}));
        broker.call("consume", json!({"delay_ms": 300}));
        broker.call("send", json!({"count": 200}));
        broker.start_watch().assert_stable(json!({"verdict": "unknown", "evidence": evidence}));
    }
}

#[test]
#[ignore = "starts a broker of its own"]
fn https_and_amqps_are_verified() {
    let amqps_port = find_free_port();
    let certificates = Certificates::new().unwrap();
    let port = find_free_port();
    let [ca, certificate, key] = ["ca.pem", "server.pem", "server.key"].map(|file| certificates.path(file));
    let settings = [
        ("ip", "127.0.0.1"),
        ("port", &port.to_string()),
        ("cacertfile", &ca),
        ("certfile", &certificate),
        ("keyfile", &key),
    ];
    let https_settings = String::from_iter(settings.map(|(name, value)| format!("management.ssl.{name} = {value}\n")));
    let (_cluster, mut broker) = start_cluster(&format!(
        "{https_settings}listeners.ssl.default = 127.0.0.1:{amqps_port}\nssl_options.cacertfile = {ca}\n\
         ssl_options.certfile = {certificate}\nssl_options.keyfile = {key}\nssl_options.verify = verify_none\n\
         ssl_options.fail_if_no_peer_cert = false\n"
    ));
    broker.call("create", json!({}));
    broker.target.address = format!("https://127.0.0.1:{port}");
    broker.target.run_lag("*").assert_failure(69, &["not trusted", "ca_file"]);
    broker.target.with_flags(&["--ca-file", &ca]).wait_for_group(&broker.name, json!({"verdict": "ok"}));

    broker.call("create", json!({"topic": "copies"}));
    broker.call("send", json!({"count": 20, "size": 200_000}));
    let cluster = format!("{}amqp = \"amqps://127.0.0.1:{amqps_port}\"\n", broker.target.format_section("main"));
    let route = format_copy_route(&broker.name);
    InstanceFixture::new(&format!("{cluster}{route}"))
        .run_cli(&["check", "--connect"])
        .assert_failure(69, &["not trusted"]);
    let _instance = InstanceFixture::start_new(&format!("{cluster}ca_file = \"{ca}\"\n{route}"));
    assert!(broker.read_messages("copies", 20).iter().all(|message| message["size"] == 200_000));
}

fn format_copy_route(source_queue: &str) -> String {
    let from = format!("from = {{ cluster = \"main\", queue = \"{source_queue}\" }}");
    format!("[routes.copy]\n{from}\nto = {{ cluster = \"main\", queue = \"copies\" }}\n")
}

#[test]
#[ignore = "starts a three-node cluster"]
fn scans_and_routes_fail_over_when_first_node_stops() {
    let mut cluster = RabbitMq::start(get_lab().versions.rabbitmq_options()).unwrap();
    (0..2).for_each(|_| cluster.add_node().unwrap());
    let last_node = &cluster.nodes[2];
    let mut broker = BrokerFixture::new(
        rabbitmq::start_client(last_node.amqp).unwrap(),
        BrokerTarget::new("rabbitmq", last_node.management),
    );
    let source = broker.name.clone();
    broker.call("create", json!({"topic": [source, "copies"], "arguments": {"x-queue-type": "quorum"}}));
    let management = Vec::from_iter(cluster.nodes.iter().map(|node| format!("http://127.0.0.1:{}", node.management)));
    let amqp = Vec::from_iter(cluster.nodes.iter().map(|node| format!("amqp://127.0.0.1:{}", node.amqp)));
    let section = format!("[clusters.main]\nkind = \"rabbitmq\"\naddress = {management:?}\namqp = {amqp:?}\n");
    let instance = InstanceFixture::start_new(&format!("{ADMIN_CONFIG}{section}{}", format_copy_route(&source)));
    broker.call("send", json!({"count": 100}));
    instance.wait_for_route("copy", json!({"delivered": 100}));
    broker.wait_for_group(json!({"lag": 0}));

    cluster.nodes[0].process = None;
    broker.call("send", json!({"count": 100}));
    instance.wait_for_route("copy", json!({"delivered": 200, "dead": 0, "error": null}));
    broker.read_messages("copies", 200);
    instance.run_cli(&["check", "--connect"]).assert_success();
    broker.target.address = management.join(",");
    broker.target.wait_for_group(&source, json!({"lag": 0}));
}
