//! Finds the queue from which a dead letter came, and addresses a message to that queue only.

use anyhow::Result;
use foldhash::HashMap;
use mqwarden_core::message::{Header, HeaderType, Message};

use super::{
    api::{Api, Queue},
    endpoint::ResolvedQueue,
    topology::Topology,
};

const MAX_CACHED_EXCHANGES: usize = 100;

/// The queues and bindings of one vhost. Each is read once, when it is first needed.
pub struct VhostQueues {
    api: Api,
    vhost: String,
    queues: Option<HashMap<String, Queue>>,
    /// `None` for an exchange that could not be read.
    topologies: HashMap<String, Option<Topology>>,
}

impl VhostQueues {
    /// Covers the vhost of `resolved`.
    pub fn new(resolved: &ResolvedQueue) -> Result<Self> {
        let api = Api::from_settings(&resolved.settings)?;
        Ok(Self { api, vhost: resolved.vhost.clone(), queues: None, topologies: HashMap::default() })
    }

    /// Returns the queue to which `exchange` routes `routing_key`, if there is exactly one.
    pub async fn find_bound_queue(&mut self, exchange: &str, routing_key: &str) -> Option<String> {
        if exchange.is_empty() {
            return Some(routing_key.to_owned());
        }
        if !self.topologies.contains_key(exchange) && self.topologies.len() < MAX_CACHED_EXCHANGES {
            let topology = Topology::fetch(&self.api, &self.vhost, exchange).await.ok();
            self.topologies.insert(exchange.to_owned(), topology);
        }
        self.topologies.get(exchange)?.as_ref()?.find_only_queue(routing_key).map(str::to_owned)
    }

    /// Addresses `message` to `queue` through the default exchange. The inner error is the reason why it cannot be.
    ///
    /// A queue without a dead-letter routing key dead-letters a message under the message's own, and the broker drops
    /// it if no binding matches. So `routing_key` is retained, and a `BCC` header selects the queue.
    pub async fn address_message(
        &mut self,
        message: &mut Message,
        queue: &str,
        routing_key: Option<&str>,
    ) -> Result<Result<(), String>> {
        let queues = match &mut self.queues {
            Some(queues) => queues,
            empty => {
                let columns = "name,arguments,effective_policy_definition";
                let queues: Vec<Queue> = self.api.get(&["queues", &self.vhost], columns).await?;
                empty.insert(queues.into_iter().map(|queue| (queue.name.clone(), queue)).collect())
            }
        };
        let Some(destination) = queues.get(queue) else {
            return Ok(Err(format!("queue {queue:?} does not exist in vhost {}", self.vhost)));
        };
        message.topic.clear();
        message.tag = Some(queue.to_owned());
        let Some(routing_key) = routing_key.filter(|routing_key| *routing_key != queue) else { return Ok(Ok(())) };
        if !queues.contains_key(routing_key) {
            let queue_list = serde_json::json!([queue]).to_string();
            message.headers.push(Header { value_type: HeaderType::Json, ..Header::new("BCC", queue_list) });
            message.tag = Some(routing_key.to_owned());
        } else if destination.get_dead_letter_exchange().is_some()
            && destination.get_setting(|settings| settings.routing_key.as_deref()).is_none()
        {
            return Ok(Err(format!(
                "the routing key {routing_key:?} is also the name of a queue, and under another key a second failure \
                 could lose the message; set dead-letter-routing-key on queue {queue:?}, or name that queue with --to"
            )));
        }
        Ok(Ok(()))
    }
}
