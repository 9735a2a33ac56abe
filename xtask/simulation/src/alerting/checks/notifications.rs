//! Each recipient is notified once that an incident has opened, and once that it has closed.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use mqwarden_core::{
    incident::{Change, Event, Incident},
    rules::Recipient,
};

#[derive(Default)]
pub struct NotificationChecker {
    /// By incident id, the recipients whose last notification reports the incident as open.
    open_recipients: BTreeMap<String, BTreeSet<Recipient>>,
}

impl NotificationChecker {
    pub fn check_change(&mut self, change: &Change) -> Result<()> {
        for (recipient, notification) in
            change.notifications.iter().filter(|(_, notification)| notification.event != Event::Reported)
        {
            let recipients = self.open_recipients.entry(notification.incident_id.clone()).or_default();
            let is_in_order = match notification.event {
                Event::Opened => recipients.insert(recipient.clone()),
                event if event.is_closing() => recipients.remove(recipient),
                _ => recipients.contains(recipient),
            };
            ensure!(
                is_in_order,
                "{recipient:?} is sent {:?} out of order for {:?}",
                notification.event,
                notification.key
            );
        }
        if let Some(incident) = change.incident.as_ref().filter(|incident| incident.closed_at.is_some()) {
            let recipients = self.open_recipients.remove(&incident.id).unwrap_or_default();
            ensure!(recipients.is_empty(), "{:?} closes without a notification to {recipients:?}", incident.key);
        }
        Ok(())
    }

    pub fn is_announced(&self, incident: Option<&Incident>, recipients: &BTreeSet<Recipient>) -> bool {
        let notified = incident.and_then(|incident| self.open_recipients.get(&incident.id));
        notified.is_some_and(|notified| notified.is_superset(recipients))
    }
}
