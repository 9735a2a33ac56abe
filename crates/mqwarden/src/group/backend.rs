//! Runs each operation of `mqwarden group` through a server's API, or directly on the broker.

use anyhow::Result;
use jiff::tz::TimeZone;
use mqwarden_agent::supervise::LocalSupervisors;
use mqwarden_api::{
    groups::GroupQuery,
    skips::{PeekQuery, PeekResult, RewindPlan, RewindRequest, SkipOutcome, SkipPlan, SkipRequest, SkipResult},
};
use mqwarden_recovery::skip::{GroupRecovery, build_skip_notice};
use mqwarden_server::{auth::AuthorizedReader, services::recovery::RecoveryService};

use crate::{
    cluster_backend::{ClusterArgs, ClusterBackend, DirectCluster},
    tail::parse_time_flag,
};

pub struct GroupBackend {
    backend: ClusterBackend,
    group: GroupQuery,
}

/// A direct command is authorized by its `--execute`, so the cluster's `allow_writes` does not apply.
async fn open_service(direct: &DirectCluster) -> Result<RecoveryService> {
    let mut config = direct.config.clone();
    config.clusters.values_mut().for_each(|cluster| cluster.allow_writes = true);
    Ok(RecoveryService::new(direct.open_store().await?, config.into()))
}

impl GroupBackend {
    /// Opens no connection. Only a write opens the store.
    pub fn new(args: &ClusterArgs, group: &str) -> Result<Self> {
        let backend = args.resolve_backend(|_| false)?;
        let cluster = match &backend {
            ClusterBackend::Server { cluster, .. } => cluster.clone(),
            ClusterBackend::Direct(direct) => direct.cluster.name.to_string(),
        };
        Ok(Self { backend, group: GroupQuery { cluster, name: group.to_owned() } })
    }

    /// Returns `text` as an RFC 3339 time, so that it does not depend on the time zone of a server.
    pub fn resolve_time(&self, text: &str) -> Result<String> {
        let zone = match &self.backend {
            ClusterBackend::Server { .. } => None,
            ClusterBackend::Direct(direct) => direct.config.time_zone.as_ref(),
        };
        Ok(parse_time_flag("--to", Some(text), zone)?.map(|time| format!("{time:.3}")).unwrap_or_default())
    }

    async fn open_group(&self, direct: &DirectCluster) -> Result<GroupRecovery> {
        Ok(GroupRecovery::open(&direct.cluster, &self.group.name).await?)
    }

    pub async fn peek_messages(&self, query: &PeekQuery) -> Result<PeekResult> {
        Ok(match &self.backend {
            ClusterBackend::Server { client, .. } => client.peek_messages(&self.group, query).await?,
            ClusterBackend::Direct(direct) => {
                self.open_group(direct).await?.peek_messages(query.topic.as_deref(), query.partition.as_deref()).await?
            }
        })
    }

    pub async fn preview_skip(&self, request: &SkipRequest) -> Result<SkipPlan> {
        Ok(match &self.backend {
            ClusterBackend::Server { client, .. } => client.preview_skip(&self.group, request).await?,
            ClusterBackend::Direct(direct) => self.open_group(direct).await?.plan_skip(request).await?,
        })
    }

    pub async fn skip_message(&self, request: SkipRequest) -> Result<SkipResult> {
        Ok(match &self.backend {
            ClusterBackend::Server { client, .. } => client.skip_message(&self.group, &request).await?,
            ClusterBackend::Direct(direct) => {
                let reader = AuthorizedReader::from_shell_user();
                let supervisors = LocalSupervisors::load(&direct.state_directory, &self.group.name);
                let mut result = open_service(direct).await?.skip_message(&reader, &self.group, request).await?;
                // A supervisor that the store has reached must not be restarted twice.
                if result.outcome == SkipOutcome::Skipped && result.restarts.is_empty() {
                    match supervisors.send_notice(&build_skip_notice(&self.group.name, &result, &reader.name)) {
                        Ok(requested) => result.restarts = requested,
                        Err(error) => eprintln!("requesting the restart through the state directory failed: {error}"),
                    }
                }
                result
            }
        })
    }

    pub async fn preview_rewind(&self, request: &RewindRequest) -> Result<RewindPlan> {
        Ok(match &self.backend {
            ClusterBackend::Server { client, .. } => client.preview_rewind(&self.group, request).await?,
            ClusterBackend::Direct(direct) => {
                self.open_group(direct).await?.plan_rewind(request, &TimeZone::UTC).await?
            }
        })
    }

    pub async fn rewind_group(&self, request: RewindRequest) -> Result<RewindPlan> {
        Ok(match &self.backend {
            ClusterBackend::Server { client, .. } => client.rewind_group(&self.group, &request).await?,
            ClusterBackend::Direct(direct) => {
                let reader = AuthorizedReader::from_shell_user();
                open_service(direct).await?.rewind_group(&reader, &self.group, request).await?
            }
        })
    }
}
