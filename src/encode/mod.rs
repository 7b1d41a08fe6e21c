//! Row changes to ClickHouse's Native columns. No IO and no clock.
//!
//! ```text
//! Table ──► Plan ──► Encoder, one a thread ──► Rows, one a partition ──► Block, one an insert
//! ```
//!
//! A [`Plan`] gives each column a tree of nodes, and each node the buffers that Native wants from
//! it: values, null flags or array offsets. The encoder appends to those buffers while it parses.
//! Sealing puts them end to end.
//!
//! For a changelog, the table's engine gives the changes their meaning (`mode`), its keys decide
//! when a change needs its old row (`placement`), and `changes` writes the rows that follow.

mod cdc;
mod column_map;
mod encoder;
pub mod error;
mod file_origin;
mod fingerprint;
mod json;
mod layout;
mod lineage;
mod lookup;
mod options;
mod plan;
mod rows;
mod statement;
mod tally;
#[cfg(test)]
pub mod testing;
mod unknown;

pub use cdc::column::is_own_column;
pub use column_map::{MappedColumn, mapped_path};
pub use encoder::{Encoded, Encoder};
pub use error::bad_record::{BadRecord, excerpt};
pub use error::refusal::TRUNCATED;
pub use lookup::{CompletedRows, CompletionError, Lookup, StoredRows};
pub use options::{
    ChangelogOptions, ColumnEncoding, MissingDocuments, OldRows, Options, Truncate, UnknownFields,
    VersionSource,
};
pub use plan::{Plan, UnusableTable};
pub use rows::Rows;
pub use statement::seal::Block;
pub use tally::Tally;
pub use unknown::{UnknownFieldCounts, UnknownFieldLog};

/// What one record may expand to. Small input can ask for much: `[null, null, …]` for an array of
/// wide values, or many objects that each repeat a large key.
const MAX_ROWS_OF_RECORD: usize = 1_000_000;
const MAX_BYTES_OF_RECORD: usize = 256 << 20;
