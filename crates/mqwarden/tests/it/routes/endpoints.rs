//! Routes to HTTP endpoints and commands.

use std::sync::{
    Arc,
    atomic::{AtomicU16, Ordering::Relaxed},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use mqwarden_lab::Endpoint;

use super::*;

test_on_every_broker!(destination_outage_pauses_route, two_instances_share_route_and_preserve_key_order);

fn format_config(broker: &mut BrokerFixture, global_settings: &str, route: &str) -> String {
    let name = broker.name.clone();
    broker.create_topic(&name);
    format!(
        "{ADMIN_CONFIG}{global_settings}{}[routes.hook]\n{}retry_after = \"500ms\"\n{route}",
        broker.format_section(broker.target.kind),
        format_source(broker, &name, "earliest")
    )
}

fn format_destination(endpoint: &Endpoint) -> String {
    format!("to = {{ url = \"{}\", secret = \"shared\" }}\n", endpoint.url)
}

fn start_switchable_endpoint(status: u16, is_failing: fn(&str) -> bool) -> (Endpoint, Arc<AtomicU16>) {
    let failure_status = Arc::new(AtomicU16::new(status));
    let shared_status = failure_status.clone();
    (
        Endpoint::start(move |body| if is_failing(body) { shared_status.load(Relaxed) } else { 204 }).unwrap(),
        failure_status,
    )
}

fn destination_outage_pauses_route(mut broker: BrokerFixture) {
    let (endpoint, failure_status) = start_switchable_endpoint(503, |_| true);
    let chat = MockDingTalk::start();
    let instance = InstanceFixture::start_new(&format_config(
        &mut broker,
        &format!("notify = \"ops\"\n{}", chat.format_section("ops")),
        &format_destination(&endpoint),
    ));
    broker.call("publish", json!({"count": 60, "keys": 20}));
    instance.wait_for_route("hook", json!({"read": 60, "error": "~503", "failed": 0}));
    broker.wait_for_group(json!({"lag": 60}));
    failure_status.store(500, Relaxed);
    let alert = chat.wait_for_messages("cannot deliver", 1).remove(0);
    assert!(alert.contains("Route hook"));
    assert!(!(alert + &instance.read_log()).contains("secret-token"));
    instance.wait_for_route("hook", json!({"error": "~fails every message~500", "dead": 0}));
    failure_status.store(200, Relaxed);
    instance.wait_for_route("hook", json!({"delivered": 60, "error": null, "dead": 0}));
    let arrivals = Vec::from_iter(
        endpoint
            .get_accepted_requests()
            .iter()
            .map(|request| format!("{}{} null", request.body, request.headers["mqwarden-id"])),
    );
    assert_eq!(
        mqwarden_lab::delivery_verifier::DeliveryVerifier::from_generated_labels(0..60, 20).check(&arrivals).unwrap(),
        0
    );
    broker.wait_for_group(json!({"lag": 0}));
    chat.wait_for_messages("[Resolved] delivering: Route hook", 1);
}

fn two_instances_share_route_and_preserve_key_order(mut broker: BrokerFixture) {
    let endpoint = Endpoint::start(|_| {
        // The latency is the input: it keeps messages in flight during the handovers.
        sleep(Duration::from_millis(5));
        200
    })
    .unwrap();
    let store = format!("store = \"{}\"\n", get_lab().postgres.create(&make_unique_name("s")).unwrap());
    let config = format_config(&mut broker, &store, &format_destination(&endpoint));
    let mut first_instance = InstanceFixture::start_new(&config);
    let mut sent_count = 0;
    let mut send_batch = |broker: &mut BrokerFixture| {
        broker.call("publish", json!({"from": sent_count, "count": 900, "keys": 30}));
        sent_count += 900;
    };
    send_batch(&mut broker);
    let second_instance = InstanceFixture::start_new(&config);
    send_batch(&mut broker);
    broker.wait_for_group(
        json!({"consumers": if broker.target.kind == "rabbitmq" { 1 } else { 2 }, "lag": 0, "verdict": "ok"}),
    );
    send_batch(&mut broker);
    first_instance.stop();
    let count_duplicates = || {
        let arrivals =
            Vec::from_iter(endpoint.get_accepted_requests().iter().map(|request| format!("{}null null", request.body)));
        mqwarden_lab::delivery_verifier::DeliveryVerifier::from_generated_labels(0..2700, 30).check(&arrivals)
    };
    // Under load, a handover can time out before it has drained, and then redelivers the uncommitted messages.
    let duplicate_count = wait_until(count_duplicates, Result::is_ok).unwrap();
    assert!(duplicate_count < 100, "{duplicate_count}\n{}", second_instance.read_log());
}

#[test]
fn replaced_instance_clears_its_error() {
    let status = Arc::new(AtomicU16::new(500));
    let mut broker = BrokerFixture::connect_shared("kafka");
    // The first attempt fails with 500, and the retries with 503, which is an outage.
    let shared_status = status.clone();
    let endpoint = Endpoint::start(move |_| {
        shared_status.update(
            Relaxed,
            Relaxed,
            |current_status| if current_status == 500 { 503 } else { current_status },
        )
    })
    .unwrap();
    let store = format!("store = \"{}\"\n", get_lab().postgres.create(&make_unique_name("s")).unwrap());
    let config = format_config(&mut broker, &store, &format_destination(&endpoint));
    let first_instance = InstanceFixture::start_new(&config);
    broker.call("publish", json!({"count": 1, "keys": 1}));
    first_instance.wait_for_route("hook", json!({"retrying": 1, "error": "~503"}));
    first_instance.send_signal(Signal::STOP);
    status.store(200, Relaxed);
    let second_instance = InstanceFixture::start_new(&config);
    second_instance.wait_for_route("hook", json!({"waiting": 0, "delivered": 1}));
    first_instance.send_signal(Signal::CONT);
    first_instance.wait_for_route("hook", json!({"waiting": 0, "error": null}));
}

#[test]
fn dead_letter_blocks_its_key_up_to_max_parked_while_partition_advances() {
    let (endpoint, failure_status) = start_switchable_endpoint(422, |body| body == "poison");
    let mut broker = BrokerFixture::connect_shared("kafka");
    let mut instance = InstanceFixture::start_new(&format_config(
        &mut broker,
        "",
        &(format_destination(&endpoint) + "max_parked = 4"),
    ));
    let messages = json!([{"key": "键 1", "tag": "t", "properties": {"产地": "大陆"}, "body": "poison"}, {"key": "键 1", "body": "b1"}]);
    broker.call("publish", json!({"messages": messages}));
    broker.call("send", json!({"partition": [0, 1, 2], "body": "other"}));
    instance.wait_for_route("hook", json!({"dead": 1, "behind": 1, "delivered": 3, "failed": 3}));
    broker.wait_for_group(json!({"lag": 0}));
    let attempts = Vec::from_iter(
        endpoint.requests().into_iter().filter(|request| request.body == "poison").map(|request| request.headers),
    );
    assert_eq!(
        Vec::from_iter(attempts.iter().map(|headers| (&*headers["mqwarden-attempt"], &headers["mqwarden-id"]))),
        ["1", "2", "3"].map(|attempt| (attempt, &attempts[0]["webhook-id"]))
    );
    assert_eq!(serde_json::from_str::<Value>(&attempts[0]["mqwarden-properties"]).unwrap(), json!({"产地": "大陆"}));
    assert_eq!([&attempts[0]["mqwarden-key"], &attempts[0]["mqwarden-tag"]], ["%E9%94%AE%201", "t"]);
    let key = openssl::pkey::PKey::hmac(b"shared").unwrap();
    let mut signer = openssl::sign::Signer::new(openssl::hash::MessageDigest::sha256(), &key).unwrap();
    let signature = signer.sign_oneshot_to_vec(
        format!("{}.{}.poison", attempts[0]["webhook-id"], attempts[0]["webhook-timestamp"]).as_bytes(),
    );
    assert_eq!(attempts[0]["webhook-signature"], format!("v1,{}", STANDARD.encode(signature.unwrap())));

    broker.call(
        "publish",
        json!({"messages": Vec::from_iter((2..=9).map(|index| json!({"key": "键 1", "body": format!("b{index}")})))}),
    );
    instance.wait_for_route("hook", json!({"behind": 3, "error": "~max_parked"}));
    broker.wait_for_group(json!({"lag": 6}));
    instance.stop();
    instance.start();
    failure_status.store(200, Relaxed);
    assert_contains_all(
        &instance.run_cli(&["dead", "list", "hook"]).assert_success(),
        &["键 1", "responded with HTTP 422"],
    );
    run_command(
        instance
            .build_command(&["dead", "retry", "hook", "--all", "--server", &instance.get_url("")])
            .env("MQWARDEN_TOKEN", ADMIN_TOKEN),
    )
    .assert_success();
    instance.wait_for_route("hook", json!({"delivered": 13, "error": null, "waiting": 0}));
    assert_eq!(
        Vec::from_iter(endpoint.get_accepted_requests().iter().map(|request| &*request.body))[3..].concat(),
        "poisonb1b2b3b4b5b6b7b8b9"
    );
}

#[test]
fn command_receives_payload_on_stdin_from_declared_queue() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    let exchange = broker.name.clone();
    let queue = make_unique_name("declared");
    broker.create_topic(&exchange);
    let script = r#"read -r body; echo \"$body|$MESSAGE_KEY|$MESSAGE_ATTEMPT|$MQWARDEN_TOKEN\" >>ran; [ \"$body\" != bad ] || { echo refused; exit 3; }"#;
    let route = format!(
        "[routes.hook]\nfrom = {{ cluster = \"mq\", queue = \"{queue}\", exchange = \"{exchange}\", routing_key = \"#\" }}\nretry_after = \"100ms\"\nconcurrency = 1\n"
    );
    let instance = InstanceFixture::start_new(&format!(
        "{ADMIN_CONFIG}{}{route}to = {{ command = [\"/bin/sh\", \"-c\", \"{script}\"] }}",
        broker.format_section("mq")
    ));
    broker.target.wait_for_group(&queue, json!({"consumers": 1}));
    let declared = mqwarden_lab::rabbitmq::call_management_api(
        get_lab().management,
        "GET",
        &format!("queues/%2F/{queue}"),
        Value::Null,
    )
    .unwrap();
    assert_matches_json(
        &declared,
        json!({"durable": true, "type": "quorum", "arguments": {"x-single-active-consumer": true}}),
    );
    publish_messages(&mut broker, &exchange, json!([{"key": "$(touch x)", "body": "`id` 好"}, {"body": "bad"}]));
    instance.wait_for_route("hook", json!({"delivered": 1, "dead": 1}));
    assert_eq!(
        fs::read_to_string(instance.get_path("ran")).unwrap(),
        "`id` 好|$(touch x)|1|\nbad||1|\nbad||2|\nbad||3|\n"
    );
    assert_contains_all(&instance.run_cli(&["dead", "list", "hook"]).assert_success(), &["exit status: 3"]);
    broker.target.wait_for_group(&queue, json!({"lag": 0}));
}
