use super::*;

#[test]
fn rejected_messages_alert_the_work_queue_team_until_the_queue_is_empty() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    let chat = MockDingTalk::start();
    let name = broker.name.clone();
    // No rule matches this name, so the recipient can come only from the rule of the work queue.
    let queue = make_unique_name("errors");
    broker.call("create", json!({"topic": queue}));
    broker.call("create", json!({"arguments": {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}}));
    broker.call("consume", json!({"fails": true, "rejects": true}));
    let instance = InstanceFixture::start_new(&format_config(&broker, &chat, "").replace("\"5s\"", "\"1h\""));
    wait_for_source(&instance, &queue, json!({"kind": "queue", "pending": 0, "groups": [name]}));

    broker.call("send", json!({"count": 3}));
    assert_contains_all(&chat.wait_for_messages("new dead letter(s)", 1)[0], &[&queue, &format!("Groups: {name}")]);
    wait_for_source(&instance, &queue, json!({"pending": 3, "recent": 3}));
    broker.call("consume", json!({"id": queue, "topic": queue}));
    chat.wait_for_messages("[Resolved]", 1);
    assert_eq!(chat.find_messages("").len(), 2, "{:?}", chat.find_messages(""));
}
