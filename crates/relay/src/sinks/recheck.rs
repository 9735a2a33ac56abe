//! Rechecks mapped rows before each send. During a broker outage rows wait in memory, and the application may send,
//! cancel or delete one meanwhile.

use std::{collections::HashSet, sync::Arc};

use mqwarden_core::delivery::{BatchLimits, DeliveryResult, InFlight};
use mqwarden_runtime::delivery::Destination;
use mqwarden_store::{
    outbox::{OutboxReader, RowSource},
    retry_queue::Row,
};

/// Skips rows that are no longer pending, and leaves their status as the application set it.
pub struct RecheckingSink<'a, D> {
    pub inner: D,
    pub reader: &'a OutboxReader,
    pub source: RowSource,
}

impl<D: Destination<Arc<Row>> + Sync> Destination<Arc<Row>> for RecheckingSink<'_, D> {
    fn get_batch_limits(&self) -> BatchLimits {
        self.inner.get_batch_limits()
    }

    async fn send(&self, batch: &[InFlight<Arc<Row>>]) -> Vec<Option<DeliveryResult>> {
        if self.reader.get_mapped_table().is_none() {
            return self.inner.send(batch).await;
        }
        let rows = Vec::from_iter(batch.iter().map(|in_flight| &*in_flight.item));
        // If the database is unreachable the batch is sent, and settling it reports the error.
        let obsolete_flags = self.reader.find_obsolete(&rows, self.source).await.unwrap_or_default();
        let Some(first_obsolete_index) = obsolete_flags.iter().position(|is_obsolete| *is_obsolete) else {
            return self.inner.send(batch).await;
        };
        let mut results = vec![None; batch.len()];
        let mut unsent_keys = HashSet::new();
        for (index, (row, is_obsolete)) in rows.iter().zip(obsolete_flags).enumerate() {
            if !is_obsolete {
                unsent_keys.extend(row.ordering_key_hash);
            } else if row.ordering_key_hash.is_none_or(|key| !unsent_keys.contains(&key)) {
                results[index] = Some(match self.source {
                    // Not `Deferred`: in the retry queue, a row that the application has marked as failed would look
                    // redriven.
                    RowSource::Table => DeliveryResult::Delivered,
                    // The next fetch deletes the row from the retry queue without recording it as sent.
                    RowSource::RetryQueue => {
                        DeliveryResult::Deferred("the row is no longer pending in its table".into())
                    }
                });
            }
        }
        if results.iter().all(Option::is_none) {
            // Each obsolete row follows a row of its key that must be sent first.
            results = self.inner.send(&batch[..first_obsolete_index]).await;
            results.resize(batch.len(), None);
        }
        results
    }
}
