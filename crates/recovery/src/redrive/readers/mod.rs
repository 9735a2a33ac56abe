//! Reads the dead letters of one source, oldest first, up to a fixed end.

mod queue;
mod stored;
mod topic;

use std::ops::Range;

use anyhow::Result;
use mqwarden_api::redrives::{SourceExtent, SourceKind};
use mqwarden_core::log::LogPartition;
pub(super) use queue::QueueSource;
pub(super) use stored::StoredSource;
pub(super) use topic::TopicSource;

use super::{DeadLetter, Redriver};

pub(super) const MAX_BATCH_COUNT: usize = 2000;
const MAX_BATCH_BYTES: usize = 8 << 20;

#[derive(Default)]
pub(super) struct Batch {
    pub dead_letters: Vec<DeadLetter>,
    /// Offsets of a topic that hold no message: transaction markers, aborted records and compacted ones.
    pub gaps: Vec<(LogPartition, Range<i64>)>,
}

pub(super) enum SourceReader {
    Stored(StoredSource),
    Topic(Box<TopicSource>),
    Queue(Box<QueueSource>),
}

impl SourceReader {
    /// Reads no message. Returns `None` if the topic or the queue does not exist.
    pub async fn open(redriver: &Redriver, source: &SourceExtent) -> Result<Option<Self>> {
        Ok(match source.kind {
            SourceKind::Skipped | SourceKind::Collected => Some(Self::Stored(StoredSource::new(redriver, source))),
            SourceKind::Topic => {
                TopicSource::open(redriver, &source.name).await?.map(|topic| Self::Topic(topic.into()))
            }
            SourceKind::Queue => {
                QueueSource::open(redriver, &source.name).await?.map(|queue| Self::Queue(queue.into()))
            }
        })
    }

    /// Makes the reader stop at the end that `source` records.
    pub fn start_reading(&mut self, source: &SourceExtent) -> Result<()> {
        match self {
            Self::Stored(stored) => stored.last_number = source.last_number,
            Self::Topic(topic) => topic.start_reading(source)?,
            Self::Queue(queue) => queue.remaining_count = source.count,
        }
        Ok(())
    }

    /// Returns about `max_count` dead letters at most, or `None` at the end.
    pub async fn fetch(&mut self, max_count: usize) -> Result<Option<Batch>> {
        let batch = match self {
            Self::Stored(stored) => Batch { dead_letters: stored.fetch(max_count).await?, gaps: Vec::new() },
            Self::Topic(topic) => topic.fetch(max_count).await?,
            Self::Queue(queue) => Batch { dead_letters: queue.fetch(max_count).await?, gaps: Vec::new() },
        };
        Ok(Some(batch).filter(|batch| !batch.dead_letters.is_empty() || !batch.gaps.is_empty()))
    }

    pub async fn close(self) {
        if let Self::Queue(queue) = self {
            queue.reader.close().await;
        }
    }
}
