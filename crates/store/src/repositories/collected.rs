//! Dead letters that have been moved from a RabbitMQ queue into the store. Retention never deletes one.

use std::collections::BTreeMap;

use mqwarden_core::message::Message;
use sea_orm::{QueryOrder, QuerySelect, entity::prelude::*, sea_query::ExprTrait};

use super::incidents::hash_subject;
use crate::{Result, Store, sql, store::with_timeout};

/// The payload bytes of one page. A single larger message is still returned.
const MAX_PAGE_BYTES: i64 = 8 << 20;

#[derive(Clone, Debug, DeriveEntityModel)]
#[sea_orm(table_name = "mqwarden_collected")]
pub struct Model {
    #[sea_orm(primary_key)]
    id: i64,
    cluster_hash: i64,
    queue_hash: i64,
    queue: String,
    size: i64,
    envelope: String,
    payload: Vec<u8>,
}

#[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
pub enum Relation {}

impl ActiveModelBehavior for ActiveModel {}

/// The collected messages of one queue.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CollectedCount {
    pub count: u64,
    pub last_number: i64,
}

fn select_queue(cluster: &str, queue: &str) -> Select<Entity> {
    Entity::find()
        .filter(Column::ClusterHash.eq(hash_subject(cluster, "")))
        .filter(Column::QueueHash.eq(hash_subject(cluster, queue)))
}

/// A row whose envelope is invalid is still returned, so that it can be dropped.
fn decode_row(row: Model) -> (i64, Message) {
    let message = serde_json::from_str(&row.envelope).unwrap_or_else(|_| Message {
        decode_error: Some("the stored envelope is not valid JSON".into()),
        ..Message::default()
    });
    (row.id, Message { payload: row.payload.into(), ..message })
}

pub(super) async fn insert_messages(
    db: &impl ConnectionTrait,
    cluster: &str,
    queue: &str,
    messages: &[Message],
) -> Result<()> {
    let hashes = format!("{}, {}", hash_subject(cluster, ""), hash_subject(cluster, queue));
    let mut rows = Vec::with_capacity(messages.len());
    for message in messages {
        let values: Vec<Value> =
            vec![queue.into(), serde_json::to_string(message)?.into(), message.payload.to_vec().into()];
        rows.push((format!("({hashes}, {}, ?, ?, ?)", message.estimate_size()), values));
    }
    let target = "mqwarden_collected (cluster_hash, queue_hash, size, queue, envelope, payload)";
    sql::insert_rows(db, target, rows.into_iter()).await
}

pub(super) async fn delete_messages(db: &impl ConnectionTrait, numbers: &[i64]) -> Result<()> {
    for numbers in numbers.chunks(sql::MAX_LIST_LENGTH) {
        Entity::delete_many().filter(Column::Id.is_in(numbers.iter().copied())).exec(db).await?;
    }
    Ok(())
}

impl Store {
    /// Returns the counts of `cluster`, by the name that a scan gives each queue.
    pub async fn count_collected_messages(&self, cluster: &str) -> Result<BTreeMap<String, CollectedCount>> {
        let counts = Entity::find()
            .filter(Column::ClusterHash.eq(hash_subject(cluster, "")))
            .select_only()
            .expr_as(Expr::col(Column::Id).max(), "last_id")
            .expr_as(Column::Id.count(), "message_count")
            .group_by(Column::QueueHash)
            .into_tuple::<(i64, i64)>();
        with_timeout(async {
            let mut counts_by_queue = BTreeMap::new();
            for (last_number, count) in counts.all(&self.db).await? {
                let name = Entity::find_by_id(last_number).select_only().column(Column::Queue).into_tuple::<String>();
                if let Some(queue) = name.one(&self.db).await? {
                    counts_by_queue.insert(queue, CollectedCount { count: count as u64, last_number });
                }
            }
            Ok(counts_by_queue)
        })
        .await
    }

    /// Returns up to `limit` messages of `queue` whose numbers are above `after_number`, with those numbers, in order.
    pub async fn list_collected_messages(
        &self,
        cluster: &str,
        queue: &str,
        after_number: i64,
        limit: u64,
    ) -> Result<Vec<(i64, Message)>> {
        let rows = select_queue(cluster, queue).filter(Column::Id.gt(after_number)).order_by_asc(Column::Id);
        let sizes = rows.clone().select_only().column(Column::Size).limit(limit).into_tuple::<i64>();
        let sizes = with_timeout(async { Ok(sizes.all(&self.db).await?) }).await?;
        let preceding_bytes =
            sizes.iter().scan(0, |total: &mut i64, size| Some(std::mem::replace(total, *total + *size)));
        let row_count = preceding_bytes.take_while(|bytes| *bytes < MAX_PAGE_BYTES).count();
        Ok(self.fetch_rows(rows.limit(row_count as u64)).await?.into_iter().map(decode_row).collect())
    }
}
