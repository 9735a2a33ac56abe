//! The depth of a RabbitMQ queue that has no consumers. A fall with no ack is a purge, an expiry or a re-creation.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Detection;
use crate::{
    gap::{GapCause, OffsetGap},
    snapshot::Counter,
};

/// RabbitMQ samples the depth and the ack counter independently, each every 5 s by default.
pub const STATISTICS_DELAY: Duration = Duration::from_secs(12);
/// A re-created queue has no statistics for some scans.
const MAX_UNOBSERVED_DURATION: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct QueueDepth {
    /// The highest depth since the last ack or gap.
    depth: u64,
    #[serde(rename = "done")]
    finished_count: u64,
    #[serde(rename = "published")]
    published_count: u64,
    /// The remaining time in which the depth may still fall because of earlier acks.
    settling_duration: Duration,
    /// How long the depth has been below `depth`.
    low_duration: Option<Duration>,
    /// The time since the queue was last read. `None` after a restart.
    #[serde(skip)]
    unobserved_duration: Option<Duration>,
}

impl QueueDepth {
    /// Returns `None` if there is nothing to lose, or no counter proves that the broker would report an ack.
    pub fn new(counter: &Counter) -> Option<Self> {
        let published_count =
            counter.published_count.filter(|published_count| *published_count > 0 && counter.backlog_count > 0)?;
        let finished_count = counter.finished_count?;
        Some(Self {
            depth: counter.backlog_count,
            finished_count,
            published_count,
            settling_duration: if finished_count == 0 { Duration::ZERO } else { STATISTICS_DELAY },
            low_duration: None,
            unobserved_duration: Some(Duration::ZERO),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.depth == 0
    }

    pub fn mark_unobserved(&mut self, elapsed: Duration) {
        self.unobserved_duration = self.unobserved_duration.map(|duration| duration.saturating_add(elapsed));
    }

    pub fn record_scan(&mut self, queue_name: &str, counter: &Counter, elapsed: Duration) -> Detection {
        let finished_count = counter.finished_count.unwrap_or_default();
        let published_count = counter.published_count.unwrap_or_default();
        // A reset of the counters hides the acks since the last reading, so that reading must be recent.
        let is_recent = self.unobserved_duration.is_some_and(|duration| duration <= MAX_UNOBSERVED_DURATION);
        let has_no_acks = (finished_count == self.finished_count && published_count >= self.published_count)
            || (is_recent && finished_count == 0);
        self.finished_count = finished_count;
        self.published_count = published_count;
        self.unobserved_duration = Some(Duration::ZERO);
        self.settling_duration =
            if has_no_acks { self.settling_duration.saturating_sub(elapsed) } else { STATISTICS_DELAY };
        if !self.settling_duration.is_zero() || counter.backlog_count >= self.depth {
            self.depth = counter.backlog_count;
            self.low_duration = None;
            return Detection::default();
        }
        let low_duration = self.low_duration.map_or(Duration::ZERO, |duration| duration.saturating_add(elapsed));
        if low_duration < STATISTICS_DELAY {
            self.low_duration = Some(low_duration);
            return Detection { is_suspected: true, ..Detection::default() };
        }
        let gap = OffsetGap {
            partition: queue_name.to_owned(),
            expected_offset: self.depth.cast_signed(),
            resumed_offset: counter.backlog_count.cast_signed(),
            cause: GapCause::Discarded,
        };
        self.depth = counter.backlog_count;
        self.low_duration = None;
        Detection { gap: Some(gap), ..Detection::default() }
    }
}
