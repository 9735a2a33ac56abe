//! Logging for operations that are retried in a loop.

use mqwarden_i18n::sanitize_text;
use parking_lot::Mutex;

/// Logs an error when it first occurs, when it changes and when it ends, but not each time it repeats.
#[derive(Default)]
pub struct DeduplicatedErrorLog {
    last_error: Mutex<Option<String>>,
}

impl DeduplicatedErrorLog {
    /// Records the result of one attempt, where `None` is success. `operation` is a constant description, and the
    /// current span identifies the cluster, pipeline or channel.
    pub fn record_result(&self, operation: &str, error: Option<String>) {
        let mut last_error = self.last_error.lock();
        if *last_error == error {
            return;
        }
        match &error {
            Some(error) => tracing::warn!(operation, error = %sanitize_text(error), "operation failed"),
            None => tracing::info!(operation, "operation recovered"),
        }
        *last_error = error;
    }

    /// Returns the error of the last attempt, if it failed.
    pub fn get_error(&self) -> Option<String> {
        self.last_error.lock().clone()
    }

    /// Discards the last error without logging a recovery.
    pub fn clear(&self) {
        *self.last_error.lock() = None;
    }
}
