//! Message filters, which behave identically on every broker. docs/filters.md is their reference.

mod message_filter;
pub mod script;
mod sql;
mod tags;

pub use message_filter::{FilterError, MessageFilter, ScriptRunner};
pub use script::Script;
pub use sql::{Expression, Prefilter, SyntaxError};
pub use tags::{Tags, TagsError};

/// The maximum size of an expression, a tag list or a script.
pub const MAX_SOURCE_BYTES: usize = 64 << 10;
