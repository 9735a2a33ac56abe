//! Renders the true state as each broker's adapter would, and records the facts against which the results are checked.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use mqwarden_core::{
    Name,
    restart::ProcessSockets,
    snapshot::{
        self, Broker, BrokerKind, Condition, Counter, Failures, GroupListing, Member, OffsetDensity, Offsets,
        Partition, PartitionId, PartitionRole, Position, Snapshot,
    },
};

use super::{
    group::{Group, Phase, Session},
    schedule::ScanFault,
};

const GROUP_NAMES: [&str; 2] = ["billing", "sms"];
/// Up to this many deleted Kafka offsets that no probe has read may all have been transaction markers.
const MAX_MARKER_COUNT: i64 = 10;
const ROCKETMQ_BROKER_NAMES: [&str; 2] = ["broker-a", "broker-b"];

pub fn get_group_name(group_index: usize) -> &'static str {
    GROUP_NAMES[group_index]
}

pub fn find_group_index(name: &str) -> Option<usize> {
    GROUP_NAMES.iter().position(|candidate| *candidate == name)
}

/// The true state of a partition or of a RabbitMQ consumer's prefetch.
#[derive(Clone, Debug)]
pub struct PartitionFacts {
    pub partition_id: Arc<PartitionId>,
    pub consumed_count: u64,
    pub waiting_since: Option<Duration>,
}

#[derive(Clone, Debug)]
pub struct GroupFacts {
    pub partitions: Vec<PartitionFacts>,
    pub lag: u64,
    /// Retention has deleted the message at some commit.
    pub has_deleted_commit: bool,
    /// Retention has deleted more offsets at some commit than can be explained by transaction markers.
    pub has_certain_loss: bool,
    pub sessions: Vec<Session>,
}

impl GroupFacts {
    pub fn find_partition(&self, partition_id: &PartitionId) -> Option<&PartitionFacts> {
        self.partitions.iter().find(|partition| *partition.partition_id == *partition_id)
    }

    pub fn get_oldest_wait_start(&self) -> Option<Duration> {
        self.partitions.iter().filter_map(|partition| partition.waiting_since).min()
    }
}

#[derive(Clone, Debug)]
pub struct Scan {
    pub snapshot: Snapshot,
    pub fault: Option<ScanFault>,
    /// The time at which `snapshot` and `groups` were captured. A stale scan has the time of the scan that it repeats.
    pub taken_at: Duration,
    pub groups: Vec<GroupFacts>,
}

impl Scan {
    pub fn new(broker_kind: BrokerKind, groups: &[Group], fault: Option<ScanFault>, now: Duration) -> Self {
        let renderers = groups.iter().enumerate().map(|(index, group)| Renderer {
            broker_kind,
            name: get_group_name(index).into(),
            group,
        });
        let renderers = Vec::from_iter(renderers);
        let mut snapshot = Snapshot::default();
        if let Some(ScanFault::Error | ScanFault::BrokerOutage) = fault {
            snapshot.errors.push("connection refused".into());
        } else {
            if broker_kind == BrokerKind::RocketMq {
                snapshot.brokers.extend(ROCKETMQ_BROKER_NAMES.map(|name| Broker { name: name.into(), cluster: None }));
            }
            if fault != Some(ScanFault::Empty) {
                snapshot.groups.extend(renderers.iter().map(Renderer::render_group));
                snapshot.group_listing = GroupListing::Complete;
            }
        }
        if fault == Some(ScanFault::Partial) {
            hide_last_partitions(broker_kind, &mut snapshot);
        }
        Self { snapshot, fault, taken_at: now, groups: renderers.iter().map(Renderer::collect_facts).collect() }
    }
}

fn hide_last_partitions(broker_kind: BrokerKind, snapshot: &mut Snapshot) {
    for group in &mut snapshot.groups {
        match broker_kind {
            BrokerKind::Kafka => {
                let partition = group.partitions.last_mut().expect("every group has partitions");
                let Position::Offsets(Offsets { committed, .. }) = partition.position else { continue };
                partition.position = Position::Unreadable { committed, reason: "the partition has no leader".into() };
            }
            BrokerKind::RocketMq => drop(group.partitions.pop()),
            _ => *group = snapshot::Group::unreadable(group.name.clone(), "the queue has no statistics"),
        }
    }
    match broker_kind {
        BrokerKind::Kafka => snapshot.errors.push("broker 2 is down".into()),
        // A name server drops a dead broker without an error.
        BrokerKind::RocketMq => drop(snapshot.brokers.pop()),
        _ => {}
    }
}

fn get_socket_address(session: Session) -> SocketAddr {
    SocketAddr::from(([10, 0, 0, session.replica_index as u8 + 1], 4000 + session.connection_index))
}

/// Returns the sockets that a supervisor observes for the process of `replica_index`.
pub fn build_process_sockets(group: &Group, replica_index: usize) -> ProcessSockets {
    let process = &group.processes[replica_index];
    if !matches!(process.phase, Phase::Joined | Phase::Evicted) {
        return ProcessSockets::default();
    }
    let mut socket = get_socket_address(process.session);
    if group.settings.is_behind_nat {
        socket.set_ip([172, 17, 0, 2].into());
    }
    ProcessSockets { sockets: vec![socket], is_only_client: group.settings.is_alone_on_host }
}

struct Renderer<'a> {
    broker_kind: BrokerKind,
    name: Name,
    group: &'a Group,
}

impl Renderer<'_> {
    fn build_member(&self, session: Session) -> Arc<Member> {
        let socket = get_socket_address(session);
        let run_index = if self.group.settings.has_stable_client_ids { 0 } else { session.run_index };
        Arc::new(Member {
            host: socket.ip().to_string(),
            port: (self.broker_kind != BrokerKind::Kafka).then_some(socket.port()),
            client_id: format!("client-{}-{run_index}", session.replica_index),
        })
    }

    fn build_place(&self, partition_index: usize) -> Arc<PartitionId> {
        let is_last = partition_index + 1 == self.group.partitions.len();
        let broker_name = ROCKETMQ_BROKER_NAMES[usize::from(is_last)];
        Arc::new(PartitionId {
            topic: self.name.clone(),
            broker: (self.broker_kind == BrokerKind::RocketMq).then(|| broker_name.into()),
            index: (self.broker_kind != BrokerKind::RabbitMq).then_some(partition_index as i32),
            topic_id: 0,
        })
    }

    fn build_prefetch_place(&self, session: Session) -> Arc<PartitionId> {
        let channel_name = get_socket_address(session).to_string();
        Arc::new(PartitionId { topic: self.name.clone(), broker: Some(channel_name.into()), index: None, topic_id: 0 })
    }

    fn render_group(&self) -> snapshot::Group {
        let members = Vec::from_iter(self.group.list_sessions().map(|session| self.build_member(session)));
        let mut rendered = snapshot::Group {
            name: self.name.clone(),
            consumer_count: Some(members.len() as u32),
            members,
            ..snapshot::Group::default()
        };
        if self.broker_kind == BrokerKind::RabbitMq {
            self.add_queue(&mut rendered);
        } else {
            self.add_partitions(&mut rendered);
        }
        rendered
    }

    fn add_partitions(&self, rendered: &mut snapshot::Group) {
        let is_kafka = self.broker_kind == BrokerKind::Kafka;
        for (index, partition) in self.group.partitions.iter().enumerate() {
            rendered.partitions.push(Partition {
                partition_id: self.build_place(index),
                role: PartitionRole::Main,
                owner: self.group.find_owner(index).map(|session| self.build_member(session)),
                position: Position::Offsets(Offsets {
                    committed: Some(partition.committed_offset),
                    start: partition.start_offset,
                    stable: partition.end_offset,
                    end: partition.end_offset,
                    density: if is_kafka { OffsetDensity::Sparse } else { OffsetDensity::Dense },
                }),
            });
        }
        if self.group.is_rebalancing() {
            rendered.conditions.push(Condition::Rebalancing);
        } else if !rendered.members.is_empty() {
            rendered.subscriptions = Some(BTreeMap::from([(self.name.clone(), None)]));
            rendered.conditions.extend((!is_kafka).then_some(Condition::OwnersKnown));
        }
        rendered.failures = (!is_kafka).then(Failures::default);
    }

    fn add_queue(&self, rendered: &mut snapshot::Group) {
        let queue = &self.group.partitions[0];
        rendered.partitions.push(Partition {
            partition_id: self.build_place(0),
            role: PartitionRole::Main,
            owner: rendered.members.first().filter(|_| rendered.members.len() == 1).cloned(),
            position: Position::Counter(Counter {
                backlog_count: queue.get_backlog().unsigned_abs(),
                finished_count: Some(queue.consumed_count),
                published_count: Some(queue.end_offset.unsigned_abs()),
                ..Counter::default()
            }),
        });
        // The adapter reads channels only under these conditions.
        if rendered.members.len() < 2 || self.group.count_unacked() == 0 {
            return;
        }
        for process in &self.group.processes {
            rendered.partitions.push(Partition {
                partition_id: self.build_prefetch_place(process.session),
                role: PartitionRole::Prefetch,
                owner: Some(self.build_member(process.session)),
                position: Position::Counter(Counter {
                    backlog_count: process.unacked_since.is_some().into(),
                    finished_count: Some(process.ack_count),
                    ..Counter::default()
                }),
            });
        }
    }

    fn collect_facts(&self) -> GroupFacts {
        let group = self.group;
        let partitions = group.partitions.iter().enumerate().map(|(index, partition)| PartitionFacts {
            partition_id: self.build_place(index),
            consumed_count: partition.consumed_count,
            waiting_since: partition.waiting_since,
        });
        let holders = group.processes.iter().filter(|process| process.unacked_since.is_some());
        let prefetches = holders.map(|process| PartitionFacts {
            partition_id: self.build_prefetch_place(process.session),
            consumed_count: process.ack_count,
            waiting_since: process.unacked_since,
        });
        let deleted_counts =
            group.partitions.iter().map(|partition| partition.start_offset - partition.committed_offset);
        // A RocketMQ commit of 0 is ambiguous: a new group also has 0, and earlier messages are not its loss.
        let has_ambiguous_commit = self.broker_kind == BrokerKind::RocketMq
            && group.partitions.iter().any(|partition| partition.committed_offset == 0 && partition.start_offset > 0);
        let deleted_count = deleted_counts.max().filter(|_| self.broker_kind != BrokerKind::RabbitMq).unwrap_or(0);
        GroupFacts {
            partitions: partitions.chain(prefetches).collect(),
            lag: group.partitions.iter().map(|partition| partition.get_backlog().unsigned_abs()).sum(),
            has_deleted_commit: deleted_count > 0,
            has_certain_loss: !has_ambiguous_commit
                && deleted_count > if self.broker_kind == BrokerKind::Kafka { MAX_MARKER_COUNT } else { 0 },
            sessions: group.list_sessions().collect(),
        }
    }
}
