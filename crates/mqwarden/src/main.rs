//! The `mqwarden` command.

mod backend;
mod check;
mod cluster_backend;
mod dead;
mod diagnostics;
mod exit;
mod filter;
mod find;
mod group;
mod host;
mod import;
mod job;
mod lag;
mod logging;
mod message_file;
mod notify;
mod options;
mod outbox;
mod pipelines;
mod sasl_options;
mod send;
mod serve;
mod silence;
mod store;
mod supervise;
mod tail;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Watches and restarts consumers on RocketMQ, Kafka and RabbitMQ, delivers and filters messages, and reports jobs.
#[derive(Parser)]
#[command(name = "mqwarden", version, after_help = exit::HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Scan all consumer groups and print their lag and verdicts, worst first
    Lag(Box<lag::Args>),
    /// Monitor groups, send alerts, run outboxes and routes, and serve the console, the API and metrics
    Serve(serve::Args),
    /// Run a consumer process, and restart it when it exits or stalls
    Supervise(Box<supervise::Args>),
    /// Show, skip and replay the messages of a consumer group
    #[command(subcommand)]
    Group(Box<group::Action>),
    /// Run a batch job such as DataX, report its outcome, and exit with its status
    Job(Box<job::Args>),
    #[command(hide = true)]
    DataxHook(Box<job::HookArgs>),
    /// Set up, list, pause and resume outboxes
    #[command(subcommand)]
    Outbox(outbox::Action),
    /// List, pause and resume routes
    #[command(subcommand)]
    Route(pipelines::Action),
    /// Send messages to an outbox
    Send(Box<send::Args>),
    /// List, show, retry and drop the dead letters of a group, a broker, an outbox or a route
    Dead(Box<dead::Args>),
    /// Test, store and list filters
    #[command(subcommand)]
    Filter(filter::Action),
    /// Print a Kafka or RocketMQ topic's messages, without joining a group or moving an offset
    Tail(Box<tail::Args>),
    /// Search a topic by key, id or filter, and show which groups have consumed each match
    Find(Box<find::Args>),
    #[command(name = mqwarden_filter::script::HOST_COMMAND, hide = true)]
    ScriptHost,
    /// Validate a config file and print all its errors
    Check(check::Args),
    /// Send a test notification and print the service's response
    Notify(notify::Args),
    /// Hold the notifications and restarts of some groups: now, later, or on a schedule
    Silence(silence::Args),
    /// Print a link that signs one browser in to the console as an admin
    SignInLink(host::StoreArgs),
    /// Import rules from another tool
    #[command(subcommand)]
    Import(import::Source),
    /// Back up, restore or move a store
    #[command(subcommand)]
    Store(store::Action),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

/// Limits glibc's allocator to one arena. Scans run on different threads, so each thread's arena would retain one
/// scan's memory, which increases a server's resident memory by about 50%.
///
/// Also disables fast bins. Each large allocation consolidates them, which costs a route that posts batches a
/// tenth of its CPU time.
#[allow(unsafe_code)]
fn configure_allocator() {
    // SAFETY: this only sets tunables, before any other thread exists.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MXFAST, 0);
    }
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "mqwarden", &mut script);
    Ok(std::io::Write::write_all(&mut std::io::stdout(), &script)?)
}

fn main() -> ExitCode {
    configure_allocator();
    let command = match Cli::try_parse() {
        Ok(cli) => cli.command,
        Err(error) => {
            error.print().ok();
            return if error.use_stderr() { exit::USAGE.into() } else { ExitCode::SUCCESS };
        }
    };
    let mut runtime = match command {
        Command::ScriptHost => {
            return mqwarden_filter::script::run_host().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
        }
        // A search receives and verifies batches on worker threads while it filters earlier ones.
        Command::Serve(_) | Command::Find(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let runtime = runtime
        .worker_threads(4)
        .thread_stack_size(8 << 20)
        .enable_all()
        .build()
        .expect("cannot start the tokio runtime");
    let result = runtime.block_on(async {
        match command {
            Command::Supervise(args) => return supervise::run(*args).await.map(exit::from_child_exit),
            Command::Job(args) => return job::run(*args).await.map(exit::from_child_exit),
            Command::Find(args) => return find::run(*args).await,
            Command::DataxHook(args) => job::report_hook_run(*args).await,
            Command::Lag(args) => lag::run(*args).await,
            Command::Group(action) => group::run(*action).await,
            Command::Serve(args) => serve::run(args).await,
            Command::Outbox(action) => outbox::run(action).await,
            Command::Route(action) => pipelines::run(mqwarden_relay::PipelineKind::Route, action).await,
            Command::Send(args) => send::run(*args).await,
            Command::Dead(args) => dead::run(*args).await,
            Command::Filter(action) => filter::run(action).await,
            Command::Tail(args) => tail::run(*args).await,
            Command::ScriptHost => unreachable!("the script host runs before the runtime is built"),
            Command::Check(args) => check::run(args).await,
            Command::Notify(args) => notify::run(args).await,
            Command::Silence(args) => silence::run(args).await,
            Command::SignInLink(args) => host::print_sign_in_link(args).await,
            Command::Import(source) => import::run(source).await,
            Command::Store(action) => store::run(action).await,
            Command::Completions { shell } => print_completions(shell),
        }
        .map(|()| ExitCode::SUCCESS)
    });
    // A blocked DNS lookup would otherwise keep the process alive past its deadline.
    runtime.shutdown_background();
    result.unwrap_or_else(exit::report_error)
}
