use std::sync::Arc;

use bytes::Bytes;

use super::slice::digest_with;
use super::{DeadLetter, Slice, dead_letter_block, dead_letter_statement};
use crate::delivery::{BatchId, Digest, Fingerprint, Range};
use crate::encode::{Block, Plan};
use crate::table::TableName;

/// A batch whose ranges are final.
pub struct Sealed {
    pub ranges: Vec<Range>,
    pub records: usize,
    pub bytes: usize,
    /// Absent only when a rebuild needs nothing but dead letters.
    rows: Option<(Arc<Plan>, Block)>,
    digest: Digest,
    /// Per range, the record of each of its rows.
    row_offsets: Vec<Vec<i64>>,
    letters: Vec<DeadLetter>,
}

/// One insert of a batch, ready to send.
#[derive(Clone)]
pub struct Part {
    pub table: TableName,
    pub statement: String,
    pub block: Vec<Bytes>,
    pub fingerprint: Fingerprint,
}

impl Sealed {
    pub fn new(plan: Option<Arc<Plan>>, mut slices: Vec<Slice>) -> Self {
        slices.sort_by_key(|slice| slice.range.partition);
        let with_rows = slices.iter().filter(|slice| slice.row_count() > 0);
        let digest = with_rows.fold(0, |digest, slice| {
            digest_with(digest ^ slice.digest, slice.range.partition.into(), None, 0)
        });
        let mut sealed = Self {
            ranges: Vec::new(),
            records: slices.iter().map(|slice| slice.records).sum(),
            bytes: slices.iter().map(Slice::bytes).sum(),
            rows: None,
            digest: Digest(digest),
            row_offsets: Vec::new(),
            letters: Vec::new(),
        };
        let mut rows = Vec::new();
        for slice in slices {
            sealed.ranges.push(slice.range);
            sealed.row_offsets.push(slice.row_offsets);
            sealed.letters.extend(slice.letters);
            rows.extend(slice.rows);
        }
        sealed.rows = plan.map(|plan| (plan.clone(), plan.seal(rows)));
        sealed
    }

    pub fn plan(&self) -> Option<&Arc<Plan>> {
        self.rows.as_ref().map(|(plan, _)| plan)
    }

    pub fn row_count(&self) -> usize {
        self.rows.as_ref().map_or(0, |(_, block)| block.rows)
    }

    pub fn has_letters(&self) -> bool {
        !self.letters.is_empty()
    }

    /// A query for the rows that break a constraint, if the table has any.
    pub fn check_query(&self, time_ms: i64) -> Option<String> {
        let (plan, block) = self.rows.as_ref().filter(|(_, block)| block.rows > 0)?;
        plan.check_query(block, time_ms)
    }

    /// The record that all rows come from, if it is one and the table has constraints.
    pub fn only_record(&self) -> Option<(i32, i64)> {
        let last = self.record_of(self.row_count().checked_sub(1)?);
        self.record_of(0).filter(|first| Some(*first) == last)
    }

    /// The partition and offset of the record behind a row that the check query returned.
    pub fn record_of(&self, mut row: usize) -> Option<(i32, i64)> {
        for (range, offsets) in self.ranges.iter().zip(&self.row_offsets) {
            match offsets.get(row) {
                Some(offset) => return Some((range.partition, *offset)),
                None => row -= offsets.len(),
            }
        }
        None
    }

    pub fn rows_part(&self, time_ms: i64) -> Option<Part> {
        let (plan, block) = self.rows.as_ref()?;
        Some(Part {
            table: plan.table().name.clone(),
            statement: plan.insert_statement(time_ms),
            block: block.chunks.clone(),
            fingerprint: Fingerprint {
                plan: Digest(plan.fingerprint()),
                records: self.digest,
                placement: Digest(block.placement),
                rows: block.rows as u64,
            },
        })
    }

    /// `names` are the topic, the target and the group.
    pub fn letters_part(
        &self,
        table: TableName,
        names: [&str; 3],
        batch: BatchId,
        time_ms: i64,
    ) -> Part {
        let records = self.letters.iter().fold(0, |digest, letter| {
            digest_with(
                digest,
                letter.offset,
                letter.timestamp_ms,
                letter.partition as usize,
            )
        });
        Part {
            statement: dead_letter_statement(&table),
            table,
            block: vec![dead_letter_block(&self.letters, names, batch, time_ms)],
            fingerprint: Fingerprint {
                plan: Digest::default(),
                records: Digest(records),
                placement: Digest::default(),
                rows: self.letters.len() as u64,
            },
        }
    }
}
