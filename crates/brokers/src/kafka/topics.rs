//! Lists topics, and reads the size and the retention of one.

use anyhow::{Context, Result, anyhow};
use mqwarden_core::Name;

use super::{
    cluster::{Cluster, to_topic_name},
    codes,
    logs::{Bound, PartitionLog, Topics},
    retention::fetch_limits,
};
use crate::{Settings, topics::TopicDescription};

pub async fn list_topics(settings: &Settings) -> Result<Vec<Name>> {
    let mut cluster = Cluster::new(settings)?;
    // The first request goes to every bootstrap address, so it names no topic.
    cluster.fetch_metadata(std::iter::empty()).await?;
    let topics = cluster.fetch_optional_metadata(None).await?.topics;
    Ok(topics
        .into_iter()
        .filter(|topic| !topic.is_internal)
        .filter_map(|topic| Some(topic.name?.as_str().into()))
        .collect())
}

pub async fn describe_topic(settings: &Settings, topic: &str) -> Result<Option<TopicDescription>> {
    let mut cluster = Cluster::new(settings)?;
    let topic_name = to_topic_name(topic);
    let mut topics = Topics::new(cluster.fetch_metadata([topic_name.clone()].into_iter()).await?);
    // Each partition of a leader that fails records the error.
    topics.fetch_bounds(&cluster, &[Bound::Start, Bound::End], |_| true).await;
    let logs = match topics.0.remove(&topic_name).map(|topic| topic.logs) {
        None | Some(Err(codes::INVALID_TOPIC)) => return Ok(None),
        Some(logs) => logs.map_err(|code| anyhow!("topic {topic}: {}", codes::describe_error(code)))?,
    };
    let bounds = Vec::from_iter(logs.iter().map(|log| get_bounds(log).map_err(|error| error.to_string())));
    Ok(Some(TopicDescription::from_partitions(bounds, fetch_limits(&cluster, topic).await)))
}

fn get_bounds(log: &PartitionLog) -> Result<(i64, i64)> {
    log.get_bound(Bound::Start).zip(log.get_bound(Bound::End)).with_context(|| {
        let index = log.partition_id.index.unwrap_or_default();
        format!("partition {index} is unavailable: {}", log.error.as_deref().unwrap_or("it reports no offsets"))
    })
}
