//! Changes that lack part of their old row, and their completion from the rows that are stored.
//!
//! ```text
//! Encoder ──► Rows with Needs ──► Lookup ──► a query ──► Found ──► complete ──► Rows
//! ```
//!
//! The encoder writes what a change has, and notes a [`Need`](need::Need) beside it. Completing is
//! a function of those rows and of [`Found`] alone. So a batch is rebuilt exactly if it is given
//! the same `Found`, whatever its first attempt did to the table.
//!
//! Values travel as RowBinary, never as text, so an old value is stored again bit for bit.

mod cells;
mod complete;
mod found;
mod lookup;
mod need;
mod patch;
mod request;
mod standing;

pub use complete::{Completed, Incomplete};
pub use found::Found;
pub use lookup::Lookup;
pub use need::{Needs, OldRow};
pub use request::{Unchanged, moves_to_other_key};
