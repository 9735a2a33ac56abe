//! Selects the partition and the messages of a skip on Kafka or RocketMQ, and previews it.

use mqwarden_api::{
    ServiceError,
    messages::MessageLine,
    skips::{RecoveryNote, SkipPlan, SkipRequest},
};
use mqwarden_brokers::log::LogReader;
use mqwarden_core::{log::LogRecord, skip::SkipRange, snapshot::BrokerKind};

use super::{
    GroupRecovery, MAX_SKIP_COUNT, Result, build_owner_view, classify_error,
    notes::Note,
    partitions::{GroupPartition, GroupPositions, PositionSource},
    peek::{fetch_records, read_from_position},
};

const MAX_LISTED_CANDIDATES: usize = 20;

/// The messages that a skip will store.
pub(super) struct LogTarget {
    pub reader: LogReader,
    pub range: SkipRange,
    pub first_record: LogRecord,
    pub message_count: u64,
    pub notes: Vec<RecoveryNote>,
}

pub(super) fn build_moved_error(partition: &GroupPartition, expected: i64, actual: i64) -> ServiceError {
    ServiceError::Conflict(format!(
        "the group has moved since the preview: the commit of {partition} is {actual}, expected {expected}; preview \
         the skip again if the group is still stuck"
    ))
}

/// Returns the first message up to `through`, and the number of messages to skip.
async fn count_messages(
    reader: &LogReader,
    partition: &GroupPartition,
    through: Option<i64>,
) -> Result<(LogRecord, u64)> {
    let GroupPartition { offset, start, end, .. } = *partition;
    match through {
        Some(through) if through < offset || through >= end => {
            let message = format!("{through} is not waiting in {partition}, whose commit is {offset} and end is {end}");
            return Err(ServiceError::invalid("through", message));
        }
        None if offset < start => {
            let message = format!(
                "retention has deleted offset {offset} of {partition}, so there is no message to store; restart the \
                 consumer, or skip the first retained message with --through {start}"
            );
            return Err(ServiceError::invalid("partition", message));
        }
        _ => {}
    }
    let mut stream = read_from_position(reader, partition, through.map_or(end, |through| through + 1))?;
    let mut records = fetch_records(&mut stream, &partition.tags).await?.unwrap_or_default().into_iter();
    let Some(first_record) = records.next() else {
        return Err(ServiceError::invalid("group", format!("{partition} has no message to skip at offset {offset}")));
    };
    if through.is_none() {
        return Ok((first_record, 1));
    }
    let mut message_count = 1 + records.len() as u64;
    while message_count <= MAX_SKIP_COUNT {
        let Some(records) = fetch_records(&mut stream, &partition.tags).await? else {
            return Ok((first_record, message_count));
        };
        message_count += records.len() as u64;
    }
    let message = format!("the range has more than the maximum of {MAX_SKIP_COUNT} messages; skip it in several parts");
    Err(ServiceError::invalid("through", message))
}

impl GroupRecovery {
    pub(super) async fn read_requested_positions(&self, request: &SkipRequest) -> Result<GroupPositions> {
        if request.consumer.is_some() {
            return Err(ServiceError::invalid("consumer", "it applies only to RabbitMQ; select a partition instead"));
        }
        self.read_positions(request.topic.as_deref(), request.partition.as_deref()).await
    }

    /// Returns the only partition of `positions`, or else the only one that has a message waiting.
    pub(super) async fn choose_partition(
        &self,
        positions: &GroupPositions,
        from: Option<i64>,
    ) -> Result<GroupPartition> {
        let mut partition = match &positions.partitions[..] {
            [partition] if positions.errors.is_empty() => partition.clone(),
            _ if from.is_some() => return Err(ServiceError::invalid("from", "it requires a topic and a partition")),
            _ => self.find_waiting_partition(positions).await?,
        };
        // Only the caller can know where a group without a commit started.
        if let Some(from) = from.filter(|from| partition.source == PositionSource::LogStart && *from >= partition.start)
        {
            partition.offset = from;
        }
        Ok(partition)
    }

    async fn find_waiting_partition(&self, positions: &GroupPositions) -> Result<GroupPartition> {
        let waiting = self.read_waiting_messages(&positions.partitions).await;
        if let Some(error) = positions.errors.first().or(waiting.errors.first()) {
            return Err(ServiceError::Broker(format!("{error}; to skip in another partition, name it")));
        }
        match &waiting.records[..] {
            [] => {
                // A POP group has no lag even while it is stuck, which this reports.
                let GroupPartition { topic, partition, .. } = &positions.partitions[0];
                self.create_admin()?.get_reset_method(topic, partition).await.map_err(classify_error)?;
                Err(ServiceError::invalid("group", format!("{} has no message waiting", self.group)))
            }
            [(partition, _)] if waiting.omitted_count == 0 => Ok((*partition).clone()),
            records => {
                let candidates = records.iter().take(MAX_LISTED_CANDIDATES).map(|(candidate, record)| {
                    let GroupPartition { topic, partition, .. } = candidate;
                    format!("\n  --topic {topic} --partition {partition} (offset {})", record.offset)
                });
                let count = records.len() as u64 + waiting.omitted_count;
                let message = format!("{count} partitions have a message waiting; choose one:");
                Err(ServiceError::invalid("partition", message + &String::from_iter(candidates)))
            }
        }
    }

    pub(super) async fn read_target(
        &self,
        positions: &GroupPositions,
        partition: &GroupPartition,
        through: Option<i64>,
    ) -> Result<LogTarget> {
        let mut admin = self.create_admin()?;
        let method = admin.get_reset_method(&partition.topic, &partition.partition).await.map_err(classify_error)?;
        let reader = self.open_reader(&partition.topic).await?;
        let (first_record, message_count) = count_messages(&reader, partition, through).await?;
        let range = SkipRange { from: partition.offset, to: through.unwrap_or(first_record.offset) + 1 };
        let has_later_messages = range.to < partition.end;
        let is_kafka = self.cluster.settings.kind() == BrokerKind::Kafka;
        let notes = [
            (partition.source == PositionSource::LogStart).then_some(Note::NoCommit),
            Note::from_reset_method(method).filter(|_| !positions.is_offline),
            positions.is_self_assigned.then_some(Note::SelfAssigned),
            (is_kafka && has_later_messages && through.is_none()).then_some(Note::BatchCommit),
            (!is_kafka && has_later_messages).then_some(Note::LaterMessagesRepeat),
        ];
        let notes = notes.into_iter().flatten().map(RecoveryNote::from).collect();
        Ok(LogTarget { reader, range, first_record, message_count, notes })
    }

    pub(super) async fn plan_log_skip(&self, request: &SkipRequest) -> Result<SkipPlan> {
        let positions = self.read_requested_positions(request).await?;
        let partition = self.choose_partition(&positions, request.from).await?;
        if let Some(from) = request.from.filter(|from| *from != partition.offset) {
            return Err(build_moved_error(&partition, from, partition.offset));
        }
        let target = self.read_target(&positions, &partition, request.through).await?;
        Ok(SkipPlan {
            request: SkipRequest {
                topic: Some(partition.topic.to_string()),
                partition: Some(partition.partition.to_string()),
                from: Some(target.range.from),
                through: Some(target.range.to - 1),
                consumer: None,
            },
            to: Some(target.range.to),
            message_count: target.message_count,
            message: Some(MessageLine::from(&target.first_record)),
            owner: partition.owner.as_deref().map(build_owner_view),
            notes: target.notes,
        })
    }
}
