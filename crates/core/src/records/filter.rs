//! Versioned message filters.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FilterKind {
    Expression,
    Script,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredFilter {
    pub name: String,
    pub version: i64,
    pub kind: FilterKind,
    pub source: String,
    #[serde(rename = "by")]
    pub author: String,
    #[serde(rename = "at")]
    pub created_at: Timestamp,
}
