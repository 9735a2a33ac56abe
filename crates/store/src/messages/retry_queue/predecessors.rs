//! Key order across a route's rename.
//!
//! A predecessor is another route that read the same source and still has stored messages. Its rows block the later
//! rows of their keys here, so such a key has only blocked rows here until the predecessor's are moved or dropped.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use mqwarden_core::{delivery::retry_queue::RowState, glob::Glob};
use parking_lot::RwLock;
use sea_orm::ConnectionTrait;
use serde::{Deserialize, Serialize};

use super::{
    RetryQueue,
    state::{UNDELIVERED_STATES, format_states},
};
use crate::{Result, Store, repositories::values, sql, store::with_timeout};

const SOURCE_KEY_PREFIX: &str = "subscription:";

/// Identifies the subscription that a route reads.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RouteSource {
    pub cluster_name: String,
    pub addresses: Vec<String>,
    /// The topic or the queue. Empty if `patterns` is not.
    pub topic: String,
    /// The names and patterns of a route that can read several topics or queues.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub patterns: Vec<Glob>,
    /// The queues that the wildcards of `patterns` skip. A route with a group has none, because no other configured
    /// route can have that group.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub excluded: Vec<Glob>,
    /// Those of the route's queue names and patterns that are spelled like retry or dead-letter queues. An ordinary
    /// wildcard skips such queues.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub reserved: Vec<Glob>,
    /// Empty for a queue.
    pub group: String,
}

impl RouteSource {
    /// Returns whether a route with one source can have read the messages of a route with the other.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let is_same_cluster = self.cluster_name == other.cluster_name
            || self.addresses.iter().any(|address| other.addresses.contains(address));
        is_same_cluster && self.group == other.group && (self.covers_topic_of(other) || other.covers_topic_of(self))
    }

    fn covers_topic_of(&self, other: &Self) -> bool {
        let is_skipped_by = |pattern: &Glob, other_pattern: &Glob| {
            pattern.as_literal().is_none()
                && (self.excluded.iter().any(|excluded| excluded.covers(other_pattern))
                    || (other.reserved.contains(other_pattern) && !self.reserved.contains(pattern)))
        };
        let is_covered = |other_pattern: &Glob| {
            self.patterns.iter().any(|pattern| pattern.covers(other_pattern) && !is_skipped_by(pattern, other_pattern))
        };
        if self.patterns.is_empty() {
            self.topic == other.topic
        } else if other.patterns.is_empty() {
            is_covered(&Glob::from_name(&other.topic))
        } else {
            other.patterns.iter().any(is_covered)
        }
    }
}

/// The pipeline key of each predecessor.
#[derive(Clone, Default)]
pub struct Predecessors(Arc<RwLock<Vec<String>>>);

impl Predecessors {
    fn get_pipeline_keys(&self) -> Vec<String> {
        self.0.read().clone()
    }

    fn set_pipeline_keys(&self, pipeline_keys: Vec<String>) {
        *self.0.write() = pipeline_keys;
    }
}

/// Returns, for each of `keys`, the id of its first undelivered row in any of `pipeline_keys`.
pub(super) async fn find_first_ids(
    connection: &impl ConnectionTrait,
    pipeline_keys: &[String],
    keys: &BTreeSet<i64>,
) -> Result<HashMap<i64, i64>> {
    let pipeline_keys = pipeline_keys.join("','");
    let mut first_ids = HashMap::new();
    for key_list in sql::build_lists(keys) {
        let query = format!(
            "SELECT lane, MIN(id) FROM mqwarden_shelf \
             WHERE flow IN ('{pipeline_keys}') AND state IN ({}) AND lane IN ({key_list}) GROUP BY lane",
            format_states(UNDELIVERED_STATES)
        );
        for row in sql::query_rows(connection, &query, Vec::new()).await? {
            first_ids.insert(sql::get_value(&row, 0)?, sql::get_value(&row, 1)?);
        }
    }
    Ok(first_ids)
}

impl Store {
    /// Returns the stored source of each route, configured or not, by pipeline key.
    async fn load_route_sources(&self) -> Result<HashMap<String, RouteSource>> {
        let query = format!("SELECT name, value FROM mqwarden_values WHERE name LIKE '{SOURCE_KEY_PREFIX}route:%'");
        let mut sources = HashMap::new();
        for row in with_timeout(sql::query_rows(&self.db, &query, Vec::new())).await? {
            let pipeline_key = sql::get_value::<String>(&row, 0)?.split_off(SOURCE_KEY_PREFIX.len());
            // An unreadable record is another route's, or is about to be replaced, and must not stop this route.
            sources.extend(
                serde_json::from_str(&sql::get_value::<String>(&row, 1)?).ok().map(|source| (pipeline_key, source)),
            );
        }
        Ok(sources)
    }

    /// Returns the pipeline key of each route that may have a predecessor, because another has the same stored source.
    pub async fn list_routes_with_shared_source(&self) -> Result<BTreeSet<String>> {
        let sources = self.load_route_sources().await?;
        let mut pipeline_keys = BTreeSet::new();
        for (pipeline_key, source) in &sources {
            let mut same_group = sources.iter().filter(|(_, other)| other.group == source.group);
            if same_group.any(|(other_key, other)| other_key != pipeline_key && other.is_same_as(source)) {
                pipeline_keys.insert(pipeline_key.clone());
            }
        }
        Ok(pipeline_keys)
    }
}

impl RetryQueue {
    pub async fn save_source(&self, source: &RouteSource) -> Result<()> {
        with_timeout(values::save_value(
            &self.store.writer,
            &format!("{SOURCE_KEY_PREFIX}{}", self.pipeline_key),
            source,
        ))
        .await
    }

    pub fn has_predecessors(&self) -> bool {
        !self.predecessors.get_pipeline_keys().is_empty()
    }

    /// Returns the other routes, configured or not, whose stored source is this route's.
    pub(super) async fn find_pipelines_with_same_source(&self) -> Result<Vec<String>> {
        let mut sources = self.store.load_route_sources().await?;
        let Some(local_source) = sources.remove(&self.pipeline_key) else { return Ok(Vec::new()) };
        Ok(sources
            .into_iter()
            .filter(|(_, source)| source.is_same_as(&local_source))
            .map(|(pipeline_key, _)| pipeline_key)
            .collect())
    }

    /// Reads the predecessors from the store, and releases the keys that they no longer block.
    pub async fn refresh_predecessors(&self) -> Result<()> {
        let same_source_pipelines = self.find_pipelines_with_same_source().await?;
        let mut active_pipelines = Vec::new();
        for pipeline_key in &same_source_pipelines {
            // A running predecessor can still store messages, so its lease is checked before its rows.
            if self.store.is_lease_held(pipeline_key).await? || self.store.has_undelivered_rows(pipeline_key).await? {
                active_pipelines.push(pipeline_key.clone());
            }
        }
        if !same_source_pipelines.is_empty() || self.has_predecessors() {
            // An emptied predecessor stays in the list until its keys have heads here; see `find_keys_with_rows`.
            self.predecessors.set_pipeline_keys(
                BTreeSet::from_iter(same_source_pipelines.into_iter().chain(self.predecessors.get_pipeline_keys()))
                    .into_iter()
                    .collect(),
            );
            self.promote_keys_without_head().await?;
            self.predecessors.set_pipeline_keys(active_pipelines);
        }
        Ok(())
    }

    async fn promote_keys_without_head(&self) -> Result<()> {
        let mut last_key = 0;
        loop {
            let query = format!(
                "SELECT lane {} AND lane > {last_key} GROUP BY lane \
                 HAVING MIN(state) = {blocked} AND MAX(state) = {blocked} ORDER BY lane LIMIT {}",
                self.build_from_clause(UNDELIVERED_STATES),
                sql::MAX_LIST_LENGTH,
                blocked = RowState::Blocked as i64
            );
            let promote_page = async {
                let transaction = self.store.begin_unfenced_transaction(&self.pipeline_key).await?;
                let keys = sql::query_column::<i64>(&transaction, &query).await?;
                self.promote_heads(&transaction, keys.iter().copied().collect()).await?;
                transaction.commit().await?;
                Ok(keys)
            };
            match with_timeout(promote_page).await?.get(sql::MAX_LIST_LENGTH - 1) {
                Some(key) => last_key = *key,
                None => return Ok(()),
            }
        }
    }

    /// Returns those of `keys` that have rows here or in a predecessor. Without predecessors it returns `None`:
    /// each key that has rows then has a head.
    pub(super) async fn find_keys_with_rows(&self, keys: &BTreeSet<i64>) -> Result<Option<BTreeSet<i64>>> {
        let mut pipeline_keys = self.predecessors.get_pipeline_keys();
        if pipeline_keys.is_empty() {
            return Ok(None);
        }
        pipeline_keys.push(self.pipeline_key.clone());
        Ok(Some(find_first_ids(&self.store.db, &pipeline_keys, keys).await?.into_keys().collect()))
    }

    /// Returns those of `keys` whose first row is in a predecessor.
    pub(super) async fn find_keys_blocked_by_predecessors(
        &self,
        connection: &impl ConnectionTrait,
        keys: &BTreeSet<i64>,
    ) -> Result<BTreeSet<i64>> {
        let pipeline_keys = self.predecessors.get_pipeline_keys();
        if pipeline_keys.is_empty() {
            return Ok(BTreeSet::new());
        }
        let mut predecessor_ids = find_first_ids(connection, &pipeline_keys, keys).await?;
        let shared_keys = predecessor_ids.keys().copied().collect();
        let local_ids = find_first_ids(connection, std::slice::from_ref(&self.pipeline_key), &shared_keys).await?;
        predecessor_ids.retain(|key, id| local_ids.get(key).is_none_or(|local_id| *id < *local_id));
        Ok(predecessor_ids.into_keys().collect())
    }
}
