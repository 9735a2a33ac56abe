//! Checkpoints of leased tasks: the state from which the next lease holder resumes, and the latest report, which any
//! instance can serve.

use sea_orm::{QuerySelect, Set, entity::prelude::*, sea_query::OnConflict};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Lease, Result, Store, sql, store::with_timeout, unreadable};

#[derive(Clone, Debug, DeriveEntityModel)]
#[sea_orm(table_name = "mqwarden_loops")]
pub struct Model {
    #[sea_orm(primary_key, auto_increment = false)]
    name: String,
    state: Vec<u8>,
    report: Vec<u8>,
}

#[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
pub enum Relation {}

impl ActiveModelBehavior for ActiveModel {}

/// Encodes `value` as zstd-compressed JSON, which keeps a large cluster's report below MySQL's packet limit.
pub(super) fn encode_compressed(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut writer = std::io::BufWriter::with_capacity(64 << 10, zstd::Encoder::new(Vec::new(), 1)?);
    serde_json::to_writer(&mut writer, value)?;
    Ok(writer.into_inner().map_err(|error| error.into_error())?.finish()?)
}

pub(super) fn decode_compressed<T: DeserializeOwned>(compressed: &[u8]) -> Result<T> {
    Ok(serde_json::from_slice(&zstd::decode_all(compressed)?)?)
}

impl Store {
    pub async fn save_checkpoint(
        &self,
        lease: &Lease,
        state: &(impl Serialize + Sync),
        report: &(impl Serialize + Sync),
    ) -> Result<()> {
        let state = encode_compressed(state)?;
        let report = encode_compressed(report)?;
        let row_size = lease.name.len() + state.len() + report.len();
        let row = ActiveModel { name: Set(lease.name.clone()), state: Set(state), report: Set(report) };
        let upsert = OnConflict::column(Column::Name).update_columns([Column::State, Column::Report]).to_owned();
        with_timeout(async {
            let transaction = self.begin_fenced_transaction(lease).await?;
            sql::check_row_size(&transaction, row_size).await?;
            Entity::insert(row).on_conflict(upsert).exec_without_returning(&transaction).await?;
            Ok(transaction.commit().await?)
        })
        .await
    }

    /// An unreadable state is logged and moved to the row `unreadable:NAME`, and the result is `None`.
    pub async fn load_checkpoint_state<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let Some(compressed) = self.read_checkpoint_column(name, Column::State).await? else { return Ok(None) };
        match decode_compressed(&compressed) {
            Ok(state) => return Ok(Some(state)),
            Err(error) => unreadable::log_record("mqwarden_loops", name, error),
        }
        let new_name = format!("{:.190}", format!("unreadable:{name}"));
        with_timeout(async {
            let transaction = self.begin_write_transaction().await?;
            Entity::delete_by_id(&new_name).exec(&transaction).await?;
            let rename = Entity::update_many().col_expr(Column::Name, Expr::value(&new_name));
            rename.filter(Column::Name.eq(name)).exec(&transaction).await?;
            transaction.commit().await?;
            Ok(None)
        })
        .await
    }

    pub async fn load_checkpoint_report<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let Some(compressed) = self.read_checkpoint_column(name, Column::Report).await? else { return Ok(None) };
        Ok(decode_compressed(&compressed)
            .inspect_err(|error| unreadable::log_record("mqwarden_loops", name, error))
            .ok())
    }

    async fn read_checkpoint_column(&self, name: &str, column: Column) -> Result<Option<Vec<u8>>> {
        let query = Entity::find_by_id(name).select_only().column(column).into_tuple::<Vec<u8>>();
        with_timeout(async { Ok(query.one(&self.db).await?) }).await
    }
}
