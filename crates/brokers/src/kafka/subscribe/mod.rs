//! A member of a classic consumer group that subscribes to the topics of a `TopicSelector`.

mod assignor;
mod start_offsets;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use mqwarden_core::gap::{GapCause, OffsetGap};
use tokio::{
    sync::Mutex,
    time::{sleep, timeout},
};

use self::assignor::{PartitionCounts, build_assignments, encode_subscription};
use super::{
    coordinator::{Commits, Coordinator, CoordinatorError},
    fetch::FetchLimits,
    heartbeat::{HeartbeatTask, SessionPartition, collect_commits},
    position::Position,
    progress::{PartitionKey, Progress},
    reader::{LeaderFetcher, RouteState, run_fetcher},
    shared::{SharedClient, metadata::SelectedTopics},
    topics::list_topics,
};
use crate::{
    Settings,
    consumer::{Checkpoint, StartOffset, TopicErrors, TopicSelector, offsets::Session},
};

const FINAL_COMMIT_TIMEOUT: Duration = Duration::from_secs(10);
/// Bounds the wait for a commit in flight, and for LeaveGroup.
const SHUTDOWN_REQUEST_TIMEOUT: Duration = Duration::from_secs(1);
const FINAL_COMMIT_BACKOFF: Duration = Duration::from_millis(200);

pub struct Member {
    settings: Settings,
    client: Arc<SharedClient>,
    selector: Arc<TopicSelector>,
    group: String,
    start: StartOffset,
    coordinator: Arc<Mutex<Coordinator>>,
    checkpoint: Checkpoint,
    /// The metadata from which the current session was assigned.
    metadata: SelectedTopics,
    /// The current session's partitions, in the order of its watermarks.
    partitions: Vec<SessionPartition>,
    heartbeat: Option<HeartbeatTask>,
    /// What earlier sessions finished, which the coordinator may not have stored.
    progress: BTreeMap<PartitionKey, Progress>,
    /// The unread offsets of deleted topics, which the next session reports.
    deletion_gaps: Vec<OffsetGap>,
}

impl Member {
    pub fn new(settings: &Settings, selector: TopicSelector, group: String, start: StartOffset) -> Result<Self> {
        let client = SharedClient::get_or_create(settings)?;
        let selector = Arc::new(selector);
        client.metadata.register_selector(&selector);
        Ok(Self {
            settings: settings.clone(),
            coordinator: Arc::new(Coordinator::new(settings, group.clone())?.into()),
            client,
            selector,
            group,
            start,
            checkpoint: Checkpoint::default(),
            metadata: SelectedTopics::default(),
            partitions: Vec::new(),
            heartbeat: None,
            progress: BTreeMap::new(),
            deletion_gaps: Vec::new(),
        })
    }

    /// Fails unless every topic that is selected by name exists. Returns warnings about the wildcards.
    pub async fn check_topics(&mut self) -> Result<Vec<String>> {
        self.refresh_metadata().await?;
        if let Some(error) = self.metadata.errors.values().next() {
            bail!("{error}");
        }
        if !self.selector.has_wildcard() {
            return Ok(Vec::new());
        }
        let topics = list_topics(&self.settings).await?;
        Ok(self.selector.list_unmatched_warnings(&Vec::from_iter(topics.iter().map(|topic| &**topic))))
    }

    async fn refresh_metadata(&mut self) -> Result<()> {
        let metadata = self.client.metadata.refresh(self.selector.has_wildcard()).await?.select_topics(&self.selector);
        let previous = std::mem::replace(&mut self.metadata, metadata);
        let is_deleted =
            |topic: &str| !self.metadata.topics.contains_key(topic) && !self.metadata.errors.contains_key(topic);
        for topic in previous.topics.keys().filter(|topic| is_deleted(topic)) {
            tracing::warn!(%topic, "a topic that the route's pattern matched has been deleted");
        }
        for ((topic, partition), progress) in self.progress.extract_if(.., |(topic, _), _| is_deleted(topic)) {
            if progress.stable_offset > progress.commit.offset {
                self.deletion_gaps.push(OffsetGap {
                    partition: format!("{topic}[{partition}]"),
                    expected_offset: progress.commit.offset,
                    resumed_offset: progress.stable_offset,
                    cause: GapCause::TopicDeleted,
                });
            }
        }
        for topic in self.metadata.topics.keys() {
            if !previous.topics.contains_key(topic) && !self.selector.has_name(topic) {
                tracing::info!(%topic, "the route's pattern matches a topic");
            }
        }
        Ok(())
    }

    /// Returns the address of the leader of `key`.
    fn find_leader(&self, (topic, partition): &PartitionKey) -> Option<Arc<str>> {
        self.metadata.topics.get(topic)?.leaders.get(usize::try_from(*partition).ok()?)?.clone()
    }

    fn count_partitions(&self) -> PartitionCounts {
        self.metadata.topics.iter().map(|(topic, metadata)| (topic.clone(), metadata.leaders.len() as u32)).collect()
    }

    /// Returns the assigned partitions.
    async fn join_group(&mut self) -> Result<BTreeSet<PartitionKey>> {
        self.heartbeat = None;
        self.refresh_metadata().await?;
        // A member that can read no topic must not start a rebalance.
        if let Some(error) = self.metadata.errors.values().next().filter(|_| self.metadata.topics.is_empty()) {
            bail!("{error}");
        }
        self.rebalance().await
    }

    /// Joins the group and leaves it, which restarts the retention period of its commits. It starts no session, whose
    /// first commit would replace the id of a re-created topic before the gap has been reported.
    pub async fn renew_commits(&mut self) -> Result<()> {
        self.join_group().await?;
        self.coordinator.lock().await.leave_group().await?;
        Ok(())
    }

    pub async fn join(&mut self) -> Result<Session> {
        let assigned = self.join_group().await?;
        self.progress.retain(|key, _| assigned.contains(key) || self.metadata.errors.contains_key(&*key.0));
        let topic_errors = TopicErrors::default();
        topic_errors.replace_all(self.metadata.errors.clone());
        let mut partitions = Vec::new();
        for key in assigned {
            if self.find_leader(&key).is_some() {
                partitions.push(key);
            } else if self.metadata.topics.contains_key(&key.0) {
                topic_errors.set(&key.0, Some(format!("{}[{}] has no leader", key.0, key.1)));
            }
        }
        let positions = self.resolve_positions(&partitions).await?;
        self.partitions = positions.iter().map(|position| (position.get_key(), position.state.clone())).collect();
        let session = self.start_session(positions, topic_errors);
        self.heartbeat = Some(HeartbeatTask::spawn(self.coordinator.clone(), self.partitions.clone(), &session));
        Ok(session)
    }

    /// Joins the group until it has an assignment for the current partitions of its topics.
    async fn rebalance(&mut self) -> Result<BTreeSet<PartitionKey>> {
        loop {
            let counts = self.count_partitions();
            let assigned = match self.request_assignment(&counts).await {
                Err(error) if error.requires_rejoin() => continue,
                result => result?,
            };
            // `keep_alive` compares against this metadata, so it detects any later change.
            self.refresh_metadata().await?;
            if self.count_partitions() == counts {
                return Ok(assigned);
            }
        }
    }

    async fn request_assignment(&self, counts: &PartitionCounts) -> Result<BTreeSet<PartitionKey>, CoordinatorError> {
        let subscription = encode_subscription(counts)?;
        let mut coordinator = self.coordinator.lock().await;
        let members = coordinator.join_group(subscription).await?;
        let assignments = build_assignments(members, counts, &self.group)?;
        coordinator.sync_group(assignments).await
    }

    fn start_session(&mut self, positions: Vec<Position>, topic_errors: TopicErrors) -> Session {
        let start_offsets = Vec::from_iter(positions.iter().map(|position| position.next_offset));
        let topics = BTreeSet::from_iter(positions.iter().map(|position| position.topic.clone()));
        let mut by_leader = BTreeMap::<Arc<str>, Vec<Position>>::new();
        for position in positions {
            by_leader.entry(self.find_leader(&position.get_key()).unwrap_or_default()).or_default().push(position);
        }
        let fetchers = Vec::from_iter(by_leader.into_iter().map(|(address, positions)| {
            let route = RouteState::new(self.client.get_idle_poller(&address), topic_errors.clone());
            LeaderFetcher::new(self.client.fetch_pool.clone(), &address, positions, FetchLimits::default(), Some(route))
        }));
        let mut session = Session::new(&start_offsets, fetchers, run_fetcher);
        session.topic_errors = topic_errors;
        session.checkpoint_entries = topics.iter().map(|topic| self.build_checkpoint_entry(topic)).collect();
        session.checkpoint_entries.retain(|(prefix, value)| self.checkpoint.get(prefix) != Some(value.as_str()));
        session.add_gaps(std::mem::take(&mut self.deletion_gaps));
        session
    }

    /// Returns when the group rebalances, or the selected topics or their ids, partitions or leaders change.
    pub async fn keep_alive(&mut self) -> Result<()> {
        let mut status = self.heartbeat.as_ref().context("the member has no session")?.subscribe();
        tokio::select! {
            result = status.wait_for_termination() => result,
            () = self.client.metadata.wait_for_change(&self.selector, &self.metadata) => Ok(()),
        }
    }

    pub async fn end_session(&mut self, mut session: Session, is_leaving: bool) {
        self.deletion_gaps.extend(session.take_unfetched_gaps());
        let watermarks = session.watermarks.clone();
        drop(session);
        // Let a commit in flight complete, or the broker could apply it after the final one.
        let shared_coordinator = self.coordinator.clone();
        let idle_coordinator = timeout(SHUTDOWN_REQUEST_TIMEOUT, shared_coordinator.lock()).await;
        self.heartbeat = None;
        let mut coordinator = match idle_coordinator {
            Ok(coordinator) => coordinator,
            Err(_) => shared_coordinator.lock().await,
        };
        for ((key, state), watermark) in self.partitions.iter().zip(watermarks.lock().iter()) {
            let stored_offset = coordinator.stored_offsets.get(key).copied();
            self.progress.insert(key.clone(), state.capture_progress(watermark, stored_offset));
        }
        let commits = collect_commits(&self.partitions, &watermarks);
        if let Ok(Ok(())) = timeout(FINAL_COMMIT_TIMEOUT, send_final_commit(&mut coordinator, commits)).await {
            for (partition, progress) in &mut self.progress {
                progress.stored_offset = coordinator.stored_offsets.get(partition).copied().or(progress.stored_offset);
            }
        }
        if is_leaving {
            timeout(SHUTDOWN_REQUEST_TIMEOUT, coordinator.leave_group()).await.ok();
        }
    }
}

/// Commits until the coordinator accepts or definitively rejects it.
async fn send_final_commit(coordinator: &mut Coordinator, commits: Commits) -> Result<(), CoordinatorError> {
    loop {
        let result = match coordinator.is_member() {
            true => coordinator.commit_offsets(&commits).await.map(drop),
            false => commit_as_non_member(coordinator, commits.clone()).await,
        };
        match result {
            Err(error) if error.is_retriable() => sleep(FINAL_COMMIT_BACKOFF).await,
            Err(error) if error.requires_rejoin() && !coordinator.is_member() => {
                return commit_as_non_member(coordinator, commits).await;
            }
            result => return result,
        }
    }
}

/// Commits after an eviction, which succeeds if the group is empty. Skips partitions that another client has moved.
async fn commit_as_non_member(coordinator: &mut Coordinator, mut commits: Commits) -> Result<(), CoordinatorError> {
    let partitions = Vec::from_iter(commits.keys().cloned());
    let stored = coordinator.fetch_commits(&partitions).await?;
    commits.retain(|partition, _| {
        stored.get(partition).map(|commit| &commit.offset) == coordinator.stored_offsets.get(partition)
    });
    coordinator.commit_offsets(&commits).await.map(drop)
}
