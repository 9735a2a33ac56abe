//! Uploads, lists, removes and tests the stored filters of routes.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use mqwarden_api::{
    ServiceError,
    filters::{FilterSource, FilterTestRequest, FilterTestResult, FilterTestSample, FilterView, compute_filter_etag},
    previews::MatchPreview,
};
use mqwarden_brokers::log::LogReader;
use mqwarden_config::{Cluster, Config, Route, parse::parse_name};
use mqwarden_core::{
    access::Grant,
    glob::Glob,
    log::LogRecord,
    records::{AuditAction, StoredFilter},
    text_search::TextSearch,
    version::{ExpectedVersion, Version},
};
use mqwarden_filter::{MessageFilter, ScriptRunner};
use mqwarden_i18n::{Translator, sanitize_text};
use mqwarden_recovery::sample::fetch_matching;
use mqwarden_relay::{PipelineKind, PipelineRegistry};
use mqwarden_store::Store;
use serde_json::{Value, json};

use super::patterns::build_section;
use crate::{auth::AuthorizedReader, state::ConfigHandle};

/// A filter test reads this many of the newest messages of each partition.
const TEST_MESSAGES_PER_PARTITION: i64 = 100;
const MAX_TEST_MESSAGES: u64 = 5000;
const TEST_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_TEST_SAMPLES: usize = 20;
const MAX_SAMPLE_BODY_BYTES: usize = 200;

fn list_routes(config: &Config, filter_name: &str) -> Vec<String> {
    let routes = config.routes.iter().filter(|(_, route)| route.stored_filter.as_deref() == Some(filter_name));
    routes.map(|(name, _)| name.to_string()).collect()
}

/// Whether `grant` may change the filter `name`: an admin, or an editor whose scope covers every route that uses it.
/// If no route does, the scope must cover `name`.
pub fn can_edit_filter(config: &Config, grant: &Grant, name: &str) -> bool {
    let mut patterns = Vec::from_iter(list_routes(config, name).iter().map(|route| Glob::from_name(route)));
    if patterns.is_empty() {
        patterns.push(Glob::from_name(name));
    }
    grant.can_edit_groups(&patterns)
}

/// Converts the etag of `latest` to its version number, which the store compares. Any other value is unchanged.
fn resolve_etag(expected_version: ExpectedVersion, latest: Option<&StoredFilter>) -> ExpectedVersion {
    match latest {
        Some(filter) if expected_version.0 == Some(compute_filter_etag(latest)) => {
            ExpectedVersion(Some(Version::from(filter.version)))
        }
        _ => expected_version,
    }
}

fn build_audited_fields(filter: &StoredFilter) -> Value {
    json!({"version": filter.version, "kind": filter.kind, "source": filter.source})
}

fn format_upload_summary(filter: &StoredFilter, routes: &[String], translator: &Translator) -> String {
    let version = filter.version.to_string();
    let route_list = translator.format_list(routes, usize::MAX);
    let ids = ["filter-saved", if routes.is_empty() { "filter-unused" } else { "filter-in-force" }];
    ids.map(|id| {
        translator.format_message(id, &[("name", &filter.name), ("version", &version), ("routes", &route_list)])
    })
    .join(" ")
}

pub struct FilterService {
    store: Store,
    config: ConfigHandle,
    /// `None` in a command, which runs no routes.
    pipelines: Option<Arc<PipelineRegistry>>,
}

impl FilterService {
    pub(crate) fn new(store: Store, config: ConfigHandle, pipelines: Arc<PipelineRegistry>) -> Self {
        Self { store, config, pipelines: Some(pipelines) }
    }

    pub fn without_pipelines(store: Store, config: ConfigHandle) -> Self {
        Self { store, config, pipelines: None }
    }

    /// Returns the latest version of each filter whose name matches `search`.
    pub async fn list_filters(
        &self,
        _: &AuthorizedReader,
        search: &TextSearch,
        offset: u64,
        limit: u64,
    ) -> Result<Vec<StoredFilter>, ServiceError> {
        Ok(self.store.search_filters(search, offset, limit).await?)
    }

    /// Returns the versions of the filter `name`, newest first, or an empty list if it does not exist.
    pub async fn find_versions(
        &self,
        _: &AuthorizedReader,
        name: &str,
        offset: u64,
        limit: u64,
    ) -> Result<Vec<StoredFilter>, ServiceError> {
        if parse_name(name).is_err() {
            return Ok(Vec::new());
        }
        Ok(self.store.list_filter_versions(name, offset, limit).await?)
    }

    /// Like `find_versions`, but returns `ServiceError::NotFound` if the first page is empty.
    pub async fn list_versions(
        &self,
        reader: &AuthorizedReader,
        name: &str,
        offset: u64,
        limit: u64,
    ) -> Result<Vec<StoredFilter>, ServiceError> {
        let versions = self.find_versions(reader, name, offset, limit).await?;
        if versions.is_empty() && offset == 0 { Err(ServiceError::NotFound("filter")) } else { Ok(versions) }
    }

    pub fn list_routes_using(&self, _: &AuthorizedReader, filter_name: &str) -> Vec<String> {
        list_routes(&self.config.get(), filter_name)
    }

    /// Returns whether `name` is free for a new filter, and the routes that would use it.
    pub async fn preview_new_filter(
        &self,
        reader: &AuthorizedReader,
        name: &str,
        translator: &Translator,
    ) -> Result<MatchPreview, ServiceError> {
        reader.authorize(Grant::can_edit)?;
        let name = parse_name(name).map_err(ServiceError::for_field("name"))?;
        let latest = self.store.list_filter_versions(&name, 0, 1).await?.pop();
        let routes = self.list_routes_using(reader, &name);
        let message_id = match &latest {
            Some(_) => Some("filter-name-taken"),
            None if !can_edit_filter(&self.config.get(), &reader.grant, &name) => Some("pattern-out-of-scope"),
            None => routes.is_empty().then_some("filter-unused"),
        };
        let version = latest.map(|filter| filter.version.to_string()).unwrap_or_default();
        let arguments: [(&str, &str); 3] =
            [("name", &name), ("pattern", routes.first().unwrap_or(&name)), ("version", &version)];
        Ok(MatchPreview {
            warnings: Vec::from_iter(message_id.map(|id| translator.format_message(id, &arguments))),
            sections: Vec::from_iter(build_section("route", "filter-routes", routes.iter().cloned(), translator)),
        })
    }

    /// Validates `source` and stores it as the next version of the filter `name`. This instance's routes use it before
    /// the call returns, and those of other instances within a second.
    pub async fn upload_filter(
        &self,
        reader: &AuthorizedReader,
        name: &str,
        source: FilterSource,
        expected_version: ExpectedVersion,
        translator: &Translator,
    ) -> Result<FilterView, ServiceError> {
        reader.authorize(|grant| can_edit_filter(&self.config.get(), grant, name))?;
        let name = parse_name(name).map_err(ServiceError::for_field("name"))?;
        compile_filter(&source).await?;
        let previous = self.store.list_filter_versions(&name, 0, 1).await?.pop();
        let previous_version = previous.as_ref().map_or(0, |filter| filter.version);
        resolve_etag(expected_version, previous.as_ref()).check(Version::from(previous_version))?;
        let filter = StoredFilter {
            name,
            version: previous_version + 1,
            kind: source.kind,
            source: source.source,
            author: reader.name.clone(),
            created_at: Timestamp::now(),
        };
        let audit_entry = reader
            .build_audit_entry(AuditAction::FilterUpload, &filter.name, "")
            .with_diff(previous.as_ref().map(build_audited_fields).as_ref(), Some(&build_audited_fields(&filter)));
        self.store.add_filter(&filter, &audit_entry).await?;
        for pipeline in self.pipelines.iter().flat_map(|pipelines| pipelines.list_pipelines(PipelineKind::Route)) {
            if let Some(route) = pipeline.as_route() {
                route.apply_stored_filter(&filter);
            }
        }
        let routes = self.list_routes_using(reader, &filter.name);
        let summary = Some(format_upload_summary(&filter, &routes, translator));
        Ok(FilterView { summary, ..FilterView::new(filter, routes) })
    }

    pub async fn remove_filter(
        &self,
        reader: &AuthorizedReader,
        name: &str,
        expected_version: ExpectedVersion,
    ) -> Result<(), ServiceError> {
        reader.authorize(|grant| can_edit_filter(&self.config.get(), grant, name))?;
        if let Some(route) = self.list_routes_using(reader, name).first() {
            let message = format!("cannot remove filter {name}: route {route} uses it; change the route first");
            return Err(ServiceError::invalid("name", message));
        }
        let latest = self.list_versions(reader, name, 0, 1).await?.pop();
        let audit_entry = reader
            .build_audit_entry(AuditAction::FilterRemove, name, "")
            .with_diff(latest.as_ref().map(build_audited_fields).as_ref(), None);
        Ok(self.store.remove_filter(name, resolve_etag(expected_version, latest.as_ref()), &audit_entry).await?)
    }

    /// Evaluates a filter on the newest messages of a topic. The result contains payloads, so an editor may test only
    /// on the source topics of the routes in its scope.
    pub async fn test_filter(
        &self,
        reader: &AuthorizedReader,
        request: FilterTestRequest,
    ) -> Result<FilterTestResult, ServiceError> {
        let config = self.config.get();
        // The name is trimmed first: with a space it would match a wildcard and miss the route's `exclude`.
        let topic = request.topic.trim();
        let reads_topic =
            |route: &Route| *route.cluster.name == request.cluster && route.subscription.selector().matches(topic);
        reader.authorize(|grant| {
            grant.is_admin()
                || config
                    .routes
                    .iter()
                    .any(|(name, route)| grant.can_edit_groups(&[Glob::from_name(name)]) && reads_topic(route))
        })?;
        let cluster = config.clusters.get(&*request.cluster).ok_or(ServiceError::NotFound("cluster"))?;
        let filter = compile_filter(&request.filter).await?;
        let subject = format!("{} / {}", cluster.name, sanitize_text(topic));
        self.store.record_audit_entry(&reader.build_audit_entry(AuditAction::FilterTest, &subject, "")).await?;
        let message = match tokio::time::timeout(TEST_TIMEOUT, sample_topic(cluster, topic, &filter)).await {
            Ok(Ok(result)) => return Ok(result),
            Ok(Err(error)) => format!("{error:#}"),
            Err(_) => format!("testing the filter on {subject} timed out after {TEST_TIMEOUT:?}"),
        };
        Err(ServiceError::invalid("topic", message))
    }
}

async fn compile_filter(source: &FilterSource) -> Result<MessageFilter, ServiceError> {
    let filter =
        MessageFilter::default().with_source(source.kind, &source.source).map_err(ServiceError::for_field("source"))?;
    filter.validate_script().await.map_err(ServiceError::for_field("source"))
}

async fn sample_topic(cluster: &Cluster, topic: &str, filter: &MessageFilter) -> anyhow::Result<FilterTestResult> {
    let reader = LogReader::open(&cluster.settings, topic).await?;
    let mut ranges = reader.list_ranges().await?;
    ranges.iter_mut().for_each(|range| range.start = range.start.max(range.end - TEST_MESSAGES_PER_PARTITION));
    let mut stream = reader.read_ranges(&ranges)?;
    let mut script_runner = ScriptRunner::default();
    let mut result = FilterTestResult::default();
    while result.read < MAX_TEST_MESSAGES {
        let Some(batch) = fetch_matching(&mut script_runner, filter, &mut stream).await? else { break };
        result.read += batch.read_count;
        for (LogRecord { message, .. }, error) in batch.records {
            if error.is_some() {
                result.failed += 1;
            } else {
                result.matched += 1;
            }
            if result.samples.len() < MAX_TEST_SAMPLES {
                let body_prefix = &message.payload[..message.payload.len().min(MAX_SAMPLE_BODY_BYTES)];
                result.samples.push(FilterTestSample {
                    body: String::from_utf8_lossy(body_prefix).into_owned(),
                    key: message.key.map(|key| key.to_string_lossy().into_owned()),
                    error,
                });
            }
        }
    }
    Ok(result)
}
