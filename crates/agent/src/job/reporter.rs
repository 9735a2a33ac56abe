//! Sends a run's report to a server or to channels, and saves it in the state directory until that succeeds.

use std::{
    fs,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use mqwarden_alerting::{drain::drain_all_queues, jobs, robot::build_robot_settings};
use mqwarden_api::{
    client::{Client, ClientError},
    jobs::RunReport,
};
use mqwarden_config::{Channel, Config};
use mqwarden_core::{
    incident::Subject,
    job::{RobotConfig, Run},
    rules::{Classification, Recipients, Rule},
};
use mqwarden_i18n::{Language, sanitize_text};
use mqwarden_process::write_private_file;
use tempfile::TempDir;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::output::retain_newest_files;
use crate::state_directory::StateDirectory;

const SERVER_TIMEOUT: Duration = Duration::from_millis(1500);
/// No notification is started later than this after the end of a job.
const SEND_CUTOFF: Duration = Duration::from_millis(4000);
/// A notification that is still in flight this long after the end of a job is cancelled.
const REPORT_TIMEOUT: Duration = Duration::from_millis(4500);
const MAX_UNSENT_REPORTS: usize = 200;
const UNSENT_EXTENSION: &str = "unsent";
/// The channel name of a job file's robot. It is not a valid name in a config, so it cannot collide.
const ROBOT_CHANNEL: &str = "@robot";

pub struct Reporter {
    pub(super) config: Config,
    pub(super) job_name: String,
    /// The channel names of `--notify`.
    notify: Vec<String>,
    server: Option<Client>,
    robot: Option<RobotConfig>,
    /// The values of `--severity` and `--label`.
    pub(super) classification: Classification,
    pub(super) state_directory: StateDirectory,
    /// Replaces a state directory that is not writable.
    temporary_directory: Option<TempDir>,
}

struct UnsentReport {
    path: PathBuf,
    run: Run,
}

impl UnsentReport {
    fn load_from(path: PathBuf) -> Option<Self> {
        let run = serde_json::from_slice(&fs::read(&path).ok()?).ok()?;
        Some(Self { path, run })
    }

    fn save_to_file(&self) -> std::io::Result<()> {
        write_private_file(&self.path, &serde_json::to_vec(&self.run)?)
    }
}

/// Creates the subdirectory of `job_name`, and verifies that it is writable.
fn create_job_directory(state_directory: &StateDirectory, job_name: &str) -> Result<()> {
    let path = state_directory.get_instance_path(Subject::Jobs, job_name);
    let created = fs::DirBuilder::new().recursive(true).mode(0o700).create(&path);
    created
        .and_then(|()| tempfile::tempfile_in(&path))
        .with_context(|| format!("cannot write to {}", path.display()))?;
    Ok(())
}

fn log_report_error(operation: &str, error: &anyhow::Error, is_saved: bool) {
    let report_status = if is_saved { "saved for the next run" } else { "could not be saved" };
    tracing::warn!(error = %sanitize_text(&format!("{error:#}")), report_status, "{operation} failed");
}

impl Reporter {
    /// Never fails, so that a reporting problem cannot prevent the job from running.
    pub fn new(
        job_name: String,
        config: Config,
        notify: Vec<String>,
        server: Option<Client>,
        state_directory: Result<StateDirectory>,
    ) -> Self {
        let mut temporary_directory = None;
        let state_directory = state_directory
            .and_then(|directory| create_job_directory(&directory, &job_name).map(|()| directory))
            .unwrap_or_else(|error| {
                tracing::warn!(
                    error = %format!("{error:#}"),
                    "the state directory is unusable, so output and unsent reports are not saved; set --state-dir"
                );
                temporary_directory = tempfile::tempdir().ok();
                let path = temporary_directory.as_ref().map_or(Path::new("/dev/null"), TempDir::path);
                let directory = StateDirectory(path.to_owned());
                create_job_directory(&directory, &job_name).ok();
                directory
            });
        let classification = Classification::default();
        Self { config, job_name, notify, server, robot: None, classification, state_directory, temporary_directory }
    }

    #[must_use]
    pub fn with_classification(self, classification: Classification) -> Self {
        Self { classification, ..self }
    }

    /// Adds a job file's `robot` to the recipients, unless one was added before.
    pub fn adopt_robot(&mut self, robot: Option<RobotConfig>) {
        let Some(robot) = robot.filter(|_| self.robot.is_none()) else { return };
        if robot.title.is_none() {
            tracing::warn!(job = self.job_name, "job.dingTalkReporter has no title, so the job name is used; add one");
        }
        let is_chinese = |character: char| ('\u{4e00}'..='\u{9fff}').contains(&character);
        if !self.config.is_language_set && robot.title.as_ref().is_some_and(|title| title.contains(is_chinese)) {
            self.config.language = Language::Chinese;
        }
        match build_robot_settings(&robot) {
            Ok(settings) => {
                self.config.channels.insert(ROBOT_CHANNEL.into(), Channel::Service(settings));
                self.robot = Some(robot);
            }
            Err(error) => tracing::warn!(%error, "the job file's robot is invalid and will not be notified"),
        }
    }

    pub(super) fn get_title(&self) -> Option<String> {
        self.robot.as_ref()?.title.clone()
    }

    pub(super) fn has_persistent_state(&self) -> bool {
        self.temporary_directory.is_none()
    }

    fn get_job_directory(&self) -> PathBuf {
        self.state_directory.get_instance_path(Subject::Jobs, &self.job_name)
    }

    pub(super) fn get_file_path(&self, file_name: &str) -> PathBuf {
        self.get_job_directory().join(file_name)
    }

    /// Returns the recipients of the notifications that this process sends itself.
    fn get_local_recipients(&self) -> Recipients {
        let mut recipients = jobs::get_job_recipients(&self.config, &self.job_name);
        if !self.notify.is_empty() {
            recipients.clear_targets();
        }
        // A server escalates the incident itself, because only it knows of an acknowledgement.
        if self.server.is_some() {
            recipients.escalation = None;
        }
        let notify = self.notify.iter().cloned().chain([ROBOT_CHANNEL.to_owned()]).collect();
        recipients.add_rule(&self.config.expand_email_channels(Rule { notify, ..Rule::default() }));
        recipients.with_fallback(&self.config.get_fallback_rule())
    }

    async fn upload_run(&self, server: &Client, run: &Run) -> Result<(), ClientError> {
        let robot = self.robot.clone().filter(|_| !run.is_notified);
        server.report_run(&RunReport { run: run.clone(), robot }).await
    }

    /// Uploads the progress of `run`. Returns whether the server accepted it and will send its notifications.
    pub(super) async fn send_heartbeat(&self, run: &Run) -> bool {
        let Some(server) = &self.server else { return false };
        let run = Run { is_notified: !self.notify.is_empty(), ..run.clone() };
        let result = timeout(SERVER_TIMEOUT, self.upload_run(server, &run)).await;
        matches!(result, Ok(Ok(()))) && !run.is_notified
    }

    /// Reports a stalled `run` that has not ended. Local notifications are retried without a timeout.
    pub(super) async fn report_stall(&self, run: &Run) {
        let recipients = self.get_local_recipients();
        let is_handled_by_server = self.send_heartbeat(run).await;
        if is_handled_by_server || recipients.is_empty() {
            return;
        }
        let mut reports = [UnsentReport { path: PathBuf::new(), run: run.clone() }];
        if let Err(error) = self.notify_locally(&mut reports, &recipients, &CancellationToken::new()).await {
            tracing::warn!(error = %format!("{error:#}"), "sending the stall notification failed");
        }
    }

    /// Reports `run`, which has ended, and the unsent reports of earlier runs.
    pub async fn report_final_run(&self, run: Run) {
        let recipients = self.get_local_recipients();
        let started_at = Instant::now();
        if self.server.is_none() && recipients.is_empty() {
            return;
        }
        let unsent_paths = retain_newest_files(&self.get_job_directory(), UNSENT_EXTENSION, MAX_UNSENT_REPORTS);
        let mut reports = Vec::from_iter(unsent_paths.into_iter().filter_map(UnsentReport::load_from));
        let run = Run { classification: self.classification.clone(), ..run };
        let report = UnsentReport { path: self.get_file_path(&format!("{}.{UNSENT_EXTENSION}", run.id)), run };
        let is_saved = report.save_to_file().is_ok() && self.has_persistent_state();
        reports.push(report);

        // The server sends the notifications, unless `--notify` is set or the upload fails.
        if self.notify.is_empty() {
            self.upload_reports(&mut reports, started_at + SERVER_TIMEOUT, is_saved).await;
        }
        let has_unnotified_run = reports.iter().any(|report| !report.run.is_notified);
        if !recipients.is_empty() && (has_unnotified_run || self.state_directory.get_store_path().exists()) {
            let stop = CancellationToken::new();
            let timer = async {
                sleep_until(started_at + SEND_CUTOFF).await;
                stop.cancel();
                sleep_until(started_at + REPORT_TIMEOUT).await;
            };
            let result = tokio::select! {
                result = self.notify_locally(&mut reports, &recipients, &stop) => result,
                () = timer => Err(anyhow!("notifying the channels timed out after {REPORT_TIMEOUT:?}")),
            };
            if let Err(error) = result {
                log_report_error("sending the report", &error, is_saved);
            }
        }
        if !self.notify.is_empty() {
            self.upload_reports(&mut reports, Instant::now() + SERVER_TIMEOUT, is_saved).await;
        }
    }

    /// Uploads `reports` in order until one fails, and removes the uploaded ones from `reports` and from disk.
    async fn upload_reports(&self, reports: &mut Vec<UnsentReport>, deadline: Instant, is_saved: bool) {
        let Some(server) = &self.server else { return };
        while let Some(UnsentReport { path, run }) = reports.first() {
            let error = match timeout_at(deadline, self.upload_run(server, run)).await {
                Ok(Ok(())) => None,
                // The server will never accept this report, and it must not block the later ones.
                Ok(Err(error)) if run.is_notified && error.status().is_some_and(|status| status == 422) => None,
                Ok(Err(error)) => Some(error.into()),
                Err(_) => Some(anyhow!("the request to --server timed out after {SERVER_TIMEOUT:?}")),
            };
            if let Some(error) = error {
                log_report_error("uploading the report to the server", &error, is_saved);
                return;
            }
            fs::remove_file(path).ok();
            reports.remove(0);
        }
    }

    /// Records the unnotified runs of `reports` in the local store, and sends its pending notifications.
    async fn notify_locally(
        &self,
        reports: &mut [UnsentReport],
        recipients: &Recipients,
        stop: &CancellationToken,
    ) -> Result<()> {
        let queue = self.state_directory.open_queue(&self.config).await?;
        for report in reports.iter_mut().filter(|report| !report.run.is_notified) {
            jobs::run_with_job_lease(&queue.store, &self.job_name, async |lease| {
                jobs::record_run(&queue, lease, &self.config, report.run.clone(), recipients).await
            })
            .await?;
            report.run.is_notified = true;
            let needs_upload = self.server.is_some() && !report.run.is_running();
            if needs_upload {
                report.save_to_file().ok();
            } else {
                fs::remove_file(&report.path).ok();
            }
        }
        drain_all_queues(&queue, &self.config, stop).await;
        let pending_count = queue.count_pending(None).await?;
        anyhow::ensure!(pending_count == 0, "{pending_count} notification(s) could not be delivered");
        Ok(())
    }
}
