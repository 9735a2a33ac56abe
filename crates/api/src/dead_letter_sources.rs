//! Everything that holds dead letters, as `GET /api/v1/dead-letter-sources` returns it. An unknown value is `null`.

use jiff::Timestamp;
use mqwarden_core::{Name, dead_letter_source::DeadLetterSource, report::ClusterReport, snapshot::BrokerKind};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{
    client::{Client, Result},
    paging::PageQuery,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default)]
pub struct DeadLetterSourceSearch {
    /// A cluster, `outboxes` or `routes`.
    #[param(required = false)]
    pub cluster: String,
    /// A case-insensitive substring of the name of a source or of one of its groups.
    #[param(required = false)]
    pub q: String,
    /// Also returns the sources that have no pending dead letter.
    #[param(required = false)]
    pub all: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum DeadLetterSourceKind {
    Outbox,
    Route,
    /// The skipped messages of a group.
    Skipped,
    /// A Kafka or RocketMQ dead-letter topic.
    Topic,
    /// A RabbitMQ dead-letter queue.
    Queue,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DeadLetterSourceView {
    pub kind: DeadLetterSourceKind,
    /// A cluster, `outboxes` or `routes`.
    #[schema(value_type = String)]
    pub cluster: Name,
    /// The name that `mqwarden dead` accepts.
    #[schema(value_type = String)]
    pub name: Name,
    /// The dead-letter topic or queue.
    #[schema(value_type = Option<String>)]
    pub topic: Option<Name>,
    /// The groups whose failures it holds.
    #[schema(value_type = Vec<String>)]
    pub groups: Vec<Name>,
    /// The dead letters that were not retried, dropped or consumed.
    pub pending: Option<u64>,
    /// The messages that the topic or the queue retains.
    pub depth: Option<u64>,
    /// The dead letters that have arrived in the topic or the queue within `stall_after`.
    pub recent: Option<u64>,
    #[schema(value_type = Option<String>)]
    pub newest_at: Option<Timestamp>,
    /// Why a count is unknown.
    pub error: Option<String>,
}

/// Why the sources of a cluster may be incomplete.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DeadLetterSourceError {
    #[schema(value_type = String)]
    pub cluster: Name,
    pub error: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DeadLetterSourcePage {
    /// Those with pending dead letters first, and among them the newest first.
    pub items: Vec<DeadLetterSourceView>,
    pub errors: Vec<DeadLetterSourceError>,
    pub next: Option<String>,
}

impl DeadLetterSourceView {
    /// Returns a source in the store.
    pub fn from_stored(kind: DeadLetterSourceKind, cluster: Name, name: Name, pending: Option<u64>) -> Self {
        let groups = Vec::new();
        Self {
            kind,
            cluster,
            name,
            topic: None,
            groups,
            pending,
            depth: None,
            recent: None,
            newest_at: None,
            error: None,
        }
    }

    pub fn from_report(report: &ClusterReport, source: &DeadLetterSource) -> Self {
        let is_queue = report.kind == BrokerKind::RabbitMq;
        Self {
            kind: if is_queue { DeadLetterSourceKind::Queue } else { DeadLetterSourceKind::Topic },
            cluster: report.name.clone(),
            name: source.name.clone(),
            topic: Some(source.topic.clone()),
            groups: source.groups.clone(),
            pending: source.pending_count,
            depth: source.depth,
            recent: source.depth.map(|_| source.recent_count),
            newest_at: source.newest_at,
            error: source.error.clone(),
        }
    }
}

impl Client {
    pub async fn list_dead_letter_sources(
        &self,
        search: &DeadLetterSourceSearch,
        page: &PageQuery,
    ) -> Result<DeadLetterSourcePage> {
        let request = self.build_request(reqwest::Method::GET, "dead-letter-sources");
        self.send_request(request.query(search).query(page)).await
    }
}
