//! The tables of skipped messages, which format 2 adds.

use super::schema::{
    ColumnType::{Bytes, Integer, Name, Serial, Text},
    TableDefinition,
};

/// The integer columns after `id` are hashes, because a name or a key may exceed the maximum length of an index.
pub(super) const SKIPPED_TABLE: TableDefinition = TableDefinition {
    table: "mqwarden_skipped",
    columns: &[
        ("id", Serial),
        ("cluster_hash", Integer),
        ("group_hash", Integer),
        ("fingerprint", Integer),
        ("message_id", Integer),
        ("message_key", Integer),
        ("state", Name),
        ("body", Text),
        ("payload", Bytes),
    ],
    indexes: &[&["cluster_hash", "group_hash", "id"], &["fingerprint"], &["message_id"], &["message_key"]],
};

/// `cluster_hash` and `message_id` are the hashes that `SKIPPED_TABLE` has.
pub(super) const SKIP_RECORDS_TABLE: TableDefinition = TableDefinition {
    table: "mqwarden_skip_records",
    columns: &[
        ("id", Serial),
        ("cluster_hash", Integer),
        ("message_id", Integer),
        ("created_at", Integer),
        ("body", Text),
    ],
    indexes: &[&["message_id"], &["created_at"]],
};
