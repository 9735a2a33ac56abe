//! What a scan is asked about dead letters, and what it returns.

use std::{ops::Range, sync::Arc};

use jiff::Timestamp;

use crate::{Name, glob::Glob, snapshot::PartitionId};

/// A topic or a queue that more groups share belongs to none of them.
pub const MAX_OWNER_COUNT: usize = 100;

#[derive(Clone, Debug, Default)]
pub struct DeadLetterQuery {
    /// The Kafka topics that rules name in `dead_letter_topics`.
    pub patterns: Vec<Glob>,
    /// The topics that earlier scans found. They are requested by name, because a listing omits a denied topic.
    pub known_topics: Vec<Name>,
}

#[derive(Clone, Debug, Default)]
pub struct DeadLetterListing {
    pub topics: Vec<ListedTopic>,
    /// Every RabbitMQ queue that is the target of a dead-letter route or has a message TTL.
    pub queues: Vec<ListedQueue>,
    /// The RocketMQ masters that were read.
    pub brokers: Vec<Name>,
    /// Listing the topic names has failed, so `topics` has only those of an earlier listing.
    pub is_stale: bool,
    /// Why `topics` may be incomplete. It is no error of the cluster.
    pub error: Option<String>,
}

#[derive(Clone, Debug)]
pub struct ListedTopic {
    pub name: Name,
    /// The partitions that were read.
    pub partitions: Vec<ListedPartition>,
    /// Why the other partitions were not read.
    pub error: Option<String>,
}

#[derive(Clone, Debug)]
pub struct ListedPartition {
    pub partition_id: Arc<PartitionId>,
    /// The retained, committed offsets.
    pub offsets: Range<i64>,
    /// The store time of the last message. Only RocketMQ reports it.
    pub newest_at: Option<Timestamp>,
}

#[derive(Clone, Debug)]
pub struct ListedQueue {
    /// The queue's group name.
    pub name: Name,
    /// The queues that dead-letter into it.
    pub origins: Vec<Name>,
    pub has_ttl: bool,
}
