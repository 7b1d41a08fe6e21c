//! A JSON scanner that reads in place. It knows no envelope and no table.

mod error;
mod plain;
mod plain_key;
mod reader;
pub mod skim;
mod value;

pub use error::JsonError;
pub use plain::{PlainNumber, plain_string};
pub use plain_key::PlainKey;
pub use reader::{JsonReader, ReaderScratch};
pub use value::Json;

/// The parser's own limit on arrays and objects inside one value.
pub const MAX_NESTING: usize = 200;
