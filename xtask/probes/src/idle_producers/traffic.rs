//! Generates the message count of each minute for several weeks.

use std::ops::RangeInclusive;

use fastrand::Rng;
use jiff::{SignedDuration, Timestamp, tz::TimeZone};

pub const MINUTES_PER_DAY: usize = 24 * 60;
pub const WEEK_COUNT: usize = 5;
pub const MINUTE_COUNT: usize = WEEK_COUNT * 7 * MINUTES_PER_DAY;
/// Monday 2026-03-02 00:00 in `get_time_zone`, where daylight saving time begins at the end of the fourth week.
pub const START: Timestamp = Timestamp::constant(1_772_406_000, 0);

pub fn get_time_zone() -> TimeZone {
    TimeZone::get("Europe/Berlin").expect("the bundled time zone database has Europe/Berlin")
}

pub fn get_timestamp(minute: usize) -> Timestamp {
    START + SignedDuration::from_mins(minute as i64)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Steady,
    OfficeHours,
    WeekdaysOnly,
    Sparse,
    HourlyBatch,
    NightlyBatch,
    Bursty,
    Growing,
}

impl Shape {
    pub const ALL: [Self; 8] = [
        Self::Steady,
        Self::OfficeHours,
        Self::WeekdaysOnly,
        Self::Sparse,
        Self::HourlyBatch,
        Self::NightlyBatch,
        Self::Bursty,
        Self::Growing,
    ];

    pub fn label(self) -> &'static str {
        match self {
            Self::Steady => "Steady",
            Self::OfficeHours => "Office hours",
            Self::WeekdaysOnly => "Weekdays only",
            Self::Sparse => "Sparse",
            Self::HourlyBatch => "Hourly batch",
            Self::NightlyBatch => "Nightly batch",
            Self::Bursty => "Bursty",
            Self::Growing => "Growing",
        }
    }
}

fn sample_exponential(random: &mut Rng, mean: f64) -> f64 {
    -(1.0 - random.f64()).ln() * mean
}

fn sample_poisson(random: &mut Rng, mean: f64) -> u32 {
    let mut count = 0;
    let mut time = sample_exponential(random, 1.0);
    while time < mean {
        count += 1;
        time += sample_exponential(random, 1.0);
    }
    count
}

/// Returns `period_count` values from `range`, one for each day or hour.
fn sample_minutes(random: &mut Rng, period_count: usize, range: RangeInclusive<usize>) -> Vec<usize> {
    (0..period_count).map(|_| random.usize(range.clone())).collect()
}

pub fn generate_traffic(shape: Shape, seed: u64) -> Vec<u32> {
    let mut random = Rng::with_seed(seed * 100 + shape as u64);
    let time_zone = get_time_zone();
    let day_count = WEEK_COUNT * 7 + 1;
    let opening_minutes = sample_minutes(&mut random, day_count, 8 * 60 + 30..=9 * 60 + 30);
    let closing_minutes = sample_minutes(&mut random, day_count, 17 * 60..=19 * 60);
    let nightly_minutes = sample_minutes(&mut random, day_count, 3 * 60..=4 * 60 + 30);
    let hourly_minutes = sample_minutes(&mut random, day_count * 24, 0..=15);
    let start_offset_seconds = time_zone.to_offset(START).seconds();
    let mut is_in_burst = false;
    let sample_minute = |minute: usize| {
        let shift_seconds = time_zone.to_offset(get_timestamp(minute)).seconds() - start_offset_seconds;
        let local_minute = minute + shift_seconds as usize / 60;
        let day = local_minute / MINUTES_PER_DAY;
        let minute_of_day = local_minute % MINUTES_PER_DAY;
        let is_weekday = day % 7 < 5;
        let mean = match shape {
            Shape::Steady => 10.0,
            Shape::OfficeHours => {
                5.0 * f64::from(is_weekday && (opening_minutes[day]..closing_minutes[day]).contains(&minute_of_day))
            }
            Shape::WeekdaysOnly => 5.0 * f64::from(is_weekday),
            Shape::Sparse => 1.0 / 60.0,
            Shape::HourlyBatch => 100.0 * f64::from(hourly_minutes[local_minute / 60] == local_minute % 60),
            Shape::NightlyBatch => {
                50.0 * f64::from((nightly_minutes[day]..nightly_minutes[day] + 10).contains(&minute_of_day))
            }
            Shape::Bursty => {
                let mean_minutes = if is_in_burst { 20.0 } else { 60.0 };
                is_in_burst ^= random.f64() < 1.0 / mean_minutes;
                20.0 * f64::from(is_in_burst)
            }
            Shape::Growing => 0.05 * 100f64.powf(minute as f64 / MINUTE_COUNT as f64),
        };
        sample_poisson(&mut random, mean)
    };
    (0..MINUTE_COUNT).map(sample_minute).collect()
}
