//! Assigns `mqwarden-sequence`. Numbers come from a counter in the order in which rows are read, so they increase
//! within a key regardless of the row ids.
//!
//! The caller stores a `Snapshot` before it sends a page. After a restart, a row that is in the snapshot gets its
//! previous number, or none if a higher number has been assigned since: a consumer might otherwise discard a row that
//! had never reached it.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Serialize};

/// Recorded for a row that was sent without a number.
const NO_SEQUENCE: i64 = 0;
const COMPRESSION_LEVEL: i32 = 1;

#[derive(Clone, Copy, Debug)]
pub struct RowIdentity {
    /// Unique among the rows that are in the table at one time.
    pub token: i64,
    /// The creation time in microseconds, which distinguishes a row from an earlier one with the same `token`.
    pub created_at: i64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Snapshot {
    last_sequence: i64,
    max_created_at: i64,
    /// The tokens and numbers of the unsettled rows, as `encode_entries` writes them.
    entries: String,
}

#[derive(Debug, Default)]
pub struct Sequencer {
    last_sequence: i64,
    /// The numbers of the rows that the current scan has read and not settled, by token.
    assigned: BTreeMap<i64, i64>,
    /// The numbers from earlier scans and lease terms, for rows that the current scan has not read yet.
    recovered: BTreeMap<i64, i64>,
    max_created_at: i64,
    recovered_max_created_at: i64,
}

impl Sequencer {
    pub fn from_snapshot(snapshot: &Snapshot) -> std::io::Result<Self> {
        Ok(Self {
            last_sequence: snapshot.last_sequence,
            assigned: BTreeMap::new(),
            recovered: decode_entries(&snapshot.entries)?,
            max_created_at: snapshot.max_created_at,
            recovered_max_created_at: snapshot.max_created_at,
        })
    }

    pub fn take_snapshot(&self) -> std::io::Result<Snapshot> {
        Ok(Snapshot {
            last_sequence: self.last_sequence,
            max_created_at: self.max_created_at,
            entries: encode_entries(self.recovered.iter().chain(&self.assigned))?,
        })
    }

    /// Makes every new number greater than `sequence`.
    pub fn advance_past(&mut self, sequence: i64) {
        self.last_sequence = self.last_sequence.max(sequence);
    }

    /// A row that is still unsettled was in a page that failed, and will be read again.
    pub fn start_scan(&mut self) {
        self.recovered.append(&mut self.assigned);
        if self.recovered.is_empty() {
            self.max_created_at = 0;
        }
        self.recovered_max_created_at = self.max_created_at;
    }

    /// Discards the recovered numbers: a row that a complete scan did not read has left the table.
    pub fn finish_scan(&mut self) {
        self.recovered.clear();
    }

    /// Returns the number of each of `rows`, which must be in delivery order.
    pub fn assign_numbers(&mut self, rows: &[RowIdentity]) -> Vec<Option<i64>> {
        let previous_numbers =
            Vec::from_iter(rows.iter().map(|row| {
                self.recovered.remove(&row.token).filter(|_| row.created_at <= self.recovered_max_created_at)
            }));
        let last_numbered_index = previous_numbers.iter().rposition(|number| number.is_some_and(|n| n != NO_SEQUENCE));
        let mut highest_number = NO_SEQUENCE;
        let mut numbers = Vec::with_capacity(rows.len());
        for (index, (row, previous_number)) in rows.iter().zip(previous_numbers).enumerate() {
            let number = match previous_number {
                Some(number) if number > highest_number => number,
                Some(_) => NO_SEQUENCE,
                // A new number here would invalidate those of all the recovered rows that follow.
                None if last_numbered_index.is_some_and(|last_index| index < last_index) => NO_SEQUENCE,
                None => self.allocate_number(),
            };
            highest_number = highest_number.max(number);
            self.max_created_at = self.max_created_at.max(row.created_at);
            self.assigned.insert(row.token, number);
            numbers.push((number != NO_SEQUENCE).then_some(number));
        }
        for number in self.recovered.values_mut().filter(|number| **number <= highest_number) {
            *number = NO_SEQUENCE;
        }
        numbers
    }

    /// Removes the row `token` from later snapshots. Call it once the row's settlement is durable.
    pub fn release_row(&mut self, token: i64) {
        self.assigned.remove(&token);
    }

    fn allocate_number(&mut self) -> i64 {
        let Some(number) = self.last_sequence.checked_add(1) else { return NO_SEQUENCE };
        self.last_sequence = number;
        number
    }
}

/// Compresses the differences between consecutive entries, so a run of row ids takes a few bytes.
fn encode_entries<'a>(entries: impl Iterator<Item = (&'a i64, &'a i64)>) -> std::io::Result<String> {
    let mut deltas = Vec::new();
    let mut previous_token = 0;
    let mut previous_number = 0;
    for (token, number) in entries {
        deltas.push((token.wrapping_sub(previous_token), number.wrapping_sub(previous_number)));
        previous_token = *token;
        previous_number = *number;
    }
    let bytes = postcard::to_vec(&deltas).map_err(std::io::Error::other)?;
    Ok(STANDARD.encode(zstd::bulk::compress(&bytes, COMPRESSION_LEVEL)?))
}

fn decode_entries(text: &str) -> std::io::Result<BTreeMap<i64, i64>> {
    let mut entries = BTreeMap::new();
    if text.is_empty() {
        return Ok(entries);
    }
    let bytes = zstd::decode_all(&STANDARD.decode(text).map_err(std::io::Error::other)?[..])?;
    let deltas: Vec<(i64, i64)> = postcard::from_bytes(&bytes).map_err(std::io::Error::other)?;
    let mut token = 0i64;
    let mut number = 0i64;
    for (token_delta, number_delta) in deltas {
        token = token.wrapping_add(token_delta);
        number = number.wrapping_add(number_delta);
        entries.insert(token, number);
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet, VecDeque};

    use proptest::prelude::*;

    use super::*;

    fn build_rows(tokens: impl IntoIterator<Item = i64>, created_at: i64) -> Vec<RowIdentity> {
        tokens.into_iter().map(|token| RowIdentity { token, created_at }).collect()
    }

    fn simulate_restart(sequencer: &Sequencer) -> Sequencer {
        Sequencer::from_snapshot(&sequencer.take_snapshot().unwrap()).unwrap()
    }

    #[test]
    fn restart_preserves_numbers_after_lower_id_commits() {
        let mut sequencer = Sequencer::default();
        assert_eq!(sequencer.assign_numbers(&build_rows([5, 6], 100)), [Some(1), Some(2)]);
        let numbers = simulate_restart(&sequencer).assign_numbers(&build_rows([4, 5, 6, 7], 100));
        assert_eq!(numbers, [None, Some(1), Some(2), Some(3)]);
    }

    #[test]
    fn reused_id_gets_new_number() {
        let mut sequencer = Sequencer::default();
        sequencer.assign_numbers(&build_rows([5], 100));
        assert_eq!(simulate_restart(&sequencer).assign_numbers(&build_rows([5], 101)), [Some(2)]);
    }

    #[test]
    fn snapshot_of_consecutive_ids_is_compact() {
        let mut sequencer = Sequencer::default();
        sequencer.assign_numbers(&build_rows(1_000_000..1_012_000, 100));
        assert!(sequencer.take_snapshot().unwrap().entries.len() < 100);
    }

    #[derive(Clone, Debug)]
    enum Step {
        Commit(i64),
        Fetch,
        FailFetch { is_stored: bool },
        Send,
        Settle,
        Crash,
    }

    /// Models a table with one key, a relay, and a consumer that discards sequence numbers that do not increase.
    #[derive(Default)]
    struct Simulation {
        table: std::collections::BTreeSet<i64>,
        committed: HashSet<i64>,
        sequencer: Sequencer,
        stored: Snapshot,
        cursor: Option<i64>,
        unsent: VecDeque<(i64, Option<i64>)>,
        unsettled: Vec<i64>,
        first_numbers: HashMap<i64, Option<i64>>,
        last_consumed: i64,
    }

    impl Simulation {
        const PAGE_SIZE: usize = 3;

        fn read_page(&mut self) -> Option<Vec<(i64, Option<i64>)>> {
            if self.cursor.is_none() {
                if !self.unsent.is_empty() || !self.unsettled.is_empty() {
                    return None;
                }
                self.sequencer.start_scan();
            }
            let remaining = self.table.range(self.cursor.map_or(i64::MIN, |id| id + 1)..);
            let ids = Vec::from_iter(remaining.copied().take(Self::PAGE_SIZE));
            self.cursor = ids.last().copied().filter(|_| ids.len() == Self::PAGE_SIZE);
            let numbers = self.sequencer.assign_numbers(&build_rows(ids.clone(), 0));
            if self.cursor.is_none() {
                self.sequencer.finish_scan();
            }
            Some(ids.into_iter().zip(numbers).collect())
        }

        fn apply_step(&mut self, step: &Step) {
            match *step {
                Step::Commit(id) => self.table.extend(self.committed.insert(id).then_some(id)),
                Step::Fetch => {
                    if let Some(page) = self.read_page() {
                        self.stored = self.sequencer.take_snapshot().unwrap();
                        self.unsent.extend(page);
                    }
                }
                Step::FailFetch { is_stored } => {
                    if self.read_page().is_some() && is_stored {
                        self.stored = self.sequencer.take_snapshot().unwrap();
                    }
                    self.cursor = None;
                }
                Step::Send => {
                    let Some((id, number)) = self.unsent.pop_front() else { return };
                    match self.first_numbers.get(&id) {
                        Some(first) => assert!(number.is_none() || number == *first, "row {id} was renumbered"),
                        None => assert!(number.is_none_or(|n| n > self.last_consumed), "row {id} was discarded"),
                    }
                    self.first_numbers.entry(id).or_insert(number);
                    self.last_consumed = self.last_consumed.max(number.unwrap_or(0));
                    self.unsettled.push(id);
                }
                Step::Settle => {
                    for id in self.unsettled.drain(..) {
                        self.table.remove(&id);
                        self.sequencer.release_row(id);
                    }
                }
                Step::Crash => {
                    self.sequencer = Sequencer::from_snapshot(&self.stored).unwrap();
                    self.cursor = None;
                    self.unsent.clear();
                    self.unsettled.clear();
                }
            }
        }
    }

    fn generate_step() -> impl Strategy<Value = Step> {
        prop_oneof![
            4 => (-30..30i64).prop_map(Step::Commit),
            3 => Just(Step::Fetch),
            1 => any::<bool>().prop_map(|is_stored| Step::FailFetch { is_stored }),
            5 => Just(Step::Send),
            2 => Just(Step::Settle),
            1 => Just(Step::Crash),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_row_is_discarded_or_renumbered(steps in prop::collection::vec(generate_step(), 0..200)) {
            let mut simulation = Simulation::default();
            steps.iter().for_each(|step| simulation.apply_step(step));
            while !simulation.table.is_empty() {
                [Step::Fetch, Step::Send, Step::Settle].iter().for_each(|step| simulation.apply_step(step));
            }
            prop_assert_eq!(simulation.first_numbers.len(), simulation.committed.len());
        }
    }
}
