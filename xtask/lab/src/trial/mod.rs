//! The delivery trial: writers fill an outbox while faults are injected into two relays, the broker and the database.
//! The same relays route the messages from the broker to an endpoint that fails at random.

mod instance;
mod side_workloads;
mod timeline;

use std::{
    collections::BTreeMap,
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
pub use instance::{Instance, TOKEN};
use serde_json::{Value, json};
use side_workloads::SideWorkloads;
pub use timeline::RepeatCounts;
use timeline::Timeline;

use crate::{
    AnyBroker, Driver, Endpoint, FaultProxy, Versions, databases,
    delivery_verifier::DeliveryVerifier,
    process::{self, Signal},
    retry_until_ok,
};

const TOPIC: &str = "ledger";

pub struct Plan<'a> {
    pub binary: &'a Path,
    pub versions: &'a Versions,
    pub broker: &'a str,
    /// `postgres` or `mysql`.
    pub database: &'a str,
    /// Fault rounds repeat until this many messages have been committed.
    pub messages: usize,
    /// Makes the trial a soak of at least this duration, with the side workloads and their faults.
    pub soak: Option<Duration>,
}

#[derive(Debug, Default)]
pub struct TrialResult {
    pub committed: usize,
    /// The duplicate counts at the broker and at the endpoint.
    pub duplicates: [usize; 2],
    pub repeats_by_fault: BTreeMap<&'static str, RepeatCounts>,
    pub rounds: usize,
    pub slowest_takeover: Duration,
    /// In a soak, the job run count and the incident count.
    pub side_workload_counts: [usize; 2],
    /// Resident MB and file descriptors of both instances together, after the second fault round and after the last.
    pub usage: [(usize, usize); 2],
}

struct Trial {
    broker: AnyBroker,
    client: Driver,
    database: databases::Server,
    endpoint: Endpoint,
    proxies: Vec<FaultProxy>,
    side_workloads: Option<SideWorkloads>,
    relays: [Instance; 2],
    result: TrialResult,
    timeline: Timeline,
}

pub fn run(plan: &Plan) -> Result<TrialResult> {
    let (mut trial, mut writers) = Trial::start(plan)?;
    let outcome = trial.run_rounds(plan, &mut writers);
    let logs = trial
        .relays
        .each_ref()
        .map(|relay| Vec::from_iter(relay.read_log().lines().rev().take(25).map(str::to_owned)).join("\n"));
    outcome.with_context(|| format!("the relays' logs, last line first:\n{}", logs.join("\n\n")))?;
    Ok(trial.result)
}

impl Trial {
    fn start(plan: &Plan) -> Result<(Self, Driver)> {
        let broker = AnyBroker::start(plan.broker, plan.versions, false)?;
        let database = if plan.database == "postgres" {
            databases::Server::start_postgres()?
        } else {
            databases::Server::start_mysql(&plan.versions.mysql)?
        };
        database.database.create("shop")?;
        let (proxied_database, proxy) = database.database.start_proxy()?;
        let mut client = broker.start_client()?;
        broker.create_topic(&mut client, TOPIC, 4)?;
        let amqp = if let AnyBroker::RabbitMq(rabbitmq) = &broker {
            Some(FaultProxy::start(rabbitmq.nodes[0].amqp)?)
        } else {
            None
        };
        let cluster = broker.build_config_section("trade", amqp.as_ref().map(|proxy| proxy.port));
        let config = format!(
            "{cluster}[outboxes.shop]\ncluster = \"trade\"\ndatabase = \"{}\"\nretry_after = \"500ms\"\n",
            proxied_database.get_url("shop")
        );
        let random = std::sync::Mutex::new(fastrand::Rng::with_seed(1));
        let endpoint = Endpoint::start(move |_| match random.lock().expect("the mutex is poisoned").u32(..2000) {
            0 => 503,
            1..60 => 500,
            _ => 200,
        })?;
        let from = match amqp {
            // The trial binds the queue, since a route would restore its own binding when the trial removes it.
            Some(_) => "queue = \"routed\", declare = true".into(),
            None => format!("topic = \"{TOPIC}\", group = \"router\", start = \"earliest\""),
        };
        let store = database.database.create("store").map(|_| proxied_database.get_url("store"))?;
        let url = &endpoint.url;
        let route = format!(
            "[routes.on]\nfrom = {{ cluster = \"trade\", {from} }}\nto = {{ url = \"{url}\" }}\nretry_after = \"200ms\"\nattempts = 2\n"
        );
        let mut side_workloads = plan.soak.map(|_| SideWorkloads::new()).transpose()?;
        let config = config + &route;
        let config = format!(
            "store = \"{store}\"\n{}",
            side_workloads.as_ref().map_or(config.clone(), |side_workloads| side_workloads.extend_config(&config))
        );
        let mut relays = [Instance::new(plan.binary, &config)?, Instance::new(plan.binary, &config)?];
        process::run(&mut relays[0].build_command(&["outbox", "init", "shop"]))?;
        relays.iter_mut().filter(|_| side_workloads.is_some()).try_for_each(SideWorkloads::enable_fake_clock)?;
        relays.iter_mut().try_for_each(Instance::start)?;
        side_workloads
            .iter_mut()
            .try_for_each(|side_workloads| side_workloads.start_consumer(&mut client, &relays[0]))?;
        if let AnyBroker::RabbitMq(rabbitmq) = &broker {
            let bind_queue = || {
                crate::rabbitmq::call_management_api(
                    rabbitmq.nodes[0].management,
                    "POST",
                    "bindings/%2F/e/ledger/q/routed",
                    json!({}),
                )
            };
            retry_until_ok("the route's queue", 60, bind_queue)?;
        }
        let result = TrialResult::default();
        let writers = database.database.start_client("shop")?;
        let proxies = [proxy].into_iter().chain(amqp).collect();
        Ok((
            Self {
                broker,
                client,
                database,
                endpoint,
                proxies,
                side_workloads,
                relays,
                result,
                timeline: Timeline::default(),
            },
            writers,
        ))
    }

    fn run_rounds(&mut self, plan: &Plan, writers: &mut Driver) -> Result<()> {
        // Four writers commit about twenty rows between two pauses, each of which takes some 12 ms more.
        let started = Instant::now();
        let soak = plan.soak.unwrap_or_default();
        let pause_ms = (soak.as_millis() as usize * 18 / plan.messages)
            .saturating_sub(12)
            .clamp(if soak.is_zero() { 100 } else { 10 }, 1000);
        writers.try_call("write", json!({"topic": TOPIC, "rows": 10, "size": 200, "pause_ms": pause_ms}))?;
        for round in 0.. {
            // Only the first round kills a process, since restarts would hide memory growth.
            if round == 0 {
                let killed_index = self.force_takeover(Signal::KILL)?;
                self.relays[killed_index].start()?;
            }
            self.inject_faults()?;
            if self.side_workloads.is_some() {
                self.inject_soak_faults()?;
            }
            self.wait_for_deliveries()?;
            self.result.rounds += 1;
            let [one, other] = [self.relays[0].get_resource_usage()?, self.relays[1].get_resource_usage()?];
            self.result.usage[usize::from(round > 1)..].fill((one.0 + other.0, one.1 + other.1));
            // Growth shows only from the third round on.
            if (soak.is_zero() || round > 1 && started.elapsed() >= soak)
                && writers.try_call("written", json!({}))?.as_u64() >= Some(plan.messages as u64)
            {
                break;
            }
        }
        let verifier: DeliveryVerifier = serde_json::from_value(writers.try_call("finish", json!({}))?)?;
        retry_until_ok("the outbox to drain", 600, || {
            process::run(&mut self.relays[0].build_command(&["dead", "retry", "shop", "--all"]))?;
            let count_query = "SELECT (SELECT COUNT(*) FROM mqwarden_outbox) + (SELECT COUNT(*) FROM mqwarden_shelf)";
            let remaining_count = self.database.database.run_sql(Some("shop"), count_query)?;
            ensure!(remaining_count == "0", "{remaining_count} rows are left");
            Ok(())
        })?;
        let mut reader = self.broker.start_client()?;
        let arrivals =
            retry_until_ok("the topic", 60, || reader.try_call("read", json!({"topic": TOPIC, "brief": true})))?;
        let broker_arrivals: Vec<String> = serde_json::from_value(arrivals)?;
        self.result.duplicates[0] = verifier.check(&broker_arrivals)?;
        let mut endpoint_arrivals = Vec::new();
        self.result.duplicates[1] =
            retry_until_ok("the route to drain", 120 + verifier.committed.len() as u64 / 100, || {
                process::run(&mut self.relays[0].build_command(&["dead", "retry", "on", "--all"]))?;
                sleep(Duration::from_secs(1));
                for relay in &self.relays {
                    let route = relay.get_json("routes")?["items"][0].take();
                    ensure!(route["waiting"] == 0 && route["error"].is_null(), "{route}");
                }
                let format_arrival = |request: &crate::Request| {
                    let label = request.body.split(' ').next().unwrap_or_default();
                    let headers = &request.headers;
                    format!(
                        "{label} {} {}",
                        headers["mqwarden-id"],
                        headers.get("mqwarden-sequence").map_or("null", |number| number)
                    )
                };
                endpoint_arrivals = self.endpoint.get_accepted_requests().iter().map(format_arrival).collect();
                verifier.check(&endpoint_arrivals)
            })?;
        self.result.repeats_by_fault =
            self.timeline.count_repeats(&verifier.committed, &broker_arrivals, &endpoint_arrivals);
        self.result.committed = verifier.committed.len();
        if let Some(side_workloads) = &mut self.side_workloads {
            self.result.side_workload_counts = side_workloads.check(&mut self.client, &self.relays[0])?;
        }
        Ok(())
    }

    /// Waits for 100 more deliveries, so that each fault is injected under load.
    fn wait_for_deliveries(&mut self) -> Result<()> {
        self.side_workloads
            .iter_mut()
            .try_for_each(|side_workloads| side_workloads.run_step(&mut self.client, &self.relays[0]))?;
        let delivered = || {
            self.relays[0].get_json("outboxes")?["items"][0]["delivered"]
                .as_u64()
                .context("the outbox has no delivered count")
        };
        let before = retry_until_ok("the first delivery", 60, || {
            delivered().and_then(|count| Some(count).filter(|count| *count > 0).context("the delivered count is 0"))
        })?;
        retry_until_ok("deliveries", 120, || {
            Some(())
                .filter(|()| delivered().is_ok_and(|count| count > before + 100))
                .context("the delivered count has not increased by 100")
        })
    }

    /// Waits for deliveries, and records that the fault `name` comes next.
    fn begin_fault(&mut self, name: &'static str) -> Result<()> {
        self.wait_for_deliveries()?;
        let relayed_count = self.relays[0].get_json("outboxes")?["items"][0]["delivered"].as_u64().unwrap_or_default();
        self.timeline.record_fault(name, relayed_count as usize, self.endpoint.count_accepted_requests());
        Ok(())
    }

    fn force_takeover(&mut self, signal: Signal) -> Result<usize> {
        self.begin_fault(if signal == Signal::KILL { "kill" } else { "freeze" })?;
        let leader = usize::from(self.relays[1].find_last_takeover() > self.relays[0].find_last_takeover());
        let before = self.relays[1 - leader].find_last_takeover();
        let started = Instant::now();
        self.relays[leader].signal(signal);
        retry_until_ok("a takeover", 60, || {
            Some(())
                .filter(|()| self.relays[1 - leader].find_last_takeover() != before)
                .context("the standby has not logged a takeover")
        })?;
        self.result.slowest_takeover = self.result.slowest_takeover.max(started.elapsed());
        sleep(Duration::from_secs(1));
        Ok(leader)
    }

    fn inject_faults(&mut self) -> Result<()> {
        let frozen_index = self.force_takeover(Signal::STOP)?;
        self.relays[frozen_index].signal(Signal::CONT);
        self.begin_fault("broker restart")?;
        self.broker.stop()?;
        self.broker.restart()?;
        self.begin_fault("database crash")?;
        self.database.crash_and_restart()?;
        for proxy_index in 0..self.proxies.len() {
            self.begin_fault(if proxy_index == 0 { "database link cut" } else { "broker link cut" })?;
            // Discard the bytes in flight, and then close the connection.
            self.proxies[proxy_index].set_blackhole(true);
            sleep(Duration::from_secs(1));
            self.proxies[proxy_index].set_disconnected(true);
            sleep(Duration::from_secs(2));
            self.proxies[proxy_index].set_blackhole(false);
            self.proxies[proxy_index].set_disconnected(false);
        }
        self.begin_fault("RabbitMQ alarm and bindings, else none")?;
        let AnyBroker::RabbitMq(rabbitmq) = &self.broker else { return Ok(()) };
        let wait_for_outbox = |description: &str, predicate: fn(&Value) -> bool| {
            // On a slow machine the earlier faults leave a backlog, which must drain first.
            retry_until_ok(description, 300, || {
                let outbox = self.relays[0].get_json("outboxes")?["items"][0].take();
                ensure!(predicate(&outbox), "{outbox}");
                Ok(())
            })
        };
        rabbitmq.run_rabbitmqctl(0, &["set_vm_memory_high_watermark", "0.0001"])?;
        wait_for_outbox("the alarm", |outbox| {
            outbox["error"].as_str().is_some_and(|error| error.contains("alarm")) && outbox["dead"] == 0
        })?;
        rabbitmq.run_rabbitmqctl(0, &["set_vm_memory_high_watermark", "0.6"])?;
        wait_for_outbox("the alarm's end", |outbox| {
            outbox["error"].is_null()
                && (outbox["waiting"] == 0 || outbox["age_seconds"].as_u64().is_some_and(|age| age < 5))
        })?;
        // The relays are frozen while the bindings change, since a message would otherwise reach only one queue.
        let change_binding = |method, path: &str| {
            crate::rabbitmq::call_management_api(rabbitmq.nodes[0].management, method, path, json!({}))
        };
        let signal_relays = |signal| self.relays.iter().for_each(|relay| relay.signal(signal));
        signal_relays(Signal::STOP);
        sleep(Duration::from_secs(1));
        self.client.try_call("unfan", json!({"topic": TOPIC}))?;
        change_binding("DELETE", "bindings/%2F/e/ledger/q/routed/~")?;
        signal_relays(Signal::CONT);
        wait_for_outbox("dead letters", |outbox| outbox["dead"].as_u64() > Some(0))?;
        signal_relays(Signal::STOP);
        sleep(Duration::from_secs(1));
        self.client.try_call("fan", json!({"topic": TOPIC}))?;
        change_binding("POST", "bindings/%2F/e/ledger/q/routed")?;
        signal_relays(Signal::CONT);
        sleep(Duration::from_secs(1));
        process::run(&mut self.relays[1].build_command(&["dead", "retry", "shop", "--all"])).map(drop)
    }
}
