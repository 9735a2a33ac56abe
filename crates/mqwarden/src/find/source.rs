//! Produces the pages of a search, through a server or directly from the broker and the databases.

use std::time::Duration;

use anyhow::Result;
use jiff::{Timestamp, tz::TimeZone};
use mqwarden_api::{
    client::Client,
    find::{FindPage, FindRequest},
};
use mqwarden_core::access::Grant;
use mqwarden_i18n::Language;
use mqwarden_recovery::find::SearchQuery;
use mqwarden_relay::open_pipelines;
use mqwarden_server::services::find::{SearchSession, SearchSources};
use mqwarden_store::Location;

use super::Args;
use crate::{
    cluster_backend::{ClusterBackend, DirectCluster},
    tail::parse_time_flag,
};

/// The interval at which a direct search prints its matches and its progress.
const PAGE_DURATION: Duration = Duration::from_millis(250);

pub enum PageSource {
    Server { client: Client, request: Box<FindRequest>, language: Language },
    Direct(Box<SearchSession>),
}

impl PageSource {
    pub async fn open(args: &Args) -> Result<Self> {
        let is_pipeline_key = |key: &str| {
            (key.starts_with("outboxes.") && key.contains(".database"))
                || (key.starts_with("routes.") && key.contains(".to.url"))
        };
        match args.cluster_args.resolve_backend(is_pipeline_key)? {
            ClusterBackend::Server { client, cluster } => {
                let request = FindRequest { cluster, ..build_request(args, None)? };
                Ok(Self::Server { client, request: request.into(), language: args.language })
            }
            ClusterBackend::Direct(direct) => {
                let request = build_request(args, direct.config.time_zone.as_ref())?;
                let query = SearchQuery::parse(&request, Timestamp::now(), &TimeZone::UTC)?;
                let translator = args.language.get_translator();
                let session = SearchSession::open(open_sources(*direct).await?, query, &Grant::ADMIN, translator).await;
                Ok(Self::Direct(session.into()))
            }
        }
    }

    pub async fn fetch_page(&mut self) -> Result<FindPage> {
        match self {
            Self::Direct(session) => Ok(session.fetch_page(PAGE_DURATION).await),
            Self::Server { client, request, language } => {
                let page = client.find_messages(request, language.tag()).await?;
                request.cursor.clone_from(&page.cursor);
                Ok(page)
            }
        }
    }
}

/// Resolves the time flags here, so that a local time does not depend on the server's time zone.
fn build_request(args: &Args, time_zone: Option<&TimeZone>) -> Result<FindRequest> {
    let since = parse_time_flag("--since", args.since.as_deref(), time_zone)?;
    let until = parse_time_flag("--until", args.until.as_deref(), time_zone)?;
    Ok(FindRequest {
        since: since.map(|time| time.to_string()),
        until: until.map(|time| time.to_string()),
        ..args.build_request()
    })
}

/// Opens the store and the pipelines. A search creates no SQLite file unless a pipeline needs one.
async fn open_sources(mut direct: DirectCluster) -> Result<SearchSources> {
    let has_pipelines = !direct.config.outboxes.is_empty() || !direct.config.routes.is_empty();
    if !has_pipelines && matches!(&direct.config.store, Location::Sqlite(path) if !path.exists()) {
        return Ok(SearchSources { cluster: direct.cluster, store: None, pipelines: Vec::new() });
    }
    let store = direct.open_store().await?;
    // An invalid script must not prevent access to the route's messages.
    direct.config.routes.values_mut().for_each(|route| route.filter.script = None);
    let pipelines = open_pipelines(&direct.config, &store).await?.into_values().collect();
    Ok(SearchSources { cluster: direct.cluster, store: Some(store), pipelines })
}
