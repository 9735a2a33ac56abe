//! Describes the topics that any route of a cluster selects, with one request for all of them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use anyhow::{Result, anyhow};
use kafka_protocol::messages::{MetadataResponse, TopicName};
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep},
};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use crate::{
    consumer::TopicSelector,
    kafka::{
        cluster::{Cluster, to_topic_name},
        codes,
    },
};

const REFRESH_INTERVAL: Duration = Duration::from_secs(3);
/// Only a request for all metadata lists the topic names, so a larger cluster is listed less often.
const LISTING_INTERVAL_PER_PARTITION: Duration = Duration::from_millis(1);
const MAX_LISTING_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq)]
pub struct TopicMetadata {
    /// Nil if the broker has no topic ids.
    pub topic_id: Uuid,
    /// The address of each partition's leader, if it has one.
    pub leaders: Vec<Option<Arc<str>>>,
}

#[derive(Default, PartialEq)]
pub struct ClusterMetadata {
    cluster_id: String,
    /// Addresses by node id.
    pub brokers: BTreeMap<i32, Arc<str>>,
    /// The address of the broker that returned this metadata.
    pub source_address: String,
    /// The error is an error code.
    topics: BTreeMap<Arc<str>, Result<TopicMetadata, i16>>,
}

/// The part of `ClusterMetadata` that one route selects.
#[derive(Default, PartialEq)]
pub struct SelectedTopics {
    pub cluster_id: String,
    pub topics: BTreeMap<Arc<str>, TopicMetadata>,
    /// Why each of the other selected topics cannot be read.
    pub errors: BTreeMap<String, String>,
}

impl ClusterMetadata {
    fn new(cluster: &Cluster, response: MetadataResponse) -> Self {
        let brokers = BTreeMap::from_iter(
            cluster.brokers.iter().map(|(node_id, address)| (*node_id, Arc::<str>::from(&**address))),
        );
        let mut topics = BTreeMap::new();
        for mut topic in response.topics {
            let Some(name) = &topic.name else { continue };
            topic.partitions.sort_unstable_by_key(|partition| partition.partition_index);
            let leaders =
                Vec::from_iter(topic.partitions.iter().map(|partition| brokers.get(&partition.leader_id.0).cloned()));
            let metadata = match leaders.is_empty() {
                true => Err(topic.error_code),
                false => Ok(TopicMetadata { topic_id: topic.topic_id, leaders }),
            };
            topics.insert(Arc::<str>::from(name.as_str()), metadata);
        }
        Self {
            cluster_id: response.cluster_id.unwrap_or_default().to_string(),
            brokers,
            source_address: cluster.metadata_broker().unwrap_or_default().to_owned(),
            topics,
        }
    }

    pub fn select_topics(&self, selector: &TopicSelector) -> SelectedTopics {
        let mut selected = SelectedTopics { cluster_id: self.cluster_id.clone(), ..SelectedTopics::default() };
        for (name, metadata) in self.topics.iter().filter(|(name, _)| selector.matches(name)) {
            let error = match metadata {
                Ok(metadata) => {
                    selected.topics.insert(name.clone(), metadata.clone());
                    continue;
                }
                Err(codes::UNKNOWN_TOPIC) if !selector.has_name(name) => continue,
                Err(codes::UNKNOWN_TOPIC) => format!("topic {name} does not exist; create it"),
                Err(code) => format!("topic {name}: {}", codes::describe_error(*code)),
            };
            selected.errors.insert(name.to_string(), error);
        }
        selected
    }
}

struct RefreshResult {
    started_at: Instant,
    has_listing: bool,
    error: Option<String>,
}

struct RefreshState {
    cluster: Cluster,
    last_result: Option<RefreshResult>,
    next_listing_at: Instant,
}

impl RefreshState {
    /// Describes the topics `names`, or else all topics.
    async fn fetch_metadata(&mut self, names: Option<Vec<TopicName>>) -> Result<MetadataResponse> {
        self.cluster.take_metadata_stale();
        match self.cluster.fetch_optional_metadata(names.clone()).await {
            // The idle connection had been closed.
            Err(_) if self.cluster.take_metadata_stale() => self.cluster.fetch_optional_metadata(names).await,
            response => response,
        }
    }
}

pub struct MetadataWatcher {
    selectors: parking_lot::Mutex<Vec<Weak<TopicSelector>>>,
    state: Mutex<RefreshState>,
    latest: watch::Sender<Arc<ClusterMetadata>>,
    refresh_task: OnceLock<AbortOnDropHandle<()>>,
}

impl MetadataWatcher {
    pub fn new(cluster: Cluster) -> Self {
        Self {
            selectors: parking_lot::Mutex::default(),
            state: Mutex::new(RefreshState { cluster, last_result: None, next_listing_at: Instant::now() }),
            latest: watch::Sender::new(Arc::default()),
            refresh_task: OnceLock::new(),
        }
    }

    /// The topics of `selector` are described for as long as the caller holds it.
    pub fn register_selector(&self, selector: &Arc<TopicSelector>) {
        self.selectors.lock().push(Arc::downgrade(selector));
    }

    pub fn count_selectors(&self) -> usize {
        self.selectors.lock().len()
    }

    fn list_selectors(&self) -> Vec<Arc<TopicSelector>> {
        let mut selectors = self.selectors.lock();
        selectors.retain(|selector| selector.strong_count() > 0);
        selectors.iter().filter_map(Weak::upgrade).collect()
    }

    /// Returns metadata that was requested after this call began. Concurrent calls share their requests. Only
    /// `needs_listing` finds the new matches of wildcards.
    pub async fn refresh(&self, needs_listing: bool) -> Result<Arc<ClusterMetadata>> {
        let requested_at = Instant::now();
        let mut state = self.state.lock().await;
        let is_reusable = state.last_result.as_ref().is_some_and(|result| {
            // A listing that fails does not affect the routes that name their topics.
            let is_sufficient = result.has_listing == needs_listing || (result.has_listing && result.error.is_none());
            result.started_at > requested_at && is_sufficient
        });
        if !is_reusable {
            let started_at = Instant::now();
            let error = self.update_latest(&mut state, needs_listing).await.err().map(|error| format!("{error:#}"));
            state.last_result = Some(RefreshResult { started_at, has_listing: needs_listing, error });
        }
        match state.last_result.as_ref().and_then(|result| result.error.as_ref()) {
            Some(error) => Err(anyhow!("{error}")),
            None => Ok(self.latest.borrow().clone()),
        }
    }

    /// A listing omits the topics that the account may not describe. So a known match is requested by name until the
    /// broker reports it as deleted.
    fn list_names(&self, listing: Option<MetadataResponse>) -> Vec<TopicName> {
        let selectors = self.list_selectors();
        let wildcards = Vec::from_iter(selectors.iter().filter(|selector| selector.has_wildcard()));
        let latest = self.latest.borrow().clone();
        let known = latest.topics.iter().filter(|(_, metadata)| !matches!(metadata, Err(codes::UNKNOWN_TOPIC)));
        let listed = listing.iter().flat_map(|listing| &listing.topics).filter(|topic| !topic.is_internal);
        let listed = listed.filter_map(|topic| Some(topic.name.as_ref()?.as_str()));
        let candidates = known.map(|(name, _)| &**name).chain(listed);
        let mut names =
            BTreeSet::from_iter(candidates.filter(|name| wildcards.iter().any(|selector| selector.matches(name))));
        names.extend(selectors.iter().flat_map(|selector| selector.iter_names()));
        Vec::from_iter(names.into_iter().map(to_topic_name))
    }

    async fn update_latest(&self, state: &mut RefreshState, needs_listing: bool) -> Result<()> {
        let mut listing = None;
        if needs_listing {
            let result = state.fetch_metadata(None).await;
            let interval = result.as_ref().map_or(REFRESH_INTERVAL * 2, get_listing_interval);
            state.next_listing_at = Instant::now() + interval;
            listing = Some(result?);
        }
        let names = self.list_names(listing);
        let response = state.fetch_metadata(Some(names)).await?;
        let metadata = ClusterMetadata::new(&state.cluster, response);
        self.latest.send_if_modified(|latest| {
            let is_modified = **latest != metadata;
            if is_modified {
                *latest = Arc::new(metadata);
            }
            is_modified
        });
        Ok(())
    }

    /// Returns once the topics of `selector` differ from `current`.
    pub async fn wait_for_change(self: &Arc<Self>, selector: &TopicSelector, current: &SelectedTopics) {
        self.refresh_task
            .get_or_init(|| AbortOnDropHandle::new(tokio::spawn(refresh_periodically(Arc::downgrade(self)))));
        let mut receiver = self.latest.subscribe();
        loop {
            let latest = receiver.borrow_and_update().clone();
            if latest.select_topics(selector) != *current {
                return;
            }
            drop(latest);
            receiver.changed().await.ok();
        }
    }
}

fn get_listing_interval(listing: &MetadataResponse) -> Duration {
    let partition_count = listing.topics.iter().map(|topic| topic.partitions.len() as u32).sum();
    LISTING_INTERVAL_PER_PARTITION.saturating_mul(partition_count).min(MAX_LISTING_INTERVAL)
}

/// An outage fails the fetches and the heartbeats too, which report it. Only a listing can fail alone, as by a timeout
/// on a large cluster, so the first of its consecutive errors is logged.
async fn refresh_periodically(watcher: Weak<MetadataWatcher>) {
    let mut is_listing_failing = false;
    loop {
        sleep(REFRESH_INTERVAL).await;
        let Some(watcher) = watcher.upgrade() else { return };
        let is_listing_due = watcher.state.lock().await.next_listing_at <= Instant::now();
        let has_wildcard = watcher.list_selectors().iter().any(|selector| selector.has_wildcard());
        let needs_listing = is_listing_due && has_wildcard;
        let error = watcher.refresh(needs_listing).await.err();
        if needs_listing {
            let was_failing = std::mem::replace(&mut is_listing_failing, error.is_some());
            if let Some(error) = error.filter(|_| !was_failing) {
                tracing::warn!(%error, "listing Kafka's topics failed, so route patterns find no new topics");
            }
        }
    }
}
