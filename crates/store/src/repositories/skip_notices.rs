//! The skip notices that wait for a supervisor or for a cluster's `on_stall` task.

use jiff::Timestamp;
use mqwarden_core::restart::SkipNotice;

use crate::{Result, Store};

/// The oldest notices beyond this count are dropped.
const MAX_PENDING_NOTICES: usize = 100;

fn build_value_name(cluster: &str) -> String {
    format!("on-stall-skips:{cluster}")
}

fn add_notice(notices: &mut Vec<SkipNotice>, notice: SkipNotice) {
    notices.retain(|pending| !pending.is_expired(notice.created_at));
    notices.push(notice);
    notices.drain(..notices.len().saturating_sub(MAX_PENDING_NOTICES));
}

impl Store {
    pub async fn add_process_skip(&self, id: &str, notice: SkipNotice) -> Result<()> {
        self.update_process_commands(id, None, |commands| add_notice(&mut commands.skips, notice)).await
    }

    pub async fn add_on_stall_skip(&self, cluster: &str, notice: SkipNotice) -> Result<()> {
        self.update_value(&build_value_name(cluster), |notices| add_notice(notices, notice)).await
    }

    /// Returns and deletes the notices of `cluster` that have not expired at `now`. Writes only if there is any.
    pub async fn take_on_stall_skips(&self, cluster: &str, now: Timestamp) -> Result<Vec<SkipNotice>> {
        let name = build_value_name(cluster);
        let mut notices: Vec<SkipNotice> = self.get_value(&name).await?.unwrap_or_default();
        if !notices.is_empty() {
            notices = self.update_value(&name, std::mem::take).await?;
        }
        notices.retain(|notice| !notice.is_expired(now));
        Ok(notices)
    }
}
