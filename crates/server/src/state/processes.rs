//! The server's view of a supervised process, derived from its supervisor's last report.

use jiff::Timestamp;
use mqwarden_core::{
    get_elapsed,
    incident::Severity,
    records::StoredProcess,
    restart::{SupervisorState, SupervisorStatus},
};

pub const MAX_PROCESSES: u64 = 10_000;

/// Returns the reported status, or `SupervisorState::Lost` if the supervisor's next report is overdue at `now`.
pub fn get_effective_status(stored: &StoredProcess, now: Timestamp) -> SupervisorStatus {
    let process = &stored.process;
    if get_elapsed(stored.seen_at, now) > process.get_report_timeout() && !process.is_stopped {
        return SupervisorStatus {
            state: SupervisorState::Lost,
            severity: Some(Severity::Critical),
            ..SupervisorStatus::default()
        };
    }
    process.status.clone()
}
