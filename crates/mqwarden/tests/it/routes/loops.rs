//! Routing loops that config validation cannot detect.

use super::{fixture::*, *};

#[test]
fn loop_through_second_address_of_kafka_cluster_ends_in_dead_letter() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    let topic = broker.name.clone();
    broker.create_topic(&topic);
    let second_address = FaultProxy::start(get_lab().kafka).unwrap();
    let instance = InstanceFixture::start_new(&format!(
        "{ADMIN_CONFIG}{}{}[routes.copy]\n{}to = {{ cluster = \"alias\", topic = \"{topic}\" }}",
        broker.format_section("kafka"),
        BrokerTarget::new("kafka", second_address.port).format_section("alias"),
        format_source(&broker, &topic, "earliest")
    ));
    publish_keyed(&mut broker, &[("a", "looping")]);
    instance.wait_for_route("copy", json!({"read": 4, "delivered": 3, "dead": 1}));
    assert_matches_json(&list_messages(&instance, "copy", "dead")[0], json!({"reason": "~it is in a loop~3 times"}));

    instance.run_cli(&["dead", "retry", "copy", "--all"]).assert_success();
    instance.wait_for_route("copy", json!({"read": 5, "delivered": 4, "dead": 1}));
}

#[test]
fn loop_through_rabbitmq_exchanges_and_two_instances_ends_in_dead_letter() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    let [first_queue, second_queue, chained_exchange] = ["first", "second", "chained"].map(make_unique_name);
    [&first_queue, &second_queue].into_iter().for_each(|name| broker.create_topic(name));
    let call_api = |method: &str, path: &str, body| {
        mqwarden_lab::rabbitmq::call_management_api(get_lab().management, method, path, body).unwrap()
    };
    call_api("PUT", &format!("exchanges/%2F/{chained_exchange}"), json!({"type": "fanout"}));
    call_api("POST", &format!("bindings/%2F/e/{chained_exchange}/e/{first_queue}"), json!({}));
    let start_instance = |source: &str, target: &str| {
        let route =
            format!("{}to = {{ cluster = \"rabbitmq\", topic = \"{target}\" }}", format_source(&broker, source, ""));
        InstanceFixture::start_new(&format!(
            "{ADMIN_CONFIG}{}[routes.copy]\n{route}",
            broker.format_section("rabbitmq")
        ))
    };
    let first_instance = start_instance(&first_queue, &second_queue);
    let second_instance = start_instance(&second_queue, &chained_exchange);
    publish_messages(&mut broker, &first_queue, json!([{"body": "looping"}]));
    first_instance.wait_for_route("copy", json!({"read": 4, "delivered": 3, "dead": 1}));
    second_instance.wait_for_route("copy", json!({"read": 3, "delivered": 3, "dead": 0}));
}

#[test]
fn loop_from_rocketmq_dead_letters_through_failing_listener_ends_in_dead_letters() {
    let mut broker = BrokerFixture::connect_shared("rocketmq");
    let group = broker.name.clone();
    broker.call("create", json!({}));
    broker.call("consume", json!({"fails": true, "retries": 0}));
    broker.wait_for_group(json!({"consumers": 1}));
    broker.call("send", json!({"count": 5}));
    broker.wait_for_group(json!({"dead_letters": 5}));
    let instance = InstanceFixture::start_new(&format!(
        "{ADMIN_CONFIG}{}[routes.redrive]\n\
         from = {{ cluster = \"rocketmq\", topic = \"%DLQ%{group}\", group = \"{group}-redrive\", start = \"earliest\" }}\n\
         to = {{ cluster = \"rocketmq\", topic = \"%RETRY%{group}\" }}",
        broker.format_section("rocketmq")
    ));
    instance.wait_for_route("redrive", json!({"read": 20, "delivered": 15, "dead": 5}));
    broker.wait_for_group(json!({"dead_letters": 20}));
}
