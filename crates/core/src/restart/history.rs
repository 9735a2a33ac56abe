//! The state of the restart policy that survives a restart of the supervisor.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{RestartCause, RunCommand, deliveries::DeliveryLimit, failed_position::FailedPosition};
use crate::{Name, get_elapsed, report::GroupReport, snapshot::PartitionRole};

/// How long a healthy wait extends the restart timeout. It covers a task that runs once a month.
const HEALTHY_WAIT_TTL: Duration = Duration::from_secs(35 * 24 * 3600);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RestartHistory {
    /// The number of restarts that did not resolve their cause.
    #[serde(rename = "futile")]
    pub failed_restart_count: u32,
    /// The last restart that has not resolved its cause.
    #[serde(rename = "attempt")]
    pub(super) last_attempt: Option<RestartAttempt>,
    /// The number of exits since the groups were last drained. Each exit redelivers the prefetched messages.
    #[serde(rename = "redeliveries")]
    pub(super) redelivery_count: u32,
    /// From the last scan that showed it, since a start may have to be decided before the next scan.
    pub(super) delivery_limit: Option<DeliveryLimit>,
    /// For each group, the longest stall that ended without a restart, and when it was recorded.
    #[serde(rename = "gaps")]
    healthy_waits: BTreeMap<Name, (Duration, Timestamp)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) failed_position: Option<FailedPosition>,
    /// The last stop or start command that was applied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) run_command: Option<RunCommand>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct RestartAttempt {
    pub cause: RestartCause,
    /// The stalled partition's count of finished messages, for a broker that has no offsets.
    #[serde(rename = "done")]
    pub finished_count: Option<u64>,
}

impl RestartAttempt {
    /// Returns whether the stalled partition has advanced in `report`. A prefetch ends with its consumer, so it is
    /// never evidence of progress.
    pub fn is_resolved_in(&self, report: &GroupReport) -> bool {
        let RestartCause::Stalled { group, stall } = &self.cause else { return false };
        let mut partitions = report.partitions.iter().filter(|_| *group == report.summary.name);
        partitions
            .find(|partition| partition.partition_id == stall.partition_id && stall.role != PartitionRole::Prefetch)
            .is_some_and(|current| {
                current.lag == Some(0)
                    || current.committed > stall.committed
                    || current.finished_count.is_some_and(|finished_count| Some(finished_count) > self.finished_count)
            })
    }
}

impl RestartHistory {
    pub(super) fn reset_counters(&mut self) {
        self.failed_restart_count = 0;
        self.last_attempt = None;
        self.redelivery_count = 0;
        self.failed_position = None;
    }

    pub(super) fn get_healthy_wait(&self, group: &str, now: Timestamp) -> Duration {
        self.healthy_waits
            .get(group)
            .filter(|(_, recorded_at)| get_elapsed(*recorded_at, now) < HEALTHY_WAIT_TTL)
            .map_or(Duration::ZERO, |(duration, _)| *duration)
    }

    pub(super) fn record_healthy_wait(&mut self, group: &Name, duration: Duration, now: Timestamp) {
        if duration > self.get_healthy_wait(group, now) {
            self.healthy_waits.retain(|_, (_, recorded_at)| get_elapsed(*recorded_at, now) < HEALTHY_WAIT_TTL);
            self.healthy_waits.insert(group.clone(), (duration, now));
        }
    }
}
