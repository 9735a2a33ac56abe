//! Where a skip keeps its messages.

use mqwarden_api::error::ServiceError;
use mqwarden_core::records::{AuditEntry, SkipState, SkippedFilter, SkippedMessage};
use mqwarden_store::Store;

/// Durable storage for skipped messages. A method returns only after its change is committed.
pub trait SkipStorage: Sync {
    /// Returns the newest `limit` messages of `group` in `cluster`, newest first and without payloads.
    fn list_newest(
        &self,
        cluster: &str,
        group: &str,
        limit: u64,
    ) -> impl Future<Output = Result<Vec<SkippedMessage>, ServiceError>> + Send;

    /// As `Store::save_skipped_messages`.
    fn save_messages(&self, messages: &[SkippedMessage])
    -> impl Future<Output = Result<Vec<i64>, ServiceError>> + Send;

    /// As `Store::set_skipped_state`.
    fn set_state(
        &self,
        numbers: &[i64],
        state: SkipState,
        audit_entry: &AuditEntry,
    ) -> impl Future<Output = Result<(), ServiceError>> + Send;
}

impl SkipStorage for Store {
    async fn list_newest(&self, cluster: &str, group: &str, limit: u64) -> Result<Vec<SkippedMessage>, ServiceError> {
        let filter = SkippedFilter { cluster: Some(cluster), group: Some(group), ..SkippedFilter::default() };
        Ok(self.list_newest_skipped_messages(&filter, limit).await?)
    }

    async fn save_messages(&self, messages: &[SkippedMessage]) -> Result<Vec<i64>, ServiceError> {
        Ok(self.save_skipped_messages(messages).await?)
    }

    async fn set_state(&self, numbers: &[i64], state: SkipState, audit_entry: &AuditEntry) -> Result<(), ServiceError> {
        Ok(self.set_skipped_state(numbers, state, audit_entry).await?)
    }
}
