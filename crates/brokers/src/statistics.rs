//! Statistics that only the exporter-compatible metrics need: every topic's size, and RocketMQ's own rates. They are
//! read on separate connections, so that they neither delay a scan nor affect a verdict.

use anyhow::Result;
use mqwarden_core::report::ClusterReport;

use crate::{Broker, Settings, kafka, rocketmq};
pub use crate::{
    rocketmq::client_statistics::ClientCollector,
    statistics_types::{
        ClientStatus, KafkaTopic, RocketMqBroker, RocketMqClient, RocketMqSubscription, RocketMqTopic, Statistics,
        Throughput,
    },
};

pub enum Collector {
    Kafka(Box<kafka::statistics::Collector>),
    RocketMq(Box<rocketmq::statistics::Collector>),
}

impl Collector {
    /// Returns `None` for a broker that has no exporter-compatible metrics. Opens no connection.
    pub fn new(settings: &Settings) -> Result<Option<Self>> {
        Ok(match &settings.broker {
            Broker::Kafka { .. } => Some(Self::Kafka(kafka::statistics::Collector::new(settings)?.into())),
            Broker::RocketMq { name_servers, .. } => {
                Some(Self::RocketMq(rocketmq::statistics::Collector::new(name_servers, settings)?.into()))
            }
            Broker::RabbitMq { .. } => None,
        })
    }

    /// `report` is the cluster's latest scan, which lists the groups and their topics.
    pub async fn collect(&mut self, report: &ClusterReport) -> Statistics {
        let result = match self {
            Self::Kafka(collector) => collector.collect().await,
            Self::RocketMq(collector) => collector.collect(report).await,
        };
        result.unwrap_or_else(|error| Statistics { error: Some(format!("{error:#}")), ..Statistics::default() })
    }
}
