//! The parts of a producer that Kafka and RocketMQ share.

mod batcher;
mod sticky;
mod unreachable;

pub use batcher::{BatchResult, PartitionBatcher};
pub use sticky::StickyPartitioner;
pub use unreachable::UnreachableBrokers;
