//! Recognizes dead-letter topics by their names.

use crate::{glob::Glob, snapshot::BrokerKind};

pub const ROCKETMQ_DEAD_LETTER_PREFIX: &str = "%DLQ%";
/// spring-kafka appends `.DLT` or `-dlt`. Kafka Connect has no default name, and the others are customary.
const KAFKA_MARKERS: [&str; 6] = ["dlt", "dlq", "deadletter", "dead-letter", "dead_letter", "dead.letter"];
const KAFKA_SEPARATORS: [char; 3] = ['.', '-', '_'];
/// The internal topics of a Kafka Streams application start with its id, which may contain a marker.
const STREAMS_SUFFIXES: [&str; 2] = ["-changelog", "-repartition"];

/// What the name of a dead-letter topic says about the origin of its messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeadLetterOrigin<'a> {
    /// The RocketMQ group that failed to process them.
    Group(&'a str),
    /// The Kafka topic, or the name of a connector. A message's headers take precedence.
    Topic(&'a str),
    Unknown,
}

/// Returns the origin of `topic`, or `None` if its name follows no convention for dead-letter topics on `kind`.
pub fn parse_dead_letter_topic(kind: BrokerKind, topic: &str) -> Option<DeadLetterOrigin<'_>> {
    match kind {
        BrokerKind::RocketMq => topic
            .strip_prefix(ROCKETMQ_DEAD_LETTER_PREFIX)
            .filter(|group| !group.is_empty())
            .map(DeadLetterOrigin::Group),
        BrokerKind::Kafka => parse_kafka_topic(topic),
        BrokerKind::RabbitMq | BrokerKind::Outbox => None,
    }
}

/// Returns whether `topic` follows a convention, or matches one of the `patterns` of the rules' `dead_letter_topics`.
pub fn is_dead_letter_topic(kind: BrokerKind, topic: &str, patterns: &[Glob]) -> bool {
    parse_dead_letter_topic(kind, topic).is_some() || patterns.iter().any(|pattern| pattern.matches(topic))
}

fn parse_kafka_topic(topic: &str) -> Option<DeadLetterOrigin<'_>> {
    if topic.starts_with("__") || STREAMS_SUFFIXES.iter().any(|suffix| topic.ends_with(suffix)) {
        return None;
    }
    if KAFKA_MARKERS.iter().any(|marker| topic.eq_ignore_ascii_case(marker)) {
        return Some(DeadLetterOrigin::Unknown);
    }
    let strip_suffix = |marker: &&str| {
        let (origin, suffix) = topic.split_at_checked(topic.len().checked_sub(marker.len())?)?;
        origin.strip_suffix(KAFKA_SEPARATORS).filter(|_| suffix.eq_ignore_ascii_case(marker))
    };
    // `dlt` is not a customary prefix, and abbreviates other terms there, such as Delta Live Tables.
    let strip_prefix = |marker: &&str| {
        let (prefix, origin) = topic.split_at_checked(marker.len())?;
        origin.strip_prefix(KAFKA_SEPARATORS).filter(|_| *marker != "dlt" && prefix.eq_ignore_ascii_case(marker))
    };
    let origin = KAFKA_MARKERS.iter().find_map(strip_suffix).or_else(|| KAFKA_MARKERS.iter().find_map(strip_prefix))?;
    Some(if origin.is_empty() { DeadLetterOrigin::Unknown } else { DeadLetterOrigin::Topic(origin) })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{DeadLetterOrigin::*, *};

    #[test]
    fn only_conventional_names_are_recognized() {
        for (kind, topic, expected) in [
            (BrokerKind::RocketMq, "%DLQ%ns%billing", Some(Group("ns%billing"))),
            (BrokerKind::RocketMq, "%RETRY%billing", None),
            (BrokerKind::RocketMq, "orders-dlt", None),
            (BrokerKind::Kafka, "orders.DLT", Some(Topic("orders"))),
            (BrokerKind::Kafka, "dlq-gcs-sink", Some(Topic("gcs-sink"))),
            (BrokerKind::Kafka, "orders_dead_letter", Some(Topic("orders"))),
            (BrokerKind::Kafka, "DLQ", Some(Unknown)),
            (BrokerKind::Kafka, "humboldlt", None),
            (BrokerKind::Kafka, "dlt-events", None),
            (BrokerKind::Kafka, "dlq-replayer-counts-changelog", None),
            (BrokerKind::RabbitMq, "orders.dlq", None),
        ] {
            assert_eq!(parse_dead_letter_topic(kind, topic), expected, "{topic}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::build_proptest_config())]

        #[test]
        fn origin_of_a_spring_topic_is_recovered(origin in "[a-z订][a-z订._-]{0,12}", suffix in "\\.DLT|-dlt") {
            let topic = format!("{origin}{suffix}");
            prop_assert_eq!(parse_dead_letter_topic(BrokerKind::Kafka, &topic), Some(Topic(&origin)));
        }
    }
}
