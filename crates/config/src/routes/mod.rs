//! Reads the `[routes.NAME]` sections.

mod cycles;
mod http_headers;
mod http_target;
mod source;
mod target;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use mqwarden_brokers::{subscribe::Subscription, topics::qualify_name};
use mqwarden_core::{Name, glob::Glob};
use mqwarden_filter::MessageFilter;
use mqwarden_store::retry_queue::RouteSource;

use self::{
    cycles::find_cycle,
    source::{compute_source_id, describe_source, exclude_target, find_shared_consumer, read_subscription},
    target::read_target,
};
pub use self::{
    http_target::{BatchSettings, HttpTarget},
    source::is_same_cluster,
    target::Target,
};
use crate::{
    clusters::{self, Cluster},
    file::read_text_file,
    outboxes::{self, DeliverySettings, Outbox},
    pacing,
    parse::{self, ParseError},
    reader::Section,
    rules::DefinedNames,
};

#[derive(Clone, Debug)]
pub struct Route {
    pub cluster: Cluster,
    pub subscription: Subscription,
    /// A short hash of the cluster's addresses, the source and the group. A rename does not change it.
    pub source_id: String,
    pub filter: MessageFilter,
    pub stored_filter: Option<String>,
    pub target: Target,
    /// The maximum number of concurrent HTTP requests or commands.
    pub concurrency: usize,
    pub timeout: Duration,
    pub max_parked: u64,
    /// Messages per second, for all attempts and instances together.
    pub max_rate: Option<f64>,
    pub delivery: DeliverySettings,
}

impl Route {
    pub fn describe_source(&self) -> RouteSource {
        describe_source(&self.cluster, &self.subscription)
    }

    /// Returns whether this RabbitMQ route reads the queue `qualified_name`, which is spelled as a scan reports it.
    pub fn reads_queue(&self, qualified_name: &str) -> bool {
        let vhost_prefix = qualify_name(&self.cluster.settings, "");
        let Some(queue) = qualified_name.strip_prefix(&*vhost_prefix) else { return false };
        let selector = self.subscription.selector();
        // The default vhost has no prefix, so there a name with a slash is taken for another vhost's queue, unless the
        // matching pattern has a slash too.
        let matches_with_slash = |pattern: &Glob| pattern.matches(queue) && pattern.to_string().contains('/');
        let is_in_other_vhost =
            vhost_prefix.is_empty() && queue.contains('/') && !selector.patterns().iter().any(matches_with_slash);
        selector.matches(queue) && !is_in_other_vhost
    }

    /// Returns the target's topic and routing key if the target is on the source's cluster.
    pub fn get_same_cluster_target(&self) -> Option<(&str, Option<&str>)> {
        let Target::Topic { cluster, topic, routing_key } = &self.target else { return None };
        is_same_cluster(cluster, &self.cluster).then_some((topic, routing_key.as_deref()))
    }
}

pub fn read_routes(
    root: &mut Section,
    clusters: &BTreeMap<Name, Cluster>,
    names: &DefinedNames,
    outboxes: &BTreeMap<Name, Outbox>,
) -> BTreeMap<Name, Route> {
    let mut routes = BTreeMap::<Name, Route>::new();
    for (name, mut section) in root.read_named_tables("routes") {
        if outboxes.contains_key(&*name) {
            section.add_error("", format!("an outbox is also named {name:?}; rename the route or the outbox"));
        }
        let Some(route) = read_route(&mut section, clusters, names) else { continue };
        if let Some(cycle_path) = find_cycle(&route, &routes) {
            let cycle_path = String::from_iter(cycle_path.iter().map(|name| format!(" through {name}")));
            section.add_error(
                "to",
                format!(
                    "the route would publish to its own source{cycle_path}, which is a cycle; send to another topic"
                ),
            );
        }
        let mut same_cluster = routes.iter().filter(|(_, other)| is_same_cluster(&other.cluster, &route.cluster));
        if let Some((other, consumer_name)) = same_cluster
            .find_map(|(name, other)| Some((name, find_shared_consumer(&route.subscription, &other.subscription)?)))
        {
            section.add_error(
                "from",
                format!(
                    "route {other} uses {consumer_name:?} too, so each would receive only part of the messages; use a \
                     separate group or queue for each"
                ),
            );
        }
        routes.insert(name.into(), route);
    }
    routes
}

fn read_route(section: &mut Section, clusters: &BTreeMap<Name, Cluster>, names: &DefinedNames) -> Option<Route> {
    section.require_key("from", r#"{ cluster = "NAME", topic = "TOPIC", group = "GROUP", start = "earliest" }"#);
    section.require_key("to", r#"{ cluster = "NAME", topic = "TOPIC" }, { url = "http://…" } or { command = ["…"] }"#);
    let from = section.read_table("from").and_then(|mut from| {
        let Some(cluster) = clusters::read_cluster_reference(&mut from, clusters, &names.clusters) else {
            from.ignore_remaining_keys();
            return None;
        };
        Some((read_subscription(&mut from, cluster.settings.kind())?, cluster))
    });
    let target = section.read_table("to").and_then(|mut to| read_target(&mut to, clusters, names));
    let script = section
        .read_path("script")
        .and_then(|path| read_text_file(&path).map_err(|error| section.add_error("script", error)).ok());
    let filter = MessageFilter {
        tags: section.read_value("tags", str::parse).unwrap_or_default(),
        expressions: Vec::from_iter(section.read_value("filter", str::parse)),
        script: script.map(Arc::from),
    };
    if section.has_key("script") && section.has_key("stored_filter") {
        section.add_error("stored_filter", "both `script` and `stored_filter` are set; keep one of them");
    }
    let parse_concurrency = |text: &str| match parse::parse_count(text)? {
        count @ 1..=1000 => Ok(count),
        _ => Err(ParseError::malformed(text, "a valid concurrency", "write a number from 1 to 1000")),
    };
    let default_concurrency = if let Some(Target::Command(_)) = target { 4 } else { 16 };
    let stored_filter = section.read_value("stored_filter", parse::parse_name);
    let concurrency = section.read_value("concurrency", parse_concurrency).unwrap_or(default_concurrency);
    let timeout = section.read_value("timeout", parse::parse_interval).unwrap_or(Duration::from_secs(30));
    let max_parked =
        section.read_value("max_parked", parse::parse_count::<std::num::NonZeroU64>).map_or(100_000, u64::from);
    let max_rate = pacing::read_max_rate(section);
    let delivery = outboxes::read_delivery_settings(section, 3, Duration::from_secs(5));
    let (mut subscription, cluster) = from?;
    exclude_target(&mut subscription, &cluster, target.as_ref()?);
    let source_id = compute_source_id(&cluster, &subscription);
    Some(Route {
        cluster,
        subscription,
        source_id,
        filter,
        stored_filter,
        target: target?,
        concurrency,
        timeout,
        max_parked,
        max_rate,
        delivery,
    })
}
