//! Lag history, stored in chunks. A chunk holds 30 steps of one tier for one of 256 shards of a cluster's groups.
//! That limits both the rows written at each step and the bytes read for one month of one group.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use mqwarden_core::history::{self, Point, TIERS};
use sea_orm::{QuerySelect, Set, entity::prelude::*, sea_query::OnConflict};

use super::incidents::hash_subject;
use crate::{Error, Lease, Result, Store, limits::MAX_ROWS_PER_STATEMENT, store::with_timeout, unreadable};

#[derive(Clone, Debug, DeriveEntityModel)]
#[sea_orm(table_name = "mqwarden_history")]
pub struct Model {
    #[sea_orm(primary_key, auto_increment = false)]
    name: String,
    expires_at: i64,
    points: Vec<u8>,
}

#[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
pub enum Relation {}

impl ActiveModelBehavior for ActiveModel {}

const STEPS_PER_CHUNK: i64 = 30;
/// Short transactions with a pause between them let notifications acquire SQLite's single write lock.
const CHUNKS_PER_TRANSACTION: usize = 32;
const TRANSACTION_INTERVAL: Duration = Duration::from_millis(3);

/// Points, keyed by group hash and by step within the chunk. Stored in the postcard encoding.
type Chunk = BTreeMap<i64, Vec<(u8, Point)>>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ChunkKey {
    tier: usize,
    shard: u8,
    /// The number of chunks since the Unix epoch.
    chunk_index: i64,
}

impl ChunkKey {
    fn format_name(self, cluster: &str) -> String {
        format!("{cluster}:{}:{}:{}", self.tier, self.shard, self.chunk_index)
    }

    fn get_expiry_time(self) -> i64 {
        ((self.chunk_index + 1) * STEPS_PER_CHUNK * TIERS[self.tier].step_seconds + TIERS[self.tier].retention_seconds)
            * 1000
    }
}

impl Store {
    /// Merges `series` into `tier`. Each series holds one group's points, keyed by steps since the Unix epoch.
    pub async fn add_history(
        &self,
        lease: &Lease,
        cluster: &str,
        tier: usize,
        series: &[(&str, &[(i64, Point)])],
    ) -> Result<()> {
        let mut additions = BTreeMap::<ChunkKey, Vec<_>>::new();
        for (group, points) in series {
            let group_hash = hash_subject(cluster, group);
            for (step, point) in *points {
                let key = ChunkKey { tier, shard: group_hash as u8, chunk_index: step.div_euclid(STEPS_PER_CHUNK) };
                additions.entry(key).or_default().push((group_hash, step.rem_euclid(STEPS_PER_CHUNK) as u8, *point));
            }
        }
        for batch in Vec::from_iter(additions).chunks(CHUNKS_PER_TRANSACTION) {
            // Only the lease holder writes these chunks, so they can be read and merged outside the transaction.
            let mut chunks = self.load_chunks(batch.iter().map(|(key, _)| key.format_name(cluster)).collect()).await?;
            let mut rows = Vec::new();
            for (key, points) in batch {
                let name = key.format_name(cluster);
                let expires_at = Set(key.get_expiry_time());
                let mut chunk = chunks.remove(&name).unwrap_or_default();
                points.iter().for_each(|(group_hash, step, point)| {
                    history::insert_point(chunk.entry(*group_hash).or_default(), *step, *point)
                });
                rows.push(ActiveModel {
                    name: Set(name),
                    expires_at,
                    points: Set(postcard::to_vec(&chunk).map_err(|error| Error::History(error.into()))?),
                });
            }
            let upsert = OnConflict::column(Column::Name).update_column(Column::Points).to_owned();
            with_timeout(async {
                let transaction = self.begin_fenced_transaction(lease).await?;
                Entity::insert_many(rows).on_conflict(upsert).exec_without_returning(&transaction).await?;
                Ok(transaction.commit().await?)
            })
            .await?;
            tokio::time::sleep(TRANSACTION_INTERVAL).await;
        }
        Ok(())
    }

    async fn load_chunks(&self, names: Vec<String>) -> Result<BTreeMap<String, Chunk>> {
        let rows = self.fetch_rows(Entity::find().filter(Column::Name.is_in(names))).await?;
        let decode = |row: Model| {
            let chunk = postcard::from_bytes::<Chunk>(&row.points);
            let chunk = chunk.inspect_err(|error| unreadable::log_record("mqwarden_history", &row.name, error)).ok()?;
            Some((row.name, chunk))
        };
        Ok(rows.into_iter().filter_map(decode).collect())
    }

    /// Returns the points of `group` in `tier` within `steps`, in ascending order.
    pub async fn get_history(
        &self,
        cluster: &str,
        group: &str,
        tier: usize,
        steps: std::ops::RangeInclusive<i64>,
    ) -> Result<Vec<(i64, Point)>> {
        Ok(self.get_histories(cluster, &[group], tier, steps).await?.pop().unwrap_or_default())
    }

    /// Returns the shard of `group`. Reading all groups of one shard costs about as much as reading one of them.
    pub fn get_history_shard(cluster: &str, group: &str) -> u8 {
        hash_subject(cluster, group) as u8
    }

    /// Returns the result of `get_history` for each of `groups`. Consecutive groups of one shard share a query.
    pub async fn get_histories(
        &self,
        cluster: &str,
        groups: &[&str],
        tier: usize,
        steps: std::ops::RangeInclusive<i64>,
    ) -> Result<Vec<Vec<(i64, Point)>>> {
        let group_hashes = Vec::from_iter(groups.iter().map(|group| hash_subject(cluster, group)));
        let shards = Vec::from_iter(group_hashes.chunk_by(|left, right| *left as u8 == *right as u8));
        let chunk_indexes = steps.start().div_euclid(STEPS_PER_CHUNK)..=steps.end().div_euclid(STEPS_PER_CHUNK);
        let mut histories = Vec::with_capacity(groups.len());
        for shard_hashes in shards {
            let shard = shard_hashes[0] as u8;
            let format_name = |chunk_index| ChunkKey { tier, shard, chunk_index }.format_name(cluster);
            let names = Vec::from_iter(chunk_indexes.clone().map(format_name));
            let chunks = self.load_chunks(names.clone()).await?;
            for group_hash in shard_hashes {
                let points = chunk_indexes.clone().zip(&names).flat_map(|(chunk_index, name)| {
                    let points = chunks.get(name).and_then(|chunk| chunk.get(group_hash)).into_iter().flatten();
                    points.map(move |(step, point)| (chunk_index * STEPS_PER_CHUNK + i64::from(*step), *point))
                });
                histories.push(points.filter(|(step, _)| steps.contains(step)).collect());
            }
        }
        Ok(histories)
    }

    pub async fn prune_history(&self, now: Timestamp) -> Result<()> {
        loop {
            let expired =
                Entity::find().filter(Column::ExpiresAt.lt(now.as_millisecond())).limit(MAX_ROWS_PER_STATEMENT as u64);
            let names = expired.select_only().column(Column::Name).into_tuple::<String>();
            let names = with_timeout(async { Ok(names.all(&self.db).await?) }).await?;
            if names.is_empty() {
                return Ok(());
            }
            self.delete_rows(Entity::delete_many().filter(Column::Name.is_in(names))).await?;
            tokio::time::sleep(TRANSACTION_INTERVAL).await;
        }
    }
}
