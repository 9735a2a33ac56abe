//! Lists dead letters, and groups them by cause.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use mqwarden_api::{
    ServiceError,
    messages::MessageLine,
    paging::PageQuery,
    redrives::{BrokerDeadLetter, CauseGroup, DeadLetterListing, ListingQuery, SourceExtent},
};
use mqwarden_core::{
    redrive::{Cause, get_redrive_count},
    report::ClusterReport,
};

use super::{
    DeadLetter, Receipt, Redriver,
    selection::Selector,
    survey::{Survey, SurveyOptions},
};

/// Further causes are counted in the total only.
const MAX_CAUSE_COUNT: usize = 1000;
const MAX_ORIGINS_PER_CAUSE: usize = 5;
const MAX_KEY_CHARACTERS: usize = 300;

/// What the reader of a listing may see.
#[derive(Clone, Copy)]
pub struct Visibility {
    /// Keys and exception messages, which can quote a payload.
    pub shows_details: bool,
    /// The messages of a RabbitMQ queue, which only a delivery shows.
    pub can_read_queues: bool,
}

#[derive(Default)]
struct CauseTotals {
    count: u64,
    origins: BTreeSet<String>,
    max_attempts: Option<u32>,
    first_at: Option<Timestamp>,
    last_at: Option<Timestamp>,
}

impl CauseTotals {
    fn add_dead_letter(&mut self, DeadLetter { failure, .. }: &DeadLetter) {
        self.count += 1;
        if self.origins.len() < MAX_ORIGINS_PER_CAUSE {
            self.origins.extend(failure.origin.topic.clone());
        }
        self.max_attempts = self.max_attempts.max(failure.attempts);
        self.first_at = self.first_at.into_iter().chain(failure.failed_at).min();
        self.last_at = self.last_at.max(failure.failed_at);
    }

    fn into_group(self, pattern: String) -> CauseGroup {
        CauseGroup {
            id: Cause::compute_id(&pattern),
            cause: pattern,
            count: self.count,
            origins: self.origins.into_iter().collect(),
            max_attempts: self.max_attempts,
            first_at: self.first_at.map(|time| time.to_string()),
            last_at: self.last_at.map(|time| time.to_string()),
        }
    }
}

fn build_view(selector: &Selector, source: &SourceExtent, dead_letter: &DeadLetter) -> BrokerDeadLetter {
    let DeadLetter { failure, message, .. } = dead_letter;
    let pattern = selector.format_cause_pattern(&failure.cause);
    let key = message.key.as_ref().filter(|_| !selector.hides_details);
    BrokerDeadLetter {
        id: dead_letter.format_id(source),
        source_kind: source.kind,
        source: source.name.clone(),
        origin: failure.origin.topic.clone(),
        origin_partition: failure.origin.partition,
        origin_offset: failure.origin.offset,
        origin_message_id: failure.origin.message_id.clone(),
        group: failure.origin.group.clone(),
        attempts: failure.attempts,
        redrives: get_redrive_count(message),
        at: failure.failed_at.map(|time| time.to_string()),
        key: key.map(|key| key.to_string_lossy().chars().take(MAX_KEY_CHARACTERS).collect()),
        cause_id: Cause::compute_id(&pattern),
        cause: if selector.hides_details { pattern } else { failure.cause.format_text() },
        size: message.payload.len() as u64,
        message: None,
    }
}

fn build_message_line(dead_letter: &DeadLetter) -> MessageLine {
    let mut line = MessageLine::from(&dead_letter.message);
    if let Receipt::Offset { partition, offset } = &dead_letter.receipt {
        line.broker = partition.broker.as_deref().map(str::to_owned);
        line.partition = Some(partition.index);
        line.offset = Some(*offset);
    }
    line
}

impl Redriver {
    pub async fn list_dead_letters(
        &self,
        report: &ClusterReport,
        query: &ListingQuery,
        page: &PageQuery,
        visibility: Visibility,
    ) -> Result<DeadLetterListing, ServiceError> {
        let mut selector = Selector::new(&[], query.filter.as_deref(), query.cause.as_deref())?;
        selector.hides_details = !visibility.shows_details;
        let rows = page.to_row_range()?;
        let mut count = 0;
        let mut items = Vec::new();
        let mut totals = BTreeMap::<String, CauseTotals>::new();
        let mut visit = |source: &SourceExtent, dead_letter: DeadLetter| {
            if (rows.offset..rows.offset + rows.limit).contains(&count) {
                items.push(build_view(&selector, source, &dead_letter));
            }
            count += 1;
            let pattern = selector.format_cause_pattern(&dead_letter.failure.cause);
            if totals.len() < MAX_CAUSE_COUNT || totals.contains_key(&pattern) {
                totals.entry(pattern).or_default().add_dead_letter(&dead_letter);
            }
        };
        let options =
            SurveyOptions { can_read_queues: visibility.can_read_queues, is_preview: false, sample_size: u64::MAX };
        let sources = self.resolve_sources(report, &query.name).await?;
        let (sources, notes) = Survey::new(self, &selector, options, &mut visit).run(sources).await;
        let mut causes = Vec::from_iter(totals.into_iter().map(|(pattern, totals)| totals.into_group(pattern)));
        causes.sort_by_key(|group| std::cmp::Reverse(group.count));
        let page = rows.build_page(items);
        Ok(DeadLetterListing {
            sources: sources.into_iter().map(|source| source.extent).collect(),
            count,
            is_complete: notes.is_empty(),
            causes,
            items: page.items,
            next: page.next,
            notes,
        })
    }

    /// Returns the dead letter `id` of `name`, with its message.
    pub async fn get_dead_letter(
        &self,
        report: &ClusterReport,
        name: &str,
        id: &str,
        can_read_queues: bool,
    ) -> Result<BrokerDeadLetter, ServiceError> {
        let selector = Selector::new(&[id.to_owned()], None, None)?;
        let mut found = None;
        let mut visit = |source: &SourceExtent, dead_letter: DeadLetter| {
            let message = Some(build_message_line(&dead_letter));
            found = Some(BrokerDeadLetter { message, ..build_view(&selector, source, &dead_letter) });
        };
        let options = SurveyOptions { can_read_queues, is_preview: false, sample_size: u64::MAX };
        let sources = self.resolve_sources(report, name).await?;
        let (_, notes) = Survey::new(self, &selector, options, &mut visit).run(sources).await;
        found.ok_or_else(|| match notes.first() {
            Some(note) => ServiceError::Broker(format!("{}: {}", note.source, note.text)),
            None => ServiceError::NotFound("dead letter"),
        })
    }
}
