//! The settings and connections of a route's subscription, which outlive its sessions.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::Result;
use foldhash::HashSet;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{
    amqp::Connector, channel::Channel, connection_pool::ConnectionPool, frames::ReadBudget, limits::ConsumerLimits,
    prefetch::Prefetch, queue_listing::QueueListing,
};
use crate::{Settings, consumer::TopicSelector};

const MAX_CONCURRENT_LOOKUPS: usize = 8;

pub struct SubscriptionContext {
    pub settings: Settings,
    pub connector: Connector,
    pub selector: TopicSelector,
    /// Applies to the names in `selector`, and not to the matches of its patterns.
    pub declares_queues: bool,
    /// Exchanges and their routing keys.
    pub bindings: Vec<(String, Vec<String>)>,
    pub prefetch: Mutex<Prefetch>,
    pub budget: Arc<ReadBudget>,
    /// The connections that only this route uses.
    pub route_pool: ConnectionPool,
    /// The connections of the cluster's idle routes. They have no read budget, so a route with several queues, whose
    /// deliveries would add up, does not use them.
    shared_pool: Option<Arc<ConnectionPool>>,
    /// Queues whose request timed out or closed a connection, as a quorum queue without a majority does. Each gets a
    /// connection of its own until its consumer has started, so that its attempts interrupt no other consumer.
    pub isolated_queues: Mutex<HashSet<String>>,
    listing: Option<Arc<QueueListing>>,
    lookup_permits: Semaphore,
}

impl SubscriptionContext {
    pub fn new(
        settings: &Settings,
        selector: TopicSelector,
        declares_queues: bool,
        bindings: Vec<(String, Vec<String>)>,
    ) -> Result<Self> {
        let connector = Connector::new(settings)?;
        let budget = Arc::<ReadBudget>::default();
        let get_shared_pool = |_| settings.shared.get_or_create(|| Ok(ConnectionPool::new(connector.clone(), None)));
        let get_listing = || settings.shared.get_or_create(|| QueueListing::new(settings, &connector.amqp.vhost));
        Ok(Self {
            settings: settings.clone(),
            shared_pool: selector.as_single_name().map(get_shared_pool).transpose()?,
            listing: selector.has_wildcard().then(get_listing).transpose()?,
            route_pool: ConnectionPool::new(connector.clone(), Some(budget.clone())),
            connector,
            selector,
            declares_queues,
            bindings,
            prefetch: Mutex::default(),
            budget,
            isolated_queues: Mutex::default(),
            lookup_permits: Semaphore::new(MAX_CONCURRENT_LOOKUPS),
        })
    }

    pub fn vhost(&self) -> &str {
        &self.connector.amqp.vhost
    }

    pub fn has_shared_pool(&self) -> bool {
        self.shared_pool.is_some()
    }

    pub fn is_isolated(&self, queue: &str) -> bool {
        self.isolated_queues.lock().contains(queue)
    }

    pub async fn open_channel(&self, queue: &str, prefers_shared_pool: bool) -> Result<Channel> {
        if self.is_isolated(queue) {
            return self.connector.connect_with_budget(Some(self.budget.clone())).await;
        }
        let shared_pool = self.shared_pool.as_deref().filter(|_| prefers_shared_pool);
        shared_pool.unwrap_or(&self.route_pool).open_channel().await
    }

    pub async fn fetch_limits(&self, queue: &str) -> ConsumerLimits {
        let _permit = self.lookup_permits.acquire().await;
        ConsumerLimits::fetch(&self.settings, self.vhost(), queue).await
    }

    /// Returns no queue if the selector has no pattern.
    pub async fn list_readable_queues(&self) -> Result<Arc<[String]>> {
        match &self.listing {
            Some(listing) => listing.list_readable_queues().await,
            None => Ok(Arc::default()),
        }
    }

    /// Returns the selector's names, and its matches among `listed_names`.
    pub fn select_queues<'a>(&self, listed_names: impl IntoIterator<Item = &'a str>) -> BTreeSet<String> {
        let matches = listed_names.into_iter().filter(|name| self.selector.matches(name)).map(str::to_owned);
        matches.chain(self.selector.iter_names().map(str::to_owned)).collect()
    }
}
