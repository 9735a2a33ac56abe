//! Listing, retrying and dropping messages that are not dead letters.

use super::{fixture::*, *};

#[test]
fn retrying_and_blocked_messages_are_listed_retried_and_dropped() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    broker.create_topic(&broker.name.clone());
    let target = PoisonEndpoint::start();
    let route = format_route(&broker, "hook", &target.endpoint);
    let instance = InstanceFixture::start_new(&format!(
        "{ADMIN_CONFIG}{}{route}retry_after = \"1h\"",
        broker.format_section("rabbitmq")
    ));
    let messages = [("z", "good"), ("a", "poison-a"), ("a", "a1"), ("a", "a2"), ("b", "poison-b"), ("b", "b1")];
    publish_keyed(&mut broker, &messages);
    instance.wait_for_route("hook", json!({"retrying": 2, "behind": 3, "dead": 0}));
    assert_eq!(
        ["dead", "retrying", "behind", "any"].map(|state| list_messages(&instance, "hook", state).len()),
        [0, 2, 3, 5]
    );
    let table = instance.run_through_server(&["dead", "list", "hook", "--state", "any"]).assert_success();
    assert_contains_all(&table, &["STATE", "retrying", "behind", "responded with HTTP 422"]);
    assert_eq!(instance.call_api(ADMIN_TOKEN, "GET", "dead-letters/routes/hook?state=stuck", Value::Null).0, 422);
    // Returns the number of the newest message with `key` in `state`.
    let find_number = |state: &str, key: &str| {
        list_messages(&instance, "hook", state).iter().find(|message| message["key"] == key).unwrap()["number"]
            .to_string()
    };

    let head_number = find_number("retrying", "b");
    instance.run_cli(&["dead", "drop", "hook", &head_number]).assert_failure(64, &["no such dead letter"]);
    instance.run_through_server(&["dead", "drop", "hook", &head_number, "--state", "retrying"]).assert_success();
    target.wait_for_bodies("b", &["b1"]);

    let filter_flags = ["--state", "behind", "--filter", "key = 'a'"];
    let output = instance.run_through_server(&[&["dead", "drop", "hook", "--dry-run"], &filter_flags[..]].concat());
    assert_eq!(output.assert_success(), "2 message(s) would be dropped\n");
    instance.run_cli(&["dead", "drop", "hook", &find_number("behind", "a"), "--state", "behind"]).assert_success();
    target.accept_poison();
    instance.run_cli(&["dead", "retry", "hook", &find_number("behind", "a"), "--state", "behind"]).assert_success();
    instance.wait_for_route("hook", json!({"waiting": 0, "delivered": 4}));
    target.wait_for_bodies("a", &["poison-a", "a1"]);
}

#[test]
fn command_output_requires_payload_permission() {
    const PAYLOAD: &str = "card-4111111111111111";
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    broker.create_topic(&broker.name.clone());
    let chat = MockDingTalk::start();
    let instance = InstanceFixture::start_new(&format!(
        "{ADMIN_CONFIG}notify = \"ops\"\n{}{}[routes.hook]\n{}attempts = 1\nto = {{ command = [\"/bin/sh\", \"-c\", \"! grep card\"] }}",
        chat.format_section("ops"),
        broker.format_section("rabbitmq"),
        format_source(&broker, &broker.name, "")
    ));
    publish_keyed(&mut broker, &[("z", "good"), ("a", PAYLOAD), ("y", "good")]);
    let alert = chat.wait_for_messages("dead letter", 1).remove(0);
    assert_contains_all(&alert, &["exit status: 1"]);

    let number = list_messages(&instance, "hook", "dead")[0]["number"].to_string();
    wait_until(
        || instance.run_cli(&["dead", "show", "hook", &number]).parse_json(),
        |dead_letter| dead_letter["output"] == PAYLOAD,
    );
    let viewer = instance.create_token("viewer", "");
    let read_as_viewer = |path: &str| instance.call_api(&viewer, "GET", path, Value::Null);
    assert_eq!(read_as_viewer(&format!("dead-letters/routes/hook/{number}")).0, 403);
    let responses = ["routes", "incidents", "dead-letters/routes/hook"].map(|path| read_as_viewer(path).1.to_string());
    for text in responses.into_iter().chain([alert, instance.read_log(), instance.http_get("/metrics").1]) {
        assert!(!text.contains(PAYLOAD), "{text}");
    }
}
