//! Opens an incident for each notification channel that cannot send, and notifies the top-level `notify` of it.
//! It also moves the notifications of a channel that has become a mail list to the email queue.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use mqwarden_alerting::{IncidentManager, NotificationQueue};
use mqwarden_channels::QueueName;
use mqwarden_config::{Channel, Config};
use mqwarden_core::{
    Tick,
    incident::{ChannelHealth, CloseReason, IncidentKey, IncidentKind, IncidentTracker, Subject},
    records::DeliveryState,
    rules::{Recipient, Recipients},
};
use mqwarden_runtime::{error_log::DeduplicatedErrorLog, lease::run_as_leader};
use mqwarden_store::{Lease, LeaseName, Result, Store};
use tokio_util::sync::CancellationToken;

use super::runner::sleep_unless_stopped;
use crate::state::{ConfigHandle, RuleCache};

const POLL_INTERVAL: Duration = Duration::from_secs(3);

/// The name of a queue, and its number of notifications in one state.
type QueueCount = (String, DeliveryState, i64);

pub struct ChannelIncidentTask {
    pub store: Store,
    pub config: ConfigHandle,
    pub rules: RuleCache,
    pub notifications: NotificationQueue,
}

impl ChannelIncidentTask {
    pub async fn run(self, stop: CancellationToken) {
        let work = async |lease: Lease| {
            let mut incidents = IncidentManager::new(Subject::Channels, |_| true);
            let error_log = DeduplicatedErrorLog::default();
            while sleep_unless_stopped(POLL_INTERVAL, &stop).await {
                let result = self.check_channels(&lease, &mut incidents).await;
                error_log.record_result("updating channel incidents", result.err().map(|error| error.to_string()));
            }
        };
        run_as_leader(&self.store, &LeaseName::ChannelIncidents.to_string(), &stop, work).await;
    }

    async fn check_channels(&self, lease: &Lease, incidents: &mut IncidentManager) -> Result<()> {
        let config = self.config.get();
        let counts = self.store.count_undelivered_notifications().await?;
        let move_result = self.move_mail_list_notifications(lease, &config, &counts).await;
        self.update_incidents(lease, &config, &counts, incidents).await.and(move_result)
    }

    async fn update_incidents(
        &self,
        lease: &Lease,
        config: &Config,
        counts: &[QueueCount],
        incidents: &mut IncidentManager,
    ) -> Result<()> {
        let is_idle = incidents.is_idle();
        let healths = self.load_healths(config, counts, is_idle).await?;
        if is_idle && healths.is_empty() {
            return Ok(());
        }
        let mut fallback_recipients = Recipients::from_rules([&config.get_fallback_rule()]);
        let rule_set = self.rules.get_cached_rule_set();
        fallback_recipients.add_catch_all_settings(&rule_set.resolved, Subject::Channels.as_str());
        let mut evaluations = BTreeMap::new();
        for (name, health) in healths {
            let key = IncidentKey {
                subject: Subject::Channels,
                group: Some(name.as_str().into()),
                kind: IncidentKind::Outage,
            };
            let mut recipients = fallback_recipients.clone();
            recipients.targets.remove(&Recipient::Channel(name));
            evaluations.insert(key, health.evaluate_incident(recipients));
        }
        let tick = Tick { now: Timestamp::now(), elapsed: POLL_INTERVAL };
        let apply_evaluations = |tracker: &mut IncidentTracker| {
            tracker.apply_evaluations(evaluations, CloseReason::RemovedFromConfig, tick)
        };
        incidents.update_incidents(&self.notifications, lease, apply_evaluations).await
    }

    /// A mail list has no sender for a queue of its own name. Such a queue is left from when the channel was a robot,
    /// and still receives the closing notifications of the incidents that were open then.
    async fn move_mail_list_notifications(&self, lease: &Lease, config: &Config, counts: &[QueueCount]) -> Result<()> {
        let email_queue = QueueName::EMAIL;
        for (queue, _, _) in counts {
            if let Some(Channel::Email(addresses)) = config.channels.get(queue) {
                self.store.move_notifications(lease, queue, email_queue.as_str(), addresses).await?;
            }
        }
        Ok(())
    }

    /// Returns the health of each queue by name. With `is_idle`, omits those that cannot open an incident.
    async fn load_healths(
        &self,
        config: &Config,
        counts: &[QueueCount],
        is_idle: bool,
    ) -> Result<BTreeMap<String, ChannelHealth>> {
        let mut healths = BTreeMap::new();
        for (queue, _) in config.list_queues() {
            let has_backlog =
                counts.iter().any(|(name, state, _)| name == queue.as_str() && *state == DeliveryState::Pending);
            if is_idle && !has_backlog {
                continue;
            }
            let health = match self.store.get_queue_status(queue.as_str()).await?.get_current_error() {
                Some(error) => ChannelHealth::Failing { error: error.to_owned(), has_backlog },
                None => ChannelHealth::Working,
            };
            healths.insert(queue.to_string(), health);
        }
        for (name, reason) in config.iter_unusable_channels() {
            healths.insert(name.to_owned(), ChannelHealth::Unusable { reason: reason.to_owned() });
        }
        Ok(healths)
    }
}
