//! Every background task of `serve`: which ones a config requires, and the handles that each receives.

mod arrival_profiles;
mod channel_incidents;
mod config_incident;
mod data_loss;
mod dead_letters;
mod heartbeat;
mod held_runs;
mod history;
mod job_schedules;
mod on_stall;
mod overlaps;
mod pipeline_incidents;
mod poison;
mod process_incidents;
mod redrives;
mod retention;
mod runner;
mod scan;
mod store_outage;
mod store_probe;
mod team_channels;

use std::sync::{Arc, atomic::AtomicBool};

pub use dead_letters::load_ledger;
use futures::{FutureExt, future::BoxFuture};
pub use history::HistoryRecorder;
use mqwarden_alerting::{NotificationQueue, sender::run_queue};
use mqwarden_channels::QueueName;
use mqwarden_core::Name;
use mqwarden_relay::{PipelineKind, PipelineRegistry};
use mqwarden_store::Store;
use runner::TaskRunner;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span, error_span};

use crate::state::{ConfigHandle, HeldRobots, ReportCache, RuleCache, StoreHealth};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Task {
    /// Scans a cluster, or the outboxes, and updates the incidents of its groups.
    Scan(Name),
    /// Writes each report of a cluster to the history.
    History(Name),
    /// Runs the `on_stall` commands and the evictions for the groups of a cluster.
    OnStall(Name),
    /// Runs the redrives of a cluster that the API has started.
    Redrives(Name),
    /// Delivers the messages of an outbox or a route.
    Pipeline(PipelineKind, Name),
    /// Sends the notifications in one queue.
    Notifications(QueueName),
    /// Applies the changes of the channels that teams own.
    TeamChannels,
    /// Updates the incidents of the channels that cannot send.
    ChannelIncidents,
    /// Updates the incident of a reload that this instance has rejected.
    ConfigIncident,
    /// Updates the incidents of outboxes and routes.
    PipelineIncidents,
    /// Applies the pauses and the stored filters that other processes have changed.
    PipelineSettings,
    /// Tracks the removed outboxes and routes that still have stored messages.
    Orphans,
    /// Updates the incidents of supervised processes.
    ProcessIncidents,
    /// Detects job runs that did not start or did not finish.
    JobSchedules,
    /// Notifies of the job runs that failed during a silence.
    HeldRuns,
    /// Checks that the store accepts writes.
    StoreProbe,
    /// Sends notifications while the store is unavailable.
    StoreOutage,
    /// Calls `heartbeat_url`.
    Heartbeat,
    /// Deletes expired rows, and closes the incidents of removed clusters.
    Retention,
}

impl Task {
    /// The spans have the `ERROR` level so that their fields are logged at every log level.
    fn create_span(&self) -> Span {
        match self {
            Self::Scan(cluster) => error_span!("scan", %cluster),
            Self::History(cluster) => error_span!("history", %cluster),
            Self::OnStall(cluster) => error_span!("on_stall", %cluster),
            Self::Redrives(cluster) => error_span!("redrives", %cluster),
            // These create their own spans.
            Self::Pipeline(..) | Self::Notifications(_) => Span::none(),
            Self::TeamChannels => error_span!("team_channels"),
            Self::ChannelIncidents => error_span!("channel_incidents"),
            Self::ConfigIncident => error_span!("config_incident"),
            Self::PipelineIncidents => error_span!("pipeline_incidents"),
            Self::PipelineSettings => error_span!("pipeline_settings"),
            Self::Orphans => error_span!("orphans"),
            Self::ProcessIncidents => error_span!("process_incidents"),
            Self::JobSchedules => error_span!("job_schedules"),
            Self::HeldRuns => error_span!("held_runs"),
            Self::StoreProbe => error_span!("store_probe"),
            Self::StoreOutage => error_span!("store_outage"),
            Self::Heartbeat => error_span!("heartbeat"),
            Self::Retention => error_span!("retention"),
        }
    }
}

/// The handles from which tasks and services are constructed. No task or service receives this struct.
#[derive(Clone)]
pub struct Handles {
    pub store: Store,
    pub store_health: StoreHealth,
    pub config: ConfigHandle,
    pub reports: ReportCache,
    pub rules: RuleCache,
    pub notifications: NotificationQueue,
    pub held_robots: HeldRobots,
    pub pipelines: Arc<PipelineRegistry>,
    pub has_reload_failed: Arc<AtomicBool>,
}

pub struct TaskSet {
    handles: Handles,
    runner: TaskRunner<Task>,
}

impl TaskSet {
    pub fn start(handles: Handles) -> Arc<Self> {
        let tasks = Arc::new(Self { handles, runner: TaskRunner::new() });
        tasks.reconcile_tasks();
        tasks
    }

    /// Starts the tasks that the current config and pipelines require, and cancels the others.
    pub fn reconcile_tasks(self: &Arc<Self>) {
        let tasks = self.clone();
        self.runner.reconcile_tasks(
            || self.list_required_tasks(),
            move |task, stop| tasks.create_future(task, stop).instrument(task.create_span()),
        );
    }

    pub async fn stop_tasks(&self) {
        self.runner.stop_tasks().await;
    }

    fn list_required_tasks(&self) -> Vec<Task> {
        let config = self.handles.config.get();
        let mut tasks = vec![
            Task::TeamChannels,
            Task::ChannelIncidents,
            Task::ConfigIncident,
            Task::PipelineIncidents,
            Task::PipelineSettings,
            Task::Orphans,
            Task::ProcessIncidents,
            Task::JobSchedules,
            Task::HeldRuns,
            Task::StoreProbe,
            Task::StoreOutage,
            Task::Heartbeat,
            Task::Retention,
        ];
        tasks.extend(
            config.list_scan_targets().flat_map(|cluster| [Task::Scan(cluster.clone()), Task::History(cluster)]),
        );
        tasks.extend(config.clusters.keys().cloned().map(Task::OnStall));
        tasks.extend(config.clusters.keys().cloned().map(Task::Redrives));
        tasks.extend(self.handles.pipelines.list_keys().into_iter().map(|(kind, name)| Task::Pipeline(kind, name)));
        tasks.extend(config.list_queues().into_iter().map(|(queue, _)| Task::Notifications(queue)));
        tasks
    }

    fn create_future(self: &Arc<Self>, task: &Task, stop: CancellationToken) -> BoxFuture<'static, ()> {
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
        } = self.handles.clone();
        match task.clone() {
            Task::Scan(cluster) => {
                let task =
                    scan::ScanTask { cluster, store, store_health, config, reports, rules, notifications, pipelines };
                task.run(stop).boxed()
            }
            Task::History(cluster) => history::HistoryTask { cluster, store, reports }.run(stop).boxed(),
            Task::OnStall(cluster) => {
                on_stall::OnStallTask { cluster, store, config, reports, rules, notifications }.run(stop).boxed()
            }
            Task::Redrives(cluster) => redrives::RedriveTask { cluster, store, config }.run(stop).boxed(),
            Task::Pipeline(kind, name) => async move { pipelines.run_pipeline(kind, &name, &stop).await }.boxed(),
            Task::Notifications(queue) => run_queue(notifications, config.subscribe(), queue, stop).boxed(),
            Task::ChannelIncidents => {
                channel_incidents::ChannelIncidentTask { store, config, rules, notifications }.run(stop).boxed()
            }
            Task::ConfigIncident => {
                config_incident::ConfigIncidentTask { store, config, rules, notifications, has_reload_failed }
                    .run(stop)
                    .boxed()
            }
            Task::TeamChannels => {
                let tasks = self.clone();
                team_channels::TeamChannelTask { config, rules }.run(stop, move || tasks.reconcile_tasks()).boxed()
            }
            Task::PipelineIncidents => {
                pipeline_incidents::PipelineIncidentTask { store, config, rules, notifications, pipelines }
                    .run(stop)
                    .boxed()
            }
            Task::PipelineSettings => async move { pipelines.poll_shared_state(&stop).await }.boxed(),
            Task::Orphans => {
                let tasks = self.clone();
                async move { pipelines.track_orphans(&stop, || tasks.reconcile_tasks()).await }.boxed()
            }
            Task::ProcessIncidents => {
                process_incidents::ProcessIncidentTask { store, config, reports, rules, notifications }
                    .run(stop)
                    .boxed()
            }
            Task::JobSchedules => job_schedules::JobScheduleTask { store, config, notifications }.run(stop).boxed(),
            Task::HeldRuns => held_runs::HeldRunTask { store, config, notifications, held_robots }.run(stop).boxed(),
            Task::StoreProbe => store_probe::StoreProbeTask { store, store_health }.run(stop).boxed(),
            Task::StoreOutage => {
                store_outage::StoreOutageTask { store_health, config, reports, rules }.run(stop).boxed()
            }
            Task::Heartbeat => heartbeat::HeartbeatTask { store_health, config, reports }.run(stop).boxed(),
            Task::Retention => retention::RetentionTask { store, config, notifications }.run(stop).boxed(),
        }
    }
}
