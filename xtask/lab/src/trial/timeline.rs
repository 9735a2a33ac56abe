//! Attributes a trial's repeated deliveries to the faults that preceded them.

use std::collections::{BTreeMap, HashMap, HashSet};

/// Repeated deliveries after one kind of fault.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RepeatCounts {
    pub broker: usize,
    /// Includes the duplicates that the route has read from the broker.
    pub endpoint: usize,
}

struct FaultStart {
    name: &'static str,
    /// The deliveries that the outbox had recorded.
    relayed_count: usize,
    /// The requests that the endpoint had accepted.
    request_count: usize,
}

#[derive(Default)]
pub struct Timeline {
    faults: Vec<FaultStart>,
}

/// Returns the index and the label of each arrival whose label has arrived before.
fn find_repeats(arrivals: &[String]) -> impl Iterator<Item = (usize, &str)> {
    let mut seen_labels = HashSet::new();
    let labels = arrivals.iter().map(|arrival| arrival.split(' ').next().unwrap_or_default());
    labels.enumerate().filter(move |(_, label)| !seen_labels.insert(*label))
}

impl Timeline {
    pub fn record_fault(&mut self, name: &'static str, relayed_count: usize, request_count: usize) {
        self.faults.push(FaultStart { name, relayed_count, request_count });
    }

    fn find_fault(&self, has_started: impl Fn(&FaultStart) -> bool) -> &'static str {
        self.faults.iter().rfind(|fault| has_started(fault)).map_or("start", |fault| fault.name)
    }

    /// The broker's arrivals have no time, so a message is dated by its index in `committed_labels`.
    pub fn count_repeats(
        &self,
        committed_labels: &[String],
        broker_arrivals: &[String],
        endpoint_arrivals: &[String],
    ) -> BTreeMap<&'static str, RepeatCounts> {
        let commit_indexes = HashMap::<&str, usize>::from_iter(committed_labels.iter().map(String::as_str).zip(0..));
        let mut counts = BTreeMap::<_, RepeatCounts>::new();
        for (_, label) in find_repeats(broker_arrivals) {
            let index = commit_indexes.get(label).copied().unwrap_or_default();
            counts.entry(self.find_fault(|fault| fault.relayed_count <= index)).or_default().broker += 1;
        }
        for (index, _) in find_repeats(endpoint_arrivals) {
            counts.entry(self.find_fault(|fault| fault.request_count <= index)).or_default().endpoint += 1;
        }
        counts
    }
}
