//! Reads the first deliverable message at a group's commits.

use mqwarden_api::{ServiceError, messages::MessageLine, skips::PeekResult};
use mqwarden_brokers::log::{LogReader, LogStream};
use mqwarden_core::{
    log::{LogRange, LogRecord},
    search::matches_tags,
    snapshot::Tags,
};

use super::{
    GroupRecovery, Result,
    notes::Note,
    partitions::{GroupPartition, PositionSource},
};

const MAX_PEEK_COUNT: usize = 200;
const MAX_PEEK_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(super) struct WaitingMessages<'a> {
    pub records: Vec<(&'a GroupPartition, LogRecord)>,
    pub errors: Vec<String>,
    /// The partitions with lag that were not read, because of `MAX_PEEK_COUNT` or `MAX_PEEK_BYTES`.
    pub omitted_count: u64,
}

/// Reads `partition` from the group's position up to `end`, exclusive.
pub(super) fn read_from_position(reader: &LogReader, partition: &GroupPartition, end: i64) -> Result<LogStream> {
    let range = LogRange { partition: partition.partition.clone(), start: partition.offset.max(partition.start), end };
    reader.read_ranges(&[range]).map_err(ServiceError::from_broker)
}

/// Returns the next batch that has messages for a subscription to `tags`. Transaction markers, aborted records and
/// compacted offsets have none.
pub(super) async fn fetch_records(stream: &mut LogStream, tags: &Tags) -> Result<Option<Vec<LogRecord>>> {
    while let Some(mut batch) = stream.fetch(&mut |_| true).await.map_err(ServiceError::from_broker)? {
        batch.records.retain(|record| matches_tags(tags, record.message.tag.as_deref()));
        if !batch.records.is_empty() {
            return Ok(Some(batch.records));
        }
    }
    Ok(None)
}

async fn read_first_record(reader: &LogReader, partition: &GroupPartition) -> Result<Option<LogRecord>> {
    let mut stream = read_from_position(reader, partition, partition.end)?;
    Ok(fetch_records(&mut stream, &partition.tags).await?.and_then(|records| records.into_iter().next()))
}

impl GroupRecovery {
    pub(super) async fn open_reader(&self, topic: &str) -> Result<LogReader> {
        LogReader::open(&self.cluster.settings, topic).await.map_err(ServiceError::from_broker)
    }

    /// `partitions` must be sorted by topic.
    pub(super) async fn read_waiting_messages<'a>(&self, partitions: &'a [GroupPartition]) -> WaitingMessages<'a> {
        let lagging =
            Vec::from_iter(partitions.iter().filter(|lagging| lagging.offset.max(lagging.start) < lagging.end));
        let topics = Vec::from_iter(lagging.chunk_by(|left, right| left.topic == right.topic));
        let mut waiting = WaitingMessages::default();
        let mut byte_count = 0;
        for topic_partitions in topics {
            let reader = self.open_reader(&topic_partitions[0].topic).await;
            for &partition in topic_partitions {
                if waiting.records.len() + waiting.errors.len() >= MAX_PEEK_COUNT || byte_count >= MAX_PEEK_BYTES {
                    waiting.omitted_count += 1;
                    continue;
                }
                let record = match &reader {
                    Ok(reader) => read_first_record(reader, partition).await.map_err(|error| error.to_string()),
                    Err(error) => Err(error.to_string()),
                };
                match record {
                    Ok(Some(record)) => {
                        byte_count += record.message.estimate_size();
                        waiting.records.push((partition, record));
                    }
                    Ok(None) => {}
                    Err(error) => waiting.errors.push(format!("{partition}: {error}")),
                }
            }
        }
        waiting
    }

    /// Returns the message at the commit of each partition that has one waiting. On RabbitMQ it returns only a note.
    pub async fn peek_messages(&self, topic: Option<&str>, partition: Option<&str>) -> Result<PeekResult> {
        if self.is_queue() {
            self.open_queue().await?;
            return Ok(PeekResult { messages: Vec::new(), notes: vec![Note::ReadIsDelivery.into()] });
        }
        let positions = self.read_positions(topic, partition).await?;
        let waiting = self.read_waiting_messages(&positions.partitions).await;
        let errors = [positions.errors.as_slice(), waiting.errors.as_slice()].concat();
        if let Some(error) = errors.first().filter(|_| waiting.records.is_empty()) {
            return Err(ServiceError::Broker(error.clone()));
        }
        let is_assumed = waiting.records.iter().any(|(partition, _)| partition.source == PositionSource::LogStart);
        let notes = [
            is_assumed.then(|| Note::NoCommit.into()),
            (!errors.is_empty()).then(|| Note::PartitionsUnreadable.with_count(errors.len() as u64)),
            (waiting.omitted_count > 0).then(|| Note::PartitionsOmitted.with_count(waiting.omitted_count)),
        ];
        Ok(PeekResult {
            messages: waiting.records.iter().map(|(_, record)| MessageLine::from(record)).collect(),
            notes: notes.into_iter().flatten().collect(),
        })
    }
}
