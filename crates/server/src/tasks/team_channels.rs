//! Applies the changes that any instance makes to the channels in the store.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::state::{ConfigHandle, RuleCache};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct TeamChannelTask {
    pub config: ConfigHandle,
    pub rules: RuleCache,
}

impl TeamChannelTask {
    /// Calls `reconcile_tasks` after each change of the config, to start and stop the channels' senders.
    pub async fn run(self, stop: CancellationToken, reconcile_tasks: impl Fn() + Send + Sync) {
        let mut config_receiver = self.config.subscribe();
        let poll = async {
            loop {
                // This also reloads the channels if their revision has changed.
                self.rules.load_rule_set().await;
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        };
        let reconcile = async {
            reconcile_tasks();
            while config_receiver.changed().await.is_ok() {
                reconcile_tasks();
            }
        };
        tokio::select! {
            () = poll => {}
            () = reconcile => {}
            () = stop.cancelled() => {}
        }
    }
}
