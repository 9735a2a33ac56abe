//! Whether a group has consumed a message, as far as its commit and its subscription show.

use serde::{Deserialize, Serialize};

use crate::{
    log::{LogPartition, LogRecord},
    snapshot::{Condition, Group, OffsetDensity, Partition, PartitionRole, Position, Tags},
};

/// The string forms are returned by the API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Consumption {
    /// The commit is past the message.
    Consumed,
    /// The commit is at or before the message.
    Waiting,
    /// A skip has moved the group past the message.
    Skipped,
    /// The message was skipped, and then dropped.
    Dropped,
    /// The RocketMQ group has yet to consume a copy of the message in its retry topic.
    Retrying,
    /// The newest copy of the message is in the RocketMQ group's dead-letter topic.
    Dead,
    /// The group's subscription excludes the message.
    Filtered,
    /// The commit is past the message, but it is not known whether the message was delivered.
    Passed,
    /// The group has no commit for the partition, or the commit is invalid or could not be read.
    Unknown,
}

/// Returns whether `group` subscribes to `topic`, or has a commit or an assignment on it.
pub fn is_reading_topic(group: &Group, topic: &str) -> bool {
    group.partitions.iter().any(|partition| *partition.partition_id.topic == *topic)
        || group.subscriptions.as_ref().is_some_and(|topics| topics.contains_key(topic))
}

/// Returns Java's `String.hashCode`, by which a RocketMQ subscription identifies a tag.
fn compute_tag_code(tag: &str) -> i64 {
    tag.encode_utf16().fold(0i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into())).into()
}

/// Returns whether a subscription to `tags` receives a message with `tag`.
pub fn matches_tags(tags: &Tags, tag: Option<&str>) -> bool {
    tags.as_ref().is_none_or(|codes| tag.is_some_and(|tag| codes.contains(&compute_tag_code(tag))))
}

/// Considers neither skips nor retries. `topic_id` is that of the topic from which `record` was read.
pub(super) fn evaluate_consumption(group: &Group, topic_id: u32, record: &LogRecord) -> Consumption {
    let topic = record.message.topic.as_str();
    let tag = record.message.tag.as_deref();
    let subscription = group.subscriptions.as_ref().and_then(|topics| topics.get(topic));
    if subscription.is_some_and(|tags| !matches_tags(tags, tag)) {
        return Consumption::Filtered;
    }
    let holds_record = |partition: &&Partition| {
        let partition_id = &partition.partition_id;
        *partition_id.topic == *topic
            && partition_id.topic_id == topic_id
            && LogPartition::from_partition_id(partition_id).as_ref() == Some(&record.partition)
    };
    let Some(partition) = group.partitions.iter().find(holds_record) else { return Consumption::Unknown };
    let committed = match partition.position {
        // A commit past the end is from a truncated or re-created log.
        Position::Offsets(offsets) if offsets.committed > Some(offsets.end) => None,
        Position::Offsets(offsets) => match offsets.density {
            OffsetDensity::DenseFrom(unfinished_offset) if unfinished_offset <= record.offset => {
                Some(unfinished_offset)
            }
            _ => offsets.committed,
        },
        Position::Unreadable { committed, .. } => committed,
        Position::Counter(_) => None,
    };
    let is_subscribed = subscription.is_some() || partition.role == PartitionRole::Retry;
    let has_unevaluated_filter = group
        .conditions
        .iter()
        .any(|condition| matches!(condition, Condition::SqlFilter | Condition::SubscriptionsDiffer { .. }));
    // A RocketMQ broker knows a group's tags only while the group is online.
    let has_unknown_tags = record.partition.broker.is_some() && tag.is_some() && !is_subscribed;
    match committed.map(|committed| committed > record.offset) {
        None => Consumption::Unknown,
        Some(true) if has_unevaluated_filter || has_unknown_tags => Consumption::Passed,
        Some(true) => Consumption::Consumed,
        Some(false) if group.subscriptions.is_some() && !is_subscribed => Consumption::Filtered,
        Some(false) => Consumption::Waiting,
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::{Consumption::*, *};
    use crate::{
        message::Message,
        snapshot::{Offsets, PartitionId},
    };

    /// Returns a group on a RocketMQ queue that ends at offset 10. `tags` is `None` if the group is offline.
    fn build_group(committed: Option<i64>, tags: Option<&[&str]>) -> Group {
        let partition_id = PartitionId { topic: "t".into(), broker: Some("b".into()), index: Some(0), topic_id: 0 };
        let offsets = Offsets { committed, start: 0, stable: 10, end: 10, density: OffsetDensity::Dense };
        let build_subscriptions = |tags: &[&str]| {
            let codes = (!tags.is_empty()).then(|| tags.iter().map(|tag| compute_tag_code(tag)).collect());
            BTreeMap::from([("t".into(), codes)])
        };
        Group {
            partitions: vec![Partition {
                partition_id: partition_id.into(),
                role: PartitionRole::Main,
                owner: None,
                position: Position::Offsets(offsets),
            }],
            subscriptions: tags.map(build_subscriptions),
            ..Group::default()
        }
    }

    #[test]
    fn only_a_known_commit_and_subscription_yield_consumed() {
        let record = LogRecord {
            partition: LogPartition { broker: Some("b".into()), index: 0 },
            offset: 5,
            message: Message { topic: "t".into(), tag: Some("paid".into()), ..Message::default() },
        };
        let with_sql_filter = Group { conditions: vec![Condition::SqlFilter], ..build_group(Some(6), Some(&[])) };
        let unsubscribed = Group { subscriptions: Some(BTreeMap::new()), ..build_group(Some(2), None) };
        let cases = [
            (build_group(Some(6), Some(&[])), Consumed),
            (build_group(Some(6), Some(&["new", "paid"])), Consumed),
            (build_group(Some(5), Some(&["paid"])), Waiting),
            (build_group(Some(5), None), Waiting),
            (build_group(Some(6), Some(&["new"])), Filtered),
            (unsubscribed, Filtered),
            (build_group(Some(6), None), Passed),
            (with_sql_filter, Passed),
            (build_group(None, Some(&[])), Unknown),
            (build_group(Some(11), Some(&[])), Unknown),
        ];
        for (group, expected) in cases {
            assert_eq!(evaluate_consumption(&group, 0, &record), expected, "{group:?}");
        }
        assert_eq!(evaluate_consumption(&build_group(Some(6), Some(&[])), 7, &record), Unknown);
    }
}
