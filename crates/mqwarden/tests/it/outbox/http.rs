//! Sending to an outbox in the store, over HTTP and with `send`.

use std::fs;

use super::*;

pub fn start_store_outbox(broker: &mut BrokerFixture, global_settings: &str, settings: &str) -> InstanceFixture {
    let name = broker.name.clone();
    broker.create_topic(&name);
    InstanceFixture::start_new(&format!(
        "{ADMIN_CONFIG}{global_settings}\n{}[outboxes.web]\ncluster = \"trade\"\ntopic = \"{name}\"\n{settings}",
        broker.format_section("trade")
    ))
}

pub fn post_message(
    instance: &InstanceFixture,
    token: &str,
    query: &str,
    idempotency_key: &str,
    payload: &[u8],
) -> (u16, Value) {
    let request =
        mqwarden_lab::build_http_client().post(instance.get_url(&format!("/api/v1/outboxes/web/messages?{query}")));
    let mut response = request
        .header("authorization", format!("Bearer {token}"))
        .header("idempotency-key", idempotency_key)
        .send(payload)
        .unwrap();
    (response.status().as_u16(), serde_json::from_str(&response.body_mut().read_to_string().unwrap()).unwrap())
}

#[test]
fn store_deduplicates_message_and_retains_it_after_sigkill() {
    let store_settings = [get_lab().postgres, get_lab().mysql]
        .map(|database| format!("store = \"{}\"", database.create(&make_unique_name("s")).unwrap()));
    for store in ["", &store_settings[0], &store_settings[1]] {
        let mut broker = BrokerFixture::connect_shared("kafka");
        let mut instance = start_store_outbox(&mut broker, store, "");
        let topic = broker.name.clone();
        let token = instance.call_admin_api(
            "POST",
            "accounts",
            json!({"name": "app", "role": "sender", "scope": "web"}),
        )["token"]
            .clone();
        let token = token.as_str().unwrap();
        let query = "key=%E9%94%AE&tag=t&headers=%7B%22a%22:%22b%22%7D&delay=2s";
        let responses = std::thread::scope(|scope| {
            Vec::from_iter((0..8).map(|_| scope.spawn(|| post_message(&instance, token, query, "one", b"\0\xff"))))
                .into_iter()
                .map(|sender| sender.join().unwrap())
                .collect::<Vec<_>>()
        });
        assert!(
            responses.iter().all(|(status, response)| *status == 202 && response["id"] == responses[0].1["id"]),
            "{responses:?}"
        );
        assert_eq!(responses.iter().filter(|(_, response)| response["repeated"] == false).count(), 1);
        instance.kill();
        instance.start();
        assert_matches_json(
            &json!(post_message(&instance, token, query, "one", b"\0\xff")),
            json!([202, {"repeated": true}]),
        );
        assert_matches_json(
            &json!(post_message(&instance, token, query, "one", b"other")),
            json!([409, {"error": {"code": "idempotency_conflict"}}]),
        );
        let expected = json!({"hex": "00ff", "key": "键", "tag": "t", "properties": {"a": "b", "mqwarden-id": responses[0].1["id"]}});
        assert_matches_json(&broker.read_messages(&topic, 1)[0], expected);
    }
}

#[test]
fn invalid_message_is_rejected_synchronously_and_batch_is_atomic() {
    let mut broker = BrokerFixture::connect_shared("rocketmq");
    let instance = start_store_outbox(&mut broker, "", "topics = \"g*\"\nmax_message_size = 1000\nmax_backlog = 3");
    for (query, payload, status, expected_message) in [
        ("", &[b'x'; 1001][..], 413, "~max_message_size"),
        ("topic=other", b"x", 422, "~not among"),
        ("headers=%7B%22TRAN_MSG%22:%22true%22%7D", b"x", 422, "~reserves~TRAN_MSG"),
        ("headers=%7B%22mqwarden-id%22:1%7D", b"x", 422, "~itself"),
        ("", b"", 422, "~empty payload"),
        ("key=%00", b"x", 422, "~NUL"),
        ("key=%FF", b"x", 422, "~UTF-8"),
        ("delay=soon", b"x", 422, "~not a duration"),
        ("topci=x", b"x", 400, "~topci"),
    ] {
        assert_matches_json(
            &json!(post_message(&instance, ADMIN_TOKEN, query, "", payload)),
            json!([status, {"error": {"message": expected_message}}]),
        );
    }
    let post_batch =
        |messages| json!(instance.call_api(ADMIN_TOKEN, "POST", "outboxes/web/batches", json!({"messages": messages})));
    assert_matches_json(
        &post_batch(json!([{"body": "a"}, {"body": "b", "topic": "other"}])),
        json!([422, {"error": {"fields": [{"field": "messages[1]"}]}}]),
    );
    assert_matches_json(
        &post_batch(json!(vec![json!({"body": "x", "delay": "1h"}); 3])),
        json!([202, {"repeated": false}]),
    );
    assert_matches_json(
        &post_batch(json!([{"body": "x"}])),
        json!([429, {"error": {"code": "outbox_full", "message": "~max_backlog"}}]),
    );
    wait_until(
        || instance.call_admin_api("GET", "outboxes", Value::Null),
        |page| matches_json(page, &json!({"items": [{"delayed": 3, "delivered": 0}]})),
    );
}

#[test]
fn send_accepts_payload_argument_or_file_with_bom_and_crlf() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    let instance = start_store_outbox(&mut broker, "", "");
    let topic = broker.name.clone();
    let id = instance.run_through_server(&["send", "web", "--key", "k", "--header", "a=b=c", "你好"]).assert_success();
    assert_matches_json(
        &broker.read_messages(&topic, 1)[0],
        json!({"body": "你好", "properties": {"a": "b=c", "mqwarden-id": id.trim()}}),
    );

    let lines = String::from_iter(
        (0..2500).map(|index| format!("{{\"key\": {}, \"body\": {{\"z\": {index}, \"a\": 1.0}}}}\r\n", index % 7)),
    );
    fs::write(instance.get_path("bad.jsonl"), format!("{lines}{{\"bdoy\": 1}}")).unwrap();
    instance
        .run_through_server(&["send", "web", "--file", "bad.jsonl"])
        .assert_failure(64, &["nothing was sent", "line 2501", "bdoy"]);
    fs::write(instance.get_path("good.jsonl"), format!("\u{feff}{lines}\r\n")).unwrap();
    let send_arguments = ["send", "web", "--file", "good.jsonl", "--idempotency-key", "import-1"];
    assert_eq!(
        [
            instance.run_cli(&send_arguments).assert_success(),
            instance.run_through_server(&send_arguments).assert_success()
        ],
        ["2,500 message(s) sent\n"; 2]
    );
    wait_until(
        || instance.call_admin_api("GET", "outboxes", Value::Null),
        |page| matches_json(page, &json!({"items": [{"delivered": 2501, "waiting": 0}]})),
    );
    assert_matches_json(&broker.read_messages(&topic, 2501)[0], json!({"key": "0", "body": "{\"z\": 0, \"a\": 1.0}"}));
}
