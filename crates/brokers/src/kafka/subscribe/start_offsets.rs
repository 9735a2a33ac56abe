//! Chooses where a member starts each topic and partition.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use mqwarden_core::{
    gap::{GapCause, OffsetGap},
    snapshot::BrokerKind,
};
use uuid::Uuid;

use super::Member;
use crate::{
    consumer::{Checkpoint, StartOffset},
    kafka::{
        codes,
        coordinator::{Commits, CoordinatorError},
        epochs::UNKNOWN_EPOCH,
        fetch::{EARLIEST, LATEST, list_offsets},
        position::Position,
        progress::{Commit, PartitionKey, StartPosition, is_recreated, select_start},
    },
};

fn list_topics(commits: &Commits) -> BTreeSet<Arc<str>> {
    commits.keys().map(|(topic, _)| topic.clone()).collect()
}

impl Member {
    fn list_partitions(&self, topic: &Arc<str>) -> Vec<PartitionKey> {
        (0..self.metadata.topics[topic].leaders.len() as i32).map(|index| (topic.clone(), index)).collect()
    }

    /// Returns the `EARLIEST` or `LATEST` offset of each of `partitions`.
    async fn list_offsets(&self, partitions: Vec<PartitionKey>, timestamp: i64) -> Result<BTreeMap<PartitionKey, i64>> {
        let mut by_leader = BTreeMap::<Arc<str>, Vec<PartitionKey>>::new();
        for key in partitions {
            let leader = self.find_leader(&key).with_context(|| format!("{}[{}] has no leader", key.0, key.1))?;
            by_leader.entry(leader).or_default().push(key);
        }
        let pool = &self.client.coordinator_pool;
        let mut offsets_by_partition = BTreeMap::new();
        for (address, partitions) in by_leader {
            let mut connection = pool.acquire(&address).await?;
            let offsets = list_offsets(&mut connection, &partitions, timestamp).await?;
            pool.release(&address, connection);
            offsets_by_partition.extend(partitions.into_iter().zip(offsets));
        }
        Ok(offsets_by_partition)
    }

    fn build_commit(&self, topic: &str, offset: i64) -> Commit {
        Commit { offset, leader_epoch: UNKNOWN_EPOCH, topic_id: self.metadata.topics[topic].topic_id }
    }

    fn format_checkpoint_scope(&self) -> String {
        format!("{}/{}", self.metadata.cluster_id, self.group)
    }

    /// Returns the prefix and the value of the entry for `topic`.
    pub(super) fn build_checkpoint_entry(&self, topic: &str) -> (String, String) {
        (format!("{}/{topic}/", self.format_checkpoint_scope()), self.metadata.topics[topic].topic_id.to_string())
    }

    /// Returns the first commits of the topics that are not in `committed_topics`, and are not simply read from their
    /// beginning.
    async fn build_first_commits(&self, committed_topics: &BTreeSet<Arc<str>>) -> Result<Commits> {
        let scope = self.format_checkpoint_scope();
        let mut commits = Commits::new();
        let mut skipped_partitions = Vec::new();
        for (topic, metadata) in &self.metadata.topics {
            if committed_topics.contains(topic) {
                continue;
            }
            let recorded_id = self.checkpoint.get(&self.build_checkpoint_entry(topic).0);
            let recorded_id = recorded_id.and_then(|topic_id| Uuid::try_parse(topic_id).ok());
            // A topic is recorded only once it has commits, so their absence means that they were deleted or have
            // expired.
            let is_group_reset = recorded_id.is_some() && committed_topics.is_empty();
            if let Some(topic_id) = recorded_id.filter(|topic_id| is_recreated(*topic_id, metadata.topic_id)) {
                // Whichever member is assigned a commit of the deleted topic reports the gap.
                let commit = Commit { topic_id, ..self.build_commit(topic, 0) };
                commits.extend(self.list_partitions(topic).into_iter().map(|key| (key, commit)));
            } else if self.start == StartOffset::Latest
                && (is_group_reset || !self.checkpoint.was_selected(BrokerKind::Kafka, &scope, topic))
            {
                if is_group_reset {
                    tracing::warn!(
                        %topic,
                        group = %self.group,
                        "the group's commits were deleted or have expired; `start = \"latest\"` skips unread messages"
                    );
                }
                skipped_partitions.extend(self.list_partitions(topic));
            }
        }
        for (key, end_offset) in self.list_offsets(skipped_partitions, LATEST).await? {
            let commit = self.build_commit(&key.0, end_offset);
            commits.insert(key, commit);
        }
        Ok(commits)
    }

    /// Commits for the topics that still have no commits. A coordinator accepts that from a non-member only while the
    /// group is empty, so this joins the group if other instances are running.
    async fn store_first_commits(&mut self, mut commits: Commits) -> Result<BTreeMap<PartitionKey, i16>> {
        loop {
            let result = self.coordinator.lock().await.commit_offsets(&commits).await;
            if !result.as_ref().is_err_and(CoordinatorError::requires_rejoin) {
                return Ok(result?);
            }
            self.rebalance().await?;
            let partitions = Vec::from_iter(commits.keys().cloned());
            let committed_topics = list_topics(&self.coordinator.lock().await.fetch_commits(&partitions).await?);
            commits.retain(|(topic, _), _| !committed_topics.contains(topic));
        }
    }

    /// Applies `start` to the existing topics that the route selects for the first time. A topic or a partition that
    /// appears later is read from its beginning. Returns a checkpoint that identifies the topics.
    pub async fn prepare_with_checkpoint(&mut self, previous_checkpoint: Option<&str>) -> Result<String> {
        self.checkpoint = Checkpoint::parse(previous_checkpoint);
        self.refresh_metadata().await?;
        let partitions = Vec::from_iter(self.metadata.topics.keys().flat_map(|topic| self.list_partitions(topic)));
        let mut committed_topics = list_topics(&self.coordinator.lock().await.fetch_commits(&partitions).await?);
        let commits = self.build_first_commits(&committed_topics).await?;
        committed_topics.extend(list_topics(&commits));
        let mut entries = BTreeMap::from_iter(
            committed_topics.into_iter().map(|topic| (topic.clone(), self.build_checkpoint_entry(&topic))),
        );
        for ((topic, _), code) in self.store_first_commits(commits).await? {
            // The fetcher reports a denied topic, which is read from its beginning once it is allowed.
            ensure!(
                code == codes::TOPIC_DENIED,
                "committing the start of {topic} failed: {}",
                codes::describe_error(code)
            );
            entries.remove(&topic);
        }
        for (prefix, value) in entries.values() {
            self.checkpoint.set(prefix, value);
        }
        let scope = self.format_checkpoint_scope();
        self.checkpoint.record_selector(&scope, &self.selector);
        Ok(self.checkpoint.to_string())
    }

    pub(super) async fn resolve_positions(&self, partitions: &[PartitionKey]) -> Result<Vec<Position>> {
        let mut coordinator = self.coordinator.lock().await;
        let stored = coordinator.fetch_commits(partitions).await?;
        coordinator.stored_offsets = stored.iter().map(|(key, commit)| (key.clone(), commit.offset)).collect();
        let mut starts = Vec::new();
        let mut unread = Vec::new();
        for key in partitions {
            let topic_id = self.metadata.topics[&key.0].topic_id;
            let start = select_start(topic_id, stored.get(key).copied(), self.progress.get(key).cloned());
            if !matches!(start, StartPosition::Resume { .. }) {
                unread.push(key.clone());
            }
            starts.push((key.clone(), start));
        }
        let earliest_offsets = self.list_offsets(unread, EARLIEST).await?;
        let positions = starts.into_iter().enumerate().map(|(session_index, (key, start))| {
            let expected_offset = match start {
                StartPosition::Resume { commit, previous_session } => {
                    return Position::new(session_index, key, commit, previous_session);
                }
                StartPosition::Earliest => None,
                StartPosition::Recreated { expected_offset } => Some(expected_offset),
            };
            let commit = self.build_commit(&key.0, earliest_offsets[&key]);
            let initial_gap = expected_offset.map(|expected_offset| OffsetGap {
                partition: format!("{}[{}]", key.0, key.1),
                expected_offset,
                resumed_offset: commit.offset,
                cause: GapCause::TopicRecreated,
            });
            Position { initial_gap, ..Position::new(session_index, key, commit, None) }
        });
        Ok(positions.collect())
    }
}
