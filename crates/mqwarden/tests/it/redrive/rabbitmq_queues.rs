//! Looking at a quorum queue must not use up the delivery limit of its messages.

use super::*;

fn create_quorum_fixture(delivery_limit: Option<i32>) -> DeadLetterFixture {
    let mut arguments = json!({"x-queue-type": "quorum"});
    if let Some(limit) = delivery_limit {
        arguments["x-delivery-limit"] = limit.into();
    }
    DeadLetterFixture::with_queue_arguments(BrokerFixture::connect_shared("rabbitmq"), arguments)
}

#[test]
fn queue_that_drops_a_requeued_message_is_read_only_after_a_collection() {
    let mut fixture = create_quorum_fixture(Some(0));
    let source = fixture.source.clone();
    fixture.create_dead_letters(4);
    let output = fixture.run_dead(&["list", &source]);
    assert_contains_all(&output.stderr, &["4 message(s) were not read", "dead collect"]);
    assert_contains_all(&output.assert_success(), &["none of 4 dead letter(s)"]);
    for action in ["retry", "drop"] {
        fixture.run_dead(&[action, &source, "--filter", "key = 'k1'"]).assert_failure(69, &["dead collect"]);
    }
    assert_contains_all(
        &fixture.run_dead(&["collect", &source]).assert_success(),
        &["4 of 4 dead letter(s) collected"],
    );
    let listing = fixture.wait_for_listing(&fixture.group, json!({"sources": [{"kind": "collected", "count": 4}]}));
    assert_matches_json(&listing["causes"], json!([{"cause": "rejected", "count": 4}]));
    fixture.run_dead(&["drop", &source, "--filter", "key = 'k0'"]).assert_success();
    fixture.run_dead(&["retry", &source, "--all"]).assert_success();
    let messages = fixture.read_redriven_messages(3);
    assert_matches_json(&messages[0], json!({"body": format_body(1), "tag": ROUTING_KEY}));

    // A message that cannot be published is not requeued, which would drop it.
    fixture.create_dead_letters(2);
    fixture
        .run_dead(&["retry", &source, "--all", "--to", "missing"])
        .assert_failure(69, &["\"missing\" does not exist"]);
    fixture.wait_for_listing(&source, json!({"count": 2, "sources": [{"kind": "collected"}]}));
}

#[test]
#[ignore = "lists a queue more often than the default delivery limit"]
fn quorum_queue_with_the_default_limit_survives_repeated_listings() {
    let mut fixture = create_quorum_fixture(None);
    let source = fixture.source.clone();
    fixture.create_dead_letters(2);
    let has_default_limit = get_lab().versions.rabbitmq != mqwarden_lab::rabbitmq::DEBIAN;
    for _ in 0..22 {
        fixture.wait_for_listing(&source, json!({"sources": [{"count": 2}], "is_complete": !has_default_limit}));
    }
    fixture.wait_for_pending_count(2);
    fixture.run_dead(&["retry", &source, "--all"]).assert_success();
    fixture.read_redriven_messages(2);
}

#[test]
#[ignore = "starts another client"]
fn typed_headers_and_properties_are_retained() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    let queue = broker.name.clone();
    let source = format!("{queue}-dlt");
    broker.call("create", json!({"topic": source}));
    broker.call("create", json!({"arguments": {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": source}}));
    broker.call("fan", json!({}));
    broker.call("send_typed", json!({"text": "订单"}));
    let expected = broker.call("read_typed", json!({}))[0].take();
    broker.call("send_typed", json!({"text": "订单"}));
    let directory = mqwarden_lab::create_temp_directory("state").unwrap();
    let mut fixture = DeadLetterFixture { broker, group: queue, source, directory };
    fixture.start_failing_consumer();
    fixture.wait_for_pending_count(1);
    fixture.broker.call("close", json!({}));
    fixture.run_dead(&["retry", &fixture.source, "--all"]).assert_success();
    let actual = fixture.broker.call("read_typed", json!({}))[0].take();
    assert_eq!(actual["routing_key"], expected["routing_key"]);
    // The broker removes the expiration of a dead letter.
    assert_eq!(actual["properties"], expected["properties"].as_str().unwrap().replace("3600000", "null"));
    let list_headers = |message: &Value| {
        let headers = message["headers"].as_str().unwrap().split(", ").map(str::to_owned);
        Vec::from_iter(headers.filter(|header| !header.starts_with("mqwarden-redrive")))
    };
    assert_eq!(list_headers(&actual), list_headers(&expected));
}
