//! A supervisor whose scans a test can wait for.

use std::{
    ops::Deref,
    path::Path,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use mqwarden_lab::Supervisor;
use tiny_http::{Response, Server};

use crate::support::*;

/// A mock of `--server` that counts reports. Its reply, `{}`, has the same effect on a supervisor as no server.
struct ReportCounter {
    server: Arc<Server>,
    report_count: Arc<AtomicUsize>,
}

impl ReportCounter {
    fn start() -> Self {
        let server = Arc::new(Server::http(("127.0.0.1", find_free_port())).unwrap());
        let report_count = Arc::new(AtomicUsize::new(0));
        let counter = Self { server: server.clone(), report_count: report_count.clone() };
        std::thread::spawn(move || {
            for request in server.incoming_requests() {
                report_count.fetch_add(1, Relaxed);
                request.respond(Response::from_string("{}")).ok();
            }
        });
        counter
    }

    fn get_last_report_id(&self) -> Option<usize> {
        Some(self.report_count.load(Relaxed)).filter(|count| *count > 0)
    }
}

impl Drop for ReportCounter {
    fn drop(&mut self) {
        self.server.unblock();
    }
}

/// A supervisor logs no scans, but sends a report after each scan. It sends others only when its state changes.
pub struct ObservedSupervisor {
    /// Dropped before `counter`, so that its final report gets a response.
    supervisor: Supervisor,
    counter: ReportCounter,
}

impl ObservedSupervisor {
    pub fn start(command: &mut Command, log_path: &Path) -> Self {
        let counter = ReportCounter::start();
        let server_url = format!("http://{}", counter.server.server_addr());
        command.env("MQWARDEN_SERVER", server_url).env("MQWARDEN_TOKEN", ADMIN_TOKEN);
        Self { supervisor: Supervisor::start(command, log_path).unwrap(), counter }
    }

    #[track_caller]
    pub fn wait_for_scans(&self, scan_count: usize) {
        wait_for_scans(|| self.counter.get_last_report_id(), scan_count);
    }

    #[track_caller]
    pub fn wait_for_observed_seconds(&self, seconds: f64) {
        wait_for_observed_seconds(|| self.counter.get_last_report_id(), seconds);
    }
}

impl Deref for ObservedSupervisor {
    type Target = Supervisor;

    fn deref(&self) -> &Supervisor {
        &self.supervisor
    }
}
