//! The report of the DataX hook, which `integrations/datax-hook` produces.

use std::{collections::BTreeMap, path::Path, time::Duration};

use jiff::Timestamp;
use mqwarden_config::parse;
use mqwarden_core::job::{RobotConfig, Run, RunOutcome, RunStats};
use serde::Deserialize;

use crate::jobs::create_run;

/// Under `mqwarden job`, the hook does not post its report. It writes it to the file that this variable names.
pub const HANDOVER_VARIABLE: &str = "MQWARDEN_JOB_HANDOVER";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct HookReport {
    /// The job name. It takes precedence over the robot's title.
    name: Option<String>,
    host: Option<String>,
    pub robot: Option<RobotConfig>,
    /// The run id, which is unchanged if the hook reports a run twice.
    id: Option<String>,
    /// The JVM's uptime.
    #[serde(rename = "millis")]
    uptime_millis: u64,
    /// DataX's counters. A counter that was never incremented is absent.
    counters: BTreeMap<String, f64>,
}

impl HookReport {
    /// Removes a title that DataX has decoded from a job file that is not UTF-8, and logs a warning.
    pub fn discard_garbled_title(&mut self) {
        let is_garbled = |title: &mut String| title.contains(char::REPLACEMENT_CHARACTER);
        if self.robot.as_mut().and_then(|robot| robot.title.take_if(is_garbled)).is_some() {
            tracing::warn!("ignoring the title in the job file, which is not UTF-8; save it as UTF-8");
        }
    }

    pub fn to_run(&self) -> Run {
        let get_counter = |name: &str| self.counters.get(name).map_or(0, |get_counter| *get_counter as u64);
        let dirty_count = get_counter("readFailedRecords").saturating_add(get_counter("writeFailedRecords"));
        let stats = RunStats {
            read_count: Some(get_counter("readSucceedRecords").saturating_add(get_counter("readFailedRecords"))),
            dirty_count: Some(dirty_count),
            byte_count: Some(get_counter("readSucceedBytes").saturating_add(get_counter("readFailedBytes"))),
            reader_wait_time: Some(Duration::from_nanos(get_counter("waitReaderTime"))),
            writer_wait_time: Some(Duration::from_nanos(get_counter("waitWriterTime"))),
            ..RunStats::default()
        };
        let title = self.robot.as_ref().and_then(|robot| robot.title.clone());
        let duration = Duration::from_millis(self.uptime_millis);
        let run = create_run(&parse::sanitize_name(self.name.as_deref().or(title.as_deref()).unwrap_or("datax")));
        Run {
            id: self.id.clone().filter(|id| parse::parse_name(id).is_ok()).unwrap_or(run.id),
            title,
            host: self.host.clone(),
            started_at: run.started_at.checked_sub(duration).unwrap_or(Timestamp::UNIX_EPOCH),
            ended_at: Some(run.started_at),
            duration: Some(duration),
            outcome: RunOutcome::from_success(&stats),
            stats: stats.with_written_count(),
            ..run
        }
    }
}

/// Reads and deletes the report that the hook wrote to `path`, and returns its robot.
pub fn take_handover(path: &Path) -> Option<RobotConfig> {
    let text = std::fs::read(path).ok()?;
    std::fs::remove_file(path).ok();
    let mut report = serde_json::from_slice::<HookReport>(&text).ok()?;
    report.discard_garbled_title();
    report.robot
}
