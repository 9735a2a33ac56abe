//! The result of the latest write probe of the store.

use futures::FutureExt;
use tokio::sync::watch;

/// Holds the error of the latest probe, or `None` if it succeeded.
#[derive(Clone, Default)]
pub struct StoreHealth(watch::Sender<Option<String>>);

impl StoreHealth {
    pub fn record_probe_result(&self, error: Option<String>) {
        self.0.send_if_modified(|current| {
            let has_changed = *current != error;
            *current = error;
            has_changed
        });
    }

    pub fn get_error(&self) -> Option<String> {
        self.0.borrow().clone()
    }

    pub async fn wait_for_outage(&self) {
        // `wait_for` cannot fail, because `self` is a sender.
        self.0.subscribe().wait_for(Option::is_some).map(drop).await;
    }

    /// Runs `operation`, and returns `None` as soon as the store is known to be unavailable. It is for callers that
    /// must continue without the store instead of waiting for a query's timeout.
    pub async fn run_until_outage<T>(&self, operation: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.wait_for_outage() => None,
            output = operation => Some(output),
        }
    }
}
