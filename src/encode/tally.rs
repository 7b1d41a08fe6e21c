//! Counts the records behind a run of rows, for the metrics. The counts have no part in any
//! fingerprint.

use super::cdc::column::RowKind;
use crate::columns::Unit;
use crate::format::Change;

/// What a record did at its source. All the changes of one record are of one kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Operation {
    #[default]
    Insert,
    Update,
    Delete,
    Truncate,
}

impl Operation {
    const ALL: [Self; 4] = [Self::Insert, Self::Update, Self::Delete, Self::Truncate];

    /// Returns the label for the metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Insert => "insert",
            Self::Update => "update",
            Self::Delete => "delete",
            Self::Truncate => "truncate",
        }
    }

    #[inline]
    pub(super) fn of_change(change: &Change) -> Self {
        match change {
            Change::Insert(_) => Self::Insert,
            Change::Update { .. } | Change::Delta { .. } => Self::Update,
            Change::Delete(_) | Change::Tombstone => Self::Delete,
        }
    }

    pub(super) fn of_row(op: RowKind) -> Self {
        match op {
            RowKind::Insert => Self::Insert,
            RowKind::UpdateBefore | RowKind::UpdateAfter => Self::Update,
            RowKind::Delete => Self::Delete,
            RowKind::Truncate => Self::Truncate,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OperationCount {
    pub records: u64,
    pub rows: u64,
    /// The size of the records' keys and values.
    pub bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    counts: [OperationCount; 4],
    /// The source time of the first change that has one.
    source_time: Option<(i64, Unit)>,
}

impl Tally {
    /// Returns the counts of the operations that occur.
    pub fn counts(&self) -> impl Iterator<Item = (Operation, OperationCount)> {
        let all = Operation::ALL.into_iter().zip(self.counts);
        all.filter(|(_, count)| *count != OperationCount::default())
    }

    /// Returns when the source made the first change that has a time, in seconds since 1970.
    pub fn source_time(&self) -> Option<f64> {
        let (count, unit) = self.source_time?;
        Some(count as f64 / unit.per_second() as f64)
    }

    #[inline]
    pub(super) fn count(&mut self, operation: Operation, rows: usize, bytes: usize) {
        let count = &mut self.counts[operation as usize];
        count.records += 1;
        count.rows += rows as u64;
        count.bytes += bytes as u64;
    }

    #[inline]
    pub(super) fn note_source_time(&mut self, time: Option<(i64, Unit)>) {
        if self.source_time.is_none() {
            self.source_time = time;
        }
    }

    pub(super) fn append(&mut self, later: &Self) {
        for (own, later) in self.counts.iter_mut().zip(later.counts) {
            own.records += later.records;
            own.rows += later.rows;
            own.bytes += later.bytes;
        }
        self.note_source_time(later.source_time);
    }

    /// Resets the counts of rows for a lookup, which writes the rows of the same records again.
    pub(super) fn without_rows(&self) -> Self {
        Self {
            counts: self.counts.map(|count| OperationCount { rows: 0, ..count }),
            source_time: self.source_time,
        }
    }

    pub(super) fn count_row(&mut self, operation: Operation) {
        self.counts[operation as usize].rows += 1;
    }
}
