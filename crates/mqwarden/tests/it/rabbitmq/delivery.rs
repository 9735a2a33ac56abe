//! Routes and outboxes on RabbitMQ: message fidelity, failure isolation and resource bounds.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU16, Ordering::Relaxed},
};

use mqwarden_lab::{Endpoint, rabbitmq};

use super::{call_management_api, proxy::start_proxy};
use crate::{outbox::OutboxFixture, support::*};

/// The Java client only writes UTF-8, so a proxy swaps this text for `INVALID_UTF8` on the way to the broker and back.
const PLACEHOLDER: &str = "@@@@";
const INVALID_UTF8: &[u8] = b"\xff\xfe\xfd\xfc";

fn replace_bytes(frame: &mut [u8], old: &[u8], new: &[u8]) -> bool {
    while let Some(index) = frame.windows(old.len()).position(|window| window == old) {
        frame[index..index + old.len()].copy_from_slice(new);
    }
    true
}

fn format_route(broker: &BrokerFixture, destination: &str) -> String {
    let cluster = broker.format_section("source");
    format!(
        "{ADMIN_CONFIG}{cluster}[routes.copy]\nfrom = {{ cluster = \"source\", queue = \"{}\" }}\n{destination}",
        broker.name
    )
}

fn bind_queue(exchange: &str, queue: &str, arguments: Value) {
    call_management_api("POST", &format!("bindings/%2F/e/{exchange}/q/{queue}"), json!({"arguments": arguments}));
}

/// Returns an endpoint, and the status that it responds with, at first 503.
fn start_unavailable_endpoint() -> (Endpoint, Arc<AtomicU16>) {
    let status = Arc::new(AtomicU16::new(503));
    let shared_status = status.clone();
    (Endpoint::start(move |_| shared_status.load(Relaxed)).unwrap(), status)
}

#[test]
fn lost_acknowledgements_cause_bounded_duplicates() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    let queue = broker.name.clone();
    broker.create_topic(&queue);
    broker.call("publish", json!({"count": 1000, "keys": 100}));
    let proxy = FaultProxy::start(get_lab().amqp).unwrap();
    let response_status = Arc::new(OnceLock::new());
    let shared_response_status = response_status.clone();
    let endpoint = Endpoint::start(move |_| *shared_response_status.wait()).unwrap();
    let config = format_route(&broker, &format!("to = {{ url = \"{}\" }}\ntimeout = \"5m\"", endpoint.url));
    let instance =
        InstanceFixture::start_new(&config.replace(&format!(":{}\"", get_lab().amqp), &format!(":{}\"", proxy.port)));
    instance.wait_for_route("copy", json!({"read": 1000}));
    proxy.set_blackhole(true);
    response_status.set(200).unwrap();
    instance.wait_for_route("copy", json!({"error": "~did not confirm acknowledgements"}));
    let unconfirmed_count = endpoint.count_accepted_requests();
    assert!((64..=230).contains(&unconfirmed_count), "{unconfirmed_count}");
    proxy.set_disconnected(true);
    proxy.set_blackhole(false);
    proxy.set_disconnected(false);
    wait_until(|| endpoint.count_accepted_requests(), |count| *count == 1000 + unconfirmed_count);
}

#[test]
fn typed_and_non_utf8_fields_are_forwarded_unchanged_directly_and_through_retry_queue() {
    let proxy_port = start_proxy(
        get_lab().amqp,
        |frame| replace_bytes(frame, PLACEHOLDER.as_bytes(), INVALID_UTF8),
        |frame| replace_bytes(frame, INVALID_UTF8, PLACEHOLDER.as_bytes()),
    );
    let mut broker = BrokerFixture::new(
        rabbitmq::start_client(proxy_port).unwrap(),
        BrokerTarget::new("rabbitmq", get_lab().management),
    );
    let source = broker.name.clone();
    let [reference, target, expiring] = ["reference", "target", "expiring"].map(make_unique_name);
    broker.create_topic(&source);
    broker.call("create", json!({"topic": [reference, target]}));
    bind_queue(&source, &reference, json!({}));
    call_management_api("PUT", &format!("exchanges/%2F/{target}"), json!({"type": "headers"}));
    let destination =
        format!("to = {{ cluster = \"source\", topic = \"{target}\" }}\nattempts = 100\nretry_after = \"1s\"");
    let instance = InstanceFixture::start_new(&format_route(&broker, &destination));

    // The target has no binding yet, so the first message goes through the retry queue.
    broker.call("send_typed", json!({"text": PLACEHOLDER}));
    instance.wait_for_route("copy", json!({"retrying": 1}));
    bind_queue(&target, &target, json!({"x-match": "all", "int": 2}));
    instance.wait_for_route("copy", json!({"delivered": 1}));
    broker.call("send_typed", json!({"text": PLACEHOLDER}));
    broker.call("send_typed", json!({"text": "plain", "count": 100}));
    instance.wait_for_route("copy", json!({"read": 102, "delivered": 102, "dead": 0}));
    let [expected, actual] = [&reference, &target].map(|queue| broker.call("read_typed", json!({"topic": queue})));
    assert_matches_json(&expected[0], json!({"properties": format!("~correlation-id={PLACEHOLDER}~priority=7")}));
    assert_eq!(actual, expected);

    // Dead-lettering adds `x-death`, which takes this header frame past `frame_max`.
    let arguments = json!({"x-message-ttl": 0, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": source});
    broker.call("create", json!({"topic": expiring, "arguments": arguments}));
    let padding = "p".repeat(130_850);
    broker.call("publish", json!({"topic": expiring, "messages": [{"properties": {"padding": padding}}]}));
    bind_queue(&target, &target, json!({"x-match": "all"}));
    assert_eq!(broker.read_messages(&target, 1)[0]["properties"]["padding"], padding);
}

#[test]
fn messages_that_close_channel_or_connection_become_dead_letters_and_block_nothing() {
    let proxy_port = start_proxy(get_lab().amqp, |frame| !frame.windows(6).any(|window| window == b"poison"), |_| true);
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    let target = make_unique_name("target");
    broker.call("create", json!({}));
    broker.create_topic(&target);
    let invalid_expiration = json!({"properties": {"mqwarden-expiration": "999999999999999"}});
    broker.call("publish", json!({"count": 50, "keys": 50}));
    broker.call("publish", json!({"messages": [{"body": "poison"}, invalid_expiration]}));
    broker.call("publish", json!({"from": 50, "count": 50, "keys": 50}));
    let proxied = format!("{}amqp = \"amqp://127.0.0.1:{proxy_port}\"\n", broker.target.format_section("proxied"));
    let destination = format!("to = {{ cluster = \"proxied\", topic = \"{target}\" }}\nattempts = 1\n{proxied}");
    let instance = InstanceFixture::start_new(&format_route(&broker, &destination));
    instance.wait_for_route("copy", json!({"delivered": 100}));
    // A lost connection is attributed to a message only while other messages are delivered.
    let list_dead_letters = || {
        broker.call("send", json!({}));
        instance.run_cli(&["dead", "list", "copy", "--output", "json"]).parse_json()
    };
    let dead_letters = wait_until(list_dead_letters, |list| list.as_array().unwrap().len() == 2);
    assert_contains_all(&dead_letters.to_string(), &["connection was lost each time", "invalid expiration"]);
}

#[test]
fn full_queue_on_fanout_opens_incident_and_causes_few_duplicates() {
    let mut fixture =
        OutboxFixture::start(BrokerFixture::connect_shared("rabbitmq"), get_lab().postgres, "attempts = 1");
    let full_queue = make_unique_name("full");
    let arguments = json!({"x-max-length": 200, "x-overflow": "reject-publish"});
    fixture.broker.call("create", json!({"topic": full_queue, "arguments": arguments}));
    fixture.broker.call("send", json!({"topic": full_queue, "count": 200}));
    bind_queue(&fixture.name, &full_queue, json!({}));
    let rows = "SELECT 'TOPIC', n::text, convert_to(n::text, 'UTF8') FROM generate_series(1, 100) n";
    fixture.run_sql(&format!("INSERT INTO mqwarden_outbox (topic, tag, payload) {rows}"));
    fixture.wait_for_status(json!({"retrying": 100, "dead": 0}));
    fixture.run_sql("INSERT INTO mqwarden_outbox (topic, tag, payload) VALUES ('', 'TOPIC', 'unaffected')");
    fixture.wait_for_status(json!({"delivered": 1}));
    fixture.chat.wait_for_messages(&format!("queue {full_queue} is full"), 1);

    call_management_api("DELETE", &format!("queues/%2F/{full_queue}/contents"), Value::Null);
    fixture.wait_for_status(json!({"delivered": 101, "dead": 0}));
    fixture.broker.read_messages(&full_queue, 100);
    let copy_count = fixture.broker.call("read", json!({})).as_array().unwrap().len();
    assert!((101..=110).contains(&copy_count), "the healthy queue received {copy_count} messages");
}

#[test]
fn prefetched_large_messages_stay_within_memory_bound() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    let (endpoint, status) = start_unavailable_endpoint();
    broker.call("create", json!({}));
    let mut instance =
        InstanceFixture::start_new(&format_route(&broker, &format!("to = {{ url = \"{}\" }}", endpoint.url)));
    broker.wait_for_group(json!({"consumers": 1}));
    let idle_kib = instance.read_memory_kib("RssAnon");
    instance.stop();
    broker.call("send", json!({"count": 120, "size": 1 << 20}));
    instance.start();
    wait_until(|| endpoint.requests().len(), |count| *count > 0);
    instance.wait_for_stable_read_count("source");
    let growth_mib = instance.read_memory_kib("RssAnon").saturating_sub(idle_kib) >> 10;
    eprintln!("anonymous memory grew by {growth_mib} MiB");
    assert!(growth_mib < 48, "anonymous memory grew by {growth_mib} MiB");
    status.store(200, Relaxed);
    instance.wait_for_route("copy", json!({"delivered": 120}));
}

#[test]
#[ignore = "outlasts the broker's socket send timeout of 30 s"]
fn outage_with_large_messages_loses_nothing_and_keeps_connection_healthy() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    let (endpoint, status) = start_unavailable_endpoint();
    broker.call("create", json!({"arguments": {"x-queue-type": "quorum", "x-delivery-limit": 1}}));
    broker.call("send", json!({"count": 80, "size": 1 << 20}));
    let instance =
        InstanceFixture::start_new(&format_route(&broker, &format!("to = {{ url = \"{}\" }}", endpoint.url)));
    wait_until(|| endpoint.requests().len(), |count| *count > 0);
    // The length of the outage is the input: it exceeds the broker's send timeout of 30 s.
    sleep(Duration::from_secs(40));
    status.store(200, Relaxed);
    instance.wait_for_route("copy", json!({"delivered": 80}));
    assert!(!instance.read_log().contains(&format!("127.0.0.1:{}", get_lab().amqp)), "{}", instance.read_log());
}

#[test]
#[ignore = "kills the server four times, which takes about a minute"]
fn repeatedly_killed_route_does_not_exhaust_delivery_limit() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    let (endpoint, status) = start_unavailable_endpoint();
    broker.call("create", json!({"arguments": {"x-queue-type": "quorum", "x-delivery-limit": 2}}));
    broker.call("publish", json!({"count": 50, "keys": 10}));
    broker.wait_for_group(json!({"lag": 50}));
    let mut instance = InstanceFixture::new(&format_route(&broker, &format!("to = {{ url = \"{}\" }}", endpoint.url)));
    for run_index in 0..4 {
        instance.start();
        broker.wait_for_group(json!({"consumers": 1}));
        if run_index > 0 {
            broker.wait_for_group(json!({"lag": 0}));
        }
        instance.kill();
        broker.wait_for_group(json!({"consumers": 0}));
    }
    status.store(200, Relaxed);
    instance.start();
    wait_until(|| endpoint.get_accepted_requests().len(), |count| *count == 50);
}

#[test]
fn deleted_source_queue_is_reported_as_deleted() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    broker.call("create", json!({}));
    let instance = InstanceFixture::start_new(&format_route(&broker, "to = { command = [\"/bin/true\"] }"));
    broker.wait_for_group(json!({"consumers": 1}));
    broker.call("delete_topic", json!({}));
    instance.wait_for_log("the queue was deleted");
}
