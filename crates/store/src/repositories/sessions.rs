//! Browser sessions and sign-in links, keyed by the hash of their secret.

use jiff::Timestamp;
use mqwarden_core::records::AuditEntry;
use sea_orm::{Set, entity::prelude::*};

use crate::{Result, Store, store::with_timeout};

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter, DeriveActiveEnum)]
#[sea_orm(rs_type = "String", db_type = "String(StringLen::N(190))", rename_all = "snake_case")]
pub enum SessionTokenKind {
    Session,
    Link,
}

#[derive(Clone, Debug, DeriveEntityModel)]
#[sea_orm(table_name = "mqwarden_sessions")]
pub struct Model {
    #[sea_orm(primary_key, auto_increment = false)]
    hash: String,
    kind: SessionTokenKind,
    account: String,
    expires_at: i64,
}

#[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
pub enum Relation {}

impl ActiveModelBehavior for ActiveModel {}

pub(crate) async fn delete_account_sessions(db: &impl ConnectionTrait, account: &str) -> Result<()> {
    Ok(Entity::delete_many().filter(Column::Account.eq(account)).exec(db).await.map(drop)?)
}

impl Store {
    pub async fn add_session_token(
        &self,
        kind: SessionTokenKind,
        hash: &str,
        account: &str,
        expires_at: Timestamp,
        audit_entry: &AuditEntry,
    ) -> Result<()> {
        let row = ActiveModel {
            hash: Set(hash.into()),
            kind: Set(kind),
            account: Set(account.into()),
            expires_at: Set(expires_at.as_millisecond()),
        };
        with_timeout(async {
            let transaction = self.begin_audited_transaction(audit_entry).await?;
            Entity::insert(row).exec_without_returning(&transaction).await?;
            Ok(transaction.commit().await?)
        })
        .await
    }

    /// Returns the account name of the token with `kind` and `hash`, unless the token has expired at `now`.
    pub async fn find_session_account(
        &self,
        kind: SessionTokenKind,
        hash: &str,
        now: Timestamp,
    ) -> Result<Option<String>> {
        let query =
            Entity::find_by_id(hash).filter(Column::Kind.eq(kind)).filter(Column::ExpiresAt.gt(now.as_millisecond()));
        with_timeout(async { Ok(query.one(&self.db).await?.map(|row| row.account)) }).await
    }

    /// Returns true if this call deleted the token. Of two concurrent calls, only one returns true.
    pub async fn remove_session_token(&self, hash: &str) -> Result<bool> {
        with_timeout(async { Ok(Entity::delete_by_id(hash).exec(&self.db).await?.rows_affected == 1) }).await
    }

    pub async fn prune_session_tokens(&self, now: Timestamp) -> Result<()> {
        self.delete_rows(Entity::delete_many().filter(Column::ExpiresAt.lt(now.as_millisecond()))).await
    }
}
