//! What a broker's dead letter says about its origin and its cause, and which dead letters have been handled.

mod cause;
mod conventions;
mod ledger;

pub use cause::Cause;
pub use conventions::{
    Failure, ORIGIN_QUEUE_HEADER, Origin, REDRIVE_COUNT_HEADER, REDRIVE_ID_HEADER, find_text_header, get_redrive_count,
    parse_failure, restore_message,
};
pub use ledger::{Anchor, Ledger};
