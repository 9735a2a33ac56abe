//! A session on Kafka or RocketMQ: prefetching tasks, and a commit watermark for each partition.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, anyhow};
use mqwarden_core::{
    gap::OffsetGap,
    message::{Header, Message},
    watermark::Watermark,
};
use parking_lot::Mutex;
use tokio::{sync::mpsc, task::JoinSet};

use super::{FetchResult, MessagePredicate, Receipt, TopicErrors, commit_barrier::CommitBarrier};

/// A fetch stops decoding once it reaches either limit, so it exceeds them by at most one `DecodeFn`.
const MAX_FETCH_MESSAGES: u64 = 2000;
const MAX_FETCH_BYTES: usize = 4 << 20;
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// Decodes buffered records. Returns their count, and the messages that pass the filter, with their offsets.
pub type DecodeFn = Box<dyn FnOnce(MessagePredicate) -> (u64, Vec<(i64, Message)>) + Send>;

pub(super) enum FetchEvent {
    /// Consecutive parts of a partition, each with the offset that follows it.
    Records {
        partition: usize,
        parts: VecDeque<(i64, DecodeFn)>,
    },
    /// Reading continues at `offset`. `gap` is the data loss that caused the seek, if any.
    Seek {
        partition: usize,
        offset: i64,
        gap: Option<OffsetGap>,
    },
    Failed {
        fetcher_index: usize,
        error: anyhow::Error,
    },
    Recovered {
        fetcher_index: usize,
    },
}

/// Sends one fetcher's events to its session.
pub struct FetchSender {
    fetcher_index: usize,
    events: mpsc::Sender<FetchEvent>,
    is_failing: bool,
}

impl FetchSender {
    pub(super) fn new(fetcher_index: usize, events: mpsc::Sender<FetchEvent>) -> Self {
        Self { fetcher_index, events, is_failing: false }
    }

    pub async fn send_part(&self, partition: usize, next_offset: i64, decode: DecodeFn) {
        self.send_parts(partition, vec![(next_offset, decode)]).await;
    }

    /// Queues `parts`, each with the offset that follows it. A part is not decoded until a fetch has capacity for it.
    pub async fn send_parts(&self, partition: usize, parts: Vec<(i64, DecodeFn)>) {
        self.events.send(FetchEvent::Records { partition, parts: parts.into() }).await.ok();
    }

    /// Reports that `partition` continues at `gap.resumed_offset`.
    pub async fn report_gap(&self, partition: usize, gap: OffsetGap) {
        self.events.send(FetchEvent::Seek { partition, offset: gap.resumed_offset, gap: Some(gap) }).await.ok();
    }

    /// Reports that an operator has moved `partition` to `offset`.
    pub async fn report_reset(&self, partition: usize, offset: i64) {
        self.events.send(FetchEvent::Seek { partition, offset, gap: None }).await.ok();
    }

    /// Reports the `result` of a fetch attempt. After an error, sleeps for `RETRY_DELAY`.
    pub async fn report_result(&mut self, result: Result<()>) {
        let fetcher_index = self.fetcher_index;
        let was_failing = std::mem::replace(&mut self.is_failing, result.is_err());
        match result {
            Err(error) => {
                self.events.send(FetchEvent::Failed { fetcher_index, error }).await.ok();
                tokio::time::sleep(RETRY_DELAY).await;
            }
            Ok(()) if was_failing => {
                self.events.send(FetchEvent::Recovered { fetcher_index }).await.ok();
            }
            Ok(()) => {}
        }
    }
}

pub type Watermarks = Arc<Mutex<Vec<Watermark>>>;

struct EventQueue {
    receiver: mpsc::Receiver<FetchEvent>,
    /// The parts that the previous fetch had no capacity for.
    remainder: Option<FetchEvent>,
    /// See `Session::add_gaps`.
    initial_gaps: Vec<OffsetGap>,
}

pub struct Session {
    pub watermarks: Watermarks,
    pub(crate) commit_barrier: Arc<CommitBarrier>,
    pub topic_errors: TopicErrors,
    /// The prefix and the value of a `Checkpoint` entry for each topic. They are stored after the first commit.
    pub checkpoint_entries: Vec<(String, String)>,
    event_queue: tokio::sync::Mutex<EventQueue>,
    errors_by_fetcher: Mutex<BTreeMap<usize, String>>,
    /// Keeps the channel open, so that `fetch` waits even if there is no fetcher.
    _keep_open_sender: mpsc::Sender<FetchEvent>,
    fetcher_tasks: JoinSet<()>,
}

impl Session {
    /// `start_offsets` has one offset for each partition. Spawns `run_fetcher` for each of `fetchers`.
    pub fn new<T, F>(start_offsets: &[i64], fetchers: Vec<T>, run_fetcher: impl Fn(T, FetchSender) -> F) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (sender, receiver) = mpsc::channel(4);
        let mut fetcher_tasks = JoinSet::new();
        for (fetcher_index, fetcher) in fetchers.into_iter().enumerate() {
            fetcher_tasks.spawn(run_fetcher(fetcher, FetchSender::new(fetcher_index, sender.clone())));
        }
        let watermarks = Arc::new(Mutex::new(start_offsets.iter().copied().map(Watermark::new).collect()));
        Self {
            watermarks,
            commit_barrier: Arc::default(),
            topic_errors: TopicErrors::default(),
            checkpoint_entries: Vec::new(),
            event_queue: EventQueue { receiver, remainder: None, initial_gaps: Vec::new() }.into(),
            errors_by_fetcher: Mutex::default(),
            _keep_open_sender: sender,
            fetcher_tasks,
        }
    }

    /// Makes the first fetch return `gaps`, which belong to no partition of this session.
    pub fn add_gaps(&mut self, gaps: Vec<OffsetGap>) {
        self.event_queue.get_mut().initial_gaps.extend(gaps);
    }

    /// Removes and returns the gaps from `add_gaps` that no fetch has returned.
    pub fn take_unfetched_gaps(&mut self) -> Vec<OffsetGap> {
        std::mem::take(&mut self.event_queue.get_mut().initial_gaps)
    }

    /// Fails only if every fetcher is failing. Returns an empty result when `describe_errors` has changed.
    pub async fn fetch(&self, filter: MessagePredicate<'_>) -> Result<FetchResult> {
        let EventQueue { receiver, remainder, initial_gaps } = &mut *self.event_queue.lock().await;
        if !initial_gaps.is_empty() {
            let gaps = std::mem::take(initial_gaps).into_iter().map(|gap| ((usize::MAX, 0), gap)).collect();
            return Ok(FetchResult { gaps, ..FetchResult::default() });
        }
        let mut next_event = match remainder.take() {
            Some(next_event) => Some(next_event),
            None => tokio::select! {
                biased;
                next_event = receiver.recv() => next_event,
                () = self.topic_errors.wait_for_change() => None,
            },
        };
        let mut fetched = FetchResult::default();
        let mut byte_count = 0;
        while let Some(event) = next_event {
            match event {
                FetchEvent::Records { partition, mut parts } => {
                    if let Some((next_offset, decode)) = parts.pop_front() {
                        let (read_count, messages) = decode(filter);
                        let watermark = &mut self.watermarks.lock()[partition];
                        fetched.messages.reserve(messages.len());
                        for (offset, message) in messages {
                            byte_count += message.estimate_size() + message.headers.len() * size_of::<Header>();
                            fetched.messages.push(((partition, watermark.track_offset(offset)), message));
                        }
                        fetched.read_count += read_count;
                        watermark.advance(next_offset);
                        self.commit_barrier.report_progress();
                    }
                    if !parts.is_empty() {
                        *remainder = Some(FetchEvent::Records { partition, parts });
                    }
                }
                FetchEvent::Seek { partition, offset, gap } => {
                    let watermark = &mut self.watermarks.lock()[partition];
                    watermark.rewind(offset);
                    if let Some(gap) = gap {
                        let sequence = watermark.track_offset(gap.expected_offset.min(offset));
                        fetched.gaps.push(((partition, sequence), gap));
                    }
                    watermark.advance(offset);
                    self.commit_barrier.report_progress();
                }
                FetchEvent::Failed { fetcher_index, error } => {
                    self.errors_by_fetcher.lock().insert(fetcher_index, format!("{error:#}"));
                }
                FetchEvent::Recovered { fetcher_index } => drop(self.errors_by_fetcher.lock().remove(&fetcher_index)),
            }
            let is_full = fetched.read_count >= MAX_FETCH_MESSAGES || byte_count >= MAX_FETCH_BYTES;
            next_event = if is_full { None } else { remainder.take().or_else(|| receiver.try_recv().ok()) };
        }
        let errors_by_fetcher = self.errors_by_fetcher.lock();
        let is_failing = errors_by_fetcher.len() == self.fetcher_tasks.len();
        match errors_by_fetcher.values().next() {
            Some(error) if is_failing && fetched.read_count == 0 && fetched.gaps.is_empty() => Err(anyhow!("{error}")),
            _ => Ok(fetched),
        }
    }

    /// Returns the errors that block a part of the session's topics or partitions.
    pub fn describe_errors(&self) -> Option<String> {
        self.topic_errors.describe().or_else(|| self.errors_by_fetcher.lock().values().next().cloned())
    }

    pub fn ack(&self, receipts: Vec<Receipt>) {
        if receipts.is_empty() {
            return;
        }
        let mut watermarks = self.watermarks.lock();
        for (partition, sequence) in receipts {
            if let Some(watermark) = watermarks.get_mut(partition) {
                watermark.finish_message(sequence);
            }
        }
        self.commit_barrier.report_progress();
    }

    /// Returns the offset that can be committed for each partition.
    pub fn get_commit_offsets(&self) -> Vec<i64> {
        self.watermarks.lock().iter().map(Watermark::get_commit_offset).collect()
    }
}

/// Returns the contiguous range of `items` for `member_index`. The ranges of all members differ in length by at most 1.
pub fn assign_range<T>(items: &[T], member_index: usize, member_count: usize) -> &[T] {
    let get_boundary = |member_index: usize| {
        member_index * (items.len() / member_count) + member_index.min(items.len() % member_count)
    };
    &items[get_boundary(member_index)..get_boundary(member_index + 1)]
}

#[cfg(test)]
mod tests {
    use mqwarden_core::gap::GapCause;

    use super::*;

    /// Returns the message count of each fetch of `part_count` parts that hold one message of `payload_size` bytes.
    async fn collect_fetch_sizes(part_count: i64, payload_size: usize) -> Vec<usize> {
        let session = Session::new(&[0], vec![()], |(), sender| async move {
            let parts = (0..part_count).map(|offset| {
                let decode: DecodeFn = Box::new(move |_| {
                    (1, vec![(offset, Message { payload: vec![0; payload_size].into(), ..Message::default() })])
                });
                (offset + 1, decode)
            });
            let parts = Vec::from_iter(parts);
            sender.send_parts(0, parts).await;
        });
        let mut sizes = Vec::new();
        while session.get_commit_offsets() != [part_count] {
            let fetched = session.fetch(&mut |_| true).await.unwrap();
            sizes.push(fetched.messages.len());
            session.ack(fetched.messages.iter().map(|(receipt, _)| *receipt).collect());
            assert_eq!(session.get_commit_offsets(), [sizes.iter().sum::<usize>() as i64]);
        }
        sizes
    }

    #[tokio::test]
    async fn unfetched_gap_can_move_to_the_next_session() {
        let build_session = || Session::new(&[], Vec::<()>::new(), |(), _| std::future::ready(()));
        let cause = GapCause::TopicDeleted;
        let gap = OffsetGap { partition: "a[0]".into(), expected_offset: 1, resumed_offset: 5, cause };
        let mut ended_session = build_session();
        ended_session.add_gaps(vec![gap]);
        let mut next_session = build_session();
        next_session.add_gaps(ended_session.take_unfetched_gaps());
        assert_eq!(next_session.fetch(&mut |_| true).await.unwrap().gaps.len(), 1);
        assert!(next_session.take_unfetched_gaps().is_empty());
    }

    #[tokio::test]
    async fn fetch_is_bounded_in_count_and_in_bytes() {
        assert_eq!(collect_fetch_sizes(4500, 8).await, [2000, 2000, 500]);
        assert_eq!(collect_fetch_sizes(9, 1 << 20).await, [4, 4, 1]);
    }
}
