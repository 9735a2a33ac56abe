//! Finds and stops a process and its descendants, including those that have left its process group.

use std::{collections::HashMap, ffi::OsString, io, time::Duration};

use procfs::process::{Process, Stat, all_processes};
use rustix::process::{self as system, Pid, Signal, WaitOptions};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{Instant, sleep},
};

use crate::{Child, child::AWAITED_PIDS};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

struct LiveProcess {
    pid: i32,
    group_id: i32,
}

pub struct ProcessTree {
    /// The root's process group, unless its id may have been reused.
    group: Option<Pid>,
    /// An environment variable that the members inherit. If it is `None`, the members are this process's descendants.
    marker_variable: Option<(OsString, OsString)>,
}

/// Makes this process a subreaper, and reaps its orphaned descendants. A process that runs as PID 1 must do so too.
pub fn adopt_orphans() -> io::Result<()> {
    system::set_child_subreaper(Some(system::getpid()))?;
    let mut child_signals = signal(SignalKind::child())?;
    tokio::spawn(async move {
        while child_signals.recv().await.is_some() {
            reap_zombies(&read_process_table());
            sleep(POLL_INTERVAL).await;
        }
    });
    Ok(())
}

/// Returns every process, or none if /proc belongs to another PID namespace, where the PIDs identify other processes.
fn read_process_table() -> Vec<Stat> {
    let is_same_namespace = Process::myself().is_ok_and(|own_process| own_process.pid == system::getpid().as_raw_pid());
    let processes = all_processes().ok().filter(|_| is_same_namespace).into_iter().flatten().flatten();
    processes.filter_map(|process| process.stat().ok()).collect()
}

fn reap_zombies(process_table: &[Stat]) {
    let own_pid = system::getpid().as_raw_pid();
    let awaited_pids = AWAITED_PIDS.lock();
    for stat in process_table
        .iter()
        .filter(|stat| stat.ppid == own_pid && stat.state == 'Z' && !awaited_pids.contains(&stat.pid))
    {
        system::waitpid(Pid::from_raw(stat.pid), WaitOptions::NOHANG).ok();
    }
}

impl ProcessTree {
    /// The caller must have called `adopt_orphans`, and must have no child process other than `child`.
    pub fn from_child(child: &Child) -> Self {
        Self { group: Some(child.pid), marker_variable: None }
    }

    pub(crate) fn from_marker(group: Option<Pid>, name: &str, value: OsString) -> Self {
        Self { group, marker_variable: Some((name.into(), value)) }
    }

    fn list_live_processes(&self) -> Vec<LiveProcess> {
        let process_table = read_process_table();
        let own_pid = system::getpid().as_raw_pid();
        reap_zombies(&process_table);
        let is_root = |stat: &Stat| {
            let has_marker = |(name, value): &(OsString, OsString)| {
                Process::new(stat.pid)
                    .and_then(|process| process.environ())
                    .is_ok_and(|environment| environment.get(name) == Some(value))
            };
            Pid::from_raw(stat.pgrp).is_some_and(|group| Some(group) == self.group)
                || self.marker_variable.as_ref().map_or(stat.ppid == own_pid, has_marker)
        };
        let mut members = Vec::new();
        let mut children = HashMap::<i32, Vec<&Stat>>::new();
        for stat in process_table.iter().filter(|stat| stat.pid != own_pid) {
            if is_root(stat) { members.push(stat) } else { children.entry(stat.ppid).or_default().push(stat) }
        }
        let mut next_index = 0;
        while let Some(parent) = members.get(next_index) {
            members.extend(children.remove(&parent.pid).unwrap_or_default());
            next_index += 1;
        }
        // A process whose main thread has exited is listed as a zombie while its other threads run.
        members
            .iter()
            .filter(|stat| stat.state != 'Z' || stat.num_threads > 1)
            .map(|stat| LiveProcess { pid: stat.pid, group_id: stat.pgrp })
            .collect()
    }

    pub fn list_pids(&self) -> Vec<i32> {
        self.list_live_processes().into_iter().map(|process| process.pid).collect()
    }

    /// Sends `signal` to each member once.
    pub fn send_signal(&self, signal: Signal) {
        let processes_outside_group =
            self.list_live_processes().into_iter().filter(|process| Pid::from_raw(process.group_id) != self.group);
        // Signal the group first. Otherwise a shell that waits for a child outside the group could exit with status 0.
        self.group.map(|group| system::kill_process_group(group, signal));
        for pid in processes_outside_group.filter_map(|process| Pid::from_raw(process.pid)) {
            system::kill_process(pid, signal).ok();
        }
    }

    /// Sends `first_signal`, then SIGKILL to the processes that remain after `timeout`. Waits without a limit until all
    /// have exited, and returns true if SIGKILL was not needed.
    pub async fn stop(&self, first_signal: Signal, timeout: Duration) -> bool {
        let deadline = Instant::now() + timeout;
        let mut is_graceful = true;
        self.send_signal(first_signal);
        // A stopped process handles no signal except SIGKILL until it receives SIGCONT.
        self.send_signal(Signal::CONT);
        while !self.list_live_processes().is_empty() {
            if Instant::now() >= deadline {
                is_graceful = false;
                self.send_signal(Signal::KILL);
            }
            sleep(POLL_INTERVAL).await;
        }
        is_graceful
    }
}
