//! Connects a command to an outbox or a route, through a server's API or directly through its database.

use std::sync::Arc;

use anyhow::{Context, Result};
use mqwarden_api::client::Client;
use mqwarden_config::{Config, parse};
use mqwarden_relay::{Pipeline, load_orphans, open_pipelines};
use mqwarden_store::Store;

use crate::{exit::UsageError, options::ConfigFile, options::StoreFlag};

#[derive(clap::Args)]
#[command(mut_args = |arg: clap::Arg| if matches!(arg.get_id().as_str(), "config" | "store") { arg.global(true) } else { arg })]
pub struct BackendArgs {
    /// Use this server's API, with the token in MQWARDEN_TOKEN. Otherwise the config's databases are used
    #[arg(long, global = true, value_name = "URL", env = "MQWARDEN_SERVER", value_parser = parse::parse_http_url)]
    pub server: Option<url::Url>,
    #[command(flatten)]
    pub file: ConfigFile,
    #[command(flatten)]
    pub store: StoreFlag,
}

pub enum Backend {
    Server(Client),
    Database(Arc<Pipeline>, Store),
}

/// Returns the name of the route that the config omits if the value of `key` is unavailable. An unusable certificate or
/// private key is reported at `to` itself.
pub fn find_omitted_route(key: &str) -> Option<&str> {
    let path = key.strip_prefix("routes.")?;
    [".to", ".to.url", ".to.url_file"].into_iter().find_map(|suffix| path.strip_suffix(suffix))
}

impl BackendArgs {
    pub fn build_client(&self) -> Result<Option<Client>> {
        self.server.as_ref().map(Client::new).transpose()
    }

    /// Loads the config and opens its store. `is_key_required` is as for `Config::load_for`.
    pub async fn open_store(&self, is_key_required: impl Fn(&str) -> bool) -> Result<(Config, Store)> {
        if self.file.is_absent() {
            return Err(UsageError("give --server URL, or the server's --config".into()).into());
        }
        let config = self.store.load(&self.file, is_key_required)?;
        let store =
            Store::open(&config.store).await.with_context(|| format!("cannot open the store {}", config.store))?;
        Ok((config, store))
    }

    /// Connects to the outbox or route `name`. The two kinds share one namespace.
    pub async fn connect(&self, name: &str) -> Result<Backend> {
        // The error does not quote `name`, which is the payload if `send` was given no outbox.
        parse::parse_name(name).map_err(|_| {
            UsageError("the outbox or route name is invalid; a name has up to 100 letters, digits, - _ and .".into())
        })?;
        if let Some(client) = self.build_client()? {
            return Ok(Backend::Server(client));
        }
        let is_key_required =
            |key: &str| key.starts_with(&format!("outboxes.{name}.database")) || find_omitted_route(key) == Some(name);
        let (mut config, store) = self.open_store(is_key_required).await?;
        // An invalid script must not prevent access to the route's dead letters.
        config.routes.values_mut().for_each(|route| route.filter.script = None);
        let mut pipelines = open_pipelines(&config, &store).await?;
        if pipelines.values().all(|pipeline| *pipeline.name != *name) {
            load_orphans(&mut pipelines, &store).await?;
        }
        let missing = || {
            UsageError(format!(
                "{name:?} is not in the config; {}",
                parse::suggest_name(name, pipelines.keys().map(|(_, name)| &**name))
            ))
        };
        Ok(Backend::Database(
            pipelines.values().find(|pipeline| *pipeline.name == *name).ok_or_else(missing)?.clone(),
            store,
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_url_and_the_tls_settings_of_a_route_are_required() {
        for key in ["routes.erp.v2.to", "routes.erp.v2.to.url", "routes.erp.v2.to.url_file"] {
            assert_eq!(find_omitted_route(key), Some("erp.v2"), "{key}");
        }
        for key in ["routes.erp.to.secret", "routes.erp.to.headers.Authorization", "channels.ops.url"] {
            assert_eq!(find_omitted_route(key), None, "{key}");
        }
    }
}
