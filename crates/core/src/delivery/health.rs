//! Attributes a failure to the message or to the destination, based on the results of other messages.
//!
//! A failure is the message's if the message failed, a later send succeeded, and the message failed again while no
//! other message had begun to fail. Events are ordered by a logical clock.

use std::time::Duration;

use foldhash::HashMap;

use super::DeliveryResult;

/// This many distinct messages that fail without a success in between count as an outage, whatever the error.
pub(super) const OUTAGE_THRESHOLD: usize = 5;
/// At this count all failure records are discarded, which only delays attribution.
const MAX_FAILURE_RECORDS: usize = 200_000;
/// The longest delay from another instance's delivery to its appearance in the shared total.
const SHARED_TOTAL_DELAY: Duration = Duration::from_secs(3);

/// How `DeliveryResult::Failed` and `DeliveryResult::Deferred` are attributed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureAttribution {
    /// They are attributed as the destination reported them.
    AsReported,
    /// They count as an outage while every message fails.
    UnlessAllFail,
}

/// The logical time at which a send started.
#[derive(Clone, Copy, Debug)]
pub struct SendToken(u64);

#[derive(Clone, Copy, Debug)]
struct FailureRecord {
    first_failed_at: u64,
    /// When an inconclusive failure last counted as an attempt, or else `first_failed_at`.
    attempt_counted_at: u64,
    streak_id: u64,
    /// The streak had reached `OUTAGE_THRESHOLD` with this failure.
    is_in_outage: bool,
    is_inconclusive: bool,
}

#[derive(Clone, Copy, Debug)]
struct SharedTotalSample {
    taken_at: Duration,
    clock: u64,
    previous_clock: u64,
    /// A lower bound of the other instances' deliveries.
    remote_count: i64,
}

#[derive(Debug)]
pub struct DestinationHealth {
    attribution: FailureAttribution,
    clock: u64,
    /// When this instance's newest successful send started.
    last_success_at: u64,
    /// A time after which another instance has confirmed a delivery. That send may have started before an outage, so it
    /// is evidence for only one attempt of each message.
    last_remote_success_at: u64,
    local_success_count: u64,
    /// Keyed by the hash of the message's identity.
    failures: HashMap<u64, FailureRecord>,
    /// A streak is the messages that have failed for the first time since the last success.
    streak_id: u64,
    streak_length: usize,
    streak_failed_at: u64,
    sample: Option<SharedTotalSample>,
}

impl DestinationHealth {
    pub fn new(attribution: FailureAttribution) -> Self {
        Self {
            attribution,
            clock: 0,
            last_success_at: 0,
            last_remote_success_at: 0,
            local_success_count: 0,
            failures: HashMap::default(),
            streak_id: 0,
            streak_length: 0,
            streak_failed_at: 0,
            sample: None,
        }
    }

    /// Returns whether a message has failed and nothing has been delivered since.
    pub fn is_failing(&self) -> bool {
        self.streak_length > 0
    }

    pub fn begin_send(&mut self) -> SendToken {
        SendToken(self.advance_clock())
    }

    /// Rewrites the failures in `results`: to `Failed` if the message caused them, and to `Inconclusive` if the
    /// destination may have. `get_identity` returns the identity hash and the attempt count of the message at an index.
    pub fn attribute_failures(
        &mut self,
        token: SendToken,
        results: &mut [Option<DeliveryResult>],
        get_identity: impl Fn(usize) -> (u64, u32),
    ) {
        for (index, result) in results.iter().enumerate() {
            if *result == Some(DeliveryResult::Delivered) {
                self.local_success_count += 1;
                self.last_success_at = self.last_success_at.max(token.0);
                self.end_streak(token.0);
                if !self.failures.is_empty() {
                    self.remove_failure(get_identity(index).0);
                }
            }
        }
        for (index, result) in results.iter_mut().enumerate() {
            let needs_attribution = match result {
                Some(DeliveryResult::Inconclusive { .. }) => true,
                Some(DeliveryResult::Failed(_) | DeliveryResult::Deferred(_)) => {
                    self.attribution == FailureAttribution::UnlessAllFail
                }
                _ => false,
            };
            if needs_attribution && let Some(failure) = result.take() {
                let (identity, attempt_count) = get_identity(index);
                *result = Some(self.attribute_failure(failure, token, identity, attempt_count));
            }
        }
    }

    /// Records `delivered_total`, the sum over all instances, so that remote successes count as evidence here.
    pub fn observe_shared_total(&mut self, delivered_total: u64, now: Duration) {
        if self.sample.is_some_and(|sample| now < sample.taken_at + SHARED_TOTAL_DELAY) {
            return;
        }
        let clock = self.advance_clock();
        let mut remote_count = delivered_total as i64 - self.local_success_count as i64;
        if let Some(previous) = self.sample {
            if remote_count > previous.remote_count {
                // The total lags, so the success is only known to be later than the sample before the previous one.
                self.last_remote_success_at = previous.previous_clock;
                self.end_streak(previous.previous_clock);
            }
            remote_count = remote_count.max(previous.remote_count);
        }
        let previous_clock = self.sample.map_or(0, |sample| sample.clock);
        self.sample = Some(SharedTotalSample { taken_at: now, clock, previous_clock, remote_count });
    }

    fn advance_clock(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// A send that started before the streak's last failure may have succeeded just before an outage began.
    fn end_streak(&mut self, success_started_at: u64) {
        if self.streak_length > 0 && success_started_at > self.streak_failed_at {
            self.streak_id += 1;
            self.streak_length = 0;
        }
    }

    /// If a message that failed in an outage succeeds, the failures of that streak were the destination's.
    fn remove_failure(&mut self, identity: u64) {
        if let Some(record) = self.failures.remove(&identity).filter(|record| record.is_in_outage) {
            self.failures.retain(|_, other| other.streak_id != record.streak_id);
        }
    }

    fn attribute_failure(
        &mut self,
        failure: DeliveryResult,
        token: SendToken,
        identity: u64,
        attempt_count: u32,
    ) -> DeliveryResult {
        let is_inconclusive = matches!(failure, DeliveryResult::Inconclusive { .. });
        // A definite failure is no evidence for a later inconclusive one, which may be the start of an outage.
        let record = self.failures.get(&identity).copied().filter(|record| record.is_inconclusive || !is_inconclusive);
        if record.is_none() {
            self.record_first_failure(identity, token, is_inconclusive, attempt_count);
        }
        let has_evidence = record.is_some_and(|record| {
            record.first_failed_at < self.last_success_at || record.attempt_counted_at < self.last_remote_success_at
        });
        match failure {
            DeliveryResult::Inconclusive { reason, .. } if has_evidence && self.streak_length == 0 => {
                let attempt_counted_at = self.advance_clock();
                self.failures.entry(identity).and_modify(|record| record.attempt_counted_at = attempt_counted_at);
                DeliveryResult::Failed(reason)
            }
            DeliveryResult::Failed(reason) | DeliveryResult::Deferred(reason)
                if self.streak_length >= OUTAGE_THRESHOLD =>
            {
                DeliveryResult::Inconclusive {
                    reason: format!("the destination fails every message: {reason}"),
                    retry_in: None,
                }
            }
            failure => failure,
        }
    }

    fn record_first_failure(&mut self, identity: u64, token: SendToken, is_inconclusive: bool, attempt_count: u32) {
        if self.failures.len() >= MAX_FAILURE_RECORDS {
            self.failures.clear();
        }
        let first_failed_at = self.advance_clock();
        // A message with earlier attempts is expected to fail, so its definite failure is no evidence of an outage.
        if is_inconclusive || attempt_count == 0 {
            self.streak_length += 1;
            self.streak_failed_at = self.streak_failed_at.max(token.0);
        }
        let is_in_outage = self.streak_length >= OUTAGE_THRESHOLD;
        self.failures.insert(
            identity,
            FailureRecord {
                first_failed_at,
                attempt_counted_at: first_failed_at,
                streak_id: self.streak_id,
                is_in_outage,
                is_inconclusive,
            },
        );
    }
}
