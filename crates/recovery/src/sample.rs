//! Applies a filter, including its script, to the messages of a topic, for `tail` and for testing a filter.

use std::ops::Range;

use mqwarden_brokers::log::{LogBatch, LogStream};
use mqwarden_core::log::{LogPartition, LogRecord};
use mqwarden_filter::{MessageFilter, ScriptRunner};

pub struct FilteredBatch {
    pub partition: LogPartition,
    /// The number of messages read, including those that did not match.
    pub read_count: u64,
    /// The messages that matched, and those on which the script failed, with its error.
    pub records: Vec<(LogRecord, Option<String>)>,
    /// Offsets that the broker deleted before they were read.
    pub deleted_offsets: Option<Range<i64>>,
}

/// Fetches the next batch from `stream` and applies `filter` to it. Returns `None` at the end of the stream.
pub async fn fetch_matching(
    script_runner: &mut ScriptRunner,
    filter: &MessageFilter,
    stream: &mut LogStream,
) -> anyhow::Result<Option<FilteredBatch>> {
    let fetched = stream.fetch(&mut |message| filter.matches_without_script(message)).await?;
    let Some(LogBatch { partition, read_count, records, deleted_offsets, .. }) = fetched else { return Ok(None) };
    let messages = Vec::from_iter(records.iter().map(|record| &record.message));
    let results = script_runner.evaluate_messages(filter, &messages).await?;
    let records = records
        .into_iter()
        .zip(results)
        .filter(|(_, result)| *result != Ok(false))
        .map(|(record, result)| (record, result.err().map(|error| error.to_string())))
        .collect();
    Ok(Some(FilteredBatch { partition, read_count, records, deleted_offsets }))
}
