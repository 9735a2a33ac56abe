//! Timeouts and size limits that all parts of the store share.

use std::time::Duration;

/// How long a lease lasts without a renewal.
pub const LEASE_TTL: Duration = Duration::from_secs(10);
/// The timeout of each store operation.
pub const OPERATION_TIMEOUT: Duration = Duration::from_secs(15);
/// Keeps a statement below every database's limits on parameter count and packet size.
pub const MAX_ROWS_PER_STATEMENT: usize = 200;
