//! A route consumes messages from a broker, filters them, and delivers them to a target.

mod loops;
mod pause;
mod predecessors;
mod retry_filter;
mod source;

use std::{collections::BTreeSet, future::ready, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures::FutureExt;
use mqwarden_brokers::{
    Publisher,
    subscribe::{Session, Subscriber},
};
use mqwarden_config::{Config, Target};
use mqwarden_core::{
    delivery::{BatchLimits, DeliveryResult, FailureAttribution, InFlight},
    message::{Header, Message, TAG_HEADER},
    records::StoredFilter,
};
use mqwarden_filter::{FilterError, MessageFilter};
use mqwarden_runtime::{
    delivery::{Destination, run_limited_delivery},
    lease::run_as_leader_with,
    subscription_source::SubscriptionSource,
};
use mqwarden_store::{Lease, Store, retry_queue::Row};
use retry_filter::RouteRetryFilter;
use sha2::{Digest, Sha256};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    drain::run_with_drain_timeout,
    join::join_parts,
    retry_stage::RetryStage,
    sinks::{BrokerSink, DestinationMonitor, EndpointSink, MonitoredSink, check_target, list_durability_warnings},
    stage::Stage,
    state::PipelineState,
};

const RETRY_DELAY: Duration = Duration::from_secs(1);
/// Long enough for a Kafka group's coordinator to move.
const FINAL_COMMIT_TIMEOUT: Duration = Duration::from_secs(12);
/// With `max_rate`, a RabbitMQ route prefetches the messages of this many seconds, so that none stays unacknowledged
/// long enough to be moved to the retry queue.
const RATE_LIMITED_PREFETCH_SECONDS: f64 = 30.0;
const MIN_RATE_LIMITED_PREFETCH: u16 = 4;

pub struct Route {
    pub settings: mqwarden_config::Route,
    client_id: String,
    secret_variables: BTreeSet<String>,
    /// The version of the stored filter, and the complete filter. `None` until the stored filter has been uploaded.
    active_filter: watch::Sender<Option<(i64, Arc<MessageFilter>)>>,
    monitor: DestinationMonitor,
}

enum RouteSink<'a> {
    Broker(BrokerSink<'a>),
    Endpoint(EndpointSink<'a>),
}

impl Destination<Arc<Row>> for RouteSink<'_> {
    fn get_batch_limits(&self) -> BatchLimits {
        match self {
            Self::Broker(broker) => broker.get_batch_limits(),
            Self::Endpoint(endpoint) => endpoint.get_batch_limits(),
        }
    }

    async fn send(&self, batch: &[InFlight<Arc<Row>>]) -> Vec<Option<DeliveryResult>> {
        match self {
            // A broker's future is large. Unless it is boxed, each request to an endpoint allocates and copies its size.
            Self::Broker(broker) => Box::pin(broker.send(batch)).await,
            Self::Endpoint(endpoint) => endpoint.send(batch).await,
        }
    }
}

impl Route {
    /// Fails if the route's script does not load.
    pub async fn new(name: &str, settings: mqwarden_config::Route, config: &Config) -> Result<Self, FilterError> {
        let filter = settings.filter.clone().validate_script().await?;
        // The client ID is stable across restarts, so that RocketMQ returns this client's queue locks immediately.
        let instance_hash = &hex::encode(Sha256::digest(format!("{name} {}", config.listen)))[..8];
        Ok(Self {
            client_id: format!("{}@mqwarden-{instance_hash}", mqwarden_process::get_host_name()),
            secret_variables: config.secret_variables.clone(),
            active_filter: watch::Sender::new(settings.stored_filter.is_none().then(|| (0, filter.into()))),
            monitor: DestinationMonitor::new(FailureAttribution::UnlessAllFail),
            settings,
        })
    }

    /// Returns the version of the stored filter that this instance applies.
    pub fn get_filter_version(&self) -> Option<i64> {
        self.settings.stored_filter.as_ref().and(self.active_filter.borrow().as_ref()).map(|(version, _)| *version)
    }

    /// Switches to `stored_filter` if the route refers to it and its version is newer.
    pub fn apply_stored_filter(&self, stored_filter: &StoredFilter) {
        if self.settings.stored_filter.as_ref() == Some(&stored_filter.name)
            && self.get_filter_version() < Some(stored_filter.version)
            && let Ok(updated_filter) =
                self.settings.filter.clone().with_source(stored_filter.kind, &stored_filter.source)
        {
            self.active_filter.send_replace(Some((stored_filter.version, updated_filter.into())));
        }
    }

    /// Applies the active version of the route's stored filter, if it has one.
    pub(crate) async fn load_stored_filter(&self, store: &Store) -> mqwarden_store::Result<()> {
        if let Some(name) = &self.settings.stored_filter
            && let Some(stored_filter) = store.list_filter_versions(name, 0, 1).await?.first()
        {
            self.apply_stored_filter(stored_filter);
        }
        Ok(())
    }

    fn get_filter(&self) -> Result<Arc<MessageFilter>> {
        let describe_missing = || {
            format!(
                "the route waits for the stored filter {0}; upload it with `mqwarden filter put {0}`",
                self.settings.stored_filter.as_deref().unwrap_or_default()
            )
        };
        self.active_filter.borrow().as_ref().map(|(_, filter)| filter.clone()).with_context(describe_missing)
    }

    /// For a broker target, sets the topic and routing key of `message`, and removes headers that the broker reserves.
    fn apply_target(&self, message: &mut Message) {
        let Target::Topic { cluster, topic, routing_key } = &self.settings.target else { return };
        message.topic.clone_from(topic);
        message.headers.retain(|header| !Publisher::is_reserved_header(&cluster.settings.broker, &header.name));
        if routing_key.is_some() && message.tag != *routing_key {
            let original_tag = std::mem::replace(&mut message.tag, routing_key.clone());
            if message.headers.iter().all(|header| header.name != TAG_HEADER) {
                message.headers.extend(original_tag.map(|tag| Header::new(TAG_HEADER, tag)));
            }
        }
    }

    fn build_sink<'a>(&'a self, pipeline: &'a PipelineState, stage: Stage) -> Result<MonitoredSink<'a, RouteSink<'a>>> {
        let sink = match &self.settings.target {
            Target::Topic { cluster, .. } => {
                let validate_row = |row: &Row| Publisher::find_validation_error(&cluster.settings.broker, &row.message);
                RouteSink::Broker(BrokerSink::new(pipeline, &cluster.settings, stage, validate_row)?)
            }
            _ => {
                RouteSink::Endpoint(EndpointSink::new(pipeline, &self.settings, &self.secret_variables, &self.monitor))
            }
        };
        Ok(MonitoredSink { inner: sink, pipeline, stage, monitor: &self.monitor })
    }

    fn build_subscriber(&self) -> Result<Subscriber> {
        Subscriber::new(
            &self.settings.cluster.settings,
            &self.settings.subscription,
            &self.client_id,
            self.settings.filter.tags.as_slice(),
        )
    }

    /// Runs both stages until `stop` is cancelled. They start only once the route's predecessors are known.
    pub(crate) async fn run(&self, pipeline: &PipelineState, stop: &CancellationToken) {
        let source = self.settings.describe_source();
        if stop.run_until_cancelled(predecessors::register_source(pipeline, &source)).await.is_none() {
            return;
        }
        let monitor = futures::future::join(predecessors::track_predecessors(pipeline), self.monitor.run(pipeline));
        let monitor = async {
            stop.run_until_cancelled(monitor).await;
        };
        let store = &pipeline.retry_queue.store;
        let primary_stage = async {
            while !stop.is_cancelled() {
                if let Err(error) = self.run_primary_stage(pipeline, stop).await {
                    pipeline.report_source_result(Stage::Primary, Some(error));
                    stop.run_until_cancelled(sleep(RETRY_DELAY)).await;
                }
            }
        };
        let clear_retry_errors = || {
            pipeline.stage_errors[Stage::Retry].clear();
            ready(Ok(()))
        };
        let deliver_retries = |lease: Lease| {
            run_with_drain_timeout(stop, async move {
                let result = self.run_retry_stage(pipeline, &lease, stop).await;
                pipeline.report_source_result(Stage::Retry, result.err());
            })
        };
        let retry_stage =
            run_as_leader_with(store, &pipeline.retry_queue.pipeline_key, stop, clear_retry_errors, deliver_retries);
        join_parts([monitor.boxed(), primary_stage.boxed(), retry_stage.boxed()]).await;
    }

    async fn run_retry_stage(&self, pipeline: &PipelineState, lease: &Lease, stop: &CancellationToken) -> Result<()> {
        pipeline.load_partition_layouts().await?;
        let sink = self.build_sink(pipeline, Stage::Retry)?;
        let retry_filter = RouteRetryFilter::new(self, pipeline);
        RetryStage::new(pipeline, lease, &retry_filter)
            .deliver_retries(&sink, self.settings.delivery.policy, stop)
            .await;
        Ok(())
    }

    /// Runs consumer sessions until `stop` is cancelled. Returns an error only if the setup before the first one fails.
    async fn run_primary_stage(&self, pipeline: &PipelineState, stop: &CancellationToken) -> Result<()> {
        let mut subscriber = self.build_subscriber()?;
        if let (Subscriber::RabbitMq(member), Some(max_rate)) = (&mut subscriber, self.settings.max_rate) {
            member.limit_prefetch(((max_rate * RATE_LIMITED_PREFETCH_SECONDS) as u16).max(MIN_RATE_LIMITED_PREFETCH));
        }
        let sink = self.build_sink(pipeline, Stage::Primary)?;
        stop.run_until_cancelled(self.prepare_subscription(pipeline, &mut subscriber)).await.transpose()?;
        loop {
            let Some(join_result) = stop.run_until_cancelled(subscriber.join()).await else { return Ok(()) };
            let is_standby = matches!(join_result, Ok(None));
            let error = match join_result {
                Ok(Some(session)) => {
                    pipeline.report_source_result(Stage::Primary, None);
                    let result = self.run_session(pipeline, &mut subscriber, &session, &sink, stop).await;
                    let counts_redeliveries = session.counts_redeliveries();
                    timeout(FINAL_COMMIT_TIMEOUT, subscriber.end_session(session, stop.is_cancelled())).await.ok();
                    if counts_redeliveries {
                        stop.run_until_cancelled(self.wait_until_storable(pipeline)).await;
                    }
                    result.err()
                }
                Ok(None) => None,
                Err(error) => Some(error),
            };
            let should_delay = is_standby || error.is_some();
            pipeline.report_source_result(Stage::Primary, error);
            if should_delay {
                stop.run_until_cancelled(sleep(RETRY_DELAY)).await;
            }
        }
    }

    /// Prepares the source, and verifies that the stored filter exists.
    async fn prepare_subscription(&self, pipeline: &PipelineState, subscriber: &mut Subscriber) -> Result<()> {
        self.prepare_source(pipeline, subscriber).await?;
        self.load_stored_filter(&pipeline.retry_queue.store).await?;
        self.get_filter().map(drop)
    }

    /// Checks the source, and saves its checkpoint.
    async fn prepare_source(&self, pipeline: &PipelineState, subscriber: &mut Subscriber) -> Result<()> {
        let store = &pipeline.retry_queue.store;
        let pipeline_key = &pipeline.retry_queue.pipeline_key;
        pipeline.load_partition_layouts().await?;
        self.check_loop(subscriber).await?;
        let previous = store.load_source_checkpoint(pipeline_key).await?;
        let checkpoint = subscriber.prepare_with_checkpoint(previous.as_deref()).await?;
        if let Some(checkpoint) = checkpoint.filter(|checkpoint| Some(checkpoint) != previous.as_ref()) {
            store.save_source_checkpoint(pipeline_key, &checkpoint).await?;
        }
        Ok(())
    }

    async fn check_loop(&self, subscriber: &mut Subscriber) -> Result<()> {
        let Some((exchange, key)) = self.settings.get_same_cluster_target() else { return Ok(()) };
        subscriber.check_loop(exchange, key).await
    }

    /// Waits until the retry queue is reachable and has capacity. Each new session increments the delivery count of
    /// every prefetched message, so a session must not start while those messages could not be stored.
    async fn wait_until_storable(&self, pipeline: &PipelineState) {
        loop {
            sleep(RETRY_DELAY).await;
            if pipeline.get_status().counts.is_some() && pipeline.stored_count.get() < self.settings.max_parked {
                return;
            }
        }
    }

    async fn run_session(
        &self,
        pipeline: &PipelineState,
        subscriber: &mut Subscriber,
        session: &Session,
        sink: &MonitoredSink<'_, RouteSink<'_>>,
        stop: &CancellationToken,
    ) -> Result<()> {
        let signals =
            source::SessionSignals { stop: stop.clone(), end: stop.child_token(), failure: CancellationToken::new() };
        let drained = CancellationToken::new();
        let mut result = Ok(());
        // Heartbeats continue through the drain, so that the broker does not reassign messages that are still in
        // flight.
        let keep_alive = async {
            result = drained.run_until_cancelled(subscriber.keep_alive(session)).await.unwrap_or(Ok(()));
            if result.is_err() {
                signals.failure.cancel();
            }
            signals.end.cancel();
        };
        let deliver = async {
            let subscription = source::BrokerSource::new(self, pipeline, session, &signals);
            let source = SubscriptionSource::new(subscription, self.settings.max_parked);
            let policy = self.settings.delivery.policy;
            let delivery =
                run_limited_delivery(&source, sink, policy, pipeline.rate_limit.as_ref(), signals.end.cancelled());
            run_with_drain_timeout(&signals.end, delivery).await;
            drained.cancel();
        };
        join_parts([keep_alive.boxed(), deliver.boxed()]).await;
        // Any destination error concerned messages that this instance no longer holds.
        pipeline.stage_errors[Stage::Primary].destination.clear();
        result
    }

    /// Checks the source and the target for `check --connect`. Returns a summary and the warnings.
    pub(crate) async fn inspect(&self) -> Result<(String, Vec<String>)> {
        let mut subscriber = self.build_subscriber()?;
        let mut warnings = subscriber.check_subscription().await?;
        self.check_loop(&mut subscriber).await?;
        match &self.settings.target {
            Target::Topic { cluster, topic, routing_key } => {
                if let Some(queue) = routing_key.clone().filter(|_| topic.is_empty()) {
                    let feed = mqwarden_brokers::subscribe::Subscription::from_queue_name(&queue);
                    Subscriber::new(&cluster.settings, &feed, "", &[])?.check_subscription().await?;
                }
                warnings.extend(list_durability_warnings(&cluster.settings, &[topic]).await?);
            }
            other => warnings.extend(check_target(other, self.settings.timeout).await?),
        }
        Ok(("the source and the target exist".into(), warnings))
    }
}
