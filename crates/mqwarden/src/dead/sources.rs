//! `mqwarden dead list` without a name: everything that has dead letters, with counts.

use anyhow::{Result, bail};
use mqwarden_api::{
    client::Client,
    dead_letter_sources::{
        DeadLetterSourceError, DeadLetterSourceKind, DeadLetterSourcePage, DeadLetterSourceSearch, DeadLetterSourceView,
    },
    paging::{MAX_PAGE_SIZE, PageQuery},
};
use mqwarden_config::{Cluster, Config};
use mqwarden_core::Name;
use mqwarden_i18n::{format_number, sanitize_text};
use mqwarden_recovery::skip::resolve_cluster_key;
use mqwarden_relay::{PipelineKind, load_orphans, open_pipelines};
use mqwarden_server::{load_ledger, services::dead_letter_sources::build_skipped_view};
use mqwarden_store::Store;

use super::{
    Criteria, OutputFlag,
    broker::scan_cluster,
    output::{format_optional, format_time},
    print_json, print_line,
};
use crate::{
    backend::BackendArgs,
    cluster_backend::{ClusterArgs, ClusterBackend},
    exit::UsageError,
};

pub fn reject_criteria(criteria: &Criteria) -> Result<()> {
    if criteria.filter.is_some() || criteria.cause.is_some() || !criteria.is_dead_state() {
        return Err(UsageError("--filter, --cause and --state need a NAME".into()).into());
    }
    Ok(())
}

fn create_page() -> DeadLetterSourcePage {
    DeadLetterSourcePage { items: Vec::new(), errors: Vec::new(), next: None }
}

pub async fn list_cluster_sources(cluster_args: &ClusterArgs, output: &OutputFlag) -> Result<()> {
    let page = match cluster_args.resolve_backend(|_| false)? {
        ClusterBackend::Server { client, cluster } => fetch_sources(&client, cluster).await?,
        ClusterBackend::Direct(direct) => {
            let mut page = create_page();
            add_cluster_sources(&mut page, &direct.config, &direct.cluster, &direct.open_store().await?).await?;
            page
        }
    };
    print_sources(&page, output)
}

/// Lists the outboxes, the routes and the clusters of a server or a config.
pub async fn list_all_sources(backend_args: &BackendArgs, output: &OutputFlag) -> Result<()> {
    if let Some(client) = backend_args.build_client()? {
        return print_sources(&fetch_sources(&client, String::new()).await?, output);
    }
    let is_key_required =
        |key: &str| ["clusters.", "outboxes.", "routes."].iter().any(|prefix| key.starts_with(prefix));
    let (mut config, store) = backend_args.open_store(is_key_required).await?;
    // An invalid script must not prevent access to the route's dead letters.
    config.routes.values_mut().for_each(|route| route.filter.script = None);
    let mut page = create_page();
    let mut pipelines = open_pipelines(&config, &store).await?;
    load_orphans(&mut pipelines, &store).await?;
    for pipeline in pipelines.values() {
        let kind = match pipeline.kind {
            PipelineKind::Outbox => DeadLetterSourceKind::Outbox,
            PipelineKind::Route => DeadLetterSourceKind::Route,
        };
        let cluster = Name::from(pipeline.kind.to_subject().as_str());
        let count = pipeline.count_dead_letters().await;
        let view =
            DeadLetterSourceView::from_stored(kind, cluster, pipeline.name.clone(), count.as_ref().ok().copied());
        page.items.push(DeadLetterSourceView { error: count.err().map(|error| error.to_string()), ..view });
    }
    for cluster in config.clusters.values() {
        add_cluster_sources(&mut page, &config, cluster, &store).await?;
    }
    page.items.retain(|source| source.pending != Some(0));
    print_sources(&page, output)
}

/// An empty `cluster` selects all.
async fn fetch_sources(client: &Client, cluster: String) -> Result<DeadLetterSourcePage> {
    let search = DeadLetterSourceSearch { cluster, ..DeadLetterSourceSearch::default() };
    let mut all = create_page();
    loop {
        let query = PageQuery { cursor: all.next.take(), limit: Some(MAX_PAGE_SIZE) };
        let page = client.list_dead_letter_sources(&search, &query).await?;
        all.items.extend(page.items);
        all.errors = page.errors;
        all.next = page.next;
        if all.next.is_none() {
            return Ok(all);
        }
    }
}

async fn add_cluster_sources(
    page: &mut DeadLetterSourcePage,
    config: &Config,
    cluster: &Cluster,
    store: &Store,
) -> Result<()> {
    let mut report = scan_cluster(cluster, config.rules.clone()).await;
    let error = report.error.clone().or(report.dead_letters.error.clone());
    page.errors.extend(error.map(|error| DeadLetterSourceError { cluster: cluster.name.clone(), error }));
    report.name = resolve_cluster_key(cluster).await?;
    let ledger = load_ledger(store, &report).await?;
    report.dead_letters.apply_ledger(&ledger);
    page.items.extend(store.summarize_skipped_messages(Some(&report.name)).await?.into_iter().map(build_skipped_view));
    let pending_sources = report.dead_letters.sources.iter().filter(|source| source.pending_count != Some(0));
    page.items.extend(pending_sources.map(|source| DeadLetterSourceView::from_report(&report, source)));
    Ok(())
}

fn print_sources(page: &DeadLetterSourcePage, output: &OutputFlag) -> Result<()> {
    if output.is_json() {
        print_json(page)?;
    } else if !page.items.is_empty() {
        print_line(&format_table(&page.items))?;
    } else if page.errors.is_empty() {
        print_line("no dead letters")?;
    }
    let format_error =
        |error: &DeadLetterSourceError| sanitize_text(&format!("cluster {}: {}", error.cluster, error.error));
    if !page.errors.is_empty() {
        bail!(Vec::from_iter(page.errors.iter().map(format_error)).join("\n"));
    }
    Ok(())
}

fn format_table(sources: &[DeadLetterSourceView]) -> String {
    let mut table = crate::lag::create_table(["CLUSTER", "NAME", "KIND", "PENDING", "TOPIC", "NEWEST", "GROUPS"]);
    for source in sources {
        let format_unknown =
            || sanitize_text(&format!("unknown: {}", source.error.as_deref().unwrap_or("not counted yet")));
        table.add_row([
            sanitize_text(&source.cluster),
            sanitize_text(&source.name),
            <&str>::from(source.kind).to_owned(),
            source.pending.map_or_else(format_unknown, format_number),
            format_optional(source.topic.as_ref()),
            format_time(source.newest_at.map(|time| time.to_string()).as_deref()),
            format_optional(Some(source.groups.join(", ")).filter(|groups| !groups.is_empty())),
        ]);
    }
    table.trim_fmt()
}
