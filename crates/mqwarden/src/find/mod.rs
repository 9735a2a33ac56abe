//! `mqwarden find`

mod output;
mod source;

use std::process::ExitCode;

use anyhow::Result;
use mqwarden_api::find::{DEFAULT_MATCH_LIMIT, FindRequest, MAX_MATCH_LIMIT};
use mqwarden_i18n::Language;
use output::{Format, Printer};
use source::PageSource;
use tokio::signal::unix::{SignalKind, signal};

use crate::{cluster_backend::ClusterArgs, exit, filter::parse_expression, logging::Logging};

/// The status that a shell reports for a process that SIGINT has ended.
const INTERRUPTED: u8 = 130;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("criterion").required(true).args(["key", "id", "filter"]))]
pub struct Args {
    /// On RabbitMQ, a queue or an exchange
    #[arg(long)]
    topic: String,
    /// The message key. On RocketMQ, any one of a message's keys
    #[arg(long)]
    key: Option<String>,
    /// The message id
    #[arg(long)]
    id: Option<String>,
    /// A filter expression, such as "body.order = 1042"
    #[arg(long, value_name = "EXPR")]
    filter: Option<String>,
    /// Only messages from this time on, such as "2027-01-05 09:00", or "2h" for two hours ago
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Only messages up to this time
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// Read every partition, even if the key's partition or RocketMQ's index has a match
    #[arg(long)]
    all_partitions: bool,
    /// Stop after this many matches
    #[arg(long, short = 'n', value_name = "COUNT", default_value_t = DEFAULT_MATCH_LIMIT, value_parser = clap::value_parser!(u64).range(1..=MAX_MATCH_LIMIT))]
    limit: u64,
    #[arg(long, short, value_enum, default_value_t, ignore_case = true)]
    output: Format,
    /// The language of the coverage report: en or zh-CN
    #[arg(long, default_value = "en")]
    language: Language,
    #[command(flatten)]
    logging: Logging,
    #[command(flatten)]
    cluster_args: ClusterArgs,
}

impl Args {
    /// Leaves out the cluster and the times, which depend on the backend.
    fn build_request(&self) -> FindRequest {
        FindRequest {
            topic: self.topic.clone(),
            key: self.key.clone(),
            id: self.id.clone(),
            filter: self.filter.clone(),
            all_partitions: self.all_partitions,
            limit: Some(self.limit),
            ..FindRequest::default()
        }
    }
}

pub async fn run(args: Args) -> Result<ExitCode> {
    args.filter.as_deref().map(parse_expression).transpose()?;
    // The log has the cause of a failed database query.
    args.logging.start();
    let mut interrupts = signal(SignalKind::interrupt())?;
    let mut printer = Printer::new(args.output)?;
    let result = tokio::select! {
        result = Box::pin(print_pages(&args, &mut printer)) => Some(result),
        _ = interrupts.recv() => None,
    };
    let has_failure = printer.has_failure();
    printer.print_summary(result.is_none())?;
    Ok(match result.transpose()? {
        None => INTERRUPTED.into(),
        Some(()) if has_failure => exit::UNAVAILABLE.into(),
        Some(()) => ExitCode::SUCCESS,
    })
}

async fn print_pages(args: &Args, printer: &mut Printer) -> Result<()> {
    let mut source = PageSource::open(args).await?;
    loop {
        let page = source.fetch_page().await?;
        let is_last = page.cursor.is_none();
        printer.print_page(page)?;
        if is_last {
            return Ok(());
        }
    }
}
