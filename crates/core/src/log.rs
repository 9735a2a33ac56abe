//! Positions in a Kafka or RocketMQ topic.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Name, message::Message, snapshot::PartitionId};

/// A partition of a topic. It is written as `3` on Kafka, and as `broker-a:3` on RocketMQ.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LogPartition {
    /// The RocketMQ broker that holds the queue.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub broker: Option<Name>,
    #[serde(rename = "partition")]
    pub index: i32,
}

impl LogPartition {
    /// Returns `None` for a RabbitMQ queue.
    pub fn from_partition_id(partition_id: &PartitionId) -> Option<Self> {
        Some(Self { broker: partition_id.broker.clone(), index: partition_id.index? })
    }

    /// Returns whether `partition` has this index and, if this names a broker, the same broker.
    pub fn matches_partition(&self, partition: &Self) -> bool {
        self.index == partition.index && (self.broker.is_none() || self.broker == partition.broker)
    }
}

impl fmt::Display for LogPartition {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.broker {
            Some(broker) => write!(formatter, "{broker}:{}", self.index),
            None => write!(formatter, "{}", self.index),
        }
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0:?} is not a partition; write a number such as 3, or BROKER:3 on RocketMQ")]
pub struct ParsePartitionError(String);

impl FromStr for LogPartition {
    type Err = ParsePartitionError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (broker, index) = text.rsplit_once([':', '：']).unwrap_or(("", text));
        let index = index.trim().parse().ok().filter(|index| *index >= 0);
        Ok(Self {
            broker: Some(broker.trim()).filter(|broker| !broker.is_empty()).map(Name::from),
            index: index.ok_or_else(|| ParsePartitionError(text.to_owned()))?,
        })
    }
}

/// The offsets of `partition` from `start`, inclusive, to `end`, exclusive.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogRange {
    #[serde(flatten)]
    pub partition: LogPartition,
    pub start: i64,
    pub end: i64,
}

/// A message and the position from which it was read.
#[derive(Clone, Debug, PartialEq)]
pub struct LogRecord {
    pub partition: LogPartition,
    pub offset: i64,
    pub message: Message,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn negative_or_missing_index_is_rejected() {
        for text in ["-1", "", "broker-a:", "broker-a"] {
            assert_eq!(text.parse::<LogPartition>(), Err(ParsePartitionError(text.to_owned())));
        }
    }

    proptest! {
        #![proptest_config(crate::testing::build_proptest_config())]

        #[test]
        fn formatted_partition_is_parsed_back(broker in proptest::option::of("[a-z][a-z0-9:-]{0,8}"), index in 0..i32::MAX) {
            let partition = LogPartition { broker: broker.map(Name::from), index };
            prop_assert_eq!(format!(" {partition} ").parse(), Ok(partition));
        }
    }
}
