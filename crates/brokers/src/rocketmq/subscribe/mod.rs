//! A member of a clustering group, which reads only queues that it has locked.
//!
//! A session outlasts a broker's restart or a lost connection, so that nothing in flight is read again. It ends when
//! its queues change, or when their locks could not be renewed for `MAX_LOCK_AGE`.

mod assignment;
mod broker_requests;
mod registration;
mod renewal;
mod requests;
mod session;
mod shared;
mod start;
mod topic_list;
mod topics;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use futures::future::join_all;
use mqwarden_core::gap::OffsetGap;
use mqwarden_rocketmq::{Command, RequestHandler, admin::Queue, membership::GroupClient};
use tokio::time::Instant;

pub(super) use self::assignment::is_route_client_id;
use self::{
    assignment::{QueueAddresses, assign_queues, build_client_id},
    broker_requests::BrokerRequestHandler,
    registration::Registration,
    renewal::Schedule,
    requests::LockResult,
    shared::PoolLease,
    topics::SelectedTopics,
};
use super::progress::Progress;
use crate::{
    Settings,
    consumer::{Checkpoint, StartOffset, TopicSelector},
};

/// A restarted broker has no members and no locks. For this long, absent members keep their queues.
const REJOIN_GRACE_PERIOD: Duration = Duration::from_secs(10);

pub struct Member {
    registration: Registration,
    handler: Arc<BrokerRequestHandler>,
    topics: SelectedTopics,
    start: StartOffset,
    stored_checkpoint: Checkpoint,
    progress: BTreeMap<Queue, Arc<Progress>>,
    /// The gaps of deleted topics that the previous session ended without reporting.
    unfetched_gaps: Vec<OffsetGap>,

    /// The errors of the last heartbeats, by topic.
    denied_topics: BTreeMap<String, String>,
    /// The errors of the last heartbeats, by address.
    broker_errors: BTreeMap<String, String>,
    /// The brokers that have failed a request since their last successful heartbeat.
    unreachable_addresses: BTreeSet<String>,
    last_members: BTreeSet<String>,
    grace_deadline: Instant,

    /// In the order of the session's partitions.
    session_queues: QueueAddresses,
    /// Includes queues that were locked for the next session.
    locked_queues: QueueAddresses,
    /// For each of `session_queues`, the offset that its broker has confirmed. Empty if all must be committed.
    last_commits: Vec<i64>,
    schedule: Schedule,
    /// When the session's locks and commits were last all renewed.
    renewed_at: Instant,
    renew_error: Option<anyhow::Error>,
}

impl Member {
    pub fn new(
        settings: &Settings,
        selector: TopicSelector,
        group: String,
        start: StartOffset,
        instance_id: &str,
        tags: &[String],
    ) -> Result<Self> {
        let client = Arc::new(GroupClient {
            client_id: build_client_id(instance_id, &selector),
            group,
            tags: tags.to_vec(),
            version: jiff::Timestamp::now().as_millisecond(),
        });
        let handler = Arc::<BrokerRequestHandler>::default();
        let handle_request: RequestHandler = {
            let handler = handler.clone();
            let client = client.clone();
            Arc::new(move |request: &Command| handler.handle_request(request, &client))
        };
        let pool = PoolLease::acquire(settings, &client.group, handle_request)?;
        let now = Instant::now();
        Ok(Self {
            registration: Registration::new(client, pool),
            handler,
            topics: SelectedTopics::new(settings, selector)?,
            start,
            stored_checkpoint: Checkpoint::default(),
            progress: BTreeMap::new(),
            unfetched_gaps: Vec::new(),
            denied_topics: BTreeMap::new(),
            broker_errors: BTreeMap::new(),
            unreachable_addresses: BTreeSet::new(),
            last_members: BTreeSet::new(),
            grace_deadline: now,
            session_queues: QueueAddresses::new(),
            locked_queues: QueueAddresses::new(),
            last_commits: Vec::new(),
            schedule: Schedule::new(now),
            renewed_at: now,
            renew_error: None,
        })
    }

    /// Fails if a topic that is selected by name cannot be read. Returns warnings about the wildcards.
    pub async fn check_topics(&mut self) -> Result<Vec<String>> {
        let servers = self.registration.pool.servers();
        let existing = self.topics.list_existing(servers).await?;
        self.topics.look_up_queues(servers, &existing).await?;
        let SelectedTopics { selector, errors, .. } = &self.topics;
        if let Some(error) = selector.iter_names().find_map(|topic| errors.get(topic)) {
            bail!("{error}");
        }
        let mut warnings = selector.list_unmatched_warnings(&Vec::from_iter(existing.iter().map(String::as_str)));
        warnings.extend(errors.values().cloned());
        Ok(warnings)
    }

    /// Joins the group on the brokers of all topics, and returns its members. Fails if no broker responds.
    async fn send_heartbeats(&mut self) -> Result<Vec<String>> {
        let topics = Vec::from_iter(self.topics.queues.keys().cloned());
        let addresses = BTreeSet::from_iter(self.topics.queues.values().flat_map(|queues| queues.values()));
        let addresses = BTreeSet::from_iter(addresses.into_iter().cloned());
        self.registration.leave_other_brokers(&addresses).await;
        let requests =
            Vec::from_iter(addresses.iter().map(|address| self.registration.send_heartbeat(address, &topics)));
        let responses = join_all(requests).await;

        self.denied_topics.clear();
        self.broker_errors.clear();
        let mut members = Vec::new();
        for (address, response) in addresses.iter().zip(responses) {
            match response {
                Ok(response) => {
                    if self.unreachable_addresses.remove(address) {
                        self.grace_deadline = Instant::now() + REJOIN_GRACE_PERIOD;
                    }
                    self.denied_topics.extend(response.denied_topics);
                    if members.is_empty() {
                        members = response.members;
                    }
                }
                Err(error) => {
                    self.unreachable_addresses.insert(address.clone());
                    self.broker_errors.insert(address.clone(), format!("{error:#}"));
                }
            }
        }
        let mut allowed_topics = topics;
        allowed_topics.retain(|topic| !self.denied_topics.contains_key(topic));
        self.handler.view.lock().topics = allowed_topics;
        match self.broker_errors.values().next() {
            Some(error) if self.broker_errors.len() == addresses.len() => bail!("{error}"),
            _ => Ok(members),
        }
    }

    /// Sends heartbeats, and returns this member's assigned queues on the brokers that responded.
    async fn compute_assignment(&mut self) -> Result<QueueAddresses> {
        let members = self.send_heartbeats().await?;
        if members.is_empty() {
            return Ok(QueueAddresses::new());
        }
        if Instant::now() >= self.grace_deadline {
            self.last_members.clear();
        }
        self.last_members.extend(members);
        let GroupClient { client_id, group, .. } = &*self.registration.client;
        let topics = self.topics.queues.iter().map(|(topic, queues)| (topic.as_str(), queues));
        let topics = topics.filter(|(topic, _)| !self.denied_topics.contains_key(*topic));
        let is_single_topic = self.topics.selector.as_single_name().is_some();
        let mut assignment = assign_queues(topics, &self.last_members, client_id, is_single_topic)
            .with_context(|| format!("the broker does not list client {client_id} in group {group}"))?;
        assignment.retain(|_, address| !self.broker_errors.contains_key(address.as_str()));
        Ok(assignment)
    }

    /// Returns why a selected topic cannot be read, by topic.
    fn collect_topic_errors(&self) -> BTreeMap<String, String> {
        let mut errors = self.topics.errors.clone();
        errors.extend(self.denied_topics.clone());
        for (topic, queues) in &self.topics.queues {
            let is_unreachable = queues.values().all(|address| self.broker_errors.contains_key(address));
            if let Some(address) = queues.values().next().filter(|_| is_unreachable) {
                errors.insert(topic.clone(), format!("topic {topic}: {}", self.broker_errors[address]));
            }
        }
        errors
    }

    /// Takes the locks of `queues`, which `end_session` releases.
    async fn lock_queues(&mut self, queues: &QueueAddresses) -> LockResult {
        let result = self.registration.lock_queues(queues).await;
        self.locked_queues.extend(result.locked.clone());
        result
    }
}
