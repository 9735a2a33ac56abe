//! The two stages of a pipeline.

use std::ops::Index;

use mqwarden_runtime::error_log::DeduplicatedErrorLog;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Delivers from the outbox's table or the route's subscription.
    Primary,
    /// Delivers from the retry queue.
    Retry,
}

/// One `T` for each `Stage`.
#[derive(Default)]
pub struct PerStage<T> {
    primary: T,
    retry: T,
}

impl<T> PerStage<T> {
    pub fn iter(&self) -> impl Iterator<Item = (Stage, &T)> {
        [(Stage::Primary, &self.primary), (Stage::Retry, &self.retry)].into_iter()
    }
}

impl<T> Index<Stage> for PerStage<T> {
    type Output = T;

    fn index(&self, stage: Stage) -> &T {
        match stage {
            Stage::Primary => &self.primary,
            Stage::Retry => &self.retry,
        }
    }
}

/// The current errors of one stage.
#[derive(Default)]
pub struct StageErrors {
    pub source: DeduplicatedErrorLog,
    pub destination: DeduplicatedErrorLog,
}

impl StageErrors {
    /// Called before each attempt to acquire the lease, since any error belongs to a lease term that has ended.
    pub fn clear(&self) {
        self.source.clear();
        self.destination.clear();
    }
}
