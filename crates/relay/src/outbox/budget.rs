//! Bounds the memory used by ingest requests that are being read or are waiting for a commit.

use std::{sync::Arc, time::Duration};

use mqwarden_api::ServiceError;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Enough for two batches of the maximum size.
const CAPACITY_BYTES: usize = 64 << 20;
const RESERVE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct ByteBudget(Arc<Semaphore>);

/// Bytes reserved from a `ByteBudget`. Dropping the reservation releases them.
pub struct Reservation(OwnedSemaphorePermit);

impl Default for ByteBudget {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(CAPACITY_BYTES)))
    }
}

impl ByteBudget {
    /// Waits up to `RESERVE_TIMEOUT` until `byte_count` bytes are free.
    pub async fn reserve_bytes(&self, byte_count: usize) -> Result<Reservation, ServiceError> {
        let acquire = self.0.clone().acquire_many_owned(byte_count.min(CAPACITY_BYTES) as u32);
        match tokio::time::timeout(RESERVE_TIMEOUT, acquire).await {
            Ok(Ok(permit)) => Ok(Reservation(permit)),
            _ => Err(build_full_error()),
        }
    }

    /// Changes `reservation` to `byte_count` bytes, the size of a request once it is decoded.
    pub fn resize_reservation(&self, reservation: &mut Reservation, byte_count: usize) -> Result<(), ServiceError> {
        let reserved_count = reservation.0.num_permits();
        if byte_count <= reserved_count {
            drop(reservation.0.split(reserved_count - byte_count));
            return Ok(());
        }
        // Waiting here could deadlock with the requests that wait for this reservation.
        let missing_count = byte_count.min(CAPACITY_BYTES) - reserved_count;
        let permit = self.0.clone().try_acquire_many_owned(missing_count as u32).map_err(|_| build_full_error())?;
        reservation.0.merge(permit);
        Ok(())
    }
}

fn build_full_error() -> ServiceError {
    ServiceError::OutboxFull(format!(
        "{} MiB of requests are being read or are waiting for the database; send again shortly",
        CAPACITY_BYTES >> 20
    ))
}
