//! The time from `group skip --execute` to the next consumed message, with one hung and one healthy replica.

use std::{
    fs,
    path::Path,
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use mqwarden_lab::{
    AnyBroker, Driver, Versions,
    kafka::{self, Kafka},
    process::{self, Process, Signal},
    retry_until_ok,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::bench::measure::{self, format_milliseconds};

const MAX_SECONDS: f64 = 5.0;
const TARGET_RATIO: f64 = 10.0;
const TIMEOUT_SECONDS: u64 = 180;
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The time that the healthy replica gets to leave its group before both replicas are killed.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);
/// `group.initial.rebalance.delay.ms` in the config that Kafka ships, and by default.
const INITIAL_REBALANCE_DELAYS_MS: [u32; 2] = [0, 3000];

#[derive(clap::Args)]
pub struct SkipArgs {
    /// The number of skips on each broker, of which the median is reported
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    skip_runs: u32,
    /// The session timeout of the Kafka consumers, which is Kafka's default
    #[arg(long, default_value_t = 45_000)]
    skip_session_timeout_ms: u32,
}

struct Benchmark<'a> {
    binary: &'a Path,
    args: &'a SkipArgs,
    kind: &'static str,
    broker: AnyBroker,
    client: Driver,
}

/// A group whose replica `a` hangs on offset 1 of partition 0, before the message `next`.
struct StuckGroup {
    /// Also the name of its topic.
    name: String,
    replicas: Vec<Process>,
    directory: TempDir,
}

impl StuckGroup {
    fn count_processed(&self, body: &str) -> usize {
        let text = fs::read_to_string(self.directory.path().join("done")).unwrap_or_default();
        text.lines().filter(|line| *line == body).count()
    }
}

impl<'a> Benchmark<'a> {
    fn new(binary: &'a Path, args: &'a SkipArgs, kind: &'static str, broker: AnyBroker) -> Result<Self> {
        Ok(Self { binary, args, kind, client: broker.start_client()?, broker })
    }

    fn build_command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(self.binary);
        command.args(arguments).args([&format!("--{}", self.kind), &self.broker.address(), "--output", "json"]);
        command
    }

    fn build_skip_command(&self, group: &StuckGroup) -> Command {
        let mut command = self.build_command(&["group", "skip", &group.name]);
        command.arg("--state-dir").arg(group.directory.path().join("state"));
        if self.kind != "rabbitmq" {
            command.args(["--topic", &group.name, "--partition", "0", "--from", "1"]);
        }
        command
    }

    fn start_replica(&self, group: &mut StuckGroup, id: &str) -> Result<()> {
        let options = json!({
            "id": id, "topic": group.name, "group": group.name, "folder": group.directory.path(), "blocks": true,
            "prefetch": 10,
            "settings": {"heartbeat.interval.ms": 3000, "session.timeout.ms": self.args.skip_session_timeout_ms},
        });
        let argv = self.client.build_consumer_command(&options)?;
        let log_path = group.directory.path().join(format!("{id}.log"));
        group.replicas.push(Process::start(Command::new(&argv[0]).args(&argv[1..]), &log_path)?);
        Ok(())
    }

    /// Waits until the group has `count` consumers and, on Kafka, is not rebalancing.
    fn wait_for_consumers(&self, group: &StuckGroup, count: u32) -> Result<()> {
        retry_until_ok("the replicas to join", TIMEOUT_SECONDS, || {
            let output = process::run(&mut self.build_command(&["lag", "--group", &group.name]))?;
            let report = &serde_json::from_str::<Value>(&output)?["groups"][0];
            let has_owner = self.kind != "kafka" || !report["partitions"][1]["owner"].is_null();
            ensure!(report["consumers"] == count && has_owner, "the group is {report}");
            Ok(())
        })
    }

    fn send_message(&mut self, group: &StuckGroup, body: &str) -> Result<()> {
        self.client.try_call("send", json!({"topic": group.name, "body": body})).map(drop)
    }

    fn create_stuck_group(&mut self, name: String) -> Result<StuckGroup> {
        self.broker.create_topic(&mut self.client, &name, 2)?;
        let directory = mqwarden_lab::create_temp_directory("skip")?;
        let mut group = StuckGroup { name, replicas: Vec::new(), directory };
        // A RabbitMQ replica joins last, because it would otherwise receive every second message.
        let (first_ids, last_ids) = ["a", "b"].split_at(if self.kind == "rabbitmq" { 1 } else { 2 });
        for id in first_ids {
            self.start_replica(&mut group, id)?;
        }
        self.wait_for_consumers(&group, first_ids.len() as u32)?;
        for body in ["first", "hang", "next"] {
            self.send_message(&group, body)?;
        }
        for id in last_ids {
            self.start_replica(&mut group, id)?;
        }
        self.wait_for_consumers(&group, 2)?;
        retry_until_ok("the group to hang", TIMEOUT_SECONDS, || {
            // A concurrent RocketMQ consumer finishes `next` while it hangs, and repeats it after the skip.
            ensure!(group.count_processed("next") == usize::from(self.kind == "rocketmq"), "`next` was not processed");
            process::run(&mut self.build_skip_command(&group))
        })?;
        Ok(group)
    }

    /// Keeps sending messages, as a live producer does, until `next` has been processed `expected_count` times.
    fn wait_for_next_message(&mut self, group: &StuckGroup, expected_count: usize) -> Result<()> {
        let started_at = Instant::now();
        while group.count_processed("next") < expected_count {
            ensure!(started_at.elapsed().as_secs() < TIMEOUT_SECONDS, "group {} did not resume", group.name);
            self.send_message(group, "later")?;
            sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    /// Returns the median, in seconds.
    fn measure_skips(&mut self) -> Result<f64> {
        let mut durations = Vec::new();
        for index in 0..self.args.skip_runs {
            let group = self.create_stuck_group(format!("skip{index}"))?;
            let expected_count = group.count_processed("next") + 1;
            let mut command = self.build_skip_command(&group);
            let started_at = Instant::now();
            let mut skip = Process::start(command.arg("--execute"), &group.directory.path().join("skip.log"))?;
            self.wait_for_next_message(&group, expected_count).with_context(|| skip.read_output())?;
            durations.push(started_at.elapsed().as_secs_f64());
            let is_skipped = skip.child.wait()?.success() && skip.read_output().contains(r#""body":"hang""#);
            ensure!(is_skipped, "the skip did not store the stuck message: {}", skip.read_output());
        }
        Ok(measure::median(durations))
    }

    /// Stops the group, resets it with Kafka's tool as soon as that is accepted, and starts it. Returns the seconds.
    fn measure_manual_reset(&mut self) -> Result<f64> {
        let mut group = self.create_stuck_group("manual".to_owned())?;
        let AnyBroker::Kafka(kafka) = &self.broker else { anyhow::bail!("the manual reset needs Kafka") };
        let mut reset = kafka.build_java_command("org.apache.kafka.tools.consumer.group.ConsumerGroupCommand")?;
        reset.args(["--bootstrap-server", &self.broker.address(), "--group", &group.name]);
        reset.args(["--reset-offsets", "--topic", "manual:0", "--to-offset", "2", "--execute"]);

        let started_at = Instant::now();
        group.replicas.iter().for_each(|replica| replica.signal(Signal::TERM));
        sleep(STOP_TIMEOUT);
        group.replicas.clear();
        retry_until_ok("the reset", TIMEOUT_SECONDS, || {
            let output = process::run(&mut reset)?;
            ensure!(!output.contains("Error"), "{output}");
            Ok(())
        })?;
        for id in ["a", "b"] {
            self.start_replica(&mut group, id)?;
        }
        self.wait_for_next_message(&group, 1)?;
        Ok(started_at.elapsed().as_secs_f64())
    }
}

pub fn run(binary: &Path, args: &SkipArgs) -> Result<()> {
    let versions = Versions::current();
    measure::print_heading("From a skip to the next consumed message");
    for delay_ms in INITIAL_REBALANCE_DELAYS_MS {
        let settings = format!("group.initial.rebalance.delay.ms={delay_ms}");
        let kafka = Kafka::start(kafka::Options { settings, is_benchmark: true, ..versions.kafka_options() })?;
        let mut benchmark = Benchmark::new(binary, args, "kafka", AnyBroker::Kafka(kafka))?;
        let seconds = benchmark.measure_skips()?;
        let peer = ("stop, kafka-consumer-groups, start", benchmark.measure_manual_reset()?);
        let label = format!("Kafka, initial rebalance delay {delay_ms} ms");
        measure::print_limit(&label, format_milliseconds, seconds, Some(MAX_SECONDS));
        measure::print_comparison(&label, format_milliseconds, seconds, peer, Some(TARGET_RATIO));
    }
    for (kind, label) in [("rocketmq", "RocketMQ"), ("rabbitmq", "RabbitMQ")] {
        let seconds = Benchmark::new(binary, args, kind, AnyBroker::start(kind, &versions, true)?)?.measure_skips()?;
        measure::print_row(label, &format_milliseconds(seconds));
    }
    Ok(())
}
