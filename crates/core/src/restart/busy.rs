//! `--heartbeat-when-busy`: a heartbeat is owed once the broker shows a delivery that followed the last heartbeat.
//!
//! A commit lags its delivery by an unknown interval, so an advance alone proves nothing. An offset was certainly
//! delivered after the heartbeat if it was produced after it, or if two earlier commits have been seen since. A probe
//! then confirms that the offsets hold a message, since transaction markers and filtered tags are committed too.

use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    RestartInput,
    membership::{MembershipState, has_condition},
};
use crate::{
    Name,
    report::{GroupReport, PartitionReport},
    snapshot::{BrokerKind, Condition, Member, PartitionId, PartitionRole},
    track::STATISTICS_DELAY,
};

/// This many commits after a heartbeat may be for the messages before it: one in flight, and the next periodic one.
const MAX_LATE_COMMIT_COUNT: u32 = 2;
/// A commit that moves after a stall of this length, or of `idle_after` if that is longer, is taken for a reset.
const MIN_RESET_STALL: Duration = Duration::from_secs(16);
/// RocketMQ clients rebalance every 20 s, so the owners may be outdated for this long after a membership change.
const ROCKETMQ_REBALANCE_DURATION: Duration = Duration::from_secs(30);
/// Covers a `collect_statistics_interval` of one minute.
const MAX_STATISTICS_DELAY: Duration = Duration::from_secs(65);
const MAX_CHECKS_PER_SCAN: usize = 8;

/// Why the broker cannot show the deliveries to a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UnobservableReason {
    Unidentified,
    /// The members share every queue, as RocketMQ's POP consumers do.
    SharedPartitions,
    SqlFilter,
    ReadDenied,
    /// The RabbitMQ channel has no statistics, or also consumes a queue that is not supervised.
    NoChannelCounter,
}

/// Committed offsets that must be probed for a deliverable message.
#[derive(Clone, Debug, PartialEq)]
pub struct DeliveryCheck {
    pub group: Name,
    pub partition_id: Arc<PartitionId>,
    pub offsets: Range<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DeliveryCheckResult {
    Delivered,
    /// Holds the offset before which there is no deliverable message.
    EmptyUntil(i64),
    Unobservable(UnobservableReason),
}

/// A RabbitMQ channel that consumes the queue `group`.
#[derive(Clone, Debug, PartialEq)]
pub struct ChannelDeliveries {
    pub group: Name,
    pub channel: Name,
    pub owner: Arc<Member>,
    /// The deliveries since the channel opened. `None` if they cannot be attributed to the supervised queues.
    pub delivery_count: Option<u64>,
}

/// What one scan shows about deliveries, besides its report.
#[derive(Debug, Default)]
pub struct DeliveryObservations {
    /// The last heartbeat may be later than the start of the scan.
    pub has_concurrent_heartbeat: bool,
    pub check_results: Vec<(DeliveryCheck, DeliveryCheckResult)>,
    pub channels: Vec<ChannelDeliveries>,
}

#[derive(Debug)]
struct PartitionBaseline {
    committed: Option<i64>,
    /// No offset from here on was delivered before the last heartbeat.
    first_owed_offset: i64,
    commit_count: u32,
    stall_duration: Duration,
}

#[derive(Debug, Default)]
struct GroupBaselines {
    members: Vec<Arc<Member>>,
    /// The time since `members` changed.
    stable_duration: Duration,
    partitions: BTreeMap<Arc<PartitionId>, PartitionBaseline>,
}

/// The state of one run of the process.
#[derive(Debug, Default)]
pub(super) struct BusyState {
    /// The group whose delivery no heartbeat has followed.
    pub owing_group: Option<Name>,
    pub unobservable_reason: Option<UnobservableReason>,
    check_failure: Option<UnobservableReason>,
    /// `None` until the first heartbeat.
    heartbeat_age: Option<Duration>,
    groups: BTreeMap<Name, GroupBaselines>,
    channel_baselines: BTreeMap<Name, u64>,
}

/// The input of `BusyState::observe_scan`.
pub(super) struct BusyScan<'a> {
    pub input: &'a RestartInput<'a>,
    pub deliveries: &'a DeliveryObservations,
    pub memberships: &'a BTreeMap<Name, MembershipState>,
    pub idle_after: Duration,
    pub elapsed: Duration,
}

impl BusyScan<'_> {
    fn is_local(&self, group: &Name, member: &Arc<Member>) -> bool {
        self.memberships.get(group).is_some_and(|membership| membership.is_local_member(member))
    }
}

impl BusyState {
    /// Makes the next scan take new baselines. An owed heartbeat stays owed.
    pub fn discard_baselines(&mut self) {
        self.groups.values_mut().for_each(|group| group.partitions.clear());
        self.channel_baselines.clear();
    }

    pub fn observe_scan(&mut self, scan: &BusyScan) {
        self.heartbeat_age = self.heartbeat_age.map(|age| age + scan.elapsed);
        if scan.input.has_heartbeat {
            self.heartbeat_age = Some(Duration::ZERO);
            self.owing_group = None;
            self.discard_baselines();
        }
        let Some((kind, None)) = scan.input.cluster else { return self.discard_baselines() };
        let mut previous_groups = std::mem::take(&mut self.groups);
        for (group, _) in &scan.input.groups {
            let previous = previous_groups.remove(&group.summary.name).unwrap_or_default();
            let baselines = self.observe_group(scan, kind, group, previous);
            self.groups.insert(group.summary.name.clone(), baselines);
        }
        self.apply_check_results(&scan.deliveries.check_results);
        self.observe_channels(scan);
        let mut reasons = scan.input.groups.iter().filter_map(|(group, _)| find_unobservable_reason(scan, group));
        self.unobservable_reason = reasons.next().or(self.check_failure);
    }

    fn observe_group(
        &self,
        scan: &BusyScan,
        kind: BrokerKind,
        group: &GroupReport,
        mut previous: GroupBaselines,
    ) -> GroupBaselines {
        let is_local = |member: &Arc<Member>| scan.is_local(&group.summary.name, member);
        let is_rebalancing = has_condition(group, Condition::Rebalancing);
        if previous.members != group.members || is_rebalancing {
            previous = GroupBaselines { members: group.members.clone(), ..GroupBaselines::default() };
        } else {
            previous.stable_duration += scan.elapsed;
        }
        let mut previous_partitions = std::mem::take(&mut previous.partitions);
        let has_outdated_owners = kind == BrokerKind::RocketMq
            && previous.stable_duration < ROCKETMQ_REBALANCE_DURATION
            && !group.members.iter().all(is_local);
        if is_rebalancing || has_outdated_owners || scan.deliveries.has_concurrent_heartbeat {
            return previous;
        }
        let is_owned = |partition: &&PartitionReport| {
            partition.role == PartitionRole::Main && partition.owner.as_ref().is_some_and(is_local)
        };
        let partitions = group.partitions.iter().filter(is_owned).filter_map(|partition| {
            let baseline = previous_partitions.remove(&partition.partition_id);
            Some((partition.partition_id.clone(), self.update_baseline(baseline, partition, scan.idle_after)?))
        });
        GroupBaselines { partitions: partitions.collect(), ..previous }
    }

    fn update_baseline(
        &self,
        previous: Option<PartitionBaseline>,
        partition: &PartitionReport,
        idle_after: Duration,
    ) -> Option<PartitionBaseline> {
        let committed = partition.committed;
        let end = partition.end?;
        let is_reset = |previous: &PartitionBaseline| {
            committed < previous.committed
                || (committed > previous.committed && previous.stall_duration >= idle_after.max(MIN_RESET_STALL))
        };
        let mut baseline = previous.filter(|previous| !is_reset(previous)).unwrap_or(PartitionBaseline {
            committed,
            first_owed_offset: committed.filter(|_| self.heartbeat_age.is_none()).unwrap_or(end),
            commit_count: 0,
            stall_duration: Duration::ZERO,
        });
        if let Some(offset) = committed.filter(|_| committed > baseline.committed) {
            baseline.commit_count = baseline.commit_count.saturating_add(1);
            if baseline.commit_count == MAX_LATE_COMMIT_COUNT {
                baseline.first_owed_offset = baseline.first_owed_offset.min(offset);
            }
        }
        Some(PartitionBaseline { committed, stall_duration: partition.stall_duration, ..baseline })
    }

    fn apply_check_results(&mut self, results: &[(DeliveryCheck, DeliveryCheckResult)]) {
        for (check, result) in results {
            let group = self.groups.get_mut(&check.group);
            let baseline = group.and_then(|group| group.partitions.get_mut(&check.partition_id));
            // A heartbeat since the request has replaced the baseline.
            let is_current = |baseline: &&mut PartitionBaseline| {
                baseline.first_owed_offset == check.offsets.start && baseline.committed >= Some(check.offsets.end)
            };
            let Some(baseline) = baseline.filter(is_current) else { continue };
            self.check_failure = None;
            match *result {
                DeliveryCheckResult::Delivered => self.owing_group = Some(check.group.clone()),
                DeliveryCheckResult::EmptyUntil(offset) => baseline.first_owed_offset = offset.min(check.offsets.end),
                DeliveryCheckResult::Unobservable(reason) => {
                    baseline.first_owed_offset = check.offsets.end;
                    self.check_failure = Some(reason);
                }
            }
        }
    }

    /// RabbitMQ's counters are delayed, so a baseline follows its counter until that must include the last heartbeat.
    fn observe_channels(&mut self, scan: &BusyScan) {
        let statistics_delay = (scan.idle_after / 8).clamp(STATISTICS_DELAY, MAX_STATISTICS_DELAY);
        let previous_baselines = std::mem::take(&mut self.channel_baselines);
        if self.heartbeat_age.is_some_and(|age| age < statistics_delay) {
            return;
        }
        for channel in scan.deliveries.channels.iter().filter(|channel| scan.is_local(&channel.group, &channel.owner)) {
            let Some(count) = channel.delivery_count else { continue };
            let initial_baseline = if self.heartbeat_age.is_some() { count } else { 0 };
            let baseline = previous_baselines.get(&channel.channel).copied().unwrap_or(initial_baseline);
            if count > baseline {
                self.owing_group = Some(channel.group.clone());
            }
            self.channel_baselines.insert(channel.channel.clone(), baseline.min(count));
        }
    }

    /// Returns the offsets that were committed after the last heartbeat, and are not known to hold a message.
    pub fn list_checks(&self) -> Vec<DeliveryCheck> {
        let groups = self.groups.iter().filter(|_| self.owing_group.is_none());
        let checks = groups.flat_map(|(group, baselines)| {
            baselines.partitions.iter().filter_map(|(partition_id, baseline)| {
                let offsets = baseline.first_owed_offset..baseline.committed?;
                Some(DeliveryCheck { group: group.clone(), partition_id: partition_id.clone(), offsets })
            })
        });
        let mut checks = Vec::from_iter(checks.filter(|check| !check.offsets.is_empty()));
        checks.sort_by_key(|check| check.offsets.start - check.offsets.end);
        checks.truncate(MAX_CHECKS_PER_SCAN);
        checks
    }
}

fn find_unobservable_reason(scan: &BusyScan, group: &GroupReport) -> Option<UnobservableReason> {
    let name = &group.summary.name;
    let mut channels = scan.deliveries.channels.iter().filter(|channel| channel.group == *name);
    if !group.members.iter().any(|member| scan.is_local(name, member)) {
        Some(UnobservableReason::Unidentified)
    } else if channels.any(|channel| channel.delivery_count.is_none() && scan.is_local(name, &channel.owner)) {
        Some(UnobservableReason::NoChannelCounter)
    } else {
        let is_unowned = |partition: &PartitionReport| partition.owner.is_none() && partition.end.is_some();
        let is_shared = !group.partitions.is_empty() && group.partitions.iter().all(is_unowned);
        (is_shared && !has_condition(group, Condition::Rebalancing)).then_some(UnobservableReason::SharedPartitions)
    }
}
