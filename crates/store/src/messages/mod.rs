//! The tables that relayed messages pass through.

pub mod outbox;
pub mod retry_queue;
