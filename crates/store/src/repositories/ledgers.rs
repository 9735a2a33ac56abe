//! For each dead-letter topic, the offsets that have been redriven or dropped.

use std::collections::BTreeMap;

use jiff::Timestamp;
use mqwarden_core::redrive::Ledger;
use sea_orm::{Set, entity::prelude::*, sea_query::OnConflict};

use super::{
    checkpoints::{decode_compressed, encode_compressed},
    incidents::hash_subject,
};
use crate::{Lease, Result, Store, sql, store::with_timeout, unreadable};

#[derive(Clone, Debug, DeriveEntityModel)]
#[sea_orm(table_name = "mqwarden_ledgers")]
pub struct Model {
    #[sea_orm(primary_key, auto_increment = false)]
    topic_hash: i64,
    cluster_hash: i64,
    topic: String,
    updated_at: i64,
    body: Vec<u8>,
}

#[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
pub enum Relation {}

impl ActiveModelBehavior for ActiveModel {}

impl Model {
    /// An unreadable ledger counts as empty, so that its dead letters are listed again instead of being hidden.
    fn decode_ledger(&self) -> Ledger {
        let log_error = |error: &crate::Error| unreadable::log_record("mqwarden_ledgers", &self.topic, error);
        decode_compressed(&self.body).inspect_err(log_error).unwrap_or_default()
    }
}

/// Replaces the ledger of `topic`, or deletes it if `ledger` is empty.
pub(super) async fn write_ledger(db: &impl ConnectionTrait, cluster: &str, topic: &str, ledger: &Ledger) -> Result<()> {
    let topic_hash = hash_subject(cluster, topic);
    if ledger.is_empty() {
        return Ok(Entity::delete_by_id(topic_hash).exec(db).await.map(drop)?);
    }
    let body = encode_compressed(ledger)?;
    sql::check_row_size(db, body.len()).await?;
    let row = ActiveModel {
        topic_hash: Set(topic_hash),
        cluster_hash: Set(hash_subject(cluster, "")),
        topic: Set(topic.to_owned()),
        updated_at: Set(Timestamp::now().as_millisecond()),
        body: Set(body),
    };
    let upsert = OnConflict::column(Column::TopicHash).update_columns([Column::UpdatedAt, Column::Body]).to_owned();
    Ok(Entity::insert(row).on_conflict(upsert).exec_without_returning(db).await.map(drop)?)
}

impl Store {
    pub async fn load_ledger(&self, cluster: &str, topic: &str) -> Result<Ledger> {
        let rows = self.fetch_rows(Entity::find_by_id(hash_subject(cluster, topic))).await?;
        Ok(rows.first().map(Model::decode_ledger).unwrap_or_default())
    }

    /// Returns the ledgers of `cluster`, by topic.
    pub async fn load_ledgers(&self, cluster: &str) -> Result<BTreeMap<String, Ledger>> {
        let rows = self.fetch_rows(Entity::find().filter(Column::ClusterHash.eq(hash_subject(cluster, "")))).await?;
        Ok(rows.iter().map(|row| (row.topic.clone(), row.decode_ledger())).collect())
    }

    pub async fn save_ledger(&self, lease: &Lease, cluster: &str, topic: &str, ledger: &Ledger) -> Result<()> {
        with_timeout(async {
            let transaction = self.begin_fenced_transaction(lease).await?;
            write_ledger(&transaction, cluster, topic, ledger).await?;
            Ok(transaction.commit().await?)
        })
        .await
    }

    /// A server saves the ledger of each existing topic periodically, so this deletes those of removed topics only.
    pub async fn prune_ledgers(&self, updated_before: Timestamp) -> Result<()> {
        self.delete_rows(Entity::delete_many().filter(Column::UpdatedAt.lt(updated_before.as_millisecond()))).await
    }
}
