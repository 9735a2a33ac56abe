//! Runs `mqwarden serve` for trials and benchmarks.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    find_free_port,
    process::{Process, Signal},
};

pub const TOKEN: &str = "token-of-the-trial";

/// A `serve` process with its own working directory.
pub struct Instance {
    binary: PathBuf,
    pub directory: TempDir,
    pub port: u16,
    /// Environment variables for `serve`, but not for the other commands.
    pub environment: Vec<(&'static str, OsString)>,
    pub process: Option<Process>,
}

impl Instance {
    pub fn new(binary: &Path, config: &str) -> Result<Self> {
        let directory = crate::create_temp_directory("instance")?;
        let port = find_free_port();
        fs::write(
            directory.path().join("mqwarden.toml"),
            format!("listen = \"127.0.0.1:{port}\"\nadmin_token = \"{TOKEN}\"\n{config}"),
        )?;
        Ok(Self { binary: binary.to_owned(), directory, port, environment: Vec::new(), process: None })
    }

    pub fn build_command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        command.env_clear().env("MQWARDEN_TOKEN", TOKEN).current_dir(&self.directory).args(arguments);
        command
    }

    fn build_serve_command(&self) -> Command {
        let mut command = self.build_command(&["serve"]);
        command.envs(self.environment.clone());
        command
    }

    fn get_log_path(&self) -> PathBuf {
        self.directory.path().join("log")
    }

    /// Spawns `serve` without waiting until it listens.
    pub fn spawn(&mut self) -> Result<&mut Process> {
        self.process = None;
        let process = Process::start(&mut self.build_serve_command(), &self.get_log_path())?;
        Ok(self.process.insert(process))
    }

    pub fn start(&mut self) -> Result<()> {
        self.process = None;
        self.process = Some(crate::start_server(&mut self.build_serve_command(), &self.get_log_path(), self.port)?);
        Ok(())
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }

    pub fn get_json(&self, path: &str) -> Result<Value> {
        let request = crate::build_http_client()
            .get(self.url(&format!("/api/v1/{path}")))
            .header("authorization", format!("Bearer {TOKEN}"));
        Ok(serde_json::from_str(&request.call()?.body_mut().read_to_string()?)?)
    }

    /// Returns the first line of `/metrics` that starts with `prefix`.
    pub fn find_metric(&self, prefix: &str) -> Option<String> {
        let text =
            crate::build_http_client().get(self.url("/metrics")).call().ok()?.body_mut().read_to_string().ok()?;
        text.lines().find(|line| line.starts_with(prefix)).map(str::to_owned)
    }

    /// Returns the resident memory in MB and the file descriptor count.
    pub fn get_resource_usage(&self) -> Result<(usize, usize)> {
        let id = self.process.as_ref().context("the process is not running")?.child.id();
        let pages: usize = fs::read_to_string(format!("/proc/{id}/statm"))?
            .split(' ')
            .nth(1)
            .context("statm has no resident size")?
            .parse()?;
        Ok(((pages * rustix::param::page_size()) >> 20, fs::read_dir(format!("/proc/{id}/fd"))?.count()))
    }

    pub fn read_log(&self) -> String {
        fs::read_to_string(self.get_log_path()).unwrap_or_default()
    }

    pub fn signal(&self, signal: Signal) {
        self.process.iter().for_each(|process| process.signal(signal));
    }

    /// Returns the log line of the last outbox takeover. It starts with a timestamp, so lines compare by time.
    pub(super) fn find_last_takeover(&self) -> Option<String> {
        self.read_log().lines().rfind(|line| line.ends_with("relaying")).map(str::to_owned)
    }
}
