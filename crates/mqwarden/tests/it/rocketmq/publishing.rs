//! Message fidelity when publishing to RocketMQ, and messages that cannot be sent.

use super::fixture::*;
use crate::{routes::format_source, support::*};

#[test]
fn message_group_order_keys_and_timestamps_are_preserved() {
    let mut broker = BrokerFixture::connect_shared("rocketmq");
    let target = make_unique_name("copy");
    create_single_queue_topic(&mut broker);
    broker.call("create", json!({"topic": target, "partitions": 8}));
    let reserved = ["__BORNHOST", "BORN_TIMESTAMP", "TRANS_OFFSET"];
    let mut properties = json!({"__SHARDINGKEY": "order-7", "mqwarden-priority": "3", "mqwarden-expiration": "60000"});
    reserved.iter().for_each(|name| properties[name] = "1".into());
    broker.call("send", json!({"key": "k#", "body": "#", "count": 40, "properties": properties}));
    let originals = broker.call("read", json!({"count": 40}));
    let source = format_source(&broker, &broker.name, "earliest");
    let destination = format!("to = {{ cluster = \"rocketmq\", topic = \"{target}\" }}");
    let _instance =
        InstanceFixture::start_new(&format!("{}[routes.copy]\n{source}{destination}", format_cluster(&broker)));
    broker.read_messages(&target, 40);
    let copies = broker.call("read", json!({"topic": target}));
    for (index, copy) in copies.as_array().unwrap().iter().enumerate() {
        let properties = json!({
            "__SHARDINGKEY": "order-7", "mqwarden-priority": "3", "mqwarden-expiration": "60000",
            "(born)": originals[index]["properties"]["(born)"],
        });
        let partition = &copies[0]["place"];
        assert_matches_json(
            copy,
            json!({"body": index.to_string(), "key": format!("k{index}"), "place": partition, "properties": properties}),
        );
        assert!(reserved.iter().all(|name| copy["properties"].get(name).is_none()), "{copy:#}");
    }
}

#[test]
fn message_over_frame_limit_is_dead_lettered_without_duplicates() {
    let mut broker = BrokerFixture::connect_shared("rocketmq");
    let topic = broker.name.clone();
    broker.create_topic(&topic);
    let instance =
        InstanceFixture::start_new(&format!("{}{OUTBOX}max_message_size = \"16MiB\"", format_cluster(&broker)));
    std::fs::write(instance.get_path("large"), vec![b'x'; 16 << 20]).unwrap();
    let mut send = instance.build_command(&["send", "shop", "--topic", &topic, "--key", "large"]);
    run_command(send.stdin(std::fs::File::open(instance.get_path("large")).unwrap())).assert_success();
    enqueue_messages(&instance, &topic, (0..50).map(|index| json!({"key": format!("k{index}"), "body": "small"})));
    instance.wait_for_outbox(json!({"dead": 1, "delivered": 50}));
    broker.read_messages(&topic, 50);
    assert_contains_all(
        &instance.run_cli(&["dead", "list", "shop", "--output", "json"]).assert_success(),
        &["maxMessageSize"],
    );
}
