//! The `on_poison` trial and the recent skips of each group, which its replicas share.

use mqwarden_core::restart::Trial;
use xxhash_rust::xxh3::xxh3_128;

use crate::{Result, Store};

impl Store {
    /// Calls `update` with the trial of `group` in `cluster` while its row is locked, and stores the changed trial.
    pub async fn update_trial<R>(&self, cluster: &str, group: &str, update: impl FnOnce(&mut Trial) -> R) -> Result<R> {
        // A group name can exceed the length of the key column.
        let name = format!("trial:{:032x}", xxh3_128(format!("{cluster}\0{group}").as_bytes()));
        self.update_value(&name, update).await
    }
}
