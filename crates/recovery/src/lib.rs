//! Repairs of a consumer group on its broker: finding, skipping and replaying messages, and redriving dead letters.
//!
//! This crate does not authorize requests: its callers do.

pub mod find;
pub mod poison;
pub mod redrive;
pub mod sample;
pub mod skip;
