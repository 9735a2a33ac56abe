//! Starts and ends a session.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Result, bail};
use futures::future::join_all;
use mqwarden_core::gap::{GapCause, OffsetGap};
use mqwarden_rocketmq::{admin::Queue, consume::Consumer};
use tokio::{sync::Semaphore, time::Instant};

use super::{
    Member,
    assignment::{QueueAddresses, group_queues_by_broker},
    renewal::{RENEW_INTERVAL, Schedule},
    requests::{Commit, LockResult},
};
use crate::{
    consumer::offsets::Session,
    rocketmq::pull::{self, MAX_BUFFERED_QUEUE_COUNT, QueueReader, format_queue_name},
};

/// Above this count, the member forgets its position in the queues that it does not read.
const MAX_PROGRESS_COUNT: usize = 20_000;

impl Member {
    pub async fn join(&mut self) -> Result<Session> {
        self.topics.refresh(self.registration.pool.servers()).await?;
        let assignment = self.compute_assignment().await?;
        let mut errors = self.collect_topic_errors();
        if self.topics.queues.keys().all(|topic| errors.contains_key(topic))
            && let Some((_, error)) = errors.pop_first()
        {
            bail!(error);
        }
        self.renewed_at = Instant::now();
        let LockResult { locked, mut errors } = self.lock_queues(&assignment).await;
        if let Some((_, error)) = errors.pop_first().filter(|_| locked.is_empty()) {
            return Err(error);
        }
        let start_offsets = self.read_start_offsets(&locked).await?;
        self.session_queues = locked;
        self.last_commits.clear();
        self.renew_error = None;
        self.schedule = Schedule::new(Instant::now());
        Ok(self.start_session(&start_offsets))
    }

    async fn read_start_offsets(&mut self, queues: &QueueAddresses) -> Result<Vec<i64>> {
        let commits = self.registration.read_commits(queues).await?;
        let mut offsets = BTreeMap::<Queue, i64>::new();
        let mut uncommitted = QueueAddresses::new();
        for (queue, address) in queues {
            match self.progress.entry(queue.clone()).or_default().choose_start_offset(commits.get(queue).copied()) {
                Some(offset) => offsets.extend([(queue.clone(), offset)]),
                None => uncommitted.extend([(queue.clone(), address.clone())]),
            }
        }
        let bounds = self.registration.read_bounds(&uncommitted).await?;
        offsets.extend(uncommitted.into_keys().zip(bounds.iter().map(|bounds| bounds.min_offset)));
        offsets.iter().for_each(|(queue, offset)| self.progress[queue].position.lock().commits.record(*offset));
        Ok(offsets.into_values().collect())
    }

    /// Returns the unread offsets of the deleted topics in the previous session's queues.
    fn take_deletion_gaps(&mut self) -> Vec<OffsetGap> {
        let deleted_topics = std::mem::take(&mut self.topics.deleted);
        let mut gaps = std::mem::take(&mut self.unfetched_gaps);
        for (queue, progress) in &self.progress {
            let mut position = progress.position.lock();
            // The end offset of a queue that has moved to another member would become outdated.
            if !self.session_queues.contains_key(queue)
                && let Some(resumed_offset) = position.end_offset.take()
                && let Some(expected_offset) = position.commits.get_resume_offset(None)
                && expected_offset < resumed_offset
                && deleted_topics.contains(&queue.topic)
            {
                let partition = format_queue_name(&queue.topic, &queue.broker, queue.id);
                gaps.push(OffsetGap { partition, expected_offset, resumed_offset, cause: GapCause::TopicDeleted });
            }
        }
        gaps
    }

    fn build_readers(&self, start_offsets: &[i64]) -> Vec<QueueReader> {
        let mut permits = BTreeMap::<&str, Arc<Semaphore>>::new();
        let mut consumers = BTreeMap::<&str, Arc<Consumer>>::new();
        let readers = self.session_queues.iter().enumerate().map(|(index, (queue, address))| {
            let build_consumer = || Arc::new(self.registration.client.build_consumer(&queue.topic));
            let build_permits = || Arc::new(Semaphore::new(MAX_BUFFERED_QUEUE_COUNT));
            QueueReader {
                servers: self.registration.pool.servers().clone(),
                consumer: consumers.entry(queue.topic.as_str()).or_insert_with(build_consumer).clone(),
                queue: pull::Queue { broker: queue.broker.clone(), id: queue.id, address: address.clone() },
                progress: self.progress[queue].clone(),
                buffer_permits: permits.entry(queue.broker.as_str()).or_insert_with(build_permits).clone(),
                partition_index: index,
                next_offset: start_offsets[index],
                end_offset: i64::MAX,
                adds_failure_headers: false,
            }
        });
        readers.collect()
    }

    fn start_session(&mut self, start_offsets: &[i64]) -> Session {
        let gaps = self.take_deletion_gaps();
        if self.progress.len() > MAX_PROGRESS_COUNT {
            self.progress.retain(|queue, _| self.session_queues.contains_key(queue));
        }
        let mut session = Session::new(start_offsets, self.build_readers(start_offsets), QueueReader::run);
        session.add_gaps(gaps);
        session.topic_errors.replace_all(self.collect_topic_errors());
        let mut prefixes =
            Vec::from_iter(self.session_queues.keys().map(|queue| self.format_checkpoint_prefix(&queue.topic)));
        prefixes.dedup();
        prefixes.retain(|prefix| self.stored_checkpoint.get(prefix).is_none());
        let now = jiff::Timestamp::now().as_millisecond().to_string();
        session.checkpoint_entries = Vec::from_iter(prefixes.into_iter().map(|prefix| (prefix, now.clone())));

        let queues = self.session_queues.keys().map(|queue| (queue.clone(), self.progress[queue].clone()));
        let mut view = self.handler.view.lock();
        view.queues = queues.collect();
        view.watermarks = session.watermarks.clone();
        session
    }

    /// Returns the offset to commit for each of the session's queues, and records it in the queue's history.
    pub(super) fn collect_offsets(&self, session: &Session) -> Vec<i64> {
        let view = self.handler.view.lock();
        // Read first: a seek that completes in between has already moved its watermark.
        let pending_offsets = Vec::from_iter(view.queues.iter().map(|(_, progress)| progress.get_pending_offset()));
        let offsets = pending_offsets.into_iter().zip(session.get_commit_offsets());
        let offsets = Vec::from_iter(offsets.map(|(pending, offset)| pending.unwrap_or(offset)));
        for ((_, progress), offset) in view.queues.iter().zip(&offsets) {
            progress.position.lock().commits.record(*offset);
        }
        offsets
    }

    /// Pairs `offsets` with the session's queues, and omits those that equal `last_commits`.
    pub(super) fn list_changed_commits(&self, offsets: &[i64]) -> Vec<Commit> {
        let entries = self.session_queues.iter().zip(offsets).enumerate();
        let changed = entries.filter(|(index, (_, offset))| self.last_commits.get(*index) != Some(*offset));
        changed
            .map(|(_, ((queue, address), offset))| Commit {
                queue: queue.clone(),
                address: address.clone(),
                offset: *offset,
            })
            .collect()
    }

    /// Commits and unlocks `queues`, which are on one broker. Unless `is_owner`, a queue's offset is committed only if
    /// no other member has committed since this one.
    async fn release_queues(&self, address: &str, queues: &[&Queue], commits: &[Commit], is_owner: bool) -> Result<()> {
        let broker_offsets = if is_owner {
            vec![None; queues.len()]
        } else {
            self.registration.read_commits_on_broker(address, queues).await?
        };
        let broker_offsets = BTreeMap::from_iter(queues.iter().copied().zip(broker_offsets));
        let mut valid_commits = commits.to_vec();
        valid_commits.retain(|commit| {
            let position = self.progress[&commit.queue].position.lock();
            broker_offsets
                .get(&commit.queue)
                .is_some_and(|offset| position.commits.get_resume_offset(*offset).is_some())
        });
        let commit_result = self.registration.send_commits(&valid_commits).await;
        self.registration.unlock_on_broker(address, queues).await?;
        commit_result
    }

    /// Commits and unlocks the session's queues. The next `join` restores a commit that fails here. The membership
    /// itself ends when the member is dropped.
    pub async fn end_session(&mut self, mut session: Session) {
        self.unfetched_gaps.extend(session.take_unfetched_gaps());
        let offsets = self.collect_offsets(&session);
        drop(session);
        self.last_commits.clear();
        let commits = self.list_changed_commits(&offsets);
        self.session_queues.clear();
        self.handler.view.lock().queues.clear();
        let is_owner = self.renew_error.is_none() && self.renewed_at.elapsed() < RENEW_INTERVAL * 2;
        let mut locked = std::mem::take(&mut self.locked_queues);
        // A denied topic would fail the request for all queues of its broker.
        locked.retain(|queue, _| !self.denied_topics.contains_key(&queue.topic));
        let by_broker = group_queues_by_broker(&locked);
        let releases = Vec::from_iter(
            by_broker.iter().map(|(address, queues)| self.release_queues(address, queues, &commits, is_owner)),
        );
        join_all(releases).await;
    }
}
