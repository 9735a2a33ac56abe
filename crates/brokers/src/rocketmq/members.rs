//! Merges a group's members from all masters and proxies, and detects inconsistencies between them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use mqwarden_core::{
    Name,
    snapshot::{Condition, Member, PartitionId, Tags},
};
use mqwarden_rocketmq::{
    Connection,
    admin::{Queue, RunningInfo, Subscription},
};

use super::{
    master::{Master, OnlineGroups},
    names::RETRY_PREFIX,
    running_info::RunningInfoCache,
    subscribe::is_route_client_id,
};

#[derive(Default)]
pub struct Members<'a> {
    /// By client id, the member and a master connection that can relay requests to it.
    pub clients: BTreeMap<&'a str, (Arc<Member>, Option<&'a Arc<Connection>>)>,
    pub is_broadcast: bool,
    /// A pull consumer leaves commits to the application, which may store its offsets elsewhere.
    pub has_pull_consumer: bool,
    /// The number of additional processes that use another process's client id.
    pub duplicate_id_count: u32,
    pub conditions: Vec<Condition>,
    /// A server failed to list the group's clients.
    pub is_incomplete: bool,
    registered_subscriptions: Vec<&'a Subscription>,
    running_infos: Vec<(Arc<Member>, &'a RunningInfo)>,
    has_all_running_infos: bool,
}

impl<'a> Members<'a> {
    pub fn from_servers(group: &str, masters: &'a [Master], proxies: &'a [OnlineGroups]) -> Self {
        let mut members = Self::default();
        let on_masters = masters.iter().map(|master| (&master.consumers, Some(&master.connection)));
        for (online, connection) in on_masters.chain(proxies.iter().map(|online| (online, None))) {
            let consumers = match online.get(group) {
                None => continue,
                Some(Ok(consumers)) => consumers,
                Some(Err(error)) => {
                    members.is_incomplete = true;
                    members.conditions.push(Condition::Unreadable(error.to_string()));
                    continue;
                }
            };
            members.is_broadcast |= consumers.message_model == "BROADCASTING";
            members.has_pull_consumer |= consumers.consume_type == "CONSUME_ACTIVELY" && connection.is_some();
            members.registered_subscriptions.extend(consumers.subscription_table.values());
            let mut ids = BTreeSet::new();
            let mut duplicate_id_count = 0;
            for client in &consumers.connection_set {
                // Proxies share their registrations, so only a broker's list can show one id in two processes.
                if !ids.insert(&client.client_id) && connection.is_some() {
                    duplicate_id_count += 1;
                    members.conditions.push(Condition::DuplicateClientId(client.client_id.clone()));
                }
                members.clients.entry(&client.client_id).or_insert_with(|| {
                    let host = crate::net::parse_host(client.client_addr.trim_start_matches('/')).to_owned();
                    let port = client.client_addr.rsplit(':').next().and_then(|port| port.parse().ok());
                    (Arc::new(Member { host, port, client_id: client.client_id.clone() }), connection)
                });
            }
            members.duplicate_id_count = members.duplicate_id_count.max(duplicate_id_count);
        }
        if members.registered_subscriptions.iter().any(|subscription| subscription.expression_type == "SQL92") {
            members.conditions.push(Condition::SqlFilter);
        }
        if members.is_broadcast {
            // Every broadcast consumer reads all queues, so a duplicate id is harmless.
            members.conditions.retain(|condition| !matches!(condition, Condition::DuplicateClientId(_)));
            members.conditions.push(Condition::Broadcast);
        }
        members
    }

    /// Adds the running info of each client from `cache`.
    pub fn add_running_infos(&mut self, group: &str, cache: &'a RunningInfoCache) {
        self.has_all_running_infos = !self.clients.is_empty();
        for (id, (member, _)) in &self.clients {
            let entry = cache.get(group, id);
            self.has_all_running_infos &= entry.is_some_and(|entry| entry.is_current);
            self.running_infos.extend(entry.and_then(|entry| entry.info.as_ref()).map(|info| (member.clone(), info)));
        }
        let iter_infos = || self.running_infos.iter().map(|(_, info)| *info);
        let is_route = self.clients.keys().all(|client_id| is_route_client_id(client_id));
        let conflict = find_subscription_conflict(&Vec::from_iter(iter_infos()), is_route);
        self.conditions.extend(conflict);
        // POP consumers share all queues, and a pull consumer may not report its queues.
        let has_assigned_queues =
            iter_infos().all(|info| info.mq_pop_table.is_empty()) && iter_infos().any(|info| !info.mq_table.is_empty());
        if self.has_all_running_infos && has_assigned_queues && !self.is_broadcast {
            self.conditions.push(Condition::OwnersKnown);
        }
        if self.is_broadcast && self.running_infos.len() < self.clients.len() {
            self.conditions.push(Condition::Unreadable("a broadcast consumer has not reported its offsets".into()));
        }
    }

    /// Returns whether any client currently reports consume failures for `topic`.
    pub fn is_failing_topic(&self, topic: &str) -> bool {
        self.running_infos
            .iter()
            .any(|(_, info)| info.status_table.get(topic).is_some_and(|status| status.failed_per_second > 0.0))
    }

    /// Returns `None` if no client is connected, or if only pull consumers without subscriptions are.
    pub fn get_subscriptions(&self) -> Option<BTreeMap<Name, Tags>> {
        let client_subscriptions = self.running_infos.iter().flat_map(|(_, info)| &info.subscription_set);
        let mut topics = BTreeMap::new();
        for subscription in self
            .registered_subscriptions
            .iter()
            .copied()
            .chain(client_subscriptions)
            .filter(|subscription| !subscription.topic.starts_with(RETRY_PREFIX))
        {
            let tags = get_tag_codes(subscription);
            // If members subscribe to different tags, no tag filter is assumed.
            let entry = topics.entry(Name::from(&*subscription.topic)).or_insert_with(|| tags.clone());
            entry.take_if(|existing| Some(&*existing) != tags.as_ref());
        }
        (!topics.is_empty()).then_some(topics)
    }

    /// Returns the member that is assigned the queue, and its local offset. Of several members, selects the lowest
    /// offset.
    pub fn find_owner(&self, partition_id: &PartitionId) -> Option<(Arc<Member>, Option<i64>)> {
        if self.running_infos.is_empty() || self.running_infos.iter().any(|(_, info)| !info.mq_pop_table.is_empty()) {
            let (single_member, _) = self.clients.values().next().filter(|_| self.clients.len() == 1)?;
            return Some((single_member.clone(), None));
        }
        let queue = Queue {
            topic: partition_id.topic.to_string(),
            broker: partition_id.broker.as_deref()?.to_owned(),
            id: partition_id.index?,
        };
        let owners = self.running_infos.iter().filter_map(|(member, info)| Some((member, info.mq_table.get(&queue)?)));
        let (member, process_queue) = owners
            .filter(|(_, process_queue)| !process_queue.dropped)
            .min_by_key(|(_, process_queue)| process_queue.get_unconsumed_offset())?;
        Some((member.clone(), process_queue.get_unconsumed_offset()))
    }
}

fn get_tag_codes(subscription: &Subscription) -> Tags {
    let codes = BTreeSet::from_iter(subscription.code_set.iter().copied());
    (subscription.expression_type != "SQL92" && !codes.is_empty()).then(|| codes.into_iter().collect())
}

/// Returns a condition if the subscriptions in `infos` differ in a way that leaves messages unconsumed.
///
/// Stock clients divide a topic's queues among all members, even those that do not subscribe to it. A route's instances
/// divide them among those that do, so with `is_route` only different tags for one topic conflict.
fn find_subscription_conflict(infos: &[&RunningInfo], is_route: bool) -> Option<Condition> {
    if is_route && !has_tag_conflict(infos) {
        return None;
    }
    let descriptions = BTreeSet::from_iter(infos.iter().copied().map(format_subscriptions));
    let mut descriptions = descriptions.into_iter().filter(|text| !text.is_empty());
    Some(Condition::SubscriptionsDiffer { one: descriptions.next()?, other: descriptions.next()? })
}

fn has_tag_conflict(infos: &[&RunningInfo]) -> bool {
    let mut tags_by_topic = BTreeMap::<&str, Tags>::new();
    for subscription in infos.iter().flat_map(|info| &info.subscription_set) {
        let tags = get_tag_codes(subscription);
        if *tags_by_topic.entry(subscription.topic.as_str()).or_insert_with(|| tags.clone()) != tags {
            return true;
        }
    }
    false
}

/// Formats the subscriptions in `info` canonically, so that `A || B` equals `B||A`.
fn format_subscriptions(info: &RunningInfo) -> String {
    let descriptions =
        info.subscription_set.iter().filter(|subscription| !subscription.topic.starts_with(RETRY_PREFIX)).map(
            |subscription| {
                let parts: BTreeSet<_> =
                    subscription.sub_string.split("||").map(str::trim).filter(|tag| !tag.is_empty()).collect();
                let expression = if parts.is_empty() { "*".into() } else { Vec::from_iter(parts).join(" || ") };
                format!("{} ({expression})", subscription.topic)
            },
        );
    Vec::from_iter(descriptions.collect::<BTreeSet<_>>()).join(", ")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn build_running_info(topics: &[&str], tag: char) -> RunningInfo {
        let build_subscription = |topic: &&str| json!({"topic": topic, "subString": tag, "codeSet": [u32::from(tag)]});
        let subscriptions = Vec::from_iter(topics.iter().map(build_subscription));
        serde_json::from_value(json!({"subscriptionSet": subscriptions})).unwrap()
    }

    #[test]
    fn route_instances_conflict_only_in_the_tags_of_one_topic() {
        let first = build_running_info(&["orders"], 'A');
        let other_topics = build_running_info(&["orders", "payments"], 'A');
        let other_tags = build_running_info(&["orders"], 'B');
        assert!(find_subscription_conflict(&[&first, &other_topics], true).is_none());
        assert!(find_subscription_conflict(&[&first, &other_tags], true).is_some());
        assert!(find_subscription_conflict(&[&first, &other_topics], false).is_some());
        assert!(find_subscription_conflict(&[&first, &first], false).is_none());
    }
}
