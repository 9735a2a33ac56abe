//! The positions of skipped messages that have been retried or dropped, so that a search does not report them as consumed.

use jiff::Timestamp;
use mqwarden_core::records::{SkipRecord, SkippedFilter};
use sea_orm::{NotSet, QueryOrder, QuerySelect, Set, entity::prelude::*};

use super::skipped::hash_bytes;
use crate::{Result, Store, sql, store::with_timeout, unreadable};

#[derive(Clone, Debug, DeriveEntityModel)]
#[sea_orm(table_name = "mqwarden_skip_records")]
pub struct Model {
    #[sea_orm(primary_key)]
    id: i64,
    cluster_hash: i64,
    message_id: i64,
    created_at: i64,
    body: String,
}

#[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
pub enum Relation {}

impl ActiveModelBehavior for ActiveModel {}

impl Store {
    /// Records the positions of the skipped messages `numbers`. Call it before they are deleted. It can be repeated.
    pub async fn add_skip_records(&self, numbers: &[i64], is_dropped: bool) -> Result<()> {
        for numbers in numbers.chunks(sql::MAX_LIST_LENGTH) {
            let mut rows = Vec::new();
            for skipped in self.fetch_skipped_messages(numbers).await? {
                let Some(record) = skipped.to_skip_record(is_dropped) else { continue };
                rows.push(ActiveModel {
                    id: NotSet,
                    cluster_hash: Set(hash_bytes(skipped.cluster.as_bytes())),
                    message_id: Set(hash_bytes(skipped.message.id.as_bytes())),
                    created_at: Set(Timestamp::now().as_millisecond()),
                    body: Set(serde_json::to_string(&record)?),
                });
            }
            with_timeout(async {
                let transaction = self.begin_write_transaction().await?;
                for row in rows {
                    Entity::insert(row).exec_without_returning(&transaction).await?;
                }
                Ok(transaction.commit().await?)
            })
            .await?;
        }
        Ok(())
    }

    /// Returns the skips of the messages with `message_id`: up to `limit` whose message is stored, and then up to `limit`
    /// whose message was retried or dropped. Each part is newest first.
    pub async fn list_skip_records(&self, cluster: &str, message_id: &str, limit: u64) -> Result<Vec<SkipRecord>> {
        let filter = SkippedFilter { cluster: Some(cluster), message_id: Some(message_id), ..SkippedFilter::default() };
        let stored = self.list_newest_skipped_messages(&filter, limit).await?;
        let query = Entity::find()
            .filter(Column::ClusterHash.eq(hash_bytes(cluster.as_bytes())))
            .filter(Column::MessageId.eq(hash_bytes(message_id.as_bytes())));
        let rows = self.fetch_rows(query.order_by_desc(Column::Id).limit(limit)).await?;
        let mut records = Vec::from_iter(stored.iter().filter_map(|skipped| skipped.to_skip_record(false)));
        let decode_row = |row: &Model| -> Option<SkipRecord> {
            unreadable::decode_record("mqwarden_skip_records", row.id, &row.body)
        };
        records.extend(rows.iter().filter_map(decode_row));
        Ok(records)
    }

    pub async fn prune_skip_records(&self, created_before: Timestamp) -> Result<()> {
        self.delete_rows(Entity::delete_many().filter(Column::CreatedAt.lt(created_before.as_millisecond()))).await
    }
}
