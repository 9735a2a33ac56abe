//! A partitioned log with a consumer group. A partition has one owner, and only its owner can commit.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::schedule::PARTITION_COUNT;

#[derive(Default)]
struct Partition {
    /// Message indexes by offset.
    log: Vec<usize>,
    committed_offset: usize,
    /// A session id and its instance.
    owner: Option<(u64, usize)>,
}

#[derive(Default)]
struct Group {
    partitions: [Partition; PARTITION_COUNT],
    members: BTreeSet<usize>,
    generation: u64,
    last_session_id: u64,
}

pub struct Assignment {
    pub session_id: u64,
    pub generation: u64,
    /// Partition indexes with their committed offsets.
    pub partitions: Vec<(usize, usize)>,
}

#[derive(Default)]
pub struct Broker {
    group: Mutex<Group>,
    changes: watch::Sender<()>,
}

impl Broker {
    fn update<T>(&self, change: impl FnOnce(&mut Group) -> T) -> T {
        let result = change(&mut self.group.lock());
        self.changes.send_replace(());
        result
    }

    /// Calls `poll` after each change until `poll` returns a value.
    pub async fn wait_for<T>(&self, mut poll: impl FnMut() -> Option<T>) -> T {
        let mut changes = self.changes.subscribe();
        loop {
            if let Some(value) = poll() {
                return value;
            }
            changes.changed().await.expect("the broker owns the sender");
        }
    }

    pub fn append(&self, message_index: usize, key: Option<i64>) {
        let partition_index = key.map_or(message_index, |key| key as usize) % PARTITION_COUNT;
        self.update(|group| group.partitions[partition_index].log.push(message_index));
    }

    pub fn read(&self, partition_index: usize, offset: usize) -> Option<usize> {
        self.group.lock().partitions[partition_index].log.get(offset).copied()
    }

    pub fn get_generation(&self) -> u64 {
        self.group.lock().generation
    }

    pub fn count_uncommitted_messages(&self) -> usize {
        self.group.lock().partitions.iter().map(|partition| partition.log.len() - partition.committed_offset).sum()
    }

    pub fn rebalance(&self) {
        self.update(|group| group.generation += 1);
    }

    /// Returns the instance's partitions, unless one of them still has an owner.
    pub fn try_join(&self, instance_index: usize) -> Option<Assignment> {
        if self.group.lock().members.insert(instance_index) {
            self.rebalance();
        }
        let group = &mut *self.group.lock();
        let member_index = group.members.range(..instance_index).count();
        let is_assigned = |index: &usize| (index + group.generation as usize) % group.members.len() == member_index;
        let indexes = Vec::from_iter((0..PARTITION_COUNT).filter(is_assigned));
        if indexes.iter().any(|index| group.partitions[*index].owner.is_some()) {
            return None;
        }
        group.last_session_id += 1;
        let mut partitions = Vec::new();
        for index in indexes {
            group.partitions[index].owner = Some((group.last_session_id, instance_index));
            partitions.push((index, group.partitions[index].committed_offset));
        }
        Some(Assignment { session_id: group.last_session_id, generation: group.generation, partitions })
    }

    /// Returns the messages that the commit has passed.
    pub fn commit(&self, session_id: u64, partition_index: usize, offset: usize) -> Vec<usize> {
        let partition = &mut self.group.lock().partitions[partition_index];
        if partition.owner.is_none_or(|(owner_id, _)| owner_id != session_id) {
            return Vec::new();
        }
        let previous_offset = std::mem::replace(&mut partition.committed_offset, offset);
        partition.log[previous_offset..offset].to_vec()
    }

    pub fn release_partitions(&self, instance_index: usize) {
        self.update(|group| {
            for partition in &mut group.partitions {
                partition.owner.take_if(|(_, owner_index)| *owner_index == instance_index);
            }
        });
    }

    /// Removes an instance that has left the group or whose session has timed out.
    pub fn remove_member(&self, instance_index: usize) {
        self.group.lock().members.remove(&instance_index);
        self.release_partitions(instance_index);
        self.rebalance();
    }
}
