//! `mqwarden group peek`, `skip` and `rewind` on real brokers, with stock consumers that hang.

mod crashes;
mod kafka;
mod rabbitmq;
mod rocketmq;
mod server;

use std::{collections::BTreeSet, fs, path::Path, process::Command};

use mqwarden_core::records::{AuditEntry, SkippedFilter, SkippedMessage};
use mqwarden_store::{Location, Store};
use tempfile::TempDir;

use crate::support::*;

/// A broker's stock client, and a directory for the consumers' output and for the state directory.
struct SkipFixture {
    broker: BrokerFixture,
    directory: TempDir,
}

/// Returns the skipped messages with their payloads, and the audit log.
fn read_store(url: &str) -> (Vec<SkippedMessage>, Vec<AuditEntry>) {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let store = Store::open(&Location::parse(url, Path::new("")).unwrap()).await.unwrap();
        let mut messages = Vec::new();
        for listed in store.list_skipped_messages(&SkippedFilter::default(), 0, 2000).await.unwrap() {
            messages.push(store.get_skipped_message(listed.number).await.unwrap().unwrap());
        }
        let summaries = store.summarize_skipped_messages(None).await.unwrap();
        assert!(summaries.iter().map(|summary| summary.count).sum::<u64>() >= messages.len() as u64);
        let audit_entries = store.list_audit_entries(0, 100).await.unwrap();
        store.close().await;
        (messages, audit_entries)
    })
}

impl SkipFixture {
    fn connect(kind: &'static str) -> Self {
        let directory = mqwarden_lab::create_temp_directory("skip").unwrap();
        Self { broker: BrokerFixture::connect_shared(kind), directory }
    }

    /// Starts again with a new topic, group and directory, and with the same client.
    fn reset(&mut self) {
        self.broker.generate_name();
        self.directory = mqwarden_lab::create_temp_directory("skip").unwrap();
    }

    fn build_command(&self, action: &str, flags: &[&str]) -> Command {
        let BrokerTarget { kind, address, .. } = &self.broker.target;
        let mut command = build_mqwarden_command();
        command.args(["group", action, &self.broker.name, &format!("--{kind}"), address]).args(flags);
        command.arg("--state-dir").arg(self.directory.path().join("state"));
        command
    }

    fn run_group(&self, action: &str, flags: &[&str]) -> CommandOutput {
        run_command(&mut self.build_command(action, flags))
    }

    /// Waits until the preview contains `parts`, and returns the arguments of the command that it prints.
    #[track_caller]
    fn wait_for_preview(&self, flags: &[&str], parts: &[&str]) -> Vec<String> {
        let is_expected =
            |output: &CommandOutput| output.status == 0 && parts.iter().all(|part| output.stdout.contains(part));
        let preview = wait_until(|| self.run_group("skip", flags), is_expected).stdout;
        preview.lines().last().unwrap().split_whitespace().skip(1).map(str::to_owned).collect()
    }

    fn start_consumer(&mut self, suffix: &str, mut options: Value) {
        options["id"] = format!("{}-{suffix}", self.broker.name).into();
        options["folder"] = self.directory.path().to_str().into();
        self.broker.call("consume", options);
    }

    fn send_bodies(&mut self, partition: u32, bodies: &[&str]) {
        for body in bodies {
            self.broker.call("send", json!({"partition": partition, "body": body, "key": format!("key-{body}")}));
        }
    }

    /// Returns the body of each message that a consumer has processed, with repetitions.
    fn read_processed(&self) -> Vec<String> {
        let text = fs::read_to_string(self.directory.path().join("done")).unwrap_or_default();
        text.lines().map(str::to_owned).collect()
    }

    #[track_caller]
    fn wait_for_processed(&self, bodies: &[&str]) {
        let expected = BTreeSet::from_iter(bodies.iter().map(|body| body.to_string()));
        wait_until(|| BTreeSet::from_iter(self.read_processed()), |processed| *processed == expected);
    }

    fn read_store(&self) -> (Vec<SkippedMessage>, Vec<AuditEntry>) {
        read_store(&format!("sqlite://{}", self.directory.path().join("state/mqwarden.db").display()))
    }

    fn read_stored_bodies(&self) -> Vec<String> {
        let messages = self.read_store().0;
        messages.iter().map(|skipped| String::from_utf8_lossy(&skipped.message.payload).into_owned()).collect()
    }

    /// Returns the commits in the fixture's topic, by partition. An absent one is -1.
    fn read_commits(&self) -> Vec<i64> {
        let group = find_group(&self.broker.target.run_lag(&self.broker.name).parse_json(), &self.broker.name);
        let partitions = group["partitions"].as_array().into_iter().flatten();
        let partitions = partitions.filter(|partition| partition["topic"] == self.broker.name);
        partitions.map(|partition| partition["committed"].as_i64().unwrap_or(-1)).collect()
    }

    #[track_caller]
    fn wait_for_commits(&self, expected: &[i64]) {
        wait_until(|| self.read_commits(), |commits| commits == expected);
    }
}

fn run_arguments(arguments: &[String]) -> CommandOutput {
    run_command(build_mqwarden_command().args(arguments))
}
