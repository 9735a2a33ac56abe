//! Checks that a broker has loaded the groups that it coordinates.
//!
//! ListGroups silently omits the groups of an offsets partition that the broker has not begun to load. A request about
//! one group fails in that case, so one nonexistent group is described for each partition. That creates nothing.

use anyhow::Result;
use foldhash::HashMap;
use kafka_protocol::{
    messages::{DescribeGroupsRequest, GroupId, metadata_response::MetadataResponseTopic},
    protocol::StrBytes,
};

use super::{
    codes::{COORDINATOR_LOADING, COORDINATOR_NOT_AVAILABLE, GROUP_DENIED, GROUP_NOT_FOUND, NOT_COORDINATOR},
    connection::{Connection, Pending},
};

const PROBE_ID_PREFIX: &str = "mqwarden-probe-";

/// Ordered so that the maximum is the state of the whole cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Readiness {
    Loaded,
    Unchecked,
    /// The account may not describe the probe groups.
    Denied,
    Loading,
}

/// Returns, for each leader of `offsets_topic`, one group id for each partition that it leads.
pub fn build_probe_ids(offsets_topic: &MetadataResponseTopic) -> HashMap<i32, Vec<GroupId>> {
    let partition_count = offsets_topic.partitions.len() as u32;
    let leaders: HashMap<_, _> =
        offsets_topic.partitions.iter().map(|partition| (partition.partition_index, partition.leader_id.0)).collect();
    let mut ids_by_leader = HashMap::<i32, Vec<GroupId>>::default();
    for id in (0..partition_count).map(format_probe_id) {
        if let Some(leader) = leaders.get(&get_offsets_partition(&id, partition_count)) {
            ids_by_leader.entry(*leader).or_default().push(GroupId(StrBytes::from_string(id)));
        }
    }
    ids_by_leader
}

/// The suffix is `index` in base 31, so consecutive indexes have consecutive hashes and map to distinct partitions.
fn format_probe_id(index: u32) -> String {
    let digits = [index / (31 * 31), index / 31, index].map(|digit| char::from(b'A' + (digit % 31) as u8));
    PROBE_ID_PREFIX.chars().chain(digits).collect()
}

/// Computes the broker's `abs(groupId.hashCode()) % partitionCount` for an ASCII `group_id`.
fn get_offsets_partition(group_id: &str, partition_count: u32) -> i32 {
    let hash = group_id.bytes().fold(0i32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
    (hash.unsigned_abs() % partition_count) as i32
}

pub fn send_probe(connection: &mut Connection, ids: &[GroupId]) -> Result<Pending<DescribeGroupsRequest>> {
    connection.enqueue(&DescribeGroupsRequest::default().with_groups(ids.to_vec()), 5)
}

pub async fn receive_probe(connection: &mut Connection, pending: Pending<DescribeGroupsRequest>) -> Result<Readiness> {
    let groups = connection.receive(pending).await?.groups;
    let states = groups.iter().map(|group| match group.error_code {
        0 | GROUP_NOT_FOUND => Readiness::Loaded,
        COORDINATOR_LOADING | COORDINATOR_NOT_AVAILABLE | NOT_COORDINATOR => Readiness::Loading,
        GROUP_DENIED => Readiness::Denied,
        _ => Readiness::Unchecked,
    });
    Ok(states.max().unwrap_or(Readiness::Unchecked))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn probe_ids_cover_every_offsets_partition() {
        for partition_count in (1..=100).chain([961, 1000, 10_000]) {
            let get_partition = |index| get_offsets_partition(&format_probe_id(index), partition_count);
            assert_eq!(BTreeSet::from_iter((0..partition_count).map(get_partition)).len(), partition_count as usize);
        }
    }
}
