//! Runs `mqwarden supervise`, and reads its state from its log.

use std::{path::Path, process::Command};

use anyhow::{Context, Result};

use crate::process::{Process, Signal};

/// Precedes the pid in the log line of a child's start.
const START_MARKER: &str = "started the child process pid=";

pub struct Supervisor(pub Process);

impl Supervisor {
    pub fn start(command: &mut Command, log: &Path) -> Result<Self> {
        let previous_start_count = std::fs::read_to_string(log).unwrap_or_default().matches(START_MARKER).count();
        let mut process = Process::start(command, log)?;
        let started = || anyhow::Ok(std::fs::read_to_string(log)?.matches(START_MARKER).count() > previous_start_count);
        process.wait_until_ready("the supervisor", || {
            started()?.then_some(()).context("the supervisor has not started a child")
        })?;
        Ok(Self(process))
    }

    /// Returns the supervisor's log lines, without its child's output.
    pub fn read_log(&self) -> String {
        self.0.read_output().split_inclusive('\n').filter(|line| line.contains(" mqwarden_")).collect()
    }

    /// Returns the pid of each child that the supervisor has started, oldest first.
    pub fn list_child_pids(&self) -> Vec<i32> {
        self.read_log().lines().filter_map(|line| line.rsplit_once(START_MARKER)?.1.parse().ok()).collect()
    }
}

/// The child has its own process group, so the supervisor gets SIGTERM and time to stop it.
impl Drop for Supervisor {
    fn drop(&mut self) {
        if self.0.child.try_wait().is_ok_and(|status| status.is_none()) {
            self.0.signal(Signal::TERM);
            crate::retry_until_ok("the supervisor to exit", 60, || {
                self.0.child.try_wait()?.context("the process has not exited")
            })
            .ok();
        }
    }
}
