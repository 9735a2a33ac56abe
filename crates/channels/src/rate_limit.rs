//! A sliding-window rate limiter. A token bucket would allow nearly twice a service's limit within one window.

use std::time::Duration;

/// The longest lockout of any service. A permit time further in the future results from a clock step.
const MAX_LOCKOUT: Duration = Duration::from_secs(600);

/// The minimum interval between sends once over half of the permits are used, so that notifications that arrive
/// one at a time share a digest.
const BATCHING_DELAY_MS: i64 = 500;

#[derive(Clone, Debug)]
pub struct SlidingWindowLimiter {
    /// Identifies the limit's state in the store. All senders with one token share it, and it contains no secret.
    pub key: String,
    pub max_permits: usize,
    pub window: Duration,
}

#[derive(Debug, PartialEq)]
pub enum Admission {
    /// `is_near_limit` is true if over half of the permits are used.
    Granted {
        is_near_limit: bool,
    },
    RetryAfter(Duration),
}

impl SlidingWindowLimiter {
    /// Adds `now_ms` to `permit_times`, the times of earlier permits in milliseconds, unless the window is full.
    pub fn acquire_permit(&self, permit_times: &mut Vec<i64>, now_ms: i64) -> Admission {
        let window_ms = self.window.as_millis() as i64;
        permit_times
            .iter_mut()
            .for_each(|granted_at| *granted_at = (*granted_at).min(now_ms + MAX_LOCKOUT.as_millis() as i64));
        permit_times.retain(|granted_at| granted_at + window_ms > now_ms);
        match permit_times.iter().min().filter(|_| permit_times.len() >= self.max_permits) {
            Some(oldest) => Admission::RetryAfter(Duration::from_millis((oldest + window_ms - now_ms) as u64)),
            None => {
                permit_times.push(now_ms);
                Admission::Granted { is_near_limit: permit_times.len() * 2 > self.max_permits }
            }
        }
    }

    /// Like `acquire_permit`, but enforces `BATCHING_DELAY_MS` once over half of the permits are used.
    pub fn acquire_notification_permit(&self, permit_times: &mut Vec<i64>, now_ms: i64) -> Admission {
        let recent_count =
            permit_times.iter().filter(|granted_at| now_ms - **granted_at < self.window.as_millis() as i64).count();
        match permit_times.iter().max().map(|last| now_ms - last).filter(|_| recent_count * 2 > self.max_permits) {
            Some(gap @ 0..BATCHING_DELAY_MS) => {
                Admission::RetryAfter(Duration::from_millis((BATCHING_DELAY_MS - gap) as u64))
            }
            _ => self.acquire_permit(permit_times, now_ms),
        }
    }

    /// Fills `permit_times` so that no permit is granted until `delay` has elapsed.
    pub fn record_lockout(&self, permit_times: &mut Vec<i64>, now_ms: i64, delay: Duration) {
        *permit_times = vec![now_ms + delay.as_millis() as i64 - self.window.as_millis() as i64; self.max_permits];
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn build_limiter() -> SlidingWindowLimiter {
        SlidingWindowLimiter { key: String::new(), max_permits: 5, window: Duration::from_secs(60) }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn window_limit_holds_and_retry_delay_is_sufficient(gaps in prop::collection::vec(0i64..20_000, 1..100)) {
            let mut permit_times = Vec::new();
            let mut granted_times = Vec::new();
            let mut now_ms = 0;
            for gap in gaps {
                now_ms += gap;
                match build_limiter().acquire_permit(&mut permit_times, now_ms) {
                    Admission::Granted { .. } => granted_times.push(now_ms),
                    Admission::RetryAfter(delay) => {
                        let retry = build_limiter().acquire_permit(&mut permit_times.clone(), now_ms + delay.as_millis() as i64);
                        prop_assert_ne!(std::mem::discriminant(&retry), std::mem::discriminant(&Admission::RetryAfter(delay)));
                    }
                }
            }
            prop_assert!(granted_times.windows(6).all(|span| span[5] - span[0] >= 60_000));
        }
    }

    #[test]
    fn lockout_denies_permits_until_it_expires() {
        let mut permit_times = Vec::new();
        build_limiter().record_lockout(&mut permit_times, 0, MAX_LOCKOUT);
        assert_eq!(
            build_limiter().acquire_permit(&mut permit_times, 1000),
            Admission::RetryAfter(Duration::from_secs(599))
        );
    }
}
