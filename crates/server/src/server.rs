//! Creates the shared state, the tasks and the services of `serve`, and handles reload and shutdown.

use std::{
    fs::File,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, ensure};
use mqwarden_alerting::NotificationQueue;
use mqwarden_config::Config;
use mqwarden_relay::{PipelineRegistry, Pipelines};
use mqwarden_store::{Location, Store};
use tokio::sync::mpsc;

use crate::{
    services::{
        Services,
        accounts::AccountService,
        channels::ChannelService,
        dead_letter_sources::DeadLetterSourceService,
        dead_letters::DeadLetterService,
        filters::FilterService,
        find::FindService,
        groups::GroupService,
        health::HealthService,
        history::HistoryService,
        incidents::IncidentService,
        jobs::JobService,
        metrics::MetricsService,
        outboxes::OutboxService,
        pipelines::PipelineService,
        processes::ProcessService,
        redrives::RedriveService,
        reload::{ReloadRequest, ReloadService},
        rules::RuleService,
        scaling::ScalingService,
        sessions::SessionService,
        silences::SilenceService,
        team_channels::TeamChannelService,
    },
    state::{ConfigPublisher, HeldRobots, ReportCache, RuleCache, StoreHealth},
    tasks::{Handles, TaskSet},
};

/// How long `Server::stop` waits for in-flight deliveries.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(28);

pub struct Server {
    store: Store,
    config_publisher: ConfigPublisher,
    pipelines: Arc<PipelineRegistry>,
    has_reload_failed: Arc<AtomicBool>,
    tasks: Arc<TaskSet>,
    services: Arc<Services>,
    /// Keeps a second server from opening the same SQLite store.
    _store_lock: Option<File>,
}

impl Server {
    /// Opens the store and starts the tasks. The caller answers `reload_requests` by calling `reload`.
    pub async fn start(config: Config, reload_requests: mpsc::Sender<ReloadRequest>) -> anyhow::Result<Self> {
        let (store, store_lock) =
            open_store(&config.store).await.with_context(|| format!("cannot open the store {}", config.store))?;
        let config_publisher = ConfigPublisher::open(store.clone(), config).await?;
        let config = config_publisher.create_handle();
        let store_health = StoreHealth::default();
        let rules = RuleCache::open(store.clone(), store_health.clone(), config_publisher.clone()).await?;
        // This loads the orphans too. It must precede the tasks, which would otherwise withdraw the orphans' incidents.
        let pipelines = Arc::new(PipelineRegistry::open(&config.get(), &store).await?);
        let has_reload_failed = Arc::<AtomicBool>::default();
        let handles = Handles {
            store: store.clone(),
            store_health,
            reports: ReportCache::new(config.clone()),
            config,
            rules,
            notifications: NotificationQueue::new(store.clone(), config_publisher.create_handle().subscribe()),
            held_robots: HeldRobots::default(),
            pipelines: pipelines.clone(),
            has_reload_failed: has_reload_failed.clone(),
        };
        let services = Arc::new(build_services(&handles, reload_requests));
        let tasks = TaskSet::start(handles);
        Ok(Self { store, config_publisher, pipelines, has_reload_failed, tasks, services, _store_lock: store_lock })
    }

    pub fn services(&self) -> &Arc<Services> {
        &self.services
    }

    /// Applies the config in `load_result`. If loading or validation has failed, logs the error and changes nothing.
    /// Stall timers, incidents and queues continue across a reload. Returns the names of the changed sections.
    pub async fn reload(&self, load_result: anyhow::Result<Config>) -> anyhow::Result<Vec<String>> {
        let result = self.prepare_reload(load_result).await;
        self.has_reload_failed.store(result.is_err(), Ordering::Relaxed);
        match result {
            Ok((config, pipelines)) => {
                let changed_sections = config.list_changed_sections(&self.config_publisher.get_config());
                self.pipelines.apply_reload(pipelines);
                self.config_publisher.replace_file_config(config).await;
                self.tasks.reconcile_tasks();
                tracing::info!(changed = %changed_sections.join(", "), "the config was reloaded");
                Ok(changed_sections)
            }
            Err(error) => {
                for line in format!("{error:#}").lines() {
                    tracing::error!(error = %line, "reloading the config failed");
                }
                tracing::error!("the config was not reloaded; nothing has changed");
                Err(error)
            }
        }
    }

    /// Performs every step of a reload that can fail, without changing the running state.
    async fn prepare_reload(&self, load_result: anyhow::Result<Config>) -> anyhow::Result<(Config, Pipelines)> {
        let config = load_result?;
        let current = self.config_publisher.get_config();
        ensure!(
            config.listen == current.listen,
            "`listen` has changed from {} to {}, and changes only with a restart",
            current.listen,
            config.listen
        );
        let format_address =
            |config: &Config| config.metrics_listen.map_or("none".into(), |address| address.to_string());
        ensure!(
            config.metrics_listen == current.metrics_listen,
            "`metrics_listen` has changed from {} to {}, and changes only with a restart",
            format_address(&current),
            format_address(&config)
        );
        ensure!(
            config.store == current.store,
            "the address, credentials or options of `store` have changed, and change only with a restart"
        );
        for name in config.channels.keys().filter(|name| !current.is_file_channel(name)) {
            ensure!(
                !current.team_channels.contains_key(name),
                "[channels.{name}] has the name of a team's channel; rename it, or delete that channel in the console"
            );
        }
        let pipelines = self.pipelines.prepare_reload(&config).await?;
        Ok((config, pipelines))
    }

    /// Cancels the tasks, and waits up to `SHUTDOWN_TIMEOUT` for each to finish its iteration and release its lease.
    pub async fn stop(&self) {
        if tokio::time::timeout(SHUTDOWN_TIMEOUT, self.tasks.stop_tasks()).await.is_ok() {
            self.store.clone().close().await;
        }
    }
}

/// Returns the store and, for SQLite, the lock on its file.
async fn open_store(location: &Location) -> mqwarden_store::Result<(Store, Option<File>)> {
    let store_lock = location.lock_sqlite_file()?;
    let store = Store::open(location).await?;
    if store_lock.is_some() {
        // The lock proves that no other server runs, so the leases of a crashed one need not expire first.
        store.release_all_leases().await?;
    }
    Ok((store, store_lock))
}

fn build_services(handles: &Handles, reload_requests: mpsc::Sender<ReloadRequest>) -> Services {
    let Handles {
        store,
        store_health,
        config,
        reports,
        rules,
        notifications,
        held_robots,
        pipelines,
        has_reload_failed,
    } = handles;
    let patterns = crate::services::patterns::PatternService::new(store.clone(), config.clone(), reports.clone());
    Services {
        config: config.clone(),
        accounts: AccountService::new(store.clone()),
        audit: crate::services::audit::AuditService::new(store.clone()),
        channels: ChannelService::new(store.clone(), config.clone()).with_team_channels(rules.clone()),
        dead_letter_sources: DeadLetterSourceService::new(store.clone(), reports.clone(), pipelines.clone()),
        dead_letters: DeadLetterService::new(store.clone()),
        filters: FilterService::new(store.clone(), config.clone(), pipelines.clone()),
        find: FindService::new(store.clone(), config.clone(), reports.clone(), pipelines.clone()),
        groups: GroupService::new(reports.clone()),
        health: HealthService::new(store.clone(), config.clone(), reports.clone()),
        incident_ranking: crate::services::incident_ranking::IncidentRankingService::new(store.clone()),
        history: HistoryService::new(store.clone()),
        idempotency: crate::services::idempotency::IdempotencyService::new(store.clone()),
        incidents: IncidentService::new(store.clone(), reports.clone()),
        jobs: JobService::new(store.clone(), config.clone(), notifications.clone(), held_robots.clone()),
        metrics: MetricsService::new(
            store.clone(),
            store_health.clone(),
            config.clone(),
            reports.clone(),
            pipelines.clone(),
            has_reload_failed.clone(),
        ),
        outboxes: OutboxService::new(pipelines.clone()),
        patterns: patterns.clone(),
        pipelines: PipelineService::new(store.clone(), pipelines.clone()),
        processes: ProcessService::new(store.clone(), config.clone(), reports.clone()),
        recovery: crate::services::recovery::RecoveryService::new(store.clone(), config.clone()),
        redrives: RedriveService::new(store.clone(), config.clone(), reports.clone()),
        reload: ReloadService::new(store.clone(), reload_requests),
        restarts: crate::services::restarts::RestartService::new(store.clone()),
        rules: RuleService::new(store.clone(), config.clone(), rules.clone(), patterns.clone()),
        scaling: ScalingService::new(reports.clone(), rules.clone()),
        sessions: SessionService::new(store.clone(), config.clone()),
        silences: SilenceService::new(store.clone(), config.clone()).with_patterns(patterns),
        single_sign_on: crate::services::single_sign_on::SingleSignOnService::new(store.clone(), config.clone()),
        team_channels: TeamChannelService::new(store.clone(), config.clone(), rules.clone()),
        topics: crate::services::topics::TopicService::new(
            config.clone(),
            reports.clone(),
            pipelines.clone(),
            DeadLetterSourceService::new(store.clone(), reports.clone(), pipelines.clone()),
        ),
    }
}
