use super::*;

#[test]
fn index_is_used_where_it_is_complete_and_queues_are_read_otherwise() {
    let mut broker = BrokerFixture::connect_shared("rocketmq");
    let group = broker.name.clone();
    broker.create_topic(&group);
    broker.call("consume", json!({"tags": "paid"}));
    broker.wait_for_group(json!({"consumers": 1}));
    broker.call("send", json!({"partition": 1, "count": 70, "key": "bulk", "body": r#"{"order": #}"#}));
    broker.call("send", json!({"key": "order-1042 user-7", "tag": "created"}));
    let ids = broker.call("send", json!({"key": "order-1042", "tag": "paid"}));
    let offline_group = commit_new_group(&mut broker, &[1, 5]);

    let expected = json!({"complete": false, "messages": [
        {"broker": "broker-a", "offset": 0, "groups": {&group: "filtered", &offline_group: "passed"}},
        {"offset": 1, "groups": {&group: "consumed", &offline_group: "waiting"}},
    ]});
    let result =
        wait_until(|| find_messages(&broker, &["--key", "order-1042"]), |result| matches_json(result, &expected));
    assert_summary_contains(&result, &["Read 0 message(s)", "index returned 2 match(es)", "--all-partitions"]);
    let result = find_messages(&broker, &["--id", ids[0].as_str().unwrap(), "--since", "1h"]);
    assert_eq!(list_found_positions(&result), [(0, 1)]);
    assert_summary_contains(&result, &["Read 0 message(s)"]);
    let result = find_messages(&broker, &["--key", "user-7", "--all-partitions"]);
    assert_matches_json(&result, json!({"complete": true, "messages": [{"offset": 0}]}));

    let result = find_messages(&broker, &["--key", "bulk"]);
    assert_eq!(list_found_positions(&result), Vec::from_iter((0..70).map(|offset| (1, offset))));
    assert_summary_contains(&result, &["reached a limit", "Read 72 message(s)"]);
    let result = find_messages(&broker, &["--key", "absent"]);
    assert_summary_contains(&result, &["index has no match", "Read 72 message(s)"]);
    let result = find_messages(&broker, &["--filter", "body.order = 4"]);
    assert_matches_json(&result["messages"], json!([{"offset": 4, "groups": {&offline_group: "consumed"}}]));

    // The time range refers to the store time, and the broker shares this host's clock.
    let boundary = jiff::Timestamp::now().to_string();
    wait_until(
        || find_messages(&broker, &["--key", "bulk", "--since", &boundary])["messages"].take(),
        |found| *found == json!([]),
    );
    broker.call("send", json!({"partition": 1, "key": "order-1042"}));
    wait_until(|| list_tail_positions(&broker, &["--since", &boundary]), |positions| *positions == [(1, 70)]);
    let list_in_range = |flag| list_found_positions(&find_messages(&broker, &["--key", "order-1042", flag, &boundary]));
    assert_eq!(list_in_range("--since"), [(1, 70)]);
    assert_eq!(list_in_range("--until"), [(0, 0), (0, 1)]);
    assert_eq!(list_tail_positions(&broker, &["--partition", "broker-a:1", "--offset", "69"]), [(1, 69), (1, 70)]);

    assert_skip_is_reported(&mut broker, "order-1042 user-7");

    broker.call("create", json!({"partitions": 3, "perm": 2}));
    let output =
        wait_until(|| run_on_topic(&broker, "find", &["--key", "bulk"]), |output| output.stderr.contains("lacks read"));
    output.assert_failure(69, &["broker-a:0, broker-a:1 could not be read", "mqadmin updateTopicPerm"]);
}

#[test]
fn failed_message_is_retrying_or_dead() {
    let mut broker = BrokerFixture::connect_shared("rocketmq");
    for (max_retry_count, expected_state) in [(16, "retrying"), (0, "dead")] {
        broker.generate_name();
        let group = broker.name.clone();
        broker.create_topic(&group);
        broker.call("consume", json!({"fails": true, "retries": max_retry_count}));
        broker.wait_for_group(json!({"consumers": 1}));
        broker.call("send", json!({"key": "order-1042"}));
        let expected = json!({"messages": [{"groups": {&group: expected_state}}]});
        wait_until(|| find_messages(&broker, &["--key", "order-1042"]), |result| matches_json(result, &expected));
        broker.call("close", json!({}));
    }
}
