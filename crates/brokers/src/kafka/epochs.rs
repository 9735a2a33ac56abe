//! The leader epochs of the offsets that have been read from a partition, for truncation detection (KIP-320).

use std::{collections::VecDeque, ops::Range};

pub const UNKNOWN_EPOCH: i32 = -1;
const MAX_RANGES: usize = 64;

#[derive(Clone, Debug, Default)]
pub struct EpochHistory {
    /// Disjoint offset ranges in ascending order, each with its leader epoch.
    ranges: VecDeque<(Range<i64>, i32)>,
}

impl EpochHistory {
    /// Creates the history of a reader that starts at `offset`, where the preceding record has `epoch`.
    pub fn starting_at(offset: i64, epoch: i32) -> Self {
        let mut history = Self::default();
        history.record(offset - 1..offset, epoch);
        history
    }

    /// Records that `offsets` have `epoch`, and discards the entries for all later offsets.
    pub fn record(&mut self, offsets: Range<i64>, epoch: i32) {
        self.truncate(offsets.start);
        match self.ranges.back_mut() {
            _ if epoch < 0 => {}
            Some((range, last_epoch)) if *last_epoch == epoch => range.end = offsets.end,
            _ => self.ranges.push_back((offsets, epoch)),
        }
        if self.ranges.len() > MAX_RANGES {
            self.ranges.pop_front();
        }
    }

    /// Discards the entries for `offset` and above.
    pub fn truncate(&mut self, offset: i64) {
        while self.ranges.pop_back_if(|(range, _)| range.start >= offset).is_some() {}
        if let Some((range, _)) = self.ranges.back_mut() {
            range.end = range.end.min(offset);
        }
    }

    pub fn get_epoch(&self, offset: i64) -> i32 {
        self.ranges.iter().rfind(|(range, _)| range.contains(&offset)).map_or(UNKNOWN_EPOCH, |(_, epoch)| *epoch)
    }

    /// Returns the first offset that may differ from a leader's log in which `epoch` ends at `end_offset`.
    pub fn find_divergence(&self, epoch: i32, end_offset: i64) -> i64 {
        let first_newer = self.ranges.iter().find(|(_, local_epoch)| *local_epoch > epoch);
        first_newer.map_or(end_offset, |(range, _)| range.start.min(end_offset)).max(0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// Appends `lengths[n]` records for each of the epochs `first_epoch`, `first_epoch + 2` and so on.
    fn extend_log(log: &[i32], first_epoch: i32, lengths: &[usize]) -> Vec<i32> {
        let tail = (0..).zip(lengths).flat_map(|(index, length)| vec![first_epoch + 2 * index; *length]);
        log.iter().copied().chain(tail).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        /// A log is the list of its records' epochs. After the common prefix, no epoch is in both logs.
        #[test]
        fn reader_converges_on_the_first_offset_that_differs(
            common_lengths in prop::collection::vec(1usize..5, 1..4),
            lost_in_last_epoch in 0usize..4,
            lost_lengths in prop::collection::vec(0usize..5, 0..4),
            new_lengths in prop::collection::vec(0usize..9, 0..4),
        ) {
            let common_log = extend_log(&[], 0, &common_lengths);
            let old_log = extend_log(&common_log, common_log[common_log.len() - 1], &[lost_in_last_epoch]);
            let old_log = extend_log(&old_log, 10, &lost_lengths);
            let new_log = extend_log(&common_log, 11, &new_lengths);
            let mut history = EpochHistory::default();
            for (offset, epoch) in (0..).zip(&old_log) {
                history.record(offset..offset + 1, *epoch);
            }
            let mut next_offset = old_log.len() as i64;
            loop {
                let last_epoch = history.get_epoch(next_offset - 1);
                let end_offset = new_log.partition_point(|epoch| *epoch <= last_epoch);
                let leader_epoch = new_log[end_offset - 1];
                if leader_epoch == last_epoch && end_offset as i64 >= next_offset {
                    break;
                }
                let divergence = history.find_divergence(leader_epoch, end_offset as i64);
                prop_assert!(divergence < next_offset);
                next_offset = divergence;
                history.truncate(divergence);
            }
            prop_assert_eq!(next_offset, common_log.len() as i64);
        }
    }
}
