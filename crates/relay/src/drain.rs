//! Bounds the time that a pipeline takes to stop.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

/// How long a stop waits for in-flight batches. A send to a broker with a resource alarm would never complete.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(25);

/// Runs `work`, which is expected to observe `stop`, and drops it `DRAIN_TIMEOUT` after `stop` is cancelled.
pub async fn run_with_drain_timeout(stop: &CancellationToken, work: impl Future) {
    let deadline = async {
        stop.cancelled().await;
        tokio::time::sleep(DRAIN_TIMEOUT).await;
    };
    tokio::select! {
        _ = work => {}
        () = deadline => {}
    }
}
