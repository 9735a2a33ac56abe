//! Distinguishes a new process from the members that were in its group before it started.
//!
//! Kafka lists a killed member, with its partitions, until its session times out, and RabbitMQ's statistics are
//! seconds old. Such a member can have the host and the client id of its successor.

use std::{sync::Arc, time::Duration};

use super::identity::{Identity, Ownership, ProcessSockets};
use crate::{report::GroupReport, snapshot::Member};

/// The members that every scan since the start of the process has listed, until the grace period ends.
#[derive(Debug, Default)]
pub(super) struct Predecessors {
    /// `None` until a scan lists the group's members.
    members: Option<Vec<Arc<Member>>>,
    /// The time for which scans have listed the group's members.
    observed_duration: Duration,
}

impl Predecessors {
    /// For a group in which the process may already have been a member at the first scan.
    pub fn empty() -> Self {
        Self { members: Some(Vec::new()), observed_duration: Duration::MAX }
    }

    /// Returns whether the process has been observed for less than `grace_period` since it started.
    pub fn is_within_grace(&self, grace_period: Duration) -> bool {
        self.observed_duration < grace_period
    }

    pub fn observe_group(&mut self, group: &GroupReport, grace_period: Duration, elapsed: Duration) {
        if group.summary.consumer_count.is_none() {
            return;
        }
        match &mut self.members {
            Some(members) => {
                self.observed_duration = self.observed_duration.saturating_add(elapsed);
                members.retain(|member| self.observed_duration < grace_period && group.members.contains(member));
            }
            None => self.members = Some(group.members.clone()),
        }
    }

    /// Removes the members whose connection belongs to the new process.
    pub fn remove_connected(&mut self, process_sockets: &ProcessSockets) {
        if let Some(members) = &mut self.members {
            members.retain(|member| !process_sockets.has_connection(member));
        }
    }

    /// Returns whether a dead member may be mistaken for the process, or may still own its partitions.
    /// `former_members` are the members of earlier runs of the process.
    pub fn may_hide_join(&self, group: &GroupReport, identity: &Identity, former_members: &[Arc<Member>]) -> bool {
        let predecessors = self.members.as_deref().unwrap_or_default();
        let has_new_member = || {
            group
                .members
                .iter()
                .any(|member| !predecessors.contains(member) && identity.get_ownership(member) != Ownership::Remote)
        };
        predecessors.iter().any(|member| {
            former_members.contains(member)
                || identity.is_probably_local(member)
                || (identity.get_ownership(member) == Ownership::Unknown && !has_new_member())
        })
    }
}
