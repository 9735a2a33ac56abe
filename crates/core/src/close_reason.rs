//! The reasons for which an incident closes.

use serde::{Deserialize, Serialize};

/// Only `Recovered` states that the subject works again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantArray)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum CloseReason {
    Recovered,
    /// Someone has acknowledged an incident that cannot recover.
    Acknowledged,
    RuleRemoved,
    RuleChanged,
    /// A rule with `ignore` now matches the subject.
    Ignored,
    GroupDeleted,
    /// Scan errors have hidden the group for `MISSING_RETENTION`.
    Unobserved,
    /// The group no longer reads the partition that had the backlog.
    TopicRemoved,
    /// The cluster, route, outbox, job schedule or `on_stall` command is no longer configured.
    RemovedFromConfig,
    /// An admin has deleted the record of the job or process.
    Forgotten,
    ProcessStopped,
    /// The broker deleted the backlog. A `data_loss` incident has the details.
    MessagesLost,
    /// The backlog is gone, and no consumption was observed: a purge, an expiry, a drop or an offset reset.
    BacklogRemoved,
    /// The group has had no consumer for days.
    Abandoned,
    /// No more messages fail. Those that failed earlier may not have been processed.
    NoNewFailures,
    /// The dead letters were retried or dropped.
    DeadLettersCleared,
    /// The overdue run has failed, or a later run has replaced it.
    Superseded,
    /// The verdict is no longer a stall, but the stalled partition has not advanced.
    NoProgressSeen,
    /// The broker deleted dead letters that were not redriven, dropped or consumed.
    DeadLettersDeleted,
}

impl CloseReason {
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

    pub fn as_str(self) -> &'static str {
        self.into()
    }
}
