//! The decisions of a search for messages: which offsets to read next, and what each group has done with a match.

mod consumption;
mod coverage;
mod history;

pub use consumption::{Consumption, is_reading_topic, matches_tags};
pub use coverage::{Coverage, IndexCoverage, PartitionCoverage, PipelineCoverage, StopReason};
pub use history::{MessageCopy, MessageHistory, has_failures, list_failure_topics};
