//! The `outage` incident of a notification channel.

use std::{sync::Arc, time::Duration};

use super::{Detail, Evaluation, Firing, Severity};
use crate::rules::{DEFAULT_REMINDER_INTERVAL, Recipients};

/// A service usually recovers from a shorter failure, and the queue delivers its notifications then.
const SEND_FAILURE_DELAY: Duration = Duration::from_mins(5);
/// The instances of one store are reloaded one after another, so they can briefly have different keys.
const UNUSABLE_DELAY: Duration = Duration::from_secs(5);

pub enum ChannelHealth {
    Working,
    /// The latest send attempt failed with `error`.
    Failing {
        error: String,
        has_backlog: bool,
    },
    /// A team's channel makes no attempt, for example because its secrets cannot be decrypted.
    Unusable {
        reason: String,
    },
}

impl ChannelHealth {
    pub fn evaluate_incident(self, recipients: Recipients) -> Evaluation {
        let build_detail = |error| Arc::new(Detail::Channel { error });
        let (error, delay) = match self {
            Self::Working => return Evaluation::Clear { delay: Duration::ZERO, detail: build_detail(None) },
            // A failed test or a parked notification is not retried, so it shows nothing about the present.
            Self::Failing { has_backlog: false, .. } => return Evaluation::Unknown,
            Self::Failing { error, has_backlog: true } => (error, SEND_FAILURE_DELAY),
            Self::Unusable { reason } => (reason, UNUSABLE_DELAY),
        };
        Evaluation::Firing(Firing {
            delay,
            severity: Severity::Critical,
            detail: build_detail(Some(error)),
            recipients,
            reminder_interval: DEFAULT_REMINDER_INTERVAL,
        })
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::{
        Tick,
        incident::{IncidentKey, IncidentKind, IncidentTracker, Subject},
    };

    #[test]
    fn incident_opens_after_five_minutes_with_a_backlog_and_closes_after_a_success() {
        let key = IncidentKey { subject: Subject::Channels, group: Some("ops".into()), kind: IncidentKind::Outage };
        let mut tracker = IncidentTracker::default();
        let mut is_open_after = |health: ChannelHealth, minutes| {
            let tick = Tick { now: Timestamp::UNIX_EPOCH, elapsed: Duration::from_mins(minutes) };
            tracker.apply_evaluation(&key, health.evaluate_incident(Recipients::default()), tick);
            tracker.get(&key).is_some()
        };
        let build_failure = |has_backlog| ChannelHealth::Failing { error: "HTTP 503".into(), has_backlog };
        assert!(!is_open_after(build_failure(false), 0) && !is_open_after(build_failure(false), 60));
        assert!(!is_open_after(build_failure(true), 0) && !is_open_after(build_failure(true), 4));
        assert!(is_open_after(build_failure(true), 1) && is_open_after(build_failure(false), 60));
        assert!(!is_open_after(ChannelHealth::Working, 0));
    }
}
