//! The workloads that a soak adds to a delivery trial (a supervised consumer, a job, notifications), and their faults.

use std::{collections::BTreeMap, fs, thread::sleep, time::Duration};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::{Instance, Trial};
use crate::{
    Driver, Endpoint, Supervisor, install,
    process::{self, Signal},
    retry_until_ok,
};

const HEALTHY_GROUP: &str = "steady";

pub struct SideWorkloads {
    webhook: Endpoint,
    supervisor: Option<Supervisor>,
    run_count: usize,
}

impl SideWorkloads {
    pub fn new() -> Result<Self> {
        Ok(Self { webhook: Endpoint::start(|_| 200)?, supervisor: None, run_count: 0 })
    }

    /// Returns the config `cluster` with a webhook channel added.
    pub fn extend_config(&self, cluster: &str) -> String {
        format!("notify = \"ops\"\n{cluster}[channels.ops]\nkind = \"webhook\"\nurl = \"{}\"\n", self.webhook.url)
    }

    /// Makes `instance` read its wall clock's offset from the file `clock`, through libfaketime.
    pub fn enable_fake_clock(instance: &mut Instance) -> Result<()> {
        let library = format!("usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
        let clock = instance.directory.path().join("clock");
        fs::write(&clock, "+0")?;
        instance.environment = vec![
            ("LD_PRELOAD", install::unpack_debian_package("libfaketime")?.join(library).into()),
            ("FAKETIME_TIMESTAMP_FILE", clock.into()),
            ("FAKETIME_CACHE_DURATION", "1".into()),
            ("DONT_FAKE_MONOTONIC", "1".into()),
        ];
        Ok(())
    }

    pub fn start_consumer(&mut self, client: &mut Driver, relay: &Instance) -> Result<()> {
        client.try_call("create", json!({"topic": HEALTHY_GROUP, "partitions": 1}))?;
        let mut command = relay.build_command(&[
            "supervise",
            "--group",
            HEALTHY_GROUP,
            "--stall-after",
            "2m",
            "--state-dir",
            "state",
        ]);
        command
            .args(["--server", &relay.url("/"), "--"])
            .args(client.build_consumer_command(&json!({"topic": HEALTHY_GROUP, "group": HEALTHY_GROUP}))?);
        self.supervisor = Some(Supervisor::start(&mut command, &relay.directory.path().join("supervisor"))?);
        retry_until_ok("the topic", 120, || client.try_call("send", json!({"topic": HEALTHY_GROUP})).map(drop))
    }

    /// Sends one message to the consumer and runs the job once, whichever fault is active.
    pub fn run_step(&mut self, client: &mut Driver, relay: &Instance) -> Result<()> {
        client.try_call("send", json!({"topic": HEALTHY_GROUP})).ok();
        fs::write(relay.directory.path().join("none.toml"), "")?;
        let flags =
            ["job", "--name", "nightly", "--config", "none.toml", "--state-dir", "state", "--server", &relay.url("/")];
        self.run_count += 1;
        process::run(relay.build_command(&flags).args(["--", "/bin/true"])).map(drop)
    }

    fn count_notifications(&self, text: &str) -> usize {
        self.webhook.get_accepted_requests().iter().filter(|request| request.body.contains(text)).count()
    }

    /// Verifies the workloads, and returns the run count and the incident count.
    pub fn check(&mut self, client: &mut Driver, relay: &Instance) -> Result<[usize; 2]> {
        let supervisor = self.supervisor.as_ref().context("the supervisor has not been started")?;
        ensure!(
            supervisor.list_child_pids().len() == 1,
            "a healthy consumer was restarted:\n{}",
            supervisor.read_log()
        );
        retry_until_ok("every run to be stored", 120, || {
            self.run_step(client, relay)?;
            let runs = relay.get_json("jobs/nightly?limit=1000")?["items"].take();
            let stored = runs
                .as_array()
                .context("the runs response has no items")?
                .iter()
                .filter(|run| run["outcome"] == "succeeded")
                .count();
            ensure!(stored == self.run_count.min(1000), "{stored} of {} runs are stored", self.run_count);
            Ok(())
        })?;
        let incidents = relay.get_json("incidents?limit=1000")?["items"].take();
        let incidents = incidents.as_array().context("the incidents response has no items")?;
        let mut open = BTreeMap::<_, usize>::new();
        for incident in incidents {
            let id = incident["id"].as_str().context("the incident has no id")?;
            // The supervisor sends its own notifications, under an id that the server does not know.
            let marker = if incident["cluster"] == "processes" { r#""cluster":"processes""# } else { id };
            retry_until_ok("an incident's notification", 90, || {
                (self.count_notifications(marker) > 0).then_some(()).with_context(|| incident.to_string())
            })?;
            let key = ["cluster", "group", "kind"].map(|part| incident[part].to_string());
            *open.entry(key).or_default() += usize::from(incident["closed_at"].is_null());
        }
        ensure!(open.values().all(|count| *count <= 1), "an incident is open twice: {open:?}");
        Ok([self.run_count, incidents.len()])
    }
}

impl Trial {
    pub(super) fn inject_soak_faults(&mut self) -> Result<()> {
        self.begin_fault("reload")?;
        self.relays.iter().for_each(|relay| relay.signal(Signal::HUP));
        for offset in ["-3600", "+0"] {
            self.begin_fault("clock step")?;
            self.relays.iter().try_for_each(|relay| fs::write(relay.directory.path().join("clock"), offset))?;
            sleep(Duration::from_secs(3));
        }
        self.begin_fault("store outage")?;
        let side_workloads = self.side_workloads.as_ref().context("the trial has no side workloads")?;
        let text = "cannot use its store";
        let scanned = || {
            self.relays
                .each_ref()
                .map(|relay| relay.find_metric("mqwarden_cluster_scan_timestamp_seconds{cluster=\"trade\"}"))
        };
        let before = side_workloads.count_notifications(text);
        self.proxies[0].set_blackhole(true);
        retry_until_ok("the store outage notification", 90, || {
            (side_workloads.count_notifications(text) > before).then_some(()).context("the webhook has not received it")
        })?;
        let before = scanned();
        retry_until_ok("a scan during the store outage", 40, || {
            (scanned() != before).then_some(()).context("the scan timestamps have not changed")
        })?;
        self.proxies[0].set_disconnected(true);
        sleep(Duration::from_secs(1));
        self.proxies[0].set_blackhole(false);
        self.proxies[0].set_disconnected(false);
        Ok(())
    }
}
