//! Polls what other processes can change about the pipelines: pauses, stored filters and the sources of routes. Each
//! takes one query, however many pipelines there are.

use std::{collections::BTreeMap, sync::atomic::Ordering::Relaxed, time::Duration};

use mqwarden_config::{Cluster, is_same_cluster};
use mqwarden_core::{Name, snapshot::Condition};
use mqwarden_runtime::error_log::DeduplicatedErrorLog;
use mqwarden_store::Result;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::PipelineRegistry;
use crate::PipelineKind;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const SOURCE_POLL_INTERVAL: Duration = Duration::from_secs(30);

impl PipelineRegistry {
    /// Runs until `stop` is cancelled.
    pub async fn poll_shared_state(&self, stop: &CancellationToken) {
        let format_error = |result: Result<()>| result.err().map(|error| error.to_string());
        let poll_settings = async {
            let pause_errors = DeduplicatedErrorLog::default();
            let filter_errors = DeduplicatedErrorLog::default();
            loop {
                let result = self.poll_pauses().await;
                pause_errors.record_result("reading the pauses of outboxes and routes", format_error(result));
                let result = self.refresh_filters().await;
                filter_errors.record_result("reading the stored filters of routes", format_error(result));
                sleep(POLL_INTERVAL).await;
            }
        };
        let poll_sources = async {
            let error_log = DeduplicatedErrorLog::default();
            loop {
                sleep(SOURCE_POLL_INTERVAL).await;
                let result = self.detect_shared_sources().await;
                error_log.record_result("reading the sources of routes", format_error(result));
            }
        };
        stop.run_until_cancelled(futures::future::join(poll_settings, poll_sources)).await;
    }

    /// Reads the stored pauses, and pauses or resumes each pipeline accordingly.
    pub async fn refresh_pauses(&self) -> Result<()> {
        let _guard = self.pause_refresh_lock.lock().await;
        let stored_pauses = self.store.list_pauses().await?;
        let pipelines = self.pipelines.lock();
        let mut pauses = self.pauses.lock();
        if *pauses != stored_pauses {
            pipelines.values().for_each(|pipeline| pipeline.apply_pauses(&stored_pauses));
            *pauses = stored_pauses;
        }
        Ok(())
    }

    async fn poll_pauses(&self) -> Result<()> {
        let mut update_result = Ok(());
        // Once for each config, because instances with different configs would otherwise undo each other's update.
        if self.has_new_config.swap(false, Relaxed) {
            let targets =
                Vec::from_iter(self.pipelines.lock().values().filter_map(|pipeline| pipeline.get_pause_target()));
            update_result = self.store.update_pause_targets(&targets).await;
            self.has_new_config.fetch_or(update_result.is_err(), Relaxed);
        }
        self.refresh_pauses().await.and(update_result)
    }

    async fn refresh_filters(&self) -> Result<()> {
        let mut pipelines = self.list_pipelines(PipelineKind::Route);
        pipelines.retain(|pipeline| pipeline.as_route().is_some_and(|route| route.settings.stored_filter.is_some()));
        if pipelines.is_empty() {
            return Ok(());
        }
        let versions = self.store.list_active_filter_versions().await?;
        let mut result = Ok(());
        for pipeline in &pipelines {
            let Some(route) = pipeline.as_route() else { continue };
            let active_version = route.settings.stored_filter.as_ref().and_then(|name| versions.get(name)).copied();
            if route.get_filter_version() < active_version {
                let load_result = route.load_stored_filter(&self.store).await;
                result = result.and(load_result);
            }
        }
        result
    }

    async fn detect_shared_sources(&self) -> Result<()> {
        let routes = self.list_pipelines(PipelineKind::Route);
        if routes.is_empty() {
            return Ok(());
        }
        let pipeline_keys = self.store.list_routes_with_shared_source().await?;
        for route in routes.iter().filter(|route| pipeline_keys.contains(route.get_key())) {
            route.state.shared_source_found.notify_one();
        }
        Ok(())
    }

    /// Returns, by name, the groups of `cluster` that a paused or rate-limited route reads. `known_names` are the
    /// groups of the previous scan.
    pub fn list_route_conditions<'a>(
        &self,
        cluster: &Cluster,
        known_names: impl Iterator<Item = &'a Name> + Clone,
    ) -> BTreeMap<Name, Condition> {
        let mut conditions = BTreeMap::new();
        for pipeline in self.list_pipelines(PipelineKind::Route) {
            if let Some(route) = pipeline.as_route()
                && let Some(condition) = pipeline.get_status().get_source_condition()
                && is_same_cluster(&route.settings.cluster, cluster)
            {
                let names = route.list_group_names(known_names.clone());
                conditions.extend(names.into_iter().map(|name| (name, condition.clone())));
            }
        }
        conditions
    }
}
