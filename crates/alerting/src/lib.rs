//! Stores incidents with their notifications, and delivers those notifications to channels.
//!
//! An `IncidentManager` commits incident changes to the `NotificationQueue`. A server empties each queue with
//! `sender::run_queue`; an agent, which has no long-lived store connection, uses `drain`.

mod destination;
pub mod drain;
pub mod held_runs;
mod incidents;
pub mod jobs;
pub mod process;
mod queue;
pub mod repost;
pub mod robot;
pub mod sender;
pub mod silences;
mod source;
pub mod target;

pub use incidents::IncidentManager;
pub use queue::NotificationQueue;
