//! The retention settings of a cluster, and the time until they let a broker delete unread messages.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::{Name, snapshot::PartitionId};

/// The retention of everything that has a backlog. An `Err` entry has the reason why the settings are unreadable.
#[derive(Clone, Debug)]
pub struct RetentionTable {
    pub scope: RetentionScope,
    pub entries: HashMap<Name, Result<Retention, Name>>,
}

/// What the keys of `RetentionTable::entries` name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RetentionScope {
    /// A topic without an entry has not been read yet, like a broker without one.
    Topic,
    Broker,
    /// A group that is a queue. A queue without an entry has no limit.
    Queue,
}

impl RetentionTable {
    pub fn new(scope: RetentionScope) -> Self {
        Self { scope, entries: HashMap::default() }
    }
}

/// The limits past which a broker may delete the oldest messages of a partition.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Retention {
    pub max_age: Option<Duration>,
    pub capacity: Capacity,
    pub queue: Option<QueueState>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Capacity {
    #[default]
    Unlimited,
    /// A limit in bytes is converted at the mean size of the stored messages.
    Messages(u64),
    /// There is a limit in bytes, and the message size is unknown for this reason.
    Unreadable(Name),
}

/// The counters of a RabbitMQ queue to which its limits apply.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct QueueState {
    /// Unacknowledged messages neither expire nor count towards a length limit.
    pub ready_count: u64,
    pub published_count: Option<u64>,
}

/// The earliest time at which the broker may delete a message that is now unread, if the group does not read it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Expiry {
    /// In seconds from the scan. 0 means that the broker may already delete.
    After(u64),
    Never,
    Unknown(MissingInput),
}

impl Expiry {
    pub fn as_str(&self) -> &'static str {
        self.into()
    }

    pub fn get_seconds(&self) -> Option<u64> {
        if let Self::After(seconds) = self { Some(*seconds) } else { None }
    }
}

/// The reason for `Expiry::Unknown`. The greatest one is reported.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MissingInput {
    /// This variant and `MessageSize` concern only a size limit.
    ProduceRate,
    MessageSize(Name),
    Age,
    Backlog,
    /// The settings have not been read yet.
    Settings,
    UnreadableSettings(Name),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExpiryCause {
    MaxAge(Duration),
    /// In messages.
    Capacity(u64),
}

/// A partition on which the oldest unread message is near a limit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExpiryWarning {
    pub partition_id: Arc<PartitionId>,
    pub backlog_count: u64,
    pub time_left: Duration,
    pub cause: ExpiryCause,
    /// The broker moves the messages to a dead-letter exchange instead of deleting them.
    pub is_dead_lettered: bool,
    /// How far ahead the forecast looks.
    pub horizon: Duration,
    /// The rule's `min_time_to_expiry`, if `horizon` comes from one.
    pub configured_horizon: Option<Duration>,
}
