//! The reference to a probed message that verdicts and notifications carry.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Identifies a message. It never contains the payload.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MessageRef {
    pub offset: i64,
    pub time: Option<Timestamp>,
    pub key: Option<String>,
    pub id: Option<String>,
}
