//! Changes that lack part of their old row, and their completion from the rows that are stored.
//!
//! ```text
//! Encoder ──► Rows with Needs ──► Lookup ──► a query ──► Found ──► complete ──► Rows
//! ```
//!
//! The encoder writes what a change has, and notes a [`Need`](need::Need) beside it. Completing is
//! a function of those rows and of [`StoredRows`] alone. So a batch is rebuilt exactly if it is given
//! the same `StoredRows`, whatever its first attempt did to the table.
//!
//! Values travel as RowBinary, never as text, so an old value is stored again bit for bit.

mod binary_row;
mod complete;
mod key_state;
mod need;
mod patch;
mod query;
mod request;
mod stored_rows;
#[cfg(test)]
mod tests;

pub use complete::{CompletedRows, CompletionError};
pub use need::{Needs, OldRow};
pub use query::Lookup;
pub use request::{Unchanged, moves_to_other_key};
pub use stored_rows::StoredRows;
