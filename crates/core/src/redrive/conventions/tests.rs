use bytes::Bytes;
use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::message::Text;

const KINDS: [BrokerKind; 3] = [BrokerKind::Kafka, BrokerKind::RocketMq, BrokerKind::RabbitMq];

fn build_message(headers: &[(&str, &[u8])]) -> Message {
    let headers = headers.iter().map(|(name, value)| Header::new(*name, Text(Bytes::copy_from_slice(value))));
    Message { headers: headers.collect(), timestamp: Some(2_000), ..Message::default() }
}

#[test]
fn application_headers_with_similar_names_are_kept() {
    let message = build_message(&[("x-original-url", b"/pay"), ("x-exception-policy", b"strict")]);
    for kind in KINDS {
        assert_eq!(restore_message(kind, message.clone()), message, "{kind:?}");
    }
}

#[test]
fn retry_topics_report_the_main_topic_and_the_last_exception() {
    let message = build_message(&[
        ("kafka_original-topic", b"orders"),
        ("kafka_exception-message", b"first"),
        ("retry_topic-attempts", &[0, 0, 0, 2]),
        ("kafka_original-topic", b"orders-retry-0"),
        ("kafka_exception-cause-fqcn", b"java.io.IOException"),
        ("kafka_exception-message", b"Listener failed; Listener method 'void run()' threw exception; disk full"),
        ("retry_topic-attempts", &[4]),
    ]);
    let failure = parse_failure(BrokerKind::Kafka, &message);
    assert_eq!(failure.origin.topic.as_deref(), Some("orders"));
    assert_eq!(failure.cause.format_text(), "java.io.IOException: disk full");
    assert_eq!(failure.attempts, Some(3));
}

#[test]
fn connect_headers_name_the_group_of_the_connector() {
    let message = build_message(&[
        ("__connect.errors.topic", b"orders"),
        ("__connect.errors.partition", b"2"),
        ("__connect.errors.offset", b"17"),
        ("__connect.errors.connector.name", b"s3"),
        ("__connect.errors.exception.class.name", b"DataException"),
    ]);
    let Failure { origin, cause, .. } = parse_failure(BrokerKind::Kafka, &message);
    let expected = Origin {
        topic: Some("orders".into()),
        partition: Some(2),
        offset: Some(17),
        group: Some("connect-s3".into()),
        ..Origin::default()
    };
    assert_eq!(origin, expected);
    assert_eq!(cause.format_text(), "DataException");
}

#[test]
fn rocketmq_dead_letter_needs_no_origin_message_id() {
    let message = build_message(&[("RETRY_TOPIC", b"orders"), ("RECONSUME_TIME", b"17")]);
    let failure = parse_failure(BrokerKind::RocketMq, &message);
    assert_eq!(failure.origin, Origin { topic: Some("orders".into()), ..Origin::default() });
    assert_eq!(failure.attempts, Some(17));
}

#[test]
fn expiry_in_a_delay_queue_is_not_the_origin() {
    let deaths = json!([
        {"queue": "orders.wait", "reason": "expired", "count": 3},
        {"queue": "orders", "reason": "rejected", "count": 3, "routing-keys": ["order.paid"], "time": 60},
    ]);
    let message = build_message(&[("x-death", deaths.to_string().as_bytes()), ("x-first-death-queue", b"delay")]);
    let failure = parse_failure(BrokerKind::RabbitMq, &message);
    assert_eq!(failure.origin.topic.as_deref(), Some("orders"));
    assert_eq!(failure.origin.routing_key.as_deref(), Some("order.paid"));
    assert_eq!(failure.attempts, Some(3));
    assert_eq!(failure.failed_at, Timestamp::from_second(60).ok());
}

proptest! {
    #![proptest_config(crate::testing::build_proptest_config())]

    #[test]
    fn spring_numbers_are_decoded_and_the_message_is_restored(
        prefix in prop::sample::select(&SPRING_PREFIXES[..]),
        partition in 0..i32::MAX,
        offset in 0..i64::MAX,
        timestamp in 0..i64::MAX,
    ) {
        let names = ["topic", "partition", "offset", "timestamp"].map(|name| format!("{prefix}original-{name}"));
        let message = build_message(&[
            ("trace", b"1"),
            (&names[0], b"orders"),
            (&names[1], &partition.to_be_bytes()),
            (&names[2], &offset.to_be_bytes()),
            (&names[3], &timestamp.to_be_bytes()),
        ]);
        let origin = parse_failure(BrokerKind::Kafka, &message).origin;
        prop_assert_eq!((origin.partition, origin.offset), (Some(partition), Some(offset)));
        let expected = Message { timestamp: Some(timestamp), ..build_message(&[("trace", b"1")]) };
        prop_assert_eq!(restore_message(BrokerKind::Kafka, message), expected);
    }

    #[test]
    fn restored_message_has_no_origin_whatever_its_headers_held(
        kind in prop::sample::select(&KINDS[..]),
        headers in prop::collection::vec(
            (
                "(kafka_dlt-|kafka_|x-)(original-(topic|partition|timestamp)|exception-(message|stacktrace))|x-death\
                 |x-first-death-queue|retry_topic-attempts|__connect\\.errors\\.(topic|offset)|RETRY_TOPIC|STORE_TIMESTAMP",
                prop_oneof![prop::collection::vec(any::<u8>(), 0..10), Just(b"[1, {\"time\": -1e99}]".to_vec())],
            ),
            0..8,
        ),
    ) {
        let message = build_message(&Vec::from_iter(headers.iter().map(|(name, value)| (&name[..], &value[..]))));
        prop_assert!(!parse_failure(kind, &message).cause.format_pattern().is_empty());
        prop_assert_eq!(parse_failure(kind, &restore_message(kind, message)).origin, Origin::default());
    }
}
