//! The true state of one simulated consumer group: its partitions and its processes.

use std::time::Duration;

use fastrand::Rng;
use mqwarden_core::snapshot::BrokerKind;

use super::schedule::{GroupSettings, KafkaProtocol, Settings, Timing};

const KAFKA_SESSION_TIMEOUT: Duration = Duration::from_secs(45);

#[derive(Debug, Default)]
pub struct Partition {
    pub start_offset: i64,
    pub end_offset: i64,
    pub committed_offset: i64,
    pub consumed_count: u64,
    pub is_poisoned: bool,
    /// The time since which messages have waited with no progress.
    pub waiting_since: Option<Duration>,
}

impl Partition {
    pub fn get_backlog(&self) -> i64 {
        self.end_offset - self.committed_offset.max(self.start_offset)
    }

    fn consume_messages(&mut self, count: i64) {
        self.committed_offset = self.committed_offset.max(self.start_offset) + count;
        self.consumed_count += count.unsigned_abs();
        self.waiting_since = None;
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Phase {
    #[default]
    Joined,
    Joining {
        join_at: Duration,
    },
    /// The process is running, and Kafka has removed it from the group.
    Evicted,
    Stopped,
}

/// A process's registration with the broker.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Session {
    pub replica_index: usize,
    pub run_index: u16,
    pub connection_index: u16,
}

#[derive(Debug)]
pub struct Process {
    pub session: Session,
    pub phase: Phase,
    pub is_hung: bool,
    /// The last time at which a restart would have been justified.
    pub last_faulty_at: Option<Duration>,
    /// RabbitMQ only: the time since which the process has held a message without acknowledging it.
    pub unacked_since: Option<Duration>,
    pub ack_count: u64,
    /// The process has crashed with no supervisor, and has not joined again.
    is_crashed: bool,
    /// The processing time since the process's last commit.
    work_duration: Duration,
}

/// A session that Kafka lists after its connection has ended.
#[derive(Debug)]
struct DeadSession {
    session: Session,
    expires_at: Duration,
}

pub struct Group {
    pub settings: GroupSettings,
    pub partitions: Vec<Partition>,
    pub processes: Vec<Process>,
    pub traffic_probability: f64,
    dead_sessions: Vec<DeadSession>,
    broker_kind: BrokerKind,
    kafka_protocol: KafkaProtocol,
    timing: Timing,
}

impl Group {
    pub fn new(cluster: &Settings, settings: GroupSettings) -> Self {
        let create_process = |replica_index| Process {
            session: Session { replica_index, run_index: 0, connection_index: 0 },
            phase: Phase::Joined,
            is_hung: false,
            last_faulty_at: None,
            unacked_since: None,
            ack_count: 0,
            is_crashed: false,
            work_duration: Duration::ZERO,
        };
        Self {
            settings,
            partitions: (0..settings.partition_count).map(|_| Partition::default()).collect(),
            processes: (0..settings.replica_count).map(create_process).collect(),
            traffic_probability: 0.5,
            dead_sessions: Vec::new(),
            broker_kind: cluster.broker_kind,
            kafka_protocol: cluster.kafka_protocol,
            timing: cluster.timing,
        }
    }

    /// Returns the sessions that the broker lists, dead sessions first.
    pub fn list_sessions(&self) -> impl Iterator<Item = Session> + Clone {
        let joined = self.processes.iter().filter(|process| process.phase == Phase::Joined);
        self.dead_sessions.iter().map(|dead| dead.session).chain(joined.map(|process| process.session))
    }

    pub fn is_rebalancing(&self) -> bool {
        let has_successor = |dead: &DeadSession| self.processes[dead.session.replica_index].phase == Phase::Joined;
        self.kafka_protocol == KafkaProtocol::Classic && self.dead_sessions.iter().any(has_successor)
    }

    /// Returns the session to which a Kafka partition or a RocketMQ queue is assigned.
    pub fn find_owner(&self, partition_index: usize) -> Option<Session> {
        let replica_index = partition_index % self.processes.len();
        let preferred = self.list_sessions().find(|session| session.replica_index == replica_index);
        preferred.or_else(|| self.list_sessions().next()).filter(|_| !self.is_rebalancing())
    }

    fn disconnect_process(&mut self, replica_index: usize, is_clean: bool, now: Duration) {
        let process = &mut self.processes[replica_index];
        if process.phase == Phase::Joined && self.broker_kind == BrokerKind::Kafka && !is_clean {
            self.dead_sessions.push(DeadSession { session: process.session, expires_at: now + KAFKA_SESSION_TIMEOUT });
        }
        process.session.connection_index += 1;
        process.unacked_since = None;
        process.ack_count = 0;
    }

    /// With `is_clean` the process leaves its group before it exits.
    pub fn stop_process(&mut self, replica_index: usize, is_clean: bool, now: Duration) {
        self.disconnect_process(replica_index, is_clean, now);
        let process = &mut self.processes[replica_index];
        process.phase = Phase::Stopped;
        process.is_hung = false;
        process.work_duration = Duration::ZERO;
    }

    pub fn crash_process(&mut self, replica_index: usize, is_supervised: bool, now: Duration) {
        self.stop_process(replica_index, false, now);
        self.processes[replica_index].is_crashed = !is_supervised;
    }

    /// The process joins at a random time within the start-up grace.
    pub fn start_process(&mut self, replica_index: usize, now: Duration, rng: &mut Rng) {
        let max_delay = self.timing.get_start_grace().saturating_sub(self.timing.get_measurement_error());
        let process = &mut self.processes[replica_index];
        process.phase = Phase::Joining { join_at: now + generate_delay(rng, max_delay) };
        process.session.run_index += 1;
    }

    pub fn restart_process(&mut self, replica_index: usize, now: Duration, rng: &mut Rng) {
        self.stop_process(replica_index, rng.bool(), now);
        self.start_process(replica_index, now, rng);
    }

    /// After a broker outage, each process reconnects early enough to commit within the start-up grace.
    pub fn reconnect_processes(&mut self, now: Duration, rng: &mut Rng) {
        let reserved = self.timing.get_measurement_error() + self.settings.commit_interval;
        let max_delay = self.timing.get_start_grace().saturating_sub(reserved);
        for replica_index in 0..self.processes.len() {
            if self.processes[replica_index].phase == Phase::Joined {
                self.disconnect_process(replica_index, false, now);
                self.processes[replica_index].phase = Phase::Joining { join_at: now + generate_delay(rng, max_delay) };
            }
        }
    }

    pub fn hang_process(&mut self, replica_index: usize, is_evicted: bool) {
        let process = &mut self.processes[replica_index];
        if process.phase == Phase::Joined {
            process.is_hung = true;
            process.phase = if is_evicted { Phase::Evicted } else { Phase::Joined };
        }
    }

    pub fn end_hangs(&mut self) {
        self.partitions.iter_mut().for_each(|partition| partition.is_poisoned = false);
        for process in &mut self.processes {
            process.is_hung = false;
            if process.phase == Phase::Evicted {
                process.phase = Phase::Joined;
            }
            if process.unacked_since.take().is_some() {
                process.ack_count += 1;
                self.partitions[0].consume_messages(1);
            }
        }
    }

    /// Makes every process healthy and fast. A supervisor starts its own process.
    pub fn repair(&mut self, is_supervised: bool, now: Duration) {
        self.end_hangs();
        self.settings.commit_interval = Duration::ZERO;
        self.traffic_probability = 0.5;
        for process in self.processes.iter_mut().filter(|process| process.phase == Phase::Stopped && !is_supervised) {
            process.phase = Phase::Joining { join_at: now };
            process.session.run_index += 1;
        }
    }

    /// Returns whether the process is hung while messages wait that no other process will consume.
    pub fn is_blocking(&self, replica_index: usize) -> bool {
        let process = &self.processes[replica_index];
        let is_blocked = |(index, partition): (usize, &Partition)| {
            partition.get_backlog() > 0 && self.find_owner(index).is_none_or(|owner| owner == process.session)
        };
        process.is_hung
            && match self.broker_kind {
                BrokerKind::RabbitMq => process.unacked_since.is_some(),
                _ => self.partitions.iter().enumerate().any(is_blocked),
            }
    }

    /// Deletes all read messages and `fraction` of the unread messages. Returns the number of unread messages deleted.
    pub fn apply_retention(&mut self, fraction: f64) -> i64 {
        let unacked_count = self.count_unacked();
        let mut lost_count = 0;
        for partition in &mut self.partitions {
            let deleted_count = ((partition.get_backlog() - unacked_count) as f64 * fraction) as i64;
            partition.start_offset = partition.start_offset.max(partition.committed_offset) + deleted_count;
            partition.waiting_since = partition.waiting_since.filter(|_| partition.get_backlog() > 0);
            lost_count += deleted_count;
        }
        lost_count
    }

    pub fn count_unacked(&self) -> i64 {
        self.processes.iter().filter(|process| process.unacked_since.is_some()).count() as i64
    }

    /// Runs the consumers, and then the producers, for the scan interval that ends at `now`.
    pub fn advance(&mut self, now: Duration, rng: &mut Rng) {
        self.dead_sessions.retain(|dead| now < dead.expires_at);
        for process in &mut self.processes {
            if matches!(process.phase, Phase::Joining { join_at } if join_at <= now) {
                process.phase = Phase::Joined;
                process.is_crashed = false;
                // A process that only reconnects continues its session.
                self.dead_sessions.retain(|dead| {
                    let is_replaced = self.kafka_protocol == KafkaProtocol::Static
                        || dead.session.run_index == process.session.run_index;
                    dead.session.replica_index != process.session.replica_index || !is_replaced
                });
            }
        }
        for replica_index in 0..self.processes.len() {
            self.run_process(replica_index, now, rng);
        }
        for partition in &mut self.partitions {
            if rng.f64() < self.traffic_probability {
                partition.end_offset += rng.i64(1..5);
            }
            if partition.get_backlog() > 0 {
                partition.waiting_since.get_or_insert(now);
            }
        }
    }

    fn run_process(&mut self, replica_index: usize, now: Duration, rng: &mut Rng) {
        let is_rabbitmq = self.broker_kind == BrokerKind::RabbitMq;
        let unacked_count = self.count_unacked();
        let process = &self.processes[replica_index];
        let is_assigned = |index: &usize| {
            process.phase == Phase::Joined && (is_rabbitmq || self.find_owner(*index) == Some(process.session))
        };
        let assigned_indexes = Vec::from_iter((0..self.partitions.len()).filter(is_assigned));
        let is_poisoned = assigned_indexes.iter().any(|index| self.partitions[*index].is_poisoned);
        let process = &mut self.processes[replica_index];
        if process.is_hung || process.is_crashed || is_poisoned {
            process.last_faulty_at = Some(now);
        }
        let mut ready_indexes = assigned_indexes;
        ready_indexes.retain(|index| self.partitions[*index].get_backlog() > unacked_count);
        if is_rabbitmq && (process.is_hung || is_poisoned) && !ready_indexes.is_empty() {
            process.unacked_since.get_or_insert(now);
        }
        ready_indexes.retain(|index| !process.is_hung && !self.partitions[*index].is_poisoned);
        if ready_indexes.is_empty() {
            return;
        }
        process.work_duration += self.timing.scan_interval;
        if process.work_duration < self.settings.commit_interval {
            return;
        }
        process.work_duration = Duration::ZERO;
        for index in ready_indexes {
            let partition = &mut self.partitions[index];
            let ready_count = partition.get_backlog() - unacked_count;
            let count = if self.settings.commit_interval.is_zero() { ready_count } else { rng.i64(1..=ready_count) };
            partition.consume_messages(count);
            process.ack_count += count.unsigned_abs();
        }
    }
}

/// Returns a delay that is often the minimum or `max_delay`, where faults are most likely.
fn generate_delay(rng: &mut Rng, max_delay: Duration) -> Duration {
    max_delay.mul_f64((rng.f64() * 2.0 - 0.5).clamp(0.0, 1.0))
}
