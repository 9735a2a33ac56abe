//! `cargo xtask soak`: runs every broker with every database and every feature under injected faults.

mod disk;

use std::time::Duration;

use anyhow::{Result, ensure};
use mqwarden_lab::{Versions, trial};

const MAX_REPEAT_PERCENTAGE: usize = 2;
/// With more, RabbitMQ gets too little CPU to restart within the trial's timeouts.
const MAX_PAIRS_PER_CORE: usize = 2;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 20)]
    minutes: u64,
    /// The minimum message count, over all pairs
    #[arg(long, default_value_t = 1_000_000)]
    messages: usize,
    #[arg(long, value_delimiter = ',', default_value = "kafka,rocketmq,rabbitmq")]
    brokers: Vec<String>,
    #[arg(long, value_delimiter = ',', default_value = "postgres,mysql")]
    databases: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let binary = &crate::build_binary(true)?;
    let versions = &Versions::current();
    let pairs = Vec::from_iter(
        args.brokers.iter().flat_map(|broker| args.databases.iter().map(move |database| (broker, database))),
    );
    let messages = args.messages.div_ceil(pairs.len());
    let soak = Some(Duration::from_secs(args.minutes * 60));
    let run_pair = |(broker, database): &(&String, &String)| {
        let result = trial::run(&trial::Plan { binary, versions, broker, database, messages, soak });
        result.inspect_err(|error| eprintln!("{database} to {broker}: {error:#}"))
    };
    let disk = disk::run(binary, versions).inspect_err(|error| eprintln!("full disk: {error:#}"));
    let mut outcomes = Vec::new();
    for batch in pairs.chunks(std::thread::available_parallelism()?.get() * MAX_PAIRS_PER_CORE) {
        std::thread::scope(|threads| {
            let trials = Vec::from_iter(batch.iter().map(|pair| threads.spawn(|| run_pair(pair))));
            outcomes.extend(trials.into_iter().map(|trial| trial.join().expect("a trial does not panic")));
        });
    }
    println!(
        "| Pair | Messages | Rounds | Repeated at the broker, at the endpoint | Slowest takeover | Job runs | Incidents | MB, early and late | Descriptors |"
    );
    println!("|---|---|---|---|---|---|---|---|---|");
    let mut passed = disk.is_ok();
    let mut repeat_lines = Vec::new();
    for ((broker, database), outcome) in pairs.iter().zip(outcomes) {
        let Ok(trial::TrialResult {
            committed,
            duplicates: [broker_duplicates, endpoint_duplicates],
            repeats_by_fault,
            rounds,
            slowest_takeover,
            side_workload_counts: [runs, incidents],
            usage,
        }) = outcome
        else {
            println!("| {database} to {broker} | **failed** |");
            passed = false;
            continue;
        };
        let [(early_memory, early_files), (memory, files)] = usage;
        passed &= slowest_takeover.as_secs() < 15 && memory <= early_memory * 3 / 2 && files <= early_files + 20;
        passed &= broker_duplicates.max(endpoint_duplicates) * 100 < committed * MAX_REPEAT_PERCENTAGE;
        for (fault, counts) in repeats_by_fault {
            repeat_lines
                .push(format!("| {database} to {broker} | {fault} | {} | {} |", counts.broker, counts.endpoint));
        }
        println!(
            "| {database} to {broker} | {committed} | {rounds} | {broker_duplicates}, {endpoint_duplicates} | {:.1} s | {runs} | {incidents} | {early_memory}, {memory} | {early_files}, {files} |",
            slowest_takeover.as_secs_f64()
        );
    }
    println!(
        "\n| Pair | After | Repeated at the broker | At the endpoint |\n|---|---|---|---|\n{}",
        repeat_lines.join("\n")
    );
    println!("\n{}", disk.unwrap_or("The trial of a full disk **failed**.".into()));
    ensure!(passed, "the soak failed; see the table above");
    Ok(())
}
