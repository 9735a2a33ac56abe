//! Waits on a condition, or on the product's scans. A test that asserts that something does not happen waits for
//! scans, because a sleep would also pass if the product had not run at all.

use std::{
    fmt::Debug,
    thread::sleep,
    time::{Duration, Instant},
};

/// Long, because five tests and their servers share the machine. A passing test never waits this long.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(90);
pub const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// The most that one gap between scans adds to `ObservedTime`.
const MAX_SCAN_GAP: Duration = Duration::from_secs(2);

/// Calls `poll` until its value satisfies `predicate`, and returns that value. Panics after `WAIT_TIMEOUT`.
#[track_caller]
pub fn wait_until<T: Debug>(mut poll: impl FnMut() -> T, predicate: impl Fn(&T) -> bool) -> T {
    let started_at = Instant::now();
    loop {
        let value = poll();
        if predicate(&value) {
            return value;
        }
        assert!(
            started_at.elapsed() < WAIT_TIMEOUT,
            "condition not met within {WAIT_TIMEOUT:?}; last value: {value:#?}"
        );
        sleep(POLL_INTERVAL);
    }
}

/// The time that a series of scans covers. Like the product's stall timers, it barely advances while no scan finishes.
pub struct ObservedTime {
    last_scan_at: Instant,
    total: Duration,
}

impl ObservedTime {
    pub fn start() -> Self {
        Self { last_scan_at: Instant::now(), total: Duration::ZERO }
    }

    pub fn record_scan(&mut self) {
        self.total += self.last_scan_at.elapsed().min(MAX_SCAN_GAP);
        self.last_scan_at = Instant::now();
    }

    pub fn seconds(&self) -> f64 {
        self.total.as_secs_f64()
    }
}

/// Waits until `get_scan_id` returns an id other than `previous_id`, and returns it.
#[track_caller]
fn wait_for_next_scan<T: Debug + PartialEq>(get_scan_id: impl Fn() -> Option<T>, previous_id: Option<T>) -> Option<T> {
    wait_until(get_scan_id, |scan_id| scan_id.is_some() && *scan_id != previous_id)
}

/// Waits until at least `scan_count` more scans have finished. `get_scan_id` identifies the latest scan, if any.
#[track_caller]
pub fn wait_for_scans<T: Debug + PartialEq>(get_scan_id: impl Fn() -> Option<T>, scan_count: usize) {
    let mut scan_id = get_scan_id();
    for _ in 0..scan_count {
        scan_id = wait_for_next_scan(&get_scan_id, scan_id);
    }
}

/// Waits until the scans from now on have covered `seconds` of `ObservedTime`.
#[track_caller]
pub fn wait_for_observed_seconds<T: Debug + PartialEq>(get_scan_id: impl Fn() -> Option<T>, seconds: f64) {
    let mut scan_id = get_scan_id();
    let mut observed_time = ObservedTime::start();
    while observed_time.seconds() < seconds {
        scan_id = wait_for_next_scan(&get_scan_id, scan_id);
        observed_time.record_scan();
    }
}
