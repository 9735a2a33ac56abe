//! Decides whether a RabbitMQ queue without consumers is a work queue, a delay queue or a dead-letter queue.
//!
//! The scanner's hint comes from counters that a broker restart resets, so the last inferred role is stored.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    rules::{MatchedRules, QueueRole},
    snapshot::{Condition, Failures, Group, PartitionRole, Position},
};

/// A queue's counters and its depth are sampled separately, so a role that lasted less than this may be sampling skew.
const MIN_ROLE_DURATION: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct InferredRole {
    role: QueueRole,
    /// The observed time for which `role` has been inferred without interruption.
    duration: Duration,
}

pub(super) struct RoleContext<'a> {
    pub matched_rules: &'a MatchedRules<'a>,
    /// A consumer or an acknowledgement was observed in a recent scan.
    pub was_consumed: bool,
    pub elapsed: Duration,
}

/// Replaces the scanner's hint in `group.conditions` with the condition for the queue's role, and updates `stored`.
pub(super) fn resolve_role(group: &mut Group, stored: &mut Option<InferredRole>, context: &RoleContext) {
    let hint = group.conditions.iter().position(is_role_hint).map(|index| group.conditions.remove(index));
    let Some(depth) = get_depth(group) else { return };
    if group.consumer_count > Some(0) {
        *stored = None;
        return;
    }

    let previous_role = stored.filter(|stored| stored.duration >= MIN_ROLE_DURATION).map(|stored| stored.role);
    let inferred_role = infer_role(hint.as_ref(), previous_role, context.was_consumed);
    *stored = inferred_role.map(|role| {
        let unchanged = stored.filter(|stored| stored.role == role);
        InferredRole { role, duration: unchanged.map_or(Duration::ZERO, |stored| stored.duration + context.elapsed) }
    });

    let limits_dead_letters = context.matched_rules.get_setting(|rule| rule.max_new_dead_letters).is_some();
    let condition = match context.matched_rules.get_queue_role().or(inferred_role) {
        Some(QueueRole::Delay) => Some(Condition::DelayQueue),
        Some(QueueRole::DeadLetter) => Some(Condition::DeadLetterQueue { is_certain: true }),
        Some(QueueRole::Work) => (inferred_role == Some(QueueRole::Work)).then_some(Condition::DelayQueueTarget),
        None => match hint {
            _ if context.was_consumed => None,
            Some(Condition::DeadLetterQueue { .. }) => {
                Some(Condition::DeadLetterQueue { is_certain: limits_dead_letters })
            }
            hint => hint,
        },
    };
    if matches!(condition, Some(Condition::DeadLetterQueue { .. })) {
        group.failures = Some(Failures { dead_letters: vec![(None, depth)], ..Failures::default() });
    }
    group.conditions.extend(condition);
}

fn infer_role(hint: Option<&Condition>, previous_role: Option<QueueRole>, was_consumed: bool) -> Option<QueueRole> {
    match hint? {
        Condition::DeadLetterQueue { is_certain: true } => Some(QueueRole::DeadLetter),
        // The queue's source is a work queue with a TTL whose consumers have not returned since a broker restart.
        Condition::DelayQueueTarget if previous_role == Some(QueueRole::DeadLetter) => previous_role,
        Condition::DelayQueueTarget => Some(QueueRole::Work),
        _ if was_consumed => None,
        Condition::DelayQueue => Some(QueueRole::Delay),
        _ => previous_role,
    }
}

fn is_role_hint(condition: &Condition) -> bool {
    matches!(
        condition,
        Condition::DelayQueue
            | Condition::DelayQueueTarget
            | Condition::DeadLetterQueue { .. }
            | Condition::DeadLetterSource
    )
}

/// Returns the number of messages in `group`, if it is a queue. Its partitions must be sorted.
fn get_depth(group: &Group) -> Option<u64> {
    match group.partitions.first().filter(|partition| partition.role == PartitionRole::Main)?.position {
        Position::Counter(counter) => Some(counter.backlog_count),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        rules::Rule,
        snapshot::{Counter, Partition},
        testing::{TestHarness, build_group, build_partition, build_rule},
        verdict::Verdict,
    };

    const AMBIGUOUS_TARGET: Condition = Condition::DeadLetterQueue { is_certain: false };

    fn build_queue(consumer_count: u32, hint: Option<Condition>) -> Group {
        let position = Position::Counter(Counter { backlog_count: 7, finished_count: Some(0), ..Counter::default() });
        Group {
            conditions: Vec::from_iter(hint),
            ..build_group(consumer_count, [Partition { position, ..build_partition(0, 0, 0) }])
        }
    }

    #[test]
    fn inferred_role_outlasts_a_reset_of_the_brokers_counters() {
        for (hint, hint_after_reset, expected_verdict) in [
            (Condition::DelayQueue, Condition::DeadLetterSource, Verdict::Ok),
            (Condition::DeadLetterQueue { is_certain: true }, AMBIGUOUS_TARGET, Verdict::Ok),
            (Condition::DeadLetterQueue { is_certain: true }, Condition::DelayQueueTarget, Verdict::Ok),
            (Condition::DelayQueueTarget, AMBIGUOUS_TARGET, Verdict::Offline),
        ] {
            let mut harness = TestHarness::new([]);
            assert_eq!(
                harness.scan_repeatedly(100, build_queue(0, Some(hint.clone()))).verdict,
                expected_verdict,
                "{hint:?}"
            );
            harness.simulate_restart();
            assert_eq!(
                harness.scan_repeatedly(700, build_queue(0, Some(hint_after_reset))).verdict,
                expected_verdict,
                "{hint:?}"
            );
        }
    }

    #[test]
    fn unread_messages_from_a_delay_queue_open_an_incident_without_a_rule() {
        let mut harness = TestHarness::new([]);
        harness.scan_repeatedly(700, build_queue(0, Some(Condition::DelayQueueTarget)));
        assert_eq!(harness.list_events().len(), 1);
    }

    #[test]
    fn role_from_one_scan_is_not_retained() {
        let mut harness = TestHarness::new([]);
        harness.scan_group(build_queue(0, Some(Condition::DelayQueue)));
        assert_eq!(harness.scan_group(build_queue(0, Some(Condition::DeadLetterSource))).verdict, Verdict::Offline);
    }

    #[test]
    fn queue_that_had_a_consumer_is_a_work_queue() {
        for hint in [Condition::DelayQueue, AMBIGUOUS_TARGET] {
            let mut harness = TestHarness::new([]);
            harness.scan_group(build_queue(1, None));
            assert_eq!(harness.scan_group(build_queue(0, Some(hint))).verdict, Verdict::Offline);
        }
    }

    #[test]
    fn rule_decides_an_ambiguous_role() {
        for (queue_role, expected_verdict, expected_dead_letters) in [
            (None, Verdict::Unknown, Some(7)),
            (Some(QueueRole::Work), Verdict::Offline, None),
            (Some(QueueRole::Delay), Verdict::Ok, None),
            (Some(QueueRole::DeadLetter), Verdict::Ok, Some(7)),
        ] {
            let summary = TestHarness::new([Rule { queue_role, ..build_rule("*") }])
                .scan_repeatedly(700, build_queue(0, Some(AMBIGUOUS_TARGET)));
            assert_eq!((summary.verdict, summary.dead_letter_count), (expected_verdict, expected_dead_letters));
        }
    }

    #[test]
    fn console_rule_cannot_start_the_timer_of_a_restart_command() {
        let file_rule = Rule { on_stall: vec!["restart".into()], ..build_rule("*") };
        let console_rule = Rule { id: Some(1), queue_role: Some(QueueRole::Work), ..build_rule("billing") };
        let summary = TestHarness::new([file_rule, console_rule])
            .scan_repeatedly(700, build_queue(0, Some(Condition::DelayQueue)));
        assert_eq!(summary.verdict, Verdict::Ok);
    }
}
