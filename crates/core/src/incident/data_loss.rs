//! Data loss: the offset gaps that a reader has detected, and the incident that reports them.
//!
//! Lost messages cannot be recovered, so the incident never resolves. It closes when a user acknowledges it.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Change, Detail, Evaluation, Firing, IncidentKey, IncidentTracker, Severity};
use crate::{
    Tick,
    gap::{GapCause, OffsetGap},
    loss_totals::{LossTotals, MAX_LISTED_GAPS},
    rules::Recipients,
};

/// The number of gaps that a `GapLog` retains to detect duplicates.
const MAX_RETAINED_GAPS: usize = 4096;

/// The detail of a `data_loss` incident.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DataLoss {
    /// The totals of the gaps that this incident covers.
    pub totals: LossTotals,
    /// The reader's totals since it was created, including earlier incidents.
    pub cumulative_totals: LossTotals,
    /// The latest gaps of this incident, newest first.
    pub gaps: Vec<OffsetGap>,
}

/// The stored gaps of one reader.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GapLog {
    pub totals: LossTotals,
    acknowledged_totals: LossTotals,
    /// Newest first.
    gaps: VecDeque<OffsetGap>,
}

impl GapLog {
    /// Records the part of `gap` that is not recorded yet, and returns it.
    ///
    /// A reader reports a gap again if it restarts before its commit has passed the gap.
    pub fn record_gap(&mut self, gap: &OffsetGap) -> Option<OffsetGap> {
        let gap = self.find_unrecorded_part(gap)?;
        self.totals.add_gap(&gap);
        self.gaps.push_front(gap.clone());
        self.gaps.truncate(MAX_RETAINED_GAPS);
        Some(gap)
    }

    fn find_unrecorded_part(&self, gap: &OffsetGap) -> Option<OffsetGap> {
        if gap.cause != GapCause::Retention {
            // A log can be truncated or re-created twice at the same offsets, so only an open incident hides a repeat.
            return self.iter_unacknowledged().all(|recorded| recorded != gap).then(|| gap.clone());
        }
        // Offsets are comparable only back to the last truncation or re-creation of the partition.
        let mut comparable_gaps = self
            .gaps
            .iter()
            .filter(|recorded| recorded.partition == gap.partition)
            .take_while(|recorded| recorded.cause == GapCause::Retention);
        let recorded_end = comparable_gaps.next().map_or(i64::MIN, |recorded| recorded.resumed_offset);
        let expected_offset = gap.expected_offset.max(recorded_end);
        (expected_offset < gap.resumed_offset).then(|| OffsetGap { expected_offset, ..gap.clone() })
    }

    fn iter_unacknowledged(&self) -> impl Iterator<Item = &OffsetGap> {
        self.gaps.iter().take(self.totals.subtract(self.acknowledged_totals).gap_count as usize)
    }

    /// Returns the loss that nobody has acknowledged, if there is any.
    pub fn get_unacknowledged_loss(&self) -> Option<DataLoss> {
        let totals = self.totals.subtract(self.acknowledged_totals);
        let gaps = self.iter_unacknowledged().take(MAX_LISTED_GAPS).cloned().collect();
        (!totals.is_empty()).then_some(DataLoss { totals, cumulative_totals: self.totals, gaps })
    }

    /// Marks the gaps that `loss` covers as acknowledged. Gaps that were recorded later stay unacknowledged.
    pub fn acknowledge_loss(&mut self, loss: &DataLoss) {
        if loss.cumulative_totals.gap_count > self.acknowledged_totals.gap_count {
            self.acknowledged_totals = loss.cumulative_totals;
        }
    }
}

impl IncidentTracker {
    /// Opens the incident `key` for `loss`. If it is open, notifies `recipients` of new gaps, or sends a reminder.
    pub fn report_data_loss(
        &mut self,
        key: &IncidentKey,
        loss: DataLoss,
        recipients: &Recipients,
        reminder_interval: Duration,
        tick: Tick,
    ) -> Option<Change> {
        let detail = Arc::new(Detail::DataLoss(loss));
        let has_new_gaps = self.get(key).is_some_and(|incident| incident.detail != detail);
        let evaluation = Evaluation::Firing(Firing {
            delay: Duration::ZERO,
            severity: Severity::Critical,
            detail: detail.clone(),
            recipients: recipients.clone(),
            reminder_interval,
        });
        if has_new_gaps {
            self.record_event(key, evaluation, detail, Some(recipients), tick)
        } else {
            self.apply_evaluation(key, evaluation, tick)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::{
        incident::{Event, IncidentKind},
        rules::Recipient,
    };

    fn build_gap(cause: GapCause, expected_offset: i64, resumed_offset: i64) -> OffsetGap {
        OffsetGap { partition: "orders[0]".into(), expected_offset, resumed_offset, cause }
    }

    #[test]
    fn gap_of_unknown_size_is_not_counted_as_zero() {
        let mut log = GapLog::default();
        let gap = build_gap(GapCause::TopicRecreated, 100, 0);
        assert!(log.record_gap(&gap).is_some());
        assert!(log.record_gap(&gap).is_none());
        assert_eq!(log.totals.get_known_count(), None);

        log.acknowledge_loss(&log.get_unacknowledged_loss().unwrap());
        assert!(log.record_gap(&gap).is_some(), "the topic was re-created again at the same offset");
    }

    #[test]
    fn offsets_of_a_recreated_topic_are_counted_again() {
        let mut log = GapLog::default();
        log.record_gap(&build_gap(GapCause::Retention, 100, 900));
        log.record_gap(&build_gap(GapCause::TopicRecreated, 1000, 0));
        log.record_gap(&build_gap(GapCause::Retention, 100, 200));
        assert_eq!(log.totals, LossTotals { gap_count: 3, uncounted_gap_count: 1, lost_count: 900 });
    }

    #[test]
    fn incident_repeats_for_new_gaps_and_closes_only_when_acknowledged() {
        let key = IncidentKey { subject: "routes".into(), group: Some("copy".into()), kind: IncidentKind::DataLoss };
        let recipients = Recipients { targets: [Recipient::Channel("ops".into())].into(), ..Recipients::default() };
        let tick = Tick { now: jiff::Timestamp::UNIX_EPOCH, elapsed: Duration::from_secs(1) };
        let mut incident_tracker = IncidentTracker::default();
        let mut log = GapLog::default();
        let mut changes = Vec::new();
        for resumed_offset in [900, 900, 950] {
            log.record_gap(&build_gap(GapCause::Retention, 100, resumed_offset));
            let loss = log.get_unacknowledged_loss().unwrap();
            changes.extend(incident_tracker.report_data_loss(&key, loss, &recipients, Duration::ZERO, tick));
        }
        let reported_loss = log.get_unacknowledged_loss().unwrap();
        assert_eq!(reported_loss.totals.lost_count, 850);
        changes.extend(incident_tracker.close_acknowledged(&key, tick));
        let events = Vec::from_iter(
            changes.iter().flat_map(|change| &change.notifications).map(|(_, notification)| notification.event),
        );
        assert_eq!(events, [Event::Opened, Event::Repeated, Event::Acknowledged]);

        log.record_gap(&build_gap(GapCause::Retention, 960, 970));
        log.acknowledge_loss(&reported_loss);
        assert_eq!(log.get_unacknowledged_loss().unwrap().totals.lost_count, 10);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn each_lost_offset_is_counted_once(steps in prop::collection::vec((0..20i64, 0..20i64, any::<bool>()), 0..30)) {
            let mut log = GapLog::default();
            let mut lost_offsets = BTreeSet::new();
            let mut committed_offset = 0;
            let mut log_start_offset = 0;
            for (deleted_count, read_count, is_committed) in steps {
                log_start_offset += deleted_count;
                if committed_offset < log_start_offset {
                    log.record_gap(&build_gap(GapCause::Retention, committed_offset, log_start_offset));
                    lost_offsets.extend(committed_offset..log_start_offset);
                }
                if is_committed {
                    committed_offset = committed_offset.max(log_start_offset) + read_count;
                }
            }
            prop_assert_eq!(log.totals.lost_count, lost_offsets.len() as u64);
        }
    }
}
