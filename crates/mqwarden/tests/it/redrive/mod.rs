//! `mqwarden dead` on the dead letters of brokers.

mod fixture;
mod kafka_topics;
mod listeners;
mod rabbitmq_queues;
mod rocketmq_topics;
mod server;
mod skipped;

use fixture::*;

use crate::support::*;

test_on_every_broker!(selected_dead_letters_are_retried_or_dropped_once);

fn selected_dead_letters_are_retried_or_dropped_once(broker: BrokerFixture) {
    let mut fixture = DeadLetterFixture::new(broker);
    let kind = fixture.broker.target.kind;
    let group = fixture.group.clone();
    fixture.create_dead_letters(5);
    let cause = match kind {
        "kafka" => "java.lang.IllegalStateException: order # has secret-detail",
        "rocketmq" => "retries exhausted",
        _ => "rejected",
    };
    let listing =
        fixture.wait_for_listing(&group, json!({"causes": [{"cause": cause, "count": 5, "origins": [group]}]}));
    assert_matches_json(&listing["items"][0], json!({"origin": group, "redrives": 0, "at": "~T"}));
    let overview = fixture.run_dead(&["list"]).assert_success();
    assert!(overview.lines().any(|line| line.contains(&fixture.source) && line.contains(" 5 ")), "{overview}");

    let plan = fixture.run_dead(&["retry", &group, "--all", "--dry-run"]).assert_success();
    assert_contains_all(&plan, &["Plan: retry 5 dead letter(s)", &fixture.source]);
    let result = fixture.run_dead(&["retry", &group, "--filter", "body.n = 1 OR body.n = 3"]).assert_success();
    assert_contains_all(&result, &["Plan: retry 2 dead letter(s)", "2 of 2 dead letter(s) retried"]);
    let expected_location = match kind {
        "kafka" => json!({"place": 2}),
        _ => json!({"tag": ROUTING_KEY}),
    };
    for (message, index) in fixture.read_redriven_messages(2).iter().zip([1, 3]) {
        let properties = json!({"trace": "t-1", "mqwarden-redrives": "1"});
        assert_matches_json(
            message,
            json!({"body": format_body(index), "key": format!("k{index}"), "properties": properties}),
        );
        assert_matches_json(message, expected_location.clone());
        let names = Vec::from_iter(message["properties"].as_object().unwrap().keys());
        assert!(
            !names.iter().any(|name| name.contains("death") || name.contains("dlt") || *name == "BCC"),
            "{names:?}"
        );
        assert_eq!(message["properties"]["RETRY_TOPIC"].as_str(), (kind == "rocketmq").then_some(&*group));
    }

    let selection =
        fixture.run_dead(&["list", &fixture.source, "--filter", "key = 'k2'", "--output", "json"]).parse_json();
    let [id] = &list_ids(&selection)[..] else { panic!("{selection}") };
    let shown = fixture.run_dead(&["show", &group, id]).parse_json();
    assert_matches_json(&shown, json!({"id": id, "message": {"body": format_body(2), "key": "k2"}}));
    assert_contains_all(&fixture.run_dead(&["drop", &group, id]).assert_success(), &["1 of 1 dead letter(s) dropped"]);
    fixture.run_dead(&["drop", &group, id]).assert_failure(64, &["only 0 of 1 id(s)"]);

    let cause_id = listing["causes"][0]["id"].as_str().unwrap();
    fixture.run_dead(&["retry", &fixture.source, "--cause", cause_id]).assert_success();
    assert_contains_all(
        &fixture.run_dead(&["retry", &group, "--all"]).assert_success(),
        &["Plan: retry 0 dead letter(s)"],
    );
    let bodies = Vec::from_iter(fixture.read_redriven_messages(4).into_iter().map(|message| message["body"].clone()));
    assert_eq!(bodies, [0, 1, 3, 4].map(format_body));
    assert_eq!(fixture.run_dead(&["list", &group]).assert_success(), "no dead letters\n");
    fixture.run_dead(&["list", &make_unique_name("missing")]).assert_failure(64, &["no such group"]);
}
