//! Combines the matches in a topic with the states of its groups, outboxes and routes into pages.

use std::{sync::Arc, time::Duration};

use mqwarden_api::{
    find::{FindPage, FoundMessage},
    messages::MessageLine,
};
use mqwarden_config::Cluster;
use mqwarden_core::{access::Grant, log::LogRecord, search::MessageHistory};
use mqwarden_i18n::Translator;
use mqwarden_recovery::find::{Criterion, GroupLookup, SearchQuery, TopicSearch, encode_cursor};
use mqwarden_relay::Pipeline;
use mqwarden_store::Store;
use tokio::time::{Instant, timeout_at};

use super::stored::{self, SkipLookup};

/// Bounds the lookups of RocketMQ's retries for one page.
const RETRY_LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);

pub struct SearchSources {
    pub cluster: Cluster,
    /// `None` if no store exists, so that no message has been skipped.
    pub store: Option<Store>,
    /// Those that are not connected to the topic are ignored.
    pub pipelines: Vec<Arc<Pipeline>>,
}

/// The server opens one for each page, and the `find` command one for the whole search.
pub struct SearchSession {
    cluster: Cluster,
    pipelines: Vec<Arc<Pipeline>>,
    query: Arc<SearchQuery>,
    translator: &'static Translator,
    search: TopicSearch,
    groups: Option<GroupLookup>,
    skips: SkipLookup,
    next_page: FindPage,
}

impl SearchSession {
    /// `grant` determines the pipelines on whose payloads a filter is evaluated.
    pub async fn open(
        sources: SearchSources,
        mut query: SearchQuery,
        grant: &Grant,
        translator: &'static Translator,
    ) -> Self {
        let SearchSources { cluster, store, mut pipelines } = sources;
        pipelines.retain(|pipeline| pipeline.is_connected_to(&cluster, &query.topic));
        let mut next_page = FindPage::default();
        let mut skips = SkipLookup::new(store);
        // An outbox is read before the topic's end offsets, so a message that is being sent is found in one of them.
        if !query.is_continuation {
            let coverages = stored::search_pipelines(&pipelines, &query, grant, &mut next_page.stored).await;
            query.initial_coverage.pipelines = coverages;
            next_page.stored.extend(skips.find_stored_matches(&cluster, &query).await);
        }
        let query = Arc::new(query);
        let search = TopicSearch::open(&cluster.settings, query.clone()).await;
        Self { cluster, pipelines, query, translator, search, groups: None, skips, next_page }
    }

    /// Reads the topic for about `duration`. A page without a cursor is the last.
    pub async fn fetch_page(&mut self, duration: Duration) -> FindPage {
        let records = self.search.fetch_matches(duration).await;
        let mut page = std::mem::take(&mut self.next_page);
        if !records.is_empty() {
            page.warnings.extend(self.refresh_groups().await);
        }
        self.add_matches(&records, &mut page).await;
        page.warnings.extend(self.skips.error.as_deref().map(|error| self.translator.format_unlisted_skips(error)));
        if let Criterion::Filter { .. } = self.query.criterion {
            let coverages = &mut self.search.coverage.pipelines;
            stored::find_records(&self.pipelines, &records, coverages, &mut page.stored).await;
        }
        let coverage = &self.search.coverage;
        FindPage {
            summary: self.translator.describe_coverage(coverage),
            complete: coverage.is_complete(),
            cursor: (!self.search.is_finished()).then(|| encode_cursor(coverage)),
            coverage: coverage.clone(),
            ..page
        }
    }

    /// Scans the groups unless the last scan is recent, and returns the warnings about them.
    async fn refresh_groups(&mut self) -> Vec<String> {
        self.groups.take_if(|groups| groups.is_stale());
        if self.groups.is_none() {
            match GroupLookup::scan(&self.cluster.settings, &self.query.topic).await {
                Ok(groups) => self.groups = Some(groups),
                Err(error) => return vec![self.translator.format_unlisted_groups(&format!("{error:#}"))],
            }
        }
        self.groups.iter().filter_map(|groups| groups.format_listing_warning(self.translator)).collect()
    }

    /// Appends `records` to `page`, each with the states of the groups.
    async fn add_matches(&mut self, records: &[LogRecord], page: &mut FindPage) {
        let Some(lookup) = &self.groups else {
            let build_match = |record: &LogRecord| FoundMessage { message: MessageLine::from(record), groups: None };
            page.messages.extend(records.iter().map(build_match));
            return;
        };
        let deadline = Instant::now() + RETRY_LOOKUP_TIMEOUT;
        // After a failure it is `None`, so that the page attempts no further lookup.
        let mut retry_reader = self.search.get_reader();
        for record in records {
            let mut copies = None;
            if let Some(reader) = retry_reader {
                let result = timeout_at(deadline, lookup.list_copies(reader, record)).await;
                match result.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                    Ok(found) => copies = Some(found),
                    Err(error) => {
                        tracing::warn!(error = format!("{error:#}"), "looking up the retries of a message failed");
                        page.warnings.extend(lookup.format_retry_warning(self.translator));
                        retry_reader = None;
                    }
                }
            }
            let skips = self.skips.list_records(&self.cluster, &record.message.id).await;
            let history = MessageHistory { skips, copies };
            let groups = Some(lookup.evaluate_record(self.search.coverage.topic_id, record, &history));
            page.messages.push(FoundMessage { message: MessageLine::from(record), groups });
        }
    }
}
