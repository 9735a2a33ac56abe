//! `mqwarden dead retry --all` on each broker, against a loop of the stock client with the same guarantees.

use std::{collections::BTreeSet, path::Path, process::Command, time::Instant};

use anyhow::{Context, Result, ensure};
use mqwarden_lab::{AnyBroker, Driver, Program, Versions, process, retry_until_ok};
use serde_json::{Value, json};

use crate::bench::measure::{self, format_rate};

const STOCK_LOOP: Program = Program {
    class: "RedriveDriver",
    source: include_str!("../../../lab/java/RedriveDriver.java"),
    artifacts: &[
        "org.slf4j:slf4j-simple:2.0.20",
        "org.apache.kafka:kafka-clients:4.4.0",
        "org.apache.rocketmq:rocketmq-client:5.5.1",
        "com.rabbitmq:amqp-client:5.39.0",
    ],
};
const PAYLOAD_BYTES: usize = 1024;
const TARGET_RATIO: f64 = 0.8;
/// Each side first redrives this fraction, which warms the broker's and the stock client's JIT compilers.
const WARM_UP_DIVISOR: usize = 5;

#[derive(clap::Args)]
pub struct RedriveArgs {
    /// The number of dead letters to redrive
    #[arg(long, default_value_t = 100_000)]
    dead_letters: usize,
    /// The brokers to redrive on
    #[arg(long, value_delimiter = ',', value_parser = ["kafka", "rocketmq", "rabbitmq"], default_value = "kafka,rocketmq,rabbitmq")]
    redrive_brokers: Vec<String>,
}

struct Benchmark<'a> {
    binary: &'a Path,
    kind: &'a str,
    broker: AnyBroker,
    client: Driver,
    stock_loop: Driver,
    directory: &'a Path,
}

/// A dead-letter topic or queue, and the one to which its messages return.
struct Workload {
    source: String,
    destination: String,
    count: usize,
}

pub fn run(binary: &Path, args: &RedriveArgs) -> Result<()> {
    let count = args.dead_letters;
    ensure!(count >= WARM_UP_DIVISOR, "--dead-letters must be at least {WARM_UP_DIVISOR}");
    measure::print_heading(&format!("Redrive of {count} dead letters of {PAYLOAD_BYTES} bytes"));
    let directory = mqwarden_lab::create_temp_directory("bench")?;
    for kind in &args.redrive_brokers {
        let broker = AnyBroker::start(kind, &Versions::current(), true)?;
        let client = broker.start_client()?;
        let stock_loop = STOCK_LOOP.start(&[], &[])?;
        let mut benchmark = Benchmark { binary, kind, broker, client, stock_loop, directory: directory.path() };
        benchmark.time_stock_loop("stock-warm-up", count / WARM_UP_DIVISOR)?;
        benchmark.time_mqwarden("own-warm-up", count / WARM_UP_DIVISOR)?;
        let peer = ("stock client", benchmark.time_stock_loop("stock", count)? / count as f64);
        let seconds = benchmark.time_mqwarden("own", count)? / count as f64;
        measure::print_comparison(kind, format_rate, seconds, peer, Some(TARGET_RATIO));
    }
    Ok(())
}

impl Benchmark<'_> {
    fn time_stock_loop(&mut self, name: &str, count: usize) -> Result<f64> {
        let workload = self.create_dead_letters(name, count)?;
        let port = if let AnyBroker::RabbitMq(rabbitmq) = &self.broker { rabbitmq.nodes[0].amqp } else { 0 };
        let arguments = json!({"address": self.broker.address(), "port": port, "source": workload.source});
        let seconds = self.stock_loop.try_call(self.kind, arguments)?.as_f64().context("the loop returned no time")?;
        self.verify_deliveries(&workload)?;
        Ok(seconds)
    }

    /// The time includes the start of the process, the scan and the preview.
    fn time_mqwarden(&mut self, name: &str, count: usize) -> Result<f64> {
        let workload = self.create_dead_letters(name, count)?;
        let started_at = Instant::now();
        let redrive = self.run_dead(&["retry", &workload.source, "--all"])?;
        let seconds = started_at.elapsed().as_secs_f64();
        ensure!(redrive["done_count"] == count, "the redrive reports {redrive}, expected {count} messages");
        self.verify_deliveries(&workload)?;
        let listing = self.run_dead(&["list", &workload.source])?;
        ensure!(listing["count"] == 0 && listing["is_complete"] == true, "dead letters remain: {listing}");
        Ok(seconds)
    }

    fn run_dead(&self, arguments: &[&str]) -> Result<Value> {
        let mut command = Command::new(self.binary);
        command.arg("dead").args(arguments).args(["--output", "json", "--state-dir"]).arg(self.directory);
        command.args([format!("--{}", self.kind), self.broker.address()]);
        command.args((self.kind == "rabbitmq").then_some("--queue"));
        Ok(serde_json::from_str(&process::run(&mut command)?)?)
    }

    /// RabbitMQ dead-letters the messages itself. On the other brokers they get the headers of a failed consumer.
    fn create_dead_letters(&mut self, name: &str, count: usize) -> Result<Workload> {
        let mut send = json!({"count": count, "key": "order-#", "body": "order-#", "size": PAYLOAD_BYTES});
        let (source, destination) = match self.kind {
            "rocketmq" => (format!("%DLQ%{name}"), format!("%RETRY%{name}")),
            _ => (format!("{name}-dlt"), name.to_owned()),
        };
        send["topic"] = source.clone().into();
        if self.kind == "rabbitmq" {
            let arguments = json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": source});
            self.client.try_call("create", json!({"topic": source}))?;
            self.client.try_call("create", json!({"topic": destination, "arguments": arguments}))?;
            send["topic"] = name.into();
            send["expiration_ms"] = "0".into();
        } else {
            self.broker.create_topic(&mut self.client, &source, 1)?;
            self.broker.create_topic(&mut self.client, &destination, 1)?;
        }
        if self.kind == "rocketmq" {
            self.client.try_call("group", json!({"group": name}))?;
            send["properties"] = json!({"RETRY_TOPIC": name});
        }
        send["headers"] = json!({
            "kafka_dlt-original-topic": name,
            "kafka_dlt-original-partition": "\0\0\0\0",
            "kafka_dlt-original-consumer-group": name,
            "kafka_dlt-exception-cause-fqcn": "java.lang.IllegalStateException",
            "kafka_dlt-exception-message": "Listener failed; the order is invalid",
        });
        self.client.try_call("send", send)?;
        retry_until_ok("the dead letters", 120, || {
            let plan = self.run_dead(&["drop", &source, "--all", "--dry-run"])?;
            ensure!(plan["count"] == count, "the plan has {} dead letters, expected {count}", plan["count"]);
            Ok(())
        })?;
        Ok(Workload { source, destination, count })
    }

    /// Fails unless the destination has each message exactly once.
    fn verify_deliveries(&mut self, Workload { destination, count, .. }: &Workload) -> Result<()> {
        let summaries = self.client.try_call("read", json!({"topic": destination, "count": count, "brief": true}))?;
        let summaries: Vec<String> = serde_json::from_value(summaries)?;
        let bodies = BTreeSet::from_iter(summaries.iter().filter_map(|summary| summary.split(' ').next()));
        let missing_count = (0..*count).filter(|index| !bodies.contains(format!("order-{index}").as_str())).count();
        ensure!(
            missing_count == 0 && summaries.len() == *count,
            "{destination} has {} messages and lacks {missing_count}, expected each of {count} once",
            summaries.len()
        );
        Ok(())
    }
}
