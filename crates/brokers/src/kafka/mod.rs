//! The Kafka adapter.

pub mod admin;
mod batch_probe;
mod batches;
mod cluster;
mod codes;
mod connection;
mod coordinator;
mod dead_letters;
mod decode;
pub mod durability;
mod encode;
mod epochs;
mod groups;
mod heartbeat;
pub mod log_reader;
mod logs;
mod members;
mod probe;
pub mod produce;
mod progress;
mod reader;
mod readiness;
mod retention;
pub mod scan;
mod snapshot;
pub mod statistics;
pub mod subscribe;
