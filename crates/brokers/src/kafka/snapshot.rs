//! Combines a group's commits and members with the partition offsets into a snapshot `Group`.

use std::{collections::BTreeMap, sync::Arc};

use kafka_protocol::messages::TopicName;
use mqwarden_core::snapshot::{Condition, Group, Member, OffsetDensity, Offsets, Partition, PartitionRole, Position};

use super::{
    codes,
    groups::{self, Protocol},
    logs::{Bound, PartitionLog, Topics},
};

/// A group's commit and owner for one partition.
#[derive(Default)]
pub struct PartitionAssignment {
    pub committed: Option<i64>,
    reported_lag: Option<u64>,
    owner: Option<Arc<Member>>,
}

/// Calls `visit` for each partition that `group` consumes, in order of topic name.
pub fn for_each_assignment(
    group: &groups::Group,
    topics: &mut Topics,
    mut visit: impl FnMut(&mut PartitionLog, PartitionAssignment),
) {
    let mut by_topic = BTreeMap::<&TopicName, Vec<Option<PartitionAssignment>>>::new();
    // A subscriber consumes every partition of its topics, whereas a self-assigned consumer may read a subset.
    let is_subscriber = !matches!(group.protocol, Protocol::SelfAssigned | Protocol::NonConsumer);
    let mut create_assignments =
        |topic| Vec::from_iter(topics.logs_mut(topic).iter().map(|_| is_subscriber.then(PartitionAssignment::default)));
    for (topic, commits) in &group.commits {
        let assignments = by_topic.entry(topic).or_insert_with(|| create_assignments(topic));
        for commit in commits {
            if let Some(assignment) = assignments.get_mut(commit.index as usize) {
                *assignment = Some(PartitionAssignment {
                    committed: Some(commit.offset),
                    reported_lag: commit.reported_lag,
                    owner: None,
                });
            }
        }
    }
    for (topic, index, member) in group.membership.iter().flat_map(|membership| &membership.assigned) {
        if let Some(assignment) =
            by_topic.entry(topic).or_insert_with(|| create_assignments(topic)).get_mut(*index as usize)
        {
            assignment.get_or_insert_default().owner = Some(member.clone());
        }
    }
    for (topic, assignments) in by_topic {
        for (log, assignment) in topics.logs_mut(topic).iter_mut().zip(assignments) {
            assignment.into_iter().for_each(|assignment| visit(log, assignment));
        }
    }
}

/// `has_hidden_topics` is true if the account is known to lack Describe on some topic, whose commits a broker omits.
pub fn build_group(group: groups::Group, topics: &mut Topics, has_hidden_topics: bool) -> Group {
    let name = group.id.as_str().into();
    let has_error = group.error_code != 0;
    if group.protocol == Protocol::Unsupported || (group.membership.is_none() && !has_error) {
        return Group::unreadable(name, "the group type is not supported");
    }
    // Members and commits come from separate requests. After an error, only those that were returned are known.
    let membership = group.membership.as_ref().filter(|membership| !has_error || !membership.members.is_empty());
    let mut partitions = Vec::with_capacity(group.commits.iter().map(|(_, commits)| commits.len()).sum());
    for_each_assignment(&group, topics, |log, PartitionAssignment { committed, reported_lag, owner }| {
        if has_error && committed.is_none() {
            return;
        }
        let position = match (log.get_bound(Bound::End), &log.error) {
            (Some(end), None) => {
                // The start and stable offsets are read after the end offset, and only for partitions that have or had
                // lag.
                let get_bound = |bound, default| log.get_bound(bound).map_or(default, |offset| offset.min(end));
                let density = reported_lag.map_or(OffsetDensity::Sparse, OffsetDensity::Counted);
                Position::Offsets(Offsets {
                    committed,
                    start: get_bound(Bound::Start, 0),
                    stable: get_bound(Bound::Stable, end),
                    end,
                    density,
                })
            }
            (_, reason) => Position::Unreadable { committed, reason: reason.clone().unwrap_or_default() },
        };
        partitions.push(Partition {
            partition_id: log.partition_id.clone(),
            role: PartitionRole::Main,
            owner,
            position,
        });
    });

    let mut conditions =
        Vec::from_iter(has_error.then(|| Condition::Unreadable(codes::describe_error(group.error_code))));
    let assigned_topics = membership.iter().flat_map(|membership| &membership.assigned).map(|(topic, ..)| topic);
    let topic_names = group.commits.iter().map(|(topic, _)| topic).chain(assigned_topics);
    let mut described = topic_names.filter_map(|topic| topics.0.get(topic));
    conditions.extend(described.find_map(|topic| {
        let error_code = *topic.logs.as_ref().err()?;
        Some(Condition::Unreadable(format!("topic {}: {}", topic.name, codes::describe_error(error_code))))
    }));
    if conditions.is_empty() && group.commits.is_empty() {
        conditions.extend(explain_missing_commits(&group, !partitions.is_empty(), has_hidden_topics));
    }
    conditions.extend(membership.is_some_and(|membership| membership.is_rebalancing).then_some(Condition::Rebalancing));
    let is_self_assigned = group.protocol == Protocol::SelfAssigned && !group.commits.is_empty();
    conditions.extend(is_self_assigned.then_some(Condition::SelfAssigned));
    let subscriptions = membership.and_then(|membership| membership.subscribed.as_ref());
    Group {
        name,
        consumer_count: membership.map(|membership| membership.members.len() as u32),
        members: membership.map(|membership| membership.members.clone()).unwrap_or_default(),
        partitions,
        subscriptions: subscriptions.map(|topics| topics.iter().map(|topic| (topic.as_str().into(), None)).collect()),
        conditions,
        ..Group::default()
    }
}

/// Returns the condition of a group for which the coordinator returned no commit and no error.
fn explain_missing_commits(group: &groups::Group, has_assignments: bool, has_hidden_topics: bool) -> Option<Condition> {
    match group.protocol {
        Protocol::NonConsumer => Some(Condition::NonConsumer(group.protocol_type.to_string())),
        // Streams and share consumers commit without the application's help.
        Protocol::Classic | Protocol::Consumer if has_assignments => Some(Condition::NoCommits),
        _ if has_hidden_topics && !has_assignments => Some(Condition::Unreadable(
            "no commit is visible, and this account cannot describe every topic; it needs Describe on its topics"
                .into(),
        )),
        _ => None,
    }
}
