//! Scans RabbitMQ through its management API, with each queue as a group. A scan takes two round trips: queues and
//! alarms, then consumers, channels and dead-letter bindings.

use std::sync::Arc;

use anyhow::{Result, bail};
use foldhash::{HashMap, HashSet};
use futures::future::try_join_all;
use hyper::StatusCode;
use mqwarden_core::{
    expiry::{RetentionScope, RetentionTable},
    restart::ChannelDeliveries,
    snapshot::{Condition, GroupListing, Member, Scope, Snapshot},
};
use serde::Deserialize;
use url::Url;

use super::{
    api::{Api, CHANNEL_COLUMNS, CONSUMER_COLUMNS, Channel, Consumer, QUEUE_COLUMNS, Queue, QueueName},
    dead_letters::DeadLetterRoles,
    deliveries::{ChannelConsumer, fetch_deliveries},
    queue::{self, needs_channel_stats},
    retention::build_retention,
};
use crate::Settings;

const DEFAULT_VHOST: &str = "/";

pub struct Scanner {
    api: Api,
    pub lists_dead_letters: bool,
    /// The limits of the queues at the last scan.
    retention: Arc<RetentionTable>,
    /// The consumers in the last scan. They are retained only after a call of `fetch_channel_deliveries`.
    consumers: Option<Vec<ChannelConsumer>>,
}

#[derive(Default)]
struct ApiSnapshot {
    queues: Vec<Queue>,
    consumers: Vec<Consumer>,
    channels: Vec<Channel>,
    dead_letter_roles: DeadLetterRoles,
}

impl Scanner {
    pub fn new(management: &[Url], settings: &Settings) -> Result<Self> {
        let retention = Arc::new(RetentionTable::new(RetentionScope::Queue));
        Ok(Self { api: Api::new(management, settings)?, lists_dead_letters: false, retention, consumers: None })
    }

    pub fn get_retention(&self) -> Arc<RetentionTable> {
        self.retention.clone()
    }

    pub async fn fetch_channel_deliveries(&mut self, members: &[Arc<Member>]) -> Result<Vec<ChannelDeliveries>> {
        fetch_deliveries(&self.api, self.consumers.get_or_insert_default(), members).await
    }

    pub async fn scan(&mut self, scope: &Scope) -> Result<Snapshot> {
        let (snapshot, alarm) = tokio::try_join!(self.fetch_snapshot(scope), self.fetch_alarms())?;
        let channels = snapshot.channels.into_iter().map(|channel| (channel.name.clone(), channel)).collect();
        let mut consumers = HashMap::<QueueName, Vec<Consumer>>::default();
        for consumer in snapshot.consumers {
            consumers.entry(consumer.queue.clone()).or_default().push(consumer);
        }
        let names = build_group_names(&snapshot.queues);
        let dead_letters =
            self.lists_dead_letters.then(|| snapshot.dead_letter_roles.build_listing(&snapshot.queues, &names));
        let named = names.into_iter().zip(&snapshot.queues).filter(|(name, _)| scope.covers(name));
        let retention_entries = &mut Arc::make_mut(&mut self.retention).entries;
        retention_entries.clear();
        self.consumers.iter_mut().for_each(Vec::clear);
        let groups = named.map(|(name, queue)| {
            let key = QueueName { vhost: queue.vhost.clone(), name: queue.name.clone() };
            let consumers = consumers.get(&key).map(Vec::as_slice).unwrap_or_default();
            let mut group = queue::build_group(
                name.into(),
                queue,
                consumers,
                &channels,
                snapshot.dead_letter_roles.get_condition(&key, queue),
            );
            if let Some(retained) = &mut self.consumers {
                let pairs = consumers.iter().zip(&group.members);
                retained.extend(
                    pairs.filter_map(|(consumer, owner)| ChannelConsumer::from_consumer(&group.name, consumer, owner)),
                );
            }
            group.conditions.extend(alarm.clone().map(Condition::Alarm));
            retention_entries.extend(build_retention(queue).map(|retention| (group.name.clone(), Ok(retention))));
            group
        });
        Ok(Snapshot {
            groups: groups.collect(),
            group_listing: GroupListing::Complete,
            dead_letters,
            ..Snapshot::default()
        })
    }

    async fn fetch_snapshot(&self, scope: &Scope) -> Result<ApiSnapshot> {
        if let Some(names) = scope.get_literal_names()
            && let Some(snapshot) = self.fetch_named_queues(&names).await?
        {
            return Ok(snapshot);
        }
        // No paging: pages are not a consistent snapshot, and the broker iterates over all queues for each page.
        let queues: Vec<Queue> = self.api.get(&["queues"], QUEUE_COLUMNS).await?;
        if queues.is_empty() {
            self.ensure_vhost_access().await?;
        }
        let has_consumers = queues.iter().any(|queue| queue.consumers > Some(0));
        let consumers =
            async { if has_consumers { self.api.get(&["consumers"], CONSUMER_COLUMNS).await } else { Ok(Vec::new()) } };
        let needs_channels = queues.iter().any(needs_channel_stats);
        let channels =
            async { if needs_channels { self.api.get(&["channels"], CHANNEL_COLUMNS).await } else { Ok(Vec::new()) } };
        let (consumers, channels, dead_letter_roles) =
            tokio::try_join!(consumers, channels, DeadLetterRoles::fetch(&self.api, &queues))?;
        Ok(ApiSnapshot { queues, consumers, channels, dead_letter_roles })
    }

    /// Returns `None` if the full queue list is needed instead. That is so if a queue is not found or has no
    /// statistics, because only the list shows that its node is down: a request by name reports it as missing on 3.10
    /// and as running on 4.2. It is also so if a queue has messages and no consumer, because its role then depends on
    /// the other queues.
    async fn fetch_named_queues(&self, names: &[&str]) -> Result<Option<ApiSnapshot>> {
        let Some(mut queues) =
            try_join_all(names.iter().map(|name| self.find_queue(name))).await?.into_iter().collect::<Option<Vec<_>>>()
        else {
            return Ok(None);
        };
        if queues.iter().any(|queue| queue.consumers == Some(0) && queue.get_depth() > Some(0)) {
            return Ok(None);
        }
        let prefetching_consumers = queues
            .iter()
            .filter(|queue| needs_channel_stats(queue))
            .flat_map(|queue| queue.consumer_details.iter().flatten());
        let names: HashSet<_> = prefetching_consumers
            .filter_map(|consumer| Some(consumer.channel_details.as_ref()?.name.as_str()))
            .collect();
        let requests = names
            .into_iter()
            .map(|name| async move { self.api.get_optional(&["channels", name], CHANNEL_COLUMNS).await });
        let channels = try_join_all(requests).await?.into_iter().flatten().collect();
        let consumers = queues.iter_mut().flat_map(|queue| queue.consumer_details.take().unwrap_or_default()).collect();
        Ok(Some(ApiSnapshot { queues, consumers, channels, dead_letter_roles: DeadLetterRoles::default() }))
    }

    /// Tries each slash in `name` as the separator between the vhost and the queue.
    async fn find_queue(&self, name: &str) -> Result<Option<Queue>> {
        let splits = name
            .match_indices('/')
            .filter(|(index, _)| *index > 0)
            .map(|(index, _)| (&name[..index], &name[index + 1..]));
        let columns = format!("{QUEUE_COLUMNS},consumer_details");
        for (vhost, queue) in splits.chain([(DEFAULT_VHOST, name)]) {
            // An error is ignored here, because the request for the full list repeats and reports it.
            if let Ok(Some(queue)) = self.api.get_optional::<Queue>(&["queues", vhost, queue], &columns).await {
                return Ok(Some(queue).filter(|queue| queue.messages_ready.is_some()));
            }
        }
        Ok(None)
    }

    async fn fetch_alarms(&self) -> Result<Option<String>> {
        #[derive(Deserialize)]
        struct HealthCheck {
            alarms: Vec<Alarm>,
        }
        #[derive(Deserialize)]
        struct Alarm {
            node: String,
            resource: String,
        }
        let (status, body) = self.api.send_request(&["health", "checks", "alarms"], "").await?;
        let alarms =
            serde_json::from_slice::<HealthCheck>(&body).ok().filter(|_| status == StatusCode::SERVICE_UNAVAILABLE);
        Ok(alarms.map(|check| {
            Vec::from_iter(check.alarms.iter().map(|alarm| format!("{} on {}", alarm.resource, alarm.node))).join(", ")
        }))
    }

    /// Fails unless the account can read some vhost. The API returns an empty list, not an error, without permissions.
    async fn ensure_vhost_access(&self) -> Result<()> {
        #[derive(Deserialize)]
        struct Vhost {
            name: String,
        }
        for vhost in self.api.get::<Vec<Vhost>>(&["vhosts"], "name").await? {
            if self.api.send_request(&["queues", &vhost.name], "name").await?.0 == StatusCode::OK {
                return Ok(());
            }
        }
        bail!(
            "user {:?} can see no vhost; grant it permissions on each vhost to monitor (\"^$\" for all three is enough)",
            self.api.username()
        )
    }
}

/// Returns the group name of each queue: `queue` in the default vhost, and otherwise `vhost/queue`. If two names
/// collide, the slashes within their components are escaped as `%2F`.
fn build_group_names(queues: &[Queue]) -> Vec<String> {
    let format_name = |queue: &Queue, slash| match (queue.vhost.replace('/', slash), queue.name.replace('/', slash)) {
        (_, name) if queue.vhost == DEFAULT_VHOST => name,
        (vhost, name) => format!("{vhost}/{name}"),
    };
    let unescaped: Vec<_> = queues.iter().map(|queue| format_name(queue, "/")).collect();
    let mut seen = HashSet::default();
    let duplicates: HashSet<_> = unescaped.iter().filter(|name| !seen.insert(*name)).cloned().collect();
    unescaped
        .into_iter()
        .zip(queues)
        .map(|(unescaped, queue)| if duplicates.contains(&unescaped) { format_name(queue, "%2F") } else { unescaped })
        .collect()
}
