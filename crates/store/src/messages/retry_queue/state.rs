//! Converts between `RowState` and the column `mqwarden_shelf.state`, which holds its discriminant.

use mqwarden_core::{delivery::retry_queue::RowState, records::MessageState};
use sea_orm::QueryResult;

use crate::{Result, sql};

/// The states of the first undelivered row of a key.
pub const HEAD_STATES: &[RowState] = &[RowState::Due, RowState::Dead];
pub const UNDELIVERED_STATES: &[RowState] = &[RowState::Due, RowState::Blocked, RowState::Dead];

/// Returns `states` as a list for `IN (…)`.
pub fn format_states(states: &[RowState]) -> String {
    sql::build_lists(states.iter().map(|state| *state as i64)).concat()
}

/// Reads the `state` column at `state_index`. The column at `is_delayed_index` is 1 if the row's delivery time is in
/// the future.
pub fn read_message_state(row: &QueryResult, state_index: usize, is_delayed_index: usize) -> Result<MessageState> {
    let discriminant = sql::get_value::<i64>(row, state_index)?;
    let is_delayed = sql::get_value::<i64>(row, is_delayed_index)? == 1;
    Ok(match UNDELIVERED_STATES.iter().find(|state| **state as i64 == discriminant) {
        Some(RowState::Due) if is_delayed => MessageState::Delayed,
        Some(RowState::Due) => MessageState::Retrying,
        Some(RowState::Blocked) => MessageState::Blocked,
        Some(RowState::Dead) => MessageState::Dead,
        Some(RowState::Sent) | None => MessageState::Sent,
    })
}
