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
//! For a changelog, the table's engine gives the changes their meaning (`meaning`), its keys decide
//! when a change needs its old row (`placement`), and `changes` writes the rows that follow.

mod bad_record;
mod before;
mod block;
mod buffer;
mod changes;
mod check_query;
mod chunk;
mod column_map;
mod decoded;
mod derived;
mod dictionary;
mod encoder;
mod fault;
mod file_origin;
mod fingerprint;
mod image_row;
mod json_column;
mod json_text;
mod layout;
mod lineage;
mod marks;
mod meaning;
mod names;
mod nested;
mod node;
mod number;
mod object;
mod old_rows;
mod options;
mod placement;
mod plan;
mod refusal;
mod row;
mod rows;
mod scalar;
mod shortcut;
mod statement;
mod tally;
#[cfg(test)]
pub mod tests;
mod time;
mod time_text;
mod truncate;
mod unknown;
mod usual_time;
mod version;
mod writer;

pub use bad_record::{BadRecord, excerpt};
pub use block::Block;
pub use chunk::Chunk;
pub use column_map::{MappedColumn, mapped_path};
pub use encoder::Encoder;
pub use marks::is_own_column;
pub use old_rows::{Completed, Found, Incomplete, Lookup};
pub use options::{
    ChangelogOptions, ColumnEncoding, MissingDocuments, OldRows, Options, Truncate, UnknownFields,
    VersionSource,
};
pub use plan::{Plan, UnusableTable};
pub use rows::Rows;
pub use scalar::{push_string, push_varint};
pub use tally::Tally;
pub use unknown::UnknownSeen;

/// What one record may expand to. Small input can ask for much: `[null, null, …]` for an array of
/// wide values, or many objects that each repeat a large key.
const MAX_ROWS_OF_RECORD: usize = 1_000_000;
const MAX_BYTES_OF_RECORD: usize = 256 << 20;
