//! The flags of `send`, typed headers, and the memory limit for request bodies.

use std::{fs, io::Write, net::TcpStream};

use super::{
    http::{post_message, start_store_outbox},
    *,
};

#[test]
fn flags_of_send_override_line_and_null_header_reaches_tail() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    let instance = start_store_outbox(&mut broker, "", "");
    let topic = broker.name.clone();
    let line = json!({
        "topic": "elsewhere", "key": "line", "tag": "line", "content_type": "text/line", "deliver_at": "2999-01-01T00:00:00Z",
        "properties": {"both": "line", "number": 5, "nothing": null}, "body": "x",
    });
    fs::write(instance.get_path("lines.jsonl"), line.to_string()).unwrap();
    let flags = "--key flag --tag flag --content-type text/flag --delay 1s --header both=flag --header added=flag";
    let mut send = instance.build_command(&["send", "web", "--file", "lines.jsonl", "--topic", &topic]);
    run_command(send.args(flags.split(' '))).assert_success();
    let expected_headers = json!({"both": "flag", "added": "flag", "number": "5", "content-type": "text/flag"});
    assert_matches_json(
        &broker.read_messages(&topic, 1)[0],
        json!({"key": "flag", "tag": "flag", "properties": expected_headers}),
    );
    let printed =
        instance.run_cli(&["tail", "--topic", &topic, "--cluster", "trade", "--config", "mqwarden.toml"]).parse_json();
    assert_matches_json(&printed, json!({"properties": {"both": "flag", "nothing": null}}));
}

#[test]
fn header_types_survive_table_and_retry_queue() {
    let mut fixture =
        OutboxFixture::start(BrokerFixture::connect_shared("rabbitmq"), get_lab().postgres, "attempts = 1");
    let topic = format!("{}-new", fixture.name);
    let headers = json!({"array": [1, "x"], "boolean": true, "integer": 2, "object": {"k": 1.5}, "text": "2"});
    let line = json!({"topic": topic, "headers": headers, "body": "x"});
    fs::write(fixture.instance.get_path("lines.jsonl"), line.to_string()).unwrap();
    fixture.instance.run_cli(&["send", "shop", "--file", "lines.jsonl"]).assert_success();
    fixture.wait_for_status(json!({"dead": 1}));
    fixture.broker.create_topic(&topic);
    fixture.instance.run_cli(&["dead", "retry", "shop", "--all"]).assert_success();
    fixture.wait_for_status(json!({"delivered": 1}));
    let request = json!({"count": 1, "ackmode": "ack_requeue_false", "encoding": "auto"});
    let path = format!("queues/%2F/{topic}/get");
    let messages = mqwarden_lab::rabbitmq::call_management_api(get_lab().management, "POST", &path, request).unwrap();
    assert_matches_json(&messages[0]["properties"]["headers"], headers);
    let timestamp = messages[0]["properties"]["timestamp"].as_i64().unwrap();
    assert!((jiff::Timestamp::now().as_second() - timestamp).abs() < 600, "{timestamp}");
}

#[test]
fn in_flight_request_bodies_count_against_memory_limit() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    let instance = start_store_outbox(&mut broker, "", "max_message_size = \"16MiB\"");
    let start_upload = |_| {
        let mut connection = TcpStream::connect(("127.0.0.1", instance.port)).unwrap();
        let request_head = format!(
            "POST /api/v1/outboxes/web/batches HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {ADMIN_TOKEN}\r\n\
             Content-Length: {}\r\nExpect: 100-continue\r\n\r\n",
            20 << 20
        );
        connection.write_all(request_head.as_bytes()).unwrap();
        connection.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        let mut status_line = String::new();
        std::io::BufRead::read_line(&mut std::io::BufReader::new(&connection), &mut status_line).unwrap();
        (status_line.split(' ').nth(1).unwrap().to_owned(), connection)
    };
    // The server responds with 100 Continue when it starts to read a body.
    let (statuses, connections): (Vec<_>, Vec<_>) = (0..4).map(start_upload).unzip();
    assert_eq!(statuses, ["100", "100", "100", "429"]);
    assert_eq!(post_message(&instance, ADMIN_TOKEN, "", "", b"small").0, 202);
    drop(connections);
    assert_eq!(post_message(&instance, ADMIN_TOKEN, "", "", &vec![b'x'; 8 << 20]).0, 202);
}
