//! The metadata that endpoints, commands and `dead show` receive.

use super::{fixture::*, *};

/// Starts two routes from the topic of `broker`: `hook` to `target`, and `command`, which fails on every message
/// with the tag `exact` after it has written its environment to the file `environment`.
fn start_routes(broker: &BrokerFixture, command_source: &str, target: &PoisonEndpoint) -> InstanceFixture {
    let script = r#"[ \"$MESSAGE_TAG\" != exact ] || { env >environment; exit 1; }"#;
    InstanceFixture::start_new(&format!(
        "{ADMIN_CONFIG}{}{}[routes.command]\n{}attempts = 1\nto = {{ command = [\"/bin/sh\", \"-c\", \"{script}\"] }}",
        broker.format_section(broker.target.kind),
        format_route(broker, "hook", &target.endpoint),
        format_source(broker, command_source, "earliest").replace("group = \"", "group = \"command-")
    ))
}

/// Returns the request, the command's environment and `dead show`'s JSON for the message with the tag `exact`.
fn collect_views(instance: &InstanceFixture, target: &PoisonEndpoint) -> (Value, String, Value) {
    let find_request = || {
        let mut headers = target.endpoint.get_accepted_requests().into_iter().map(|request| json!(request.headers));
        headers.find(|headers| headers["mqwarden-tag"] == "exact")
    };
    let request_headers = wait_until(find_request, Option::is_some).unwrap();
    let find_dead_letter =
        || list_messages(instance, "command", "dead").into_iter().find(|dead_letter| dead_letter["tag"] == "exact");
    let number = wait_until(find_dead_letter, Option::is_some).unwrap()["number"].to_string();
    let dead_letter = instance.run_cli(&["dead", "show", "command", &number]).parse_json();
    (request_headers, fs::read_to_string(instance.get_path("environment")).unwrap(), dead_letter)
}

#[test]
fn kafka_tombstone_with_repeated_null_and_binary_headers_can_be_recovered() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    broker.call("create", json!({"partitions": 1}));
    let target = PoisonEndpoint::start();
    let instance = start_routes(&broker, &broker.name, &target);
    broker.call("send", json!({"key": "plain", "body": ""}));
    let binary_headers = json!([["trace", "YQ=="], ["trace", "Yg=="], ["blob", "/wA="], ["empty", null]]);
    let headers = json!({"mqwarden-tag": "exact"});
    broker.call("send", json!({"key": "k", "tombstone": true, "headers": headers, "binary_headers": binary_headers}));
    broker.call("send", json!({"key": "huge", "headers": {"padding": "x".repeat(200_000)}}));
    broker.call("send", json!({"key": "last"}));

    let (request_headers, environment, dead_letter) = collect_views(&instance, &target);
    let expected_headers = json!([
        {"name": "trace", "value": "a"},
        {"name": "trace", "value": "b"},
        {"name": "blob", "value_base64": "/wA="},
        {"name": "empty"},
    ]);
    let header_list = request_headers["mqwarden-headers"].as_str().unwrap();
    let timestamp = request_headers["mqwarden-timestamp"].as_str().unwrap();
    assert_eq!(serde_json::from_str::<Value>(header_list).unwrap(), expected_headers);
    assert_matches_json(
        &request_headers,
        json!({"mqwarden-tombstone": "true", "mqwarden-properties": "~\"trace\":\"b\""}),
    );
    assert_contains_all(
        &environment,
        &[
            "MESSAGE_TOMBSTONE=true",
            &format!("MESSAGE_HEADERS={header_list}"),
            &format!("MESSAGE_TIMESTAMP={timestamp}"),
        ],
    );
    assert_matches_json(&dead_letter, json!({"tombstone": true, "timestamp": timestamp.parse::<i64>().unwrap()}));
    assert_eq!(dead_letter["headers"], expected_headers);

    let requests = target.endpoint.get_accepted_requests();
    let plain_request = requests.iter().find(|request| request.headers["mqwarden-key"] == "plain").unwrap();
    assert!(["mqwarden-tombstone", "mqwarden-headers"].iter().all(|name| !plain_request.headers.contains_key(*name)));
    // Only the message whose headers exceed the size limit of an environment variable fails in addition.
    instance.wait_for_route("command", json!({"delivered": 2, "dead": 2, "error": null}));
}

#[test]
fn rabbitmq_priority_expiration_and_typed_headers_can_be_recovered() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    let queues = [broker.name.clone(), make_unique_name("command")];
    queues.iter().for_each(|queue| broker.create_topic(queue));
    let target = PoisonEndpoint::start();
    let instance = start_routes(&broker, &queues[1], &target);
    for exchange in &queues {
        for routing_key in ["plain", "exact", "plain"] {
            let properties =
                json!({"priority": 5, "expiration": "600000", "timestamp": 1_700_000_000, "headers": {"count": 7}});
            let message = json!({"routing_key": routing_key, "properties": properties, "payload": "x", "payload_encoding": "string"});
            let path = format!("exchanges/%2F/{exchange}/publish");
            mqwarden_lab::rabbitmq::call_management_api(get_lab().management, "POST", &path, message).unwrap();
        }
    }

    let (request_headers, environment, dead_letter) = collect_views(&instance, &target);
    assert_matches_json(
        &request_headers,
        json!({"mqwarden-priority": "5", "mqwarden-expiration": "600000", "mqwarden-timestamp": "1700000000000"}),
    );
    assert_contains_all(
        &environment,
        &["MESSAGE_PRIORITY=5", "MESSAGE_EXPIRATION=600000", "MESSAGE_TIMESTAMP=1700000000000"],
    );
    assert_matches_json(
        &dead_letter,
        json!({"priority": 5, "expiration": 600_000, "timestamp": 1_700_000_000_000_i64}),
    );
    let header_list: Value = serde_json::from_str(request_headers["mqwarden-headers"].as_str().unwrap()).unwrap();
    // The field is the name `count`, the type tag `l` and a 64-bit 7.
    let expected_header = json!({"name": "count", "value": "7", "amqp_base64": "BWNvdW50bAAAAAAAAAAH"});
    assert!(header_list.as_array().unwrap().contains(&expected_header), "{header_list}");
    assert_eq!(dead_letter["headers"], header_list);
}
