//! Runs the binary and checks its output.

use std::process::Command;

use super::*;

/// Returns `MQWARDEN_BINARY` if it is set, else the binary that cargo has built.
pub fn get_binary_path() -> &'static str {
    static PATH: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| {
        std::env::var("MQWARDEN_BINARY").unwrap_or_else(|_| env!("CARGO_BIN_EXE_mqwarden").to_owned())
    });
    &PATH
}

/// Returns a command for the binary with an empty environment, so that no inherited setting or proxy affects it.
pub fn build_mqwarden_command() -> Command {
    let mut command = Command::new(get_binary_path());
    command.env_clear().env("TZ", "UTC").current_dir(mqwarden_lab::get_lab_directory().unwrap());
    command
}

#[derive(Debug)]
pub struct CommandOutput {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

pub fn run_command(command: &mut Command) -> CommandOutput {
    let output = command.output().unwrap();
    let decode_utf8 = |bytes| String::from_utf8(bytes).unwrap();
    CommandOutput {
        status: output.status.code().unwrap_or(-1),
        stdout: decode_utf8(output.stdout),
        stderr: decode_utf8(output.stderr),
    }
}

impl CommandOutput {
    #[track_caller]
    pub fn parse_json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("{self:?}"))
    }

    #[track_caller]
    pub fn assert_success(self) -> String {
        assert_eq!(self.status, 0, "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub fn assert_failure(self, status: i32, parts: &[&str]) -> Self {
        assert_eq!(self.status, status, "{self:?}");
        assert_contains_all(&self.stderr, parts);
        self
    }
}
