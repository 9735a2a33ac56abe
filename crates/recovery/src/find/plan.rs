//! Determines the offsets that a new search has to read, and the matches that an index already has.

use std::time::Duration;

use jiff::Timestamp;
use mqwarden_brokers::log::{IndexKey, LogReader};
use mqwarden_core::{
    log::{LogRange, LogRecord},
    search::{Coverage, IndexCoverage, PartitionCoverage},
};

/// Bounds on reading the oldest message of each partition, which only serves the report.
const MAX_RETENTION_PROBES: usize = 64;
const RETENTION_PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// Sets `coverage.partitions` to the offsets of its time range. `has_ordered_times` says whether times never decrease
/// within a partition. If they can, a message from before `until` may be anywhere up to the partition's end.
pub async fn plan_partitions(reader: &LogReader, coverage: &mut Coverage, has_ordered_times: bool) {
    let ranges = reader.list_ranges_by_partition().await.into_iter();
    let partitions = ranges.map(|(partition, result)| match result {
        Ok(range) => PartitionCoverage::new(range),
        Err(error) => PartitionCoverage {
            error: Some(format!("{error:#}")),
            ..PartitionCoverage::new(LogRange { partition, start: 0, end: 0 })
        },
    });
    coverage.partitions = partitions.collect();
    if let Some(since) = coverage.since {
        narrow_partitions(reader, coverage, since, |partition, offset| {
            partition.start = offset;
            partition.next = offset;
        })
        .await;
    }
    if let Some(until) = coverage.until.filter(|_| has_ordered_times) {
        let after_until = Timestamp::from_millisecond(until.as_millisecond() + 1).unwrap_or(Timestamp::MAX);
        narrow_partitions(reader, coverage, after_until, |partition, offset| partition.end = offset).await;
    }
    tokio::time::timeout(RETENTION_PROBE_TIMEOUT, probe_retention(reader, coverage)).await.ok();
}

/// Calls `apply_offset` with each partition's first offset at or after `time`.
async fn narrow_partitions(
    reader: &LogReader,
    coverage: &mut Coverage,
    time: Timestamp,
    apply_offset: fn(&mut PartitionCoverage, i64),
) {
    let mut offsets = reader.find_offsets_by_partition(time).await;
    for partition in coverage.partitions.iter_mut().filter(|partition| partition.error.is_none()) {
        match offsets.remove(&partition.partition) {
            Some(Ok(offset)) => apply_offset(partition, offset.clamp(partition.start, partition.end)),
            Some(Err(error)) => partition.error = Some(format!("{error:#}")),
            None => {}
        }
    }
}

/// Sets `retained_since` where retention limits the search. After a failure it remains unknown.
async fn probe_retention(reader: &LogReader, coverage: &mut Coverage) -> anyhow::Result<()> {
    let mut ranges = Vec::new();
    for limited in coverage.partitions.iter().filter(|partition| partition.is_limited_by_retention()) {
        let start = limited.retained_start;
        ranges.push(LogRange { partition: limited.partition.clone(), start, end: limited.end.min(start + 1) });
    }
    ranges.truncate(MAX_RETENTION_PROBES);
    let mut stream = reader.read_ranges(&ranges)?;
    while let Some(batch) = stream.fetch(&mut |_| true).await? {
        if let Some((record, partition)) = batch.records.first().zip(coverage.find_partition_mut(&batch.partition)) {
            partition.retained_since = record.message.timestamp.and_then(|time| Timestamp::from_millisecond(time).ok());
        }
    }
    Ok(())
}

/// Returns the matches in the broker's index, if it has one, and records them in `coverage`.
pub async fn query_index(reader: &LogReader, coverage: &mut Coverage, key: IndexKey<'_>) -> Vec<LogRecord> {
    let Some(result) = reader.query_index(key, coverage.since, coverage.until).await else { return Vec::new() };
    let error = result.error.map(|error| format!("{error:#}"));
    let mut index = IndexCoverage { is_truncated: result.is_truncated, error };
    let mut records = Vec::new();
    for record in result.records {
        if coverage.get_remaining_limit() == 0 {
            index.is_truncated = true;
            break;
        }
        // A message that has the key twice has two entries.
        if let Some(partition) = coverage.find_partition_mut(&record.partition)
            && (partition.start..partition.end).contains(&record.offset)
            && !partition.indexed_offsets.contains(&record.offset)
        {
            partition.indexed_offsets.push(record.offset);
            partition.match_count += 1;
            records.push(record);
        }
    }
    coverage.index = Some(index);
    records
}
