//! Keeps a changing set of background tasks running.

use std::{collections::BTreeMap, panic::AssertUnwindSafe, time::Duration};

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

const RESTART_DELAY: Duration = Duration::from_secs(1);

/// Runs one task for each key. A task that returns or panics before it is cancelled is restarted, because a monitor
/// that has silently stopped is worse than no monitor.
pub struct TaskRunner<K> {
    stop_tokens: Mutex<BTreeMap<K, CancellationToken>>,
    tracker: TaskTracker,
}

impl<K: Clone + Ord + Send + 'static> TaskRunner<K> {
    pub fn new() -> Self {
        Self { stop_tokens: Mutex::default(), tracker: TaskTracker::new() }
    }

    /// Starts a task for each new key from `list_keys`, and cancels the tasks of all other keys. It does nothing after
    /// `stop_tasks`.
    pub fn reconcile_tasks<F: Future<Output = ()> + Send + 'static>(
        &self,
        list_keys: impl FnOnce() -> Vec<K>,
        create_future: impl Fn(&K, CancellationToken) -> F + Clone + Send + 'static,
    ) {
        // Lock before `list_keys`, so that a concurrent call cannot apply an older list or start a task after a stop.
        let mut stop_tokens = self.stop_tokens.lock();
        if self.tracker.is_closed() {
            return;
        }
        let keys = list_keys();
        for (_, stop) in stop_tokens.extract_if(.., |key, _| !keys.contains(key)) {
            stop.cancel();
        }
        for key in keys {
            stop_tokens.entry(key).or_insert_with_key(|key| {
                let stop = CancellationToken::new();
                self.tracker.spawn(run_with_restarts(key.clone(), create_future.clone(), stop.clone()));
                stop
            });
        }
    }

    /// Cancels every task and waits until all have returned.
    pub async fn stop_tasks(&self) {
        self.tracker.close();
        self.stop_tokens.lock().values().for_each(CancellationToken::cancel);
        self.tracker.wait().await;
    }
}

async fn run_with_restarts<K, F: Future<Output = ()>>(
    key: K,
    create_future: impl Fn(&K, CancellationToken) -> F,
    stop: CancellationToken,
) {
    while !stop.is_cancelled() {
        let task = create_future(&key, stop.clone());
        // The panic hook has already logged a panic.
        AssertUnwindSafe(task).catch_unwind().await.ok();
        stop.run_until_cancelled(sleep(RESTART_DELAY)).await;
    }
}

/// Sleeps for `duration`. Returns false as soon as `stop` is cancelled.
pub async fn sleep_unless_stopped(duration: Duration, stop: &CancellationToken) -> bool {
    stop.run_until_cancelled(sleep(duration)).await.is_some()
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

    use super::*;

    const EVENT_TIMEOUT: Duration = Duration::from_secs(30);

    struct RunnerFixture {
        runner: TaskRunner<&'static str>,
        event_sender: UnboundedSender<String>,
        event_receiver: UnboundedReceiver<String>,
    }

    impl RunnerFixture {
        fn new() -> Self {
            let (event_sender, event_receiver) = unbounded_channel();
            Self { runner: TaskRunner::new(), event_sender, event_receiver }
        }

        fn reconcile_keys(&self, keys: &[&'static str]) {
            let event_sender = self.event_sender.clone();
            let create_future = move |&key: &&'static str, stop: CancellationToken| {
                let event_sender = event_sender.clone();
                async move {
                    event_sender.send(format!("start {key}")).unwrap();
                    assert_ne!(key, "panicking");
                    stop.cancelled().await;
                    event_sender.send(format!("stop {key}")).unwrap();
                }
            };
            self.runner.reconcile_tasks(|| keys.to_vec(), create_future);
        }

        /// Returns the next `count` events in sorted order.
        async fn receive_events(&mut self, count: usize) -> Vec<String> {
            let mut events = Vec::new();
            for _ in 0..count {
                events.extend(tokio::time::timeout(EVENT_TIMEOUT, self.event_receiver.recv()).await.unwrap());
            }
            events.sort();
            events
        }
    }

    #[tokio::test]
    async fn reconciliation_changes_only_added_and_removed_tasks() {
        let mut fixture = RunnerFixture::new();
        fixture.reconcile_keys(&["removed", "retained"]);
        assert_eq!(fixture.receive_events(2).await, ["start removed", "start retained"]);
        fixture.reconcile_keys(&["added", "retained"]);
        assert_eq!(fixture.receive_events(2).await, ["start added", "stop removed"]);
        fixture.runner.stop_tasks().await;
        assert_eq!(fixture.receive_events(2).await, ["stop added", "stop retained"]);
        assert!(fixture.event_receiver.is_empty());
    }

    #[tokio::test]
    async fn panicked_task_is_restarted() {
        let mut fixture = RunnerFixture::new();
        fixture.reconcile_keys(&["panicking"]);
        assert_eq!(fixture.receive_events(2).await, ["start panicking", "start panicking"]);
    }

    #[tokio::test]
    async fn no_task_starts_after_stop() {
        let fixture = RunnerFixture::new();
        fixture.runner.stop_tasks().await;
        fixture.reconcile_keys(&["late"]);
        assert!(fixture.runner.tracker.is_empty());
    }
}
