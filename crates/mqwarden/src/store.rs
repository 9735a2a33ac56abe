//! `mqwarden store`

use std::path::Path;

use anyhow::{Context, Result};
use mqwarden_i18n::format_number;
use mqwarden_store::{Location, Store};

use crate::exit::UsageError;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Copy a whole store into a new file or an empty database: to back it up, to restore it, or to move it
    Copy {
        /// The source: sqlite://FILE, postgres://… or mysql://…, or env:NAME for a URL in that variable. It may be in use
        from: String,
        /// The destination, in the same forms
        to: String,
    },
}

fn parse_location(parameter_name: &str, text: &str) -> Result<Location, UsageError> {
    let url = text
        .strip_prefix("env:")
        .map_or(Ok(text.to_owned()), |name| std::env::var(name).map_err(|_| format!("{name} is not set")));
    url.and_then(|url| Location::parse(&url, Path::new("")))
        .map_err(|reason| UsageError(format!("{parameter_name}: {reason}")))
}

pub async fn run(Action::Copy { from, to }: Action) -> Result<()> {
    let from = parse_location("FROM", &from)?;
    let to = parse_location("TO", &to)?;
    let counts = Store::copy_store(&from, &to).await.with_context(|| format!("nothing was copied to {to}"))?;
    let rows: usize = counts.iter().map(|(_, rows)| rows).sum();
    println!("copied {} rows in {} tables from {from} to {to}", format_number(rows), counts.len());
    Ok(())
}
