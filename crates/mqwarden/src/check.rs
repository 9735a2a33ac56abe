//! `mqwarden check`

use anyhow::{Result, bail};
use mqwarden_config::Config;
use mqwarden_i18n::sanitize_text;
use mqwarden_store::Store;

use crate::{
    diagnostics,
    options::{ConfigFile, StoreFlag},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    file: ConfigFile,
    #[command(flatten)]
    store: StoreFlag,
    /// Also connect to the store, every cluster, Kubernetes, the mail server and the routes' endpoints. Nothing is
    /// written, and no message is sent
    #[arg(long)]
    connect: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let path = args.file.path();
    // `StoreFlag::load` would accept a missing config file.
    let mut config = Config::load(&path)?;
    if let Some(location) = args.store.parse_location()? {
        config.store = location;
    }
    // Opening the pipelines compiles the routes' scripts.
    mqwarden_relay::open_pipelines(&config, &Store::disconnected()).await?;
    let clusters = config.clusters.len();
    let channels = config.channels.len();
    let rules = config.rules.len();
    println!("ok: {}: {clusters} cluster(s), {channels} channel(s), {rules} rule(s)", path.display());
    let mut warnings = diagnostics::find_warnings(&config);
    let mut failures = Vec::new();
    if args.connect {
        let connection_check = diagnostics::check_connections(&config).await;
        warnings.extend(connection_check.warnings);
        for (description, result) in connection_check.results {
            match result {
                Ok(summary) => println!("ok: {description}: {summary}"),
                Err(reason) => failures.push(format!("{description}: {}", sanitize_text(&reason))),
            }
        }
    }
    warnings.iter().for_each(|warning| println!("warning: {warning}"));
    if !failures.is_empty() {
        bail!(failures.join("\n"));
    }
    Ok(())
}
