//! Plays the steps of `docs/recovery.md` on the demo's stuck group, through the server's store.

use std::{path::Path, process::Command};

use anyhow::{Context, Result};
use mqwarden_lab::{Driver, process};
use serde_json::json;

const GROUP: &str = "billing";

pub struct Runbook<'a> {
    pub binary: &'a Path,
    pub config: &'a Path,
}

impl Runbook<'_> {
    /// Runs `command_line`, and prints it with its output, which it returns.
    fn run_command(&self, command_line: &str) -> Result<String> {
        println!("\n$ mqwarden {command_line}");
        let mut command = Command::new(self.binary);
        let output = process::run(command.args(command_line.split(' ')).env("MQWARDEN_CONFIG", self.config))?;
        println!("{}", output.trim_end());
        Ok(output)
    }

    pub fn skip_stuck_message(&self) -> Result<()> {
        println!("\nLook at the message, preview the skip, and run the command that the preview prints.");
        self.run_command(&format!("group peek {GROUP} --cluster trade"))?;
        let preview = self.run_command(&format!("group skip {GROUP} --cluster trade"))?;
        let command_line = preview.lines().last().and_then(|line| line.trim().strip_prefix("mqwarden "));
        self.run_command(command_line.context("the preview printed no command")?)?;
        println!("\nThe group flows again. Waiting for the recovery notification…");
        Ok(())
    }

    /// `client` runs the group's consumer.
    pub fn replay_skipped_message(&self, client: &mut Driver) -> Result<()> {
        println!("\nThe skipped message is a dead letter. The consumer's bug is now fixed, so replay it.");
        client.try_call("release", json!({"id": GROUP}))?;
        self.run_command(&format!("dead list {GROUP} --cluster trade"))?;
        self.run_command(&format!("dead retry {GROUP} --all --cluster trade"))?;
        self.run_command(&format!("dead list {GROUP} --cluster trade"))?;
        Ok(())
    }
}
