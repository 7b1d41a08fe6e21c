//! The records of a topic that its history files have brought already.

use std::sync::Arc;

use crate::format::{TimeField, TimeReader};
use crate::record::Record;

#[derive(Clone)]
pub struct Overlap {
    times: TimeReader,
    /// The files own what is older, in microseconds.
    cut: i64,
    /// By partition. What was produced after the files were listed cannot be in them.
    ends: Arc<[i64]>,
    passes_tombstones: bool,
}

impl Overlap {
    /// As the metric of passed records names them.
    pub const KIND: &str = "in_history";

    pub fn new(field: TimeField, cut: i64, ends: &[i64], passes_tombstones: bool) -> Self {
        Self {
            times: TimeReader::new(field),
            cut,
            ends: ends.into(),
            passes_tombstones,
        }
    }

    /// Never true of a line of a file, whose position is above every offset.
    #[inline]
    pub fn is_in_files(&mut self, record: &Record) -> bool {
        let end = self.ends.get(record.partition as usize);
        end.is_some_and(|end| record.offset < *end)
            && ((self.passes_tombstones && record.value.is_none())
                || (self.times.read(record.value, record.timestamp_ms))
                    .is_some_and(|it| it < self.cut))
    }
}
