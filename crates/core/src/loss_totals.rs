//! The totals of the offset gaps that one reader has detected.

use serde::{Deserialize, Serialize};

use crate::gap::OffsetGap;

/// The number of gaps that an incident lists.
pub(crate) const MAX_LISTED_GAPS: usize = 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LossTotals {
    pub gap_count: u64,
    /// The gaps whose size the broker no longer shows. With any, `lost_count` is a lower bound.
    pub uncounted_gap_count: u64,
    pub lost_count: u64,
}

impl LossTotals {
    pub fn is_empty(&self) -> bool {
        self.gap_count == 0
    }

    /// Returns `lost_count`, or `None` if there are gaps and none has a known size.
    pub fn get_known_count(&self) -> Option<u64> {
        (self.is_empty() || self.lost_count > 0 || self.uncounted_gap_count < self.gap_count).then_some(self.lost_count)
    }

    pub(crate) fn add_gap(&mut self, gap: &OffsetGap) {
        self.gap_count += 1;
        match gap.get_lost_count() {
            Some(lost_count) => self.lost_count = self.lost_count.saturating_add(lost_count),
            None => self.uncounted_gap_count += 1,
        }
    }

    pub(crate) fn merge(self, other: Self) -> Self {
        Self {
            gap_count: self.gap_count.saturating_add(other.gap_count),
            uncounted_gap_count: self.uncounted_gap_count.saturating_add(other.uncounted_gap_count),
            lost_count: self.lost_count.saturating_add(other.lost_count),
        }
    }

    pub(crate) fn subtract(self, earlier: Self) -> Self {
        Self {
            gap_count: self.gap_count.saturating_sub(earlier.gap_count),
            uncounted_gap_count: self.uncounted_gap_count.saturating_sub(earlier.uncounted_gap_count),
            lost_count: self.lost_count.saturating_sub(earlier.lost_count),
        }
    }
}
