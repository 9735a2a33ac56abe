//! Verifies delivered messages against committed ones. A message's label is `KEY-N`, and N increases within a key.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

#[derive(Default, Deserialize)]
pub struct DeliveryVerifier {
    pub committed: Vec<String>,
    /// Labels whose commit got no response, so that they may or may not be delivered.
    #[serde(rename = "unsure")]
    pub in_doubt: Vec<String>,
}

impl DeliveryVerifier {
    /// Expects the labels that the drivers' `publish` command generates.
    pub fn from_generated_labels(indexes: impl Iterator<Item = usize>, key_count: usize) -> Self {
        Self {
            committed: indexes.map(|index| format!("k{}-{}", index % key_count, index / key_count)).collect(),
            in_doubt: Vec::new(),
        }
    }

    /// Returns the duplicate count. Each of `arrivals` is a label, an id and a sequence number, in delivery order.
    pub fn check(&self, arrivals: &[String]) -> Result<usize> {
        let allowed: HashSet<_> = self.committed.iter().chain(&self.in_doubt).map(String::as_str).collect();
        let mut ids = HashMap::new();
        let mut labels = HashMap::new();
        let mut last_by_key = HashMap::new();
        for arrival in arrivals {
            let [label, id, sequence, ..] = Vec::from_iter(arrival.split(' '))[..] else {
                anyhow::bail!("arrival {arrival:?} lacks a label, an id or a sequence number")
            };
            ensure!(allowed.contains(label), "{label} arrived, and was never committed");
            ensure!(
                id == "null" || *labels.entry(id).or_insert(label) == label,
                "{label} has the id of {}",
                labels[id]
            );
            if let Some(first_id) = ids.insert(label, id) {
                ensure!(first_id == id, "{label} came again with another id");
                continue;
            }
            let (key, counter) = label.rsplit_once('-').with_context(|| format!("label {label:?} is not KEY-N"))?;
            let current = (counter.parse::<u64>()?, sequence.parse::<u64>().ok());
            if let Some(previous) = last_by_key.insert(key, current) {
                ensure!(previous.0 < current.0, "{label} came after {key}-{}", previous.0);
                ensure!(previous.1 < current.1 || current.1.is_none(), "the sequence number of {label} did not rise");
            }
        }
        let lost = Vec::from_iter(self.committed.iter().filter(|label| !ids.contains_key(label.as_str())));
        ensure!(lost.is_empty(), "{} of {} were lost, the first {}", lost.len(), self.committed.len(), lost[0]);
        Ok(arrivals.len() - ids.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_violation_is_detected() {
        let check = |arrivals: &[&str]| {
            let arrivals = Vec::from_iter(arrivals.iter().map(|arrival| arrival.to_string()));
            DeliveryVerifier::from_generated_labels(0..2, 1).check(&arrivals).map_err(|error| error.to_string())
        };
        assert_eq!(check(&["k0-0 a 1", "k0-1 b 2", "k0-0 a 1"]), Ok(1));
        for (arrivals, fault) in [
            (&["k0-0 a 1"][..], "lost"),
            (&["k0-1 b 2", "k0-0 a 1"], "came after"),
            (&["k0-0 a 1", "k0-1 b 2", "k0-2 c 3"], "never committed"),
            (&["k0-0 a 1", "k0-1 a 2"], "has the id of"),
            (&["k0-0 a 1", "k0-1 b 2", "k0-1 c 2"], "another id"),
            (&["k0-0 a 2", "k0-1 b 1"], "did not rise"),
        ] {
            assert!(check(arrivals).unwrap_err().contains(fault), "{fault}");
        }
    }
}
