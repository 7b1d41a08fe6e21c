//! Tells the records of a topic that the backfill has loaded from files already.

use std::sync::Arc;

use crate::format::{Decoded, TimeField};

#[derive(Clone)]
pub struct Overlap {
    field: TimeField,
    /// The files have what is older than this, in microseconds.
    cut: i64,
    /// Where each partition ended when the files were listed. Later records cannot be in them.
    ends: Arc<[i64]>,
    passes_tombstones: bool,
}

impl Overlap {
    pub fn new(field: TimeField, cut: i64, ends: &[i64], passes_tombstones: bool) -> Self {
        Self {
            field,
            cut,
            ends: ends.into(),
            passes_tombstones,
        }
    }

    /// This is never true of a line of a file, whose position is above every offset.
    #[inline]
    pub(super) fn contains(&self, decoded: &Decoded) -> bool {
        let record = decoded.record();
        let end = self.ends.get(record.partition as usize);
        end.is_some_and(|end| record.offset < *end)
            && ((self.passes_tombstones && record.value.is_none())
                || self.field.read(decoded).is_some_and(|time| time < self.cut))
    }
}
