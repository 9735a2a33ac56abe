//! Counts the restarts that have failed at one position, and reports its message as a poison suspect.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    RestartCause, RestartConstraints, RestartInput, Restarter, SkipNotice, decision::CRASH_LOOP_THRESHOLD, membership,
};
use crate::{
    Name,
    report::{GroupReport, PartitionReport},
    snapshot::{Condition, Member, PartitionId, PartitionRole},
};

/// A stall that restarts have not ended, and at which nothing would suppress another restart.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoisonSuspect {
    pub group: Name,
    /// On RabbitMQ, the queue or the prefetch of the hung consumer.
    pub partition_id: Arc<PartitionId>,
    pub committed: Option<i64>,
    pub owner: Option<Arc<Member>>,
    /// The restart timeout, which is also the minimum time between two steps of a trial.
    pub restart_after: Duration,
    /// Set if the supervisor's own flags or rules enable `on_poison`.
    pub max_skips: Option<u32>,
    /// How often the process may still return its messages, if RabbitMQ deletes them at a delivery limit.
    pub remaining_return_count: Option<u32>,
}

impl PoisonSuspect {
    /// Returns the partition, or on RabbitMQ the queue.
    pub fn get_durable_id(&self) -> Arc<PartitionId> {
        get_durable_id(&self.partition_id)
    }

    /// Returns whether `group` shows the same stall.
    pub fn is_stalled_in(&self, group: &GroupReport) -> bool {
        group.partitions.iter().any(|partition| {
            partition.partition_id == self.partition_id
                && partition.committed == self.committed
                && partition.owner.as_ref().zip(self.owner.as_ref()).is_none_or(|(left, right)| left == right)
                && !partition.stall_duration.is_zero()
        })
    }
}

/// Returns the commit of `partition`, or its count of finished messages on RabbitMQ.
pub(super) fn get_progress(partition: &PartitionReport) -> Option<i64> {
    partition.committed.or(partition.finished_count.map(|count| count as i64))
}

/// Maps a RabbitMQ prefetch, which ends with its consumer, to its queue. Other ids are unchanged.
fn get_durable_id(partition_id: &Arc<PartitionId>) -> Arc<PartitionId> {
    match partition_id.index {
        Some(_) => partition_id.clone(),
        None => Arc::new(PartitionId { broker: None, ..(**partition_id).clone() }),
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct FailedPosition {
    group: Name,
    partition_id: Arc<PartitionId>,
    /// `None` without a commit, and for a prefetch, since other consumers advance its queue.
    progress: Option<i64>,
    restart_count: u32,
    /// `on_poison` has moved the group here, and the consumer has not advanced since.
    pub is_in_trial: bool,
}

impl FailedPosition {
    pub fn from_trial(notice: &SkipNotice) -> Self {
        Self {
            group: notice.group.clone(),
            partition_id: notice.partition_id.clone(),
            progress: notice.progress,
            restart_count: 0,
            is_in_trial: true,
        }
    }

    pub fn is_skipped_by(&self, notice: &SkipNotice) -> bool {
        // The notice of a manual skip has no topic id.
        let partition_id = PartitionId { topic_id: self.partition_id.topic_id, ..(*notice.partition_id).clone() };
        self.group == notice.group && *self.partition_id == partition_id
    }

    fn find_group<'a>(&self, input: &RestartInput<'a>) -> Option<&'a GroupReport> {
        input.groups.iter().map(|(group, _)| *group).find(|group| group.summary.name == self.group)
    }

    /// Returns whether `input` shows the group at another position, or without that backlog.
    fn is_resolved_in(&self, input: &RestartInput) -> bool {
        let group = self.find_group(input);
        if !matches!(input.cluster, Some((_, None))) || group.is_some_and(|group| group.partitions.is_empty()) {
            return false;
        }
        let mut partitions = group.into_iter().flat_map(|group| &group.partitions);
        partitions.find(|partition| partition.partition_id == self.partition_id).is_none_or(|partition| {
            partition.lag == Some(0)
                || match (self.progress, get_progress(partition)) {
                    // A scan can predate the skip that set `progress`.
                    (Some(previous), Some(current)) => current > previous || (current < previous && !self.is_in_trial),
                    _ => partition.committed.is_some(),
                }
        })
    }
}

/// Returns the partition that `cause` names, or else the one that has been stalled longest.
fn find_stalled_partition<'a>(
    cause: &RestartCause,
    input: &RestartInput<'a>,
) -> Option<(&'a GroupReport, &'a PartitionReport)> {
    let partitions = input.groups.iter().flat_map(|&(group, _)| group.partitions.iter().map(move |item| (group, item)));
    let is_named = |report: &GroupReport, partition: &PartitionReport| match cause {
        RestartCause::Stalled { group, stall } => {
            *group == report.summary.name && stall.partition_id == partition.partition_id
        }
        _ => false,
    };
    partitions
        .filter(|(_, partition)| !partition.stall_duration.is_zero())
        .max_by_key(|(group, partition)| (is_named(group, partition), partition.stall_duration))
}

impl Restarter {
    /// Counts an automatic restart or an exit against the position at which the process is stalled, if any.
    pub(super) fn record_failed_restart(&mut self, cause: &RestartCause, input: &RestartInput) {
        if let Some(position) = &mut self.history.failed_position {
            position.restart_count = position.restart_count.saturating_add(1);
            return;
        }
        self.history.failed_position = find_stalled_partition(cause, input).map(|(group, partition)| FailedPosition {
            group: group.summary.name.clone(),
            partition_id: get_durable_id(&partition.partition_id),
            progress: get_progress(partition).filter(|_| partition.role != PartitionRole::Prefetch),
            restart_count: 1,
            is_in_trial: false,
        });
    }

    pub(super) fn observe_failed_position(&mut self, input: &RestartInput) {
        self.history.failed_position.take_if(|position| position.is_resolved_in(input));
        self.poison_suspect = self.find_poison_suspect(input);
    }

    fn find_poison_suspect(&self, input: &RestartInput) -> Option<PoisonSuspect> {
        let position = self.history.failed_position.as_ref()?;
        let group = position.find_group(input)?;
        let restart_after = if self.stopped_duration.is_some() {
            let min_crash_count = if position.is_in_trial { 1 } else { CRASH_LOOP_THRESHOLD };
            (self.crash_count >= min_crash_count).then_some(self.timeouts.restart_after)?
        } else {
            let candidate = self.candidate.as_ref().filter(|candidate| {
                candidate.suppression.is_none() && candidate.duration >= candidate.timeouts.restart_after
            })?;
            (self.get_remaining_restart_count() == 0).then_some(candidate.timeouts.restart_after)?
        };
        let has_failed = position.is_in_trial || position.restart_count >= self.settings.max_restarts;
        let is_suppressed = !matches!(input.cluster, Some((_, None)))
            || self.data_loss_suppression.is_some()
            || membership::find_verdict_suppression(group).is_some()
            || membership::has_condition(group, Condition::Rebalancing);
        if !has_failed || is_suppressed {
            return None;
        }
        let state = self.run.groups.get(&position.group);
        let is_remote = |owner: &Arc<Member>| state.is_some_and(|state| state.is_remote_member(owner));
        let stalled_partitions = group.partitions.iter().filter(|partition| {
            get_durable_id(&partition.partition_id) == position.partition_id
                && partition.stall_duration >= restart_after
                && !partition.owner.as_ref().is_some_and(is_remote)
        });
        let partition = stalled_partitions.max_by_key(|partition| partition.owner.is_some())?;
        Some(PoisonSuspect {
            group: position.group.clone(),
            partition_id: partition.partition_id.clone(),
            committed: partition.committed,
            owner: partition.owner.clone(),
            restart_after,
            max_skips: None,
            remaining_return_count: self.history.get_remaining_exit_count(),
        })
    }

    /// Returns the suspect of the last scan, unless `constraints` or a dry run would suppress a restart.
    pub fn get_poison_suspect(&self, constraints: RestartConstraints) -> Option<&PoisonSuspect> {
        let is_suppressed = constraints.is_paused
            || constraints.is_silenced
            || self.settings.dry_run
            || self.run.pending_skip.is_some()
            || self.history.get_stop_command().is_some();
        self.poison_suspect.as_ref().filter(|_| !is_suppressed)
    }
}
