//! The leases that exclude other redrives of the same sources, in any process that shares the store.

use std::{collections::BTreeSet, time::Duration};

use mqwarden_api::{ServiceError, redrives::SourceExtent};
use mqwarden_runtime::lease::LeaseGuard;
use mqwarden_store::{LEASE_TTL, Lease, LeaseName, Store};
use tokio::time::{Instant, sleep};

use super::Redriver;

const ACQUIRE_INTERVAL: Duration = Duration::from_millis(200);

/// Dropping it releases the leases in the background.
pub struct SourceLeases {
    store: Store,
    leases: Vec<(String, Lease, LeaseGuard<Store>)>,
}

impl SourceLeases {
    /// Returns the lease that fences the writes for `source`.
    pub(super) fn find_lease(&self, source: &SourceExtent) -> Option<&Lease> {
        self.leases.iter().find(|(name, ..)| *name == source.name).map(|(_, lease, _)| lease)
    }

    /// Renews the leases until another process has acquired one. A store outage does not end it, since writes are fenced.
    pub(super) async fn renew_until_lost(&self) {
        loop {
            sleep(LEASE_TTL / 4).await;
            for (_, lease, _) in &self.leases {
                if let Err(mqwarden_store::Error::LeaseLost) = self.store.renew_lease(lease).await {
                    return;
                }
            }
        }
    }

    pub async fn release(self) {
        for (.., guard) in self.leases {
            guard.release().await;
        }
    }
}

impl Redriver {
    /// Acquires the lease of each of `sources`. Fails with `Conflict` if one is still held after `timeout`.
    pub async fn lock_sources(
        &self,
        sources: &[SourceExtent],
        timeout: Duration,
    ) -> Result<SourceLeases, ServiceError> {
        let deadline = Instant::now() + timeout;
        loop {
            match self.try_lock_sources(sources).await {
                Err(ServiceError::Conflict(_)) if Instant::now() < deadline => sleep(ACQUIRE_INTERVAL).await,
                result => return result,
            }
        }
    }

    async fn try_lock_sources(&self, sources: &[SourceExtent]) -> Result<SourceLeases, ServiceError> {
        let mut held = SourceLeases { store: self.store.clone(), leases: Vec::new() };
        for name in BTreeSet::from_iter(sources.iter().map(|source| source.name.clone())) {
            let source_hash = xxhash_rust::xxh3::xxh3_64(format!("{}\0{name}", self.cluster_key).as_bytes());
            let Some(lease) = self.store.acquire_lease(&LeaseName::Redrive { source_hash }.to_string()).await? else {
                held.release().await;
                return Err(ServiceError::Conflict(format!(
                    "another redrive or listing of {name} is running; wait for it, or cancel it"
                )));
            };
            held.leases.push((name, lease.clone(), LeaseGuard::new(self.store.clone(), lease)));
        }
        Ok(held)
    }
}
