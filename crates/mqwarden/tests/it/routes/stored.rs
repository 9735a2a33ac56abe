//! Stored filters, and testing filters on real messages.

use super::*;
use crate::console::{assert_page_is_valid, start_signed_in_browser, wait_for_text};

#[test]
fn route_waits_for_stored_filter_and_reloads_it_without_message_loss() {
    let mut broker = BrokerFixture::connect_shared("rocketmq");
    let source = broker.name.clone();
    let target = make_unique_name("to");
    [&source, &target].into_iter().for_each(|topic| broker.create_topic(topic));
    let route = format!(
        "[routes.fruit]\n{}stored_filter = \"origin\"\nto = {{ cluster = \"rocketmq\", topic = \"{target}\" }}",
        format_source(&broker, &source, "latest")
    );
    let instance = InstanceFixture::start_new(&format!("{ADMIN_CONFIG}{}{route}", broker.format_section("rocketmq")));
    instance.wait_for_route("fruit", json!({"error": "~waits for the stored filter origin"}));
    publish_messages(&mut broker, &source, build_fruit_messages());

    let browser = start_signed_in_browser(&instance, "zh-CN");
    browser.open(&instance.get_url("/routes"));
    browser.click(".flow a:last-child");
    browser.fill("[name=source]", "origin == 'mainland'");
    browser.click("#upload");
    wait_for_text(&browser, "#filter", &["column 8: == is not an operator"]);
    browser.fill("[name=source]", "origin = 'mainland'");
    browser.take_errors();
    browser.click("#try");
    wait_for_text(&browser, "#filter output", &["最近 6 条消息中，4 条匹配", "✓ lychee"]);
    instance.wait_for_route("fruit", json!({"read": 0}));
    browser.click("#upload");
    wait_for_text(&browser, "#list", &["origin v1", "fruit"]);
    assert_page_is_valid(&browser, "filters");
    instance.wait_for_route("fruit", json!({"delivered": 4, "filter_version": 1, "error": null}));
    browser.open(&instance.get_url("/routes"));
    assert_page_is_valid(&browser, "routes");

    fs::write(instance.get_path("a.js"), "function match(m) { if (m.key == 'kiwi') for (;;); if (m.key == 'pear') throw 'no pears'; return m.key == 'durian' }").unwrap();
    let put_filter = |arguments: &[&str]| {
        run_command(
            instance
                .build_command(&["filter", "put", "origin", "--server", &instance.get_url("")])
                .args(arguments)
                .env("MQWARDEN_TOKEN", ADMIN_TOKEN),
        )
    };
    assert_eq!(put_filter(&["--script", "a.js"]).assert_success(), "filter origin is at version 2\n");
    put_filter(&["--script", "mqwarden.toml"]).assert_failure(69, &["422", "SyntaxError"]);
    publish_messages(&mut broker, &source, build_fruit_messages());
    instance.wait_for_route("fruit", json!({"read": 12, "delivered": 5, "dead": 2, "filter_version": 2}));
    let listing = instance.run_cli(&["dead", "list", "fruit"]).assert_success();
    assert_contains_all(&listing, &["ran for over", "the script failed"]);
    assert!(!(listing + &instance.read_log()).contains("no pears"));
    let show_all =
        || String::from_iter(["1", "2"].map(|number| instance.run_cli(&["dead", "show", "fruit", number]).stdout));
    wait_until(show_all, |dead_letters| dead_letters.contains("no pears"));

    instance.run_cli(&["filter", "put", "origin", "key = 'kiwi'"]).assert_success();
    instance.wait_for_route("fruit", json!({"filter_version": 3}));
    assert_contains_all(&instance.run_cli(&["dead", "list"]).stdout, &["routes", "fruit"]);
    for key in ["kiwi", "pear"] {
        let output =
            instance.run_cli(&["dead", "retry", "fruit", "--filter", &format!("key = '{key}'"), "--rate", "1"]);
        assert_eq!(output.assert_success(), "1 dead letter(s) will be tried again\n");
    }
    instance.wait_for_route("fruit", json!({"dead": 0, "waiting": 0, "delivered": 6}));
    assert_eq!(get_bodies(&broker.read_messages(&target, 6)), ["apple", "durian", "kiwi", "lychee", "mango", "pear"]);
    assert_eq!(instance.run_cli(&["filter", "list", "origin"]).assert_success().lines().count(), 4);
    assert_eq!(instance.call_api(ADMIN_TOKEN, "DELETE", "filters/origin", Value::Null).0, 422);
}

#[test]
fn tail_reads_kafka_and_rocketmq_without_changing_broker_state() {
    for kind in ["kafka", "rocketmq"] {
        let mut broker = BrokerFixture::connect_shared(kind);
        let topic = broker.name.clone();
        broker.create_topic(&topic);
        publish_messages(&mut broker, &topic, build_fruit_messages());
        let list_broker_state = |broker: &mut BrokerFixture| {
            Vec::from_iter(
                broker
                    .call("state", json!({}))
                    .as_array()
                    .unwrap()
                    .iter()
                    .filter(|line| line.to_string().contains(&topic))
                    .cloned(),
            )
        };
        let before = list_broker_state(&mut broker);
        let output = run_command(broker.target.build_command("tail").args([
            "--topic",
            &topic,
            "--filter",
            "origin != 'mainland' AND body LIKE 'd%'",
        ]));
        assert_matches_json(
            &output.parse_json(),
            json!({"key": "durian", "tag": "fresh", "properties": {"origin": "thailand"}, "body": "durian"}),
        );
        assert_contains_all(&output.stderr, &["1 of 6 message(s) matched"]);
        assert_eq!(list_broker_state(&mut broker), before);
    }
    run_command(BrokerTarget::new("rabbitmq", get_lab().management).build_command("tail").args(["--topic", "q"]))
        .assert_failure(69, &["increment the delivery count"]);
}
