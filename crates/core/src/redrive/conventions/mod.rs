//! Reads the headers that spring-kafka, Kafka Connect, RocketMQ, RabbitMQ and spring-amqp add to a dead letter.

use jiff::Timestamp;
use serde_json::Value;

use super::Cause;
use crate::{
    message::{Header, HeaderType, Message},
    snapshot::BrokerKind,
};

/// How often the message has been redriven.
pub const REDRIVE_COUNT_HEADER: &str = "mqwarden-redrives";
/// On RabbitMQ, the redrive that published the message. That redrive never takes it again.
pub const REDRIVE_ID_HEADER: &str = "mqwarden-redrive-id";
/// On RabbitMQ, the queue to which the message was redriven. spring-amqp records only the exchange and the routing key.
pub const ORIGIN_QUEUE_HEADER: &str = "mqwarden-redrive-queue";

/// The prefixes of spring-kafka's recoverer, of its retry topics, and of Spring Cloud Stream.
const SPRING_PREFIXES: [&str; 3] = ["kafka_dlt-", "kafka_", "x-"];
const CONNECT_PREFIX: &str = "__connect.errors.";
/// The prefixes of the headers that describe a failure. A consumer would count them towards its attempt limit, or
/// report them as the origin of a later failure. Applications also use `x-original-`, so those names are listed in full.
const KAFKA_FAILURE_PREFIXES: [&str; 15] = [
    "kafka_dlt-",
    "kafka_original-",
    "kafka_exception-",
    "kafka_key-exception-",
    "kafka_deliveryAttempt",
    "retry_topic-",
    "springDeserializerException",
    "x-original-topic",
    "x-original-partition",
    "x-original-offset",
    "x-original-timestamp",
    "x-exception-fqcn",
    "x-exception-message",
    "x-exception-stacktrace",
    CONNECT_PREFIX,
];
const RABBITMQ_FAILURE_PREFIXES: [&str; 7] = [
    "x-death",
    "x-first-death-",
    "x-last-death-",
    "x-original-exchange",
    "x-original-routingKey",
    "x-exception-message",
    "x-exception-stacktrace",
];
const ROCKETMQ_FAILURE_PREFIXES: [&str; 4] = ["RETRY_TOPIC", "ORIGIN_MESSAGE_ID", "RECONSUME_TIME", "STORE_TIMESTAMP"];

/// Where a consumer failed to process a message.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Origin {
    /// The topic, or the RabbitMQ queue without its vhost.
    pub topic: Option<String>,
    pub partition: Option<i32>,
    pub offset: Option<i64>,
    /// The Kafka or RocketMQ group.
    pub group: Option<String>,
    /// RocketMQ's id of the message in `topic`.
    pub message_id: Option<String>,
    /// The RabbitMQ exchange to which the message was first published, with `routing_key`.
    pub exchange: Option<String>,
    pub routing_key: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Failure {
    pub origin: Origin,
    pub cause: Cause,
    pub attempts: Option<u32>,
    pub failed_at: Option<Timestamp>,
}

fn iter_values<'a>(message: &'a Message, prefix: &str, name: &str) -> impl DoubleEndedIterator<Item = &'a [u8]> {
    let is_match =
        move |header: &&Header| header.name.strip_prefix(prefix) == Some(name) && header.value_type != HeaderType::Null;
    message.headers.iter().filter(is_match).map(|header| &header.value.0[..])
}

fn decode_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Decodes a big-endian integer of up to eight bytes, as Java's `ByteBuffer` and `BigInteger` write it.
fn decode_integer<T: TryFrom<i64>>(bytes: &[u8]) -> Option<T> {
    let (first, others) = bytes.split_first().filter(|_| bytes.len() <= 8)?;
    let value = others.iter().fold(i64::from(*first as i8), |value, byte| value << 8 | i64::from(*byte));
    value.try_into().ok().filter(|_| value >= 0)
}

/// Returns the last value of the header `name`.
pub fn find_text_header(message: &Message, name: &str) -> Option<String> {
    iter_values(message, "", name).next_back().map(decode_text)
}

pub fn get_redrive_count(message: &Message) -> u32 {
    find_text_header(message, REDRIVE_COUNT_HEADER).and_then(|count| count.parse().ok()).unwrap_or(0)
}

/// Parses the headers of `message`, which is in a dead-letter topic or queue of a `kind` broker.
pub fn parse_failure(kind: BrokerKind, message: &Message) -> Failure {
    match kind {
        BrokerKind::Kafka => {
            let failure = parse_spring_kafka_failure(message).unwrap_or_else(|| parse_connect_failure(message));
            Failure { failed_at: message.timestamp.and_then(|time| Timestamp::from_millisecond(time).ok()), ..failure }
        }
        BrokerKind::RocketMq => parse_rocketmq_failure(message),
        BrokerKind::RabbitMq => parse_rabbitmq_failure(message),
        BrokerKind::Outbox => Failure::default(),
    }
}

/// Each retry topic can append these headers, so the first value describes the origin, and the last one the failure.
fn find_spring_values<'a>(message: &'a Message, name: &str) -> Option<(&'a [u8], &'a [u8])> {
    SPRING_PREFIXES.iter().find_map(|prefix| {
        let mut values = iter_values(message, prefix, name);
        let first = values.next()?;
        Some((first, values.next_back().unwrap_or(first)))
    })
}

/// Removes the text of the exception in which a Spring container wraps the listener's.
fn strip_listener_prefix(exception_message: &str) -> &str {
    let suffix = exception_message.strip_prefix("Listener failed; ").unwrap_or(exception_message);
    suffix.split_once("' threw exception; ").map_or(suffix, |(_, suffix)| suffix)
}

fn parse_spring_kafka_failure(message: &Message) -> Option<Failure> {
    let find_first = |name| find_spring_values(message, name).map(|(first, _)| first);
    let find_last = |name| find_spring_values(message, name).map(|(_, last)| decode_text(last));
    let origin = Origin {
        topic: Some(decode_text(find_first("original-topic")?)),
        partition: find_first("original-partition").and_then(decode_integer),
        offset: find_first("original-offset").and_then(decode_integer),
        group: find_first("original-consumer-group").map(decode_text),
        ..Origin::default()
    };
    let class = ["exception-cause-fqcn", "exception-fqcn", "key-exception-fqcn"].into_iter().find_map(find_last);
    let exception_message = ["exception-message", "key-exception-message"].into_iter().find_map(find_last);
    let find_count = |name| iter_values(message, "", name).next_back().and_then(decode_integer::<u32>);
    // A retry topic's header holds the number of the next attempt.
    let attempts = find_count("retry_topic-attempts").map(|next_attempt| next_attempt.saturating_sub(1));
    Some(Failure {
        origin,
        cause: Cause::new(&class.unwrap_or_default(), strip_listener_prefix(&exception_message.unwrap_or_default())),
        attempts: attempts.or_else(|| find_count("kafka_deliveryAttempt")),
        failed_at: None,
    })
}

fn parse_connect_failure(message: &Message) -> Failure {
    let find_value = |name| iter_values(message, CONNECT_PREFIX, name).next_back().map(decode_text);
    let origin = Origin {
        topic: find_value("topic"),
        partition: find_value("partition").and_then(|text| text.parse().ok()).filter(|partition| *partition >= 0),
        offset: find_value("offset").and_then(|text| text.parse().ok()),
        group: find_value("connector.name").map(|connector| format!("connect-{connector}")),
        ..Origin::default()
    };
    let class = find_value("exception.class.name").unwrap_or_default();
    Failure {
        origin,
        cause: Cause::new(&class, &find_value("exception.message").unwrap_or_default()),
        ..Failure::default()
    }
}

/// RocketMQ records no exception. The group is in the name of the topic, and so is not set here.
fn parse_rocketmq_failure(message: &Message) -> Failure {
    let find_value = |name| find_text_header(message, name);
    let stored_at = find_value("STORE_TIMESTAMP").and_then(|text| text.parse().ok());
    Failure {
        origin: Origin {
            topic: find_value("RETRY_TOPIC"),
            message_id: find_value("ORIGIN_MESSAGE_ID"),
            ..Origin::default()
        },
        cause: Cause::new("retries exhausted", ""),
        attempts: find_value("RECONSUME_TIME").and_then(|text| text.parse().ok()).filter(|count| *count > 0),
        failed_at: stored_at.and_then(|time| Timestamp::from_millisecond(time).ok()),
    }
}

fn parse_rabbitmq_failure(message: &Message) -> Failure {
    let find_value = |name| find_text_header(message, name);
    let deaths = iter_values(message, "", "x-death").next_back().and_then(|json| serde_json::from_slice(json).ok());
    let deaths: Vec<Value> = deaths.unwrap_or_default();
    // The newest entry is first. An expiry is usually that of a delay queue before or after the consumer's queue.
    let consumer_death = deaths.iter().find(|death| death["reason"] != "expired");
    if let Some(exception_message) = find_value("x-exception-message") {
        let consumer_queue = consumer_death.and_then(|death| death["queue"].as_str()).map(str::to_owned);
        let origin = Origin {
            topic: consumer_queue.or_else(|| find_value(ORIGIN_QUEUE_HEADER)),
            exchange: find_value("x-original-exchange"),
            routing_key: find_value("x-original-routingKey"),
            ..Origin::default()
        };
        let class = find_value("x-exception-stacktrace").and_then(|trace| find_cause_class(&trace));
        let cause = Cause::new(&class.unwrap_or_default(), &exception_message);
        return Failure { origin, cause, ..Failure::default() };
    }
    let death = consumer_death.or(deaths.first()).unwrap_or(&Value::Null);
    let get_text = |value: &Value| value.as_str().map(str::to_owned);
    let queue = get_text(&death["queue"]).or_else(|| find_value("x-first-death-queue"));
    let reason = get_text(&death["reason"]).or_else(|| find_value("x-first-death-reason"));
    Failure {
        origin: Origin {
            topic: queue.or_else(|| find_value(ORIGIN_QUEUE_HEADER)),
            exchange: get_text(&death["exchange"]).or_else(|| find_value("x-first-death-exchange")),
            routing_key: get_text(&death["routing-keys"][0]),
            ..Origin::default()
        },
        cause: Cause::new(&reason.unwrap_or_default(), ""),
        attempts: death["count"].as_u64().and_then(|count| count.try_into().ok()),
        failed_at: death["time"].as_i64().and_then(|seconds| Timestamp::from_second(seconds).ok()),
    }
}

/// Returns the class of the first cause in a Java stack trace, or else that of the exception itself.
fn find_cause_class(stack_trace: &str) -> Option<String> {
    let line = stack_trace.lines().find_map(|line| line.strip_prefix("Caused by: ")).or(stack_trace.lines().next())?;
    let class = line.split(':').next()?.trim();
    let is_class_character = |character: char| character.is_ascii_alphanumeric() || "._$".contains(character);
    class.chars().all(is_class_character).then(|| class.to_owned())
}

/// Returns the dead letter `message` as it was before its consumer failed: without the headers that describe the
/// failure, and with its first timestamp.
pub fn restore_message(kind: BrokerKind, mut message: Message) -> Message {
    let failure_prefixes: &[&str] = match kind {
        BrokerKind::Kafka => {
            let timestamp =
                find_spring_values(&message, "original-timestamp").and_then(|(first, _)| decode_integer(first));
            message.timestamp = timestamp.or(message.timestamp);
            &KAFKA_FAILURE_PREFIXES
        }
        BrokerKind::RocketMq => &ROCKETMQ_FAILURE_PREFIXES,
        BrokerKind::RabbitMq => &RABBITMQ_FAILURE_PREFIXES,
        BrokerKind::Outbox => &[],
    };
    message.headers.retain(|header| !failure_prefixes.iter().any(|prefix| header.name.starts_with(prefix)));
    message
}

#[cfg(test)]
mod tests;
