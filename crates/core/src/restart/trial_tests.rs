//! Runs `Trial` against a model of a consumer that commits by batch.

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;
use proptest::prelude::*;

use super::*;
use crate::{
    report::{GroupSummary, PartitionReport},
    snapshot::{PartitionId, PartitionRole},
    testing::{build_proptest_config, secs},
};

const BATCH_SIZE: i64 = 40;

#[derive(Debug, Default)]
struct PartitionModel {
    committed: i64,
    end: i64,
    poison_offsets: BTreeSet<i64>,
    processed_offsets: BTreeSet<i64>,
    dead_offsets: BTreeSet<i64>,
}

struct TrialFixture {
    trial: Trial,
    partitions: Vec<PartitionModel>,
    broker: Option<Name>,
    max_skips: u32,
    remaining_return_count: Option<u32>,
    is_database_down: bool,
    now: Timestamp,
    /// The time of each skipped message.
    skip_times: Vec<Timestamp>,
    suppression: Option<SkipSuppression>,
}

impl TrialFixture {
    fn new(ends: &[i64], max_skips: u32, is_rocketmq: bool) -> Self {
        Self {
            trial: Trial::default(),
            partitions: ends.iter().map(|&end| PartitionModel { end, ..PartitionModel::default() }).collect(),
            broker: is_rocketmq.then(|| "broker-a".into()),
            max_skips,
            remaining_return_count: None,
            is_database_down: false,
            now: Timestamp::from_second(1_800_000_000).unwrap(),
            skip_times: Vec::new(),
            suppression: None,
        }
    }

    fn consume_batches(&mut self) {
        for partition in self.partitions.iter_mut().filter(|_| !self.is_database_down) {
            while partition.committed < partition.end {
                let batch = partition.committed..partition.end.min(partition.committed + BATCH_SIZE);
                let culprit = batch.clone().find(|offset| partition.poison_offsets.contains(offset));
                partition.processed_offsets.extend(batch.start..culprit.unwrap_or(batch.end));
                if culprit.is_some() {
                    break;
                }
                partition.committed = batch.end;
            }
        }
    }

    fn build_report(&self) -> GroupReport {
        let partitions = self.partitions.iter().zip(0..).map(|(partition, index)| PartitionReport {
            partition_id: Arc::new(PartitionId {
                topic: "orders".into(),
                broker: self.broker.clone(),
                index: Some(index),
                topic_id: 0,
            }),
            role: PartitionRole::Main,
            owner: None,
            committed: Some(partition.committed),
            end: Some(partition.end),
            lag: Some((partition.end - partition.committed) as u64),
            finished_count: None,
            is_trimmed: false,
            age: None,
            stall_duration: secs(60),
        });
        GroupReport {
            summary: GroupSummary { verdict: Verdict::Stalled, ..GroupSummary::default() },
            timeline: Default::default(),
            members: Vec::new(),
            partitions: partitions.collect(),
            dead_letters: Vec::new(),
        }
    }

    /// Runs one restart timeout. `selector` chooses among the stalled partitions.
    fn run_step(&mut self, selector: usize) {
        self.now += secs(60);
        self.consume_batches();
        let report = self.build_report();
        self.trial = serde_json::from_str(&serde_json::to_string(&self.trial).unwrap()).unwrap();
        self.trial.observe_group(&report, self.now);
        let stalled = Vec::from_iter(report.partitions.iter().filter(|partition| partition.lag > Some(0)));
        let suspect = stalled.get(selector % stalled.len().max(1)).map(|partition| PoisonSuspect {
            group: "billing".into(),
            partition_id: partition.partition_id.clone(),
            committed: partition.committed,
            owner: None,
            restart_after: secs(60),
            max_skips: Some(self.max_skips),
            remaining_return_count: self.remaining_return_count,
        });
        let decision = self.trial.decide_action(suspect.as_ref(), self.now);
        self.suppression = decision.clone().err();
        let Ok(Some(action)) = decision else { return };
        self.trial.record_action(self.now);
        let get_index = |partition_id: &PartitionId| partition_id.index.unwrap() as usize;
        match action {
            TrialAction::Skip(count) => {
                let suspect = suspect.unwrap();
                let partition = &mut self.partitions[get_index(&suspect.partition_id)];
                let to = partition.end.min(partition.committed + i64::from(count));
                let message_count = (to - partition.committed) as u32;
                self.trial
                    .reserve_skip(&report, &suspect, Some(partition.committed..to), message_count, self.now)
                    .unwrap();
                partition.dead_offsets.extend(partition.committed..to);
                partition.committed = to;
                self.skip_times.extend(std::iter::repeat_n(self.now, message_count as usize));
            }
            TrialAction::Rewind(entries) => {
                for entry in entries {
                    self.partitions[get_index(&entry.partition_id)].committed = entry.first_progress;
                    self.trial.record_rewind(&entry.partition_id, self.now);
                }
            }
            TrialAction::DeleteDeadLetters(entries) => {
                for entry in entries {
                    let dead_offsets = &mut self.partitions[get_index(&entry.partition_id)].dead_offsets;
                    dead_offsets.retain(|offset| !(entry.first_progress..entry.skipped_progress).contains(offset));
                    self.trial.record_rollback(&entry.partition_id);
                }
            }
        }
    }

    fn run_steps(&mut self, count: usize) {
        (0..count).for_each(|_| self.run_step(0));
    }
}

#[test]
fn culprit_within_a_batch_is_the_last_skipped_message() {
    let mut fixture = TrialFixture::new(&[30], 10, false);
    fixture.partitions[0].poison_offsets.insert(6);
    fixture.run_steps(20);
    assert_eq!(fixture.partitions[0].dead_offsets, BTreeSet::from_iter(0..=6));
    assert_eq!((fixture.partitions[0].committed, fixture.trial.is_open()), (30, false));
}

#[test]
fn steps_double_after_ten_messages() {
    let mut fixture = TrialFixture::new(&[100], 100, false);
    fixture.partitions[0].poison_offsets.insert(20);
    fixture.run_steps(13);
    assert_eq!(fixture.partitions[0].dead_offsets, BTreeSet::from_iter(0..24));
}

#[test]
fn empty_backlog_keeps_the_trial_open() {
    let mut fixture = TrialFixture::new(&[2], 3, false);
    fixture.is_database_down = true;
    fixture.run_steps(200);
    assert_eq!((fixture.skip_times.len(), fixture.trial.is_open()), (2, true));
    fixture.partitions[0].end = 50;
    fixture.run_steps(200);
    assert_eq!((fixture.skip_times.len(), fixture.partitions[0].committed), (3, 0));
}

#[test]
fn hourly_limit_delays_the_next_trial() {
    let mut fixture = TrialFixture::new(&[200], 1, false);
    fixture.partitions[0].poison_offsets.extend([0, BATCH_SIZE + 1]);
    fixture.run_steps(30);
    assert_eq!((fixture.skip_times.len(), &fixture.suppression), (1, &Some(SkipSuppression::RateLimit(1))));
    fixture.run_steps(40);
    assert_eq!(fixture.partitions[0].committed, 200);
}

#[test]
fn undone_rocketmq_rewind_keeps_its_dead_letters_and_is_repeated() {
    let mut fixture = TrialFixture::new(&[50], 2, true);
    fixture.is_database_down = true;
    fixture.run_steps(3);
    assert_eq!(fixture.partitions[0].committed, 0);
    fixture.partitions[0].committed = 2;
    fixture.run_steps(1);
    assert_eq!((fixture.partitions[0].committed, fixture.partitions[0].dead_offsets.len()), (0, 2));
    fixture.run_steps(1);
    assert_eq!(fixture.partitions[0].dead_offsets.len(), 0);
}

#[test]
fn delivery_limit_suppresses_the_first_skip() {
    let mut fixture = TrialFixture::new(&[50], 10, false);
    fixture.is_database_down = true;
    fixture.remaining_return_count = Some(4);
    fixture.run_steps(5);
    assert_eq!((fixture.skip_times.len(), fixture.suppression), (0, Some(SkipSuppression::DeliveryLimit)));
}

#[test]
fn failed_skip_counts_towards_the_delivery_limit() {
    let mut fixture = TrialFixture::new(&[50], 10, false);
    fixture.is_database_down = true;
    fixture.remaining_return_count = Some(6);
    fixture.run_steps(2);
    let report = fixture.build_report();
    fixture.trial.record_failed_skip(&report.partitions[0].partition_id);
    fixture.run_steps(5);
    assert_eq!((fixture.skip_times.len(), fixture.suppression), (2, Some(SkipSuppression::RolledBack)));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..build_proptest_config() })]

    #[test]
    fn consumer_that_hangs_on_everything_is_rolled_back_once(
        ends in prop::collection::vec(50..90i64, 1..4),
        max_skips in 1..40u32,
        is_rocketmq: bool,
        selectors in prop::collection::vec(0..4usize, 200),
    ) {
        let mut fixture = TrialFixture::new(&ends, max_skips, is_rocketmq);
        fixture.is_database_down = true;
        selectors.into_iter().for_each(|selector| fixture.run_step(selector));
        prop_assert_eq!(fixture.skip_times.len(), max_skips as usize);
        prop_assert_eq!(&fixture.suppression, &Some(SkipSuppression::RolledBack));
        fixture.is_database_down = false;
        fixture.run_steps(1);
        prop_assert!(!fixture.trial.is_open());
        for partition in &fixture.partitions {
            prop_assert_eq!((partition.dead_offsets.len(), partition.processed_offsets.len()), (0, partition.end as usize));
        }
    }

    #[test]
    fn no_message_is_lost_and_the_hourly_limit_holds(
        poison_offsets in prop::collection::vec(prop::collection::btree_set(0..150i64, 0..8), 1..4),
        max_skips in 1..40u32,
        is_rocketmq: bool,
        steps in prop::collection::vec((0..4usize, 0..4i64, prop::bool::weighted(0.05)), 200),
    ) {
        let mut fixture = TrialFixture::new(&vec![5; poison_offsets.len()], max_skips, is_rocketmq);
        for (partition, offsets) in fixture.partitions.iter_mut().zip(poison_offsets) {
            partition.poison_offsets = offsets;
        }
        for (selector, produced_count, toggles_database) in steps {
            fixture.is_database_down ^= toggles_database;
            let index = selector % fixture.partitions.len();
            fixture.partitions[index].end += produced_count;
            fixture.run_step(selector);
            for partition in &fixture.partitions {
                let is_kept = |offset| partition.processed_offsets.contains(&offset) || partition.dead_offsets.contains(&offset);
                prop_assert!((0..partition.committed).all(is_kept), "{partition:?}");
            }
        }
        for times in fixture.skip_times.windows(max_skips as usize + 1) {
            prop_assert!(crate::get_elapsed(times[0], times[max_skips as usize]) >= secs(3600));
        }
    }
}
