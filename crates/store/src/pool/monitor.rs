//! Decides when pooled connections are probed and replaced.
//!
//! After a failover, open connections still lead to the former primary. One read-only or unresponsive session
//! therefore expires every connection to that URL, until new sessions are writable.

use std::time::{Duration, Instant};

use super::session::SessionStatus;

const PROBE_INTERVAL: Duration = Duration::from_secs(2);
/// Limits the reconnection rate while the server stays read-only.
const MIN_CONNECTION_AGE: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq)]
pub enum Action {
    Reuse,
    Probe,
    Close,
}

#[derive(Default)]
pub struct Monitor {
    probed_at: Option<Instant>,
    /// Connections that were opened before this instant are closed.
    expiry_cutoff: Option<Instant>,
    is_read_only: bool,
}

impl Monitor {
    /// Selects the action for an idle connection that is about to be used.
    pub fn select_action(&mut self, age: Duration, idle_duration: Duration, now: Instant) -> Action {
        if age >= MIN_CONNECTION_AGE && self.expiry_cutoff.is_some_and(|cutoff| now < cutoff + age) {
            return Action::Close;
        }
        if idle_duration < PROBE_INTERVAL && self.probed_at.is_some_and(|probed_at| now < probed_at + PROBE_INTERVAL) {
            return Action::Reuse;
        }
        self.probed_at = Some(now);
        Action::Probe
    }

    pub fn expire_connections(&mut self, now: Instant) {
        // The margin includes a connection that is being opened at `now`.
        self.expiry_cutoff = Some(now + MIN_CONNECTION_AGE);
    }

    /// Returns true if the server has changed between read-only and writable.
    pub fn record_status(&mut self, status: &SessionStatus, now: Instant) -> bool {
        let is_read_only = status.read_only_reason.is_some();
        if is_read_only || status.is_outdated {
            self.expire_connections(now);
        }
        std::mem::replace(&mut self.is_read_only, is_read_only) != is_read_only
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn read_only_session_expires_only_older_connections() {
        let start = Instant::now();
        let seconds = Duration::from_secs;
        let mut monitor = Monitor::default();
        assert_eq!(monitor.select_action(seconds(60), seconds(0), start), Action::Probe);
        assert_eq!(monitor.select_action(seconds(60), seconds(0), start), Action::Reuse);
        let status = SessionStatus { read_only_reason: Some("read_only is on".into()), is_outdated: false };
        assert!(monitor.record_status(&status, start));
        assert_eq!(monitor.select_action(seconds(60), seconds(0), start), Action::Close);
        assert_eq!(monitor.select_action(seconds(0), seconds(0), start), Action::Reuse);
        assert_eq!(monitor.select_action(seconds(1), seconds(0), start + seconds(1)), Action::Close);
        assert_eq!(monitor.select_action(seconds(5), seconds(0), start + seconds(9)), Action::Probe);
    }
}
