//! Connects a command to one cluster, through a server's API or directly.

use std::{fs::DirBuilder, os::unix::fs::DirBuilderExt};

use anyhow::{Context, Result};
use mqwarden_agent::state_directory::StateDirectory;
use mqwarden_api::client::Client;
use mqwarden_config::{Cluster, Config, parse};
use mqwarden_store::{Location, Store};

use crate::{
    exit::UsageError,
    options::{BrokerArgs, StateDir, StoreFlag},
};

#[derive(clap::Args)]
pub struct ClusterArgs {
    #[command(flatten)]
    pub target: BrokerArgs,
    /// Use this server's API, with --cluster and the token in MQWARDEN_TOKEN
    #[arg(long, value_name = "URL", env = "MQWARDEN_SERVER", value_parser = parse::parse_http_url)]
    pub server: Option<url::Url>,
    #[command(flatten)]
    pub store: StoreFlag,
    #[command(flatten)]
    state: StateDir,
}

pub enum ClusterBackend {
    Server { client: Client, cluster: String },
    Direct(Box<DirectCluster>),
}

pub struct DirectCluster {
    pub cluster: Cluster,
    /// Holds only `cluster`. Its `store` is the state directory's, unless a config file or `--store` was given.
    pub config: Config,
    pub state_directory: StateDirectory,
}

impl ClusterArgs {
    /// Opens no connection. A broker's address takes precedence over `--server`, which may come from the environment.
    /// `is_key_required` is as for `BrokerArgs::load_config`.
    pub fn resolve_backend(&self, is_key_required: impl Fn(&str) -> bool) -> Result<ClusterBackend> {
        if let Some(server) = self.server.as_ref().filter(|_| !self.target.has_address()) {
            let [cluster] = &self.target.cluster[..] else {
                return Err(UsageError("--server requires exactly one --cluster".into()).into());
            };
            return Ok(ClusterBackend::Server { client: Client::new(server)?, cluster: cluster.clone() });
        }
        let store_override = self.store.parse_location()?;
        let mut config = self.target.load_config(|key| {
            if key.starts_with("store") { store_override.is_none() } else { is_key_required(key) }
        })?;
        let [cluster] = Vec::from_iter(config.clusters.values())[..] else {
            return Err(UsageError("choose one cluster with --cluster".into()).into());
        };
        let cluster = cluster.clone();
        let state_directory = self.state.resolve()?;
        if let Some(location) = store_override {
            config.store = location;
        } else if !self.target.uses_config_file() {
            config.store = Location::Sqlite(state_directory.get_store_path());
        }
        Ok(ClusterBackend::Direct(DirectCluster { cluster, config, state_directory }.into()))
    }
}

impl DirectCluster {
    pub async fn open_store(&self) -> Result<Store> {
        let location = &self.config.store;
        if *location == Location::Sqlite(self.state_directory.get_store_path()) {
            let path = &self.state_directory.0;
            let result = DirBuilder::new().recursive(true).mode(0o700).create(path);
            result.with_context(|| format!("cannot create {}; choose another with --state-dir", path.display()))?;
        }
        Store::open(location).await.with_context(|| format!("cannot open the store {location}"))
    }
}
