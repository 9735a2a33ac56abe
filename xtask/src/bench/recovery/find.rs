//! `mqwarden find` on a large Kafka topic, against `kcat -C -e | grep`.

use std::{
    collections::BTreeSet,
    fs,
    io::{BufWriter, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use mqwarden_lab::{AnyBroker, Versions, install, process};
use serde_json::Value;

use crate::bench::measure::{self, format_megabytes, format_milliseconds};

const TOPIC: &str = "orders";
const PARTITION_COUNT: u32 = 12;
/// The number of messages that the body filter matches.
const ORDERS_PER_CUSTOMER: usize = 50;
const MAX_RUN_COUNT: usize = 5;
const MAX_RESIDENT_MEGABYTES: f64 = 64.0;
/// By default librdkafka pauses a partition for a second whenever its prefetch queue is full.
const TUNED_KCAT_FLAGS: &str =
    "-X queued.min.messages=10000000 -X queued.max.messages.kbytes=1048576 -X fetch.wait.max.ms=10";

#[derive(clap::Args)]
pub struct FindArgs {
    /// The number of messages that `find` searches
    #[arg(long, default_value_t = 5_000_000)]
    messages: usize,
}

/// The partition and offset of each match.
type Positions = BTreeSet<(i64, i64)>;

struct Search {
    label: &'static str,
    find_flags: [String; 2],
    grep_pattern: String,
    expected_count: usize,
    target_ratio: f64,
}

struct Benchmark<'a> {
    binary: &'a Path,
    address: String,
    kcat: PathBuf,
    time: PathBuf,
    directory: &'a Path,
}

pub fn run(binary: &Path, args: &FindArgs) -> Result<()> {
    let customer_count = args.messages / ORDERS_PER_CUSTOMER;
    ensure!(customer_count > 0, "--messages must be at least {ORDERS_PER_CUSTOMER}");
    let kcat = install::install_program("kcat", &["kcat"])?;
    let time = install::install_program("time", &["time"])?;
    let broker = AnyBroker::start("kafka", &Versions::current(), true)?;
    broker.create_topic(&mut broker.start_client()?, TOPIC, PARTITION_COUNT)?;
    let directory = mqwarden_lab::create_temp_directory("bench")?;
    let benchmark = Benchmark { binary, address: broker.address(), kcat, time, directory: directory.path() };
    benchmark.fill_topic(args.messages, customer_count)?;
    let key = format!("order-{}", args.messages / 2);
    let customer_index = customer_count / 2;
    let searches = [
        Search {
            label: "One key",
            find_flags: ["--key".into(), key.clone()],
            grep_pattern: format!(" {key} "),
            expected_count: 1,
            target_ratio: 10.0,
        },
        Search {
            label: "A body filter",
            find_flags: ["--filter".into(), format!("body.customer = 'customer-{customer_index}'")],
            grep_pattern: format!(r#""customer":"customer-{customer_index}""#),
            expected_count: (customer_index..args.messages).step_by(customer_count).count(),
            target_ratio: 4.0,
        },
    ];
    measure::print_heading(&format!("Find among {} Kafka messages in {PARTITION_COUNT} partitions", args.messages));
    searches.iter().try_for_each(|search| benchmark.compare_search(search))
}

impl Benchmark<'_> {
    /// Writes messages of about 200 bytes with the Java client's partitioner.
    fn fill_topic(&self, message_count: usize, customer_count: usize) -> Result<()> {
        let mut command = Command::new(&self.kcat);
        command.args(["-P", "-b", &self.address, "-t", TOPIC, "-K", " "]);
        command.args(["-X", "partitioner=murmur2_random", "-X", "linger.ms=50", "-X", "batch.size=65536"]);
        let mut producer = command.stdin(Stdio::piped()).spawn()?;
        let mut input = BufWriter::with_capacity(1 << 20, producer.stdin.take().context("kcat has no input pipe")?);
        for index in 0..message_count {
            writeln!(
                input,
                r#"order-{index} {{"id":{index},"status":"paid","currency":"CNY","amount":{},"items":[{{"sku":"sku-{}","quantity":2}}],"address":"88 Century Avenue, Pudong, Shanghai","customer":"customer-{}","channel":"app"}}"#,
                index % 9973,
                index % 1009,
                index % customer_count,
            )?;
        }
        drop(input.into_inner()?);
        let status = producer.wait()?;
        ensure!(status.success(), "kcat -P exited with {status}");
        Ok(())
    }

    fn compare_search(&self, search: &Search) -> Result<()> {
        let mut peak_megabytes = 0.0;
        // The first read of each side warms the broker's JIT compiler and the page cache.
        self.run_kcat(search, TUNED_KCAT_FLAGS)?;
        self.run_find(search, &mut peak_megabytes)?;
        let (peer_seconds, peer_positions) = measure::time_runs(MAX_RUN_COUNT, || self.run_kcat(search, ""))?;
        let (tuned_seconds, _) = measure::time_runs(MAX_RUN_COUNT, || self.run_kcat(search, TUNED_KCAT_FLAGS))?;
        let (seconds, positions) = measure::time_runs(MAX_RUN_COUNT, || self.run_find(search, &mut peak_megabytes))?;
        ensure!(
            positions == peer_positions && positions.len() == search.expected_count,
            "{}: find returned {positions:?} and kcat {peer_positions:?}, expected {} positions",
            search.label,
            search.expected_count
        );
        let peer = ("kcat with grep", peer_seconds);
        measure::print_comparison(search.label, format_milliseconds, seconds, peer, Some(search.target_ratio));
        let tuned_peer = ("kcat with a 1 GB queue", tuned_seconds);
        measure::print_comparison(search.label, format_milliseconds, seconds, tuned_peer, None);
        let label = format!("{}: memory", search.label);
        measure::print_limit(&label, format_megabytes, peak_megabytes, Some(MAX_RESIDENT_MEGABYTES));
        Ok(())
    }

    fn run_kcat(&self, search: &Search, flags: &str) -> Result<Positions> {
        let script = r#""$0" -C -e -q -b "$1" -t "$2" -o beginning -f '%p %o %k %s\n' $3 | LC_ALL=C grep -F -- "$4""#;
        let mut command = Command::new("sh");
        command.args(["-c", script]).arg(&self.kcat);
        command.args([self.address.as_str(), TOPIC, flags, search.grep_pattern.as_str()]);
        let parse_position = |line: &str| {
            let mut fields = line.split(' ');
            Some((fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
        };
        let output = process::run(&mut command)?;
        output.lines().map(|line| parse_position(line).with_context(|| format!("kcat printed {line:?}"))).collect()
    }

    /// Raises `peak_megabytes` to the peak resident memory of the run.
    fn run_find(&self, search: &Search, peak_megabytes: &mut f64) -> Result<Positions> {
        let memory_path = self.directory.join("memory");
        let mut command = Command::new(&self.time);
        command.args(["-f", "%M", "-o"]).arg(&memory_path).arg(self.binary);
        command.args(["find", "--kafka", &self.address, "--topic", TOPIC]).args(&search.find_flags);
        let output = process::run(command.arg("--state-dir").arg(self.directory))?;
        *peak_megabytes = peak_megabytes.max(fs::read_to_string(memory_path)?.trim().parse::<f64>()? / 1024.0);
        let parse_position = |line: &str| {
            let message = serde_json::from_str::<Value>(line).ok()?;
            Some((message["partition"].as_i64()?, message["offset"].as_i64()?))
        };
        output.lines().map(|line| parse_position(line).with_context(|| format!("find printed {line:?}"))).collect()
    }
}
