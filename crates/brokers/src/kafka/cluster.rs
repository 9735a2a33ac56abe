//! The broker addresses of a cluster, and a pool of connections to them.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::{Context, Result, anyhow, bail};
use futures::{
    FutureExt,
    future::{BoxFuture, select_ok},
};
use kafka_protocol::messages::{MetadataRequest, MetadataResponse, TopicName, metadata_request::MetadataRequestTopic};

use super::connection::{Connection, ConnectionPool};
use crate::{Broker, Settings};

pub struct Cluster {
    bootstrap: Vec<String>,
    pool: Arc<ConnectionPool>,
    /// Addresses by node id.
    pub brokers: BTreeMap<i32, String>,
    /// The address of the broker that served the last metadata request.
    metadata_broker: Option<String>,
    /// Set after a failure that a retry with new metadata and connections may resolve.
    is_metadata_stale: AtomicBool,
}

/// A connection from the pool. If it is dropped without `release`, it is closed, since a response may be half read.
pub struct PooledConnection<'a> {
    pub connection: Connection,
    cluster: &'a Cluster,
    address: &'a str,
    is_reused: bool,
}

impl PooledConnection<'_> {
    pub fn release<T>(self, result: Result<T>) -> Result<T> {
        match &result {
            Ok(_) => self.cluster.pool.release(self.address, self.connection),
            // Brokers and load balancers close idle connections, so this failure does not indicate an outage.
            Err(_) if self.is_reused => {
                self.cluster.pool.close_idle_to(self.address);
                self.cluster.mark_metadata_stale();
            }
            Err(_) => {}
        }
        result.with_context(|| self.address.to_owned())
    }
}

impl Cluster {
    pub fn new(settings: &Settings) -> Result<Self> {
        Self::with_pool(settings, ConnectionPool::new(settings)?.into())
    }

    /// Like `new`, but shares its idle connections with the other callers of this function for the same cluster.
    pub fn new_shared(settings: &Settings) -> Result<Self> {
        Self::with_pool(settings, settings.shared.get_or_create(|| ConnectionPool::new(settings))?)
    }

    fn with_pool(settings: &Settings, pool: Arc<ConnectionPool>) -> Result<Self> {
        let Broker::Kafka { bootstrap, .. } = &settings.broker else {
            bail!("expected Kafka settings, found {:?}", settings.kind())
        };
        Ok(Self {
            bootstrap: bootstrap.clone(),
            pool,
            brokers: BTreeMap::new(),
            metadata_broker: None,
            is_metadata_stale: AtomicBool::new(false),
        })
    }

    pub fn timeout(&self) -> std::time::Duration {
        self.pool.timeout()
    }

    pub fn pool(&self) -> &Arc<ConnectionPool> {
        &self.pool
    }

    pub fn metadata_broker(&self) -> Option<&str> {
        self.metadata_broker.as_deref()
    }

    /// Returns a function that opens a new connection to `address`, outside the pool.
    pub fn create_connector(&self, address: &str) -> impl Fn() -> BoxFuture<'static, Result<Connection>> + use<> {
        let pool = self.pool.clone();
        let address = address.to_owned();
        move || {
            let pool = pool.clone();
            let address = address.clone();
            async move { pool.open(&address).await }.boxed()
        }
    }

    pub fn mark_metadata_stale(&self) {
        self.is_metadata_stale.store(true, Ordering::Relaxed);
    }

    /// Returns and clears `is_metadata_stale`. If it was set, also closes the idle connections.
    pub fn take_metadata_stale(&mut self) -> bool {
        let is_metadata_stale = std::mem::take(self.is_metadata_stale.get_mut());
        if is_metadata_stale {
            self.disconnect();
        }
        is_metadata_stale
    }

    /// Closes the idle connections. The next metadata request goes to every known address.
    pub fn disconnect(&mut self) {
        self.pool.close_idle();
        self.metadata_broker = None;
    }

    /// Identifies the cluster by its configured bootstrap addresses.
    pub fn bootstrap(&self) -> &[String] {
        &self.bootstrap
    }

    async fn acquire_by_address<'a>(&'a self, address: &'a str) -> Result<PooledConnection<'a>> {
        let idle_connection = self.pool.take_idle(address).await;
        let is_reused = idle_connection.is_some();
        let connection = match idle_connection {
            Some(connection) => connection,
            None => self.pool.open(address).await?,
        };
        Ok(PooledConnection { connection, cluster: self, address, is_reused })
    }

    pub async fn acquire(&self, node_id: i32) -> Result<PooledConnection<'_>> {
        self.acquire_by_address(self.brokers.get(&node_id).with_context(|| format!("broker {node_id} is down"))?).await
    }

    pub async fn acquire_any(&self) -> Result<PooledConnection<'_>> {
        self.acquire_by_address(self.metadata_broker.as_deref().context("no broker has returned cluster metadata yet")?)
            .await
    }

    /// Describes `topics` without creating them, and updates `brokers`. Without a `metadata_broker`, all known
    /// addresses are queried concurrently, so that an unreachable one adds no latency.
    pub async fn fetch_metadata(&mut self, topics: impl Iterator<Item = TopicName>) -> Result<MetadataResponse> {
        let names = Vec::from_iter(topics);
        self.fetch_optional_metadata(Some(names)).await
    }

    /// Like `fetch_metadata`, but describes every topic if `names` is `None`.
    pub async fn fetch_optional_metadata(&mut self, names: Option<Vec<TopicName>>) -> Result<MetadataResponse> {
        let topics = names.map(|names| {
            Vec::from_iter(names.into_iter().map(|name| MetadataRequestTopic::default().with_name(Some(name))))
        });
        let request = &MetadataRequest::default().with_topics(topics).with_allow_auto_topic_creation(false);
        let mut addresses: Vec<_> = match self.metadata_broker.take() {
            Some(metadata_broker) => vec![metadata_broker],
            None => self.bootstrap.iter().chain(self.brokers.values()).cloned().collect(),
        };
        addresses.sort_unstable();
        addresses.dedup();
        let this = &*self;
        let requests = addresses.iter().map(|address| this.fetch_metadata_from(address, request).boxed());
        let ((metadata_broker, response), _) = select_ok(requests).await?;
        let format_address =
            |host: &str, port| if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        self.brokers = response
            .brokers
            .iter()
            .map(|broker| (broker.node_id.0, format_address(&broker.host, broker.port)))
            .collect();
        self.metadata_broker = Some(metadata_broker);
        Ok(response)
    }

    async fn fetch_metadata_from(
        &self,
        address: &str,
        request: &MetadataRequest,
    ) -> Result<(String, MetadataResponse)> {
        let mut pooled = self.acquire_by_address(address).await?;
        let response = pooled.connection.call(request, 12).await.map_err(|error| {
            // A SASL listener serves ApiVersions without authentication, and closes the connection on any other
            // request.
            if !pooled.is_reused && !self.pool.uses_sasl() && error.is::<std::io::Error>() {
                anyhow!("{error}; if the broker requires authentication, set `sasl` and its credentials")
            } else {
                error
            }
        });
        Ok((address.to_owned(), pooled.release(response)?))
    }
}

pub fn to_topic_name(name: &str) -> TopicName {
    TopicName(kafka_protocol::protocol::StrBytes::from_string(name.to_owned()))
}
