//! Failover between the nodes of a cluster.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Result, anyhow};

pub struct Nodes<T> {
    addresses: Vec<T>,
    /// The node to try first. It advances when that node fails, so an unreachable node costs one timeout.
    preferred_index: AtomicUsize,
}

impl<T: std::fmt::Display> Nodes<T> {
    /// `addresses` must not be empty.
    pub fn new(addresses: Vec<T>) -> Self {
        Self { addresses, preferred_index: AtomicUsize::new(0) }
    }

    pub fn get_preferred(&self) -> &T {
        &self.addresses[self.preferred_index.load(Relaxed)]
    }

    /// Returns the first success of `request`, or an error that names every node.
    pub async fn try_each<'a, R, F>(&'a self, request: impl Fn(&'a T) -> F) -> Result<R>
    where
        F: Future<Output = Result<R>>,
    {
        let node_count = self.addresses.len();
        let first_index = self.preferred_index.load(Relaxed);
        let mut errors = Vec::new();
        for offset in 0..node_count {
            let index = (first_index + offset) % node_count;
            let address = &self.addresses[index];
            match request(address).await {
                Ok(response) => return Ok(response),
                Err(error) => errors.push(format!("{address}: {error:#}")),
            }
            self.preferred_index.compare_exchange(index, (index + 1) % node_count, Relaxed, Relaxed).ok();
        }
        // Sorted, so that the text does not depend on `first_index`.
        errors.sort();
        Err(anyhow!(errors.join("; ")))
    }
}
