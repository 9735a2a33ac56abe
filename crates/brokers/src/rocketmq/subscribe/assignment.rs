//! Divides queues among a group's members.
//!
//! A broker lists only the ids of the members, so an id ends in a hash of the member's list of topics. Members with the
//! same list divide its queues. If two lists overlap, the member that locks a queue first reads it.

use std::collections::{BTreeMap, BTreeSet};

use mqwarden_rocketmq::admin::Queue;
use xxhash_rust::xxh3::xxh3_64;

use crate::consumer::{TopicSelector, offsets::assign_range};

const LIST_MARKER: &str = "-topics-";

/// For each queue, the address of its broker's master, or of a proxy.
pub type QueueAddresses = BTreeMap<Queue, String>;

pub fn build_client_id(instance_id: &str, selector: &TopicSelector) -> String {
    // Unlike the `Display` form, the `Debug` form includes the exclusions.
    let list = selector.as_single_name().map_or_else(|| format!("{selector:?}"), str::to_owned);
    format!("{instance_id}{LIST_MARKER}{:08x}", xxh3_64(list.as_bytes()) as u32)
}

/// Returns whether `client_id` has the form that `build_client_id` returns.
pub fn is_route_client_id(client_id: &str) -> bool {
    get_list_hash(client_id).is_some_and(|hash| hash.len() == 8 && hash.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

fn get_list_hash(client_id: &str) -> Option<&str> {
    client_id.rsplit_once(LIST_MARKER).map(|(_, hash)| hash)
}

/// Returns the queues of `client_id`, or `None` if it is not one of `members`.
///
/// A single topic is divided as by the Java client, and also with the members whose ids have no hash. With several
/// topics, the order of the members is rotated for each, so that topics with few queues go to different members.
pub fn assign_queues<'a>(
    topics: impl Iterator<Item = (&'a str, &'a QueueAddresses)>,
    members: &BTreeSet<String>,
    client_id: &str,
    is_single_topic: bool,
) -> Option<QueueAddresses> {
    let has_same_list =
        |member: &&String| get_list_hash(member).map_or(is_single_topic, |hash| Some(hash) == get_list_hash(client_id));
    let peers = Vec::from_iter(members.iter().filter(has_same_list));
    let member_index = peers.iter().position(|member| *member == client_id)?;
    let mut assignment = QueueAddresses::new();
    for (topic, queues) in topics {
        let rotation = if is_single_topic { 0 } else { (xxh3_64(topic.as_bytes()) % peers.len() as u64) as usize };
        let queues = Vec::from_iter(queues);
        let assigned = assign_range(&queues, (member_index + rotation) % peers.len(), peers.len());
        assignment.extend(assigned.iter().map(|&(queue, address)| (queue.clone(), address.clone())));
    }
    Some(assignment)
}

/// Groups `items` by the name and the address of their broker. A proxy's address serves several brokers.
pub fn group_by_broker<'a, T>(items: impl Iterator<Item = (&'a Queue, &'a String, T)>) -> Vec<(&'a str, Vec<T>)> {
    let mut grouped = BTreeMap::<(&str, &str), Vec<T>>::new();
    for (queue, address, item) in items {
        grouped.entry((queue.broker.as_str(), address.as_str())).or_default().push(item);
    }
    grouped.into_iter().map(|((_, address), items)| (address, items)).collect()
}

pub fn group_queues_by_broker(queues: &QueueAddresses) -> Vec<(&str, Vec<&Queue>)> {
    group_by_broker(queues.iter().map(|(queue, address)| (queue, address, queue)))
}

#[cfg(test)]
mod tests {
    use mqwarden_core::{glob::Glob, snapshot::BrokerKind};
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn build_id(instance_id: &str, pattern: &str) -> String {
        build_client_id(instance_id, &TopicSelector::new(BrokerKind::RocketMq, vec![Glob::new(pattern)]))
    }

    fn build_topics(queue_counts: &[i32]) -> BTreeMap<String, QueueAddresses> {
        let topics = queue_counts.iter().enumerate().map(|(index, count)| {
            let topic = format!("order-{index}");
            let queues = (0..*count).map(|id| (Queue { topic: topic.clone(), broker: "b".into(), id }, String::new()));
            let queues = QueueAddresses::from_iter(queues);
            (topic, queues)
        });
        topics.collect()
    }

    fn list_assigned(queue_counts: &[i32], members: &BTreeSet<String>, id: &str, is_single_topic: bool) -> Vec<Queue> {
        let topics = build_topics(queue_counts);
        let topics = topics.iter().map(|(topic, queues)| (topic.as_str(), queues));
        assign_queues(topics, members, id, is_single_topic).unwrap().into_keys().collect()
    }

    #[test]
    fn single_topic_is_shared_with_a_member_that_has_no_hash() {
        let own_id = build_id("b", "order-0");
        let members = BTreeSet::from(["a@java".to_owned(), own_id.clone(), build_id("c", "audit")]);
        let queue_ids = list_assigned(&[4], &members, &own_id, true).into_iter().map(|queue| queue.id);
        assert_eq!(Vec::from_iter(queue_ids), [2, 3]);
    }

    #[test]
    fn only_a_list_hash_identifies_a_route() {
        assert!(is_route_client_id(&build_id("a", "order-*")));
        assert!(!is_route_client_id("10.0.0.1@42") && !is_route_client_id("10.0.0.1@sync-topics-1"));
    }

    #[test]
    fn topics_with_one_queue_go_to_different_members() {
        let members = BTreeSet::from([build_id("a", "order-*"), build_id("b", "order-*")]);
        assert!(members.iter().all(|id| list_assigned(&[1; 100], &members, id, false).len() >= 30));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn members_with_one_list_cover_its_queues_once(
            queue_counts in prop::collection::vec(1..9, 1..6),
            peer_count in 1..5,
            other_count in 0..3,
        ) {
            let peers = Vec::from_iter((0..peer_count).map(|index| build_id(&format!("host-{index}"), "order-*")));
            let mut members = BTreeSet::from_iter(peers.iter().cloned().chain(["a@java".to_owned()]));
            members.extend((0..other_count).map(|index| build_id(&format!("host-{index}"), "audit-*")));
            let mut assigned = Vec::from_iter(peers.iter().flat_map(|id| list_assigned(&queue_counts, &members, id, false)));
            assigned.sort();
            let expected = Vec::from_iter(build_topics(&queue_counts).into_values().flat_map(BTreeMap::into_keys));
            prop_assert_eq!(assigned, expected);
        }
    }
}
