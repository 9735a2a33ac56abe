//! Supervised processes, as their supervisors last reported them.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::restart::{ProcessReport, RunCommand, SkipNotice, SkipSuppression, SupervisorState};

/// The commands that a supervisor receives in the response to its next report.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PendingCommands {
    /// It is stored in a column of its own.
    #[serde(skip)]
    pub paused: bool,
    /// The actor and the time of a restart request that the supervisor has not received yet.
    pub restart: Option<(String, Timestamp)>,
    /// The latest stop or start command. Unlike `restart` and `skips`, it is sent in every response.
    pub run_command: Option<RunCommand>,
    /// The notices that the supervisor has not received yet.
    pub skips: Vec<SkipNotice>,
    /// Why the server does not skip the message of the process's poison suspect.
    pub skip_suppression: Option<SkipSuppression>,
}

#[derive(Clone, Debug)]
pub struct StoredProcess {
    pub process: ProcessReport,
    pub seen_at: Timestamp,
    pub commands: PendingCommands,
}

impl StoredProcess {
    /// Returns the stop or start command that the supervisor has not applied yet.
    pub fn get_unapplied_command(&self) -> Option<&RunCommand> {
        self.commands.run_command.as_ref().filter(|command| self.process.applied_command_at != Some(command.created_at))
    }

    /// Returns whether an admin has stopped the process, or will have at the supervisor's next report.
    pub fn is_stop_requested(&self) -> bool {
        let is_stopped = matches!(self.process.status.state, SupervisorState::Stopped { .. });
        self.get_unapplied_command().map_or(is_stopped, |command| command.is_stop)
    }
}
