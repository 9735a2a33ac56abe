use mqwarden_core::{message::HeaderType, records::SkipState};

use super::*;

/// Two members each hang in one partition. Only partition 0 is skipped.
fn assert_live_group_is_skipped(fixture: &mut SkipFixture, build_settings: fn(&str) -> Value) {
    fixture.broker.call("create", json!({"partitions": 2}));
    fixture.send_bodies(0, &["a"]);
    let headers = json!({"trace": "t-1", "empty": null});
    fixture.broker.call("send", json!({"body": "hang", "key": "order-1042", "headers": headers}));
    fixture.send_bodies(0, &["b"]);
    fixture.send_bodies(1, &["c", "hang", "d"]);
    for suffix in ["1", "2"] {
        fixture.start_consumer(suffix, json!({"settings": build_settings(suffix)}));
    }
    fixture.wait_for_commits(&[1, 1]);

    let peeked = fixture.run_group("peek", &["--output", "json"]).assert_success();
    let lines = Vec::from_iter(peeked.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert_eq!(lines.len(), 2, "{peeked}");
    let expected =
        json!({"partition": 0, "offset": 1, "key": "order-1042", "body": "hang", "properties": {"trace": "t-1"}});
    assert_matches_json(&lines[0], expected);
    fixture.run_group("skip", &["--execute"]).assert_failure(64, &["--partition 0 (offset 1)", "--partition 1"]);

    let command = fixture.wait_for_preview(&["--partition", "0"], &["from 1 to 2", "All members are removed"]);
    assert_eq!(fixture.read_commits(), [1, 1]);
    assert_contains_all(&run_arguments(&command).assert_success(), &["Skipped 1 message", "needs a restart"]);
    fixture.wait_for_processed(&["a", "b", "c"]);
    fixture.wait_for_commits(&[3, 1]);
    assert_contains_all(&run_arguments(&command).assert_success(), &["Already skipped"]);
    fixture.run_group("skip", &["--execute"]).assert_failure(69, &["already skipped"]);

    let (messages, audit_entries) = fixture.read_store();
    let [skipped] = &messages[..] else { panic!("{messages:?}") };
    assert_eq!((skipped.state, &skipped.message.payload[..]), (SkipState::Skipped, &b"hang"[..]));
    assert_eq!(skipped.message.timestamp, lines[0]["timestamp"].as_i64());
    assert!(skipped.message.headers.iter().any(|header| header.value_type == HeaderType::Null), "{skipped:?}");
    assert!(skipped.cluster.starts_with("kafka@"), "{skipped:?}");
    assert_eq!(audit_entries.len(), 1);
    assert_contains_all(&audit_entries[0].detail, &["partition 0: offset 1 to 2"]);
}

#[test]
fn live_group_is_skipped_once_and_rewound() {
    let mut fixture = SkipFixture::connect("kafka");
    assert_live_group_is_skipped(&mut fixture, |_| json!({}));

    assert_eq!(fixture.run_group("rewind", &["--to", "0s", "-o", "json"]).parse_json()["changes"], json!([]));
    let plan = fixture.run_group("rewind", &["--to", "1h", "-o", "json"]).parse_json();
    assert_matches_json(&plan, json!({"repeat_count": 4, "changes": [{"from": 3, "to": 0}, {"from": 1, "to": 0}]}));
    assert_eq!(fixture.read_commits(), [3, 1]);
    let count_repeats = || fixture.read_processed().iter().filter(|body| *body == "a").count();
    let previous_count = count_repeats();
    fixture.run_group("rewind", &["--to", "1h", "--execute"]).assert_success();
    wait_until(count_repeats, |count| *count > previous_count);
    assert_contains_all(&fixture.read_store().1[0].detail, &["partition 0: offset 3 to 0"]);
}

#[test]
#[ignore = "repeats the default test with other members"]
fn static_members_are_removed() {
    assert_live_group_is_skipped(&mut SkipFixture::connect("kafka"), |suffix| json!({"group.instance.id": suffix}));
}

#[test]
#[ignore = "starts a client of its own"]
fn markers_are_passed_and_a_moved_group_is_refused() {
    let mut fixture = SkipFixture::connect("kafka");
    fixture.broker.create_topic(&fixture.broker.name.clone());
    let settings = json!({"transactional.id": fixture.broker.name});
    // The offsets are: 0 committed, 1 marker, 2 aborted, 3 marker, 4 to 253 committed, 254 marker.
    for (body, count, operation) in [("first", 1, "finish"), ("aborted", 1, "abort"), ("m#", 250, "finish")] {
        fixture.broker.call("begin", json!({"settings": settings}));
        fixture.broker.call("send", json!({"body": body, "count": count, "settings": settings}));
        fixture.broker.call(operation, json!({"settings": settings}));
    }
    fixture.broker.commit_offsets(&[0]);
    let stale_command = fixture.wait_for_preview(&[], &["from 0 to 1"]);
    fixture.broker.commit_offsets(&[1]);
    run_arguments(&stale_command).assert_failure(69, &["has moved", "is 1, expected 0"]);
    assert_eq!(fixture.read_stored_bodies(), [""; 0]);

    assert_matches_json(&fixture.run_group("peek", &[]).parse_json(), json!({"offset": 4, "body": "m0"}));
    run_arguments(&fixture.wait_for_preview(&[], &["from 1 to 5"])).assert_success();
    fixture.run_group("skip", &["--through", "999"]).assert_failure(64, &["999 is not waiting"]);
    run_arguments(&fixture.wait_for_preview(&["--through", "253"], &["249 message(s)"])).assert_success();
    assert_eq!(fixture.read_stored_bodies(), Vec::from_iter((0..250).map(|index| format!("m{index}"))));
    assert_eq!(fixture.read_commits(), [254]);
    assert_eq!(fixture.run_group("peek", &[]).assert_success(), "");
    fixture.run_group("skip", &[]).assert_failure(64, &["no message"]);
}

mod current {
    use super::*;

    #[test]
    #[ignore = "repeats the default test with other members"]
    fn members_of_the_consumer_protocol_are_removed() {
        let mut fixture = SkipFixture::connect("kafka");
        assert_live_group_is_skipped(&mut fixture, |_| json!({"group.protocol": "consumer"}));
        fixture.reset();
        assert_live_group_is_skipped(&mut fixture, |id| json!({"group.protocol": "consumer", "group.instance.id": id}));
    }
}
