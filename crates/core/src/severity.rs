//! The severity of an incident.

use serde::{Deserialize, Serialize};

/// The recipients of an open incident are notified again each time its severity rises.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Warning,
    /// Processing has stopped.
    Critical,
    /// Automatic recovery has failed, and an operator must act.
    Escalated,
}
