//! A conditional change of a group's commit, which the Kafka and RocketMQ adapters apply.

use mqwarden_core::{Name, log::LogPartition};

#[derive(Clone, Debug)]
pub struct CommitChange {
    pub topic: Name,
    pub partition: LogPartition,
    pub target: i64,
    pub condition: CommitCondition,
}

/// What the current commit must be for a change to apply.
#[derive(Clone, Copy, Debug)]
pub enum CommitCondition {
    Equals(i64),
    AbsentOrEquals(i64),
    /// The change moves the commit back.
    ExceedsTarget,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CommitResult {
    /// The commit against which the condition was evaluated.
    pub previous: Option<i64>,
    pub is_applied: bool,
}

impl CommitChange {
    pub(crate) fn evaluate_condition(&self, commit: Option<i64>) -> CommitResult {
        let is_applied = match self.condition {
            CommitCondition::Equals(expected) => commit == Some(expected),
            CommitCondition::AbsentOrEquals(expected) => commit.is_none_or(|commit| commit == expected),
            CommitCondition::ExceedsTarget => commit.is_some_and(|commit| commit > self.target),
        };
        CommitResult { previous: commit, is_applied }
    }
}

/// How a change of a commit reaches the group's running consumers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ResetMethod {
    /// Kafka: all members are removed, and read the commits when they rejoin.
    RemoveMembers,
    /// RocketMQ 5: the broker answers the next pull of that queue with the new offset.
    ResetQueue,
    /// RocketMQ 4: the clients drop every queue of the topic on that broker, and resume from the commits.
    ResetClients,
}

/// The group's type does not allow a change of its commits. Holds the reason.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UnsupportedGroup(pub String);
