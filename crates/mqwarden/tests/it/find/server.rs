use mqwarden_lab::Endpoint;

use super::*;

#[test]
fn cursor_continues_on_another_instance_and_searches_are_authorized_and_audited() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    let topic = broker.name.clone();
    broker.create_topic(&topic);
    broker
        .call("send", json!({"partition": [0, 1, 2], "count": 400, "key": "k#", "body": r#"{"card": "secret-4111"}"#}));
    let group = commit_new_group(&mut broker, &[0, 0, 0]);
    let config = format!("{ADMIN_CONFIG}{}", broker.format_section("trade"));
    let instances = [InstanceFixture::start_new(&config), InstanceFixture::start_new(&config)];

    let mut request = json!({"cluster": "trade", "topic": topic, "filter": "body.card = 'secret-4111'", "limit": 5000});
    let mut messages = Vec::new();
    for (page_index, instance) in instances.iter().cycle().enumerate() {
        let page = instance.call_admin_api("POST", "message-searches", request.clone());
        messages.extend(page["messages"].as_array().unwrap().clone());
        request["cursor"] = page["cursor"].clone();
        if page["cursor"].is_null() {
            assert!(page_index >= 2 && page["complete"] == true, "{page_index} {}", page["summary"]);
            assert_summary_contains(&page, &["Found 1,200", "Read 1,200"]);
            break;
        }
    }
    let expected_positions = (0..3).flat_map(|partition| (0..400).map(move |offset| (partition, offset)));
    assert_eq!(list_positions(&messages), Vec::from_iter(expected_positions));

    let [instance, _] = &instances;
    let output = instance.run_through_server(&[
        "find",
        "--cluster",
        "trade",
        "--topic",
        &topic,
        "--filter",
        "key LIKE 'k%'",
        "-n",
        "700",
    ]);
    assert_contains_all(&output.stderr, &["limit of 700"]);
    assert_eq!(parse_lines(&output.assert_success()).len(), 700);

    let request = json!({"cluster": "trade", "topic": topic, "key": "k7"});
    let get_status = |token: &str| instance.call_api(token, "POST", "message-searches", request.clone()).0;
    let group_token = instance.create_token("editor", &group);
    wait_until(|| get_status(&group_token), |status| *status == 200);
    assert_eq!(get_status(&instance.create_token("editor", &topic)), 200);
    assert_eq!(get_status(&instance.create_token("editor", "other-*")), 403);
    assert_eq!(get_status(&instance.create_token("viewer", "")), 403);
    for (field, value) in [("id", json!("x")), ("cursor", json!("e30=")), ("limit", json!(0)), ("since", json!("x"))] {
        let mut invalid_request = request.clone();
        invalid_request[field] = value;
        assert_eq!(instance.call_api(ADMIN_TOKEN, "POST", "message-searches", invalid_request).0, 422, "{field}");
    }
    let audit_log = instance.call_admin_api("GET", "audit", Value::Null).to_string();
    assert_contains_all(&audit_log, &["message.find", &format!("trade / {topic}"), "\"key\"", "filter, continued"]);
    assert!(!audit_log.contains("key k7"), "{audit_log}");
    assert!(!(audit_log + &instance.read_log()).contains("secret-4111"));
}

#[test]
fn message_is_traced_through_an_outbox_and_a_route_on_rabbitmq() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    let topic = broker.name.clone();
    broker.create_topic(&topic);
    let endpoint = Endpoint::start(|_: &str| 422).unwrap();
    let mut instance = InstanceFixture::new(&format!(
        "{ADMIN_CONFIG}{}[outboxes.web]\ncluster = \"trade\"\ntopic = \"{topic}\"\nkeep_sent = \"1h\"\n\
         [routes.hook]\nfrom = {{ cluster = \"trade\", queue = \"{topic}\" }}\nto = {{ url = \"{}\" }}\n",
        broker.format_section("trade"),
        endpoint.url
    ));
    let id = instance.run_cli(&["send", "web", "--key", "order-1042", r#"{"order": 1042}"#]).assert_success();
    instance.run_cli(&["send", "web", "--key", "order-7", r#"{"order": 7}"#]).assert_success();
    let criteria = [["--key", "order-1042"], ["--id", id.trim()], ["--filter", "body.order = 1042"]];
    let flags = ["find", "--cluster", "trade", "--topic", &topic, "--output", "json"];
    for criterion in &criteria {
        let result = instance.run_cli(&[&flags[..], criterion].concat()).parse_json();
        let pending = json!({"kind": "outbox", "name": "web", "state": "pending", "id": id.trim()});
        assert_matches_json(&result, json!({"complete": false, "messages": [], "stored": [pending]}));
        assert_summary_contains(&result, &["RabbitMQ cannot show a message", "outbox web, route hook"]);
    }

    instance.start();
    let find_stored = |criterion: &[&str]| instance.run_through_server(&[&flags[..], criterion].concat()).parse_json();
    let dead = json!({"kind": "route", "name": "hook", "state": "dead", "key": "order-1042", "reason": "~422"});
    let expected = json!({"stored": [{"kind": "outbox", "state": "sent"}, dead]});
    wait_until(|| find_stored(&criteria[0]), |result| matches_json(result, &expected));
    assert_matches_json(&find_stored(&criteria[1]), expected);
    assert_matches_json(&find_stored(&criteria[2]), json!({"stored": [dead]}));

    // A filter on stored payloads requires a scope that covers the pipeline.
    let request = json!({"cluster": "trade", "topic": topic, "filter": "body.order = 1042"});
    let (_, page) = instance.call_api(&instance.create_token("editor", &topic), "POST", "message-searches", request);
    assert_eq!(page["stored"], json!([]));
    assert_summary_contains(&page, &["Outside this account's scope"]);
}
