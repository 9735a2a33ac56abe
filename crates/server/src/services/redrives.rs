//! Lists, retries and drops the dead letters of a cluster's groups, dead-letter topics and dead-letter queues.

use std::sync::Arc;

use mqwarden_api::{
    ServiceError,
    paging::PageQuery,
    redrives::{BrokerDeadLetter, DeadLetterListing, ListingQuery, Redrive, RedrivePlan, RedriveRequest},
};
use mqwarden_core::{access::Role, report::ClusterReport};
use mqwarden_recovery::redrive::{MAX_LISTED_REDRIVES, Redriver, Visibility};
use mqwarden_store::{RedriveFilter, Store};

use crate::{
    auth::AuthorizedReader,
    state::{ConfigHandle, ReportCache},
};

pub struct RedriveService {
    store: Store,
    config: ConfigHandle,
    reports: ReportCache,
}

impl RedriveService {
    pub(crate) fn new(store: Store, config: ConfigHandle, reports: ReportCache) -> Self {
        Self { store, config, reports }
    }

    fn create_redriver(&self, cluster: &str) -> Result<Redriver, ServiceError> {
        let cluster = self.config.get().clusters.get(cluster).cloned().ok_or(ServiceError::NotFound("cluster"))?;
        Ok(Redriver { cluster_key: cluster.name.clone(), cluster, store: self.store.clone() })
    }

    fn get_report(&self, cluster: &str) -> Result<Arc<ClusterReport>, ServiceError> {
        let report = self.reports.get_report(cluster);
        report.ok_or_else(|| ServiceError::Broker(format!("cluster {cluster} has not been scanned yet; retry shortly")))
    }

    /// Returns whether `reader` may read the payloads of the dead letters of `name`, and act on them: an admin, or an
    /// editor whose scope covers `name` or else every group whose dead letters it holds.
    pub fn can_edit_name(&self, reader: &AuthorizedReader, cluster: &str, name: &str) -> bool {
        let is_in_scope = |name: &str| reader.grant.can_act_as(Role::Editor, name);
        is_in_scope(name)
            || self.reports.get_report(cluster).is_some_and(|report| {
                let source = report.dead_letters.sources.iter().find(|source| *source.topic == *name);
                source.is_some_and(|source| {
                    !source.groups.is_empty() && source.groups.iter().all(|group| is_in_scope(group))
                })
            })
    }

    async fn authorize_request(
        &self,
        reader: &AuthorizedReader,
        cluster: &str,
        request: &RedriveRequest,
    ) -> Result<Redriver, ServiceError> {
        reader.authorize(|_| self.can_edit_name(reader, cluster, &request.name))?;
        let redriver = self.create_redriver(cluster)?;
        if let Some(to) = &request.to
            && !reader.grant.is_admin()
        {
            let destination = redriver.qualify_destination(&request.name, to).await?;
            reader.authorize(|grant| grant.can_act_as(Role::Editor, &destination))?;
        }
        if redriver.cluster.allow_writes { Ok(redriver) } else { Err(ServiceError::WritesDisabled(cluster.to_owned())) }
    }

    /// A filter would reveal payloads through its count, so it requires the right to read them.
    pub async fn list_dead_letters(
        &self,
        reader: &AuthorizedReader,
        cluster: &str,
        query: &ListingQuery,
        page: &PageQuery,
    ) -> Result<DeadLetterListing, ServiceError> {
        let can_edit = self.can_edit_name(reader, cluster, &query.name);
        reader.authorize(|_| can_edit || query.filter.is_none())?;
        let redriver = self.create_redriver(cluster)?;
        let visibility =
            Visibility { shows_details: can_edit, can_read_queues: can_edit && redriver.cluster.allow_writes };
        redriver.list_dead_letters(&*self.get_report(cluster)?, query, page, visibility).await
    }

    /// Returns the dead letter with its payload.
    pub async fn get_dead_letter(
        &self,
        reader: &AuthorizedReader,
        cluster: &str,
        name: &str,
        id: &str,
    ) -> Result<BrokerDeadLetter, ServiceError> {
        reader.authorize(|_| self.can_edit_name(reader, cluster, name))?;
        let redriver = self.create_redriver(cluster)?;
        redriver.get_dead_letter(&*self.get_report(cluster)?, name, id, redriver.cluster.allow_writes).await
    }

    pub async fn preview_redrive(
        &self,
        reader: &AuthorizedReader,
        cluster: &str,
        request: RedriveRequest,
    ) -> Result<RedrivePlan, ServiceError> {
        let redriver = self.authorize_request(reader, cluster, &request).await?;
        redriver.preview_redrive(&*self.get_report(cluster)?, request).await
    }

    /// Records a redrive of `plan`, which `RedriveTask` then runs on any instance.
    pub async fn start_redrive(
        &self,
        reader: &AuthorizedReader,
        cluster: &str,
        plan: RedrivePlan,
    ) -> Result<Redrive, ServiceError> {
        let redriver = self.authorize_request(reader, cluster, &plan.request).await?;
        let (redrive, leases) = redriver.start_redrive(&*self.get_report(cluster)?, plan, &reader.name, true).await?;
        leases.release().await;
        Ok(redrive)
    }

    /// Returns the newest redrives, newest first.
    pub async fn list_redrives(&self, reader: &AuthorizedReader, cluster: &str) -> Result<Vec<Redrive>, ServiceError> {
        let redrives = self.create_redriver(cluster)?.list_redrives(RedriveFilter::All, MAX_LISTED_REDRIVES).await?;
        Ok(redrives.into_iter().map(|redrive| self.redact_filter(reader, redrive)).collect())
    }

    pub async fn get_redrive(
        &self,
        reader: &AuthorizedReader,
        cluster: &str,
        id: i64,
    ) -> Result<Redrive, ServiceError> {
        let redrive = self.create_redriver(cluster)?.get_redrive(id).await?;
        Ok(self.redact_filter(reader, redrive))
    }

    /// It needs no `allow_writes`, so that a redrive can be cancelled after that has been withdrawn.
    pub async fn cancel_redrive(
        &self,
        reader: &AuthorizedReader,
        cluster: &str,
        id: i64,
    ) -> Result<Redrive, ServiceError> {
        reader.authorize(|grant| grant.can_edit())?;
        let redriver = self.create_redriver(cluster)?;
        let redrive = redriver.get_redrive(id).await?;
        reader.authorize(|_| self.can_edit_name(reader, cluster, &redrive.plan.request.name))?;
        redriver.cancel_redrive(redrive, &reader.name).await
    }

    /// A filter can quote a payload.
    fn redact_filter(&self, reader: &AuthorizedReader, mut redrive: Redrive) -> Redrive {
        let request = &mut redrive.plan.request;
        if request.filter.is_some() && !self.can_edit_name(reader, &redrive.cluster, &request.name) {
            request.filter = Some("…".into());
        }
        redrive
    }
}
