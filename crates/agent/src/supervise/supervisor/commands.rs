//! Applies the server's responses and the skip notices in the state directory.

use jiff::Timestamp;
use mqwarden_api::processes::ProcessReportResponse;
use mqwarden_core::restart::{RestartSlot, SkipNotice};

use super::{Supervisor, build_restart_input};
use crate::supervise::monitor::send_report;

impl Supervisor {
    /// Sends a report before the first start, since the server may have a stop command that this host has not stored.
    pub async fn fetch_initial_commands(&mut self) {
        self.publish_state();
        let options = self.options.clone();
        let Some(client) = &options.server else { return };
        let process = self.state.borrow().process.clone();
        self.apply_server_response(send_report(client, &process).await.ok());
        self.server_response.restart_by = None;
    }

    /// Reports that the supervisor exits because its first start has failed.
    pub async fn report_failed_start(&mut self) {
        self.publish_shutdown();
        let process = self.state.borrow().process.clone();
        if let Some(client) = &self.options.server {
            send_report(client, &process).await.ok();
        }
    }

    pub(super) fn is_stop_requested(&self) -> bool {
        self.restarter.history.get_stop_command().is_some()
    }

    /// Without a `response`, the last pause stays in effect, and the last silence until its end.
    pub(super) fn apply_server_response(&mut self, response: Option<ProcessReportResponse>) {
        match response {
            Some(response) => self.server_response = response,
            None => self.server_response.expire_at(Timestamp::now()),
        }
        self.constraints.is_paused = self.server_response.paused;
        self.constraints.restart_slot = match self.server_response.restart_slot {
            Some(true) => RestartSlot::Granted,
            Some(false) => RestartSlot::Denied,
            None => RestartSlot::Jitter(self.jitter),
        };
        let was_stopped = self.is_stop_requested();
        if let Some(command) = self.server_response.run_command.take()
            && self.restarter.apply_run_command(&command)
        {
            tracing::warn!(actor = %mqwarden_i18n::sanitize_text(&command.actor), is_stop = command.is_stop, "received a stop or start command");
            if was_stopped && !command.is_stop {
                self.restarter.record_manual_start();
            }
            self.save_history();
        }
        let notices = std::mem::take(&mut self.server_response.skips);
        self.apply_skip_notices(notices);
    }

    /// Returns whether there was any notice.
    pub(super) fn apply_skip_notices(&mut self, notices: Vec<SkipNotice>) -> bool {
        let has_notices = !notices.is_empty();
        for notice in notices {
            if notice.is_target && notice.build_announcement().is_some() {
                self.state.send_modify(|state| state.add_announcement(notice.clone()));
            }
            self.restarter.record_skip(notice);
        }
        self.save_history();
        has_notices
    }

    pub(super) fn record_manual_stop(&mut self) {
        tracing::warn!("stopping the child process; start it in the console, or send SIGUSR2 to the supervisor");
        let input = build_restart_input(&self.options, &self.rules, self.report.as_ref());
        self.restarter.record_manual_stop(&input);
    }
}
