//! Distributes messages without an ordering key over partitions, in groups that are large enough to batch.

/// The number of consecutive messages that go to the same partition.
const STICKY_MESSAGE_COUNT: usize = 64;

#[derive(Default)]
pub struct StickyPartitioner {
    counter: usize,
}

impl StickyPartitioner {
    /// Moves on to the next partition, so that small batches are distributed too.
    pub fn advance_partition(&mut self) {
        self.counter += STICKY_MESSAGE_COUNT;
    }

    /// Returns the partition index for one message. The caller reduces it modulo the partition count.
    pub fn next_index(&mut self) -> usize {
        self.counter += 1;
        self.counter / STICKY_MESSAGE_COUNT
    }
}
