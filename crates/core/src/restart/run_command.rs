//! An admin's command to stop or start a supervised process.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{RestartHistory, RestartInput, Restarter};

/// The server repeats the latest command in every response, and a supervisor applies each command once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunCommand {
    pub is_stop: bool,
    pub actor: String,
    /// Also identifies the command.
    pub created_at: Timestamp,
}

impl RestartHistory {
    /// Returns the command that keeps the process stopped, if there is one.
    pub fn get_stop_command(&self) -> Option<&RunCommand> {
        self.run_command.as_ref().filter(|command| command.is_stop)
    }

    /// Returns the id of the last command that was applied.
    pub fn get_applied_command_time(&self) -> Option<Timestamp> {
        self.run_command.as_ref().map(|command| command.created_at)
    }
}

impl Restarter {
    /// Records `command`, and returns `false` if it had already been applied.
    pub fn apply_run_command(&mut self, command: &RunCommand) -> bool {
        let is_new = self.history.get_applied_command_time() != Some(command.created_at);
        if is_new {
            self.history.run_command = Some(command.clone());
        }
        is_new
    }

    /// Records that a stop command ends the current run. That is neither a crash nor a restart.
    pub fn record_manual_stop(&mut self, input: &RestartInput) {
        self.reset_run(input);
    }

    /// Records that an operator starts a stopped process. The cause may have been fixed, so the counters are reset.
    pub fn record_manual_start(&mut self) {
        // The id is retained, so that the server's copy of an overridden stop command is not applied again.
        if let Some(command) = &mut self.history.run_command {
            command.is_stop = false;
        }
        self.history.reset_counters();
        self.crash_count = 0;
        self.restart_count = 0;
        self.last_cause = None;
    }
}
