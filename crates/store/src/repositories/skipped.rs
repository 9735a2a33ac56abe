//! Skipped messages. Retention never deletes one: it stays until it is retried or dropped.

use jiff::Timestamp;
use mqwarden_core::records::{AuditEntry, SkipPosition, SkipState, SkippedFilter, SkippedMessage, SkippedSummary};
use sea_orm::{
    DatabaseTransaction, NotSet, QueryOrder, QuerySelect, QueryTrait, Set, entity::prelude::*, sea_query::ExprTrait,
};

use super::{incidents::hash_subject, values::save_value};
use crate::{Result, Store, sql, store::with_timeout, unreadable};

const TABLE: &str = "mqwarden_skipped";
/// The row of `mqwarden_values` whose lock serializes the inserts.
const LOCK_VALUE_NAME: &str = "last skip";

#[derive(Clone, Debug, DeriveEntityModel)]
#[sea_orm(table_name = "mqwarden_skipped")]
pub struct Model {
    #[sea_orm(primary_key)]
    id: i64,
    cluster_hash: i64,
    group_hash: i64,
    fingerprint: i64,
    message_id: i64,
    message_key: i64,
    /// It overrides the state in `body`.
    state: String,
    body: String,
    payload: Vec<u8>,
}

#[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
pub enum Relation {}

impl ActiveModelBehavior for ActiveModel {}

pub(super) fn hash_bytes(bytes: &[u8]) -> i64 {
    hash_subject("", &String::from_utf8_lossy(bytes))
}

fn decode_row(number: i64, state: &str, body: &str) -> Option<SkippedMessage> {
    let message: SkippedMessage = unreadable::decode_record(TABLE, number, body)?;
    Some(SkippedMessage { number, state: state.parse().unwrap_or(SkipState::Unconfirmed), ..message })
}

fn select_rows(filter: &SkippedFilter) -> Select<Entity> {
    Entity::find()
        .apply_if(filter.cluster, |query, name| query.filter(Column::ClusterHash.eq(hash_bytes(name.as_bytes()))))
        .apply_if(filter.group, |query, name| query.filter(Column::GroupHash.eq(hash_bytes(name.as_bytes()))))
        .apply_if(filter.state, |query, state| query.filter(Column::State.eq(state.as_str())))
        .apply_if(filter.key, |query, key| query.filter(Column::MessageKey.eq(hash_bytes(key))))
        .apply_if(filter.message_id, |query, id| query.filter(Column::MessageId.eq(hash_bytes(id.as_bytes()))))
        .apply_if(filter.after_number, |query, number| query.filter(Column::Id.gt(number)))
}

/// Inserts `skipped`, or updates the row of an earlier attempt to skip the same message. Returns the row id.
async fn upsert_message(transaction: &DatabaseTransaction, skipped: &SkippedMessage) -> Result<i64> {
    let filter = SkippedFilter { cluster: Some(&skipped.cluster), group: Some(&skipped.group), ..Default::default() };
    let existing_ids = select_rows(&filter).filter(Column::Fingerprint.eq(skipped.fingerprint));
    let existing_id = existing_ids.select_only().column(Column::Id).into_tuple::<i64>().one(transaction).await?;
    let body = serde_json::to_string(skipped)?;
    // Two RabbitMQ messages can be identical, so an equal fingerprint does not prove that this one is stored.
    if let Some(id) = existing_id.filter(|_| matches!(skipped.position, SkipPosition::Log { .. })) {
        let update = Entity::update_many().col_expr(Column::Body, Expr::value(body)).filter(Column::Id.eq(id));
        update.exec(transaction).await?;
        return Ok(id);
    }
    let message = &skipped.message;
    sql::check_row_size(transaction, body.len() + message.payload.len()).await?;
    let row = ActiveModel {
        id: NotSet,
        cluster_hash: Set(hash_bytes(skipped.cluster.as_bytes())),
        group_hash: Set(hash_bytes(skipped.group.as_bytes())),
        fingerprint: Set(skipped.fingerprint),
        message_id: Set(hash_bytes(message.id.as_bytes())),
        message_key: Set(message.key.as_ref().map_or(0, |key| hash_bytes(&key.0))),
        state: Set(skipped.state.as_str().to_owned()),
        body: Set(body),
        payload: Set(message.payload.to_vec()),
    };
    Ok(Entity::insert(row).exec(transaction).await?.last_insert_id)
}

impl Store {
    /// Stores `messages` in one transaction, and returns their numbers. A Kafka or RocketMQ message that is already
    /// stored keeps its number and its state. A RabbitMQ message always gets a new row.
    pub async fn save_skipped_messages(&self, messages: &[SkippedMessage]) -> Result<Vec<i64>> {
        with_timeout(async {
            let transaction = self.begin_write_transaction().await?;
            save_value(&transaction, LOCK_VALUE_NAME, &Timestamp::now()).await?;
            let mut numbers = Vec::with_capacity(messages.len());
            for message in messages {
                numbers.push(upsert_message(&transaction, message).await?);
            }
            transaction.commit().await?;
            Ok(numbers)
        })
        .await
    }

    /// Sets the state of the messages `numbers`, except those that are `Skipped`, and records `audit_entry`.
    pub async fn set_skipped_state(&self, numbers: &[i64], state: SkipState, audit_entry: &AuditEntry) -> Result<()> {
        with_timeout(async {
            let transaction = self.begin_audited_transaction(audit_entry).await?;
            for numbers in numbers.chunks(sql::MAX_LIST_LENGTH) {
                Entity::update_many()
                    .col_expr(Column::State, Expr::value(state.as_str()))
                    .filter(Column::Id.is_in(numbers.iter().copied()))
                    .filter(Column::State.ne(SkipState::Skipped.as_str()))
                    .exec(&transaction)
                    .await?;
            }
            Ok(transaction.commit().await?)
        })
        .await
    }

    async fn fetch_without_payloads(&self, query: Select<Entity>) -> Result<Vec<SkippedMessage>> {
        let query = query.select_only().columns([Column::Id, Column::State, Column::Body]);
        let rows = with_timeout(async { Ok(query.into_tuple::<(i64, String, String)>().all(&self.db).await?) }).await?;
        Ok(rows.iter().filter_map(|(number, state, body)| decode_row(*number, state, body)).collect())
    }

    /// Returns the messages `numbers` without payloads. `numbers` has at most `sql::MAX_LIST_LENGTH` items.
    pub(super) async fn fetch_skipped_messages(&self, numbers: &[i64]) -> Result<Vec<SkippedMessage>> {
        self.fetch_without_payloads(Entity::find().filter(Column::Id.is_in(numbers.iter().copied()))).await
    }

    /// Returns one page of the messages that match `filter`, oldest first and without payloads.
    pub async fn list_skipped_messages(
        &self,
        filter: &SkippedFilter<'_>,
        offset: u64,
        limit: u64,
    ) -> Result<Vec<SkippedMessage>> {
        self.fetch_without_payloads(select_rows(filter).order_by_asc(Column::Id).offset(offset).limit(limit)).await
    }

    /// Returns the newest `limit` messages that match `filter`, newest first and without payloads.
    pub async fn list_newest_skipped_messages(
        &self,
        filter: &SkippedFilter<'_>,
        limit: u64,
    ) -> Result<Vec<SkippedMessage>> {
        self.fetch_without_payloads(select_rows(filter).order_by_desc(Column::Id).limit(limit)).await
    }

    pub async fn count_skipped_messages(&self, filter: &SkippedFilter<'_>) -> Result<u64> {
        let query = select_rows(filter).select_only().expr(Column::Id.count()).into_tuple::<i64>();
        with_timeout(async { Ok(query.one(&self.db).await?.unwrap_or(0) as u64) }).await
    }

    /// Returns the message `number` with its payload. The caller checks its `cluster` and `group`.
    pub async fn get_skipped_message(&self, number: i64) -> Result<Option<SkippedMessage>> {
        let row = with_timeout(async { Ok(Entity::find_by_id(number).one(&self.db).await?) }).await?;
        Ok(row.and_then(|row| {
            let mut skipped = decode_row(row.id, &row.state, &row.body)?;
            skipped.message.payload = row.payload.into();
            Some(skipped)
        }))
    }

    /// Returns a summary for each group that has skipped messages, in `cluster` or else in all clusters.
    pub async fn summarize_skipped_messages(&self, cluster: Option<&str>) -> Result<Vec<SkippedSummary>> {
        let query = select_rows(&SkippedFilter { cluster, ..Default::default() })
            .select_only()
            .expr_as(Expr::col(Column::Id).max(), "newest_id")
            .expr_as(Column::Id.count(), "message_count")
            .group_by(Column::ClusterHash)
            .group_by(Column::GroupHash)
            .into_tuple::<(i64, i64)>();
        let counts = with_timeout(async { Ok(query.all(&self.db).await?) }).await?;
        let mut summaries = Vec::with_capacity(counts.len());
        for counts in counts.chunks(sql::MAX_LIST_LENGTH) {
            let newest_rows = Entity::find().filter(Column::Id.is_in(counts.iter().map(|(number, _)| *number)));
            for newest in self.fetch_without_payloads(newest_rows).await? {
                let count = counts.iter().find(|(number, _)| *number == newest.number).map_or(0, |(_, count)| *count);
                summaries.push(SkippedSummary { count: count as u64, newest });
            }
        }
        summaries.sort_by_key(|summary| (summary.newest.cluster.clone(), summary.newest.group.clone()));
        Ok(summaries)
    }

    /// Deletes those of the messages `numbers` that belong to `group` in `cluster`, and returns their count. Records
    /// `audit_entry` in the same transaction.
    pub async fn delete_skipped_messages(
        &self,
        cluster: &str,
        group: &str,
        numbers: &[i64],
        audit_entry: Option<&AuditEntry>,
    ) -> Result<u64> {
        with_timeout(async {
            let transaction = match audit_entry {
                Some(audit_entry) => self.begin_audited_transaction(audit_entry).await?,
                None => self.begin_write_transaction().await?,
            };
            let mut deleted_count = 0;
            for numbers in numbers.chunks(sql::MAX_LIST_LENGTH) {
                let delete = Entity::delete_many()
                    .filter(Column::ClusterHash.eq(hash_bytes(cluster.as_bytes())))
                    .filter(Column::GroupHash.eq(hash_bytes(group.as_bytes())))
                    .filter(Column::Id.is_in(numbers.iter().copied()));
                deleted_count += delete.exec(&transaction).await?.rows_affected;
            }
            transaction.commit().await?;
            Ok(deleted_count)
        })
        .await
    }
}
