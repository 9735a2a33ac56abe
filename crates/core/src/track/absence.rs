//! Decides when a group that scans do not list has been deleted.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::MISSING_RETENTION;
use crate::snapshot::{GroupListing, Snapshot};

/// A group is deleted when this many consecutive complete listings, which span `MIN_ABSENCE`, have omitted it.
pub const ABSENCE_SCAN_COUNT: u32 = 12;
pub const MIN_ABSENCE: Duration = Duration::from_secs(20);

/// What a scan proves about the groups that it omits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Coverage {
    /// Every coordinator has listed its groups.
    Complete,
    Partial,
    /// No group could be read.
    Empty,
}

impl Coverage {
    pub fn from_snapshot(snapshot: &Snapshot) -> Self {
        match snapshot.group_listing {
            GroupListing::Complete => Self::Complete,
            GroupListing::Unverified if snapshot.errors.is_empty() => Self::Complete,
            _ if snapshot.groups.is_empty() => Self::Empty,
            _ => Self::Partial,
        }
    }
}

/// All durations are observed monotonic time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Absence {
    /// The consecutive complete listings without the group, and the time that they span.
    scan_count: u32,
    duration: Duration,
    /// The time for which scans have listed other groups but not this one.
    unlisted_duration: Duration,
}

impl Absence {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn record_scan(&mut self, coverage: Coverage, elapsed: Duration) {
        if coverage != Coverage::Empty {
            self.unlisted_duration = self.unlisted_duration.saturating_add(elapsed);
        }
        if coverage == Coverage::Complete {
            self.duration = if self.scan_count == 0 { Duration::ZERO } else { self.duration.saturating_add(elapsed) };
            self.scan_count = self.scan_count.saturating_add(1);
        } else {
            self.scan_count = 0;
            self.duration = Duration::ZERO;
        }
    }

    pub fn is_confirmed(&self) -> bool {
        self.scan_count >= ABSENCE_SCAN_COUNT && self.duration >= MIN_ABSENCE
    }

    pub fn is_expired(&self) -> bool {
        self.unlisted_duration >= MISSING_RETENTION
    }
}
