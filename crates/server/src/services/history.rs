//! Reads the recorded lag, age, rates and verdicts of a consumer group.

use std::time::Duration;

use jiff::Timestamp;
use mqwarden_api::ServiceError;
use mqwarden_core::{
    history::{Point, TIERS, insert_point},
    report::ClusterReport,
};
use mqwarden_store::Store;

use crate::auth::AuthorizedReader;

/// A range with at least twice as many points is downsampled towards this count.
const TARGET_POINT_COUNT: i64 = 360;

/// The history of one group. `from` and `to` are Unix times, and `step` is in seconds.
pub struct HistorySeries {
    pub from: i64,
    pub to: i64,
    pub step: i64,
    /// Each point with the Unix time at which its step begins. A step without a scan has no point.
    pub points: Vec<(i64, Point)>,
}

pub struct HistoryService {
    store: Store,
}

impl HistoryService {
    pub(crate) fn new(store: Store) -> Self {
        Self { store }
    }

    /// Reads the `range` before `now` from the finest tier that covers it. That tier's latest steps are not written
    /// yet, so they come from the finer tiers and from `report`.
    pub async fn read_history(
        &self,
        _: &AuthorizedReader,
        report: &ClusterReport,
        group: &str,
        range: Duration,
        now: Timestamp,
    ) -> Result<HistorySeries, ServiceError> {
        let coarsest_tier_index = TIERS.len() - 1;
        let range_seconds = (range.as_secs() as i64).min(TIERS[coarsest_tier_index].retention_seconds);
        let to = now.as_second();
        let from = to - range_seconds;
        let base_tier_index =
            TIERS.iter().position(|tier| tier.retention_seconds >= range_seconds).unwrap_or(coarsest_tier_index);
        let base_step = TIERS[base_tier_index].step_seconds;
        let step = base_step * (range_seconds / base_step / TARGET_POINT_COUNT).max(1);

        let mut points = Vec::new();
        let mut add_point = |second: i64, point| insert_point(&mut points, second - second.rem_euclid(step), point);
        let mut unread_from = from;
        for (tier_index, tier) in TIERS.iter().enumerate().take(base_tier_index + 1).rev() {
            let first_step = unread_from.max(to - tier.retention_seconds).div_euclid(tier.step_seconds);
            let steps = first_step..=to.div_euclid(tier.step_seconds);
            for (step_index, point) in self.store.get_history(&report.name, group, tier_index, steps).await? {
                // A shutdown may have written the last step partially, so the next tier reads that step again.
                unread_from = step_index * tier.step_seconds;
                add_point(unread_from, point);
            }
        }
        let scanned_at = report.scanned_at.as_second();
        if let Some(group) = report.find_group(group).filter(|_| scanned_at >= from) {
            add_point(scanned_at, Point::from_summary(&group.summary));
        }
        Ok(HistorySeries { from, to, step, points })
    }
}
