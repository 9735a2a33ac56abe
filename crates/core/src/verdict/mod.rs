//! The verdicts and their reasons. docs/verdicts.md describes them, and `track` computes them.

mod reason;

pub use reason::{Limit, Stall, ThresholdViolation, VerdictReason};
use serde::{Deserialize, Serialize};

/// The variants are ordered worst first. Their order is stored in binary, so it must not change.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Verdict {
    Stalled,
    Offline,
    Blocked,
    Lagging,
    #[default]
    Unknown,
    Ok,
}

impl Verdict {
    pub const ALL: [Self; 6] = [Self::Stalled, Self::Offline, Self::Blocked, Self::Lagging, Self::Unknown, Self::Ok];

    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// Returns whether a backlog is not being consumed, and the consumer is the cause.
    pub fn is_stalled_or_offline(self) -> bool {
        matches!(self, Self::Stalled | Self::Offline)
    }
}
