//! Resolves a name to its sources of dead letters.

use mqwarden_api::{
    ServiceError,
    redrives::{SourceExtent, SourceKind},
};
use mqwarden_brokers::{QueueNotFound, log::LogReader, resolve_queue};
use mqwarden_core::{
    dead_letter_source::{DeadLetterSource, ROCKETMQ_DEAD_LETTER_PREFIX},
    records::SkippedFilter,
    report::ClusterReport,
    snapshot::BrokerKind,
};

use super::Redriver;

pub(super) fn build_source(kind: SourceKind, name: &str, group: Option<&str>) -> SourceExtent {
    SourceExtent {
        kind,
        name: name.to_owned(),
        group: group.map(str::to_owned),
        count: 0,
        last_number: 0,
        topic_id: 0,
        ranges: Vec::new(),
    }
}

fn is_owned_by(source: &DeadLetterSource, group: &str) -> bool {
    source.groups.iter().any(|owner| **owner == *group)
}

/// Only the headers say whose a Kafka dead letter is, so every topic that has messages is a candidate.
fn list_kafka_sources(report: &ClusterReport, group: &str) -> Vec<SourceExtent> {
    let candidates = report.dead_letters.sources.iter();
    let mut candidates =
        Vec::from_iter(candidates.filter(|source| is_owned_by(source, group) || source.depth != Some(0)));
    candidates.sort_by_key(|source| !is_owned_by(source, group));
    candidates.iter().map(|source| build_source(SourceKind::Topic, &source.topic, Some(group))).collect()
}

/// A queue that the scan does not know as a dead-letter queue is never a source, because it may hold live messages.
fn list_rabbitmq_sources(report: &ClusterReport, name: &str) -> Vec<SourceExtent> {
    let mut sources = Vec::new();
    if report.dead_letters.find_source(name).is_none() {
        sources.push(build_source(SourceKind::Collected, name, None));
    }
    for source in report.dead_letters.sources.iter().filter(|source| *source.name == *name || is_owned_by(source, name))
    {
        let group = (*source.name != *name && source.groups.len() > 1).then_some(name);
        sources.push(build_source(SourceKind::Collected, &source.name, group));
        sources.push(SourceExtent {
            count: source.depth.unwrap_or(0),
            ..build_source(SourceKind::Queue, &source.name, group)
        });
    }
    sources
}

impl Redriver {
    /// Returns the places that can hold dead letters of `name`, oldest messages first and without their extents.
    pub(super) async fn resolve_sources(
        &self,
        report: &ClusterReport,
        name: &str,
    ) -> Result<Vec<SourceExtent>, ServiceError> {
        if name.is_empty() {
            return Err(ServiceError::invalid("name", "give a group, a dead-letter topic or a dead-letter queue"));
        }
        let mut sources = vec![build_source(SourceKind::Skipped, name, None)];
        let whole_topic = build_source(SourceKind::Topic, name, None);
        let is_listed_topic = report.dead_letters.sources.iter().any(|source| *source.topic == *name);
        let is_group = report.find_group(name).is_some() || self.has_stored_messages(name).await?;
        let is_topic = match self.get_broker_kind() {
            BrokerKind::RabbitMq | BrokerKind::Outbox => {
                if !is_group && !is_listed_topic {
                    return Err(build_unknown_name_error(report));
                }
                sources.extend(list_rabbitmq_sources(report, name));
                return Ok(sources);
            }
            _ => is_listed_topic || (!is_group && LogReader::open(&self.cluster.settings, name).await.is_ok()),
        };
        if is_topic {
            sources.push(whole_topic);
        } else if !is_group && report.dead_letters.find_source(name).is_none() {
            return Err(build_unknown_name_error(report));
        } else if self.get_broker_kind() == BrokerKind::Kafka {
            sources.extend(list_kafka_sources(report, name));
        } else {
            sources.push(build_source(SourceKind::Topic, &format!("{ROCKETMQ_DEAD_LETTER_PREFIX}{name}"), None));
        }
        Ok(sources)
    }

    /// Returns the name that a scan and a scope use for `to`, the destination of the dead letters of `name`. On RabbitMQ,
    /// `to` is a queue in the vhost of `name`.
    pub async fn qualify_destination(&self, name: &str, to: &str) -> Result<String, ServiceError> {
        if self.get_broker_kind() != BrokerKind::RabbitMq {
            return Ok(to.to_owned());
        }
        match resolve_queue(&self.cluster.settings, name).await {
            Ok(queue) if queue.name != name => Ok(format!("{}/{to}", queue.vhost)),
            Err(error) if !error.is::<QueueNotFound>() => Err(ServiceError::from_broker(error)),
            _ => Ok(to.to_owned()),
        }
    }

    async fn has_stored_messages(&self, name: &str) -> Result<bool, ServiceError> {
        let filter = SkippedFilter { cluster: Some(&self.cluster_key), group: Some(name), ..SkippedFilter::default() };
        Ok(self.store.count_skipped_messages(&filter).await? > 0
            || self.store.count_collected_messages(&self.cluster_key).await?.contains_key(name))
    }
}

/// A name is known not to exist only if the scan was complete.
fn build_unknown_name_error(report: &ClusterReport) -> ServiceError {
    match report.error.as_ref().or(report.dead_letters.error.as_ref()) {
        Some(error) => ServiceError::Broker(format!("cannot scan cluster {}: {error}", report.name)),
        None => ServiceError::NotFound("group, dead-letter topic or dead-letter queue"),
    }
}
