//! Spawns a child process, or runs one to completion.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    io,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::unix::pipe,
    process::Command,
};

/// The PIDs of the children that have a `Child` handle. The orphan reaper must not consume their exit status.
pub(crate) static AWAITED_PIDS: Mutex<BTreeSet<i32>> = Mutex::new(BTreeSet::new());

/// Builds a command from `argv` in a new process group. It inherits this process's environment, except for
/// `secret_names` and the `MQWARDEN_*` variables.
pub fn build_command<S: AsRef<OsStr>>(argv: &[S], secret_names: &BTreeSet<String>) -> Command {
    let mut command = Command::new(argv.first().map_or(OsStr::new(""), AsRef::as_ref));
    command.args(argv.iter().skip(1)).process_group(0);
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("MQWARDEN_") || secret_names.contains(name)) {
            command.env_remove(name);
        }
    }
    command
}

/// A child process. Dropping it before the process has exited kills its process group.
pub struct Child {
    pub process: tokio::process::Child,
    pub(crate) pid: Pid,
}

impl Child {
    /// Takes `command` by value, so that the parent's copies of its pipes are closed.
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        let mut awaited_pids = AWAITED_PIDS.lock();
        let process = command.spawn().map_err(|error| {
            io::Error::new(error.kind(), format!("cannot run {}: {error}", command.as_std().get_program().display()))
        })?;
        let pid = process.id().and_then(|id| Pid::from_raw(id as i32)).expect("a child that was not awaited has a PID");
        awaited_pids.insert(pid.as_raw_pid());
        Ok(Self { process, pid })
    }

    pub fn id(&self) -> i32 {
        self.pid.as_raw_pid()
    }

    /// Sends `signal` to the child's process group.
    pub fn signal_group(&self, signal: Signal) {
        kill_process_group(self.pid, signal).ok();
    }

    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        self.process.wait().await
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.process.id().is_some() {
            self.signal_group(Signal::KILL);
        }
        AWAITED_PIDS.lock().remove(&self.id());
    }
}

pub struct CommandOutput {
    /// `None` if the command was killed at the timeout.
    pub status: Option<ExitStatus>,
    /// The first bytes of stdout and stderr, interleaved.
    pub output: Vec<u8>,
}

/// Runs `command` with `input` on stdin, and captures up to `max_output_bytes` of its output. At `timeout` its process
/// group is killed. If it exits before then, its background processes keep running.
pub async fn run_command(
    mut command: Command,
    input: &[u8],
    timeout: Duration,
    max_output_bytes: usize,
) -> io::Result<CommandOutput> {
    let (reader, writer) = io::pipe()?;
    command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer);
    let mut child = Child::spawn(command)?;
    let mut reader = pipe::Receiver::from_owned_fd(reader.into())?;
    let stdin = child.process.stdin.take();
    let mut output = Vec::new();
    let write_input = async {
        // A write error is ignored, because the command may exit without reading stdin.
        stdin?.write_all(input).await.ok()
    };
    let read_output = async {
        loop {
            let remaining_bytes = max_output_bytes.saturating_sub(output.len());
            let byte_count = (&mut reader).take(remaining_bytes as u64).read_buf(&mut output).await?;
            if byte_count == 0 {
                break;
            }
        }
        // Discard further output, so that the command does not block on a full pipe.
        tokio::io::copy(&mut reader, &mut tokio::io::sink()).await
    };
    let transfer_io = async {
        let _ = tokio::join!(write_input, read_output);
        std::future::pending().await
    };
    let wait_for_exit = async {
        tokio::select! { biased; never = transfer_io => never, status = child.wait() => status }
    };
    let status = tokio::time::timeout(timeout, wait_for_exit).await.ok().transpose()?;
    // Read the output that was still in the pipe when the command exited.
    let mut remaining_output =
        io::Read::take(std::fs::File::from(reader.into_nonblocking_fd()?), (max_output_bytes - output.len()) as u64);
    io::Read::read_to_end(&mut remaining_output, &mut output).ok();
    Ok(CommandOutput { status, output })
}
