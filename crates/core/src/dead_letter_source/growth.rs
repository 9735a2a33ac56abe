//! Counts the arrivals in one dead-letter topic or queue.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::DeadLetterSource;
use crate::Tick;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Growth {
    pub arrival_count: u64,
    /// A sliding sum in two buckets, which covers between half of the window length and all of it.
    bucket_counts: [u64; 2],
    /// The observed time since the second bucket began.
    bucket_duration: Duration,
    newest_at: Option<Timestamp>,
}

impl Growth {
    pub fn record_arrivals(&mut self, count: u64, now: Timestamp) {
        self.arrival_count += count;
        self.bucket_counts[1] += count;
        self.newest_at = self.newest_at.max((count > 0).then_some(now));
    }

    /// Copies the counts into `source`, and then advances the window. `get_window` returns the window length, and is
    /// called only if there were recent arrivals.
    pub fn fill_source(
        &mut self,
        source: &mut DeadLetterSource,
        tick: Tick,
        get_window: impl FnOnce(&DeadLetterSource) -> Duration,
    ) {
        source.arrival_count = self.arrival_count;
        source.recent_count = self.bucket_counts.iter().sum();
        source.newest_at = source.newest_at.or(self.newest_at);
        source.update_pending_count();
        if source.recent_count > 0 && source.depth.is_some() {
            self.bucket_duration += tick.elapsed;
            if self.bucket_duration >= get_window(source) / 2 {
                self.bucket_counts = [self.bucket_counts[1], 0];
                self.bucket_duration = Duration::ZERO;
            }
        }
    }
}
