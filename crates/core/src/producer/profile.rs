//! The usual arrivals of a topic by local weekday and time of day, and the idle time that they make abnormal.

use std::time::Duration;

use jiff::{Timestamp, tz::TimeZone};

use crate::history::TIERS;

/// A slot is one step of the coarsest tier of the history.
pub(super) const SLOT_SECONDS: i64 = TIERS[TIERS.len() - 1].step_seconds;
pub(super) const SLOTS_PER_DAY: usize = (24 * 3600 / SLOT_SECONDS) as usize;
pub(super) const SLOTS_PER_WEEK: usize = 7 * SLOTS_PER_DAY;
/// No profile gives a lower limit.
pub const MIN_IDLE_LIMIT: Duration = Duration::from_secs(600);
const MAX_IDLE_SLOT_COUNT: i64 = 5 * SLOTS_PER_WEEK as i64;

/// An idle period is abnormal once it exceeds any of three limits. Each limit weights the slots differently.
#[derive(Clone, Debug)]
pub struct ArrivalProfile {
    pub(super) time_zone: TimeZone,
    /// By slot of the week: the negative logarithm of the probability that no message arrives in it.
    pub(super) surprisals: Vec<f32>,
    pub(super) max_surprisal: f64,
    /// By weekday, from Monday: whether messages arrive on it.
    pub(super) active_days: [bool; 7],
    /// The limit of the idle slots on active days. It detects a missing batch, which adds little surprisal.
    pub(super) max_active_day_slots: f64,
    /// By slot of the week: whether it is inside a period of continuous traffic.
    pub(super) dense_slots: Vec<bool>,
    /// The limit of the idle slots among `dense_slots`. It is usually a fraction of one slot.
    pub(super) max_dense_slots: f64,
}

/// Returns the position in the local week, from Monday 00:00, of the slot that is `slot_index` after the Unix epoch.
pub(super) fn get_week_slot(slot_index: i64, time_zone: &TimeZone) -> usize {
    /// The Unix epoch was a Thursday.
    const EPOCH_WEEK_SLOT: i64 = 3 * SLOTS_PER_DAY as i64;
    let second = slot_index * SLOT_SECONDS;
    let offset = time_zone.to_offset(Timestamp::from_second(second).unwrap_or_default());
    let local_slot_index = (second + i64::from(offset.seconds())).div_euclid(SLOT_SECONDS);
    (local_slot_index + EPOCH_WEEK_SLOT).rem_euclid(SLOTS_PER_WEEK as i64) as usize
}

impl ArrivalProfile {
    /// Returns the length past which an idle period that begins at `idle_since` is abnormal.
    pub fn compute_idle_limit(&self, idle_since: Timestamp) -> Duration {
        let start_second = idle_since.as_second();
        let first_slot_index = start_second.div_euclid(SLOT_SECONDS);
        let mut budgets = [self.max_surprisal, self.max_active_day_slots, self.max_dense_slots];
        let mut idle_slots = 0.0;
        for slot_index in first_slot_index..first_slot_index + MAX_IDLE_SLOT_COUNT {
            let week_slot = get_week_slot(slot_index, &self.time_zone);
            let weights = [
                f64::from(self.surprisals[week_slot]),
                f64::from(self.active_days[week_slot / SLOTS_PER_DAY]),
                f64::from(self.dense_slots[week_slot]),
            ];
            let covered_seconds = ((slot_index + 1) * SLOT_SECONDS - start_second).min(SLOT_SECONDS);
            let covered_fraction = covered_seconds as f64 / SLOT_SECONDS as f64;
            let weighted_budgets = budgets.into_iter().zip(weights).filter(|(_, weight)| *weight > 0.0);
            let allowed_fraction =
                weighted_budgets.map(|(budget, weight)| budget / weight).fold(f64::INFINITY, f64::min);
            idle_slots += allowed_fraction.min(covered_fraction);
            if allowed_fraction <= covered_fraction {
                break;
            }
            for (budget, weight) in budgets.iter_mut().zip(weights) {
                *budget -= weight * covered_fraction;
            }
        }
        Duration::from_secs((idle_slots * SLOT_SECONDS as f64).round() as u64).max(MIN_IDLE_LIMIT)
    }
}
