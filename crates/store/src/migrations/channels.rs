//! The table of the channels that teams own.

use super::schema::{
    ColumnType::{Integer, Key, Text},
    TableDefinition,
};

pub const CHANNELS_TABLE: TableDefinition = TableDefinition {
    table: "mqwarden_channels",
    columns: &[("name", Key), ("version", Integer), ("body", Text)],
    indexes: &[],
};
