//! A group's verdicts over the last hour, in a compact form that every report carries.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::verdict::Verdict;

/// The worst verdict of each two-minute cell of the last hour, as the index of the last cell and a digit per cell.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct VerdictTimeline(i64, String);

impl VerdictTimeline {
    pub const CELL_COUNT: usize = 30;
    const CELL_SECONDS: i64 = 120;

    /// Merges `verdict` into the cell of `now`. A cell is its verdict's discriminant, or `9` if it had no scan.
    pub fn record_verdict(&mut self, verdict: Verdict, now: Timestamp) {
        let cell = now.as_second() / Self::CELL_SECONDS;
        let digit = char::from(b'0' + verdict as u8);
        let elapsed_cell_count =
            cell.saturating_sub(std::mem::replace(&mut self.0, cell)).clamp(0, Self::CELL_COUNT as i64);
        self.1.extend((0..elapsed_cell_count).map(|_| '9'));
        let worst_digit = self.1.pop().map_or(digit, |last_digit| last_digit.min(digit));
        self.1.push(worst_digit);
        self.1.drain(..self.1.len().saturating_sub(Self::CELL_COUNT));
    }

    /// Returns exactly `CELL_COUNT` cells, oldest first.
    pub fn iter_cells(&self) -> impl Iterator<Item = Option<Verdict>> {
        let recorded_cells =
            self.1.bytes().map(|digit| Verdict::ALL.get(usize::from(digit.wrapping_sub(b'0'))).copied());
        std::iter::repeat_n(None, Self::CELL_COUNT.saturating_sub(self.1.len())).chain(recorded_cells)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeline_retains_worst_verdict_per_cell_and_marks_gaps() {
        let mut timeline = VerdictTimeline::default();
        for (second, verdict) in [(0, Verdict::Ok), (10, Verdict::Stalled), (20, Verdict::Ok), (250, Verdict::Ok)] {
            timeline.record_verdict(verdict, Timestamp::from_second(1_800_000_000 + second).unwrap());
        }
        let cells: Vec<_> = timeline.iter_cells().collect();
        assert_eq!(cells[26..], [None, Some(Verdict::Stalled), None, Some(Verdict::Ok)]);
    }
}
