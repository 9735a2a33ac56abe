use mqwarden_lab::kafka::{self, Kafka, Options};

use super::*;

#[test]
fn new_dead_letters_alert_until_they_are_consumed_deleted_or_acknowledged() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    let chat = MockDingTalk::start();
    let name = broker.name.clone();
    let old_topic = format!("{name}.DLT");
    let new_topic = format!("{name}-dlt");
    let named_topic = make_unique_name("failed");
    broker.call("create", json!({"topic": [name, old_topic, named_topic]}));
    broker.call("send", json!({"topic": old_topic, "count": 4}));
    broker.commit_offsets(&[0]);
    let mut instance =
        InstanceFixture::start_new(&format_config(&broker, &chat, &format!("dead_letter_topics = \"{named_topic}\"")));
    wait_for_source(&instance, &old_topic, json!({"kind": "topic", "pending": 4, "recent": 0, "groups": [name]}));

    broker.call("create", json!({"topic": new_topic}));
    broker.call("send", json!({"topic": new_topic, "count": 2, "key": "secret-key", "body": "secret-body"}));
    let alert = chat.wait_for_messages("2 new dead letter(s)", 1).remove(0);
    let command = format!("mqwarden dead list {new_topic} --cluster trade");
    assert_contains_all(&alert, &[&command, &format!("/dead?cluster=trade&name={new_topic}")]);
    instance.wait_for_metric("mqwarden_dead_letters_arrived", &[&new_topic], 2.0);
    instance.wait_for_scans("trade", 2);
    instance.kill();
    broker.call("send", json!({"topic": [old_topic, named_topic]}));
    instance.start();
    chat.wait_for_messages("[Alert] 1 new dead letter(s)", 2);

    broker.call("commit", json!({"groups": {make_unique_name("reader"): {&new_topic: [2]}}}));
    assert_contains_all(&chat.wait_for_messages("[Resolved]", 1)[0], &[&new_topic, "redriven, dropped or consumed"]);
    broker.call("truncate", json!({"topic": old_topic, "before": 5}));
    assert_contains_all(&chat.wait_for_messages("the broker deleted dead letters", 1)[0], &["[Closed]", &old_topic]);
    let incidents = instance.call_admin_api("GET", "incidents", Value::Null);
    let incident = incidents["items"].as_array().unwrap().iter().find(|incident| incident["group"] == *named_topic);
    let path = format!("incidents/{}", incident.unwrap()["id"].as_str().unwrap());
    instance.call_admin_api("POST", &format!("{path}/acknowledge"), json!({}));
    wait_until(
        || instance.call_admin_api("GET", &path, Value::Null),
        |incident| incident["incident"]["close_reason"] == "acknowledged",
    );
    instance.wait_for_scans("trade", 3);
    assert_eq!(chat.find_messages("[Alert]").len(), 3, "{:?}", chat.find_messages(""));
    assert_eq!(chat.find_messages("secret-"), [""; 0]);
}

#[test]
fn skip_without_a_server_is_announced_once_and_is_an_incident_until_it_is_dropped() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    let chat = MockDingTalk::start();
    let name = broker.name.clone();
    broker.call("create", json!({}));
    broker.call("send", json!({"count": 2, "key": "secret-key", "body": "secret-body"}));
    broker.commit_offsets(&[0]);
    let mut instance = InstanceFixture::new(&format_config(&broker, &chat, "").replace("\"5s\"", "\"1h\""));
    let skip_arguments = ["group", "skip", &name, "--cluster", "trade", "--execute"];
    instance.run_cli(&skip_arguments).assert_success();
    instance.start();
    let alert = chat.wait_for_messages("[Alert] 1 skipped message(s)", 1).remove(0);
    assert_contains_all(&alert, &[&format!("{name}[0] offset 0 skipped by"), "/dead?cluster=trade"]);

    instance.stop();
    instance.start();
    instance.run_through_server(&[&skip_arguments[..], &["--partition", "0", "--from", "1"]].concat()).assert_success();
    let repeated = chat.wait_for_messages("[Again] 2 skipped message(s)", 1).remove(0);
    assert!(repeated.contains("offset 1 skipped by") && !repeated.contains("offset 0"), "{repeated}");
    wait_for_source(&instance, &name, json!({"kind": "skipped", "pending": 2}));
    instance.run_cli(&["dead", "drop", &name, "--cluster", "trade", "--all"]).assert_success();
    chat.wait_for_messages("[Resolved] the skipped messages were retried or dropped", 1);
    assert_eq!(chat.find_messages("").len(), 3, "{:?}", chat.find_messages(""));
    assert_eq!(chat.find_messages("secret-"), [""; 0]);
}

#[test]
#[ignore = "starts a broker with ACLs"]
fn denied_topic_is_unknown_and_no_outage() {
    let port = find_free_port();
    let authorizer = match get_lab().versions.kafka.starts_with("2.") {
        true => "kafka.security.authorizer.AclAuthorizer",
        false => "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    };
    let settings = format!(
        "authorizer.class.name={authorizer}\nsuper.users=User:ANONYMOUS\nsasl.enabled.mechanisms=PLAIN
listener.name.sasl.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required user_monitor=\"pw-plain\";"
    );
    let listeners = vec![("SASL", "SASL_PLAINTEXT", port)];
    let cluster = Kafka::start(Options { listeners, settings, ..get_lab().versions.kafka_options() }).unwrap();
    let mut broker =
        BrokerFixture::new(kafka::start_client(cluster.port).unwrap(), BrokerTarget::new("kafka", cluster.port));
    broker.call("create", json!({"topic": ["failed", "orders.DLT"]}));
    broker.call("send", json!({"topic": ["failed", "orders.DLT"], "count": 2}));
    let mut allow_describe = |kind, name| {
        broker.call("allow", json!({"user": "monitor", "type": kind, "name": name, "right": "describe"}));
    };
    allow_describe("cluster", "kafka-cluster");
    let instance = InstanceFixture::start_new(&format!(
        "{ADMIN_CONFIG}{}sasl = \"plain\"\nusername = \"monitor\"\npassword = \"pw-plain\"
[[rules]]\ngroups = \"billing-*\"\ndead_letter_topics = \"failed\"",
        BrokerTarget::new("kafka", port).format_section("trade")
    ));
    wait_for_source(&instance, "failed", json!({"pending": null, "depth": null, "error": "~Describe"}));
    instance.wait_for_metric("mqwarden_dead_letters_complete", &["trade"], 0.0);
    instance.wait_for_metric("mqwarden_cluster_up", &["trade"], 1.0);

    allow_describe("topic", "*");
    instance.wait_for_metric("mqwarden_dead_letters_complete", &["trade"], 1.0);
    wait_for_source(&instance, "failed", json!({"pending": 2, "recent": 0}));
    wait_for_source(&instance, "orders.DLT", json!({"pending": 2}));
}
