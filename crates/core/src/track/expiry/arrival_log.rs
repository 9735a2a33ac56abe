//! Measures how long the first ready message of a RabbitMQ queue has been in it, from the queue's publish counter.
//!
//! A TTL counts from a message's arrival in the queue. Its timestamp property is optional, and can be much older.

use std::{collections::VecDeque, time::Duration};

/// The number of samples that span one TTL.
const SAMPLES_PER_TTL: u32 = 64;
const MAX_SAMPLE_COUNT: usize = 128;

#[derive(Clone, Copy, Debug)]
struct Sample {
    clock: Duration,
    published_count: u64,
}

#[derive(Clone, Debug, Default)]
pub struct ArrivalLog {
    /// Oldest first. Only the first sample can precede the arrival of the first ready message.
    samples: VecDeque<Sample>,
    /// The first ready message arrived after the first sample. Otherwise `record_scan` returns a lower bound.
    pub is_exact: bool,
}

impl ArrivalLog {
    /// Starts a log for a queue that had no ready message at `clock`, when its counter was `published_count`.
    pub fn from_empty_queue(clock: Duration, published_count: u64) -> Self {
        Self { samples: [Sample { clock, published_count }].into(), is_exact: true }
    }

    /// Returns the time since the arrival of the first of `ready_count` messages, up to `ttl`.
    pub fn record_scan(&mut self, clock: Duration, published_count: u64, ready_count: u64, ttl: Duration) -> Duration {
        if self.samples.back().is_some_and(|last| last.published_count > published_count) {
            *self = Self::default();
        }
        let current = Sample { clock, published_count };
        let is_sample_due = self.samples.back().is_none_or(|last| clock - last.clock >= ttl / SAMPLES_PER_TTL);
        if is_sample_due && self.samples.len() < MAX_SAMPLE_COUNT {
            self.samples.push_back(current);
        }
        // A queue has more messages than its counter shows after a broker restart.
        let head_index = published_count.checked_sub(ready_count);
        let precedes_head = |sample: &Sample| Some(sample.published_count) <= head_index;
        while self.samples.get(1).is_some_and(precedes_head) {
            self.samples.pop_front();
        }
        let first = self.samples[0];
        self.is_exact |= precedes_head(&first);
        let next = self.samples.get(1).copied().unwrap_or(current);
        let earlier_count = head_index.unwrap_or(0).saturating_sub(first.published_count);
        let fraction = earlier_count as f64 / (next.published_count - first.published_count).max(1) as f64;
        let arrival_clock = first.clock + (next.clock - first.clock).mul_f64(fraction.min(1.0));
        clock.saturating_sub(arrival_clock).min(ttl)
    }
}
