//! `mqwarden job`, and the command that the DataX hook runs.

use std::{io::Read, time::Duration};

use anyhow::Result;
use mqwarden_agent::job::{self, JobOptions, Reporter};
use mqwarden_api::hook::HookReport;
use mqwarden_config::{Config, parse};
use mqwarden_core::{
    restart::Exit,
    rules::{Classification, Labels},
};
use mqwarden_i18n::Language;

use crate::options::{self, ConfigFile, ReportingArgs, WrapperArgs};

#[derive(clap::Args)]
pub struct Args {
    /// Stop the job after this long
    #[arg(long, value_name = "DURATION", value_parser = parse::parse_interval)]
    timeout: Option<Duration>,
    /// Report the job as stalled when its row count has not changed for this long
    #[arg(long, value_name = "DURATION", value_parser = parse::parse_interval, default_value = "30m")]
    stall_after: Duration,
    /// Also stop the job when it has stalled
    #[arg(long)]
    stop_stalled: bool,
    /// The time between SIGTERM and SIGKILL
    #[arg(long, value_name = "DURATION", value_parser = parse::parse_duration, default_value = "30s")]
    stop_timeout: Duration,
    /// Refuse to start while a run of the same name has not ended
    #[arg(long)]
    no_overlap: bool,
    /// Include this many of the last output lines in the report of a run that did not succeed
    #[arg(long, value_name = "LINES", default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=30))]
    send_output: u8,
    #[command(flatten)]
    notify_args: NotifyArgs,
    #[command(flatten)]
    wrapping: WrapperArgs,
}

#[derive(clap::Args)]
pub struct NotifyArgs {
    #[command(flatten)]
    file: ConfigFile,
    /// The language of notifications: en or zh-CN [default: the config's, or that of the job file's title]
    #[arg(long, env = "MQWARDEN_LANGUAGE")]
    language: Option<Language>,
    /// The severity of the job's incidents: critical, warning or info [default: the config's, or by the outcome]
    #[arg(long, value_name = "LEVEL")]
    severity: Option<String>,
    /// A label of the job's notifications, which overrides the config's; may be repeated
    #[arg(long = "label", value_name = "NAME=VALUE")]
    labels: Vec<String>,
}

impl NotifyArgs {
    fn parse_labels(&self) -> Result<Labels> {
        let pairs = self.labels.iter().map(|text| parse::parse_pair(text)).collect::<Result<Vec<_>, _>>()?;
        parse::build_labels(pairs).map_err(anyhow::Error::msg)
    }

    /// These flags are not parsed by clap, because an error in them must not prevent the job from running.
    fn parse_classification(&self) -> Classification {
        let severity = self.severity.as_deref().map(parse::parse_severity).transpose();
        Classification {
            severity: unwrap_or_warn("--severity", severity.map_err(Into::into)),
            labels: unwrap_or_warn("--label", self.parse_labels()),
        }
    }
}

#[derive(clap::Args)]
pub struct HookArgs {
    #[command(flatten)]
    notify_args: NotifyArgs,
    #[command(flatten)]
    reporting: ReportingArgs,
}

/// Logs an error in the reporting settings and returns the default, because the job must run regardless.
fn unwrap_or_warn<T: Default>(description: &str, result: Result<T>) -> T {
    result.unwrap_or_else(|error| {
        format!("{error:#}").lines().for_each(|line| tracing::warn!("{line}"));
        tracing::warn!("continuing without {description}");
        T::default()
    })
}

fn build_reporter(name: String, notify_args: &NotifyArgs, reporting: &ReportingArgs) -> Reporter {
    let mut config: Config =
        unwrap_or_warn("the config", notify_args.file.load_or_default(|key| reporting.requires_key(key)));
    if let Some(language) = notify_args.language {
        config.language = language;
        config.is_language_set = true;
    }
    let notify = unwrap_or_warn("--notify", reporting.validate_channels(&config));
    let server = unwrap_or_warn("the server", reporting.build_client());
    // A server escalates by its own config.
    if server.is_none() {
        options::log_unavailable_escalations(&config, config.jobs.get(name.as_str()).map(|job| &job.rule));
    }
    Reporter::new(name, config, notify, server, reporting.state.resolve())
        .with_classification(notify_args.parse_classification())
}

pub async fn run(args: Args) -> Result<Exit> {
    let WrapperArgs { name, reporting, command } = args.wrapping;
    reporting.logging.start_with_target();
    let files = job::read_job_files(&command);
    let title = files.robot_config.as_ref().and_then(|robot| robot.title.clone());
    let name =
        name.unwrap_or_else(|| parse::sanitize_name(&title.unwrap_or_else(|| options::guess_command_name(&command))));
    let mut reporter = build_reporter(name, &args.notify_args, &reporting);
    reporter.adopt_robot(files.robot_config);
    let Args { timeout, stall_after, stop_stalled, stop_timeout, no_overlap, .. } = args;
    let secrets = files.secrets;
    let send_output = args.send_output.into();
    job::run(
        JobOptions {
            command,
            secrets,
            timeout,
            stall_after,
            stop_stalled,
            stop_timeout,
            no_overlap,
            output_line_count: send_output,
        },
        reporter,
    )
    .await
}

pub async fn report_hook_run(args: HookArgs) -> Result<()> {
    args.reporting.logging.start_with_target();
    let mut hook_report: HookReport = serde_json::from_reader(std::io::stdin().take(1 << 20))?;
    hook_report.discard_garbled_title();
    let run = hook_report.to_run();
    let mut reporter = build_reporter(run.job.clone(), &args.notify_args, &args.reporting);
    reporter.adopt_robot(hook_report.robot);
    reporter.report_final_run(run).await;
    Ok(())
}
