//! Read access to the current config.

use std::sync::Arc;

use mqwarden_config::Config;
use tokio::sync::watch;

/// Returns the most recently loaded config. Only `ConfigPublisher` can replace it.
#[derive(Clone)]
pub struct ConfigHandle(watch::Receiver<Arc<Config>>);

impl ConfigHandle {
    pub(crate) fn new(receiver: watch::Receiver<Arc<Config>>) -> Self {
        Self(receiver)
    }

    pub fn get(&self) -> Arc<Config> {
        self.0.borrow().clone()
    }

    /// Returns a receiver whose `changed` completes at the next reload, or change of a team's channel.
    pub(crate) fn subscribe(&self) -> watch::Receiver<Arc<Config>> {
        let mut receiver = self.0.clone();
        receiver.mark_unchanged();
        receiver
    }
}

/// Creates a handle that never reloads, for commands that use a service without a server.
impl From<Config> for ConfigHandle {
    fn from(config: Config) -> Self {
        Self(watch::channel(Arc::new(config)).1)
    }
}
