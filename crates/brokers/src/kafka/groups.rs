//! Lists groups, and reads their members and commits from their coordinators.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use foldhash::HashMap;
use futures::future::join_all;
use kafka_protocol::{
    messages::{
        ConsumerGroupDescribeRequest, DescribeGroupsRequest, DescribeShareGroupOffsetsRequest, FindCoordinatorRequest,
        GroupId, ListGroupsRequest, OffsetFetchRequest, ShareGroupDescribeRequest, StreamsGroupDescribeRequest,
        TopicName, describe_share_group_offsets_request::DescribeShareGroupOffsetsRequestGroup,
        offset_fetch_request::OffsetFetchRequestGroup,
    },
    protocol::{Request, StrBytes},
};
use mqwarden_core::snapshot::Scope;

use super::{
    cluster::Cluster,
    codes::{self, GROUP_NOT_FOUND, UNSUPPORTED_VERSION},
    connection::{Connection, Pending},
    members::Membership,
    readiness::{self, Readiness},
};

/// The number of groups in one OffsetFetch. Several requests let the broker's encoding overlap with our decoding.
const GROUPS_PER_FETCH: usize = 250;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Classic,
    /// Classic with no protocol type. Its consumers assign partitions manually and never join the group.
    SelfAssigned,
    /// The consumer protocol of KIP-848.
    Consumer,
    Share,
    Streams,
    /// The group was requested by name and has not been described yet.
    Unknown,
    /// Classic with another protocol type, such as Connect's. Its assignments are not partitions.
    NonConsumer,
    Unsupported,
}

#[derive(Debug)]
pub struct Commit {
    pub index: i32,
    pub offset: i64,
    /// The lag of a share group, as the broker reports it.
    pub reported_lag: Option<u64>,
}

/// One partition's entry in an OffsetFetch or DescribeShareGroupOffsets response. A negative value means none.
struct OffsetEntry {
    partition: i32,
    offset: i64,
    lag: i64,
    error_code: i16,
}

impl OffsetEntry {
    fn without_lag(partition: i32, offset: i64, error_code: i16) -> Self {
        Self { partition, offset, lag: -1, error_code }
    }
}
#[derive(Debug)]
pub struct Group {
    pub id: GroupId,
    pub protocol: Protocol,
    /// The classic protocol type, such as `consumer` or `connect`.
    pub protocol_type: StrBytes,
    /// `None` until the group is described or is known to be empty.
    pub membership: Option<Membership>,
    pub commits: Vec<(TopicName, Vec<Commit>)>,
    pub error_code: i16,
}

impl Group {
    fn new(id: GroupId, protocol: Protocol) -> Self {
        Self { id, protocol, protocol_type: StrBytes::default(), membership: None, commits: Vec::new(), error_code: 0 }
    }

    fn record_error(&mut self, code: i16) {
        if self.error_code == 0 {
            self.error_code = code;
        }
    }

    fn add_commits(&mut self, topic: TopicName, entries: impl Iterator<Item = OffsetEntry>) {
        let mut commits = Vec::with_capacity(entries.size_hint().0);
        for OffsetEntry { partition, offset, lag, error_code } in entries {
            self.record_error(error_code);
            if offset >= 0 {
                commits.push(Commit { index: partition, offset, reported_lag: u64::try_from(lag).ok() });
            }
        }
        if !commits.is_empty() {
            self.commits.push((topic, commits));
        }
    }
}

pub struct GroupList {
    pub groups: Vec<Group>,
    /// One message for each broker that failed or has not loaded its groups.
    pub errors: Vec<String>,
    pub readiness: Readiness,
}

/// Reads the groups in `scope`. `by_name` requires that the offsets topic exists, because FindCoordinator would create
/// it. `probe_ids` is keyed by node id, and is empty to skip the readiness check.
pub async fn read_groups(
    cluster: &Cluster,
    scope: &Scope,
    by_name: bool,
    probe_ids: &HashMap<i32, Vec<GroupId>>,
) -> Result<GroupList> {
    let mut groups = Vec::new();
    let names = scope.get_literal_names().filter(|_| by_name);
    // A request by name fails by itself if the coordinator is not ready.
    let is_checked =
        names.is_some() || (!probe_ids.is_empty() && probe_ids.keys().all(|node| cluster.brokers.contains_key(node)));
    let coordinators = match names {
        Some(names) => {
            let mut pooled = cluster.acquire_any().await?;
            let coordinators = find_coordinators(&mut pooled.connection, &names).await;
            let mut by_node = BTreeMap::<_, Option<Vec<_>>>::new();
            for (group, node) in pooled.release(coordinators)? {
                if group.error_code == 0 {
                    by_node.entry(node).or_default().get_or_insert_default().push(group);
                } else {
                    groups.push(group);
                }
            }
            by_node
        }
        None => cluster.brokers.keys().map(|node| (*node, None)).collect(),
    };
    let reads = coordinators.into_iter().map(|(node, named_groups)| async move {
        let mut pooled = cluster.acquire(node).await?;
        let result = match named_groups {
            Some(named_groups) => {
                read_named_groups(&mut pooled.connection, named_groups).await.map(|groups| (groups, Readiness::Loaded))
            }
            None => read_listed_groups(&mut pooled.connection, scope, probe_ids.get(&node).map(Vec::as_slice)).await,
        };
        pooled.release(result).map(|(groups, readiness)| (node, groups, readiness))
    });
    let mut errors = Vec::new();
    let mut readiness = if is_checked { Readiness::Loaded } else { Readiness::Unchecked };
    for result in join_all(reads).await {
        match result {
            Ok((node, node_groups, node_readiness)) => {
                groups.extend(node_groups);
                readiness = readiness.max(node_readiness);
                if node_readiness == Readiness::Loading {
                    errors.push(format!("broker {node} has not loaded all of its groups yet"));
                    cluster.mark_metadata_stale();
                }
            }
            Err(error) => errors.push(format!("{error:#}")),
        }
    }
    // Two brokers list a group while its coordinator moves. Keep the entry without an error.
    groups.sort_unstable_by(|left, right| (&left.id, left.error_code != 0).cmp(&(&right.id, right.error_code != 0)));
    groups.dedup_by(|left, right| left.id == right.id);
    if groups.iter().any(|group| codes::is_transient(group.error_code)) {
        cluster.mark_metadata_stale();
    }
    Ok(GroupList { groups, errors, readiness })
}

async fn find_coordinators(connection: &mut Connection, names: &[&str]) -> Result<Vec<(Group, i32)>> {
    let keys: Vec<_> = names.iter().map(|name| StrBytes::from_string((*name).to_owned())).collect();
    let build_entry =
        |key, error_code, node| (Group { error_code, ..Group::new(GroupId(key), Protocol::Unknown) }, node);
    if connection.negotiate_version::<FindCoordinatorRequest>(4)? == 4 {
        let response = connection.call(&FindCoordinatorRequest::default().with_coordinator_keys(keys), 4).await?;
        return Ok(response
            .coordinators
            .into_iter()
            .map(|coordinator| build_entry(coordinator.key, coordinator.error_code, coordinator.node_id.0))
            .collect());
    }
    let requests =
        keys.iter().map(|key| connection.enqueue(&FindCoordinatorRequest::default().with_key(key.clone()), 3));
    let mut coordinators = Vec::new();
    for (pending, key) in requests.collect::<Result<Vec<_>>>()?.into_iter().zip(keys) {
        let response = connection.receive(pending).await?;
        coordinators.push(build_entry(key, response.error_code, response.node_id.0));
    }
    Ok(coordinators)
}

/// `probe_ids` is `None` if the broker coordinates no group or its readiness is not to be checked.
async fn read_listed_groups(
    connection: &mut Connection,
    scope: &Scope,
    probe_ids: Option<&[GroupId]>,
) -> Result<(Vec<Group>, Readiness)> {
    // A broker handles one connection's requests in order, so the list includes all groups that were loaded at the
    // probe.
    let pending_probe = probe_ids.map(|ids| readiness::send_probe(connection, ids)).transpose()?;
    let pending_list = send_list_request(connection)?;
    let readiness = match pending_probe {
        Some(pending) => readiness::receive_probe(connection, pending).await?,
        None => Readiness::Loaded,
    };
    let listed = receive_list(connection, pending_list, |name| scope.covers(name)).await?;
    Ok((describe_groups(connection, listed).await?, readiness))
}

async fn read_named_groups(connection: &mut Connection, named_groups: Vec<Group>) -> Result<Vec<Group>> {
    let is_unknown = |group: &Group| group.protocol == Protocol::Unknown && group.error_code == 0;
    let (unknown_groups, mut groups): (Vec<_>, Vec<_>) =
        describe_groups(connection, named_groups).await?.into_iter().partition(is_unknown);
    if !unknown_groups.is_empty() {
        // Both describe requests report share and Streams groups as not found. Only ListGroups shows that they exist.
        let pending = send_list_request(connection)?;
        let listed =
            receive_list(connection, pending, |name| unknown_groups.iter().any(|group| group.id.as_str() == name))
                .await?;
        groups.extend(describe_groups(connection, listed).await?);
    }
    Ok(groups)
}

fn parse_classic_protocol(protocol_type: &str) -> Protocol {
    match protocol_type {
        "consumer" => Protocol::Classic,
        "" => Protocol::SelfAssigned,
        _ => Protocol::NonConsumer,
    }
}

fn send_list_request(connection: &mut Connection) -> Result<Pending<ListGroupsRequest>> {
    connection.enqueue(&ListGroupsRequest::default(), 5)
}

async fn receive_list(
    connection: &mut Connection,
    pending: Pending<ListGroupsRequest>,
    is_requested: impl Fn(&str) -> bool,
) -> Result<Vec<Group>> {
    let response = connection.receive(pending).await?;
    if response.error_code != 0 {
        bail!("cannot list groups: {}", codes::describe_error(response.error_code));
    }
    let listed =
        response.groups.into_iter().filter(|group| is_requested(&group.group_id) && &*group.group_state != "Dead");
    let groups = listed.map(|group| {
        let protocol = match group.group_type.to_ascii_lowercase().as_str() {
            "" | "classic" => parse_classic_protocol(&group.protocol_type),
            "consumer" => Protocol::Consumer,
            "share" => Protocol::Share,
            "streams" => Protocol::Streams,
            _ => Protocol::Unsupported,
        };
        let membership = (&*group.group_state == "Empty").then(Membership::default);
        Group { membership, protocol_type: group.protocol_type, ..Group::new(group.group_id, protocol) }
    });
    Ok(groups.collect())
}

/// Queues a request for the groups `ids`. Returns `None` if `ids` is empty or the broker does not support `R`.
fn enqueue_group_request<R: Request>(
    connection: &mut Connection,
    ids: Vec<GroupId>,
    max_version: i16,
    build_request: impl FnOnce(Vec<GroupId>) -> R,
) -> Result<Option<Pending<R>>> {
    let version = connection.negotiate_version::<R>(max_version).ok().filter(|_| !ids.is_empty());
    version.map(|version| connection.enqueue_with_version(&build_request(ids), version)).transpose()
}

struct GroupMap(HashMap<GroupId, Group>);

impl GroupMap {
    fn select_ids(&self, predicate: impl Fn(&Group) -> bool) -> Vec<GroupId> {
        self.0.values().filter(|group| predicate(group)).map(|group| group.id.clone()).collect()
    }

    fn select_undescribed_ids(&self, protocols: &[Protocol]) -> Vec<GroupId> {
        self.select_ids(|group| group.membership.is_none() && protocols.contains(&group.protocol))
    }

    fn record_description(
        &mut self,
        id: &GroupId,
        error_code: i16,
        protocol: Protocol,
        build_membership: impl FnOnce() -> Membership,
    ) {
        let Some(group) = self.0.get_mut(id) else { return };
        match error_code {
            0 => {
                group.protocol = protocol;
                group.membership = Some(build_membership());
            }
            GROUP_NOT_FOUND | UNSUPPORTED_VERSION
                if group.protocol == Protocol::Unknown || group.membership.is_some() => {}
            _ => group.record_error(error_code),
        }
    }
}

/// Reads the members and commits of `groups` in one round trip.
async fn describe_groups(connection: &mut Connection, groups: Vec<Group>) -> Result<Vec<Group>> {
    use Protocol::{Classic, Consumer, NonConsumer, SelfAssigned, Share, Streams, Unknown, Unsupported};
    let mut group_map = GroupMap(groups.into_iter().map(|group| (group.id.clone(), group)).collect());
    let classic = enqueue_group_request(
        connection,
        group_map.select_undescribed_ids(&[Classic, SelfAssigned, NonConsumer, Unknown]),
        5,
        |ids| DescribeGroupsRequest::default().with_groups(ids),
    )?;
    let consumer =
        enqueue_group_request(connection, group_map.select_undescribed_ids(&[Consumer, Unknown]), 1, |ids| {
            ConsumerGroupDescribeRequest::default().with_group_ids(ids)
        })?;
    let share = enqueue_group_request(connection, group_map.select_undescribed_ids(&[Share]), 1, |ids| {
        ShareGroupDescribeRequest::default().with_group_ids(ids)
    })?;
    let streams = enqueue_group_request(connection, group_map.select_undescribed_ids(&[Streams]), 0, |ids| {
        StreamsGroupDescribeRequest::default().with_group_ids(ids)
    })?;
    let share_offsets =
        enqueue_group_request(connection, group_map.select_ids(|group| group.protocol == Share), 1, |ids| {
            let build_group_request =
                |id| DescribeShareGroupOffsetsRequestGroup::default().with_group_id(id).with_topics(None);
            DescribeShareGroupOffsetsRequest::default().with_groups(ids.into_iter().map(build_group_request).collect())
        })?;
    let commits = enqueue_offset_fetches(
        connection,
        &group_map.select_ids(|group| !matches!(group.protocol, Share | Unsupported)),
    )?;

    if let Some(pending) = classic {
        for group in connection.receive(pending).await?.groups {
            // Up to version 5, a group of any newer protocol is described as dead, with no error.
            let error_code =
                if group.error_code == 0 && &*group.group_state == "Dead" { GROUP_NOT_FOUND } else { group.error_code };
            group_map.record_description(
                &group.group_id,
                error_code,
                parse_classic_protocol(&group.protocol_type),
                || Membership::from_classic_group(&group),
            );
            if let Some(described) = group_map.0.get_mut(&group.group_id).filter(|_| error_code == 0) {
                described.protocol_type = group.protocol_type;
            }
        }
    }
    if let Some(pending) = consumer {
        for group in connection.receive(pending).await?.groups {
            group_map.record_description(&group.group_id, group.error_code, Consumer, || {
                Membership::from_consumer_group(&group)
            });
        }
    }
    if let Some(pending) = share {
        for group in connection.receive(pending).await?.groups {
            group_map
                .record_description(&group.group_id, group.error_code, Share, || Membership::from_share_group(&group));
        }
    }
    if let Some(pending) = streams {
        for group in connection.receive(pending).await?.groups {
            group_map.record_description(&group.group_id, group.error_code, Streams, || {
                Membership::from_streams_group(&group)
            });
        }
    }
    if let Some(pending) = share_offsets {
        for response in connection.receive(pending).await?.groups {
            let Some(group) = group_map.0.get_mut(&response.group_id) else { continue };
            group.record_error(response.error_code);
            for topic in response.topics {
                let entries = topic.partitions.iter().map(|entry| OffsetEntry {
                    partition: entry.partition_index,
                    offset: entry.start_offset,
                    lag: entry.lag,
                    error_code: entry.error_code,
                });
                group.add_commits(topic.topic_name, entries);
            }
        }
    }
    for (requested_id, pending) in commits {
        let response = connection.receive(pending).await?;
        if let Some(group) = requested_id.and_then(|id| group_map.0.get_mut(&id)) {
            group.record_error(response.error_code);
            for topic in response.topics {
                let entries = topic.partitions.iter().map(|entry| {
                    OffsetEntry::without_lag(entry.partition_index, entry.committed_offset, entry.error_code)
                });
                group.add_commits(topic.name, entries);
            }
        }
        for response in response.groups {
            let Some(group) = group_map.0.get_mut(&response.group_id) else { continue };
            group.record_error(response.error_code);
            for topic in response.topics {
                let entries = topic.partitions.iter().map(|entry| {
                    OffsetEntry::without_lag(entry.partition_index, entry.committed_offset, entry.error_code)
                });
                group.add_commits(topic.name, entries);
            }
        }
    }
    Ok(group_map.0.into_values().collect())
}

/// Before Kafka 3.0, OffsetFetch takes one group and its response omits the id, so the id is returned with the request.
fn enqueue_offset_fetches(
    connection: &mut Connection,
    ids: &[GroupId],
) -> Result<Vec<(Option<GroupId>, Pending<OffsetFetchRequest>)>> {
    // Version 10 returns topic ids instead of names.
    let version = connection.negotiate_version::<OffsetFetchRequest>(9)?;
    if version < 8 {
        let build_request = |id: &GroupId| OffsetFetchRequest::default().with_group_id(id.clone()).with_topics(None);
        return ids
            .iter()
            .map(|id| Ok((Some(id.clone()), connection.enqueue_with_version(&build_request(id), version)?)))
            .collect();
    }
    let build_group_request =
        |id: &GroupId| OffsetFetchRequestGroup::default().with_group_id(id.clone()).with_topics(None);
    let build_request =
        |ids: &[GroupId]| OffsetFetchRequest::default().with_groups(ids.iter().map(build_group_request).collect());
    ids.chunks(GROUPS_PER_FETCH)
        .map(|ids| Ok((None, connection.enqueue_with_version(&build_request(ids), version)?)))
        .collect()
}
