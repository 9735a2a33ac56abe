//! Authorizes, limits and audits searches for messages. A request reads for a short time and returns a cursor, so the
//! server keeps no state, and a search stops when its client stops sending requests.

mod session;
mod stored;

use std::{sync::Arc, time::Duration};

use jiff::{Timestamp, tz::TimeZone};
use mqwarden_api::{
    ServiceError,
    find::{FindPage, FindRequest},
};
use mqwarden_core::{
    access::{Grant, Role},
    records::AuditAction,
    report::GroupReport,
};
use mqwarden_i18n::{Translator, sanitize_text};
use mqwarden_recovery::find::{Criterion, SearchQuery};
use mqwarden_relay::{PipelineKind, PipelineRegistry};
use mqwarden_store::Store;
pub use session::{SearchSession, SearchSources};
use tokio::{sync::Semaphore, time::timeout};

use crate::{
    auth::AuthorizedReader,
    state::{ConfigHandle, ReportCache},
};

const MAX_CONCURRENT_PAGES: usize = 4;
/// How long a request waits for one of the `MAX_CONCURRENT_PAGES` permits.
const PERMIT_TIMEOUT: Duration = Duration::from_secs(10);
const PAGE_DURATION: Duration = Duration::from_secs(2);

pub struct FindService {
    store: Store,
    config: ConfigHandle,
    reports: ReportCache,
    pipelines: Arc<PipelineRegistry>,
    page_permits: Semaphore,
}

impl FindService {
    pub(crate) fn new(
        store: Store,
        config: ConfigHandle,
        reports: ReportCache,
        pipelines: Arc<PipelineRegistry>,
    ) -> Self {
        Self { store, config, reports, pipelines, page_permits: Semaphore::new(MAX_CONCURRENT_PAGES) }
    }

    /// Returns the first page of a search, or the page after `request.cursor`.
    pub async fn find_messages(
        &self,
        reader: &AuthorizedReader,
        request: &FindRequest,
        translator: &'static Translator,
    ) -> Result<FindPage, ServiceError> {
        reader.authorize(Grant::can_edit)?;
        let config = self.config.get();
        let time_zone = config.time_zone.clone().unwrap_or_else(TimeZone::system);
        let query = SearchQuery::parse(request, Timestamp::now(), &time_zone)?;
        let cluster = config.clusters.get(&*request.cluster).ok_or(ServiceError::NotFound("cluster"))?;
        reader.authorize(|grant| self.can_search_topic(grant, &cluster.name, &query.topic))?;
        let _permit = timeout(PERMIT_TIMEOUT, self.page_permits.acquire())
            .await
            .map_err(|_| ServiceError::RateLimited(PAGE_DURATION))?;

        let subject = format!("{} / {}", cluster.name, sanitize_text(&query.topic));
        let audit_entry = reader.build_audit_entry(AuditAction::MessageFind, subject, format_audit_detail(&query));
        let is_continuation = query.is_continuation;
        if !is_continuation {
            self.store.record_audit_entry(&audit_entry).await?;
        }
        let sources = SearchSources {
            cluster: cluster.clone(),
            store: Some(self.store.clone()),
            pipelines: [PipelineKind::Outbox, PipelineKind::Route]
                .map(|kind| self.pipelines.list_pipelines(kind))
                .concat(),
        };
        let mut session = SearchSession::open(sources, query, &reader.grant, translator).await;
        let page = session.fetch_page(PAGE_DURATION).await;
        // A client can construct a cursor, so every later page that contains a payload is audited too.
        if is_continuation && !page.messages.is_empty() {
            self.store.record_audit_entry(&audit_entry).await?;
        }
        Ok(page)
    }

    /// An editor's scope must cover the topic's name, or a group that reads or owns the topic.
    fn can_search_topic(&self, grant: &Grant, cluster: &str, topic: &str) -> bool {
        let is_in_scope = |name: &str| grant.can_act_as(Role::Editor, name);
        let is_reader_in_scope = |group: &GroupReport| {
            is_in_scope(&group.summary.name)
                && group.partitions.iter().any(|partition| *partition.partition_id.topic == *topic)
        };
        is_in_scope(topic.strip_prefix("%DLQ%").unwrap_or(topic))
            || self.reports.get_report(cluster).is_some_and(|report| report.groups.iter().any(is_reader_in_scope))
    }
}

/// Omits the key and the filter's expression, which are message contents. Viewers can read the audit log.
fn format_audit_detail(query: &SearchQuery) -> String {
    let mut parts = vec![match &query.criterion {
        Criterion::Key(_) => "key".to_owned(),
        Criterion::Id(id) => format!("id {}", sanitize_text(id)),
        Criterion::Filter { .. } => "filter".to_owned(),
    }];
    parts.extend(query.initial_coverage.since.map(|since| format!("since {since:.0}")));
    parts.extend(query.initial_coverage.until.map(|until| format!("until {until:.0}")));
    parts.extend(query.is_continuation.then(|| "continued".to_owned()));
    parts.join(", ")
}
