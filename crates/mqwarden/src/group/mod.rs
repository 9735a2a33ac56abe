//! `mqwarden group`

mod backend;
mod command_line;
mod output;

use anyhow::Result;
use backend::GroupBackend;
use mqwarden_api::skips::{PeekQuery, RewindRequest, SkipRequest};

use crate::cluster_backend::ClusterArgs;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Print the message at the commit of each partition that has work waiting
    Peek(PeekArgs),
    /// Store the stuck message as a dead letter of the group, and move the group past it
    Skip(SkipArgs),
    /// Move a group back to a time
    Rewind(RewindArgs),
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
}

#[derive(clap::Args)]
struct GroupArgs {
    /// The consumer group, or the RabbitMQ queue as `mqwarden lag` names it
    group: String,
    /// Only this topic of the group
    #[arg(long)]
    topic: Option<String>,
    #[arg(long, short, value_enum, default_value_t, ignore_case = true)]
    output: Format,
    #[command(flatten)]
    cluster_args: ClusterArgs,
}

#[derive(clap::Args)]
pub struct PeekArgs {
    /// Only this partition, such as 3, or BROKER:3 on RocketMQ
    #[arg(long)]
    partition: Option<String>,
    #[command(flatten)]
    common: GroupArgs,
}

#[derive(clap::Args)]
pub struct SkipArgs {
    /// The partition, such as 3, or BROKER:3 on RocketMQ [default: the only one with a message waiting]
    #[arg(long)]
    partition: Option<String>,
    /// Store and skip every message up to and including this offset [default: only the first]
    #[arg(long, value_name = "OFFSET", value_parser = clap::value_parser!(i64).range(0..))]
    through: Option<i64>,
    /// Refuse unless the group is still at this position, which the preview prints
    #[arg(long, value_name = "OFFSET", value_parser = clap::value_parser!(i64).range(0..))]
    from: Option<i64>,
    /// The hung RabbitMQ consumer [default: the only one that holds a message and acknowledges none]
    #[arg(long, value_name = "HOST:PORT/CHANNEL")]
    consumer: Option<String>,
    /// Skip the message. Without it, only the plan is printed
    #[arg(long)]
    execute: bool,
    #[command(flatten)]
    common: GroupArgs,
}

#[derive(clap::Args)]
pub struct RewindArgs {
    /// The time of the first message to repeat, such as "2027-01-05 09:00", or "2h" for two hours ago
    #[arg(long, value_name = "TIME")]
    to: String,
    /// Move the group. Without it, only the plan is printed
    #[arg(long)]
    execute: bool,
    #[command(flatten)]
    common: GroupArgs,
}

impl GroupArgs {
    fn resolve_backend(&self) -> Result<GroupBackend> {
        GroupBackend::new(&self.cluster_args, &self.group)
    }
}

async fn run_peek(PeekArgs { partition, common }: PeekArgs) -> Result<()> {
    let query = PeekQuery { topic: common.topic.clone(), partition };
    let result = common.resolve_backend()?.peek_messages(&query).await?;
    output::print_peek(&result, common.output)
}

async fn run_skip(SkipArgs { partition, through, from, consumer, execute, common }: SkipArgs) -> Result<()> {
    let request = SkipRequest { topic: common.topic.clone(), partition, from, through, consumer };
    let backend = common.resolve_backend()?;
    if execute {
        output::print_skip_result(&backend.skip_message(request).await?, &common.group, common.output)
    } else {
        output::print_skip_plan(&backend.preview_skip(&request).await?, common.output)
    }
}

async fn run_rewind(RewindArgs { to, execute, common }: RewindArgs) -> Result<()> {
    let backend = common.resolve_backend()?;
    let request = RewindRequest { to: backend.resolve_time(&to)?, topic: common.topic.clone() };
    let plan = if execute { backend.rewind_group(request).await? } else { backend.preview_rewind(&request).await? };
    output::print_rewind(&plan, execute, common.output)
}

pub async fn run(action: Action) -> Result<()> {
    match action {
        Action::Peek(args) => run_peek(args).await,
        Action::Skip(args) => run_skip(args).await,
        Action::Rewind(args) => run_rewind(args).await,
    }
}
