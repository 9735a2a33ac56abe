//! Exit statuses, from sysexits.

use std::{io, process::ExitCode};

use mqwarden_agent::state_directory::AlreadyRunningError;
use mqwarden_api::ServiceError;
use mqwarden_config::ConfigErrors;
pub use mqwarden_config::parse::UsageError;
use mqwarden_core::restart::Exit;

pub const USAGE: u8 = 64;
pub const UNAVAILABLE: u8 = 69;
const ALREADY_RUNNING: u8 = 75;
const CONFIG: u8 = 78;

pub const HELP: &str = "Exit status: 0 success, 64 usage error, 69 a server or file is unavailable, 75 already running, 78 invalid config.";

pub fn report_error(error: anyhow::Error) -> ExitCode {
    // The reader has closed the pipe, as in `mqwarden lag | head`, which is not an error.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    // Some libraries repeat a cause in their own message.
    let mut causes: Vec<_> = error.chain().map(ToString::to_string).collect();
    causes.dedup_by(|cause, effect| effect.contains(&*cause));
    // An error can quote a broker's names, which must not control the terminal.
    causes.join(": ").lines().for_each(|line| eprintln!("error: {}", line.replace(char::is_control, " ")));
    ExitCode::from(
        if error.is::<UsageError>()
            || matches!(
                error.downcast_ref(),
                Some(
                    ServiceError::Invalid(_)
                        | ServiceError::NotFound(_)
                        | ServiceError::TooLarge(_)
                        | ServiceError::IdempotencyConflict
                )
            )
        {
            USAGE
        } else if error.is::<AlreadyRunningError>() {
            ALREADY_RUNNING
        } else if error.is::<ConfigErrors>() {
            CONFIG
        } else {
            UNAVAILABLE
        },
    )
}

/// Converts a child's `exit` to the status that a shell would report.
pub fn from_child_exit(exit: Exit) -> ExitCode {
    ExitCode::from(match exit {
        Exit::Status(status) => status as u8,
        Exit::Signal(signal) => 128 + signal as u8,
        Exit::NotStarted(_) => 127,
    })
}
