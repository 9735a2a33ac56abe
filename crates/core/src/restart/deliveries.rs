//! Suppresses the start of a process whose next exit could make RabbitMQ drop messages.
//!
//! Each exit redelivers what the process had prefetched, and a quorum queue without a dead-letter exchange drops a
//! message that exceeds its delivery limit. A message moves between replicas, so they share the limit equally.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{DataLossRisk, RestartHistory, RestartInput, SuppressionReason};
use crate::{
    Name,
    report::GroupReport,
    snapshot::{Condition, PartitionRole},
    verdict::VerdictReason,
};

/// RabbitMQ's statistics can be this old, so an empty queue proves nothing sooner after a start or an exit.
const STATISTICS_DELAY: Duration = Duration::from_secs(10);
/// A shorter run may have acknowledged other messages while the one that made it crash was still prefetched.
const MIN_STABLE_DURATION: Duration = Duration::from_secs(60);
/// The most messages that a quorum queue delivers to one consumer without an acknowledgement, by default.
const MAX_PREFETCH_COUNT: u64 = 2000;
/// A skip returns the hung consumer's other messages when it closes that connection, and again when it closes its own.
pub(super) const SKIP_RETURN_COUNT: u32 = 2;
/// With this many exits left or fewer, the next start of a crash loop will soon be suppressed.
const NEAR_LIMIT_EXIT_COUNT: u32 = 20;

/// Among the process's queues that have no dead-letter exchange, the delivery limit that allows the fewest exits.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct DeliveryLimit {
    group: Name,
    limit: u32,
    /// The most consumer connections that the queue has had at once since it was last empty.
    #[serde(default)]
    replica_count: u32,
}

impl DeliveryLimit {
    /// Returns one replica's share of `limit`.
    fn get_max_exit_count(&self) -> u32 {
        (self.limit / self.replica_count.max(1)).max(1)
    }
}

/// The progress of the queues since the process last started or exited.
#[derive(Debug, Default)]
pub(super) struct DeliveryProgress {
    /// For each queue, the count of finished messages at which those that waited at the first scan are finished.
    drained_counts: BTreeMap<Name, u64>,
    /// Also set while the backlog is unknown.
    has_backlog: bool,
}

fn find_limit(group: &GroupReport) -> Option<u32> {
    group.summary.reasons.iter().find_map(|verdict_reason| match verdict_reason {
        VerdictReason::Condition(Condition::DeliveryLimit(limit)) => Some(*limit),
        _ => None,
    })
}

fn build_limit(group: &GroupReport, previous: Option<&DeliveryLimit>) -> Option<DeliveryLimit> {
    let limit = find_limit(group)?;
    let connections = BTreeSet::from_iter(group.members.iter().map(|member| (&member.host, member.port)));
    // Replicas that crash are seldom listed at the same time, so the count falls only while no message waits.
    let is_idle = group.summary.lag == Some(0) && !connections.is_empty();
    let previous = previous.filter(|previous| previous.group == group.summary.name && !is_idle);
    let replica_count = previous.map_or(0, |previous| previous.replica_count).max(connections.len() as u32);
    Some(DeliveryLimit { group: group.summary.name.clone(), limit, replica_count })
}

impl DeliveryProgress {
    /// Updates the limit and the exit count in `history`. `age` is the time since the process last started or exited.
    pub fn observe_scan(&mut self, history: &mut RestartHistory, input: &RestartInput, age: Duration) {
        let iter_groups = || input.groups.iter().map(|(group, _)| *group);
        let is_readable = matches!(input.cluster, Some((_, None)))
            && !input.groups.is_empty()
            && iter_groups().all(|group| group.summary.lag.is_some());
        let limits = iter_groups().filter_map(|group| build_limit(group, history.delivery_limit.as_ref()));
        let lowest_limit = limits.min_by_key(DeliveryLimit::get_max_exit_count);
        if is_readable || lowest_limit.is_some() {
            history.delivery_limit = lowest_limit;
        }
        let is_relevant = |group: &&GroupReport| {
            history.delivery_limit.is_none() || group.summary.lag.is_none() || find_limit(group).is_some()
        };
        let relevant_groups = Vec::from_iter(iter_groups().filter(is_relevant));
        self.has_backlog =
            relevant_groups.is_empty() || relevant_groups.iter().any(|group| group.summary.lag != Some(0));
        if age < STATISTICS_DELAY || relevant_groups.is_empty() {
            return;
        }
        let drained_count = relevant_groups.iter().filter(|group| self.update_drained(group, age)).count();
        if drained_count == relevant_groups.len() {
            history.redelivery_count = 0;
        }
    }

    /// Returns whether the messages that earlier runs had prefetched from `group` are finished.
    fn update_drained(&mut self, group: &GroupReport, age: Duration) -> bool {
        let main_partition = group.partitions.iter().find(|partition| partition.role == PartitionRole::Main);
        match (group.summary.lag, main_partition.and_then(|partition| partition.finished_count)) {
            (Some(0), _) => true,
            (Some(lag), Some(finished_count)) => {
                let entry = self.drained_counts.entry(group.summary.name.clone());
                let drained_count = *entry.or_insert(finished_count + lag.min(MAX_PREFETCH_COUNT));
                age >= MIN_STABLE_DURATION && finished_count >= drained_count
            }
            _ => false,
        }
    }

    pub fn has_backlog(&self) -> bool {
        self.has_backlog
    }
}

impl RestartHistory {
    pub(super) fn get_remaining_exit_count(&self) -> Option<u32> {
        Some(self.delivery_limit.as_ref()?.get_max_exit_count().saturating_sub(self.redelivery_count))
    }

    /// Returns how often a waiting message can have been delivered after `restart_count` more restarts of this
    /// process. If one restart would use up this replica's share, the result is at least the delivery limit.
    pub(super) fn get_max_delivery_count(&self, restart_count: u32) -> u32 {
        let local_count = self.redelivery_count.saturating_add(restart_count);
        match &self.delivery_limit {
            Some(delivery_limit) if self.redelivery_count.saturating_add(1) >= delivery_limit.get_max_exit_count() => {
                local_count.max(delivery_limit.limit)
            }
            _ => local_count,
        }
    }

    pub(super) fn is_near_delivery_limit(&self) -> bool {
        self.get_remaining_exit_count().is_some_and(|count| count <= NEAR_LIMIT_EXIT_COUNT)
    }

    /// Returns why the process must not be started, if one more exit could exceed a delivery limit.
    pub fn get_start_suppression(&self) -> Option<SuppressionReason> {
        let DeliveryLimit { group, limit, .. } = self.delivery_limit.clone()?;
        let suppression = SuppressionReason::DataLossRisk { group, risk: DataLossRisk::DeliveryLimit(limit) };
        (self.get_remaining_exit_count() == Some(0)).then_some(suppression)
    }
}
