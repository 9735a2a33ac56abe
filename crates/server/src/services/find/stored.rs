//! Finds the matches of a search among the messages that outboxes, routes and skips have stored.

use std::{sync::Arc, time::Duration};

use mqwarden_api::find::StoredMatch;
use mqwarden_config::Cluster;
use mqwarden_core::{
    Name,
    access::Grant,
    log::LogRecord,
    records::{MessageQuery, SkipRecord, SkippedFilter, SkippedMessage},
    search::PipelineCoverage,
};
use mqwarden_recovery::{
    find::{Criterion, SearchQuery},
    skip::resolve_cluster_key,
};
use mqwarden_relay::Pipeline;
use mqwarden_store::Store;
use tokio::time::timeout;

use crate::services::dead_letters::can_edit_pipeline;

/// Bounds the lookups of one page in one outbox or route.
const PIPELINE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_SKIPPED_MATCHES: u64 = 100;

/// Logs the cause, which can name hosts and database accounts, and returns a message for the client.
fn report_store_error(label: &str, error: &mqwarden_store::Error) -> String {
    tracing::warn!(%error, subject = label, "searching stored messages failed");
    "the database query failed; the log has the cause".to_owned()
}

/// Runs `lookup`, which returns whether it was truncated, and records its outcome in `coverage`.
async fn run_lookup(coverage: &mut PipelineCoverage, lookup: impl Future<Output = mqwarden_store::Result<bool>>) {
    match timeout(PIPELINE_TIMEOUT, lookup).await {
        Ok(Ok(is_truncated)) => coverage.is_truncated |= is_truncated,
        Ok(Err(error)) => coverage.error = Some(report_store_error(&coverage.label, &error)),
        Err(_) => coverage.error = Some(format!("the lookup timed out after {PIPELINE_TIMEOUT:?}")),
    }
}

/// Appends the matches of `query` in each of `pipelines` to `matches`.
pub async fn search_pipelines(
    pipelines: &[Arc<Pipeline>],
    query: &SearchQuery,
    grant: &Grant,
    matches: &mut Vec<StoredMatch>,
) -> Vec<PipelineCoverage> {
    let mut coverages = Vec::new();
    for pipeline in pipelines {
        let mut coverage = pipeline.build_search_coverage();
        // Which messages a filter matches reveals their payloads.
        coverage.is_forbidden =
            matches!(query.criterion, Criterion::Filter { .. }) && !can_edit_pipeline(grant, pipeline);
        if !coverage.is_forbidden {
            run_lookup(&mut coverage, Box::pin(pipeline.find_messages(query, matches))).await;
        }
        coverages.push(coverage);
    }
    coverages
}

/// Appends the messages that have the ids of `records` to `matches`. A pipeline that has failed is not tried again.
pub async fn find_records(
    pipelines: &[Arc<Pipeline>],
    records: &[LogRecord],
    coverages: &mut [PipelineCoverage],
    matches: &mut Vec<StoredMatch>,
) {
    for pipeline in pipelines {
        let label = pipeline.format_label();
        let coverage = coverages.iter_mut().find(|coverage| coverage.label == label && coverage.error.is_none());
        if let Some(coverage) = coverage {
            run_lookup(coverage, find_records_in_pipeline(pipeline, records, matches)).await;
        }
    }
}

async fn find_records_in_pipeline(
    pipeline: &Pipeline,
    records: &[LogRecord],
    matches: &mut Vec<StoredMatch>,
) -> mqwarden_store::Result<bool> {
    let mut is_truncated = false;
    for LogRecord { message, .. } in records {
        is_truncated |= pipeline.find_queued_messages(MessageQuery::Id(&message.id), &message.topic, matches).await?;
    }
    Ok(is_truncated)
}

pub struct SkipLookup {
    store: Option<Store>,
    cluster_key: Option<Name>,
    /// After an error, no further lookup is attempted.
    pub error: Option<String>,
}

impl SkipLookup {
    pub fn new(store: Option<Store>) -> Self {
        Self { store, cluster_key: None, error: None }
    }

    /// Returns the store and the name of `cluster` in it, or `None` if there is no store or `error` is set.
    async fn resolve_store(&mut self, cluster: &Cluster) -> Option<(Store, Name)> {
        let store = self.store.clone().filter(|_| self.error.is_none())?;
        if self.cluster_key.is_none() {
            let result = resolve_cluster_key(cluster).await;
            self.cluster_key = result.inspect_err(|error| self.error = Some(error.to_string())).ok();
        }
        Some((store, self.cluster_key.clone()?))
    }

    fn record_result<T>(&mut self, result: mqwarden_store::Result<T>) -> Option<T> {
        result.inspect_err(|error| self.error = Some(report_store_error("skipped messages", error))).ok()
    }

    /// Returns the skips of the messages of `cluster` that have `message_id`, or `None` after an error.
    pub async fn list_records(&mut self, cluster: &Cluster, message_id: &str) -> Option<Vec<SkipRecord>> {
        let Some((store, cluster_key)) = self.resolve_store(cluster).await else {
            return self.error.is_none().then(Vec::new);
        };
        let result = store.list_skip_records(&cluster_key, message_id, MAX_SKIPPED_MATCHES).await;
        self.record_result(result)
    }

    /// Returns the skipped messages of `cluster` that have `key` and `message_id`.
    async fn list_messages(
        &mut self,
        cluster: &Cluster,
        key: Option<&str>,
        message_id: Option<&str>,
    ) -> Option<Vec<SkippedMessage>> {
        let (store, cluster_key) = self.resolve_store(cluster).await?;
        let filter = SkippedFilter {
            cluster: Some(&cluster_key),
            key: key.map(str::as_bytes),
            message_id,
            ..SkippedFilter::default()
        };
        let result = store.list_newest_skipped_messages(&filter, MAX_SKIPPED_MATCHES).await;
        self.record_result(result)
    }

    /// Returns the skipped messages that have the key or the id of `query`, which the broker may no longer have.
    pub async fn find_stored_matches(&mut self, cluster: &Cluster, query: &SearchQuery) -> Vec<StoredMatch> {
        let messages = match &query.criterion {
            Criterion::Key(key) => self.list_messages(cluster, Some(key), None).await,
            Criterion::Id(id) => self.list_messages(cluster, None, Some(id)).await,
            Criterion::Filter { .. } => None,
        };
        let is_from_topic =
            |skipped: &SkippedMessage| *skipped.topic == *query.topic || skipped.message.topic == query.topic;
        let build_match = |skipped: SkippedMessage| StoredMatch {
            kind: "group".to_owned(),
            name: skipped.group.to_string(),
            state: skipped.state.as_str().to_owned(),
            number: Some(skipped.number),
            id: skipped.message.id,
            key: skipped.message.key.map(|key| key.to_string_lossy().into_owned()),
            at: skipped.skipped_at.to_string(),
            reason: String::new(),
        };
        messages.into_iter().flatten().filter(is_from_topic).map(build_match).collect()
    }
}
