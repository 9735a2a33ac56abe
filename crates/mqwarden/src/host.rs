//! Opens the store for commands that run on the same host as a server or a supervisor.

use anyhow::{Context, Result};
use mqwarden_config::Config;
use mqwarden_server::services::sessions::SessionService;
use mqwarden_store::{Location, Store};

use crate::{
    exit::UsageError,
    options::{ConfigFile, StateDir, StoreFlag},
};

#[derive(clap::Args)]
#[command(mut_args = |arg: clap::Arg| if matches!(arg.get_id().as_str(), "config" | "store" | "state_dir") { arg.global(true) } else { arg })]
pub struct StoreArgs {
    #[command(flatten)]
    pub file: ConfigFile,
    #[command(flatten)]
    store: StoreFlag,
    /// Use the store of the supervisors and jobs on this host, instead of a server's
    #[arg(long, global = true, conflicts_with = "store")]
    pub local: bool,
    #[command(flatten)]
    state: StateDir,
}

impl StoreArgs {
    pub async fn open(&self) -> Result<(Config, Store)> {
        if self.local {
            let path = self.state.resolve()?.get_store_path();
            let store = Store::open(&Location::Sqlite(path.clone())).await;
            return Ok((
                Config::default(),
                store.with_context(|| format!("cannot open {}; is --state-dir the supervisor's?", path.display()))?,
            ));
        }
        let config = self.store.load(&self.file, |key| key == "public_url")?;
        // Creating an empty store here would hide that the working directory is wrong.
        if let Location::Sqlite(path) = &config.store
            && self.file.is_absent()
            && !path.exists()
        {
            return Err(UsageError(format!(
                "there is no store at {}; give the server's --config or --store",
                path.display()
            ))
            .into());
        }
        let store =
            Store::open(&config.store).await.with_context(|| format!("cannot open the store {}", config.store))?;
        Ok((config, store))
    }
}

pub async fn print_sign_in_link(args: StoreArgs) -> Result<()> {
    let (config, store) = args.open().await?;
    println!("{}", SessionService::new(store, config.into()).create_sign_in_link().await?);
    Ok(())
}
