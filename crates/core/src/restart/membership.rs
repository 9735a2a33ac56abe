//! Tracks the membership and the stall timers of one run of a process in one group.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{
    Membership, RestartCause, SuppressionReason,
    identity::{Identity, Ownership, ProcessSockets},
    predecessors::Predecessors,
};
use crate::{
    glob::Glob,
    report::{GroupReport, PartitionReport},
    snapshot::{Condition, Member, PartitionId, PartitionRole},
    verdict::{Stall, Verdict, VerdictReason},
};

/// The timeouts that apply to one group.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Timeouts {
    pub alert_after: Duration,
    pub restart_after: Duration,
    pub grace_period: Duration,
    /// How long after it joins a healthy client may make its first commit.
    pub first_commit_delay: Duration,
}

/// A reason to restart, with the suppression that arises from its own group.
#[derive(Clone, Debug)]
pub(super) struct RestartCandidate {
    pub cause: RestartCause,
    /// How long `cause` has lasted.
    pub duration: Duration,
    pub timeouts: Timeouts,
    pub suppression: Option<SuppressionReason>,
    /// Another replica may be the cause, so a restart needs a slot.
    pub is_contested: bool,
}

#[derive(Debug, Default)]
struct PartitionOwnership {
    /// The last known owner.
    owner: Option<Arc<Member>>,
    /// The part of the stall timer that elapsed under another owner or in a rebalance.
    excluded_duration: Duration,
}

#[derive(Debug, Default)]
pub(super) struct MembershipState {
    identity: Identity,
    pub predecessors: Predecessors,
    members: Option<Vec<Arc<Member>>>,
    /// The time in which this run was able to consume.
    eligible_duration: Duration,
    /// The time since the process started or the group was last unobservable. It bounds the wait for a join.
    join_duration: Duration,
    has_joined: bool,
    /// Unlike `has_joined`, it is not reset by an outage.
    has_ever_joined: bool,
    /// Since it joined, some member has been recognized as the process.
    is_join_confirmed: bool,
    /// The time since the last scan at which the cluster could not be read.
    since_outage: Option<Duration>,
    missing_duration: Duration,
    /// The time since the member list last changed.
    stable_duration: Duration,
    stall_duration: Duration,
    /// Has an entry for each partition with a running stall timer.
    ownership: BTreeMap<Arc<PartitionId>, PartitionOwnership>,
    /// The members at the last scan outside a rebalance.
    stable_members: Vec<Arc<Member>>,
}

pub(super) fn has_condition(group: &GroupReport, condition: Condition) -> bool {
    group.summary.reasons.contains(&VerdictReason::Condition(condition))
}

/// Returns the suppression for an `unknown` or `blocked` verdict.
pub(super) fn find_verdict_suppression(group: &GroupReport) -> Option<SuppressionReason> {
    let summary = &group.summary;
    let verdict_reason =
        summary.reasons.first().filter(|_| matches!(summary.verdict, Verdict::Unknown | Verdict::Blocked));
    Some(SuppressionReason::Verdict { group: summary.name.clone(), verdict_reason: Box::new(verdict_reason?.clone()) })
}

impl MembershipState {
    /// With `may_follow_outage` the process is already running, and may be reconnecting after an unobserved outage.
    pub fn new(predecessors: Predecessors, may_follow_outage: bool) -> Self {
        Self { predecessors, since_outage: may_follow_outage.then_some(Duration::ZERO), ..Self::default() }
    }

    pub fn is_local_member(&self, member: &Arc<Member>) -> bool {
        self.identity.get_ownership(member) == Ownership::Local
    }

    pub fn is_remote_member(&self, member: &Arc<Member>) -> bool {
        self.identity.get_ownership(member) == Ownership::Remote
    }

    /// Returns the membership at the last scan, without its `group`.
    pub fn to_membership(&self) -> Membership {
        let list_members = |ownership: Ownership| {
            let members = self.members.iter().flatten();
            members.filter(|member| self.identity.get_ownership(member) == ownership).cloned().collect()
        };
        Membership {
            local_members: list_members(Ownership::Local),
            ambiguous_members: list_members(Ownership::Unknown),
            is_missing: !self.missing_duration.is_zero(),
            ..Membership::default()
        }
    }

    /// Returns whether the sockets of the process must be read again.
    pub fn needs_socket_refresh(&self, group: &GroupReport, timeouts: Timeouts) -> bool {
        self.members.as_ref() != Some(&group.members)
            || self.identity.is_missing()
            || (!self.identity.is_member() && group.summary.stall_duration >= timeouts.alert_after)
    }

    pub fn identify_members(
        &mut self,
        group: &GroupReport,
        client_id: Option<&Glob>,
        process_sockets: &ProcessSockets,
    ) {
        if group.summary.consumer_count.is_some() {
            self.identity.update_members(&group.members, client_id, process_sockets);
            self.predecessors.remove_connected(process_sockets);
        }
    }

    /// Advances the timers, and returns the duration of a stall that has just ended without a membership change.
    /// `former_members` are the members of earlier runs of the process.
    pub fn advance_timers(
        &mut self,
        group: &GroupReport,
        former_members: &[Arc<Member>],
        has_outage: bool,
        timeouts: Timeouts,
        elapsed: Duration,
    ) -> Option<Duration> {
        let summary = &group.summary;
        let is_unobservable = has_outage || find_verdict_suppression(group).is_some();
        let is_rebalancing = has_condition(group, Condition::Rebalancing);
        let has_same_members = self.members.as_ref() == Some(&group.members);
        self.stable_duration = if has_same_members && !is_unobservable && !is_rebalancing {
            self.stable_duration + elapsed
        } else {
            Duration::ZERO
        };
        if !has_same_members {
            self.members = Some(group.members.clone());
        }
        self.since_outage =
            if has_outage { Some(Duration::ZERO) } else { self.since_outage.map(|duration| duration + elapsed) };
        if is_unobservable {
            // A client needs the same grace period to reconnect as to start.
            let max_duration = timeouts.restart_after.saturating_sub(timeouts.grace_period);
            self.eligible_duration = self.eligible_duration.min(max_duration);
            self.missing_duration = self.missing_duration.min(max_duration);
            self.join_duration = Duration::ZERO;
            self.has_joined = false;
        } else if is_rebalancing {
            self.exclude_rebalance(group, elapsed);
        } else {
            let may_be_local = |member| self.identity.get_ownership(member) != Ownership::Remote;
            if !self.is_join_confirmed && self.predecessors.may_hide_join(group, &self.identity, former_members) {
                // The process can have joined at any time until now, so `restart_after` has not begun to elapse.
                // An unidentified member that was taken for the process may have been another replica.
                self.has_joined = false;
                self.has_ever_joined = false;
                self.eligible_duration = Duration::ZERO;
                self.join_duration += elapsed;
            } else if !self.has_joined && group.members.iter().any(may_be_local) {
                self.has_joined = true;
                // `restart_after` is measured from the first join.
                if !std::mem::replace(&mut self.has_ever_joined, true) {
                    self.eligible_duration = Duration::ZERO;
                }
            } else {
                self.eligible_duration += elapsed;
                self.join_duration += elapsed;
            }
            self.is_join_confirmed |=
                self.has_ever_joined && group.members.iter().any(|member| self.identity.is_probably_local(member));
            self.record_owners(group);
            let is_missing = self.identity.is_missing() && summary.consumer_count.is_some();
            self.missing_duration = if is_missing { self.missing_duration + elapsed } else { Duration::ZERO };
        }
        let previous_stall_duration = std::mem::replace(&mut self.stall_duration, summary.stall_duration);
        (summary.stall_duration < previous_stall_duration && self.stable_duration > previous_stall_duration)
            .then_some(previous_stall_duration + elapsed)
    }

    /// Excludes `elapsed` from the stall timers, which keep running in a rebalance although no member can commit.
    fn exclude_rebalance(&mut self, group: &GroupReport, elapsed: Duration) {
        for partition in group.partitions.iter().filter(|partition| !partition.stall_duration.is_zero()) {
            let entry = self.ownership.entry(partition.partition_id.clone()).or_default();
            entry.excluded_duration = partition.stall_duration.min(entry.excluded_duration + elapsed);
        }
    }

    /// Excludes the stall time before a reassignment, so that a partition's new owner gets the full timeout.
    fn record_owners(&mut self, group: &GroupReport) {
        let has_membership_changed = self.stable_members != group.members && !group.members.is_empty();
        let mut previous_ownership = std::mem::take(&mut self.ownership);
        for partition in group.partitions.iter().filter(|partition| !partition.stall_duration.is_zero()) {
            let build_initial_entry =
                || PartitionOwnership { owner: partition.owner.clone(), excluded_duration: Duration::ZERO };
            let PartitionOwnership { owner: previous_owner, excluded_duration } = previous_ownership
                .remove(&partition.partition_id)
                .filter(|entry| entry.excluded_duration <= partition.stall_duration)
                .unwrap_or_else(build_initial_entry);
            let is_reassigned = match &partition.owner {
                Some(owner) => {
                    previous_owner.as_ref() != Some(owner) && (previous_owner.is_some() || has_membership_changed)
                }
                None => has_membership_changed,
            };
            let owner = partition.owner.clone().or(previous_owner.filter(|_| !has_membership_changed));
            let is_remote =
                partition.owner.as_ref().is_some_and(|owner| self.identity.get_ownership(owner) == Ownership::Remote);
            let excluded_duration =
                if is_reassigned || is_remote { partition.stall_duration } else { excluded_duration };
            self.ownership.insert(partition.partition_id.clone(), PartitionOwnership { owner, excluded_duration });
        }
        self.stable_members.clone_from(&group.members);
    }

    /// Returns the group's reason to restart, if it has one.
    pub fn find_candidate(&self, group: &GroupReport, timeouts: Timeouts) -> Option<RestartCandidate> {
        let stall_candidate = self.find_stall_candidate(group, timeouts);
        let missing_candidate = (self.missing_duration >= timeouts.alert_after).then(|| RestartCandidate {
            cause: RestartCause::Missing { group: group.summary.name.clone(), duration: self.missing_duration },
            duration: self.missing_duration,
            timeouts,
            suppression: None,
            is_contested: false,
        });
        let candidate = match stall_candidate {
            Some(candidate) if candidate.suppression.is_none() || missing_candidate.is_none() => candidate,
            _ => missing_candidate?,
        };
        // Kafka lists a member after an outage whether or not it has reconnected.
        let is_reconnecting = self.since_outage.is_some_and(|duration| duration < timeouts.grace_period);
        let is_joining = !self.has_joined && self.join_duration < timeouts.grace_period;
        // An unidentified member may be another replica, so it does not end the grace period.
        let is_unconfirmed = !self.is_join_confirmed && self.predecessors.is_within_grace(timeouts.grace_period);
        let is_starting = self.eligible_duration < timeouts.restart_after.max(timeouts.first_commit_delay)
            || is_joining
            || is_unconfirmed
            || is_reconnecting;
        let suppression = find_verdict_suppression(group)
            .or(has_condition(group, Condition::Rebalancing).then_some(SuppressionReason::Rebalancing))
            .or(candidate.suppression)
            .or(is_starting.then_some(SuppressionReason::Starting));
        Some(RestartCandidate { suppression, ..candidate })
    }

    fn find_stall_candidate(&self, group: &GroupReport, timeouts: Timeouts) -> Option<RestartCandidate> {
        let summary = &group.summary;
        let worst_stall = summary.find_stall()?;
        // A console rule's shorter `stall_after` may have produced the verdict.
        if worst_stall.stall_duration < timeouts.alert_after {
            return None;
        }
        let get_ownership =
            |partition: &PartitionReport| partition.owner.as_ref().map(|owner| self.identity.get_ownership(owner));
        let overdue_partitions =
            group.partitions.iter().filter(|partition| partition.stall_duration >= timeouts.alert_after);
        // Partitions with a known owner come first, since a stalled queue without one only waits for a stalled
        // prefetch.
        let partition = overdue_partitions.min_by_key(|partition| {
            let owner = get_ownership(partition);
            (
                owner.is_none(),
                owner,
                std::cmp::Reverse(partition.stall_duration),
                partition.partition_id != worst_stall.partition_id,
            )
        })?;
        let stall = Stall {
            partition_id: partition.partition_id.clone(),
            role: partition.role,
            committed: partition.committed,
            stall_duration: partition.stall_duration,
            backlog_count: partition.lag.unwrap_or(0),
            owner: partition.owner.clone(),
            message: worst_stall.message.clone().filter(|_| partition.partition_id == worst_stall.partition_id),
            ..*worst_stall
        };
        let has_replicas =
            summary.consumer_count.is_none_or(|count| count > 1) || has_condition(group, Condition::SelfAssigned);
        let is_all_local = !group.members.is_empty()
            && group.members.iter().all(|member| self.identity.get_ownership(member) == Ownership::Local);
        let excluded_duration =
            self.ownership.get(&partition.partition_id).map_or(Duration::ZERO, |entry| entry.excluded_duration);
        let takeover_suppression = (partition.stall_duration.saturating_sub(excluded_duration)
            < timeouts.restart_after)
            .then_some(SuppressionReason::Starting);
        // A queue's timer can start before that of the prefetch which has its messages and identifies their owner.
        let is_prefetch =
            |partition: &&PartitionReport| partition.role == PartitionRole::Prefetch && partition.lag > Some(0);
        let prefetch_ownership = group.partitions.iter().filter(is_prefetch).filter_map(get_ownership).min();
        let is_remote = get_ownership(partition).or(prefetch_ownership) == Some(Ownership::Remote);
        Some(RestartCandidate {
            cause: RestartCause::Stalled { group: summary.name.clone(), stall: Box::new(stall) },
            duration: partition.stall_duration,
            timeouts,
            suppression: is_remote.then_some(SuppressionReason::RemoteOwner).or(takeover_suppression),
            is_contested: has_replicas && !is_all_local && get_ownership(partition) != Some(Ownership::Local),
        })
    }
}
