//! The invariants. Each check compares the product's actions with the true state, and returns the violation.

mod incidents;
mod notifications;
mod restarts;

use std::time::Duration;

pub use incidents::IncidentChecker;
pub use notifications::NotificationChecker;
pub use restarts::RestartChecker;

use super::{
    scan::{GroupFacts, Scan},
    schedule::ScanFault,
};

/// Measures for how long fault-free scans have shown a group's oldest wait.
#[derive(Clone, Debug, Default)]
struct StallTimer {
    wait_start: Option<Duration>,
    observed_duration: Duration,
    /// The previous scan had no fault, and the same process ran it.
    is_running: bool,
    session_count: usize,
    has_prefetch: bool,
}

impl StallTimer {
    fn record_scan(&mut self, scan: &Scan, facts: &GroupFacts, scan_interval: Duration) {
        if scan.fault.is_some() {
            self.is_running &= scan.fault == Some(ScanFault::Stale);
            return;
        }
        let wait_start = facts.get_oldest_wait_start();
        // RabbitMQ shows a consumer's own wait only while the queue has several consumers.
        let is_visibility_changed = self.has_prefetch && self.session_count != facts.sessions.len();
        if wait_start.is_none() || wait_start != self.wait_start || is_visibility_changed {
            self.observed_duration = Duration::ZERO;
        } else if self.is_running {
            self.observed_duration += scan_interval;
        }
        self.wait_start = wait_start;
        self.is_running = true;
        self.session_count = facts.sessions.len();
        self.has_prefetch = facts
            .partitions
            .iter()
            .any(|partition| partition.partition_id.index.is_none() && partition.partition_id.broker.is_some());
    }

    /// Returns whether the last scan showed a wait that has been observed for longer than `duration`.
    fn exceeds(&self, duration: Duration) -> bool {
        self.is_running && self.observed_duration > duration
    }
}
