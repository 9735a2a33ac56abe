//! What has happened to a message after a group's commit passed it: a skip, or RocketMQ's retries.

use super::consumption::{Consumption, evaluate_consumption};
use crate::{
    dead_letter_source::ROCKETMQ_DEAD_LETTER_PREFIX,
    log::{LogPartition, LogRecord},
    message::Message,
    records::SkipRecord,
    snapshot::Group,
};

/// A RocketMQ message that has the id of a match.
#[derive(Clone, Debug)]
pub struct MessageCopy {
    pub topic: String,
    /// `None` for a delayed copy, which the broker copies into `topic` when it is due.
    pub position: Option<(LogPartition, i64)>,
    pub stored_at_ms: i64,
}

/// The skips and the copies that have the id of one match. A field is `None` if its lookup has failed.
pub struct MessageHistory {
    /// Newest first.
    pub skips: Option<Vec<SkipRecord>>,
    pub copies: Option<Vec<MessageCopy>>,
}

fn format_retry_topic(group: &Group) -> String {
    format!("%RETRY%{}", group.name)
}

fn format_dead_letter_topic(group: &Group) -> String {
    format!("{ROCKETMQ_DEAD_LETTER_PREFIX}{}", group.name)
}

/// Returns those of the retry topic and the dead-letter topic of `group` that have ever had a message.
pub fn list_failure_topics(group: &Group) -> Vec<String> {
    let Some(failures) = &group.failures else { return Vec::new() };
    let retry_topic = (failures.retry_count > 0).then(|| format_retry_topic(group));
    let dead_letter_topic = (failures.count_dead_letters() > 0).then(|| format_dead_letter_topic(group));
    retry_topic.into_iter().chain(dead_letter_topic).collect()
}

pub fn has_failures(group: &Group) -> bool {
    !list_failure_topics(group).is_empty()
}

fn is_commit_past(consumption: Consumption) -> bool {
    matches!(consumption, Consumption::Consumed | Consumption::Passed)
}

impl MessageHistory {
    /// `topic_id` is that of the topic from which `record` was read.
    pub fn evaluate_group(&self, group: &Group, topic_id: u32, record: &LogRecord) -> Consumption {
        let consumption = evaluate_consumption(group, topic_id, record);
        if !is_commit_past(consumption) {
            return consumption;
        }
        if self.copies.is_none() && has_failures(group) {
            return self.apply_skips(Consumption::Passed, group, record);
        }
        let Some(copy) = self.find_newest_copy(group, record) else {
            return self.apply_skips(consumption, group, record);
        };
        if copy.topic == format_dead_letter_topic(group) {
            return Consumption::Dead;
        }
        let Some((partition, offset)) = copy.position.clone() else { return Consumption::Retrying };
        let message = Message { topic: copy.topic.clone(), ..Message::default() };
        let retry_record = LogRecord { partition, offset, message };
        let consumption = evaluate_consumption(group, topic_id, &retry_record);
        if is_commit_past(consumption) {
            self.apply_skips(consumption, group, &retry_record)
        } else {
            Consumption::Retrying
        }
    }

    /// Returns the newest copy of `record` that is in, or delayed for, the retry or dead-letter topic of `group`.
    fn find_newest_copy(&self, group: &Group, record: &LogRecord) -> Option<&MessageCopy> {
        let copies = self.copies.as_deref().filter(|copies| !copies.is_empty())?;
        let position = Some((record.partition.clone(), record.offset));
        // A redrive to the origin topic keeps the id, so an older copy is that of an earlier message.
        let original = copies.iter().find(|copy| copy.topic == record.message.topic && copy.position == position);
        let min_stored_at_ms = original.map_or(i64::MIN, |copy| copy.stored_at_ms);
        let retry_topic = format_retry_topic(group);
        let dead_letter_topic = format_dead_letter_topic(group);
        let is_of_group = |copy: &&MessageCopy| copy.topic == retry_topic || copy.topic == dead_letter_topic;
        let candidates = copies.iter().filter(is_of_group).filter(|copy| copy.stored_at_ms >= min_stored_at_ms);
        // A retry can fail in the millisecond in which it was stored.
        candidates.max_by_key(|copy| (copy.stored_at_ms, copy.topic != retry_topic || copy.position.is_none()))
    }

    /// `consumption` is the state of `record` if `group` has not skipped it.
    fn apply_skips(&self, consumption: Consumption, group: &Group, record: &LogRecord) -> Consumption {
        let Some(skips) = &self.skips else { return Consumption::Passed };
        let is_skip_of_record = |skip: &&SkipRecord| {
            skip.group == group.name
                && *skip.topic == *record.message.topic
                && skip.partition == record.partition
                && skip.offset == record.offset
        };
        match skips.iter().find(is_skip_of_record) {
            Some(skip) if skip.is_dropped => Consumption::Dropped,
            Some(_) => Consumption::Skipped,
            None => consumption,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Consumption::*, *};
    use crate::snapshot::{Failures, OffsetDensity, Offsets, Partition, PartitionId, PartitionRole, Position};

    const RETRY_TOPIC: &str = "%RETRY%g";
    const DEAD_LETTER_TOPIC: &str = "%DLQ%g";

    fn build_log_partition() -> LogPartition {
        LogPartition { broker: Some("b".into()), index: 0 }
    }

    /// Evaluates offset 0 of topic `t` for the group `g`, whose commits in `t` and in `RETRY_TOPIC` are 1.
    fn evaluate_history(skips: Option<Vec<SkipRecord>>, copies: Option<Vec<MessageCopy>>) -> Consumption {
        let build_partition = |topic: &str, role| {
            let partition_id =
                PartitionId { topic: topic.into(), broker: Some("b".into()), index: Some(0), topic_id: 0 };
            let offsets = Offsets { committed: Some(1), start: 0, stable: 2, end: 2, density: OffsetDensity::Dense };
            Partition { partition_id: partition_id.into(), role, owner: None, position: Position::Offsets(offsets) }
        };
        let group = Group {
            name: "g".into(),
            partitions: vec![
                build_partition("t", PartitionRole::Main),
                build_partition(RETRY_TOPIC, PartitionRole::Retry),
            ],
            failures: Some(Failures { retry_count: 2, ..Failures::default() }),
            ..Group::default()
        };
        let message = Message { topic: "t".into(), ..Message::default() };
        let record = LogRecord { partition: build_log_partition(), offset: 0, message };
        MessageHistory { skips, copies }.evaluate_group(&group, 0, &record)
    }

    fn build_copy(topic: &str, offset: Option<i64>, stored_at_ms: i64) -> MessageCopy {
        let position = offset.map(|offset| (build_log_partition(), offset));
        MessageCopy { topic: topic.into(), position, stored_at_ms }
    }

    fn build_skip(topic: &str, is_dropped: bool) -> SkipRecord {
        SkipRecord { group: "g".into(), topic: topic.into(), partition: build_log_partition(), offset: 0, is_dropped }
    }

    #[test]
    fn newest_copy_determines_the_state() {
        for (copies, expected) in [
            (vec![], Consumed),
            (vec![build_copy("%DLQ%other", Some(0), 1)], Consumed),
            (vec![build_copy(RETRY_TOPIC, None, 1)], Retrying),
            (vec![build_copy(RETRY_TOPIC, None, 1), build_copy(RETRY_TOPIC, Some(0), 2)], Consumed),
            (vec![build_copy(RETRY_TOPIC, None, 2), build_copy(RETRY_TOPIC, Some(0), 2)], Retrying),
            (vec![build_copy(DEAD_LETTER_TOPIC, Some(0), 2), build_copy(RETRY_TOPIC, Some(0), 2)], Dead),
            (vec![build_copy(DEAD_LETTER_TOPIC, Some(0), 2), build_copy(RETRY_TOPIC, Some(1), 3)], Retrying),
            (vec![build_copy(DEAD_LETTER_TOPIC, Some(0), 2), build_copy("t", Some(0), 3)], Consumed),
        ] {
            assert_eq!(evaluate_history(Some(Vec::new()), Some(copies.clone())), expected, "{copies:?}");
        }
    }

    #[test]
    fn skip_applies_to_the_newest_copy() {
        let retried = vec![build_copy(RETRY_TOPIC, Some(0), 1)];
        for (skip, copies, expected) in [
            (build_skip("t", false), Vec::new(), Skipped),
            (build_skip("t", true), Vec::new(), Dropped),
            (build_skip("t", false), retried.clone(), Consumed),
            (build_skip(RETRY_TOPIC, true), retried, Dropped),
        ] {
            assert_eq!(evaluate_history(Some(vec![skip.clone()]), Some(copies)), expected, "{skip:?}");
        }
    }

    #[test]
    fn failed_lookup_never_yields_consumed() {
        assert_eq!(evaluate_history(None, Some(Vec::new())), Passed);
        assert_eq!(evaluate_history(Some(Vec::new()), None), Passed);
    }
}
