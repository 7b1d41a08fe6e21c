//! Records that another thread encodes, for an encoder to take as if it had done so itself.

use std::collections::BTreeMap;

use super::unknown::UnknownFieldLog;
use super::{Encoder, Rows};
use crate::format::Passed;
use crate::record::Record;

pub struct EncodedChunk {
    pub rows: Rows,
    /// How many rows each record gave.
    pub counts: Vec<usize>,
    unknown: UnknownFieldLog,
    passed: BTreeMap<Passed, u64>,
}

impl Encoder {
    /// `None` if a record is refused or lacks an old row, or if the rows reach `most_bytes`.
    pub fn encode_chunk<'a>(
        &mut self,
        records: impl Iterator<Item = Record<'a>>,
        most_bytes: usize,
    ) -> Option<EncodedChunk> {
        let mut rows = Rows::new(self.plan());
        let encode = |record| {
            let count = self.encode(&record, &mut rows).ok();
            count.filter(|_| rows.bytes() < most_bytes && !rows.lack_old_rows())
        };
        let counts: Option<_> = records.map(encode).collect();
        let unknown = std::mem::take(&mut self.scratch.unknown);
        let passed = std::mem::take(&mut self.passed);
        Some(EncodedChunk {
            rows,
            counts: counts?,
            unknown,
            passed,
        })
    }

    /// Adds the chunk's counts to its own, unless the chunk has an unknown field to report.
    pub fn count_in(&mut self, chunk: &EncodedChunk) -> bool {
        let is_counted = self.scratch.unknown.count_in(&chunk.unknown);
        for (kind, count) in chunk.passed.iter().filter(|_| is_counted) {
            *self.passed.entry(*kind).or_default() += count;
        }
        is_counted
    }
}
