//! Infers the role of a queue without consumers from the dead-letter routes and the message counters.

use std::collections::BTreeSet;

use anyhow::Result;
use foldhash::HashMap;
use futures::future::try_join_all;
use mqwarden_core::{
    Name,
    dead_letter_source::{DeadLetterListing, ListedQueue, MAX_OWNER_COUNT},
    snapshot::Condition,
};

use super::api::{Api, Binding, Queue, QueueName};

/// The maximum assumed time by which a queue's depth is older than its publish counter.
const MAX_SAMPLING_SKEW_SECONDS: f64 = 30.0;

impl Queue {
    pub(super) fn get_dead_letter_exchange(&self) -> Option<&str> {
        self.get_setting(|settings| settings.exchange.as_deref())
    }

    /// Returns the delivery count after which the queue discards a message. A negative limit means no limit.
    pub(super) fn get_destructive_delivery_limit(&self) -> Option<u32> {
        let configured_limits =
            self.arguments.iter().chain(&self.effective_policy_definition).map(|settings| settings.delivery_limit);
        let min_limit =
            configured_limits.chain([self.delivery_limit]).filter_map(|limit| u32::try_from(limit?).ok()).min();
        min_limit.filter(|_| self.kind.as_deref() == Some("quorum") && self.get_dead_letter_exchange().is_none())
    }

    fn to_queue_name(&self) -> QueueName {
        QueueName { vhost: self.vhost.clone(), name: self.name.clone() }
    }

    /// Returns whether the queue has consumers, or has had any since the broker started.
    fn is_consumed(&self) -> bool {
        self.consumers > Some(0)
            || self.message_stats.is_some_and(|stats| stats.count_acknowledged() > 0 || stats.count_pushes() > 0)
    }

    fn count_published(&self) -> u64 {
        self.message_stats.and_then(|stats| stats.publish).unwrap_or(0)
    }

    /// Returns a lower bound on the published messages that have left an unconsumed queue, by expiry or by a purge.
    fn count_removed(&self) -> u64 {
        let publish_rate =
            self.message_stats.and_then(|stats| stats.publish_details).map_or(0.0, |details| details.rate);
        let unsampled_count = (publish_rate * MAX_SAMPLING_SKEW_SECONDS).ceil() as u64;
        // A message that was read with `basic.get` may have been rejected.
        let read_count = self.message_stats.map_or(0, |stats| stats.count_gets());
        self.get_depth().map_or(0, |depth| self.count_published().saturating_sub(depth + read_count + unsampled_count))
    }

    /// Returns about how many messages arrived without being published: by dead-lettering, or before a broker restart.
    fn count_dead_lettered(&self) -> u64 {
        let delivered_count = self.message_stats.map_or(0, |stats| stats.count_pushes() + stats.count_gets());
        (self.messages_ready.unwrap_or(0) + delivered_count).saturating_sub(self.count_published())
    }

    /// Returns whether an unconsumed queue exists to let messages expire. `dead_lettered_count` is the sum over its
    /// targets.
    fn is_delay_queue(&self, dead_lettered_count: u64) -> bool {
        // An overflow also dead-letters messages, and purged messages reach no target.
        let has_length_limit = self.get_setting(|settings| settings.max_length.or(settings.max_length_bytes)).is_some();
        let has_expired_messages =
            !has_length_limit && (1..=dead_lettered_count.saturating_mul(2)).contains(&self.count_removed());
        has_expired_messages || self.get_setting(|settings| settings.ttl).is_some()
    }
}

/// The state of a queue that has a dead-letter exchange. Of a target's sources, the maximum decides the target's role.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum SourceState {
    /// Not consumed, with no TTL of its own and no expired message.
    Undetermined,
    /// A delay queue from which no message is known to have expired.
    Delaying,
    Expiring,
    Consumed,
}

/// A dead-letter route. Without `routing_key`, each message keeps its original routing key.
#[derive(PartialEq, Eq, Hash)]
struct Route<'a> {
    vhost: &'a str,
    exchange: &'a str,
    routing_key: Option<&'a str>,
}

/// The queues that are bound to one exchange.
#[derive(Default)]
struct Destinations {
    by_exact_key: HashMap<String, Vec<String>>,
    /// Bound with an empty or wildcard key, which is taken to match every message.
    matching_any_key: Vec<String>,
}

impl Destinations {
    fn from_bindings(bindings: Vec<Binding>) -> Self {
        let mut destinations = Self::default();
        for binding in bindings.into_iter().filter(|binding| binding.destination_type == "queue") {
            if binding.routing_key.is_empty() || binding.routing_key.contains(['*', '#']) {
                destinations.matching_any_key.push(binding.destination);
            } else {
                destinations.by_exact_key.entry(binding.routing_key).or_default().push(binding.destination);
            }
        }
        destinations
    }

    fn find_queues(&self, routing_key: Option<&str>) -> Vec<&str> {
        let exact = match routing_key {
            Some(key) => Vec::from_iter(self.by_exact_key.get(key)),
            None => Vec::from_iter(self.by_exact_key.values()),
        };
        exact.into_iter().flatten().chain(&self.matching_any_key).map(String::as_str).collect()
    }
}

/// The queues at either end of a dead-letter route.
#[derive(Default)]
pub struct DeadLetterRoles {
    sources: HashMap<QueueName, SourceState>,
    targets: HashMap<QueueName, SourceState>,
    /// By target, the names of its sources in the same vhost. It stops after `MAX_OWNER_COUNT` is exceeded.
    origins: HashMap<QueueName, Vec<String>>,
}

impl DeadLetterRoles {
    pub async fn fetch(api: &Api, queues: &[Queue]) -> Result<Self> {
        let exchanges =
            queues.iter().filter_map(|queue| Some((queue.vhost.as_str(), queue.get_dead_letter_exchange()?)));
        let exchanges: BTreeSet<_> = exchanges.filter(|(_, exchange)| !exchange.is_empty()).collect();
        let columns = "destination,destination_type,routing_key";
        let requests = exchanges.iter().map(|(vhost, exchange)| async move {
            api.get_optional::<Vec<Binding>>(&["exchanges", vhost, exchange, "bindings", "source"], columns).await
        });
        let responses = try_join_all(requests).await?;
        let destinations =
            responses.into_iter().map(|bindings| Destinations::from_bindings(bindings.unwrap_or_default()));
        Ok(Self::from_topology(queues, &exchanges.into_iter().zip(destinations).collect()))
    }

    /// `exchanges` is keyed by vhost and name.
    fn from_topology(queues: &[Queue], exchanges: &HashMap<(&str, &str), Destinations>) -> Self {
        let mut routes = HashMap::<Route, Vec<&Queue>>::default();
        for queue in queues {
            if let Some(exchange) = queue.get_dead_letter_exchange() {
                let routing_key = queue.get_setting(|settings| settings.routing_key.as_deref());
                routes.entry(Route { vhost: &queue.vhost, exchange, routing_key }).or_default().push(queue);
            }
        }
        let queues_by_name: HashMap<_, _> =
            queues.iter().map(|queue| ((queue.vhost.as_str(), queue.name.as_str()), queue)).collect();

        let mut roles = Self::default();
        for (route, sources) in routes {
            let target_names = match exchanges.get(&(route.vhost, route.exchange)) {
                Some(destinations) => destinations.find_queues(route.routing_key),
                // The default exchange routes by queue name.
                None => Vec::from_iter(route.routing_key),
            };
            let targets = target_names.into_iter().filter_map(|name| queues_by_name.get(&(route.vhost, name)).copied());
            roles.add_route(&sources, &Vec::from_iter(targets));
        }
        roles
    }

    fn add_route(&mut self, sources: &[&Queue], targets: &[&Queue]) {
        let dead_lettered_count = targets.iter().map(|target| target.count_dead_lettered()).sum();
        let get_state = |source: &Queue| match source.is_delay_queue(dead_lettered_count) {
            _ if source.is_consumed() => SourceState::Consumed,
            true if source.count_removed() > 0 => SourceState::Expiring,
            true => SourceState::Delaying,
            false => SourceState::Undetermined,
        };
        let mut states = Vec::from_iter(sources.iter().map(|source| (get_state(source), *source)));
        states.sort_unstable_by_key(|(state, _)| std::cmp::Reverse(*state));
        self.sources.extend(states.iter().map(|(state, source)| (source.to_queue_name(), *state)));
        for target in targets {
            let origins = self.origins.entry(target.to_queue_name()).or_default();
            let names = sources.iter().map(|source| &source.name).filter(|name| **name != target.name);
            origins.extend(names.take(MAX_OWNER_COUNT + 1 - origins.len()).cloned());
            if let Some((state, _)) = states.iter().find(|(_, source)| source.name != target.name) {
                let max_state = self.targets.entry(target.to_queue_name()).or_insert(*state);
                *max_state = (*max_state).max(*state);
            }
        }
    }

    /// `group_names` has the group name of each of `queues`.
    pub fn build_listing(&self, queues: &[Queue], group_names: &[String]) -> DeadLetterListing {
        let keys = queues.iter().map(|queue| (queue.vhost.as_str(), queue.name.as_str()));
        let names_by_key: HashMap<_, _> = keys.zip(group_names).collect();
        let listed = queues.iter().zip(group_names).filter_map(|(queue, name)| {
            let origins = self.origins.get(&queue.to_queue_name()).filter(|origins| origins.len() <= MAX_OWNER_COUNT);
            let find_name = |origin: &String| {
                names_by_key.get(&(queue.vhost.as_str(), origin.as_str())).map(|name| Name::from(name.as_str()))
            };
            let mut origins = Vec::from_iter(origins.into_iter().flatten().filter_map(find_name));
            origins.sort_unstable();
            let has_ttl = queue.get_setting(|settings| settings.ttl).is_some();
            (has_ttl || !origins.is_empty()).then(|| ListedQueue { name: name.as_str().into(), origins, has_ttl })
        });
        DeadLetterListing { queues: listed.collect(), ..DeadLetterListing::default() }
    }

    /// Returns what is known of the role of `queue`, if it has no consumers.
    pub fn get_condition(&self, name: &QueueName, queue: &Queue) -> Option<Condition> {
        if queue.consumers != Some(0) {
            return None;
        }
        let is_work_queue = queue.is_consumed() && queue.count_published() > queue.count_dead_lettered();
        match (self.sources.get(name), self.targets.get(name)) {
            (Some(SourceState::Delaying | SourceState::Expiring), _) => Some(Condition::DelayQueue),
            _ if is_work_queue => None,
            (_, Some(SourceState::Consumed)) => Some(Condition::DeadLetterQueue { is_certain: true }),
            (_, Some(SourceState::Expiring)) => {
                (queue.count_dead_lettered() > 0).then_some(Condition::DelayQueueTarget)
            }
            (_, Some(SourceState::Delaying)) => None,
            _ if queue.is_consumed() => None,
            (_, Some(SourceState::Undetermined)) => Some(Condition::DeadLetterQueue { is_certain: false }),
            (source_state, None) => source_state.map(|_| Condition::DeadLetterSource),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Returns the conditions of a queue that dead-letters into a second one, and of that one.
    fn infer_conditions(source_fields: Value, target_fields: Value) -> [Option<Condition>; 2] {
        let build_queue = |name: &str, mut fields: Value| {
            fields["name"] = name.into();
            fields["consumers"] = 0.into();
            fields["messages_unacknowledged"] = 0.into();
            if name == "source" {
                fields["arguments"]["x-dead-letter-exchange"] = "".into();
                fields["arguments"]["x-dead-letter-routing-key"] = "target".into();
            }
            serde_json::from_value::<Queue>(fields).unwrap()
        };
        let queues = [build_queue("source", source_fields), build_queue("target", target_fields)];
        let roles = DeadLetterRoles::from_topology(&queues, &HashMap::default());
        queues.each_ref().map(|queue| roles.get_condition(&queue.to_queue_name(), queue))
    }

    #[test]
    fn only_expiry_into_the_target_makes_a_delay_queue() {
        let target = json!({"messages_ready": 7});
        let expiring = json!({"messages_ready": 30, "message_stats": {"publish": 37}});
        assert_eq!(
            infer_conditions(expiring, target.clone()),
            [Some(Condition::DelayQueue), Some(Condition::DelayQueueTarget)]
        );
        let purged = json!({"messages_ready": 30, "message_stats": {"publish": 500}});
        let skewed = json!({"messages_ready": 30, "message_stats": {"publish": 37, "publish_details": {"rate": 2.0}}});
        let overflowing =
            json!({"messages_ready": 30, "message_stats": {"publish": 37}, "arguments": {"x-max-length": 30}});
        let rejected = json!({"messages_ready": 30, "message_stats": {"publish": 37, "get": 7}});
        for source in [purged, skewed, overflowing, rejected] {
            assert_eq!(
                infer_conditions(source, target.clone()),
                [Some(Condition::DeadLetterSource), Some(Condition::DeadLetterQueue { is_certain: false })]
            );
        }
    }

    #[test]
    fn consumed_target_that_is_published_to_is_a_work_queue() {
        let source = json!({"messages_ready": 0, "message_stats": {"get_no_ack": 1}});
        let drained_once = json!({"messages_ready": 7, "message_stats": {"deliver": 20, "ack": 20}});
        assert_eq!(
            infer_conditions(source.clone(), drained_once)[1],
            Some(Condition::DeadLetterQueue { is_certain: true })
        );
        let work_queue = json!({"messages_ready": 7, "message_stats": {"publish": 25, "deliver": 20, "ack": 20}});
        assert_eq!(infer_conditions(source, work_queue)[1], None);
    }
}
