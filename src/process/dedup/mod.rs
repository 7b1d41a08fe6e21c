//! Finds the events that a producer has sent twice.
//!
//! An `identity` names an event. A [`Deduplicator`] keeps one partition's latest identities in a
//! [`DedupWindow`], and judges each record by them.

mod config;
mod deduplicator;
mod identity;
mod scan;
#[cfg(test)]
mod tests;
mod window;

pub use config::{DedupBy, DedupConfig};
pub use deduplicator::{DedupVerdict, Deduplicator};
pub use identity::Identifier;
pub use scan::Duplicates;
pub use window::{DedupMemory, DedupWindow, NoRoom};
