//! Silences, which suppress notifications until they expire.

use jiff::Timestamp;
use mqwarden_core::{incident::ScheduledSilence, records::AuditEntry};
use sea_orm::{NotSet, QueryOrder, Set, entity::prelude::*};

use crate::{Result, Store, store::with_timeout, unreadable};

#[derive(Clone, Debug, DeriveEntityModel)]
#[sea_orm(table_name = "mqwarden_silences")]
pub struct Model {
    #[sea_orm(primary_key)]
    id: i64,
    ends_at: i64,
    body: String,
}

#[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
pub enum Relation {}

impl ActiveModelBehavior for ActiveModel {}

impl Store {
    pub async fn add_silence(&self, silence: &ScheduledSilence, audit_entry: &AuditEntry) -> Result<i64> {
        let row = ActiveModel {
            id: NotSet,
            ends_at: Set(silence.timing.end.as_millisecond()),
            body: Set(serde_json::to_string(silence)?),
        };
        with_timeout(async {
            let transaction = self.begin_audited_transaction(audit_entry).await?;
            let id = Entity::insert(row).exec(&transaction).await?.last_insert_id;
            Ok(transaction.commit().await.map(|()| id)?)
        })
        .await
    }

    /// Returns the silences that have not expired at `now`, with their ids. Some may not be active at `now`.
    pub async fn list_silences(&self, now: Timestamp) -> Result<Vec<(i64, ScheduledSilence)>> {
        let query = Entity::find().filter(Column::EndsAt.gt(now.as_millisecond())).order_by_asc(Column::Id);
        let rows = self.fetch_rows(query).await?;
        let decode = |row: &Model| Some((row.id, unreadable::decode_record("mqwarden_silences", row.id, &row.body)?));
        Ok(rows.iter().filter_map(decode).collect())
    }

    pub async fn remove_silence(&self, id: i64, audit_entry: &AuditEntry) -> Result<()> {
        self.delete_audited(Entity::delete_many().filter(Column::Id.eq(id)), audit_entry).await
    }

    pub async fn prune_silences(&self, ended_before: Timestamp) -> Result<()> {
        let delete = Entity::delete_many().filter(Column::EndsAt.lt(ended_before.as_millisecond()));
        self.delete_rows(delete).await
    }
}
