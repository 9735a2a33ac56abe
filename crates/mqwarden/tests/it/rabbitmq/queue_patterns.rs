//! Routes that read several RabbitMQ queues, or one queue that is bound to several exchanges.

use mqwarden_lab::{Endpoint, delivery_verifier::DeliveryVerifier};

use super::call_management_api;
use crate::support::*;

fn format_config(broker: &BrokerFixture, source: &str, endpoint: &Endpoint) -> String {
    let cluster = broker.format_section("source");
    let url = &endpoint.url;
    format!(
        "{ADMIN_CONFIG}{cluster}[routes.all]\nfrom = {{ cluster = \"source\", {source} }}\nto = {{ url = \"{url}\" }}\n"
    )
}

/// Waits until `endpoint` has the `count` messages that were published to `queue` on 5 keys, once each and in order.
#[track_caller]
fn verify_deliveries(endpoint: &Endpoint, queue: &str, count: usize) {
    let list_arrivals = || {
        let requests = endpoint.get_accepted_requests();
        let from_queue = requests.iter().filter(|request| request.headers["mqwarden-topic"] == queue);
        Vec::from_iter(from_queue.map(|request| format!("{} null null", request.body.trim())))
    };
    let arrivals = wait_until(list_arrivals, |arrivals| arrivals.len() >= count);
    assert_eq!(DeliveryVerifier::from_generated_labels(0..count, 5).check(&arrivals).unwrap(), 0, "{queue}");
}

#[test]
fn list_and_pattern_follow_queues_that_are_created_and_deleted() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    let prefix = broker.name.clone();
    let [classic, quorum, late, excluded, dead_letters, stream, temporary, occupied] =
        ["classic", "quorum", "late", "test", "classic.dlq", "stream", "temporary", "occupied"]
            .map(|suffix| format!("{prefix}.{suffix}"));
    let named = make_unique_name("named");
    broker.call("create", json!({"topic": [classic, excluded, dead_letters, occupied]}));
    broker.call("create", json!({"topic": quorum, "arguments": {"x-queue-type": "quorum"}}));
    broker.call("create", json!({"topic": stream, "arguments": {"x-queue-type": "stream"}}));
    broker.call("create", json!({"topic": temporary, "auto_delete": true}));
    broker.call("consume", json!({"topic": occupied, "hangs": true}));
    for queue in [&classic, &quorum, &excluded, &dead_letters, &temporary, &occupied] {
        broker.call("publish", json!({"topic": queue, "count": 50, "keys": 5}));
    }
    let endpoint = Endpoint::start(|_| 200).unwrap();
    let source = format!("queue = [\"{named}\", \"{prefix}.*\", \"{prefix}-none-*\"], exclude = \"{excluded}\"");
    let mut instance = InstanceFixture::start_new(&format_config(&broker, &source, &endpoint));
    verify_deliveries(&endpoint, &classic, 50);
    verify_deliveries(&endpoint, &quorum, 50);
    instance.wait_for_route("all", json!({"delivered": 100, "error": format!("~queue {named}~declare = true")}));
    let check = instance.run_cli(&["check", "--connect"]);
    assert_contains_all(&format!("{check:?}"), &[&format!("queue {named} does not exist")]);

    broker.call("delete_topic", json!({"topic": classic}));
    broker.call("create", json!({"topic": [named, late]}));
    broker.call("publish", json!({"topic": quorum, "from": 50, "count": 50, "keys": 5}));
    for queue in [&named, &late] {
        broker.call("publish", json!({"topic": queue, "count": 50, "keys": 5}));
    }
    for (queue, count) in [(&named, 50), (&late, 50), (&quorum, 100)] {
        verify_deliveries(&endpoint, queue, count);
    }
    instance.wait_for_log("the queue was deleted");
    instance.wait_for_route("all", json!({"read": 250, "delivered": 250, "error": null}));
    let check = instance.run_cli(&["check", "--connect"]);
    assert_contains_all(&format!("{check:?}"), &[&format!("pattern {prefix}-none-* matches no queue yet")]);

    // The route takes over a queue once its other consumer has left.
    broker.call("close", json!({}));
    verify_deliveries(&endpoint, &occupied, 50);
    instance.stop();
    for (queue, count) in
        [(&quorum, 0), (&late, 0), (&occupied, 0), (&excluded, 50), (&dead_letters, 50), (&temporary, 50)]
    {
        broker.read_messages(queue, count);
    }
    call_management_api("DELETE", &format!("queues/%2F/{stream}"), Value::Null);
}

#[test]
fn missing_queue_blocks_only_itself_if_the_target_is_on_the_same_cluster() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    let [existing, missing, target] = ["existing", "missing", "target"].map(make_unique_name);
    broker.call("create", json!({"topic": [existing, target]}));
    broker.call("publish", json!({"topic": existing, "count": 5, "keys": 5}));
    let cluster = broker.format_section("source");
    let instance = InstanceFixture::start_new(&format!(
        "{ADMIN_CONFIG}{cluster}[routes.all]\n\
         from = {{ cluster = \"source\", queue = [\"{existing}\", \"{missing}\"] }}\n\
         to = {{ cluster = \"source\", queue = \"{target}\" }}\n"
    ));
    instance.wait_for_route("all", json!({"delivered": 5, "error": format!("~queue {missing}~declare = true")}));
}

#[test]
fn declared_queues_and_bindings_cover_every_listed_name() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    let [first, second, bound, first_exchange, second_exchange] =
        ["first", "second", "bound", "exchange", "exchange"].map(make_unique_name);
    for exchange in [&first_exchange, &second_exchange] {
        call_management_api("PUT", &format!("exchanges/%2F/{exchange}"), json!({"type": "topic"}));
    }
    let endpoint = Endpoint::start(|_| 200).unwrap();
    let config = format_config(&broker, &format!("queue = [\"{first}\", \"{second}\"], declare = true"), &endpoint);
    let bound_source =
        format!("queue = \"{bound}\", exchange = [\"{first_exchange}\", \"{second_exchange}\"], routing_key = \"#\"");
    let bound_route = format!(
        "[routes.bound]\nfrom = {{ cluster = \"source\", {bound_source} }}\nto = {{ url = \"{}\" }}",
        endpoint.url
    );
    let _instance = InstanceFixture::start_new(&(config + &bound_route));
    for queue in [&first, &second, &bound] {
        broker.target.wait_for_group(queue, json!({"consumers": 1}));
    }
    for queue in [&first, &second] {
        broker.call("publish", json!({"topic": queue, "count": 20, "keys": 5}));
        verify_deliveries(&endpoint, queue, 20);
    }
    for (exchange, first_index) in [(&first_exchange, 0), (&second_exchange, 10)] {
        broker.call(
            "publish",
            json!({"topic": exchange, "to_exchange": true, "from": first_index, "count": 10, "keys": 5}),
        );
    }
    verify_deliveries(&endpoint, &bound, 20);
}
