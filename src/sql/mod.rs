//! What a target table looks like, as ClickHouse describes it.

mod column_type;
mod column_type_parser;
mod column_type_quotes;
pub mod definition;
pub mod expression;
mod name;
mod schema;
pub mod sql_text;

pub use column_type::ColumnType;
pub use column_type_quotes::unquote;
pub use name::{TableName, quote_name, quote_text};
pub use schema::{Check, Column, DefaultKind, Sharding, Table, is_replicated};
