//! Passes skip notices to the supervisors of one state directory, without a server or a store.
//!
//! Each supervisor publishes its report in its own subdirectory, and polls that for notices.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{MetadataExt, lchown},
    path::{Path, PathBuf},
    time::SystemTime,
};

use mqwarden_core::{
    incident::Subject,
    restart::{ProcessReport, SkipNotice, address_skip_notice},
};
use mqwarden_process::write_private_file;

use crate::state_directory::StateDirectory;

/// Its modification time is that of the supervisor's last scan.
const REPORT_FILE: &str = "report.json";
const NOTICE_DIRECTORY: &str = "skips";

/// The running supervisors of one group. Load it before the skip, which can disconnect their processes.
pub struct LocalSupervisors {
    state_directory: StateDirectory,
    processes: Vec<ProcessReport>,
}

fn read_current_report(path: &Path) -> Option<ProcessReport> {
    let report: ProcessReport = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
    let age = path.metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default();
    (age <= report.get_report_timeout()).then_some(report)
}

impl LocalSupervisors {
    pub fn load(state_directory: &StateDirectory, group: &str) -> Self {
        let entries = fs::read_dir(state_directory.0.join(Subject::Processes.as_str())).into_iter().flatten().flatten();
        let reports = entries.filter_map(|entry| read_current_report(&entry.path().join(REPORT_FILE)));
        let has_group = |report: &ProcessReport| report.memberships.iter().any(|item| *item.group == *group);
        Self { state_directory: state_directory.clone(), processes: reports.filter(has_group).collect() }
    }

    /// Returns whether a supervisor receives `notice` as its target, and therefore announces it.
    pub(super) fn has_target_process(&self, notice: &SkipNotice) -> bool {
        address_skip_notice(&self.processes, notice).iter().any(|(_, notice)| notice.is_target)
    }

    /// Writes `notice` for each supervisor. Returns a description of each restart that it requests.
    pub fn send_notice(&self, notice: &SkipNotice) -> io::Result<Vec<String>> {
        let mut restarts = Vec::new();
        for (process, notice) in address_skip_notice(&self.processes, notice) {
            let directory = self.state_directory.get_instance_path(Subject::Processes, &process.name);
            let file_name = format!("{}.json", notice.created_at.as_nanosecond());
            let path = directory.join(NOTICE_DIRECTORY).join(file_name);
            write_private_file(&path, &serde_json::to_vec(&notice)?)?;
            // The command may run as root, and the supervisor as another user.
            let owner = directory.metadata()?;
            lchown(&path, Some(owner.uid()), None)?;
            restarts.extend(notice.needs_restart().then(|| format!("process {}", process.get_id())));
        }
        Ok(restarts)
    }
}

/// A supervisor's side of the exchange.
pub(super) struct Inbox {
    report_path: PathBuf,
    notice_directory: PathBuf,
    published_report: Option<ProcessReport>,
}

impl Inbox {
    /// Discards the notices for an earlier supervisor, whose process has ended.
    pub fn open(instance_directory: &Path) -> io::Result<Self> {
        let notice_directory = instance_directory.join(NOTICE_DIRECTORY);
        fs::create_dir_all(&notice_directory)?;
        let inbox =
            Self { report_path: instance_directory.join(REPORT_FILE), notice_directory, published_report: None };
        inbox.take_notices();
        Ok(inbox)
    }

    /// Publishes the memberships of `process`. The file is rewritten only if they have changed.
    pub fn publish_report(&mut self, process: &ProcessReport) -> io::Result<()> {
        let report = ProcessReport {
            name: process.name.clone(),
            host: process.host.clone(),
            report_interval: process.report_interval,
            memberships: process.memberships.clone(),
            ..ProcessReport::default()
        };
        if self.published_report.take().as_ref() == Some(&report) {
            File::open(&self.report_path)?.set_modified(SystemTime::now())?;
        } else {
            write_private_file(&self.report_path, &serde_json::to_vec(&report)?)?;
        }
        self.published_report = Some(report);
        Ok(())
    }

    /// Returns and deletes the notices, oldest first.
    pub fn take_notices(&self) -> Vec<SkipNotice> {
        let paths = fs::read_dir(&self.notice_directory).into_iter().flatten().flatten().map(|entry| entry.path());
        let take_notice = |path: PathBuf| {
            let json = fs::read(&path).ok()?;
            fs::remove_file(&path).ok()?;
            serde_json::from_slice::<SkipNotice>(&json).ok()
        };
        let complete_paths = paths.filter(|path| path.extension().is_some_and(|extension| extension == "json"));
        let mut notices = Vec::from_iter(complete_paths.filter_map(take_notice));
        notices.sort_by_key(|notice| notice.created_at);
        notices
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        fs::remove_file(&self.report_path).ok();
    }
}
