//! Reads the rates that consumers measure themselves. A broker relays each request, and blocks one of its admin threads
//! while it waits for a frozen client, so only one request is in flight at a time.

use std::{collections::HashMap, time::Duration};

use anyhow::Result;
use mqwarden_core::report::ClusterReport;
use mqwarden_rocketmq::{Error, response_code::CONSUME_MSG_TIMEOUT};
use tokio::time::Instant;

use super::{servers::ConnectionPool, statistics::list_brokers};
use crate::{
    Broker, Settings,
    statistics_types::{ClientStatus, RocketMqClient},
};

/// How long a client that has timed out is skipped.
const TIMEOUT_BACKOFF: Duration = Duration::from_secs(300);

pub struct ClientCollector {
    name_servers: Vec<String>,
    servers: ConnectionPool,
    /// By client id.
    timed_out_at: HashMap<String, Instant>,
}

impl ClientCollector {
    /// Returns `None` unless `settings` are those of a RocketMQ cluster. Opens no connection.
    pub fn new(settings: &Settings) -> Result<Option<Self>> {
        let Broker::RocketMq { name_servers, .. } = &settings.broker else { return Ok(None) };
        let servers = ConnectionPool::new(settings)?;
        Ok(Some(Self { name_servers: name_servers.clone(), servers, timed_out_at: HashMap::new() }))
    }

    /// Queries each member of each group in `report`. One that does not respond, or is behind a proxy, is omitted.
    pub async fn collect(&mut self, report: &ClusterReport) -> Vec<RocketMqClient> {
        self.timed_out_at.retain(|_, timed_out_at| timed_out_at.elapsed() < TIMEOUT_BACKOFF);
        let mut brokers = list_brokers(&self.servers, &self.name_servers).await.unwrap_or_default();
        let mut clients = Vec::new();
        for group in &report.groups {
            for member in &group.members {
                if self.timed_out_at.contains_key(&member.client_id) {
                    continue;
                }
                // A client registers with each broker that has a queue of its topics.
                let master = group.partitions.iter().find_map(|queue| {
                    let broker_name = queue.partition_id.broker.as_deref()?;
                    Some((broker_name, brokers.get(broker_name)?.broker_addrs.get(&0)?.clone()))
                });
                let Some((broker_name, address)) = master else { break };
                let Ok(connection) = self.servers.connect(&address).await else {
                    brokers.remove(broker_name);
                    continue;
                };
                match connection.get_client_status(&group.summary.name, &member.client_id).await {
                    Ok(statuses) => clients.extend(statuses.into_iter().map(|(topic, status)| RocketMqClient {
                        group: group.summary.name.clone(),
                        member: member.clone(),
                        topic,
                        status: convert_status(status),
                    })),
                    Err(Error::Response { code: CONSUME_MSG_TIMEOUT, .. }) => {
                        self.timed_out_at.insert(member.client_id.clone(), Instant::now());
                    }
                    Err(Error::Timeout(_) | Error::Closed(_)) => drop(brokers.remove(broker_name)),
                    Err(_) => {}
                }
            }
        }
        clients
    }
}

fn convert_status(status: mqwarden_rocketmq::statistics::ClientStatus) -> ClientStatus {
    ClientStatus {
        success_rate: status.success_rate,
        failure_rate: status.failure_rate,
        failure_count: status.failure_count,
        consume_latency_ms: status.consume_latency_ms,
        pull_rate: status.pull_rate,
        pull_latency_ms: status.pull_latency_ms,
    }
}
