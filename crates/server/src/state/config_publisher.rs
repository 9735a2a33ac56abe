//! Publishes the config that tasks and services see: the file's, with the channels that teams keep in the store.

use std::sync::Arc;

use mqwarden_config::Config;
use mqwarden_core::records::StoredChannel;
use mqwarden_store::{Result, Store};
use tokio::sync::{Mutex, watch};

use super::ConfigHandle;

struct Sources {
    file_config: Config,
    stored_channels: Vec<StoredChannel>,
}

impl Sources {
    fn build_config(&self) -> Arc<Config> {
        let config = self.file_config.clone().with_team_channels(&self.stored_channels);
        for (channel, error) in config.iter_unusable_channels() {
            tracing::error!(channel, error, "a team's channel cannot send");
        }
        Arc::new(config)
    }
}

#[derive(Clone)]
pub struct ConfigPublisher {
    store: Store,
    sender: watch::Sender<Arc<Config>>,
    /// Locked from the query until its result is published, so that an older list cannot replace a newer one.
    sources: Arc<Mutex<Sources>>,
}

impl ConfigPublisher {
    pub async fn open(store: Store, file_config: Config) -> Result<Self> {
        let sources = Sources { file_config, stored_channels: store.list_channels().await? };
        Ok(Self { store, sender: watch::Sender::new(sources.build_config()), sources: Arc::new(Mutex::new(sources)) })
    }

    pub fn create_handle(&self) -> ConfigHandle {
        ConfigHandle::new(self.sender.subscribe())
    }

    pub fn get_config(&self) -> Arc<Config> {
        self.sender.borrow().clone()
    }

    pub async fn replace_file_config(&self, file_config: Config) {
        let mut sources = self.sources.lock().await;
        sources.file_config = file_config;
        self.sender.send_replace(sources.build_config());
    }

    /// Loads the stored channels, and publishes a new config if they have changed. Returns the current config.
    pub async fn reload_channels(&self) -> Result<Arc<Config>> {
        let mut sources = self.sources.lock().await;
        let stored_channels = self.store.list_channels().await?;
        if stored_channels != sources.stored_channels {
            sources.stored_channels = stored_channels;
            self.sender.send_replace(sources.build_config());
        }
        Ok(self.get_config())
    }
}
