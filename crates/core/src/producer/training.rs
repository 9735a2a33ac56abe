//! Builds an `ArrivalProfile` from the produce rates in the history.

use std::ops::Range;

use jiff::tz::TimeZone;

use super::{
    ArrivalProfile,
    profile::{MIN_IDLE_LIMIT, SLOT_SECONDS, SLOTS_PER_DAY, SLOTS_PER_WEEK, get_week_slot},
};
use crate::history::{Point, TIERS};

/// The slots of the week that the history must cover.
const MIN_COVERED_SLOT_COUNT: usize = SLOTS_PER_WEEK * 95 / 100;
const MIN_ACTIVE_SLOT_COUNT: usize = 4;
/// Corresponds to a probability of about 1 in 8,000.
const MIN_SURPRISAL_LIMIT: f64 = 9.0;
/// Limits derive from the idle period of this rank, so that fewer outages than this cannot raise them.
const REFERENCE_RANK: usize = 3;
/// The slots on each side that allow for jitter in the start and the end of the traffic.
const NEIGHBOR_SLOT_COUNT: usize = 2;
/// An idle period can include almost all of the two active slots that enclose it. The third slot is a margin.
const IDLE_SLOT_MARGIN: f64 = 3.0;
const MIN_DENSE_MESSAGE_COUNT: f32 = 30.0;
/// The share of comparable days on which a dense slot has `MIN_DENSE_MESSAGE_COUNT` messages.
const MIN_DENSE_RATIO: f64 = 0.95;
/// The time in dense slots that the recent history must cover.
const MIN_DENSE_SECONDS: i64 = 3600;
const DENSE_LIMIT_FACTOR: f64 = 4.0;

/// One observed slot of the history.
#[derive(Clone, Copy)]
struct Slot {
    index: i64,
    week_slot: usize,
    message_count: f32,
}

impl Slot {
    fn is_active(&self) -> bool {
        self.message_count > 0.0
    }
}

#[derive(Clone, Copy, Default)]
struct SlotCounts {
    observed_count: u32,
    active_count: u32,
    dense_count: u32,
}

/// The counts of a history, by slot of the week.
struct WeekCounts {
    by_weekday: Vec<SlotCounts>,
    /// The sums over Monday to Friday, followed by those over Saturday and Sunday.
    pooled: Vec<SlotCounts>,
}

fn get_pooled_slot(week_slot: usize) -> usize {
    usize::from(week_slot >= 5 * SLOTS_PER_DAY) * SLOTS_PER_DAY + week_slot % SLOTS_PER_DAY
}

/// Returns `week_slot` and its neighbors.
fn iter_neighborhood(week_slot: usize) -> impl Iterator<Item = usize> {
    let first_slot = week_slot + SLOTS_PER_WEEK - NEIGHBOR_SLOT_COUNT;
    (first_slot..=first_slot + 2 * NEIGHBOR_SLOT_COUNT).map(|slot| slot % SLOTS_PER_WEEK)
}

impl WeekCounts {
    fn from_slots(slots: &[Slot]) -> Self {
        let mut by_weekday = vec![SlotCounts::default(); SLOTS_PER_WEEK];
        let mut pooled = vec![SlotCounts::default(); 2 * SLOTS_PER_DAY];
        for slot in slots {
            for counts in [&mut by_weekday[slot.week_slot], &mut pooled[get_pooled_slot(slot.week_slot)]] {
                counts.observed_count += 1;
                counts.active_count += u32::from(slot.is_active());
                counts.dense_count += u32::from(slot.message_count >= MIN_DENSE_MESSAGE_COUNT);
            }
        }
        Self { by_weekday, pooled }
    }

    /// `excluded_count` is 1 for an idle slot of the history, which must not count as evidence for itself.
    fn compute_surprisal(&self, week_slot: usize, excluded_count: u32) -> f64 {
        let is_idle_on_weekday = self.by_weekday[week_slot].observed_count > excluded_count
            && iter_neighborhood(week_slot).all(|slot| self.by_weekday[slot].active_count == 0);
        if is_idle_on_weekday {
            return 0.0;
        }
        let pooled = self.pooled[get_pooled_slot(week_slot)];
        // One additional idle observation keeps the probability of an arrival below 1.
        -(1.0 - f64::from(pooled.active_count) / f64::from(pooled.observed_count + 1 - excluded_count)).ln()
    }

    fn is_dense(&self, week_slot: usize) -> bool {
        iter_neighborhood(week_slot).all(|slot| {
            let pooled = self.pooled[get_pooled_slot(slot)];
            let weekday = self.by_weekday[slot];
            pooled.dense_count > 0
                && f64::from(pooled.dense_count) >= f64::from(pooled.observed_count) * MIN_DENSE_RATIO
                && weekday.dense_count * 2 >= weekday.observed_count
        })
    }

    fn is_active_day(&self, weekday: usize) -> bool {
        self.by_weekday[weekday * SLOTS_PER_DAY..][..SLOTS_PER_DAY].iter().any(|counts| counts.active_count > 0)
    }
}

/// Returns the ranges of `slots` in which no message arrived. A slot that was not observed does not end a range.
fn find_idle_periods(slots: &[Slot]) -> Vec<Range<usize>> {
    let active_indexes = Vec::from_iter((0..slots.len()).filter(|index| slots[*index].is_active()));
    active_indexes.windows(2).map(|pair| pair[0] + 1..pair[1]).filter(|period| !period.is_empty()).collect()
}

/// Returns the element of `values` at `rank`, where the largest has rank 1, or 0 if there are too few.
fn get_ranked_value(values: &[f64], rank: usize) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_unstable_by(|left, right| right.total_cmp(left));
    sorted.get(rank - 1).copied().unwrap_or(0.0)
}

/// Removes the idle periods that would have raised an alert, and returns the limit of the surprisal.
fn remove_outages(slots: &mut Vec<Slot>, counts: &WeekCounts) -> f64 {
    let periods = find_idle_periods(slots);
    let sum_surprisal = |period: &Range<usize>| {
        slots[period.clone()].iter().map(|slot| counts.compute_surprisal(slot.week_slot, 1)).sum::<f64>()
    };
    let surprisals = Vec::from_iter(periods.iter().map(sum_surprisal));
    // A shorter history has sampled less of the distribution's tail.
    let factor = 2.0 + SLOTS_PER_WEEK as f64 / slots.len() as f64;
    let max_surprisal = (get_ranked_value(&surprisals, REFERENCE_RANK) * factor).max(MIN_SURPRISAL_LIMIT);
    for (period, _) in periods.into_iter().zip(surprisals).rev().filter(|(_, surprisal)| *surprisal > max_surprisal) {
        slots.drain(period);
    }
    max_surprisal
}

fn compute_active_day_limit(slots: &[Slot], active_days: [bool; 7]) -> f64 {
    let count_slots = |period: Range<usize>| {
        slots[period].iter().filter(|slot| active_days[slot.week_slot / SLOTS_PER_DAY]).count() as f64
    };
    let lengths = Vec::from_iter(find_idle_periods(slots).into_iter().map(count_slots));
    // An idle period that recurs every week must reach the rank.
    let rank = (slots.len() / SLOTS_PER_WEEK).saturating_sub(1).clamp(1, REFERENCE_RANK);
    let reference_length = get_ranked_value(&lengths, rank);
    let spread = (reference_length - get_ranked_value(&lengths, lengths.len() / 2 + 1)).max(0.0);
    reference_length + 2.0 * spread + IDLE_SLOT_MARGIN
}

/// Returns the limit of the idle time in `dense_slots`, in slots. It is infinite if `recent_points` cover too little.
fn compute_dense_limit(recent_points: &[(i64, Point)], slots: &[Slot], dense_slots: &[bool]) -> f64 {
    let step_seconds = TIERS[ArrivalProfile::RECENT_TIER].step_seconds;
    let mut observed_seconds = 0;
    let mut idle_seconds = 0;
    let mut max_idle_seconds = 0;
    for (step_index, point) in recent_points {
        let slot_index = (step_index * step_seconds).div_euclid(SLOT_SECONDS);
        let Ok(position) = slots.binary_search_by_key(&slot_index, |slot| slot.index) else { continue };
        let Some(rate) = point.produce_rate.filter(|_| dense_slots[slots[position].week_slot]) else { continue };
        observed_seconds += step_seconds;
        idle_seconds += step_seconds;
        if rate > 0.0 {
            max_idle_seconds = max_idle_seconds.max(std::mem::take(&mut idle_seconds));
        }
    }
    if observed_seconds < MIN_DENSE_SECONDS {
        return f64::INFINITY;
    }
    (max_idle_seconds as f64 * DENSE_LIMIT_FACTOR).max(MIN_IDLE_LIMIT.as_secs_f64()) / SLOT_SECONDS as f64
}

impl ArrivalProfile {
    /// The index in `TIERS` of the `points` that `from_history` takes.
    pub const TIER: usize = TIERS.len() - 1;
    /// The index in `TIERS` of its `recent_points`.
    pub const RECENT_TIER: usize = Self::TIER - 1;

    /// Both series are sorted by step index. Returns `None` if they cover too little of the week or too few arrivals.
    pub fn from_history(points: &[(i64, Point)], recent_points: &[(i64, Point)], time_zone: &TimeZone) -> Option<Self> {
        let mut slots = Vec::from_iter(points.iter().filter_map(|(index, point)| {
            let message_count = point.produce_rate? * SLOT_SECONDS as f32;
            Some(Slot { index: *index, week_slot: get_week_slot(*index, time_zone), message_count })
        }));
        // The current idle period may be an outage, and the topic may not have been in use before its first message.
        slots.truncate(slots.iter().rposition(Slot::is_active)? + 1);
        slots.drain(..slots.iter().position(Slot::is_active)?);
        let counts = WeekCounts::from_slots(&slots);
        let covered_slot_count = counts.by_weekday.iter().filter(|counts| counts.observed_count > 0).count();
        let active_slot_count = slots.iter().filter(|slot| slot.is_active()).count();
        if covered_slot_count < MIN_COVERED_SLOT_COUNT || active_slot_count < MIN_ACTIVE_SLOT_COUNT {
            return None;
        }
        let max_surprisal = remove_outages(&mut slots, &counts);
        let counts = WeekCounts::from_slots(&slots);
        let active_days = std::array::from_fn(|weekday| counts.is_active_day(weekday));
        let dense_slots = Vec::from_iter((0..SLOTS_PER_WEEK).map(|slot| counts.is_dense(slot)));
        Some(Self {
            time_zone: time_zone.clone(),
            surprisals: (0..SLOTS_PER_WEEK).map(|slot| counts.compute_surprisal(slot, 0) as f32).collect(),
            max_surprisal,
            active_days,
            max_active_day_slots: compute_active_day_limit(&slots, active_days),
            max_dense_slots: compute_dense_limit(recent_points, &slots, &dense_slots),
            dense_slots,
        })
    }
}
