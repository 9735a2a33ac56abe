//! Finds the routing keys whose queues store either all of a channel's messages or a prefix of them.
//!
//! A queue with `overflow = reject-publish` does not: it accepts a message again as soon as a consumer has taken one.
//! A transaction is no remedy. A classic queue keeps a part of a transaction that fails, and when a quorum queue rejects
//! one, the channel still replies `tx.commit-ok` (3.10.8, 4.2.5).

use std::collections::BTreeSet;

use anyhow::Result;
use foldhash::HashMap;
use mqwarden_core::message::Message;
use serde_json::{Map, Value};

use super::{
    api::{Api, Binding},
    limits::get_queue_limit,
    topology::Topology,
};

/// Bounds the requests of one lookup. A routing key that needs more does not count as safe.
const MAX_QUEUE_COUNT: usize = 32;
const QUEUE_COLUMNS: &str = "type,state,arguments,effective_policy_definition,members,online";
/// The default `queue_index_embed_msgs_below`.
const EMBEDDING_LIMIT_BYTES: usize = 4096;
/// Covers the properties and the headers that publishing adds, and the broker's own annotations.
const MAX_METADATA_BYTES: usize = 768;
/// The size that the broker assumes for a header that it has decoded.
const ESTIMATED_HEADER_BYTES: usize = 100;

#[derive(Default)]
pub struct SafeRoutes {
    is_fanout: bool,
    by_routing_key: HashMap<String, SafeRoute>,
}

/// Two equal routes fail together when a binding is removed.
#[derive(PartialEq)]
pub struct SafeRoute {
    binding_indexes: Vec<usize>,
    has_classic_queue: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum SafeQueue {
    Classic,
    Quorum,
}

/// A classic queue writes small and large messages to separate files, so a crash can keep one and lose the other.
#[derive(PartialEq)]
enum ClassicStore {
    QueueIndex,
    MessageStore,
}

/// Returns `None` if the size of `message` is too near the limit to tell.
fn find_classic_store(message: &Message) -> Option<ClassicStore> {
    if message.payload.len() >= EMBEDDING_LIMIT_BYTES {
        return Some(ClassicStore::MessageStore);
    }
    let metadata_bytes = MAX_METADATA_BYTES + message.id.len() * 2 + message.headers.len() * ESTIMATED_HEADER_BYTES;
    (message.estimate_size() + metadata_bytes < EMBEDDING_LIMIT_BYTES).then_some(ClassicStore::QueueIndex)
}

impl SafeRoute {
    /// Returns whether a broker that has stored `next` has also stored `previous`, if both take this route.
    pub fn stores_in_order(&self, previous: &Message, next: &Message) -> bool {
        !self.has_classic_queue
            || find_classic_store(previous).is_some_and(|store| Some(store) == find_classic_store(next))
    }
}

/// Returns `None` if `queue` may reject a message, or its description does not show that it cannot.
fn classify_queue(queue: &Value) -> Option<SafeQueue> {
    let arguments = &queue["arguments"];
    let policy = &queue["effective_policy_definition"];
    let has_limit = get_queue_limit(queue, "max-length").or(get_queue_limit(queue, "max-length-bytes")).is_some();
    let drops_head = [&arguments["x-overflow"], &policy["overflow"]]
        .into_iter()
        .all(|overflow| overflow.is_null() || *overflow == "drop-head");
    // A mirrored queue nacks during a failover, and the deduplication plugin nacks a duplicate.
    let has_other_rejections = !policy["ha-mode"].is_null()
        || !policy["x-message-deduplication"].is_null()
        || !arguments["x-message-deduplication"].is_null();
    let is_running = matches!(queue["state"].as_str(), Some("running" | "idle" | "flow" | "live"));
    if policy.is_null() || !is_running || has_other_rejections || (has_limit && !drops_head) {
        return None;
    }
    match queue["type"].as_str()? {
        "classic" => Some(SafeQueue::Classic),
        "quorum" => Some(SafeQueue::Quorum),
        _ => None,
    }
}

fn has_policy_definition(queue: &Value) -> bool {
    !queue["effective_policy_definition"].is_null()
}

fn is_quorum_queue_fully_online(queue: &Value) -> bool {
    let count_nodes = |column: &str| queue[column].as_array().map_or(0, Vec::len);
    queue["type"] == "quorum" && count_nodes("online") > 0 && count_nodes("online") == count_nodes("members")
}

/// Returns a definition under which a queue may reject messages if it may under any combination of `policies`.
fn merge_policy_definitions(policies: &[Value]) -> Value {
    let mut merged = Map::new();
    for (key, value) in policies.iter().filter_map(|policy| policy["definition"].as_object()).flatten() {
        if key != "overflow" || *value != "drop-head" {
            merged.insert(key.clone(), value.clone());
        }
    }
    Value::Object(merged)
}

/// Returns the policies and the operator policies of `vhost`.
async fn fetch_policies(api: &Api, vhost: &str) -> Result<Vec<Value>> {
    let mut policies = Vec::new();
    for collection in ["policies", "operator-policies"] {
        let path = [collection, vhost];
        policies.extend(api.get::<Vec<Value>>(&path, "definition").await?);
    }
    Ok(policies)
}

/// RabbitMQ 4 reports the current policy when statistics are not requested. 3.10 reports it only with the statistics,
/// which a quorum queue first emits 5 s after it starts. Until then, every policy of `vhost` is assumed to apply.
async fn fetch_queue(api: &Api, vhost: &str, name: &str) -> Result<Option<SafeQueue>> {
    let path = ["queues", vhost, name];
    let query = format!("{QUEUE_COLUMNS}&disable_stats=true");
    let Some(mut queue) = api.get_optional::<Value>(&path, &query).await? else { return Ok(None) };
    if has_policy_definition(&queue) {
        return Ok(classify_queue(&queue));
    }
    if let Some(with_statistics) = api.get_optional::<Value>(&path, QUEUE_COLUMNS).await?.filter(has_policy_definition)
    {
        return Ok(classify_queue(&with_statistics));
    }
    // A quorum queue without a majority has no statistics either.
    if !is_quorum_queue_fully_online(&queue) {
        return Ok(None);
    }
    let Ok(policies) = fetch_policies(api, vhost).await else { return Ok(None) };
    queue["effective_policy_definition"] = merge_policy_definitions(&policies);
    Ok(classify_queue(&queue))
}

/// The default exchange binds each queue by its name.
fn build_default_topology(routing_keys: &BTreeSet<String>) -> Topology {
    let build_binding =
        |key: &String| Binding { destination: key.clone(), destination_type: "queue".into(), routing_key: key.clone() };
    let bindings = routing_keys.iter().map(build_binding).collect();
    Topology { exchange_type: "direct".into(), bindings, queues: HashMap::default() }
}

impl SafeRoutes {
    pub async fn fetch(api: &Api, vhost: &str, exchange: &str, mut routing_keys: BTreeSet<String>) -> Result<Self> {
        let topology = match exchange {
            "" => build_default_topology(&routing_keys),
            _ => Topology::fetch_bindings(api, vhost, exchange).await?,
        };
        let mut routes = Self { is_fanout: topology.exchange_type == "fanout", ..Self::default() };
        if routes.is_fanout {
            routing_keys = BTreeSet::from([String::new()]);
        }
        let mut queues = HashMap::<&str, Option<SafeQueue>>::default();
        'keys: for routing_key in routing_keys {
            let Some(binding_indexes) = topology.list_queue_bindings(&routing_key) else { continue };
            let mut has_classic_queue = false;
            for &index in &binding_indexes {
                let name = topology.bindings[index].destination.as_str();
                if !queues.contains_key(name) && queues.len() < MAX_QUEUE_COUNT {
                    queues.insert(name, fetch_queue(api, vhost, name).await?);
                }
                let Some(queue) = queues.get(name).copied().flatten() else { continue 'keys };
                has_classic_queue |= queue == SafeQueue::Classic;
            }
            routes.by_routing_key.insert(routing_key, SafeRoute { binding_indexes, has_classic_queue });
        }
        Ok(routes)
    }

    pub fn is_fanout(&self) -> bool {
        self.is_fanout
    }

    pub fn get_route(&self, routing_key: &str) -> Option<&SafeRoute> {
        self.by_routing_key.get(if self.is_fanout { "" } else { routing_key })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn queue_is_safe_only_if_it_is_known_to_reject_nothing() {
        for (overrides, is_safe) in [
            (json!({}), true),
            (json!({"arguments": {"x-max-length": 5}}), true),
            (json!({"arguments": {"x-overflow": "reject-publish"}}), true),
            (json!({"arguments": {"x-max-length": 5, "x-overflow": "reject-publish-dlx"}}), false),
            (
                json!({"arguments": {"x-overflow": "reject-publish"}, "effective_policy_definition": {"max-length-bytes": 5}}),
                false,
            ),
            (
                json!({"arguments": {"x-max-length": 5}, "effective_policy_definition": {"overflow": "reject-publish"}}),
                false,
            ),
            (json!({"effective_policy_definition": {"ha-mode": "all"}}), false),
            (json!({"effective_policy_definition": null}), false),
            (json!({"state": "minority"}), false),
            (json!({"type": "stream"}), false),
        ] {
            let mut queue = json!({"type": "quorum", "state": "running", "effective_policy_definition": []});
            queue.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
            assert_eq!(classify_queue(&queue).is_some(), is_safe, "{overrides}");
        }
    }

    #[test]
    fn queue_without_statistics_is_safe_only_under_every_policy() {
        let reject_publish = json!({"overflow": "reject-publish"});
        for (arguments, definitions, is_safe) in [
            (json!({}), json!([]), true),
            (json!({}), json!([{"max-length": 5, "overflow": "drop-head"}, {"message-ttl": 5}]), true),
            (json!({}), json!([reject_publish, {"max-length": 5, "overflow": "drop-head"}]), false),
            (json!({"x-max-length": 5}), json!([reject_publish]), false),
            (json!({"x-overflow": "reject-publish"}), json!([{"max-length-bytes": 5}]), false),
        ] {
            let policies = definitions.as_array().unwrap().iter().map(|definition| json!({"definition": definition}));
            let merged = merge_policy_definitions(&Vec::from_iter(policies));
            let mut queue = json!({"type": "quorum", "state": "live", "arguments": arguments});
            queue["effective_policy_definition"] = merged;
            assert_eq!(classify_queue(&queue).is_some(), is_safe, "{queue}");
        }
    }

    #[test]
    fn quorum_queue_with_an_offline_member_is_not_fully_online() {
        for (online, expected) in [(json!(["a", "b"]), true), (json!(["a"]), false), (Value::Null, false)] {
            let queue = json!({"type": "quorum", "members": ["a", "b"], "online": online});
            assert_eq!(is_quorum_queue_fully_online(&queue), expected, "{queue}");
        }
    }

    #[test]
    fn classic_queue_keeps_order_only_within_one_store() {
        let route = SafeRoute { binding_indexes: vec![0], has_classic_queue: true };
        let create_message =
            |payload_bytes: usize| Message { payload: vec![0; payload_bytes].into(), ..Message::default() };
        for (previous_bytes, next_bytes, expected) in
            [(10, 3000, true), (4096, 9000, true), (4096, 10, false), (10, 4096, false), (4000, 4000, false)]
        {
            assert_eq!(route.stores_in_order(&create_message(previous_bytes), &create_message(next_bytes)), expected);
        }
    }
}
