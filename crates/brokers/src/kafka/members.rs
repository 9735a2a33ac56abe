//! A group's members and their assignments, for each of Kafka's four group protocols.

use std::{collections::BTreeSet, sync::Arc};

use bytes::{Buf, Bytes};
use kafka_protocol::{
    messages::{
        ConsumerProtocolAssignment, ConsumerProtocolSubscription, TopicName,
        consumer_group_describe_response as modern, describe_groups_response as classic,
        share_group_describe_response as share, streams_group_describe_response as streams,
    },
    protocol::Decodable,
};
use mqwarden_core::snapshot::Member;

#[derive(Debug, Default)]
pub struct Membership {
    pub members: Vec<Arc<Member>>,
    pub assigned: Vec<(TopicName, i32, Arc<Member>)>,
    /// The subscribed topics. `None` unless the group is stable.
    pub subscribed: Option<BTreeSet<TopicName>>,
    pub is_rebalancing: bool,
}

impl Membership {
    fn new(state: &str) -> Self {
        let is_stable = state == "Stable";
        Self {
            subscribed: is_stable.then(BTreeSet::new),
            is_rebalancing: !is_stable && state != "Empty",
            ..Self::default()
        }
    }

    fn add_member<'a>(
        &mut self,
        (host, client_id): (&str, &str),
        subscribed: impl IntoIterator<Item = TopicName>,
        assigned: impl IntoIterator<Item = (&'a TopicName, &'a Vec<i32>)>,
    ) {
        // Java prints an address as `name/ip`, with the name usually empty.
        let host = host.rsplit('/').next().unwrap_or(host).to_owned();
        let member = Arc::new(Member { host, port: None, client_id: client_id.to_owned() });
        let first_index = self.assigned.len();
        for (topic, partitions) in assigned {
            self.assigned.extend(partitions.iter().map(|index| (topic.clone(), *index, member.clone())));
        }
        if let Some(topics) = &mut self.subscribed {
            topics.extend(
                subscribed.into_iter().chain(self.assigned[first_index..].iter().map(|(topic, ..)| topic.clone())),
            );
        }
        self.members.push(member);
    }

    pub fn from_classic_group(group: &classic::DescribedGroup) -> Self {
        let mut membership = Self::new(&group.group_state);
        let is_consumer = &*group.protocol_type == "consumer";
        for member in &group.members {
            // During a rebalance, some broker versions return the previous assignments and others return none.
            let has_valid_assignment = !membership.is_rebalancing && is_consumer;
            let assignment = has_valid_assignment.then(|| decode_assignment(&member.member_assignment)).flatten();
            let subscription = is_consumer.then(|| decode_subscription(&member.member_metadata)).flatten();
            if subscription.is_none() {
                membership.subscribed = None;
            }
            let assigned = assignment.iter().flat_map(|assignment| &assignment.assigned_partitions);
            membership.add_member(
                (&member.client_host, &member.client_id),
                subscription.into_iter().flat_map(|subscription| subscription.topics).map(TopicName),
                assigned.map(|topic| (&topic.topic, &topic.partitions)),
            );
        }
        membership
    }

    pub fn from_consumer_group(group: &modern::DescribedGroup) -> Self {
        let mut membership = Self::new(&group.group_state);
        // A static member that has left stays listed at this epoch until its session ends.
        for member in group.members.iter().filter(|member| member.member_epoch != -2) {
            let assigned =
                member.assignment.topic_partitions.iter().map(|topic| (&topic.topic_name, &topic.partitions));
            membership.add_member(
                (&member.client_host, &member.client_id),
                member.subscribed_topic_names.clone(),
                assigned,
            );
        }
        membership.subscribed.take_if(|topics| topics.is_empty());
        membership
    }

    pub fn from_share_group(group: &share::DescribedGroup) -> Self {
        let mut membership = Self::new(&group.group_state);
        for member in &group.members {
            let assigned =
                member.assignment.topic_partitions.iter().map(|topic| (&topic.topic_name, &topic.partitions));
            membership.add_member(
                (&member.client_host, &member.client_id),
                member.subscribed_topic_names.clone(),
                assigned,
            );
        }
        membership
    }

    pub fn from_streams_group(group: &streams::DescribedGroup) -> Self {
        let mut membership = Self { subscribed: None, ..Self::new(&group.group_state) };
        let subtopologies: Vec<_> =
            group.topology.iter().flat_map(|topology| topology.subtopologies.iter().flatten()).collect();
        for member in &group.members {
            let assigned = member.assignment.active_tasks.iter().flat_map(|tasks| {
                let subtopology =
                    subtopologies.iter().filter(|subtopology| subtopology.subtopology_id == tasks.subtopology_id);
                subtopology
                    .flat_map(|subtopology| {
                        subtopology
                            .source_topics
                            .iter()
                            .chain(subtopology.repartition_source_topics.iter().map(|topic| &topic.name))
                    })
                    .map(|topic| (topic, &tasks.partitions))
            });
            membership.add_member((&member.client_host, &member.client_id), [], assigned);
        }
        membership
    }
}

// Clients serialize subscriptions and assignments, so their bytes are untrusted. The decoder preallocates each array
// from its count, so every count is checked first. Both are decoded as version 0, with whose fields all versions start.

pub fn decode_subscription(bytes: &Bytes) -> Option<ConsumerProtocolSubscription> {
    let mut body = skip_version(bytes)?;
    read_count(&mut body.clone())?;
    ConsumerProtocolSubscription::decode(&mut body, 0).ok()
}

pub fn decode_assignment(bytes: &Bytes) -> Option<ConsumerProtocolAssignment> {
    let mut body = skip_version(bytes)?;
    let mut unchecked = body.clone();
    for _ in 0..read_count(&mut unchecked)? {
        let topic_length = usize::try_from(unchecked.try_get_i16().ok()?).ok()?;
        skip_bytes(&mut unchecked, topic_length)?;
        let partition_count = read_count(&mut unchecked)?;
        skip_bytes(&mut unchecked, partition_count * size_of::<i32>())?;
    }
    ConsumerProtocolAssignment::decode(&mut body, 0).ok()
}

fn skip_version(bytes: &Bytes) -> Option<Bytes> {
    bytes.get(size_of::<i16>()..).map(|body| bytes.slice_ref(body))
}

fn skip_bytes(bytes: &mut Bytes, length: usize) -> Option<()> {
    (length <= bytes.len()).then(|| bytes.advance(length))
}

/// Reads an array's count. Returns `None` if it exceeds the number of remaining bytes.
fn read_count(bytes: &mut Bytes) -> Option<usize> {
    usize::try_from(bytes.try_get_i32().ok()?).ok().filter(|count| *count <= bytes.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Encodes an assignment of partition 7 of topic `t`, which claims to have `partition_count` partitions.
    fn encode_assignment(partition_count: i32) -> Bytes {
        let topics = [&1i32.to_be_bytes()[..], &1i16.to_be_bytes(), b"t", &partition_count.to_be_bytes()].concat();
        [&[0, 0][..], &topics, &7i32.to_be_bytes(), &(-1i32).to_be_bytes()].concat().into()
    }

    #[test]
    fn assignment_with_an_impossible_partition_count_is_rejected() {
        assert_eq!(decode_assignment(&encode_assignment(1)).unwrap().assigned_partitions[0].partitions, [7]);
        assert!(decode_assignment(&encode_assignment(i32::MAX)).is_none());
        assert!(decode_assignment(&Bytes::new()).is_none());
    }
}
