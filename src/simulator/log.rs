//! One Kafka partition. It keeps what compaction and retention remove, for the checkers.

use super::files::index_of;
use crate::record::Partition;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Plain,
    /// A transaction marker or a tombstone: an offset with no row.
    Marker,
    /// It fits no schema.
    Bad,
    /// It fits only a wide schema.
    Wide,
    /// It gives a row under some settings, and none under others.
    Optional,
}

#[derive(Clone, Debug)]
pub struct Record {
    pub kind: Kind,
    pub compacted: bool,
    /// Retention removed it, and an operator accepted that.
    pub given_up: bool,
}

pub struct Log {
    pub partition: Partition,
    /// A record's index is its offset.
    pub records: Vec<Record>,
    /// Retention has removed all before it.
    pub start: i64,
    /// The operator accepts a gap up to here.
    pub gap_accepted_to: i64,
}

impl Log {
    pub fn new(partition: Partition) -> Self {
        Self {
            partition,
            records: Vec::new(),
            start: 0,
            gap_accepted_to: 0,
        }
    }

    pub fn end(&self) -> i64 {
        self.records.len() as i64
    }

    pub fn append(&mut self, kind: Kind) {
        self.records.push(Record {
            kind,
            compacted: false,
            given_up: false,
        });
    }

    /// Everything that was ever written to `[start, end)`.
    pub fn ever_written(&self, start: i64, end: i64) -> impl Iterator<Item = (i64, &Record)> {
        (index_of(start)..index_of(end)).map(|offset| (offset, &self.records[offset as usize]))
    }

    /// What a consumer gets of `[start, end)` now.
    pub fn read(&self, start: i64, end: i64) -> impl Iterator<Item = (i64, Kind)> {
        // A position is above all that retention has passed.
        let kept = self.ever_written(start.max(self.start), end);
        kept.filter(|(_, record)| !record.compacted)
            .map(|(offset, record)| (offset, record.kind))
    }

    /// The last record has no later one to replace it.
    pub fn compact(&mut self, offset: i64) {
        if offset + 1 < self.end() {
            self.records[offset as usize].compacted = true;
        }
    }

    pub fn give_up_what_is_gone(&mut self, start: i64, end: i64) {
        for offset in start..end.min(self.start) {
            self.records[offset as usize].given_up = true;
        }
    }
}
