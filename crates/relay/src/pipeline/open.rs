//! Creates the pipelines that a config defines.

use mqwarden_config::{Config, ConfigErrors, Fingerprint};
use mqwarden_core::Name;
use mqwarden_store::{LeaseName, Store, retry_queue::RetryQueue};

use super::{Definition, Pipeline, PipelineKind, Pipelines};
use crate::{outbox::Outbox, route::Route};

/// Returns the key of the lease and the retry queue of the route `name`.
pub fn format_route_key(name: &str) -> String {
    LeaseName::Route { route: name }.to_string()
}

/// Creates the outboxes and routes of `config`, without connecting to any broker or database.
pub async fn open_pipelines(config: &Config, store: &Store) -> anyhow::Result<Pipelines> {
    open_changed_pipelines(config, store, &Pipelines::new()).await
}

/// Like `open_pipelines`, but reuses each pipeline in `running` whose fingerprint has not changed.
pub async fn open_changed_pipelines(config: &Config, store: &Store, running: &Pipelines) -> anyhow::Result<Pipelines> {
    let find_unchanged = |kind: PipelineKind, name: &Name, fingerprint: Fingerprint| {
        running
            .get(&(kind, name.clone()))
            .filter(|pipeline| !pipeline.is_orphan() && pipeline.fingerprint == fingerprint)
            .cloned()
    };
    let mut pipelines = Pipelines::new();
    for (name, settings) in &config.outboxes {
        let fingerprint = config.get_outbox_fingerprint(name);
        let pipeline = match find_unchanged(PipelineKind::Outbox, name, fingerprint) {
            Some(pipeline) => pipeline,
            None => {
                let outbox = Outbox::new(settings.clone(), store).await?;
                let retry_queue = outbox.table.retry_queue.clone();
                Pipeline::new(PipelineKind::Outbox, name, retry_queue, Definition::Outbox(outbox.into()), fingerprint)
            }
        };
        pipelines.insert((PipelineKind::Outbox, name.clone()), pipeline);
    }
    for (name, settings) in &config.routes {
        let fingerprint = config.get_route_fingerprint(name);
        let pipeline = match find_unchanged(PipelineKind::Route, name, fingerprint) {
            Some(pipeline) => pipeline,
            None => {
                let retry_queue =
                    RetryQueue::new(store.clone(), format_route_key(name), settings.delivery.queue_settings);
                let route = Route::new(name, settings.clone(), config)
                    .await
                    .map_err(|error| ConfigErrors::from_message(format!("routes.{name}.script: {error}")))?;
                Pipeline::new(PipelineKind::Route, name, retry_queue, Definition::Route(route.into()), fingerprint)
            }
        };
        pipelines.insert((PipelineKind::Route, name.clone()), pipeline);
    }
    Ok(pipelines)
}
