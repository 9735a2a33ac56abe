//! Reads a route's `from` table, and identifies its source.

use mqwarden_brokers::{
    Broker,
    subscribe::{StartOffset, Subscription, TopicSelector},
};
use mqwarden_core::{glob::Glob, snapshot::BrokerKind};
use mqwarden_store::retry_queue::RouteSource;
use sha2::{Digest, Sha256};

use super::Target;
use crate::{clusters::Cluster, parse, reader::Section};

const SOURCE_ID_LENGTH: usize = 12;

fn list_addresses(cluster: &Cluster) -> Vec<String> {
    match &cluster.settings.broker {
        Broker::Kafka { bootstrap: hosts, .. } | Broker::RocketMq { name_servers: hosts, .. } => hosts.clone(),
        Broker::RabbitMq { amqp: Some(amqp), .. } => {
            amqp.addresses().map(|address| format!("{address} {}", amqp.vhost)).collect()
        }
        Broker::RabbitMq { amqp: None, .. } => Vec::new(),
    }
}

/// Returns whether the clusters share an address.
pub fn is_same_cluster(left: &Cluster, right: &Cluster) -> bool {
    list_addresses(left).iter().any(|address| list_addresses(right).contains(address))
}

pub(super) fn describe_source(cluster: &Cluster, subscription: &Subscription) -> RouteSource {
    let selector = subscription.selector();
    let mut addresses = list_addresses(cluster);
    addresses.sort_unstable();
    let reads_queues = subscription.group().is_none();
    RouteSource {
        cluster_name: cluster.name.to_string(),
        addresses,
        topic: selector.as_single_name().unwrap_or_default().to_owned(),
        patterns: if selector.as_single_name().is_some() { Vec::new() } else { selector.patterns().to_vec() },
        excluded: if reads_queues && selector.has_wildcard() { selector.excluded().to_vec() } else { Vec::new() },
        reserved: if reads_queues { selector.list_reserved_patterns() } else { Vec::new() },
        group: subscription.group().unwrap_or_default().to_owned(),
    }
}

/// The group alone identifies a route with several topics, so a change to the list does not change its id.
pub(super) fn compute_source_id(cluster: &Cluster, subscription: &Subscription) -> String {
    let RouteSource { addresses, topic, group, .. } = describe_source(cluster, subscription);
    let topic = if group.is_empty() { subscription.selector().to_string() } else { topic };
    let mut source_id = hex::encode(Sha256::digest(format!("{}\n{topic}\n{group}", addresses.join(","))));
    source_id.truncate(SOURCE_ID_LENGTH);
    source_id
}

/// Keeps the wildcards of `subscription`, which reads from `cluster`, from matching the route's own `target`.
pub(super) fn exclude_target(subscription: &mut Subscription, cluster: &Cluster, target: &Target) {
    let Target::Topic { cluster: target_cluster, topic, routing_key } = target else { return };
    let (selector, name) = match subscription {
        Subscription::Topic { topics, .. } => (topics, Some(topic)),
        Subscription::Queue { queues, .. } => (queues, routing_key.as_ref().filter(|_| topic.is_empty())),
    };
    if let Some(name) = name.filter(|_| is_same_cluster(cluster, target_cluster)) {
        selector.exclude(Glob::from_name(name));
    }
}

/// If `left` and `right` would share messages through a group or a queue, returns its name or pattern.
pub(super) fn find_shared_consumer(left: &Subscription, right: &Subscription) -> Option<String> {
    if let Some(group) = left.group() {
        return (right.group() == Some(group)).then(|| group.to_owned());
    }
    let find_covered = |outer: &TopicSelector, inner: &TopicSelector| {
        let mut texts = inner.patterns().iter().map(|pattern| match pattern.as_literal() {
            Some(name) => name.to_owned(),
            None => pattern.to_string(),
        });
        texts.find(|text| outer.matches(text))
    };
    find_covered(left.selector(), right.selector()).or_else(|| find_covered(right.selector(), left.selector()))
}

/// Reads the names and patterns of `key`, and those of `exclude`.
fn read_selector(from: &mut Section, kind: BrokerKind, key: &str, example: &str) -> Option<TopicSelector> {
    // A queue's name may contain commas, and a topic's may not.
    let mut read_patterns = |key: &str| match kind {
        BrokerKind::RabbitMq => from.read_array(key, parse::parse_glob),
        _ => from.read_list(key, parse::parse_glob),
    };
    let patterns = read_patterns(key);
    let excluded = read_patterns("exclude");
    let mut selector = TopicSelector::new(kind, from.require_nonempty(key, example, patterns));
    if selector.patterns().is_empty() {
        return None;
    }
    if !excluded.is_empty() && !selector.has_wildcard() {
        from.add_error("exclude", format!("`exclude` applies only to patterns, and `{key}` has none; remove it"));
    }
    excluded.into_iter().for_each(|pattern| selector.exclude(pattern));
    Some(selector)
}

fn read_queue_subscription(from: &mut Section) -> Option<Subscription> {
    let queues = read_selector(from, BrokerKind::RabbitMq, "queue", "\"QUEUE\"");
    let exchanges = from.read_array("exchange", parse::parse_text);
    let keys = from.read_strings("routing_key");
    if from.has_key("routing_key") {
        from.require_key("exchange", "\"EXCHANGE\"");
    } else if from.has_key("exchange") {
        from.require_key("routing_key", "\"KEY\", or \"#\" for all");
    }
    let declare = from.read_value("declare", parse::parse_boolean).unwrap_or(!exchanges.is_empty());
    let queues = queues?;
    if !exchanges.is_empty() && queues.as_single_name().is_none() {
        from.add_error(
            "queue",
            "each bound queue would receive a copy of every message; with `exchange`, name one queue",
        );
    }
    let bindings = exchanges.into_iter().map(|exchange| (exchange, keys.clone())).collect();
    Some(Subscription::Queue { queues, declare, bindings })
}

pub(super) fn read_subscription(from: &mut Section, kind: BrokerKind) -> Option<Subscription> {
    if kind == BrokerKind::RabbitMq {
        return read_queue_subscription(from);
    }
    let topics = read_selector(from, kind, "topic", "\"TOPIC\"");
    from.require_key("group", "\"GROUP\"");
    from.require_key("start", "\"earliest\" or \"latest\", for where a new group begins");
    let start = from.read_value(
        "start",
        parse::build_choice_parser(&[("earliest", StartOffset::Earliest), ("latest", StartOffset::Latest)]),
    );
    let group = from.read_value("group", parse::parse_text);
    Some(Subscription::Topic { topics: topics?, group: group?, start: start? })
}
