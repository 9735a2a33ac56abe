//! Converts a queue's management API statistics into a `Group`.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::HashMap;
use jiff::Timestamp;
use mqwarden_core::{
    Name,
    snapshot::{Condition, Counter, Group, Member, Partition, PartitionId, PartitionRole, Position},
};

use super::api::{Channel, Consumer, Queue, Stats};

pub fn build_group(
    name: Name,
    queue: &Queue,
    consumers: &[Consumer],
    channels: &HashMap<String, Channel>,
    dead_letter_condition: Option<Condition>,
) -> Group {
    if let Some(state) = get_outage_state(queue) {
        return Group { name, conditions: vec![Condition::QueueDown(state)], ..Group::default() };
    }
    let build_member = |consumer: &Consumer| {
        let host = consumer.channel_details.as_ref().map(|channel| channel.peer_host.clone()).unwrap_or_default();
        let port = consumer.channel_details.as_ref().and_then(|channel| channel.peer_port);
        Arc::new(Member { host, port, client_id: consumer.consumer_tag.clone() })
    };
    let topic = Name::from(&*queue.name);
    let build_partition_id = |channel: Option<&str>| {
        Arc::new(PartitionId { topic: topic.clone(), broker: channel.map(Name::from), index: None, topic_id: 0 })
    };
    let mut group = Group {
        name,
        consumer_count: queue.consumers,
        members: consumers.iter().map(build_member).collect(),
        ..Group::default()
    };
    group.has_dead_letter_exchange = queue.get_dead_letter_exchange().is_some();
    let active: Vec<_> =
        consumers.iter().filter(|consumer| consumer.activity_status.as_deref() != Some("waiting")).collect();

    let is_stream = queue.kind.as_deref() == Some("stream");
    if is_stream {
        group.conditions.push(Condition::Stream);
    } else if let Some(counter) = build_counter(queue) {
        let owner = active.first().filter(|_| active.len() == 1).map(|consumer| build_member(consumer));
        group.partitions.push(Partition {
            partition_id: build_partition_id(None),
            role: PartitionRole::Main,
            owner,
            position: Position::Counter(counter),
        });
    } else {
        let reason = "the broker has no statistics for this queue yet, or statistics are disabled";
        group.conditions.push(Condition::Unreadable(reason.into()));
    }

    // Other consumers advance the queue's ack counter, so a hung consumer is visible only in its channel's counters.
    let mut by_channel = BTreeMap::<&str, Vec<&Consumer>>::new();
    for consumer in active.iter().filter(|_| needs_channel_stats(queue)) {
        by_channel
            .entry(consumer.channel_details.as_ref().map_or("", |channel| &channel.name))
            .or_default()
            .push(consumer);
    }
    for (name, consumers) in by_channel {
        // A channel's counters apply to this queue only if it consumes no other queue.
        let Some(channel) = channels.get(name).filter(|channel| channel.consumer_count == Some(consumers.len())) else {
            continue;
        };
        let (Some(backlog), Some(stats)) = (channel.messages_unacknowledged, channel.message_stats) else { continue };
        let Some(acked_count) = stats.ack else { continue };
        let counter = Counter {
            backlog_count: backlog,
            finished_count: Some(acked_count),
            redelivery_count: stats.redeliver.unwrap_or(0),
            ..Counter::default()
        };
        let owner = Some(build_member(consumers[0]));
        group.partitions.push(Partition {
            partition_id: build_partition_id(Some(name)),
            role: PartitionRole::Prefetch,
            owner,
            position: Position::Counter(counter),
        });
    }

    let is_polled = queue.consumers == Some(0) && queue.message_stats.is_some_and(|stats| stats.is_polled());
    group.conditions.extend(is_polled.then_some(Condition::Polled));
    let has_priorities = queue.get_setting(|settings| settings.max_priority) > Some(0);
    group.conditions.extend(has_priorities.then_some(Condition::PriorityQueue));
    group.conditions.extend(
        dead_letter_condition.into_iter().chain(queue.get_destructive_delivery_limit().map(Condition::DeliveryLimit)),
    );
    group
        .conditions
        .extend(active.iter().any(|consumer| consumer.ack_required == Some(false)).then_some(Condition::AutoAck));
    group
        .conditions
        .extend((queue.auto_delete == Some(true) || queue.exclusive == Some(true)).then_some(Condition::Temporary));
    group
}

/// Returns `None` if the broker does not report the depth of `queue`.
fn build_counter(queue: &Queue) -> Option<Counter> {
    let backlog = queue.get_depth()?;
    // Counters appear with the first delivery. Statistics are disabled if a queue has consumers and messages but no
    // counters, or a depth but no consumer count.
    let stats = queue.message_stats.filter(|stats| *stats != Stats::default());
    let is_unused = queue.consumers.is_some_and(|count| count == 0 || backlog == 0);
    let acked_count = stats.map(|stats| stats.count_acknowledged()).or(is_unused.then_some(0));
    // Dead-lettering is not counted as publishing, so an absent counter is zero only if nothing has arrived.
    let has_no_arrivals = backlog == 0 && acked_count == Some(0);
    let head_seconds = queue.head_message_timestamp.filter(|seconds| *seconds > 0);
    Some(Counter {
        backlog_count: backlog,
        finished_count: acked_count,
        published_count: stats.and_then(|stats| stats.publish).or(has_no_arrivals.then_some(0)),
        redelivery_count: stats.and_then(|stats| stats.redeliver).unwrap_or(0),
        oldest_timestamp: head_seconds.map(|seconds| Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX)),
    })
}

/// Returns whether the channels of the queue's consumers must be read. A stream reports no unacknowledged count.
pub fn needs_channel_stats(queue: &Queue) -> bool {
    match queue.kind.as_deref() {
        Some("stream") => queue.consumers > Some(0),
        _ => queue.consumers > Some(1) && queue.messages_unacknowledged > Some(0),
    }
}

fn get_outage_state(queue: &Queue) -> Option<String> {
    let reported_state =
        queue.state.as_deref().filter(|state| matches!(*state, "down" | "stopped" | "crashed" | "minority"));
    // RabbitMQ 3.10 reports no state for a quorum queue without a majority.
    let is_minority =
        queue.members.as_ref().is_some_and(|members| queue.online.as_ref().map_or(0, Vec::len) * 2 <= members.len());
    reported_state.or((is_minority && queue.messages_ready.is_none()).then_some("minority")).map(str::to_owned)
}
