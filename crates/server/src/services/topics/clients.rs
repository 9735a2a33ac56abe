//! Finds the writers and the readers of a topic in the config and in the latest reports.

use std::{cmp::Reverse, sync::Arc};

use mqwarden_api::topics::{ResourceKind, TopicClient};
use mqwarden_brokers::{
    subscribe::Subscription,
    topics::{TopicDescription, qualify_name},
};
use mqwarden_config::{Cluster, Config, Outbox, Route, Target, is_same_cluster};
use mqwarden_core::{
    Name, glob,
    incident::Subject,
    report::{ClusterReport, GroupReport},
    snapshot::PartitionRole,
    verdict::Verdict,
};

pub struct ClientFinder<'a> {
    pub config: &'a Config,
    pub reports: &'a [Arc<ClusterReport>],
    /// The routes that cannot deliver.
    pub blocked_routes: &'a [Name],
    pub cluster: &'a Cluster,
    pub topic: &'a str,
    pub kind: ResourceKind,
    pub description: &'a TopicDescription,
}

/// Returns the topic, exchange or queue to which `route` writes, and whether it is a queue.
pub fn get_route_target(route: &Route) -> Option<(&Cluster, Name, bool)> {
    let Target::Topic { cluster, topic, routing_key } = &route.target else { return None };
    let queue = routing_key.as_ref().filter(|_| topic.is_empty());
    Some((&**cluster, qualify_name(&cluster.settings, queue.unwrap_or(topic)), queue.is_some()))
}

fn build_client(kind: ResourceKind, name: &Name, group: Option<&GroupReport>) -> TopicClient {
    let summary = group.map(|group| &group.summary);
    TopicClient {
        kind,
        name: name.clone(),
        verdict: (kind != ResourceKind::Exchange).then(|| summary.map_or(Verdict::Unknown, |summary| summary.verdict)),
        breached: summary.is_some_and(|summary| !summary.violations.is_empty()),
        lag: summary.and_then(|summary| summary.lag),
        partial: summary.is_some_and(|summary| summary.is_lag_partial),
        consumers: summary.and_then(|summary| summary.consumer_count).filter(|_| kind != ResourceKind::Outbox),
        group: None,
        potential: false,
    }
}

/// Replaces the lag of `client`, which covers all topics of `group`, with that on `topic`.
fn restrict_lag(client: TopicClient, group: &GroupReport, topic: &str) -> TopicClient {
    if group.summary.topics.len() <= 1 {
        return client;
    }
    let partitions = group.partitions.iter().filter(|partition| {
        *partition.partition_id.topic == *topic
            && matches!(partition.role, PartitionRole::Main | PartitionRole::Stranded)
    });
    let lags = Vec::from_iter(partitions.map(|partition| partition.lag));
    let lag = lags.iter().copied().flatten().reduce(u64::saturating_add);
    TopicClient { lag, partial: lag.is_some() && (client.partial || lags.contains(&None)), ..client }
}

/// The sort is stable, so ties stay in order of name.
fn sort_worst_first(mut clients: Vec<TopicClient>) -> Vec<TopicClient> {
    clients.sort_by_cached_key(|client| {
        (client.potential, client.verdict.unwrap_or(Verdict::Ok), !client.breached, client.kind, Reverse(client.lag))
    });
    clients
}

impl ClientFinder<'_> {
    fn find_report(&self, cluster: &str) -> Option<&ClusterReport> {
        self.reports.iter().find(|report| *report.name == *cluster).map(|report| &**report)
    }

    fn find_group(&self, cluster: &str, name: &str) -> Option<&GroupReport> {
        self.find_report(cluster)?.find_group(name)
    }

    /// Returns the route's group. On RabbitMQ it returns the route's queue with the worst verdict.
    fn get_route_group(&self, route: &Route) -> Name {
        let selector = route.subscription.selector();
        if let Some(group) = route.subscription.group() {
            return group.into();
        }
        let report = self.find_report(&route.cluster.name).filter(|_| selector.as_single_name().is_none());
        let summaries = report.into_iter().flat_map(|report| &report.groups).map(|group| &group.summary);
        match summaries.filter(|summary| route.reads_queue(&summary.name)).min_by_key(|summary| summary.verdict) {
            Some(summary) => summary.name.clone(),
            None => qualify_name(&route.cluster.settings, &selector.to_string()),
        }
    }

    fn build_route_client(&self, name: &Name, route: &Route, group: Name) -> TopicClient {
        let mut client = build_client(ResourceKind::Route, name, self.find_group(&route.cluster.name, &group));
        if self.blocked_routes.contains(name) {
            client.verdict = Some(Verdict::Blocked);
        }
        TopicClient { group: Some(group), ..client }
    }

    fn build_outbox_client(&self, name: &Name, outbox: &Outbox) -> Option<TopicClient> {
        // An outbox names exchanges, without their virtual host.
        let local_name = self.topic.strip_prefix(&*qualify_name(&outbox.cluster.settings, ""))?;
        let is_default = outbox.topic.as_deref() == Some(local_name);
        let can_write = self.kind != ResourceKind::Queue
            && is_same_cluster(&outbox.cluster, self.cluster)
            && (is_default || glob::matches_any_or_empty(&outbox.topics, local_name));
        let client = build_client(ResourceKind::Outbox, name, self.find_group(Subject::Outboxes.as_str(), name));
        can_write.then_some(TopicClient { potential: !is_default, ..client })
    }

    pub fn list_writers(&self) -> Vec<TopicClient> {
        let is_target = |(cluster, topic, is_queue): (&Cluster, Name, bool)| {
            *topic == *self.topic
                && is_queue == (self.kind == ResourceKind::Queue)
                && is_same_cluster(cluster, self.cluster)
        };
        let outboxes = self.config.outboxes.iter().filter_map(|(name, outbox)| self.build_outbox_client(name, outbox));
        let routes = self.config.routes.iter().filter(|(_, route)| get_route_target(route).is_some_and(is_target));
        let exchanges = self.description.source_exchanges.iter();
        let writers = outboxes
            .chain(routes.map(|(name, route)| self.build_route_client(name, route, self.get_route_group(route))))
            .chain(exchanges.map(|name| build_client(ResourceKind::Exchange, name, None)));
        sort_worst_first(writers.collect())
    }

    pub fn list_readers(&self) -> Vec<TopicClient> {
        let groups = self.list_groups();
        let mut readers = Vec::new();
        for (name, route) in
            self.config.routes.iter().filter(|(_, route)| is_same_cluster(&route.cluster, self.cluster))
        {
            match &route.subscription {
                Subscription::Topic { topics, group, .. } if topics.matches(self.topic) => {
                    let client = self.build_route_client(name, route, group.as_str().into());
                    readers.push(match self.find_group(&route.cluster.name, group) {
                        Some(report) => restrict_lag(client, report, self.topic),
                        None => client,
                    });
                }
                Subscription::Topic { .. } => {}
                Subscription::Queue { .. } => {
                    let queues = match self.kind {
                        ResourceKind::Queue => vec![Name::from(self.topic)],
                        _ => groups.iter().map(|group| group.name.clone()).collect(),
                    };
                    let queues = queues.into_iter().filter(|queue| route.reads_queue(queue));
                    readers.extend(queues.map(|queue| self.build_route_client(name, route, queue)));
                }
            }
        }
        let route_groups = Vec::from_iter(readers.iter().filter_map(|route| route.group.clone()));
        readers.extend(groups.into_iter().filter(|group| !route_groups.contains(&group.name)));
        let exchanges = self.description.destination_exchanges.iter();
        readers.extend(exchanges.map(|name| build_client(ResourceKind::Exchange, name, None)));
        sort_worst_first(readers)
    }

    /// Returns the groups of a topic, the queues that are bound to an exchange, or the consumers of a queue.
    fn list_groups(&self) -> Vec<TopicClient> {
        let cluster = &self.cluster.name;
        match self.kind {
            ResourceKind::Exchange => {
                let queues = self.description.destination_queues.iter();
                queues.map(|name| build_client(ResourceKind::Queue, name, self.find_group(cluster, name))).collect()
            }
            ResourceKind::Queue => {
                let group = self.find_group(cluster, self.topic);
                Vec::from_iter(group.map(|group| build_client(ResourceKind::Group, &group.summary.name, Some(group))))
            }
            _ => {
                let groups = self.find_report(cluster).into_iter().flat_map(|report| &report.groups);
                let readers = groups.filter(|group| group.summary.topics.iter().any(|topic| **topic == *self.topic));
                let build_reader = |group: &GroupReport| {
                    restrict_lag(build_client(ResourceKind::Group, &group.summary.name, Some(group)), group, self.topic)
                };
                readers.map(build_reader).collect()
            }
        }
    }

    /// Returns the produce rate that the scan has measured for a group that reads only this topic.
    pub fn find_scanned_rate(&self) -> Option<f64> {
        let summaries = self.find_report(&self.cluster.name)?.groups.iter().map(|group| &group.summary);
        let rates = summaries.filter_map(|summary| {
            let is_reader = match self.kind {
                ResourceKind::Topic => matches!(&summary.topics[..], [topic] if **topic == *self.topic),
                kind => kind == ResourceKind::Queue && *summary.name == *self.topic,
            };
            // The rate omits the partitions on which the group has no commit.
            summary.produce_rate.filter(|_| is_reader && !summary.is_lag_partial)
        });
        rates.reduce(f64::max)
    }
}
