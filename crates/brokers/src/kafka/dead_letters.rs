//! Finds the dead-letter topics of a cluster. The scan reads their offsets in its own requests.

use std::time::{Duration, Instant};

use anyhow::Result;
use foldhash::HashSet;
use kafka_protocol::messages::{MetadataRequest, MetadataResponse, TopicName};
use mqwarden_core::{
    dead_letter_source::{DeadLetterListing, DeadLetterQuery, ListedPartition, ListedTopic, is_dead_letter_topic},
    glob::Glob,
    snapshot::BrokerKind,
};

use super::{
    cluster::{Cluster, to_topic_name},
    codes,
    logs::{Bound, PartitionLog, Topic, Topics},
};

/// Only a request for all metadata lists the topic names, so a larger cluster is listed less often.
const LISTING_INTERVAL_PER_PARTITION: Duration = Duration::from_millis(5);
const MAX_LISTING_INTERVAL: Duration = Duration::from_secs(120);
const HIDDEN_TOPICS_MESSAGE: &str =
    "this account cannot describe every topic, so dead-letter topics may be missing; it needs Describe on them";

#[derive(Default)]
pub struct DeadLetterTopics {
    /// The topics to describe in each scan.
    pub names: HashSet<TopicName>,
    /// The patterns and the result of the last successful listing.
    listed_patterns: Vec<Glob>,
    listed_names: Vec<TopicName>,
    next_listing_at: Option<Instant>,
    listing_interval: Duration,
    listing_error: Option<String>,
}

impl DeadLetterTopics {
    /// Updates `names`, and lists the cluster's topics if that is due.
    pub async fn refresh_names(&mut self, cluster: &Cluster, query: &DeadLetterQuery) {
        let has_new_patterns = self.listing_error.is_none() && self.listed_patterns != query.patterns;
        if has_new_patterns || self.next_listing_at.is_none_or(|listing_at| listing_at <= Instant::now()) {
            let started_at = Instant::now();
            match fetch_all_metadata(cluster).await {
                Ok(metadata) => self.record_listing(metadata, &query.patterns),
                Err(error) => self.listing_error = Some(format!("listing the topics failed: {error:#}")),
            }
            // A listing that times out must not delay every scan.
            let min_interval = if self.listing_error.is_some() { started_at.elapsed() * 10 } else { Duration::ZERO };
            self.next_listing_at = Some(Instant::now() + self.listing_interval.max(min_interval));
        }
        let literal_names = query.patterns.iter().filter_map(Glob::as_literal);
        let requested_names = query.known_topics.iter().map(|name| &**name).chain(literal_names).map(to_topic_name);
        let is_recognized = |name: &TopicName| is_dead_letter_topic(BrokerKind::Kafka, name.as_str(), &query.patterns);
        self.names = self.listed_names.iter().cloned().chain(requested_names).filter(is_recognized).collect();
    }

    fn record_listing(&mut self, metadata: MetadataResponse, patterns: &[Glob]) {
        let partition_count = metadata.topics.iter().map(|topic| topic.partitions.len() as u32).sum();
        self.listing_interval =
            LISTING_INTERVAL_PER_PARTITION.saturating_mul(partition_count).min(MAX_LISTING_INTERVAL);
        let names = metadata.topics.iter().filter_map(|topic| topic.name.as_ref()).map(|name| name.as_str());
        // A decoded name would keep the whole response in memory, so it is copied.
        self.listed_names =
            names.filter(|name| is_dead_letter_topic(BrokerKind::Kafka, name, patterns)).map(to_topic_name).collect();
        self.listed_patterns = patterns.to_vec();
        self.listing_error = None;
    }

    pub fn mark_logs(&self, topics: &mut Topics) {
        for name in &self.names {
            topics.logs_mut(name).iter_mut().for_each(|log| log.has_dead_letters = true);
        }
    }

    /// `has_hidden_topics` is true if the account is known to lack Describe on some topic, which a listing omits.
    pub fn build_listing(&self, topics: &Topics, has_hidden_topics: bool) -> DeadLetterListing {
        DeadLetterListing {
            topics: self.names.iter().filter_map(|name| topics.0.get(name)).map(build_listed_topic).collect(),
            is_stale: self.listing_error.is_some(),
            error: self.listing_error.clone().or(has_hidden_topics.then(|| HIDDEN_TOPICS_MESSAGE.into())),
            ..DeadLetterListing::default()
        }
    }
}

async fn fetch_all_metadata(cluster: &Cluster) -> Result<MetadataResponse> {
    let request = MetadataRequest::default().with_topics(None).with_allow_auto_topic_creation(false);
    let mut pooled = cluster.acquire_any().await?;
    let response = pooled.connection.call(&request, 12).await;
    pooled.release(response)
}

fn build_listed_topic(topic: &Topic) -> ListedTopic {
    let logs = topic.logs.iter().flatten();
    let error = match &topic.logs {
        Ok(logs) => logs.iter().find_map(|log| log.error.as_deref()).map(str::to_owned),
        Err(error_code) => Some(codes::describe_error(*error_code)),
    };
    ListedTopic { name: topic.name.clone(), partitions: logs.filter_map(build_listed_partition).collect(), error }
}

fn build_listed_partition(log: &PartitionLog) -> Option<ListedPartition> {
    let end = log.get_bound(Bound::End).filter(|_| log.error.is_none())?;
    let stable = log.get_bound(Bound::Stable).map_or(end, |stable| stable.min(end));
    let start = log.get_bound(Bound::Start).map_or(0, |start| start.min(stable));
    Some(ListedPartition { partition_id: log.partition_id.clone(), offsets: start..stable, newest_at: None })
}
