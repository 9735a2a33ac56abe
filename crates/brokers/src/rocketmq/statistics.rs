//! Reads each master's rates, and the end offsets of the topics that no group consumes.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use futures::{
    FutureExt,
    future::{join_all, select_ok},
};
use mqwarden_core::{Name, report::ClusterReport, snapshot::PartitionRole};
use mqwarden_rocketmq::{Connection, admin::BrokerData};

use super::{
    names::{DEAD_LETTER_PREFIX, RETRY_PREFIX},
    servers::ConnectionPool,
};
use crate::{
    Settings,
    statistics_types::{RocketMqBroker, RocketMqSubscription, RocketMqTopic, Statistics, Throughput},
};

pub struct Collector {
    name_servers: Vec<String>,
    servers: ConnectionPool,
}

impl Collector {
    pub fn new(name_servers: &[String], settings: &Settings) -> Result<Self> {
        Ok(Self { name_servers: name_servers.to_vec(), servers: ConnectionPool::new(settings)? })
    }

    pub async fn collect(&self, report: &ClusterReport) -> Result<Statistics> {
        let brokers = list_brokers(&self.servers, &self.name_servers).await?;
        let results = join_all(brokers.values().map(|broker| self.read_broker(broker, report))).await;
        let mut statistics = Statistics::default();
        for (name, result) in brokers.keys().zip(results) {
            let error = match result {
                Ok((broker, error)) => {
                    statistics.rocketmq_brokers.push(broker);
                    error
                }
                Err(error) => Some(error),
            };
            statistics.error = statistics.error.or(error.map(|error| format!("broker {name}: {error:#}")));
        }
        Ok(statistics)
    }

    /// Returns the statistics of `broker`, and the first error of a request whose value is missing from them.
    async fn read_broker(
        &self,
        broker: &BrokerData,
        report: &ClusterReport,
    ) -> Result<(RocketMqBroker, Option<anyhow::Error>)> {
        let address = broker.broker_addrs.get(&0).context("no master is registered")?;
        let connection = self.servers.connect(address).await?;
        let mut reader = BrokerReader { connection: &connection, first_error: None };
        let subscriptions = list_subscriptions(report, &broker.broker_name);
        let runtime_info = connection.get_runtime_info().await;
        let statistics = RocketMqBroker {
            name: broker.broker_name.clone(),
            cluster: broker.cluster.clone(),
            address: address.clone(),
            runtime_info: reader.record_result(runtime_info).unwrap_or_default(),
            put_rate: reader.read_rates("BROKER_PUT_NUMS", &[&broker.cluster]).await?[0],
            get_rate: reader.read_rates("BROKER_GET_NUMS", &[&broker.cluster]).await?[0],
            topics: reader.read_topics(&subscriptions).await?,
            subscriptions: reader.read_subscriptions(&subscriptions).await?,
        };
        let error =
            reader.first_error.map(|error| self.servers.explain_error(error, "Get on the cluster and on topics"));
        Ok((statistics, error))
    }
}

/// Returns the brokers, by name, from the first of `name_servers` that responds.
pub async fn list_brokers(servers: &ConnectionPool, name_servers: &[String]) -> Result<BTreeMap<String, BrokerData>> {
    let requests = name_servers.iter().map(|address| servers.get_cluster_info(address).boxed());
    let ((_, cluster), _) = select_ok(requests).await?;
    Ok(cluster.broker_addr_table)
}

/// Returns each distinct group and topic of `report` that has a queue on `broker_name`, without retry topics.
fn list_subscriptions<'a>(report: &'a ClusterReport, broker_name: &str) -> Vec<(&'a Name, &'a Name)> {
    let mut subscriptions = Vec::new();
    for group in &report.groups {
        let queues = group.partitions.iter().filter(|queue| queue.role != PartitionRole::Retry);
        let local_queues = queues.filter(|queue| queue.partition_id.broker.as_deref() == Some(broker_name));
        subscriptions.extend(local_queues.map(|queue| (&group.summary.name, &queue.partition_id.topic)));
    }
    subscriptions.dedup();
    subscriptions
}

struct BrokerReader<'a> {
    connection: &'a Connection,
    first_error: Option<mqwarden_rocketmq::Error>,
}

impl BrokerReader<'_> {
    fn record_result<T>(&mut self, result: mqwarden_rocketmq::Result<T>) -> Option<T> {
        result.map_err(|error| self.first_error.get_or_insert(error)).ok()
    }

    async fn read_rates(&mut self, counter_name: &str, keys: &[&str]) -> Result<Vec<Option<f64>>> {
        let results = self.connection.get_rates(counter_name, keys).await?;
        Ok(results.into_iter().map(|result| self.record_result(result)).collect())
    }

    /// Reads the counters `{prefix}_NUMS` and `{prefix}_SIZE`. The second is read only for keys that have traffic.
    async fn read_throughputs(&mut self, prefix: &str, keys: &[&str]) -> Result<Vec<Throughput>> {
        let message_rates = self.read_rates(&format!("{prefix}_NUMS"), keys).await?;
        let is_active = |rate: Option<f64>| rate.is_some_and(|rate| rate > 0.0);
        let active_keys =
            Vec::from_iter(keys.iter().zip(&message_rates).filter_map(|(key, rate)| is_active(*rate).then_some(*key)));
        let mut byte_rates = self.read_rates(&format!("{prefix}_SIZE"), &active_keys).await?.into_iter();
        let throughputs = message_rates.into_iter().map(|rate| Throughput {
            messages_per_second: rate,
            bytes_per_second: if is_active(rate) { byte_rates.next().flatten() } else { rate },
        });
        Ok(throughputs.collect())
    }

    /// Leaves out the end offsets of the topics in `subscriptions`, which the scan has read.
    async fn read_topics(&mut self, subscriptions: &[(&Name, &Name)]) -> Result<Vec<RocketMqTopic>> {
        let configs = self.connection.get_topics().await?.topic_config_table;
        let mut names = Vec::from_iter(configs.keys().map(String::as_str));
        names.retain(|name| !name.starts_with(RETRY_PREFIX) && !name.starts_with(DEAD_LETTER_PREFIX));
        names.sort_unstable();
        let scanned_names = BTreeSet::<&str>::from_iter(subscriptions.iter().map(|(_, topic)| topic.as_ref()));
        let unscanned_names = Vec::from_iter(names.iter().copied().filter(|name| !scanned_names.contains(name)));

        let mut end_offset_sums = BTreeMap::<&str, i64>::new();
        for (name, result) in unscanned_names.iter().zip(self.connection.get_topic_stats(&unscanned_names).await?) {
            if let Some(stats) = self.record_result(result) {
                end_offset_sums.insert(name, stats.offset_table.values().map(|queue| queue.max_offset).sum());
            }
        }
        let throughputs = self.read_throughputs("TOPIC_PUT", &names).await?;
        let topics = names.iter().zip(throughputs).map(|(name, throughput)| RocketMqTopic {
            name: (*name).to_owned(),
            end_offset_sum: end_offset_sums.get(name).copied(),
            throughput,
        });
        Ok(topics.collect())
    }

    async fn read_subscriptions(&mut self, subscriptions: &[(&Name, &Name)]) -> Result<Vec<RocketMqSubscription>> {
        let keys = Vec::from_iter(subscriptions.iter().map(|(group, topic)| format!("{topic}@{group}")));
        let key_refs = Vec::from_iter(keys.iter().map(String::as_str));
        let throughputs = self.read_throughputs("GROUP_GET", &key_refs).await?;
        let subscriptions = subscriptions.iter().zip(throughputs).map(|(&(group, topic), throughput)| {
            RocketMqSubscription { group: group.clone(), topic: topic.clone(), throughput }
        });
        Ok(subscriptions.collect())
    }
}
