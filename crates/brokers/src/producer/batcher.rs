//! Splits messages into batches, each for one partition, that a broker stores atomically.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashSet;
use mqwarden_core::{delivery::DeliveryResult, message::Message};

/// Below the default batch size limits of Kafka and RocketMQ.
const MAX_BATCH_BYTES: usize = 900_000;
/// An upper bound on the framing bytes of one message.
const MAX_MESSAGE_OVERHEAD_BYTES: usize = 250;

/// The broker's response to one batch.
#[derive(Clone)]
pub enum BatchResult {
    Acked,
    /// The cause may be one message or the batch size. The batch is halved until the result applies to one message.
    RecordError(DeliveryResult),
    /// The error applies to every message for the partition.
    PartitionError(DeliveryResult),
}

struct PartitionQueue {
    /// The indexes of the messages that have no result yet, in order.
    indexes: VecDeque<usize>,
    /// Halved after a `RecordError` and doubled after a success, which isolates the rejected message.
    max_batch_length: usize,
}

impl Default for PartitionQueue {
    fn default() -> Self {
        Self { indexes: VecDeque::new(), max_batch_length: usize::MAX }
    }
}
pub struct PartitionBatcher<'a, P> {
    pub messages: &'a [&'a Message],
    outcomes: &'a mut [Option<DeliveryResult>],
    queues: BTreeMap<P, PartitionQueue>,
    /// The hashes of the ordering keys that have a failed message.
    blocked_keys: HashSet<i64>,
}

impl<'a, P: Ord + Clone> PartitionBatcher<'a, P> {
    pub fn new(messages: &'a [&'a Message], outcomes: &'a mut [Option<DeliveryResult>]) -> Self {
        Self { messages, outcomes, queues: BTreeMap::new(), blocked_keys: HashSet::default() }
    }

    pub fn outcomes_mut(&mut self) -> &mut [Option<DeliveryResult>] {
        self.outcomes
    }

    /// Clears the deferred results and the queues, so that `assign_partitions` can queue the remaining messages again.
    pub fn reset_deferred(&mut self) {
        self.queues.clear();
        self.blocked_keys.clear();
        for outcome in self.outcomes.iter_mut() {
            outcome.take_if(|outcome| matches!(outcome, DeliveryResult::Deferred(_)));
        }
    }

    /// Queues each message without a result for the partition that `select_partition` returns. An error becomes the
    /// message's result, and blocks the later messages of its key.
    pub fn assign_partitions(&mut self, mut select_partition: impl FnMut(&'a Message) -> Result<P, DeliveryResult>) {
        for (index, message) in self.messages.iter().enumerate() {
            if !self.blocked_keys.is_empty()
                && message.get_ordering_key_hash().is_some_and(|key_hash| self.blocked_keys.contains(&key_hash))
            {
                continue;
            }
            if let Some(outcome) = &self.outcomes[index] {
                if *outcome != DeliveryResult::Delivered {
                    self.blocked_keys.extend(message.get_ordering_key_hash());
                }
                continue;
            }
            match select_partition(message) {
                Ok(partition) => self.queues.entry(partition).or_default().indexes.push_back(index),
                Err(outcome) => {
                    self.outcomes[index] = Some(outcome);
                    self.blocked_keys.extend(message.get_ordering_key_hash());
                }
            }
        }
    }

    /// Returns the next batch of each partition. A batch is returned again until `complete_batch` is called for it.
    pub fn next_batches(&mut self) -> Vec<(P, Vec<&'a Message>)> {
        self.queues.retain(|_, queue| !queue.indexes.is_empty());
        let batches = self.queues.iter().map(|(partition, PartitionQueue { indexes, max_batch_length })| {
            let mut byte_count = 0;
            let batch =
                indexes.iter().take(*max_batch_length).map(|index| self.messages[*index]).take_while(|message| {
                    let is_first = byte_count == 0;
                    byte_count += message.estimate_size() + MAX_MESSAGE_OVERHEAD_BYTES;
                    is_first || byte_count <= MAX_BATCH_BYTES
                });
            (partition.clone(), batch.collect())
        });
        batches.collect()
    }

    /// Applies `result` to the first `length` messages that are queued for `partition`.
    pub fn complete_batch(&mut self, partition: &P, length: usize, result: BatchResult) {
        let Some(PartitionQueue { indexes, max_batch_length }) = self.queues.get_mut(partition) else { return };
        let (completed_count, outcome) = match result {
            BatchResult::Acked => {
                *max_batch_length = max_batch_length.saturating_mul(2);
                (length, DeliveryResult::Delivered)
            }
            BatchResult::RecordError(_) if length > 1 => {
                *max_batch_length = length / 2;
                return;
            }
            BatchResult::RecordError(outcome) => {
                let first_index = indexes[0];
                let key_hash = self.messages[indexes[0]].get_ordering_key_hash();
                indexes.retain(|index| {
                    *index == first_index
                        || key_hash.is_none()
                        || self.messages[*index].get_ordering_key_hash() != key_hash
                });
                (1, outcome)
            }
            BatchResult::PartitionError(outcome) => (indexes.len(), outcome),
        };
        indexes.drain(..completed_count).for_each(|index| self.outcomes[index] = Some(outcome.clone()));
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn only_invalid_message_is_rejected_and_blocks_its_key(
            inputs in prop::collection::vec((prop::option::of(0u8..5), prop::bool::weighted(0.1)), 1..40),
        ) {
            let owned_messages = Vec::from_iter(inputs.iter().map(|(key, is_invalid)| {
                Message { key: key.map(|key| key.to_string().into()), is_tombstone: *is_invalid, ..Message::default() }
            }));
            let messages = Vec::from_iter(&owned_messages);
            let mut outcomes = vec![None; inputs.len()];
            let mut batcher = PartitionBatcher::new(&messages, &mut outcomes);
            batcher.assign_partitions(|message| Ok(message.get_ordering_key_hash().unwrap_or(0) % 3));
            loop {
                let batches = batcher.next_batches();
                if batches.is_empty() {
                    break;
                }
                for (partition, batch) in batches {
                    let result = match batch.iter().any(|message| message.is_tombstone) {
                        true => BatchResult::RecordError(DeliveryResult::Rejected("invalid".into())),
                        false => BatchResult::Acked,
                    };
                    batcher.complete_batch(&partition, batch.len(), result);
                }
            }
            for (index, (key, is_invalid)) in inputs.iter().enumerate() {
                let is_blocked = key.is_some() && inputs[..index].contains(&(*key, true));
                let expected = (!is_blocked).then(|| match is_invalid {
                    true => DeliveryResult::Rejected("invalid".into()),
                    false => DeliveryResult::Delivered,
                });
                prop_assert_eq!(&outcomes[index], &expected);
            }
        }
    }
}
