//! Searches a topic for messages, and determines what each group has done with them.

mod groups;
mod plan;
mod query;
mod search;

pub use groups::GroupLookup;
pub use query::{Criterion, SearchQuery, encode_cursor};
pub use search::TopicSearch;
