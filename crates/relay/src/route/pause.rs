//! A route's source while the route is paused or rate-limited.

use std::{future::pending, time::Duration};

use anyhow::Result;
use mqwarden_brokers::topics::qualify_name;
use mqwarden_core::{Name, snapshot::BrokerKind};
use mqwarden_runtime::error_log::DeduplicatedErrorLog;
use tokio::time::sleep;

use super::{Route, predecessors};
use crate::{stage::Stage, state::PipelineState};

/// Kafka deletes the commits of a group that has had no member for `offsets.retention.minutes`, by default seven days.
const REJOIN_INTERVAL: Duration = Duration::from_secs(3600);

impl Route {
    /// Identifies the group or the queues that the route reads, whatever its name and its topics.
    pub(crate) fn format_consumer_id(&self) -> String {
        let subscription = &self.settings.subscription;
        let consumer = subscription.group().map_or_else(|| subscription.selector().to_string(), str::to_owned);
        format!("{} {consumer}", self.settings.describe_source().addresses.join(","))
    }

    /// Returns the names under which a scan reports the route's group or queues. Wildcards select from `known_names`.
    pub fn list_group_names<'a>(&self, known_names: impl Iterator<Item = &'a Name>) -> Vec<Name> {
        if let Some(group) = self.settings.subscription.group() {
            return vec![group.into()];
        }
        let cluster_settings = &self.settings.cluster.settings;
        let selector = self.settings.subscription.selector();
        let mut names = Vec::from_iter(selector.iter_names().map(|queue| qualify_name(cluster_settings, queue)));
        if selector.has_wildcard() {
            names.extend(known_names.filter(|name| self.settings.reads_queue(name)).cloned());
        }
        names
    }

    /// Preserves the route's position while it is paused. Never returns.
    pub(crate) async fn maintain_paused_source(&self, pipeline: &PipelineState) {
        predecessors::register_source(pipeline, &self.settings.describe_source()).await;
        pipeline.report_source_result(Stage::Primary, None);
        if self.settings.cluster.settings.kind() != BrokerKind::Kafka {
            return pending().await;
        }
        let error_log = DeduplicatedErrorLog::default();
        loop {
            sleep(REJOIN_INTERVAL).await;
            let error = Box::pin(self.rejoin_group(pipeline)).await.err().map(|error| format!("{error:#}"));
            error_log.record_result("keeping the commits of the paused route from expiring", error);
        }
    }

    /// Joins the group and leaves it, without acknowledging any message.
    async fn rejoin_group(&self, pipeline: &PipelineState) -> Result<()> {
        let mut subscriber = self.build_subscriber()?;
        self.prepare_source(pipeline, &mut subscriber).await?;
        subscriber.renew_commits().await
    }
}
