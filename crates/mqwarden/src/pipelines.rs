//! `list`, `pause` and `resume` of `mqwarden route` and `mqwarden outbox`.

use std::sync::Arc;

use anyhow::Result;
use mqwarden_api::pipelines::{PauseRequest, PauseState, PipelineView, RouteView};
use mqwarden_config::Config;
use mqwarden_core::version::ExpectedVersion;
use mqwarden_i18n::{Language, format_number, sanitize_text};
use mqwarden_relay::{Pipeline, PipelineKind, Pipelines, load_orphans, open_pipelines};
use mqwarden_server::{
    auth::AuthorizedReader,
    services::pipelines::{PauseChange, save_pause_change},
};
use mqwarden_store::Store;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    backend::{Backend, BackendArgs, find_omitted_route},
    dead::OutputFlag,
    exit::UsageError,
};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Print the state and the message counts of each
    List {
        #[command(flatten)]
        backend: BackendArgs,
        #[command(flatten)]
        output: OutputFlag,
    },
    /// Stop delivery on every instance until `resume`. Messages wait at their source
    Pause(PauseArgs),
    /// Continue delivery after `pause`
    Resume(PauseArgs),
}

#[derive(clap::Args)]
pub struct PauseArgs {
    /// The name in the config
    name: String,
    /// Recorded in the audit log. The reason for a pause is shown to every viewer
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    #[command(flatten)]
    backend: BackendArgs,
    #[command(flatten)]
    output: OutputFlag,
}

pub async fn run(kind: PipelineKind, action: Action) -> Result<()> {
    match action {
        Action::List { backend, output } if kind == PipelineKind::Route => {
            let routes: Vec<RouteView> = list_views(kind, &backend, Pipeline::build_route_view).await?;
            let rows = routes.iter().map(|route| (&route.pipeline, route.rate_limited));
            print_list(&output, &routes, rows.collect())
        }
        Action::List { backend, output } => {
            let outboxes = list_views(kind, &backend, Pipeline::build_view).await?;
            print_list(&output, &outboxes, outboxes.iter().map(|outbox| (outbox, false)).collect())
        }
        Action::Pause(args) => set_paused(kind, args, true).await,
        Action::Resume(args) => set_paused(kind, args, false).await,
    }
}

async fn list_views<T: DeserializeOwned>(
    kind: PipelineKind,
    backend: &BackendArgs,
    build_view: fn(&Pipeline) -> T,
) -> Result<Vec<T>> {
    if let Some(client) = backend.build_client()? {
        return Ok(client.list_pipelines(kind.to_subject().as_str()).await?);
    }
    let is_key_required = |key: &str| match kind {
        PipelineKind::Outbox => key.starts_with("outboxes."),
        PipelineKind::Route => find_omitted_route(key).is_some(),
    };
    let (mut config, store) = backend.open_store(is_key_required).await?;
    config.routes.values_mut().for_each(|route| route.filter.script = None);
    let mut pipelines = open_pipelines(&config, &store).await?;
    load_orphans(&mut pipelines, &store).await?;
    let pauses = store.list_pauses().await?;
    let selected: Vec<Arc<Pipeline>> = pipelines.into_values().filter(|pipeline| pipeline.kind == kind).collect();
    selected.iter().for_each(|pipeline| pipeline.apply_pauses(&pauses));
    futures::future::join_all(selected.iter().map(|pipeline| pipeline.load_status())).await;
    Ok(selected.iter().map(|pipeline| build_view(pipeline)).collect())
}

fn describe_pause(state: &PauseState) -> Option<String> {
    let reason = state.pause_reason.as_deref().unwrap_or_default();
    Some(Language::English.get_translator().format_pause(state.paused_by.as_deref()?, reason))
}

/// Each of `rows` is a pipeline and whether it is rate-limited.
fn print_list(output: &OutputFlag, items: &impl Serialize, rows: Vec<(&PipelineView, bool)>) -> Result<()> {
    let mut table = crate::lag::create_table(["NAME", "STATE", "DELIVERED", "WAITING", "DEAD", "DETAIL"]);
    for (view, is_rate_limited) in rows {
        let state = match view {
            _ if view.orphaned => "orphaned",
            _ if view.pause.paused => "paused",
            _ if view.error.is_some() => "failing",
            _ if is_rate_limited => "rate-limited",
            _ => "enabled",
        };
        let format_count = |count: Option<u64>| count.map_or("-".to_owned(), format_number);
        let detail = view.error.as_deref().map(sanitize_text).or_else(|| describe_pause(&view.pause));
        table.add_row([
            sanitize_text(&view.name),
            state.to_owned(),
            format_number(view.delivered),
            format_count(view.waiting),
            format_count(view.dead),
            detail.unwrap_or_default(),
        ]);
    }
    output.print_result(items, &table.trim_fmt())
}

async fn set_paused(kind: PipelineKind, args: PauseArgs, is_paused: bool) -> Result<()> {
    let PauseArgs { name, reason, backend, output } = args;
    let request = PauseRequest { reason: reason.unwrap_or_default() };
    let state = match backend.connect(&name).await? {
        Backend::Server(client) => client.set_paused(kind.to_subject().as_str(), &name, is_paused, &request).await?,
        Backend::Database(pipeline, _) if pipeline.kind != kind => {
            return Err(UsageError(format!(
                "{name} is not among the {}; use `mqwarden {}`",
                kind.to_subject().as_str(),
                pipeline.kind
            ))
            .into());
        }
        Backend::Database(pipeline, store) => {
            let change = PauseChange { is_paused, reason: &request.reason, expected_version: ExpectedVersion::ANY };
            save_pause_change(&store, &AuthorizedReader::from_shell_user(), &pipeline, change).await?
        }
    };
    let summary = if state.paused { "is paused; deliveries in flight will finish" } else { "is resumed" };
    output.print_result(&state, &format!("{kind} {name} {summary}"))
}

/// Returns a warning for each of `pipelines` that is paused. It writes nothing, and finds none in a store that it
/// cannot read.
pub async fn list_pause_warnings(config: &Config, pipelines: &Pipelines) -> Vec<String> {
    let Ok(store) = Store::connect_external(&config.store).await else { return Vec::new() };
    let pauses = store.list_pauses().await.unwrap_or_default();
    let translator = Language::English.get_translator();
    let warnings = pipelines.values().filter_map(|pipeline| {
        let pause = pauses.find_pause(&pipeline.get_pause_target()?)?;
        let description = translator.format_pause(&pause.actor, &pause.reason);
        Some(format!(
            "{}: {description}; run `mqwarden {} resume {}`",
            pipeline.format_label(),
            pipeline.kind,
            pipeline.name
        ))
    });
    warnings.collect()
}
