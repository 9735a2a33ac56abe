//! Decides whether a periodic query runs again, from its duration and the version of its table.

use std::time::{Duration, Instant};

use super::durations::RecentDurations;

/// While its table seems unchanged, a slow query still runs at this multiple of its duration, since a version can miss
/// a commit.
const UNCHANGED_INTERVAL_FACTOR: u32 = 400;
const MAX_UNCHANGED_INTERVAL: Duration = Duration::from_secs(600);
const MIN_VERSION_INTERVAL: Duration = Duration::from_millis(400);
/// A version query can include opening a connection or preparing the statement, so one sample overestimates the round
/// trip. This count exceeds the size of the connection pool.
const MIN_ROUND_TRIP_SAMPLE_COUNT: u64 = 8;
/// MySQL's version is a time in whole seconds, so it does not show a second change within this duration.
const VERSION_RESOLUTION: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Policy {
    /// A query that takes less, not counting the network's round trip, runs every time.
    pub slow_threshold: Duration,
    /// While its table changes, a slow query runs at this multiple of its duration.
    pub changed_interval_factor: u32,
    pub max_changed_interval: Duration,
    /// If true, a new version makes the query run at once. Those intervals then apply only if the version is uncertain.
    pub runs_on_new_version: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decision {
    Run,
    /// The last result is still valid.
    Unchanged,
    /// The last result may be outdated, and the query has run too recently.
    Deferred,
}

/// The limits on reusing a result.
#[derive(Clone, Copy, Default)]
pub struct Validity {
    /// When the result changes without a write to the table.
    pub expires_at: Option<Instant>,
    /// Raises the interval that `Policy::changed_interval_factor` gives.
    pub min_interval: Duration,
}

struct Version {
    /// `None` if the database provides no version for the table.
    value: Option<String>,
    first_read_at: Instant,
    last_read_at: Instant,
}

struct Run {
    started_at: Instant,
    /// The table's version before the run.
    version: Option<String>,
    /// True if any change after `started_at` would alter `version`.
    is_version_reliable: bool,
}

struct FinishedRun {
    run: Run,
    finished_at: Instant,
    validity: Validity,
}

pub struct Schedule {
    policy: Policy,
    durations: RecentDurations,
    /// The shortest duration of a version query.
    round_trip: Option<Duration>,
    version_query_count: u64,
    version: Option<Version>,
    current_run: Option<Run>,
    last_run: Option<FinishedRun>,
}

impl Schedule {
    pub fn new(policy: Policy) -> Self {
        let durations = RecentDurations::default();
        Self {
            policy,
            durations,
            round_trip: None,
            version_query_count: 0,
            version: None,
            current_run: None,
            last_run: None,
        }
    }

    /// Estimates the database's share of `duration`.
    pub fn subtract_round_trip(&self, duration: Duration) -> Duration {
        duration.saturating_sub(self.round_trip.unwrap_or_default())
    }

    fn get_cost(&self) -> Duration {
        self.subtract_round_trip(self.durations.estimate_cost())
    }

    pub fn exceeds_threshold(&self, cost: Duration) -> bool {
        cost >= self.policy.slow_threshold
    }

    fn is_slow(&self) -> bool {
        self.exceeds_threshold(self.get_cost())
    }

    /// Returns true if the result of the next run can be reused, which requires its `Validity::expires_at`.
    pub fn may_reuse_next_result(&self) -> bool {
        self.exceeds_threshold(self.subtract_round_trip(self.durations.get_last()))
    }

    /// Returns true if the query may count as fast only because `round_trip` is overestimated.
    fn needs_round_trip_sample(&self) -> bool {
        self.version_query_count < MIN_ROUND_TRIP_SAMPLE_COUNT && self.exceeds_threshold(self.durations.estimate_cost())
    }

    pub fn needs_version(&self, now: Instant) -> bool {
        let Some(version) = &self.version else { return true };
        (self.is_slow() || self.needs_round_trip_sample()) && now >= version.last_read_at + MIN_VERSION_INTERVAL
    }

    pub fn record_version(&mut self, value: Option<String>, requested_at: Instant, now: Instant) {
        self.version_query_count += 1;
        if value.is_some() {
            let duration = now - requested_at;
            self.round_trip = Some(self.round_trip.map_or(duration, |round_trip| round_trip.min(duration)));
        }
        let same_version = self.version.as_ref().filter(|version| version.value == value);
        let first_read_at = same_version.map_or(now, |version| version.first_read_at);
        self.version = Some(Version { value, first_read_at, last_read_at: now });
    }

    /// Records a change that the version does not show.
    pub fn record_change(&mut self) {
        if let Some(last_run) = &mut self.last_run {
            last_run.run.is_version_reliable = false;
        }
    }

    /// Makes the next decision `Run`.
    pub fn discard_result(&mut self) {
        self.current_run = None;
        self.last_run = None;
    }

    pub fn decide(&self, now: Instant) -> Decision {
        let Some(last_run) = self.last_run.as_ref().filter(|_| self.is_slow()) else { return Decision::Run };
        let has_same_version = self.version.as_ref().is_some_and(|version| version.value == last_run.run.version);
        if !has_same_version && self.policy.runs_on_new_version {
            return Decision::Run;
        }
        let is_expired = last_run.validity.expires_at.is_some_and(|expires_at| expires_at <= now);
        let (decision, interval) = if has_same_version && last_run.run.is_version_reliable && !is_expired {
            (Decision::Unchanged, (self.get_cost() * UNCHANGED_INTERVAL_FACTOR).min(MAX_UNCHANGED_INTERVAL))
        } else {
            let interval = (self.get_cost() * self.policy.changed_interval_factor).max(last_run.validity.min_interval);
            (Decision::Deferred, interval.min(self.policy.max_changed_interval))
        };
        if now < last_run.finished_at + interval { decision } else { Decision::Run }
    }

    /// Discards the last result, so that a run which fails or is cancelled is repeated.
    pub fn start_run(&mut self, now: Instant) {
        let version = self.version.as_ref().filter(|version| version.value.is_some());
        self.current_run = Some(Run {
            started_at: now,
            version: version.and_then(|version| version.value.clone()),
            is_version_reliable: version.is_some_and(|version| now >= version.first_read_at + VERSION_RESOLUTION),
        });
        self.last_run = None;
    }

    /// Does nothing if `discard_result` was called after `start_run`.
    pub fn finish_run(&mut self, validity: Validity, now: Instant) {
        let Some(run) = self.current_run.take() else { return };
        self.durations.record(now - run.started_at);
        self.last_run = Some(FinishedRun { run, finished_at: now, validity });
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const POLICY: Policy = Policy {
        slow_threshold: Duration::from_millis(5),
        changed_interval_factor: 10,
        max_changed_interval: Duration::from_secs(10),
        runs_on_new_version: false,
    };
    const POLL_INTERVAL: Duration = Duration::from_millis(100);
    const QUERY_DURATION: Duration = Duration::from_millis(50);

    /// Polls a table whose version is the second of its last change, as on MySQL.
    struct Simulation {
        schedule: Schedule,
        origin: Instant,
        now: Instant,
        round_trip: Duration,
        query_duration: Duration,
        version: Option<u64>,
        validity: Validity,
    }

    impl Simulation {
        fn new(query_duration: Duration) -> Self {
            let now = Instant::now();
            Self {
                schedule: Schedule::new(POLICY),
                origin: now,
                now,
                round_trip: Duration::ZERO,
                query_duration,
                version: Some(0),
                validity: Validity::default(),
            }
        }

        fn change_table(&mut self) {
            self.version = Some((self.now - self.origin).as_secs());
        }

        /// Returns how often the query runs during `poll_count` polls.
        fn count_runs(&mut self, poll_count: usize) -> usize {
            let mut run_count = 0;
            for _ in 0..poll_count {
                self.now += POLL_INTERVAL;
                if self.schedule.needs_version(self.now) {
                    let version = self.version.map(|version| version.to_string());
                    self.schedule.record_version(version, self.now - self.round_trip, self.now);
                }
                if self.schedule.decide(self.now) == Decision::Run {
                    self.schedule.start_run(self.now);
                    self.now += self.round_trip + self.query_duration;
                    self.schedule.finish_run(self.validity, self.now);
                    run_count += 1;
                }
            }
            run_count
        }
    }

    #[test]
    fn fast_query_runs_at_every_poll_despite_network_latency() {
        let mut simulation = Simulation::new(Duration::from_millis(1));
        simulation.round_trip = Duration::from_millis(30);
        assert_eq!(simulation.count_runs(100), 100);
        assert_eq!(simulation.schedule.version_query_count, MIN_ROUND_TRIP_SAMPLE_COUNT);
    }

    #[test]
    fn slow_query_is_paced_after_delayed_first_version_query() {
        let mut simulation = Simulation::new(QUERY_DURATION);
        simulation.round_trip = QUERY_DURATION;
        simulation.count_runs(1);
        simulation.round_trip = Duration::ZERO;
        simulation.count_runs(30);
        assert_eq!(simulation.count_runs(2000), 10);
    }

    #[test]
    fn one_delayed_run_does_not_defer_query() {
        let mut simulation = Simulation::new(Duration::from_secs(3));
        simulation.count_runs(1);
        simulation.query_duration = Duration::ZERO;
        assert_eq!(simulation.count_runs(100), 100);
    }

    #[test]
    fn slow_query_on_unchanged_table_runs_at_long_intervals() {
        let mut simulation = Simulation::new(QUERY_DURATION);
        simulation.count_runs(30);
        assert_eq!(simulation.count_runs(2000), 10);
    }

    #[test]
    fn table_without_version_is_treated_as_changed() {
        let mut simulation = Simulation::new(QUERY_DURATION);
        simulation.version = None;
        simulation.count_runs(30);
        assert_eq!(simulation.count_runs(100), 20);
    }

    #[test]
    fn new_version_overrides_interval_if_policy_allows() {
        for (runs_on_new_version, expected_run_count) in [(false, 0), (true, 1)] {
            let mut simulation = Simulation::new(Duration::from_secs(1));
            simulation.schedule = Schedule::new(Policy { runs_on_new_version, ..POLICY });
            simulation.count_runs(10);
            simulation.change_table();
            assert_eq!(simulation.count_runs(5), expected_run_count);
        }
    }

    #[test]
    fn result_expires_when_row_comes_due() {
        let mut simulation = Simulation::new(QUERY_DURATION);
        simulation.validity.expires_at = Some(simulation.now + Duration::from_secs(10));
        simulation.count_runs(30);
        assert_eq!(simulation.count_runs(60), 0);
        assert!(simulation.count_runs(10) > 0);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_change_is_followed_by_run(poll_counts in prop::collection::vec(0..30usize, 1..20)) {
            let mut simulation = Simulation::new(QUERY_DURATION);
            for poll_count in poll_counts {
                simulation.count_runs(poll_count);
                simulation.change_table();
                prop_assert!((0..6).any(|_| simulation.count_runs(1) == 1));
            }
        }
    }
}
