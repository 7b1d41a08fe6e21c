//! Finds the events that a producer has sent twice.

mod deduplicator;
mod scan;
#[cfg(test)]
mod tests;
mod window;

pub use deduplicator::{DedupVerdict, Deduplicator, Resends};
pub use scan::Duplicates;
pub use window::{DedupMemory, DedupWindow};
