//! What a target table looks like, as ClickHouse describes it.

mod name;
mod schema;

pub use name::{TableName, quote_name, quote_text};
pub use schema::{Check, Column, DefaultKind, Table};
