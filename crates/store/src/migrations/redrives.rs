//! The tables of redrives, which format 2 adds. Names are hashed, because they may exceed the maximum length of an index.

use super::schema::{
    ColumnType::{Bytes, Integer, IntegerKey, Serial, Text},
    TableDefinition,
};

pub(super) const REDRIVES_TABLE: TableDefinition = TableDefinition {
    table: "mqwarden_redrives",
    columns: &[
        ("id", Serial),
        ("cluster_hash", Integer),
        ("running", Integer),
        ("cancelled", Integer),
        ("updated_at", Integer),
        ("body", Text),
    ],
    indexes: &[&["cluster_hash", "running"]],
};

pub(super) const LEDGERS_TABLE: TableDefinition = TableDefinition {
    table: "mqwarden_ledgers",
    columns: &[
        ("topic_hash", IntegerKey),
        ("cluster_hash", Integer),
        ("topic", Text),
        ("updated_at", Integer),
        ("body", Bytes),
    ],
    indexes: &[&["cluster_hash"]],
};

pub(super) const COLLECTED_TABLE: TableDefinition = TableDefinition {
    table: "mqwarden_collected",
    columns: &[
        ("id", Serial),
        ("cluster_hash", Integer),
        ("queue_hash", Integer),
        ("queue", Text),
        ("size", Integer),
        ("envelope", Text),
        ("payload", Bytes),
    ],
    indexes: &[&["cluster_hash", "queue_hash", "id"]],
};
