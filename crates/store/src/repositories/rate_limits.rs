//! Rate-limit state: the recent send times of each chat token, shared by all processes that use the store.

use sea_orm::{QuerySelect, Set, entity::prelude::*, sea_query::OnConflict};

use crate::{Result, Store, store::with_timeout, unreadable};

#[derive(Clone, Debug, DeriveEntityModel)]
#[sea_orm(table_name = "mqwarden_budgets")]
pub struct Model {
    #[sea_orm(primary_key, auto_increment = false)]
    name: String,
    #[sea_orm(column_name = "sends")]
    send_times: String,
}

#[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
pub enum Relation {}

impl ActiveModelBehavior for ActiveModel {}

impl Store {
    /// Calls `update` with the send times of the rate limit `name` and the database's time, both in milliseconds, and
    /// stores the changed send times. The row stays locked during the call.
    pub async fn update_rate_limit<T>(&self, name: &str, update: impl FnOnce(&mut Vec<i64>, i64) -> T) -> Result<T> {
        with_timeout(async {
            let transaction = self.begin_write_transaction().await?;
            let build_row = |send_times: String| ActiveModel { name: Set(name.into()), send_times: Set(send_times) };
            // The upsert changes no value. Its purpose is to lock the row.
            let lock_row = OnConflict::column(Column::Name).update_column(Column::Name).to_owned();
            Entity::insert(build_row("[]".into())).on_conflict(lock_row).exec_without_returning(&transaction).await?;
            let select =
                Entity::find_by_id(name).select_only().column(Column::SendTimes).expr(self.build_now_expression());
            let (send_times_json, now) =
                select.into_tuple::<(String, i64)>().one(&transaction).await?.ok_or(DbErr::RecordNotInserted)?;
            let mut send_times =
                unreadable::decode_record("mqwarden_budgets", name, &send_times_json).unwrap_or_default();
            let result = update(&mut send_times, now);
            let update_statement =
                Entity::update_many().col_expr(Column::SendTimes, Expr::value(serde_json::to_string(&send_times)?));
            update_statement.filter(Column::Name.eq(name)).exec(&transaction).await?;
            transaction.commit().await?;
            Ok(result)
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn send_times_persist_between_updates() {
        let store = Store::in_memory().await.unwrap();
        store.update_rate_limit("token", |send_times, _| send_times.push(7)).await.unwrap();
        assert_eq!(store.update_rate_limit("token", |send_times, _| send_times.clone()).await.unwrap(), [7]);
    }
}
