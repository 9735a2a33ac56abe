//! `cargo xtask bench verdicts`: healthy and faulty consumers, evaluated in one run by `supervise --dry-run`, Burrow and
//! an idle watchdog in each consumer. The ten-minute timeouts are scaled to `STALL_TIMEOUT`.

use std::{
    fs,
    path::Path,
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use mqwarden_lab::{
    AnyBroker, Driver, Supervisor, Versions, external_services, find_free_port,
    process::{Signal, signal_process},
    retry_until_ok,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::measure;

const STALL_TIMEOUT: Duration = Duration::from_secs(20);
const SCAN_INTERVAL: Duration = Duration::from_secs(1);
/// Kafka's `max.poll.interval.ms`. A deadlocked member is evicted only after it.
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(4);
/// The default interval of Kafka's and RocketMQ's commits, and of RabbitMQ's statistics.
const COMMIT_INTERVAL: Duration = Duration::from_secs(5);
const POOL_SIZE: usize = 4;
const BURST_SIZE: usize = 500;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, value_delimiter = ',', default_value = "kafka,rocketmq,rabbitmq", value_parser = ["kafka", "rocketmq", "rabbitmq"])]
    broker: Vec<String>,
    /// Run only the cases whose names contain this, such as `pool`
    #[arg(long, value_name = "TEXT", default_value = "")]
    case: String,
}

impl Args {
    fn is_selected(&self, case: Case, broker_kind: &str) -> bool {
        let is_supported = broker_kind == "kafka" || !matches!(case, OpenTransaction | TrailingMarker);
        is_supported && format!("{case:?}").to_lowercase().contains(&self.case.to_lowercase())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Case {
    Idle,
    Slow,
    OpenTransaction,
    TrailingMarker,
    HealthyPool,
    IdlePool,
    PoolIdleAfterBurst,
    BrokerRestart,
    HangAfterIdling,
    HangOnOnePartition,
    DeadlockAmongReplicas,
    Frozen,
    HangIgnoringSigterm,
    CrashLoop,
    HungPool,
}

use Case::*;

const ROUNDS: [&[Case]; 4] = [
    &[Idle, Slow, OpenTransaction, TrailingMarker, HangAfterIdling, Frozen],
    &[HangOnOnePartition, DeadlockAmongReplicas, HangIgnoringSigterm, CrashLoop],
    &[HealthyPool, IdlePool, PoolIdleAfterBurst, HungPool],
    &[BrokerRestart],
];

impl Case {
    fn is_broken(self) -> bool {
        self as u8 > BrokerRestart as u8
    }

    /// Whether the consumer acknowledges each message when it queues it for a worker. Such a case is supervised with
    /// `--heartbeat-when-busy`.
    fn has_pool(self) -> bool {
        matches!(self, HealthyPool | IdlePool | PoolIdleAfterBurst | HungPool)
    }

    fn build_consumer_settings(self, id: &str, directory: &Path) -> Value {
        // Auto-commit, which Burrow's rules are made for, except where the case is about committing each record.
        let settings = json!({
            "enable.auto.commit": self != TrailingMarker, "auto.commit.interval.ms": if self.has_pool() { COMMIT_INTERVAL.as_millis() as u64 } else { 200 },
            "max.poll.records": if self.has_pool() { BURST_SIZE } else { 1 },
            "isolation.level": "read_committed", "session.timeout.ms": 6000,
            "max.poll.interval.ms": if self == Slow { STALL_TIMEOUT * 10 } else { MAX_POLL_INTERVAL }.as_millis() as u64,
        });
        json!({
            "topic": format!("{self:?}"), "group": format!("{self:?}"), "id": id, "folder": directory, "settings": settings,
            "quiet_ms": STALL_TIMEOUT.as_millis() as u64, "threads": if self == Slow { 1 } else { 4 },
            "blocks": matches!(self, HangAfterIdling | DeadlockAmongReplicas | HungPool), "pool": self.has_pool().then_some(POOL_SIZE),
            "ignores_term": self == HangIgnoringSigterm,
            "delay_ms": if self == Slow { 4000 } else { 0 },
        })
    }
}

struct Scenario {
    case: Case,
    supervisors: Vec<Supervisor>,
    directory: TempDir,
    /// The time from the fault to the first alarm of mqwarden, Burrow and the idle watchdog.
    alarms: [Option<Duration>; 3],
}

impl Scenario {
    fn start(binary: &Path, kind: &str, broker: &AnyBroker, client: &mut Driver, case: Case) -> Result<Self> {
        let name = format!("{case:?}");
        let directory = mqwarden_lab::create_temp_directory("verdicts")?;
        client.try_call("create", json!({"topic": name, "partitions": 2}))?;
        let ids = if case == DeadlockAmongReplicas { &["one", "two"][..] } else { &["one"] };
        let supervisors = ids.iter().map(|id| {
            let mut command = Command::new(binary);
            command.args([
                "supervise",
                "--dry-run",
                &format!("--{kind}"),
                &broker.address(),
                "--group",
                &name,
                "--name",
                id,
            ]);
            command.args([
                "--stall-after",
                &format!("{STALL_TIMEOUT:?}"),
                "--scan-every",
                &format!("{SCAN_INTERVAL:?}"),
                "--stop-timeout",
                "2s",
            ]);
            command
                .args(["--client-id", id].iter().filter(|_| kind == "kafka"))
                .arg("--state-dir")
                .arg(directory.path());
            if case.has_pool() {
                // The consumer appends each finished message to `done`.
                command.args([
                    "--heartbeat-when-busy",
                    "--idle-after",
                    &format!("{STALL_TIMEOUT:?}"),
                    "--heartbeat-file",
                ]);
                command.arg(directory.path().join("done"));
            }
            command.arg("--").args(client.build_consumer_command(&case.build_consumer_settings(id, directory.path()))?);
            Supervisor::start(&mut command, &directory.path().join(format!("{id}.log")))
        });
        Ok(Self { case, supervisors: supervisors.collect::<Result<_>>()?, directory, alarms: [None; 3] })
    }

    fn send(&self, client: &mut Driver, partition: usize, body: &str, count: usize) -> Result<Value> {
        client.try_call(
            "send",
            json!({"topic": format!("{:?}", self.case), "partition": partition, "body": body, "count": count}),
        )
    }

    fn inject_fault(&self, client: &mut Driver) -> Result<()> {
        let producer = json!({"topic": format!("{:?}", self.case), "settings": {"transactional.id": format!("{:?}", self.case), "transaction.timeout.ms": 600_000}});
        let mut transact = |ops: &[&str]| ops.iter().try_for_each(|op| client.try_call(op, producer.clone()).map(drop));
        match self.case {
            Idle | BrokerRestart | IdlePool | HealthyPool => Ok(()),
            PoolIdleAfterBurst => self.send(client, 0, "work", BURST_SIZE).map(drop),
            HungPool => {
                self.send(client, 0, "hang", POOL_SIZE).and_then(|_| self.send(client, 0, "work", BURST_SIZE)).map(drop)
            }
            OpenTransaction => transact(&["begin", "send"]),
            TrailingMarker => transact(&["begin", "send", "finish"]),
            Slow => self.send(client, 0, "work", 30).map(drop),
            CrashLoop => self.send(client, 0, "crash", 1).map(drop),
            Frozen => signal_process(self.supervisors[0].list_child_pids()[0], Signal::STOP)
                .and(self.send(client, 0, "work", 1).map(drop)),
            _ => self.send(client, 0, "once", 1).map(drop),
        }
    }

    fn record_alarms(&mut self, burrow: Option<u16>, elapsed: Duration) {
        let log_contains = |text: &str| self.supervisors.iter().any(|supervisor| supervisor.read_log().contains(text));
        let status = burrow.and_then(|port| {
            measure::get_text(&format!("http://127.0.0.1:{port}/v3/kafka/lab/consumer/{:?}/status", self.case), &[])
                .ok()
        });
        let status = status.and_then(|text| serde_json::from_str::<Value>(&text).ok()).unwrap_or_default();
        // Cron starts a consumer that has exited.
        let quiet = self.directory.path().join("quiet").exists() || log_contains("exited");
        let raised = [
            log_contains("would be restarted") || log_contains("restarting"),
            status["status"]["status"] == "ERR",
            quiet,
        ];
        for (alarm, raised) in self.alarms.iter_mut().zip(raised) {
            *alarm = alarm.or(raised.then_some(elapsed));
        }
    }
}

fn run_round(
    binary: &Path,
    kind: &str,
    broker: &mut AnyBroker,
    burrow: Option<u16>,
    cases: &[Case],
) -> Result<Vec<(Case, [Option<Duration>; 3])>> {
    let mut client = broker.start_client()?;
    let mut scenarios = cases
        .iter()
        .map(|case| Scenario::start(binary, kind, broker, &mut client, *case))
        .collect::<Result<Vec<_>>>()?;
    for scenario in &scenarios {
        retry_until_ok("a consumer", 120, || {
            scenario.send(
                &mut client,
                0,
                "work",
                usize::from(scenario.case != Slow || !scenario.directory.path().join("sent").exists()),
            )?;
            fs::write(scenario.directory.path().join("sent"), "")?;
            fs::metadata(scenario.directory.path().join("done")).context("the consumer has processed no message")
        })?;
    }
    // Commit enough to fill Burrow's window, and then stay idle for half of `STALL_TIMEOUT`.
    for step in 0..24 {
        scenarios
            .iter()
            .filter(|scenario| scenario.case != Slow || step < 2)
            .try_for_each(|scenario| scenario.send(&mut client, step % 2, "work", 1).map(drop))?;
        sleep(SCAN_INTERVAL / 2);
    }
    // A pool idles for longer, because RabbitMQ's statistics cannot order a delivery and a heartbeat within 12 s.
    sleep(if cases[0].has_pool() { STALL_TIMEOUT * 3 / 4 } else { STALL_TIMEOUT / 2 });
    scenarios.iter().for_each(|scenario| drop(fs::remove_file(scenario.directory.path().join("quiet"))));
    let starts = scenarios
        .iter()
        .map(|scenario| scenario.inject_fault(&mut client).map(|()| Instant::now()))
        .collect::<Result<Vec<_>>>()?;
    let mut duration = STALL_TIMEOUT * 5 / 2;
    let restart = scenarios[0].case == BrokerRestart;
    if restart {
        broker.stop()?;
    }
    for tick in 0.. {
        if restart && starts[0].elapsed() > STALL_TIMEOUT * 3 / 2 && broker.process_mut().is_none() {
            broker.restart()?;
            duration = starts[0].elapsed() + STALL_TIMEOUT * 3 / 2;
        }
        for (scenario, start) in scenarios.iter_mut().zip(&starts) {
            let busy = matches!(scenario.case, HangOnOnePartition | DeadlockAmongReplicas | HealthyPool)
                || (restart && broker.process_mut().is_some());
            if busy && tick % 5 == 0 {
                // A broker that has just restarted may reject the message.
                scenario
                    .send(&mut client, if scenario.case == HangOnOnePartition { 1 } else { tick / 5 % 2 }, "work", 1)
                    .ok();
            }
            scenario.record_alarms(burrow, start.elapsed());
        }
        sleep(SCAN_INTERVAL / 10);
        if starts[0].elapsed() > duration {
            break;
        }
    }
    Ok(scenarios.iter().map(|scenario| (scenario.case, scenario.alarms)).collect())
}

pub fn run(binary: &Path, args: &Args) -> Result<()> {
    let has_case = ROUNDS.concat().into_iter().any(|case| args.broker.iter().any(|kind| args.is_selected(case, kind)));
    anyhow::ensure!(has_case, "--case {:?} matches none of {:?}", args.case, ROUNDS.concat());
    println!("\n| Broker | Case | mqwarden | Burrow | Ten quiet minutes |\n|---|---|---|---|---|");
    let mut error_counts = [[0; 2]; 3];
    let mut late_count = 0;
    for kind in &args.broker {
        let mut broker = AnyBroker::start(kind, &Versions { kafka: "3.9.2".into(), ..Versions::current() }, false)?;
        let port = find_free_port();
        let zookeeper = find_free_port();
        let burrow = match &broker {
            AnyBroker::Kafka(kafka) => {
                // Burrow requires `__consumer_offsets` to exist.
                let mut client = broker.start_client()?;
                client.try_call("create", json!({"topic": "first"}))?;
                retry_until_ok("a commit", 60, || {
                    client.try_call("commit", json!({"groups": {"first": {"first": [0]}}}))
                })?;
                // ZooKeeper listens before it is ready, and Burrow exits if it connects too early.
                let zookeeper_process = kafka.start_zookeeper(zookeeper)?;
                Some((
                    zookeeper_process,
                    retry_until_ok("Burrow", 60, || external_services::start_burrow(port, kafka.port, zookeeper))?,
                ))
            }
            _ => None,
        };
        for round in ROUNDS {
            let cases = Vec::from_iter(round.iter().copied().filter(|case| args.is_selected(*case, kind)));
            if cases.is_empty() {
                continue;
            }
            for (case, alarms) in run_round(binary, kind, &mut broker, burrow.as_ref().map(|_| port), &cases)? {
                let cells = alarms.iter().zip(&mut error_counts).enumerate().map(
                    |(detector_index, (alarm, [false_alarms, misses]))| {
                        match (alarm, case.is_broken()) {
                            _ if detector_index == 1 && burrow.is_none() => return String::new(),
                            (Some(time), true) => return format!("{:.1} s", time.as_secs_f64()),
                            (None, false) => return "quiet".into(),
                            (Some(_), false) => *false_alarms += 1,
                            (None, true) => *misses += 1,
                        }
                        if case.is_broken() { "**missed**" } else { "**false alarm**" }.into()
                    },
                );
                println!("| {kind} | {case:?} | {} |", Vec::from_iter(cells).join(" | "));
                let broker_delay = match case {
                    DeadlockAmongReplicas if kind == "kafka" => MAX_POLL_INTERVAL,
                    HungPool => COMMIT_INTERVAL,
                    _ => Duration::ZERO,
                };
                late_count += usize::from(alarms[0] > Some(STALL_TIMEOUT + SCAN_INTERVAL * 2 + broker_delay));
            }
        }
    }
    println!(
        "| | False alarms, misses | {} |",
        error_counts.map(|[false_alarms, misses]| format!("{false_alarms}, {misses}")).join(" | ")
    );
    println!("\nLater than {STALL_TIMEOUT:?} and two scans of {SCAN_INTERVAL:?}: {late_count}");
    Ok(())
}
