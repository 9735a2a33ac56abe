//! Child processes that are killed when this process exits.

use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result, ensure};
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process_group};

/// A child in its own process group.
pub struct Process {
    pub child: Child,
    pub log: PathBuf,
    /// Kills the process group when its standard input closes, which also happens if this process is killed.
    guard: Child,
}

impl Process {
    /// Spawns `command`, and appends its standard output and error to `log`.
    pub fn start(command: &mut Command, log: &Path) -> Result<Self> {
        let file = File::options().create(true).append(true).open(log)?;
        Self::start_piped(command.stdin(Stdio::null()).stdout(file), log)
    }

    /// Spawns `command`, and appends only its standard error to `log`.
    pub fn start_piped(command: &mut Command, log: &Path) -> Result<Self> {
        let file = File::options().create(true).append(true).open(log)?;
        let child = command
            .stderr(file)
            .process_group(0)
            .spawn()
            .with_context(|| format!("cannot run {:?}", command.get_program()))?;
        let mut guard = Command::new("sh");
        guard.args(["-c", "read _; kill -9 -$0", &child.id().to_string()]).process_group(0);
        let guard = guard.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        Ok(Self { child, log: log.to_owned(), guard })
    }

    pub fn signal(&self, signal: Signal) {
        kill_process_group(Pid::from_child(&self.child), signal).ok();
    }

    pub fn read_output(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// Retries `request` until it succeeds. Fails at once if the child exits.
    pub fn wait_until_ready<T>(&mut self, description: &str, mut request: impl FnMut() -> Result<T>) -> Result<T> {
        let outcome = crate::retry_until_ok(description, 180, || match self.child.try_wait()? {
            Some(status) => Ok(Err(anyhow::anyhow!("{description} ended with {status}"))),
            None => request().map(Ok),
        });
        let output = self.read_output();
        outcome
            .flatten()
            .with_context(|| output[output.ceil_char_boundary(output.len().saturating_sub(3000))..].to_owned())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        self.guard.kill().ok();
        self.guard.wait().ok();
        self.child.wait().ok();
    }
}

/// Runs `command` to completion, and returns its standard output.
pub fn run(command: &mut Command) -> Result<String> {
    let output =
        command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{:?} failed:\n{stdout}{stderr}", command.get_program());
    Ok(stdout.into_owned())
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Returns a `java` command tuned for fast startup, or with `is_benchmark` for throughput.
pub fn build_java_command(class_path: &str, home: &Path, is_benchmark: bool) -> Command {
    let mut java = Command::new("java");
    java.current_dir(home).args(["-cp", class_path, "-Djava.net.preferIPv4Stack=true", "-Dfile.encoding=UTF-8"]);
    java.args(if is_benchmark {
        &["-Xmx6g"][..]
    } else {
        &["-Xmx768m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"]
    });
    for name in ["user.home", "java.io.tmpdir", "rocketmq.home.dir"] {
        java.arg(format!("-D{name}={}", home.display()));
    }
    for package in ["java.nio", "jdk.internal.ref", "sun.nio.ch", "java.lang", "java.util"] {
        java.arg(format!("--add-opens=java.base/{package}=ALL-UNNAMED"));
    }
    java.arg("-Dorg.slf4j.simpleLogger.defaultLogLevel=warn");
    java
}

/// Sends `signal` to `pid`, a descendant of this process.
pub fn signal_process(pid: i32, signal: Signal) -> Result<()> {
    Ok(rustix::process::kill_process(Pid::from_raw(pid).with_context(|| format!("pid {pid} is invalid"))?, signal)?)
}
