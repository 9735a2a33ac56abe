//! One run: the simulated cluster, the product that monitors it, and the checks between them.

use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use jiff::Timestamp;
use mqwarden_core::{
    Tick,
    incident::{Change, CloseReason, Incident, IncidentKind},
    report::ClusterReport,
    restart::{Exit, ProcessSockets, RestartCause, RestartConstraints, RestartHistory},
    snapshot::BrokerKind,
};

use super::{
    checks::{IncidentChecker, NotificationChecker, RestartChecker},
    group::{Group, Phase},
    monitor::{Server, build_report},
    restarts::RestartAgent,
    rules::{RuleSet, match_rules},
    scan::{Scan, build_process_sockets, find_group_index},
    schedule::{Event, GroupEvent, RestartMode, RuleChange, ScanFault, Settings, Step},
};

pub struct World {
    settings: Settings,
    rng: Rng,
    prints_events: bool,
    /// Monotonic time.
    now: Duration,
    wall_time: Timestamp,
    groups: Vec<Group>,
    last_scan: Option<Scan>,
    rules: RuleSet,
    server: Server,
    /// The server is down until this time.
    server_start_at: Duration,
    /// One agent for each supervised replica of the first group, or one agent for `on_stall`.
    agents: Vec<RestartAgent>,
    incident_checkers: Vec<IncidentChecker>,
    restart_checkers: Vec<RestartChecker>,
    notification_checker: NotificationChecker,
}

impl World {
    pub fn new(settings: Settings, rng: Rng, prints_events: bool) -> Self {
        let agent_count = match settings.restart_mode {
            RestartMode::Unmanaged => 0,
            RestartMode::OnStall => 1,
            RestartMode::Supervisor => settings.groups[0].replica_count,
        };
        let create_agent = |index| RestartAgent::new(&settings, index, RestartHistory::default(), Duration::ZERO);
        let create_checker = |index| IncidentChecker::new(index, settings.timing.scan_interval);
        Self {
            rng,
            prints_events,
            now: Duration::ZERO,
            wall_time: Timestamp::constant(1_800_000_000, 0),
            groups: settings.groups.iter().map(|group| Group::new(&settings, *group)).collect(),
            last_scan: None,
            rules: RuleSet::new(&settings),
            server: Server::default(),
            server_start_at: Duration::ZERO,
            agents: (0..agent_count).map(create_agent).collect(),
            incident_checkers: (0..settings.groups.len()).map(create_checker).collect(),
            restart_checkers: (0..agent_count).map(|_| RestartChecker::new(settings.timing)).collect(),
            notification_checker: NotificationChecker::default(),
            settings,
        }
    }

    fn log_event(&self, format_event: impl FnOnce() -> String) {
        if self.prints_events {
            println!("{:>6}s {}", self.now.as_secs(), format_event());
        }
    }

    fn get_tick(&self) -> Tick {
        Tick { now: self.wall_time, elapsed: self.settings.timing.scan_interval }
    }

    pub fn run_step(&mut self, step: &Step) -> Result<()> {
        self.now += self.settings.timing.scan_interval;
        // The extra millisecond keeps times, and so incident ids, unique after the clock steps back.
        self.wall_time += self.settings.timing.scan_interval + Duration::from_millis(1);
        if let Some(event) = step.event {
            self.log_event(|| format!("{event:?}"));
            self.apply_event(event);
        }
        self.advance_groups(step.scan_fault);
        let scan = match self.last_scan.take() {
            Some(scan) if step.scan_fault == Some(ScanFault::Stale) => Scan { fault: step.scan_fault, ..scan },
            _ => Scan::new(self.settings.broker_kind, &self.groups, step.scan_fault, self.now),
        };
        if let Some(fault) = scan.fault {
            self.log_event(|| format!("scan fault {fault:?}"));
        }
        match step.event {
            Some(Event::RestartServer { missed_scan_count, loses_last_scan }) => {
                let outdated = loses_last_scan.then(|| self.server.create_successor());
                self.run_server(&scan)?;
                self.restart_server(outdated, missed_scan_count);
            }
            _ => self.run_server(&scan)?,
        }
        if self.settings.restart_mode == RestartMode::Supervisor {
            (0..self.agents.len()).try_for_each(|index| self.run_supervisor(index, &scan))?;
        }
        self.last_scan = Some(scan);
        Ok(())
    }

    fn advance_groups(&mut self, scan_fault: Option<ScanFault>) {
        if scan_fault == Some(ScanFault::BrokerOutage) {
            self.incident_checkers.iter_mut().for_each(|checker| checker.may_stall = true);
            return;
        }
        let was_down = self.last_scan.as_ref().is_some_and(|scan| scan.fault == Some(ScanFault::BrokerOutage));
        for group in &mut self.groups {
            if was_down {
                group.reconnect_processes(self.now, &mut self.rng);
            }
            group.advance(self.now, &mut self.rng);
        }
    }

    fn apply_event(&mut self, event: Event) {
        match event {
            Event::Group { group_index, event } => self.apply_group_event(group_index, event),
            Event::StepClock(step) => self.wall_time += step,
            Event::RestartSupervisor { replica_index } if self.settings.restart_mode == RestartMode::Supervisor => {
                let agent = &mut self.agents[replica_index];
                *agent = agent.create_successor(&self.settings, replica_index, self.now);
                self.groups[0].restart_process(replica_index, self.now, &mut self.rng);
                self.restart_checkers[replica_index].record_supervisor_restart();
                self.incident_checkers[0].may_stall = true;
            }
            Event::RestartSupervisor { .. } | Event::RestartServer { .. } => {}
        }
    }

    fn apply_group_event(&mut self, group_index: usize, event: GroupEvent) {
        let tick = self.get_tick();
        let group = &mut self.groups[group_index];
        let checker = &mut self.incident_checkers[group_index];
        checker.may_stall |= matches!(
            event,
            GroupEvent::Hang { .. }
                | GroupEvent::Crash { .. }
                | GroupEvent::Poison { .. }
                | GroupEvent::ChangeRule(RuleChange::StallAfter(_))
        );
        match event {
            GroupEvent::SetTraffic(probability) => group.traffic_probability = probability,
            GroupEvent::Hang { replica_index, is_evicted } => group.hang_process(replica_index, is_evicted),
            GroupEvent::Crash { replica_index } if group.processes[replica_index].phase != Phase::Stopped => {
                let is_supervised = group_index == 0 && self.settings.restart_mode == RestartMode::Supervisor;
                group.crash_process(replica_index, is_supervised, self.now);
                if is_supervised {
                    let agent = &mut self.agents[replica_index];
                    agent.record_restart(RestartCause::Exited(Exit::Status(1)), tick);
                    agent.restarter.record_stop();
                    agent.next_start_at = Some(self.now + agent.restarter.get_crash_delay());
                }
            }
            GroupEvent::Crash { .. } => {}
            GroupEvent::Poison { partition_index } => group.partitions[partition_index].is_poisoned = true,
            GroupEvent::Recover => group.end_hangs(),
            GroupEvent::Retention { fraction } => {
                checker.has_lost_messages |= group.apply_retention(fraction) > 0;
                checker.has_ambiguous_retention |=
                    self.last_scan.as_ref().is_some_and(|scan| scan.fault == Some(ScanFault::Stale));
            }
            GroupEvent::ChangeRule(change) => {
                checker.has_rule_change = true;
                self.rules.apply_change(group_index, change);
            }
        }
    }

    /// `outdated` is a successor that starts from the state before the last scan.
    fn restart_server(&mut self, outdated: Option<Server>, missed_scan_count: u32) {
        let mut successor = outdated.unwrap_or_else(|| self.server.create_successor());
        successor.load_incidents(&self.server);
        self.server = successor;
        self.server_start_at = self.now + self.settings.timing.scan_interval * (missed_scan_count + 1);
        self.incident_checkers
            .iter_mut()
            .for_each(|checker| checker.record_server_restart(&self.server.incident_tracker));
        if self.settings.restart_mode == RestartMode::OnStall {
            self.agents[0] = self.agents[0].create_successor(&self.settings, 0, self.now);
            self.restart_checkers[0].reset_timer();
        }
    }

    fn run_server(&mut self, scan: &Scan) -> Result<()> {
        if self.now < self.server_start_at {
            return Ok(());
        }
        let mut tick = self.get_tick();
        if !std::mem::replace(&mut self.server.has_scanned, true) {
            tick.elapsed = Duration::ZERO;
        }
        let rules = &self.rules.combined;
        let snapshot = scan.snapshot.clone();
        let report = build_report(&mut self.server.tracker, self.settings.broker_kind, snapshot, rules, tick);
        for group in &report.groups {
            let summary = &group.summary;
            self.log_event(|| {
                format!(
                    "{}: {:?}, lag {:?}, waited {:?}",
                    summary.name, summary.verdict, summary.lag, summary.stall_duration
                )
            });
        }
        for change in self.server.update_incidents(&report, rules, self.settings.timing.scan_interval, tick) {
            self.check_notifications(&change)?;
            let Some(incident) = &change.incident else { continue };
            match incident.key.group.as_deref().and_then(find_group_index) {
                Some(group_index) => self.incident_checkers[group_index].check_change(&change, scan)?,
                None => check_cluster_incident(incident, scan)?,
            }
        }
        for (group_index, checker) in self.incident_checkers.iter_mut().enumerate() {
            let matched_rules = match_rules(&self.rules.combined, group_index);
            checker.check_incidents(&self.server.incident_tracker, &self.notification_checker, &matched_rules, scan)?;
        }
        if self.settings.restart_mode == RestartMode::OnStall {
            self.run_on_stall(report, scan, tick)?;
        }
        Ok(())
    }

    fn check_notifications(&mut self, change: &Change) -> Result<()> {
        for (recipient, notification) in &change.notifications {
            self.log_event(|| {
                format!("{:?} {:?} to {recipient:?}: {:?}", notification.event, notification.key, notification.detail)
            });
        }
        self.notification_checker.check_change(change)
    }

    fn run_on_stall(&mut self, report: ClusterReport, scan: &Scan, tick: Tick) -> Result<()> {
        let matched_rules = match_rules(&self.rules.combined, 0);
        if matched_rules.is_ignored() {
            self.agents[0] = self.agents[0].create_successor(&self.settings, 0, self.now);
            self.restart_checkers[0].reset_timer();
            return Ok(());
        }
        let is_delayed = matched_rules.get_stall_after() > self.settings.timing.get_stall_after();
        self.agents[0]
            .restarter
            .set_min_stall_after(matched_rules.get_setting(|rule| rule.stall_after).unwrap_or_default());
        if let Some(cause) = self.agents[0].observe_report(report, ProcessSockets::default(), tick) {
            self.restart_replicas(0, 0..self.groups[0].processes.len(), cause, scan)?;
        }
        let is_blocking = (0..self.groups[0].processes.len()).any(|index| self.groups[0].is_blocking(index));
        self.check_agent(0, is_blocking && !is_delayed, scan)
    }

    fn run_supervisor(&mut self, replica_index: usize, scan: &Scan) -> Result<()> {
        let tick = self.get_tick();
        let broker_kind = self.settings.broker_kind;
        let agent = &mut self.agents[replica_index];
        let mut snapshot = scan.snapshot.clone();
        snapshot.groups.truncate(1);
        let report = build_report(&mut agent.tracker, broker_kind, snapshot, &self.rules.file, tick);
        // A supervisor discards scans that began before its child. The age of RabbitMQ's statistics is unknown.
        if (scan.taken_at >= agent.child_started_at || broker_kind == BrokerKind::RabbitMq)
            && let Some(cause) =
                agent.observe_report(report, build_process_sockets(&self.groups[0], replica_index), tick)
        {
            self.restart_replicas(replica_index, replica_index..replica_index + 1, cause, scan)?;
        }
        let agent = &mut self.agents[replica_index];
        if agent.next_start_at.take_if(|start_at| *start_at <= self.now).is_some() {
            agent.restarter.record_start();
            agent.child_started_at = self.now + Duration::from_millis(1);
            self.groups[0].start_process(replica_index, self.now, &mut self.rng);
        }
        self.check_agent(replica_index, self.groups[0].is_blocking(replica_index), scan)
    }

    fn restart_replicas(
        &mut self,
        agent_index: usize,
        replica_indexes: std::ops::Range<usize>,
        cause: RestartCause,
        scan: &Scan,
    ) -> Result<()> {
        self.log_event(|| format!("restarting replicas {replica_indexes:?}: {cause:?}"));
        let tick = self.get_tick();
        let group = &mut self.groups[0];
        let processes = &group.processes[replica_indexes.clone()];
        self.restart_checkers[agent_index].check_restart(&cause, group, processes, scan, self.now)?;
        self.agents[agent_index].record_restart(cause, tick);
        self.agents[agent_index].child_started_at = self.now + Duration::from_millis(1);
        replica_indexes.for_each(|index| group.restart_process(index, self.now, &mut self.rng));
        Ok(())
    }

    fn check_agent(&mut self, agent_index: usize, is_blocking: bool, scan: &Scan) -> Result<()> {
        let tick = self.get_tick();
        if let Some(change) = self.agents[agent_index].update_incident(tick) {
            self.check_notifications(&change)?;
            self.restart_checkers[agent_index].check_change(&change, scan)?;
        }
        let agent = &self.agents[agent_index];
        self.log_event(|| {
            let state = agent.restarter.get_status(RestartConstraints::default()).state;
            let phases = Vec::from_iter(self.groups[0].processes.iter().map(|process| process.phase));
            format!("agent {agent_index}: {} with processes {phases:?}", state.as_str())
        });
        self.restart_checkers[agent_index].check_agent(agent, is_blocking, scan)
    }

    /// Repairs every consumer, and checks that every incident that can resolve then closes.
    pub fn check_recovery(&mut self) -> Result<()> {
        self.log_event(|| "repairing every consumer".into());
        for (group_index, group) in self.groups.iter_mut().enumerate() {
            let is_supervised = group_index == 0 && self.settings.restart_mode == RestartMode::Supervisor;
            group.repair(is_supervised, self.now);
        }
        for group_index in 0..self.groups.len() {
            self.apply_group_event(group_index, GroupEvent::ChangeRule(RuleChange::Reset));
        }
        let timing = self.settings.timing;
        let timeout = timing.get_stall_after() * 5 + timing.get_start_grace() * 3;
        for _ in 0..timing.count_scans(timeout) {
            if self.find_resolvable_incident().is_none() {
                break;
            }
            self.run_step(&Step::default())?;
        }
        let key = self.find_resolvable_incident().map(|incident| &incident.key);
        ensure!(key.is_none(), "{key:?} is still open {timeout:?} after every consumer was repaired");
        Ok(())
    }

    fn find_resolvable_incident(&self) -> Option<&Incident> {
        let mut incidents = self
            .server
            .incident_tracker
            .iter_open()
            .chain(self.agents.iter().flat_map(|agent| agent.incident_tracker.iter_open()));
        incidents.find(|incident| incident.key.kind != IncidentKind::DataLoss)
    }
}

fn check_cluster_incident(incident: &Incident, scan: &Scan) -> Result<()> {
    let is_true = incident.close_reason == Some(CloseReason::Recovered) && scan.snapshot.errors.is_empty();
    ensure!(
        incident.closed_at.is_none() || is_true,
        "the cluster's incident closes as {:?} on a scan with the fault {:?}",
        incident.close_reason,
        scan.fault
    );
    Ok(())
}
