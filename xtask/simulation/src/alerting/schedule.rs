//! The settings and the faults of one run, generated from its seed.

use std::time::Duration;

use fastrand::Rng;
use jiff::SignedDuration;
use mqwarden_core::{rules::DEFAULT_STALL_AFTER, snapshot::BrokerKind};

/// The maximum number of consecutive stale scans. A longer sequence is indistinguishable from a hang.
pub const MAX_STALE_SCAN_COUNT: u32 = 2;
/// The maximum number of consecutive scans that list no groups without an error. A longer absence is a deletion.
const MAX_EMPTY_SCAN_COUNT: u32 = 8;
const DEFAULT_START_GRACE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub scan_interval: Duration,
    /// The config file's setting.
    pub stall_after: Option<Duration>,
    /// The `--start-grace` flag.
    pub start_grace: Option<Duration>,
}

impl Timing {
    fn generate(rng: &mut Rng, restart_mode: RestartMode) -> Self {
        let build = |scan_seconds, stall_seconds: Option<u64>| Self {
            scan_interval: Duration::from_secs(scan_seconds),
            stall_after: stall_seconds.map(Duration::from_secs),
            start_grace: None,
        };
        match rng.u8(..8) {
            0 => build(30, None),
            1 => build(10, Some(200)),
            2 | 3 => build(10, Some(100)),
            4 | 5 if restart_mode == RestartMode::Supervisor => {
                Self { start_grace: Some(Duration::from_secs(60)), ..build(5, Some(30)) }
            }
            _ => build(5, Some(40)),
        }
    }

    pub fn get_stall_after(&self) -> Duration {
        self.stall_after.unwrap_or(DEFAULT_STALL_AFTER)
    }

    pub fn get_start_grace(&self) -> Duration {
        self.start_grace.unwrap_or(DEFAULT_START_GRACE.min(self.get_stall_after() * 3))
    }

    /// Returns the time by which stale scans and the scan interval can overstate a wait.
    pub fn get_measurement_error(&self) -> Duration {
        self.scan_interval * (MAX_STALE_SCAN_COUNT + 2)
    }

    pub fn count_scans(&self, duration: Duration) -> u32 {
        (duration.as_secs() / self.scan_interval.as_secs()) as u32
    }
}

/// The mechanism that restarts the first group's consumers. The consumers of other groups are never restarted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RestartMode {
    Unmanaged,
    Supervisor,
    OnStall,
}

/// Kafka's behavior when a process joins while its dead predecessor is still listed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KafkaProtocol {
    /// The whole group rebalances until the session of the predecessor ends.
    Classic,
    /// The process replaces the predecessor immediately.
    Static,
    /// Both sessions are listed, and the predecessor retains its partitions.
    Incremental,
}

#[derive(Clone, Copy, Debug)]
pub struct GroupSettings {
    pub replica_count: usize,
    pub partition_count: usize,
    /// The processing time between two commits, always below `stall_after`.
    pub commit_interval: Duration,
    pub has_stable_client_ids: bool,
    /// The broker sees a client address that differs from the process's local address.
    pub is_behind_nat: bool,
    /// No other process on its host is connected to the brokers.
    pub is_alone_on_host: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ScanFault {
    /// The scan fails, and consumers are unaffected.
    Error,
    /// The scan fails, and consumers must reconnect afterwards.
    BrokerOutage,
    /// No group is listed, and there is no error.
    Empty,
    /// The last partition of each group cannot be read.
    Partial,
    /// The scan repeats the previous one.
    Stale,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RuleChange {
    Remove,
    Reset,
    Ignore,
    StallAfter(Duration),
    MaxLag { max_lag: u64, fire_after: Duration },
    AddRecipient,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GroupEvent {
    /// Sets the probability that a partition receives messages in one scan interval. Zero makes the group idle.
    SetTraffic(f64),
    /// Lasts until the process is restarted. With `is_evicted`, Kafka removes it from the group.
    Hang {
        replica_index: usize,
        is_evicted: bool,
    },
    Crash {
        replica_index: usize,
    },
    /// Every process blocks on the next message, even after a restart.
    Poison {
        partition_index: usize,
    },
    /// Ends every hang and removes every poison message.
    Recover,
    /// Deletes this fraction of the unread messages, and all read messages.
    Retention {
        fraction: f64,
    },
    ChangeRule(RuleChange),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    Group {
        group_index: usize,
        event: GroupEvent,
    },
    StepClock(SignedDuration),
    /// With `loses_last_scan`, the server is killed between storing its incidents and saving its tracker.
    RestartServer {
        missed_scan_count: u32,
        loses_last_scan: bool,
    },
    RestartSupervisor {
        replica_index: usize,
    },
}

#[derive(Debug, Default)]
pub struct Step {
    pub scan_fault: Option<ScanFault>,
    pub event: Option<Event>,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub broker_kind: BrokerKind,
    pub kafka_protocol: KafkaProtocol,
    pub restart_mode: RestartMode,
    pub timing: Timing,
    pub groups: Vec<GroupSettings>,
}

pub struct Schedule {
    pub settings: Settings,
    /// One step for each scan. The last steps have no faults, so that every stall can be observed.
    pub steps: Vec<Step>,
}

impl Schedule {
    pub fn generate(rng: &mut Rng) -> Self {
        let settings = Settings::generate(rng);
        let timing = settings.timing;
        let stall_scan_count = timing.count_scans(timing.get_stall_after());
        let event_probability = 1.0 / f64::from(rng.u32(3..=stall_scan_count * 2));
        let scan_fault_probability = choose(rng, [0.0, 0.02, 0.1]);
        // The first scan shows every consumer working.
        let mut steps = vec![Step::default()];
        let step_count = rng.u32(stall_scan_count * 2..stall_scan_count * 8) as usize;
        while steps.len() < step_count {
            if rng.f64() < scan_fault_probability {
                let (fault, scan_count) = generate_scan_fault(rng, stall_scan_count);
                steps.extend((0..scan_count).map(|_| Step { scan_fault: Some(fault), event: None }));
            }
            steps.push(Step::default());
        }
        for step in &mut steps[2..] {
            step.event = (rng.f64() < event_probability).then(|| generate_event(rng, &settings));
        }
        let quiet_duration = timing.get_stall_after() * 2 + timing.get_start_grace() * 2;
        steps.extend((0..timing.count_scans(quiet_duration)).map(|_| Step::default()));
        Self { settings, steps }
    }
}

impl Settings {
    fn generate(rng: &mut Rng) -> Self {
        let broker_kind = choose(rng, [BrokerKind::Kafka, BrokerKind::RocketMq, BrokerKind::RabbitMq]);
        let restart_mode = choose(
            rng,
            [RestartMode::Unmanaged, RestartMode::OnStall, RestartMode::Supervisor, RestartMode::Supervisor],
        );
        let timing = Timing::generate(rng, restart_mode);
        let max_commit_scan_count = timing.count_scans(timing.get_stall_after() - timing.get_measurement_error()) - 1;
        let group_count = rng.usize(1..=2);
        let generate_group = |_| {
            let replica_count = rng.usize(1..=2);
            let commit_scan_count = if rng.bool() { 0 } else { rng.u32(1..=max_commit_scan_count) };
            GroupSettings {
                replica_count,
                partition_count: if broker_kind == BrokerKind::RabbitMq { 1 } else { rng.usize(2..=3) },
                commit_interval: timing.scan_interval * commit_scan_count,
                has_stable_client_ids: rng.bool(),
                // Replicas that cannot be distinguished restart in rotation, which includes healthy replicas by design.
                is_behind_nat: replica_count == 1 && rng.u8(..4) == 0,
                is_alone_on_host: replica_count > 1 || rng.bool(),
            }
        };
        let groups = (0..group_count).map(generate_group).collect();
        let kafka_protocol = choose(rng, [KafkaProtocol::Classic, KafkaProtocol::Static, KafkaProtocol::Incremental]);
        Self { broker_kind, kafka_protocol, restart_mode, timing, groups }
    }
}

fn choose<T: Copy, const N: usize>(rng: &mut Rng, values: [T; N]) -> T {
    values[rng.usize(..N)]
}

/// Returns a fault and the number of scans that it affects.
fn generate_scan_fault(rng: &mut Rng, stall_scan_count: u32) -> (ScanFault, u32) {
    match rng.u8(..5) {
        0 => (ScanFault::Stale, rng.u32(1..=MAX_STALE_SCAN_COUNT)),
        1 => (ScanFault::Empty, rng.u32(1..=MAX_EMPTY_SCAN_COUNT)),
        _ => {
            let fault = choose(rng, [ScanFault::Error, ScanFault::BrokerOutage, ScanFault::Partial]);
            (fault, rng.u32(1..=stall_scan_count * 2))
        }
    }
}

fn generate_event(rng: &mut Rng, settings: &Settings) -> Event {
    let group_index = rng.usize(..settings.groups.len());
    let group = &settings.groups[group_index];
    let replica_index = rng.usize(..group.replica_count);
    let event = match rng.u8(..16) {
        0 => {
            let hours = choose(rng, [1, 25, 24 * 30]);
            return Event::StepClock(SignedDuration::from_hours(if rng.bool() { hours } else { -hours }));
        }
        1 | 2 => return Event::RestartServer { missed_scan_count: rng.u32(..20), loses_last_scan: rng.bool() },
        3 => return Event::RestartSupervisor { replica_index: rng.usize(..settings.groups[0].replica_count) },
        4 | 5 => GroupEvent::SetTraffic(choose(rng, [0.0, 0.1, 1.0])),
        6..=8 => {
            GroupEvent::Hang { replica_index, is_evicted: settings.broker_kind == BrokerKind::Kafka && rng.bool() }
        }
        9 => GroupEvent::Crash { replica_index },
        10 => GroupEvent::Poison { partition_index: rng.usize(..group.partition_count) },
        11 => GroupEvent::Recover,
        12 | 13 => GroupEvent::Retention { fraction: choose(rng, [0.0, 0.5, 1.0]) },
        _ => GroupEvent::ChangeRule(generate_rule_change(rng, settings.timing)),
    };
    Event::Group { group_index, event }
}

fn generate_rule_change(rng: &mut Rng, timing: Timing) -> RuleChange {
    let max_lag = RuleChange::MaxLag { max_lag: rng.u64(1..20), fire_after: timing.scan_interval * rng.u32(..8) };
    choose(
        rng,
        [
            RuleChange::Remove,
            RuleChange::Reset,
            RuleChange::Ignore,
            RuleChange::StallAfter(Duration::from_secs(1)),
            RuleChange::StallAfter(timing.get_stall_after() * 3),
            RuleChange::AddRecipient,
            max_lag,
        ],
    )
}
