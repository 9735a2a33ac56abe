//! Polls the broker statistics of the exporter-compatible metrics, for as long as `/metrics` is being scraped.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use mqwarden_brokers::{
    Settings,
    statistics::{ClientCollector, Collector, RocketMqClient, Statistics},
};
use mqwarden_config::{Config, Fingerprint};
use mqwarden_core::Name;
use mqwarden_runtime::error_log::DeduplicatedErrorLog;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout},
};
use tracing::Instrument;

use crate::state::{ConfigHandle, ReportCache};

/// The lower bound on a cluster's scan interval here, because RocketMQ samples its counters only every 10 s.
const MIN_POLL_INTERVAL: Duration = Duration::from_secs(5);
/// Collection stops when there has been no scrape for this long.
const IDLE_TIMEOUT: Duration = Duration::from_mins(10);
/// How long a scrape waits for a cluster's first statistics.
const FIRST_RESULT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default)]
pub struct ClusterStatistics {
    /// `None` until the first collection ends.
    pub brokers: Option<Arc<Statistics>>,
    pub clients: Arc<Vec<RocketMqClient>>,
}

/// Dropping an entry ends the cluster's `CollectionTask`.
struct CacheEntry {
    fingerprint: Fingerprint,
    scraped_at: Instant,
    receiver: watch::Receiver<ClusterStatistics>,
}

pub struct StatisticsCache {
    config: ConfigHandle,
    reports: ReportCache,
    entries: Mutex<BTreeMap<Name, CacheEntry>>,
}

impl StatisticsCache {
    pub fn new(config: ConfigHandle, reports: ReportCache) -> Self {
        Self { config, reports, entries: Mutex::default() }
    }

    /// Returns the latest statistics of each cluster that has been scanned, and starts collecting them if necessary.
    pub async fn get_statistics(self: &Arc<Self>) -> BTreeMap<Name, ClusterStatistics> {
        let config = self.config.get();
        self.prune_entries(&config);
        let mut reads = Vec::new();
        for (name, cluster) in config.clusters.iter().filter(|(name, _)| self.reports.get_report(name).is_some()) {
            let mut entries = self.entries.lock();
            let is_new = !entries.contains_key(name);
            let entry = entries.entry(name.clone()).or_insert_with(|| {
                let (sender, receiver) = watch::channel(ClusterStatistics::default());
                let interval = cluster.scan_interval.max(MIN_POLL_INTERVAL);
                let task = CollectionTask { cache: self.clone(), cluster_name: name.clone(), interval, sender };
                let span = tracing::error_span!(parent: None, "statistics", cluster = %name);
                tokio::spawn(task.run(cluster.settings.clone()).instrument(span));
                CacheEntry { fingerprint: config.get_cluster_fingerprint(name), scraped_at: Instant::now(), receiver }
            });
            entry.scraped_at = Instant::now();
            reads.push(read_statistics(name.clone(), entry.receiver.clone(), is_new));
        }
        join_all(reads).await.into_iter().collect()
    }

    /// Removes the entries that are idle, whose task has ended, or whose cluster has changed in `config`.
    fn prune_entries(&self, config: &Config) {
        self.entries.lock().retain(|name, entry| {
            entry.scraped_at.elapsed() < IDLE_TIMEOUT
                && entry.receiver.has_changed().is_ok()
                && entry.fingerprint == config.get_cluster_fingerprint(name)
        });
    }
}

async fn read_statistics(
    cluster_name: Name,
    mut receiver: watch::Receiver<ClusterStatistics>,
    is_first_read: bool,
) -> (Name, ClusterStatistics) {
    if is_first_read {
        timeout(FIRST_RESULT_TIMEOUT, receiver.wait_for(|statistics| statistics.brokers.is_some())).await.ok();
    }
    let statistics = receiver.borrow().clone();
    (cluster_name, statistics)
}

struct CollectionTask {
    cache: Arc<StatisticsCache>,
    cluster_name: Name,
    interval: Duration,
    sender: watch::Sender<ClusterStatistics>,
}

impl CollectionTask {
    async fn run(self, settings: Settings) {
        // Invalid `settings` also fail the scan, which reports the error.
        let Ok(Some(collector)) = Collector::new(&settings) else { return };
        let client_collector = ClientCollector::new(&settings).ok().flatten();
        let collection = async { tokio::join!(self.poll_brokers(collector), self.poll_clients(client_collector)) };
        tokio::select! {
            () = self.sender.closed() => {}
            _ = collection => {}
        }
    }

    async fn poll_brokers(&self, mut collector: Collector) {
        let error_log = DeduplicatedErrorLog::default();
        while let Some(report) = self.cache.reports.get_report(&self.cluster_name) {
            let next_poll_at = Instant::now() + self.interval;
            let statistics = collector.collect(&report).await;
            // The scan task already logs an outage of the cluster.
            if report.error.is_none() {
                error_log.record_result("collecting the exporter metrics", statistics.error.clone());
            }
            drop(report);
            self.sender.send_modify(|latest| latest.brokers = Some(Arc::new(statistics)));
            sleep_until(next_poll_at).await;
            self.cache.prune_entries(&self.cache.config.get());
        }
    }

    /// Runs separately from `poll_brokers`, because each unresponsive client delays the collection by 10 s.
    async fn poll_clients(&self, collector: Option<ClientCollector>) {
        let Some(mut collector) = collector else { return };
        while let Some(report) = self.cache.reports.get_report(&self.cluster_name) {
            let next_poll_at = Instant::now() + self.interval;
            let clients = collector.collect(&report).await;
            drop(report);
            self.sender.send_modify(|latest| latest.clients = Arc::new(clients));
            sleep_until(next_poll_at).await;
        }
    }
}
