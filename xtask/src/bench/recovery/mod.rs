//! `cargo xtask bench recovery`: finding, skipping and redriving messages.

mod find;
mod redrive;
mod skip;

use std::path::Path;

use anyhow::Result;

#[derive(clap::Args)]
pub struct Args {
    /// Run only these benchmarks
    #[arg(long, value_delimiter = ',', value_parser = ["find", "skip", "redrive"])]
    only: Vec<String>,
    #[command(flatten)]
    find: find::FindArgs,
    #[command(flatten)]
    skip: skip::SkipArgs,
    #[command(flatten)]
    redrive: redrive::RedriveArgs,
}

pub fn run(binary: &Path, args: &Args) -> Result<()> {
    let is_selected = |name: &str| args.only.is_empty() || args.only.iter().any(|selected| selected == name);
    if is_selected("find") {
        find::run(binary, &args.find)?;
    }
    if is_selected("skip") {
        skip::run(binary, &args.skip)?;
    }
    if is_selected("redrive") {
        redrive::run(binary, &args.redrive)?;
    }
    Ok(())
}
