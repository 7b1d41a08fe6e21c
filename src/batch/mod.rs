//! Records to sealed batches. No IO and no clock.
//!
//! Each partition fills a [`Slice`] of its own, and a batch is its slices in partition order.
//! So the same offset ranges always give the same blocks, however their records arrived, and one
//! partition can be dropped or held back without touching the others.

mod batcher;
mod cursor;
mod dead_letters;
mod policy;
mod sealed;
mod slice;

pub use batcher::{Batcher, Limits, Workers, without_identity};
pub use cursor::{Stop, Stopped, Waiter};
pub use dead_letters::{
    COLUMNS as DEAD_LETTER_COLUMNS, DeadLetter, dead_letter_block, dead_letter_statement,
};
pub use policy::Policy;
pub use sealed::{SealReason, Sealed, Sealing, TableBlock, TableRows};
pub use slice::{Head, Oldest, Rejection, Share, Slice, misfit};
