//! The `config` incident of an instance that has rejected a reload.

use std::{sync::Arc, time::Duration};

use super::{Detail, Evaluation, Firing, Severity};
use crate::rules::{DEFAULT_REMINDER_INTERVAL, Recipients};

/// Leaves time to correct an edit, or to replace the second of two files that must change together.
const MIN_REJECTION_DURATION: Duration = Duration::from_mins(1);

/// `is_rejected` is the result of the instance's last reload.
pub fn evaluate_reload(is_rejected: bool, recipients: Recipients) -> Evaluation {
    let detail = Arc::new(Detail::Config { is_rejected });
    if !is_rejected {
        return Evaluation::Clear { delay: Duration::ZERO, detail };
    }
    Evaluation::Firing(Firing {
        delay: MIN_REJECTION_DURATION,
        severity: Severity::Warning,
        detail,
        recipients,
        reminder_interval: DEFAULT_REMINDER_INTERVAL,
    })
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::{
        Tick,
        incident::{IncidentKey, IncidentKind, IncidentTracker},
    };

    #[test]
    fn incident_opens_after_a_minute_and_closes_after_a_successful_reload() {
        let key = IncidentKey { subject: "mqwarden@ops-1".into(), group: None, kind: IncidentKind::Config };
        let mut tracker = IncidentTracker::default();
        let mut is_open_after = |is_rejected, seconds| {
            let tick = Tick { now: Timestamp::UNIX_EPOCH, elapsed: Duration::from_secs(seconds) };
            tracker.apply_evaluation(&key, evaluate_reload(is_rejected, Recipients::default()), tick);
            tracker.get(&key).is_some()
        };
        assert!(!is_open_after(true, 0) && !is_open_after(true, 59) && is_open_after(true, 1));
        assert!(!is_open_after(false, 0));
        assert!(tracker.keys().next().is_none());
    }
}
