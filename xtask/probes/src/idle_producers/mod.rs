//! Runs the product's `IdleTimer` and `ArrivalProfile` on generated traffic. docs/idle-producers.md has the method.

mod traffic;

use std::{
    ops::{Range, RangeInclusive},
    time::Duration,
};

use mqwarden_core::{
    history::{Point, TIERS},
    producer::{ArrivalProfile, IdleLimit, IdleTimer, MIN_IDLE_LIMIT},
    track::PROFILE_TTL,
};
use traffic::{MINUTE_COUNT, MINUTES_PER_DAY, START, Shape, WEEK_COUNT, generate_traffic, get_timestamp};

/// The profile's constants must not be tuned on these. The tests use other seeds.
pub const BENCHMARK_SEEDS: RangeInclusive<u64> = 1001..=1010;
const LIMITS: [(&str, IdleLimit); 4] = [
    ("`auto`", IdleLimit::Auto),
    ("`30m`", IdleLimit::Fixed(Duration::from_mins(30))),
    ("`6h`", IdleLimit::Fixed(Duration::from_hours(6))),
    ("`3d`", IdleLimit::Fixed(Duration::from_hours(72))),
];
/// False alarms are counted after the first week.
const FIRST_COUNTED_MINUTE: usize = 7 * MINUTES_PER_DAY;
/// An outage from 10:00 to 18:00 on the second Wednesday, which the profile must not learn.
const PAST_OUTAGE: Range<usize> = 9 * MINUTES_PER_DAY + 10 * 60..9 * MINUTES_PER_DAY + 18 * 60;
/// The producer stops at noon on the Tuesday of the last week, which is in daylight saving time.
const STOP_MINUTE: usize = (7 * (WEEK_COUNT - 1) + 1) * MINUTES_PER_DAY + 11 * 60;

/// The results of one limit on one shape.
#[derive(Debug, Default)]
pub struct Measurement {
    false_alarm_count: usize,
    /// For each seed: the minutes from the first missing message to the alert, or `None` without an alert.
    detection_minutes: Vec<Option<usize>>,
}

impl Measurement {
    fn get_median_detection(&self) -> Option<usize> {
        let mut sorted = self.detection_minutes.clone();
        sorted.sort_by_key(|minutes| minutes.unwrap_or(usize::MAX));
        sorted[sorted.len() / 2]
    }
}

/// The results of one shape, in the order of `LIMITS`.
pub struct ShapeResult {
    shape: Shape,
    measurements: [Measurement; LIMITS.len()],
}

fn build_points(counts: &[u32], tier_index: usize) -> Vec<(i64, Point)> {
    let step_seconds = TIERS[tier_index].step_seconds;
    let build_point = |counts: &[u32]| Point {
        produce_rate: Some(counts.iter().sum::<u32>() as f32 / step_seconds as f32),
        ..Point::default()
    };
    (START.as_second() / step_seconds..).zip(counts.chunks(step_seconds as usize / 60).map(build_point)).collect()
}

/// Returns those of `points` that the store has at `minute`.
fn select_stored_points(points: &[(i64, Point)], tier_index: usize, minute: usize) -> &[(i64, Point)] {
    let steps = TIERS[tier_index].get_retained_steps(get_timestamp(minute));
    let find_position = |step: &i64| points.partition_point(|(index, _)| index < step);
    &points[find_position(steps.start())..find_position(steps.end())]
}

/// Scans `counts` once a minute from `first_minute`, and returns the minutes at which an alert begins.
fn find_alert_minutes(counts: &[u32], limit: IdleLimit, first_minute: usize) -> Vec<usize> {
    let points = build_points(counts, ArrivalProfile::TIER);
    let recent_points = build_points(counts, ArrivalProfile::RECENT_TIER);
    let time_zone = traffic::get_time_zone();
    let ttl_minutes = PROFILE_TTL.as_secs() as usize / 60;
    let mut profile = None;
    let mut profile_minute = None;
    let mut timer = IdleTimer::default();
    let mut alert_minutes = Vec::new();
    for (minute, count) in counts.iter().enumerate().skip(first_minute) {
        let now = get_timestamp(minute + 1);
        if *count > 0 {
            timer.record_arrival(now);
            continue;
        }
        if timer.is_exceeded(limit) {
            continue;
        }
        timer.record_idle_time(Duration::from_mins(1));
        // This builds the same profiles as the server, but only those that an idle period uses.
        if limit == IdleLimit::Auto && timer.idle_duration() >= MIN_IDLE_LIMIT {
            let load_minute = minute - minute % ttl_minutes;
            if profile_minute.replace(load_minute) != Some(load_minute) {
                profile = ArrivalProfile::from_history(
                    select_stored_points(&points, ArrivalProfile::TIER, load_minute),
                    select_stored_points(&recent_points, ArrivalProfile::RECENT_TIER, load_minute),
                    &time_zone,
                );
                timer.reset_learned_limit();
            }
            if let Some(profile) = &profile {
                timer.apply_profile(profile, now);
            }
        }
        alert_minutes.extend(timer.is_exceeded(limit).then_some(minute));
    }
    alert_minutes
}

/// Returns the idle period of `counts` that contains `minute`.
fn find_idle_period(counts: &[u32], minute: usize) -> Range<usize> {
    let start = counts[..minute].iter().rposition(|count| *count > 0).map_or(0, |index| index + 1);
    start..(minute..counts.len()).find(|index| counts[*index] > 0).unwrap_or(counts.len())
}

fn measure_shape(shape: Shape, seeds: RangeInclusive<u64>) -> ShapeResult {
    let mut measurements = LIMITS.map(|_| Measurement::default());
    for seed in seeds {
        let mut counts = generate_traffic(shape, seed);
        let has_lost_messages = counts[PAST_OUTAGE].iter().any(|count| *count > 0);
        counts[PAST_OUTAGE].fill(0);
        let outage = if has_lost_messages { find_idle_period(&counts, PAST_OUTAGE.start) } else { 0..0 };
        let last_idle_period = find_idle_period(&counts, STOP_MINUTE);
        let mut stopped_counts = counts.clone();
        stopped_counts[STOP_MINUTE..MINUTE_COUNT].fill(0);
        for ((_, limit), measurement) in LIMITS.iter().zip(&mut measurements) {
            let alert_minutes = find_alert_minutes(&counts, *limit, FIRST_COUNTED_MINUTE);
            measurement.false_alarm_count += alert_minutes.iter().filter(|minute| !outage.contains(*minute)).count();
            let alert_minute = find_alert_minutes(&stopped_counts, *limit, last_idle_period.start).pop();
            measurement.detection_minutes.push(alert_minute.map(|minute| minute.saturating_sub(last_idle_period.end)));
        }
    }
    ShapeResult { shape, measurements }
}

pub fn measure_shapes(seeds: RangeInclusive<u64>) -> Vec<ShapeResult> {
    Shape::ALL.into_iter().map(|shape| measure_shape(shape, seeds.clone())).collect()
}

/// Formats a Markdown table. Each cell has the total of false alarms, and the median time to detect.
pub fn format_table(results: &[ShapeResult]) -> String {
    let format_cell = |measurement: &Measurement| {
        let detection = match measurement.get_median_detection() {
            Some(minutes @ ..120) => format!("{minutes} min"),
            Some(minutes) => format!("{:.1} h", minutes as f64 / 60.0),
            None => "missed".into(),
        };
        format!("{} / {detection}", measurement.false_alarm_count)
    };
    let mut table =
        format!("| Traffic | {} |\n|---|{}\n", LIMITS.map(|(label, _)| label).join(" | "), "---|".repeat(LIMITS.len()));
    for result in results {
        table += &format!(
            "| {} | {} |\n",
            result.shape.label(),
            result.measurements.each_ref().map(format_cell).join(" | ")
        );
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_auto_limit_is_accurate(seeds: RangeInclusive<u64>) {
        let results = measure_shapes(seeds.clone());
        let table = format_table(&results);
        println!("{table}");
        for ShapeResult { shape, measurements: [auto, ..] } in results {
            let (max_false_alarms_per_seed, max_detection_minutes) = match shape {
                Shape::Steady | Shape::OfficeHours | Shape::WeekdaysOnly => (0, 15),
                Shape::Growing => (1, 4 * 60),
                Shape::HourlyBatch => (0, 180),
                Shape::NightlyBatch => (0, 8 * 60),
                Shape::Sparse | Shape::Bursty => (1, 16 * 60),
            };
            assert!(auto.false_alarm_count <= max_false_alarms_per_seed * seeds.clone().count(), "{shape:?}\n{table}");
            assert!(
                auto.get_median_detection().is_some_and(|minutes| minutes <= max_detection_minutes),
                "{shape:?}\n{table}"
            );
        }
    }

    #[test]
    fn auto_limit_detects_a_stop_of_each_shape_with_few_false_alarms() {
        assert_auto_limit_is_accurate(1..=2);
    }

    #[test]
    #[ignore = "simulates 400 weeks of traffic"]
    fn benchmark_seeds_meet_the_same_bounds() {
        assert_auto_limit_is_accurate(BENCHMARK_SEEDS);
    }
}
