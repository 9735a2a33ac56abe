//! The robots of the job reports that arrived during a silence. Their secrets are never stored, so only the instance
//! that received a report can notify its robot when the silence ends.

use std::{collections::BTreeMap, sync::Arc};

use mqwarden_alerting::robot::AdHocChannels;
use mqwarden_channels::{ChannelSettings, QueueName};
use parking_lot::Mutex;

/// The queue of a robot, and its settings unless it is a configured channel.
pub type HeldRobot = (QueueName, Option<ChannelSettings>);

/// Holds at most one robot for each job, and the number of jobs is bounded.
#[derive(Clone, Default)]
pub struct HeldRobots {
    pub ad_hoc_channels: AdHocChannels,
    by_job: Arc<Mutex<BTreeMap<String, HeldRobot>>>,
}

impl HeldRobots {
    pub fn insert_robot(&self, job: &str, robot: HeldRobot) {
        self.by_job.lock().insert(job.to_owned(), robot);
    }

    pub fn list_robots(&self) -> BTreeMap<String, HeldRobot> {
        self.by_job.lock().clone()
    }

    pub fn remove_robot(&self, job: &str) {
        self.by_job.lock().remove(job);
    }
}
