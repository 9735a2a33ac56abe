//! Child processes on Linux. Each leads its own process group, and inherits no secrets from mqwarden's environment.

mod child;
mod instance;
mod output;
mod process_tree;
mod signals;
mod sockets;

use std::{os::unix::process::ExitStatusExt, process::ExitStatus};

pub use child::{Child, CommandOutput, build_command, run_command};
pub use instance::{InstanceLock, LockResult, write_private_file};
use mqwarden_core::restart::Exit;
pub use output::{TailBuffer, Tee};
pub use process_tree::{ProcessTree, adopt_orphans};
pub use rustix::process::Signal;
pub use signals::SignalListener;
pub use sockets::{Connections, list_connections};

/// Converts the wait `status` of a child to its exit code or terminating signal.
pub fn get_exit_status(status: ExitStatus) -> Exit {
    status.code().map_or(Exit::Signal(status.signal().unwrap_or_default()), Exit::Status)
}

pub fn get_host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Returns the login name from the environment, or else the user id, as in a container or under a service manager.
pub fn get_user_name() -> String {
    let mut names = ["USER", "LOGNAME"].into_iter().filter_map(|variable| std::env::var(variable).ok());
    names.find(|name| !name.is_empty()).unwrap_or_else(|| format!("uid {}", rustix::process::getuid().as_raw()))
}

pub fn get_own_process_group() -> i32 {
    rustix::process::getpgrp().as_raw_pid()
}
