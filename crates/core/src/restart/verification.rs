//! Decides whether the scans show that a process works. Until they do, its incident is not resolved.
//!
//! The absence of a restart candidate is not enough: a new supervisor's stall timers start at zero, and a rule can
//! raise `stall_after` above the stall duration.

use std::time::Duration;

use super::RestartInput;
use crate::snapshot::PartitionRole;

#[derive(Debug, Default)]
pub(super) struct Verification {
    is_verified: bool,
    /// The time since the first of the consecutive scans without a restart candidate or a suppression.
    healthy_duration: Option<Duration>,
    partition_count: usize,
    consumer_count: usize,
}

impl Verification {
    pub fn is_verified(&self) -> bool {
        self.is_verified
    }

    /// Records a scan without a restart candidate or a suppression.
    pub fn record_healthy_scan(&mut self, input: &RestartInput, needs_heartbeat: bool, elapsed: Duration) {
        // The stall timer of a partition that has just become visible starts at zero.
        let partitions = input.groups.iter().flat_map(|(group, _)| &group.partitions);
        let partition_count = partitions.filter(|partition| partition.role == PartitionRole::Main).count();
        // RabbitMQ shows a consumer's prefetch only once the queue has a second consumer.
        let consumer_count = input.groups.iter().map(|(group, _)| group.members.len()).sum();
        if self.partition_count < partition_count || self.consumer_count < consumer_count {
            self.healthy_duration = None;
        }
        self.partition_count = partition_count;
        self.consumer_count = consumer_count;
        let healthy_duration = self.healthy_duration.map_or(Duration::ZERO, |duration| duration + elapsed);
        self.healthy_duration = Some(healthy_duration);
        // A stall that is shorter than `healthy_duration` means that the partition has advanced or was empty since
        // then.
        let has_progress = input.groups.iter().all(|(group, _)| group.summary.stall_duration < healthy_duration);
        self.is_verified |= has_progress && (input.has_heartbeat || !needs_heartbeat);
    }

    /// Records a scan with a suppression, which is no evidence of health.
    pub fn record_suppression(&mut self) {
        self.healthy_duration = None;
    }
}
