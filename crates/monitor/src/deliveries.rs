//! Reads the evidence of deliveries that `supervise --heartbeat-when-busy` needs after a scan.

use std::sync::Arc;

use mqwarden_brokers::ByteBudget;
use mqwarden_core::{
    restart::{DeliveryCheck, DeliveryCheckResult, DeliveryObservations, UnobservableReason},
    snapshot::Member,
    track::ProbeResult,
};

use crate::ClusterMonitor;

impl ClusterMonitor {
    /// Probes `checks`, and reads the RabbitMQ channels of `members`. A failed request has no result, so it never
    /// makes a heartbeat due.
    pub async fn observe_deliveries(
        &mut self,
        checks: Vec<DeliveryCheck>,
        members: &[Arc<Member>],
        probe_budget_bytes: usize,
    ) -> DeliveryObservations {
        let mut observations = DeliveryObservations::default();
        let Some(scanner) = &mut self.scanner else { return observations };
        observations.channels = scanner.fetch_channel_deliveries(members).await.unwrap_or_default();
        let mut budget = ByteBudget(probe_budget_bytes);
        for check in checks {
            let result = match self.tracker.build_probe(&check.group, &check.partition_id, check.offsets.clone()) {
                Some(probe) => match scanner.run_probes(&[probe], &mut budget).await.pop() {
                    Some(ProbeResult::Read(read)) => match read.first_message {
                        Some(message) if message.offset < check.offsets.end => DeliveryCheckResult::Delivered,
                        _ => DeliveryCheckResult::EmptyUntil(read.reached_offset),
                    },
                    Some(ProbeResult::Denied(_)) => DeliveryCheckResult::Unobservable(UnobservableReason::ReadDenied),
                    Some(ProbeResult::Deferred) | None => continue,
                },
                None => DeliveryCheckResult::Unobservable(UnobservableReason::SqlFilter),
            };
            observations.check_results.push((check, result));
        }
        observations
    }
}
