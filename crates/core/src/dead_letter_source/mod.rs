//! A broker's own dead letters: the topics and queues that hold them, with their depth and growth.
//!
//! A scanner answers a [`DeadLetterQuery`] with a [`DeadLetterListing`], from which [`DeadLetterTracker`] builds a
//! [`DeadLetterReport`].

mod growth;
mod listing;
mod names;
mod owners;
mod queues;
mod report;
mod topics;
mod tracker;

pub use listing::{DeadLetterListing, DeadLetterQuery, ListedPartition, ListedQueue, ListedTopic, MAX_OWNER_COUNT};
pub use names::{DeadLetterOrigin, ROCKETMQ_DEAD_LETTER_PREFIX, is_dead_letter_topic, parse_dead_letter_topic};
pub use report::{DeadLetterLedger, DeadLetterPartition, DeadLetterReport, DeadLetterSource};
pub use tracker::DeadLetterTracker;
