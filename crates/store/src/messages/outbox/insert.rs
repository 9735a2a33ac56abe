//! Inserts messages that were submitted to mqwarden into an outbox table.

use std::collections::HashMap;

use mqwarden_core::{
    message::Message,
    records::{NewMessage, format_headers},
};
use sea_orm::Value;
use serde_json::Value as Json;

use super::OutboxTable;
use crate::{Error, Result, sql, store::with_timeout};

const RECEIPT_TTL_MILLIS: i64 = 24 * 3600 * 1000;

/// Messages that are inserted atomically.
pub struct InsertRequest {
    pub messages: Vec<NewMessage>,
    /// The digest of the request's idempotency key, and the digest of its contents.
    pub idempotency_key: Option<(String, String)>,
}

#[derive(Clone, Debug)]
pub enum Receipt {
    /// The request's messages have consecutive ids, starting at `first_id`.
    Stored { first_id: u128, is_duplicate: bool },
    /// The idempotency key has already been used with different contents.
    Conflict,
}

impl OutboxTable {
    /// Inserts `requests` in one transaction, and returns a receipt for each after the commit.
    pub async fn insert_messages(&self, requests: &[InsertRequest]) -> Result<Vec<Receipt>> {
        let store = &self.retry_queue.store;
        let now = store.get_now_sql();
        let native = self.get_native_table().ok_or_else(|| {
            let pipeline_key = &self.retry_queue.pipeline_key;
            Error::Schema(format!(
                "cannot insert into {pipeline_key}: only the application inserts into a mapped table"
            ))
        })?;
        with_timeout(async {
            let transaction = store.begin_write_transaction().await?;
            let mut stored_receipts = HashMap::<String, (String, u128)>::new();
            let keys = Vec::from_iter(requests.iter().filter_map(|request| Some(&request.idempotency_key.as_ref()?.0)));
            for key_list in sql::build_lists(keys.iter().map(|key| format!("'{key}'"))) {
                let query =
                    format!("SELECT name, fingerprint, first_id FROM mqwarden_receipts WHERE name IN ({key_list})");
                for row in sql::query_rows(&transaction, &query, Vec::new()).await? {
                    let first_id = u128::from_str_radix(&sql::get_value::<String>(&row, 2)?, 16).unwrap_or_default();
                    stored_receipts.insert(sql::get_value(&row, 0)?, (sql::get_value(&row, 1)?, first_id));
                }
            }
            let mut random_bytes = [0; 16];
            getrandom::fill(&mut random_bytes).map_err(std::io::Error::other)?;
            let mut next_id = u128::from_be_bytes(random_bytes) >> 1;
            let mut receipts = Vec::new();
            let mut rows = Vec::new();
            let mut receipt_rows = Vec::new();
            for InsertRequest { messages, idempotency_key } in requests {
                if let Some((key, fingerprint)) = idempotency_key {
                    if let Some((stored_fingerprint, first_id)) = stored_receipts.get(key) {
                        receipts.push(if stored_fingerprint == fingerprint {
                            Receipt::Stored { first_id: *first_id, is_duplicate: true }
                        } else {
                            Receipt::Conflict
                        });
                        continue;
                    }
                    stored_receipts.insert(key.clone(), (fingerprint.clone(), next_id));
                    receipt_rows.push((
                        format!("(?,?,?,{now} + {RECEIPT_TTL_MILLIS})"),
                        vec![key.into(), fingerprint.into(), format!("{next_id:032X}").into()],
                    ));
                }
                receipts.push(Receipt::Stored { first_id: next_id, is_duplicate: false });
                for new_message in messages {
                    let deliver_at = new_message
                        .deliver_at
                        .map_or("NULL".into(), |time| native.convert_from_micros(&time.as_microsecond().to_string()));
                    let internal_values = native
                        .internal_outbox
                        .as_ref()
                        .map(|name| format!(",'{name}',{now} * 1000"))
                        .unwrap_or_default();
                    rows.push((
                        format!("(?,?,?,?,?,?,?,{deliver_at}{internal_values})"),
                        build_insert_values(&new_message.message, next_id),
                    ));
                    next_id += 1;
                }
            }
            let internal_columns = if native.internal_outbox.is_some() { ",outbox,created_at" } else { "" };
            let target = format!(
                "{} (message_id,topic,message_key,tag,content_type,headers,payload,deliver_at{internal_columns})",
                native.table
            );
            sql::insert_rows(
                &transaction,
                "mqwarden_receipts (name,fingerprint,first_id,expires_at)",
                receipt_rows.into_iter(),
            )
            .await?;
            sql::insert_rows(&transaction, &target, rows.into_iter()).await?;
            transaction.commit().await?;
            Ok(receipts)
        })
        .await
    }
}

fn build_insert_values(message: &Message, id: u128) -> Vec<Value> {
    let headers = format_headers(&message.headers);
    vec![
        format!("{id:032X}").into(),
        (&message.topic).into(),
        message.key.as_ref().map(|key| key.to_string_lossy().into_owned()).into(),
        message.tag.clone().into(),
        message.content_type.clone().into(),
        (!headers.is_empty()).then(|| Json::Object(headers).to_string()).into(),
        message.payload.to_vec().into(),
    ]
}
