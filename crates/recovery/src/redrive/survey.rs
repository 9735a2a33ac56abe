//! Measures sources and reads their dead letters, without changing any.

use std::time::Duration;

use anyhow::Result;
use mqwarden_api::redrives::{SourceExtent, SourceKind, SourceNote, SourceNoteCode};
use mqwarden_brokers::redrive::RequeueEffect;
use mqwarden_i18n::quote_argument;
use tokio::time::Instant;

use super::{
    DeadLetter, Redriver,
    readers::{MAX_BATCH_COUNT, SourceReader},
    selection::Selector,
};

/// After this time each remaining source is only measured. It is below the lease's TTL, so a queue's needs no renewal.
const MAX_READ_DURATION: Duration = Duration::from_secs(8);
const QUEUE_LOCK_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct SurveyOptions {
    /// If false, no queue is connected to.
    pub can_read_queues: bool,
    /// Reads only a queue that counts no deliveries, and omits any other from which not all messages are selected.
    pub is_preview: bool,
    /// The number of messages to read from a source of which all are selected.
    pub sample_size: u64,
}

pub(super) struct SurveyedSource {
    pub extent: SourceExtent,
    pub read_count: u64,
    pub match_count: u64,
    /// Whether every dead letter of `extent` has been read.
    pub is_complete: bool,
}

/// Calls `visit` for each dead letter that `selector` matches.
pub(super) struct Survey<'a> {
    redriver: &'a Redriver,
    selector: &'a Selector,
    options: SurveyOptions,
    deadline: Instant,
    visit: &'a mut (dyn FnMut(&SourceExtent, DeadLetter) + Send),
    notes: Vec<SourceNote>,
}

impl<'a> Survey<'a> {
    pub fn new(
        redriver: &'a Redriver,
        selector: &'a Selector,
        options: SurveyOptions,
        visit: &'a mut (dyn FnMut(&SourceExtent, DeadLetter) + Send),
    ) -> Self {
        Self { redriver, selector, options, deadline: Instant::now() + MAX_READ_DURATION, visit, notes: Vec::new() }
    }

    /// Returns those of `sources` that have, or may have, a selected dead letter.
    pub async fn run(mut self, sources: Vec<SourceExtent>) -> (Vec<SurveyedSource>, Vec<SourceNote>) {
        let mut surveyed_sources = Vec::new();
        for extent in sources {
            if !self.selector.can_select_from(extent.kind) {
                continue;
            }
            let mut source = SurveyedSource { extent, read_count: 0, match_count: 0, is_complete: false };
            let result = match source.extent.kind {
                SourceKind::Queue => self.survey_queue(&mut source).await,
                _ => self.survey_source(&mut source).await,
            };
            if let Err(error) = result {
                self.add_note(&source, SourceNoteCode::Unreadable, format!("{error:#}"));
            }
            if source.match_count > 0 || (!source.is_complete && source.extent.count > 0) {
                surveyed_sources.push(source);
            }
        }
        (surveyed_sources, self.notes)
    }

    fn add_note(&mut self, source: &SurveyedSource, code: SourceNoteCode, text: String) {
        self.notes.push(SourceNote { code, source: source.extent.name.clone(), text });
    }

    /// The lease keeps a redrive from taking newer messages while the oldest are delivered here.
    async fn survey_queue(&mut self, source: &mut SurveyedSource) -> Result<()> {
        if !self.options.can_read_queues {
            if source.extent.count > 0 {
                let text = "reading a queue delivers its messages, which requires allow_writes and the right to edit";
                self.add_note(source, SourceNoteCode::ReadOnly, text.into());
            }
            return Ok(());
        }
        let leases = self.redriver.lock_sources(std::slice::from_ref(&source.extent), QUEUE_LOCK_TIMEOUT).await;
        let leases = leases.inspect_err(|_| self.exclude_from_plan(source))?;
        let result = self.survey_source(source).await;
        leases.release().await;
        result
    }

    /// A plan must not rest on the count of the last scan.
    fn exclude_from_plan(&self, source: &mut SurveyedSource) {
        if self.options.is_preview {
            source.extent.count = 0;
        }
    }

    async fn survey_source(&mut self, source: &mut SurveyedSource) -> Result<()> {
        self.exclude_from_plan(source);
        let Some(mut reader) = SourceReader::open(self.redriver, &source.extent).await? else {
            source.is_complete = true;
            return Ok(());
        };
        let result = match self.measure_source(&mut reader, source).await {
            Ok(true) => self.read_source(&mut reader, source).await,
            result => result.map(drop),
        };
        reader.close().await;
        result
    }

    /// Sets the extent of `source`, and returns whether its messages may be read.
    async fn measure_source(&mut self, reader: &mut SourceReader, source: &mut SurveyedSource) -> Result<bool> {
        let extent = &mut source.extent;
        match reader {
            SourceReader::Stored(stored) => {
                let counts = stored.count_messages().await?;
                extent.count = counts.count;
                extent.last_number = counts.last_number;
            }
            SourceReader::Topic(topic) => {
                extent.topic_id = topic.topic_id();
                extent.ranges = topic.ranges.clone();
                self.selector.narrow_ranges(extent);
                extent.ranges.retain(|range| topic.count_unhandled(std::slice::from_ref(range)) > 0);
                extent.count = topic.count_unhandled(&extent.ranges);
                if let Some(error) = topic.partition_error.take() {
                    self.add_note(source, SourceNoteCode::Unreadable, format!("{error:#}"));
                }
            }
            SourceReader::Queue(queue) => {
                extent.count = queue.reader.count_ready().await?;
                let is_readable = match queue.reader.requeue_effect() {
                    RequeueEffect::Harmless => true,
                    RequeueEffect::Counted => !self.options.is_preview,
                    RequeueEffect::Destructive => false,
                };
                if !is_readable && extent.count > 0 {
                    self.explain_unread_queue(source);
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    fn explain_unread_queue(&mut self, source: &mut SurveyedSource) {
        let SourceExtent { count, name, .. } = &source.extent;
        let text = format!(
            "its {count} message(s) were not read, because a quorum queue counts each read as a delivery and drops a \
             message at its delivery limit; to list or select them, move them into the store with \
             `mqwarden dead collect {}`",
            quote_argument(name)
        );
        self.add_note(source, SourceNoteCode::NeedsCollect, text);
        if !self.selector.selects_all(&source.extent) {
            self.exclude_from_plan(source);
        }
    }

    async fn read_source(&mut self, reader: &mut SourceReader, source: &mut SurveyedSource) -> Result<()> {
        let selects_all = self.selector.selects_all(&source.extent);
        let max_count = if selects_all { self.options.sample_size } else { u64::MAX };
        source.is_complete = source.extent.count == 0;
        if !source.is_complete && max_count > 0 {
            reader.start_reading(&source.extent)?;
        }
        while !source.is_complete && source.read_count < max_count && Instant::now() < self.deadline {
            let batch_count = (max_count - source.read_count).min(MAX_BATCH_COUNT as u64) as usize;
            let Some(batch) = reader.fetch(batch_count).await? else {
                source.is_complete = true;
                break;
            };
            source.read_count += batch.dead_letters.len() as u64;
            for dead_letter in batch.dead_letters {
                if self.selector.matches(&source.extent, &dead_letter) {
                    source.match_count += 1;
                    (self.visit)(&source.extent, dead_letter);
                }
            }
        }
        if !source.is_complete && source.read_count < max_count {
            let text =
                format!("only {} of its {} message(s) were read in time", source.read_count, source.extent.count);
            self.add_note(source, SourceNoteCode::Partial, text);
        }
        Ok(())
    }
}
