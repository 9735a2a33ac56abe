//! Failure attribution, isolation between keys, and graceful shutdown, on real brokers.

use std::{
    io::{Read, Write},
    net::TcpListener,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use mqwarden_lab::{Endpoint, delivery_verifier::DeliveryVerifier};

use crate::{routes::format_source, support::*};

test_on_every_broker!(
    connection_closing_message_is_dead_lettered_and_blocks_no_other_key,
    graceful_shutdown_with_slow_key_causes_no_duplicates
);

fn start_route(broker: &mut BrokerFixture, url: &str, settings: &str) -> InstanceFixture {
    let name = broker.name.clone();
    let cluster = broker.format_section(broker.target.kind);
    let source = format_source(broker, &name, "earliest");
    InstanceFixture::start_new(&format!(
        "{ADMIN_CONFIG}{cluster}[routes.hook]\n{source}to = {{ url = \"{url}\" }}\n{settings}"
    ))
}

fn create_topic(broker: &mut BrokerFixture) {
    let name = broker.name.clone();
    broker.create_topic(&name);
}

fn publish_messages(broker: &mut BrokerFixture, keys_and_bodies: impl Iterator<Item = (String, String)>) {
    let messages = Vec::from_iter(keys_and_bodies.map(|(key, body)| json!({"key": key, "body": body})));
    broker.call("publish", json!({"messages": messages}));
}

/// Returns the URL of an endpoint that closes the connection without a response if the body is `poison`.
fn start_closing_endpoint() -> String {
    let listener = TcpListener::bind(("127.0.0.1", find_free_port())).unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut request = Vec::new();
            let mut buffer = [0; 4096];
            while !request.ends_with(b"poison") && !request.ends_with(b"healthy") {
                let Ok(length @ 1..) = stream.read(&mut buffer) else { break };
                request.extend(&buffer[..length]);
            }
            if request.ends_with(b"healthy") {
                stream.write_all(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n").ok();
            }
        }
    });
    url
}

fn connection_closing_message_is_dead_lettered_and_blocks_no_other_key(mut broker: BrokerFixture) {
    create_topic(&mut broker);
    // `blocked_count` exceeds the route's buffer on this broker.
    let blocked_count = if broker.target.kind == "rabbitmq" { 1500 } else { 12_500 };
    let bodies = std::iter::once("poison").chain(std::iter::repeat_n("healthy", blocked_count));
    publish_messages(&mut broker, bodies.map(|body| ("blocked".into(), body.into())));
    let instance = start_route(&mut broker, &start_closing_endpoint(), "retry_after = \"500ms\"");
    instance.wait_for_route("hook", json!({"retrying": 1, "behind": blocked_count, "failed": 0, "dead": 0}));
    publish_messages(&mut broker, (0..200).map(|index| (format!("k{index}"), "healthy".into())));
    instance.wait_for_route("hook", json!({"delivered": 200, "dead": 1, "behind": blocked_count, "error": null}));
    broker.wait_for_group(json!({"lag": 0}));
}

fn graceful_shutdown_with_slow_key_causes_no_duplicates(mut broker: BrokerFixture) {
    create_topic(&mut broker);
    let is_slow = Arc::new(AtomicBool::new(true));
    let shared_is_slow = is_slow.clone();
    let endpoint = Endpoint::start(move |body| {
        if body.starts_with("k0-") && shared_is_slow.load(Relaxed) {
            // The latency is the input: it makes the other keys overtake `k0`.
            sleep(Duration::from_secs(1));
        }
        200
    })
    .unwrap();
    broker.call("publish", json!({"count": 1000, "keys": 20}));
    let mut instance = start_route(&mut broker, &endpoint.url, "");
    wait_until(|| endpoint.get_accepted_requests().len(), |delivered_count| *delivered_count > 500);
    instance.stop();
    is_slow.store(false, Relaxed);
    instance.start();
    let count_duplicates = || {
        let arrivals =
            Vec::from_iter(endpoint.get_accepted_requests().iter().map(|request| format!("{}null null", request.body)));
        DeliveryVerifier::from_generated_labels(0..1000, 20).check(&arrivals)
    };
    wait_until(count_duplicates, Result::is_ok).unwrap();
    broker.wait_for_group(json!({"lag": 0}));
    assert_eq!(count_duplicates().unwrap(), 0);
}

#[test]
fn timed_out_retry_does_not_delay_other_retries() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    create_topic(&mut broker);
    let seen_bodies = Mutex::new(std::collections::HashSet::new());
    let endpoint = Endpoint::start(move |body| match seen_bodies.lock().unwrap().insert(body.to_owned()) {
        true if body != "healthy" => 500,
        false if body == "poison" => 504,
        _ => 200,
    })
    .unwrap();
    let instance = start_route(&mut broker, &endpoint.url, "retry_after = \"500ms\"");
    publish_messages(&mut broker, std::iter::once(("poison".into(), "poison".into())));
    instance.wait_for_route("hook", json!({"retrying": 1, "error": "~504"}));
    publish_messages(&mut broker, (0..10).map(|index| (format!("k{index}"), format!("flaky {index}"))));
    instance.wait_for_route("hook", json!({"delivered": 10}));
}

#[test]
fn valid_messages_are_delivered_after_consecutive_rejections_which_are_dead_lettered() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    create_topic(&mut broker);
    let endpoint = Endpoint::start(|body| if body == "bad" { 400 } else { 200 }).unwrap();
    let instance = start_route(&mut broker, &endpoint.url, "retry_after = \"500ms\"");
    publish_messages(&mut broker, (0..500).map(|index| (format!("bad{index}"), "bad".into())));
    instance.wait_for_route("hook", json!({"read": 500, "error": "~fails every message", "dead": 0}));
    publish_messages(&mut broker, (0..100).map(|index| (format!("good{index}"), "good".into())));
    instance.wait_for_route("hook", json!({"delivered": 100, "dead": 500, "error": null}));
}
