//! Where the status column has no value for `failed`, a dead letter's row stays pending. A marker in `mqwarden_values`
//! keeps it from being sent again, also after the dead letter has been dropped.

use std::collections::HashSet;

use mqwarden_core::delivery::Disposition;
use sea_orm::{ConnectionTrait, DatabaseTransaction};

use crate::{
    Result, Store,
    retry_queue::{Row, RowDispositions},
    sql,
};

/// The id of a mapped row's message is hexadecimal, so the name needs no escaping.
fn get_marker_name(row: &Row) -> String {
    format!("dead:{}", row.message.id)
}

/// Returns the names of the markers that exist for `rows`.
async fn find_markers(db: &impl ConnectionTrait, rows: Vec<&Row>) -> Result<HashSet<String>> {
    let mut names = HashSet::new();
    for value_list in sql::build_lists(rows.into_iter().map(|row| format!("'{}'", get_marker_name(row)))) {
        names.extend(
            sql::query_column::<String>(db, &format!("SELECT name FROM mqwarden_values WHERE name IN ({value_list})"))
                .await?,
        );
    }
    Ok(names)
}

pub async fn add_markers(transaction: &DatabaseTransaction, dispositions: &RowDispositions) -> Result<()> {
    let dead_lettered =
        dispositions.iter().filter(|(_, disposition)| matches!(disposition, Disposition::DeadLettered { .. }));
    let rows = Vec::from_iter(dead_lettered.map(|(row, _)| &**row));
    let mut names = find_markers(transaction, rows.clone()).await?;
    let missing_names = rows.into_iter().map(get_marker_name).filter(|name| names.insert(name.clone()));
    let tuples = Vec::from_iter(missing_names.map(|name| ("(?, 'true')".to_owned(), vec![name.into()])));
    sql::insert_rows(transaction, "mqwarden_values (name, value)", tuples.into_iter()).await
}

pub async fn delete_markers(transaction: &DatabaseTransaction, dispositions: &RowDispositions) -> Result<()> {
    let finished = dispositions.iter().filter(|(_, disposition)| *disposition == Disposition::Delivered);
    let rows = Vec::from_iter(finished.map(|(row, _)| &**row));
    let names = find_markers(transaction, rows).await?;
    for value_list in sql::build_lists(names.iter().map(|name| format!("'{name}'"))) {
        sql::execute_statement(
            transaction,
            &format!("DELETE FROM mqwarden_values WHERE name IN ({value_list})"),
            Vec::new(),
        )
        .await?;
    }
    Ok(())
}

/// Removes the `rows` that have a marker, and returns those of them whose dead letter has been dropped.
pub async fn remove_marked_rows(store: &Store, rows: &mut Vec<Row>) -> Result<Vec<Row>> {
    let names = find_markers(&store.db, rows.iter().collect()).await?;
    let mut marked_rows = Vec::from_iter(rows.extract_if(.., |row| names.contains(&get_marker_name(row))));
    let mut queued_digests = HashSet::new();
    for value_list in sql::build_lists(marked_rows.iter().map(Row::get_id_digest)) {
        let query = format!("SELECT message_id FROM mqwarden_shelf WHERE message_id IN ({value_list})");
        queued_digests.extend(sql::query_column::<i64>(&store.db, &query).await?);
    }
    marked_rows.retain(|row| !queued_digests.contains(&row.get_id_digest()));
    Ok(marked_rows)
}
