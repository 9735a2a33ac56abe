//! `supervise` on real brokers, with consumers on the stock clients.

mod busy;
mod observed;
mod poison;
mod process;
mod server;
mod skip;
mod stop;
mod successor;
mod suppression;

use std::{collections::BTreeSet, fs, process::Command};

use mqwarden_lab::{AnyBroker, Supervisor, process::signal_process};

use self::observed::ObservedSupervisor;
use crate::support::*;

test_on_every_broker!(
    stalled_partition_after_idle_period_restarts_consumer_and_notifies,
    only_hung_replica_is_restarted,
    suspended_consumer_that_ignores_sigterm_is_killed,
    crash_loop_opens_one_incident_and_loses_no_message,
    poison_message_escalates_and_restart_budget_persists,
    slow_consumer_and_broker_restart_cause_no_restart,
);

/// A topic with two partitions, and a working directory for supervisors and their consumers.
pub struct SupervisorFixture {
    pub broker: BrokerFixture,
    pub instance: InstanceFixture,
    pub chat: MockDingTalk,
    sent_bodies: BTreeSet<String>,
    /// The arguments that precede the consumer's command line.
    launcher: &'static [&'static str],
}

impl SupervisorFixture {
    pub fn new(mut broker: BrokerFixture, topic_options: Value) -> Self {
        let chat = MockDingTalk::start();
        broker.call("create", merge_objects(json!({"partitions": 2}), topic_options));
        if broker.target.kind != "rabbitmq" {
            broker.commit_offsets(&[0, 0]);
        }
        Self {
            instance: InstanceFixture::new(&chat.format_section("ops")),
            broker,
            chat,
            sent_bodies: BTreeSet::new(),
            launcher: &[],
        }
    }

    pub fn build_command(&self, id: &str, flags: &[&str], consumer: Value) -> Command {
        let name = &self.broker.name;
        let mut command = self.broker.target.build_command("supervise");
        command.current_dir(&self.instance.directory).env("PATH", "/usr/bin:/bin").env("MQWARDEN_TOKEN", ADMIN_TOKEN);
        command.args(["--group", name, "--name", id, "--state-dir", "state", "--config", "mqwarden.toml"]);
        command.args(["--scan-every", "500ms", "--stop-timeout", "3s"]);
        if !flags.contains(&"--stall-after") {
            command.args(["--stall-after", &format!("{STALL_AFTER_SECONDS}s")]);
        }
        let settings = json!({"session.timeout.ms": 4000});
        let default_options = json!({"topic": name, "group": name, "id": id, "folder": self.instance.directory.path(), "settings": settings});
        if !flags.contains(&"--start-grace") {
            command.args(["--start-grace", "45s"]);
        }
        command.args(flags).arg("--").args(self.launcher);
        command.args(self.broker.client.build_consumer_command(&merge_objects(default_options, consumer)).unwrap());
        command
    }

    pub fn start_supervisor(&self, id: &str, flags: &[&str], consumer: Value) -> Supervisor {
        Supervisor::start(&mut self.build_command(id, flags, consumer), &self.instance.get_path(&format!("{id}.log")))
            .unwrap()
    }

    pub fn start_observed_supervisor(&self, id: &str, flags: &[&str], consumer: Value) -> ObservedSupervisor {
        let log_path = self.instance.get_path(&format!("{id}.log"));
        ObservedSupervisor::start(&mut self.build_command(id, flags, consumer), &log_path)
    }

    /// Starts a server that scans the broker as the cluster `trade`, with writes allowed. `rule` is added to the
    /// group's rule.
    pub fn start_server(&self, rule: &str) -> InstanceFixture {
        let cluster = self.broker.format_section("trade");
        let rules = format_isolation_rules(&self.broker.name);
        let channel = self.chat.format_section("ops");
        InstanceFixture::start_new(&format!(
            "{ADMIN_CONFIG}store = \"sqlite://server.db\"\nnotify = \"ops\"\n{cluster}allow_writes = true\n{channel}{rules}{rule}"
        ))
    }

    pub fn read_processed_bodies(&self) -> BTreeSet<String> {
        fs::read_to_string(self.instance.get_path("done")).unwrap_or_default().lines().map(str::to_owned).collect()
    }

    pub fn send_message(&mut self, partition: u32, body: &str) {
        self.sent_bodies.insert(body.into());
        self.broker.call("send", json!({"partition": partition, "body": body, "key": format!("key-{body}")}));
    }

    /// Sends a message to each partition, and waits until every message sent so far is processed and committed.
    #[track_caller]
    pub fn assert_messages_are_consumed(&mut self) {
        (0..2).for_each(|partition| self.send_message(partition, &format!("message-{}", self.sent_bodies.len())));
        wait_until(|| self.read_processed_bodies(), |processed_bodies| *processed_bodies == self.sent_bodies);
        self.broker.wait_for_group(json!({"lag": 0}));
    }
}

pub fn merge_objects(mut base: Value, overrides: Value) -> Value {
    base.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
    base
}

#[track_caller]
pub fn wait_for_log(supervisor: &Supervisor, parts: &[&str]) {
    wait_until(|| supervisor.read_log(), |log| parts.iter().all(|part| log.contains(part)));
}

/// Returns the flags that a command needs to write to the shared broker of `kind`.
fn list_write_flags(kind: &str) -> Vec<String> {
    let amqp_flags = ["--amqp".to_owned(), format!("amqp://127.0.0.1:{}", get_lab().amqp)];
    amqp_flags.into_iter().filter(|_| kind == "rabbitmq").collect()
}

pub fn has_exited(pid: i32) -> bool {
    !fs::exists(format!("/proc/{pid}")).unwrap()
}

const NOTIFY_FLAGS: &[&str] = &["--notify", "ops"];

fn stalled_partition_after_idle_period_restarts_consumer_and_notifies(broker: BrokerFixture) {
    let mut fixture = SupervisorFixture::new(broker, json!({}));
    let supervisor = fixture.start_observed_supervisor(
        "sms",
        &[NOTIFY_FLAGS, &["--diagnose", "echo threads of $MQWARDEN_PID"]].concat(),
        json!({}),
    );
    fixture.assert_messages_are_consumed();
    supervisor.wait_for_observed_seconds(STALL_AFTER_SECONDS * 2.0);
    assert_eq!(supervisor.list_child_pids().len(), 1, "{}", supervisor.read_log());
    assert_eq!(fixture.chat.find_messages("").len(), 0, "{}", supervisor.read_log());
    assert!(
        !fixture.instance.get_path("state/mqwarden.db").exists(),
        "state/mqwarden.db was created without an incident"
    );

    fixture.send_message(1, "once");
    fixture.send_message(0, "beside");
    let alert = fixture.chat.wait_for_messages("restarted", 1).remove(0);
    assert_contains_all(
        &alert,
        &[
            "[Alert] stalled for ",
            ", restarted: Process sms@",
            &format!("group {}: ", fixture.broker.name),
            "stuck",
            "Restarts: 1",
        ],
    );
    fixture.assert_messages_are_consumed();
    let children = supervisor.list_child_pids();
    let file = alert.split_once("Evidence file: ").unwrap().1.lines().next().unwrap();
    assert_eq!(children.len(), 2, "{}", supervisor.read_log());
    assert!(has_exited(children[0]), "{}", supervisor.read_log());
    assert_contains_all(
        &fs::read_to_string(file).unwrap(),
        &["\"verdict\": \"stalled\"", &format!("threads of {}", children[0])],
    );
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&fs::metadata(file).unwrap()) & 0o777, 0o600);
    fixture.chat.wait_for_messages("[Resolved]", 1);
    assert_eq!(supervisor.list_child_pids().len(), 2);
    assert_eq!(fixture.chat.find_messages("").len(), 2);
}

/// Kafka evicts the hung replica, so its group is healthy. On the other brokers the replica keeps its assignment,
/// and is identified by its local port.
fn only_hung_replica_is_restarted(broker: BrokerFixture) {
    let mut fixture = SupervisorFixture::new(broker, json!({}));
    let is_kafka = fixture.broker.target.kind == "kafka";
    let replicas = ["one", "two"].map(|id| {
        let consumer = json!({"blocks": true, "settings": {"max.poll.interval.ms": 3000, "session.timeout.ms": 3000}});
        // After a rebalance under load, a healthy stock client can take over `STALL_AFTER_SECONDS` to resume.
        let flags = if is_kafka { ["--client-id", id] } else { ["--stall-after", "20s"] };
        (id, fixture.start_observed_supervisor(id, &flags, consumer))
    });
    fixture.broker.wait_for_group(json!({"consumers": 2}));
    fixture.assert_messages_are_consumed();
    // Each supervisor must observe its consumer as a member before the hang.
    replicas.iter().for_each(|(_, supervisor)| supervisor.wait_for_scans(4));
    fixture.send_message(1, "once");
    let hung_id =
        wait_until(|| fs::read_to_string(fixture.instance.get_path("hung")).unwrap_or_default(), |id| !id.is_empty());
    let (hung_index, healthy_index) = if hung_id.trim() == replicas[0].0 { (0, 1) } else { (1, 0) };
    wait_for_log(
        &replicas[hung_index].1,
        &["restarting", if is_kafka { "missing from group" } else { "owner 127.0.0.1" }],
    );
    fixture.assert_messages_are_consumed();
    fixture.broker.wait_for_group(json!({"consumers": 2}));
    assert_eq!(
        [hung_index, healthy_index].map(|index| replicas[index].1.list_child_pids().len()),
        [2, 1],
        "{}",
        replicas[healthy_index].1.read_log()
    );
}

fn suspended_consumer_that_ignores_sigterm_is_killed(broker: BrokerFixture) {
    let mut fixture = SupervisorFixture::new(broker, json!({}));
    let supervisor = fixture.start_supervisor("sms", &[], json!({"ignores_term": true}));
    fixture.assert_messages_are_consumed();
    let suspended_pid = *supervisor.list_child_pids().last().unwrap();
    let start_count_before = supervisor.list_child_pids().len();
    signal_process(suspended_pid, Signal::STOP).unwrap();
    fixture.assert_messages_are_consumed();
    wait_for_log(&supervisor, &["restarting", "killed the child process after stop_timeout stop_timeout=3s"]);
    fixture.assert_messages_are_consumed();
    assert_eq!(supervisor.list_child_pids().len(), start_count_before + 1, "{}", supervisor.read_log());
    assert!(has_exited(suspended_pid), "{}", supervisor.read_log());
}

fn crash_loop_opens_one_incident_and_loses_no_message(broker: BrokerFixture) {
    let mut fixture = SupervisorFixture::new(broker, json!({}));
    let supervisor = fixture.start_supervisor("sms", NOTIFY_FLAGS, json!({}));
    fixture.assert_messages_are_consumed();
    fixture.send_message(0, "crash");
    // Each start of the JVM gets its own timeout.
    for start_count in 2..=4 {
        wait_until(|| supervisor.list_child_pids().len(), |child_count| *child_count >= start_count);
    }
    fixture.assert_messages_are_consumed();
    assert_contains_all(&fixture.chat.wait_for_messages("[Resolved]", 1)[0], &["Process sms@"]);
    assert_eq!(supervisor.list_child_pids().len(), 4, "{}", supervisor.read_log());
    assert_eq!(
        [fixture.chat.find_messages("exited with status 1").len(), fixture.chat.find_messages("").len()],
        [1, 2]
    );
}

fn poison_message_escalates_and_restart_budget_persists(broker: BrokerFixture) {
    let mut fixture = SupervisorFixture::new(broker, json!({}));
    let flags = [NOTIFY_FLAGS, &["--max-restarts", "2"]].concat();
    let supervisor = fixture.start_supervisor("sms", &flags, json!({}));
    fixture.assert_messages_are_consumed();
    fixture.send_message(0, "hang");
    let notification = fixture.chat.wait_for_messages("restarts did not help", 1).remove(0);
    assert_contains_all(
        &notification,
        &["[Worse]", if fixture.broker.target.kind == "rabbitmq" { "with no ack" } else { "key key-hang" }],
    );
    assert_eq!(supervisor.list_child_pids().len(), 3, "{}", supervisor.read_log());
    assert_eq!(fixture.chat.find_messages("").len(), 2, "{}", supervisor.read_log());

    drop(supervisor);
    fixture.chat.wait_for_messages("[Closed]", 1);
    let supervisor = fixture.start_supervisor("sms", &flags, json!({}));
    fixture.chat.wait_for_messages("restarts did not help", 3);
    assert_eq!(supervisor.list_child_pids().len(), 4, "{}", supervisor.read_log());
}

fn slow_consumer_and_broker_restart_cause_no_restart(shared_broker: BrokerFixture) {
    let kind = shared_broker.target.kind;
    drop(shared_broker);
    let mut cluster = AnyBroker::start(kind, &get_lab().versions, false).unwrap();
    let mut fixture = SupervisorFixture::new(
        BrokerFixture::new(cluster.start_client().unwrap(), BrokerTarget::new(kind, cluster.port())),
        json!({}),
    );
    let supervisor = fixture.start_observed_supervisor("sms", &[], json!({"delay_ms": 1000, "threads": 1}));
    fixture.assert_messages_are_consumed();
    (0..16).for_each(|index| fixture.send_message(0, &format!("slow-{index}")));
    supervisor.wait_for_observed_seconds(STALL_AFTER_SECONDS * 1.5);
    cluster.stop().unwrap();
    wait_for_log(&supervisor, &["not restarted: the cluster cannot be read"]);
    supervisor.wait_for_observed_seconds(STALL_AFTER_SECONDS);
    cluster.restart().unwrap();
    fixture.broker.wait_for_group(json!({"verdict": "ok", "lag": 0}));
    fixture.assert_messages_are_consumed();
    assert_eq!(supervisor.list_child_pids().len(), 1, "{}", supervisor.read_log());
}
