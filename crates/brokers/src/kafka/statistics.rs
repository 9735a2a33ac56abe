//! Reads the partitions and end offsets of every topic, including those that no group consumes.

use anyhow::Result;
use kafka_protocol::messages::MetadataRequest;

use super::{
    cluster::Cluster,
    logs::{Bound, Topics},
};
use crate::{
    Settings,
    statistics_types::{KafkaTopic, Statistics},
};

const MAX_METADATA_VERSION: i16 = 12;

pub struct Collector {
    cluster: Cluster,
}

impl Collector {
    pub fn new(settings: &Settings) -> Result<Self> {
        Ok(Self { cluster: Cluster::new(settings)? })
    }

    /// Retries once on new connections after a transient error, such as a closed idle connection.
    pub async fn collect(&mut self) -> Result<Statistics> {
        let result = self.read_topics().await;
        if self.cluster.take_metadata_stale() { self.read_topics().await } else { result }
    }

    async fn read_topics(&mut self) -> Result<Statistics> {
        // Refreshes the broker addresses.
        self.cluster.fetch_metadata(std::iter::empty()).await?;
        let request = MetadataRequest::default().with_topics(None).with_allow_auto_topic_creation(false);
        let mut pooled = self.cluster.acquire_any().await?;
        let response = pooled.connection.call(&request, MAX_METADATA_VERSION).await;
        let mut topics = Topics::new(pooled.release(response)?);
        let errors = topics.fetch_bounds(&self.cluster, &[Bound::End], |_| true).await;
        let mut kafka_topics = Vec::from_iter(topics.0.into_values().filter_map(|topic| {
            let end_offsets = topic.logs.ok()?.iter().map(|log| log.get_bound(Bound::End)).collect();
            Some(KafkaTopic { name: topic.name, end_offsets })
        }));
        kafka_topics.sort_unstable_by(|left, right| left.name.cmp(&right.name));
        Ok(Statistics { kafka_topics, error: errors.into_iter().next(), ..Statistics::default() })
    }
}
