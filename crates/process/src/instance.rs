//! Single-instance locks, and discovery of the processes that a previous lock holder left running.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use procfs::process::Process;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use crate::{Child, ProcessTree};

/// Every descendant inherits this environment variable, which identifies it even after it starts a new session.
const MARKER_VARIABLE: &str = "STARTED_BY_MQWARDEN";

/// An exclusive lock on a private directory. It is released when this value is dropped or the process exits.
pub struct InstanceLock {
    pub directory: PathBuf,
    _lock: File,
}

pub enum LockResult {
    Acquired(InstanceLock),
    /// Another process holds the lock. The value is the `holder` description that it wrote.
    Held(String),
}

/// Distinguishes a process from a later one that reuses its PID.
#[derive(PartialEq, Serialize, Deserialize)]
struct ProcessIdentity {
    pid: i32,
    #[serde(rename = "ticks")]
    start_ticks: u64,
    #[serde(rename = "boot")]
    boot_id: String,
}

impl ProcessIdentity {
    fn from_pid(pid: i32) -> Option<Self> {
        let start_ticks = Process::new(pid).and_then(|process| process.stat()).ok()?.starttime;
        Some(Self { pid, start_ticks, boot_id: procfs::sys::kernel::random::boot_id().ok()? })
    }
}

/// Atomically replaces the file at `path` with `bytes`, readable by its owner only.
pub fn write_private_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let temporary_path = path.with_added_extension("new");
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&temporary_path)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::rename(temporary_path, path)
}

impl InstanceLock {
    /// Locks `directory`. `holder` describes this process to a later caller that finds the lock held.
    pub fn acquire(directory: &Path, holder: &str) -> io::Result<LockResult> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        let path = directory.join("lock");
        let lock = File::options().write(true).create(true).truncate(false).mode(0o600).open(&path)?;
        match lock.try_lock() {
            Ok(()) => {
                // A write error is ignored, so that a full disk does not prevent the process from starting.
                lock.write_all_at(holder.as_bytes(), 0).and_then(|()| lock.set_len(holder.len() as u64)).ok();
                Ok(LockResult::Acquired(Self { directory: directory.canonicalize()?, _lock: lock }))
            }
            Err(TryLockError::WouldBlock) => Ok(LockResult::Held(fs::read_to_string(path).unwrap_or_default())),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    /// Spawns `command` with the markers by which `find_orphans` identifies it.
    pub fn spawn(&self, mut command: Command) -> io::Result<Child> {
        command.env(MARKER_VARIABLE, &self.directory);
        let child = Child::spawn(command)?;
        // Record the identity too, because a process that sets its title overwrites its environment.
        fs::write(self.directory.join("child"), serde_json::to_vec(&ProcessIdentity::from_pid(child.id()))?).ok();
        Ok(child)
    }

    /// Returns the processes that a previous lock holder spawned.
    pub fn find_orphans(&self) -> ProcessTree {
        let recorded_identity = fs::read(self.directory.join("child"))
            .ok()
            .and_then(|text| serde_json::from_slice::<ProcessIdentity>(&text).ok());
        let leader = recorded_identity.filter(|recorded_identity| {
            ProcessIdentity::from_pid(recorded_identity.pid).as_ref() == Some(recorded_identity)
        });
        ProcessTree::from_marker(
            leader.and_then(|leader| Pid::from_raw(leader.pid)),
            MARKER_VARIABLE,
            self.directory.clone().into(),
        )
    }
}
