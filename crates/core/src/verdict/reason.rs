//! The reasons for a verdict, as data. The presentation layer formats them in the reader's language.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    Name,
    counter_deltas::CounterDeltas,
    expiry::{ExpiryWarning, MissingInput},
    message_ref::MessageRef,
    snapshot::{Condition, Member, PartitionId, PartitionRole},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VerdictReason {
    #[serde(rename = "nothing_waits")]
    NoBacklog,
    WithinLimits {
        #[serde(rename = "waiting")]
        backlog_count: u64,
    },
    #[serde(rename = "stuck")]
    Stall(Box<Stall>),
    NoConsumer {
        #[serde(rename = "waiting")]
        backlog_count: u64,
    },
    NoOwner {
        #[serde(rename = "place")]
        partition_id: Arc<PartitionId>,
        #[serde(rename = "waiting")]
        backlog_count: u64,
    },
    #[serde(rename = "breach")]
    Violation(ThresholdViolation),
    /// The oldest message is older than `stall_after`, and the partition has been observed too briefly to confirm a
    /// stall.
    OldMessage {
        #[serde(rename = "place")]
        partition_id: Arc<PartitionId>,
        age: Duration,
    },
    OpenTransaction {
        #[serde(rename = "place")]
        partition_id: Arc<PartitionId>,
        #[serde(rename = "records")]
        record_count: u64,
    },
    NoCommit {
        #[serde(rename = "place")]
        partition_id: Arc<PartitionId>,
        #[serde(rename = "at_most")]
        max_count: u64,
    },
    PastEnd {
        #[serde(rename = "place")]
        partition_id: Arc<PartitionId>,
        committed: i64,
        end: i64,
    },
    PartitionUnreadable {
        #[serde(rename = "place")]
        partition_id: Arc<PartitionId>,
        #[serde(rename = "why")]
        reason: Name,
        #[serde(rename = "others")]
        other_count: usize,
    },
    /// There is a backlog, and the broker does not count acknowledgements.
    Unmeasured,
    /// Without read permission, a transaction marker cannot be distinguished from a message.
    Unverified {
        #[serde(rename = "why")]
        reason: Name,
    },
    Lost {
        count: u64,
    },
    /// Unread messages are near a retention limit, and `ThresholdViolation::Expiry` does not apply.
    Expiring(Box<ExpiryWarning>),
    ExpiryUnknown(MissingInput),
    /// `max_producer_idle = "auto"` has too little history.
    LearningArrivals,
    #[serde(rename = "leftover")]
    Unsubscribed {
        topics: Vec<Name>,
    },
    #[serde(rename = "future_dated")]
    FutureTimestamp,
    #[serde(rename = "works_unseen")]
    ConsumesWithoutMembers,
    #[serde(rename = "nothing_to_measure")]
    NoPartitions,
    #[serde(rename = "vanished")]
    Deleted,
    ClusterUnreadable,
    /// Recent scans have omitted the group, but too few to conclude that it was deleted.
    Unlisted,
    Condition(Condition),
    /// Messages wait on a queue that its topic no longer has. `backlog_count` includes `other_count` more such queues.
    Stranded {
        #[serde(rename = "place")]
        partition_id: Arc<PartitionId>,
        #[serde(rename = "waiting")]
        backlog_count: u64,
        #[serde(rename = "others")]
        other_count: usize,
    },
    LagIsUpperBound,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    #[serde(rename = "place")]
    pub partition_id: Arc<PartitionId>,
    pub role: PartitionRole,
    pub committed: Option<i64>,
    #[serde(rename = "waited")]
    pub stall_duration: Duration,
    #[serde(rename = "waiting")]
    pub backlog_count: u64,
    pub owner: Option<Arc<Member>>,
    pub message: Option<MessageRef>,
    #[serde(rename = "looping")]
    pub is_redelivery_loop: bool,
    /// The number of other stalled partitions.
    #[serde(rename = "others")]
    pub other_count: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Limit {
    MaxLag,
    MaxAge,
    MinTimeToExpiry,
    MaxProducerIdle,
    MinConsumers,
    Failing,
    MaxNewDeadLetters,
}

impl Limit {
    /// Returns whether a violation opens an `expiry` or a `producer_idle` incident instead of a `consumption` one.
    pub fn is_forecast(self) -> bool {
        matches!(self, Self::MinTimeToExpiry | Self::MaxProducerIdle)
    }

    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// A violated limit, with the actual value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ThresholdViolation {
    Lag {
        #[serde(rename = "seen")]
        actual: u64,
        max: u64,
    },
    Age {
        #[serde(rename = "seen")]
        actual: Duration,
        max: Duration,
    },
    /// The group will not read its backlog before the broker may delete it.
    Expiry(Box<ExpiryWarning>),
    ProducerIdle {
        actual: Duration,
        max: Duration,
        /// See `ProducerStatus::scope`.
        scope: Name,
    },
    Consumers {
        #[serde(rename = "seen")]
        actual: u32,
        min: u32,
    },
    /// There are at least as many failures as consumed messages. A `duration` of zero means the group's whole lifetime.
    Failing(CounterDeltas),
    DeadLetters {
        #[serde(rename = "seen")]
        actual: u64,
        max: u64,
    },
}

impl ThresholdViolation {
    pub fn get_limit(&self) -> Limit {
        match self {
            Self::Lag { .. } => Limit::MaxLag,
            Self::Age { .. } => Limit::MaxAge,
            Self::Expiry(_) => Limit::MinTimeToExpiry,
            Self::ProducerIdle { .. } => Limit::MaxProducerIdle,
            Self::Consumers { .. } => Limit::MinConsumers,
            Self::Failing(_) => Limit::Failing,
            Self::DeadLetters { .. } => Limit::MaxNewDeadLetters,
        }
    }
}
