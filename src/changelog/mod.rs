//! A record's envelope to row changes. No IO and no clock.

mod changes;
mod malformed;
mod plain;
mod reader;

pub use changes::Changes;
pub use malformed::Malformed;
pub use plain::{PlainKey, PlainNumber};
pub use reader::{Reader, Tape};

pub const MAX_RECORD_BYTES: usize = 64 << 20;
/// The parser's own limit on arrays and objects inside one value.
pub const MAX_NESTING: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum Format {
    /// Each JSON object is a new row
    Json,
}
