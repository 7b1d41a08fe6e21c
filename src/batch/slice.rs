use std::fmt;
use std::sync::Arc;

use super::DeadLetter;
use crate::delivery::{Metadata, Range};
use crate::encode::{BadRecord, EncodedChunk, Encoder, Plan, Rows};
use crate::process::route::BadRoute;
use crate::record::Record;
use crate::sql::TableName;

/// What one partition's dead letters may take of an intent.
const LETTER_ROOM: usize = 1000;
/// An estimate of what a column's buffers take beyond their data.
const COLUMN_BYTES: usize = 128;

/// Why a record cannot be stored.
#[derive(Clone, Debug)]
pub enum Rejection {
    Misfit(Box<BadRecord>),
    Unroutable(BadRoute),
    Constraint {
        name: Arc<str>,
        table: Arc<str>,
    },
    /// What the server said when it tried the constraints on the record.
    Uncheckable(Arc<str>),
    /// It lacks what `WEIR_DEDUP_BY` names.
    NoIdentity {
        by: Arc<str>,
        is_truncate: bool,
    },
    /// It fits as far as weir can see, but the operator has named it.
    Skipped,
}

impl Rejection {
    pub const IDENTITY_CURE: &str = "Set WEIR_DEDUP_BY to something that every event has";
    pub fn awaits_row(&self) -> bool {
        matches!(self, Self::Misfit(bad) if bad.awaits_row())
    }

    pub fn awaits_other_half(&self) -> bool {
        matches!(self, Self::Misfit(bad) if bad.awaits_other_half())
    }

    pub fn is_truncate(&self) -> bool {
        match self {
            Self::Misfit(bad) => bad.is_truncate(),
            Self::Unroutable(bad) => bad.is_truncate(),
            Self::NoIdentity { is_truncate, .. } => *is_truncate,
            _ => false,
        }
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Misfit(bad) => bad.fmt(f),
            Self::Unroutable(bad) => bad.fmt(f),
            Self::Uncheckable(error) => write!(f, "a CHECK constraint fails on it. {error}"),
            Self::NoIdentity { by, .. } => write!(
                f,
                "it has no identity by WEIR_DEDUP_BY={by}, so a copy of it would not be noticed"
            ),
            Self::Skipped => f.write_str("WEIR_SKIP names it"),
            Self::Constraint { name, table } => {
                write!(f, "a row breaks the CHECK constraint {name:?} of {table}")
            }
        }
    }
}

/// Why the record does not fit, if it does not. Its rows are dropped.
pub fn misfit(encoder: &mut Encoder, record: &Record) -> Option<Box<BadRecord>> {
    let mut scratch = Rows::new(encoder.plan());
    encoder.encode(record, &mut scratch).err()
}

/// What a run of one partition's records has become.
pub struct Slice {
    pub(super) range: Range,
    /// In the order of the plans' addresses, which are quicker to compare than their tables' names.
    pub(super) shares: Vec<(Arc<Plan>, Share)>,
    pub(super) letters: Vec<DeadLetter>,
    pub(super) records: usize,
    pub(super) duplicates: usize,
    /// The timestamp of its first record.
    first_ms: Option<i64>,
    rows: usize,
    bytes: usize,
    letter_room: usize,
}

/// What a partition has from an offset on.
#[derive(Clone, Copy, Debug)]
pub struct Head {
    pub partition: i32,
    pub offset: i64,
    pub oldest: Oldest,
}

#[derive(Clone, Copy, Debug)]
pub enum Oldest {
    /// With its timestamp.
    Record(Option<i64>),
    /// There are only markers, and aborted or compacted records, before this offset.
    NoneBefore(i64),
}

/// The rows that one slice has for one table.
pub struct Share {
    pub partition: i32,
    pub rows: Rows,
    /// The record of each row, kept only if the table has constraints to trace back.
    pub row_offsets: Vec<i64>,
    /// Of the records that gave rows.
    pub digest: u64,
}

impl Share {
    /// For a record whose rows it has taken.
    #[inline]
    fn note(&mut self, plan: &Plan, record: &Record, rows: usize) {
        if rows > 0 {
            self.digest = digest_with(self.digest, record.offset, record.timestamp_ms, rows);
            if !plan.table().checks.is_empty() {
                (self.row_offsets).extend(std::iter::repeat_n(record.offset, rows));
            }
        }
    }

    fn bytes(&self) -> usize {
        self.rows.bytes() + size_of_val(&self.row_offsets[..])
    }
}

impl Slice {
    pub fn new(partition: i32, start: i64) -> Self {
        Self {
            range: Range {
                partition,
                start,
                end: start,
                dead_letters: Vec::new(),
            },
            shares: Vec::new(),
            letters: Vec::new(),
            records: 0,
            duplicates: 0,
            first_ms: None,
            rows: 0,
            bytes: 0,
            letter_room: 0,
        }
    }

    /// Adds the record's rows, or nothing.
    pub fn add(&mut self, encoder: &mut Encoder, record: &Record) -> Result<usize, Box<BadRecord>> {
        let index = self.involve(encoder.plan());
        let (plan, share) = &mut self.shares[index];
        let before = share.bytes();
        let count = encoder.encode(record, &mut share.rows)?;
        share.note(plan, record, count);
        self.bytes += share.bytes().saturating_sub(before);
        self.rows += count;
        self.pass(record);
        Ok(count)
    }

    /// Whether a chunk of this plan would add no more than its rows and their offsets.
    pub(super) fn can_append(&self, plan: &Arc<Plan>) -> bool {
        let mut shares = self.shares.iter();
        shares.all(|(own, share)| Arc::ptr_eq(own, plan) && !share.rows.lack_old_rows())
    }

    /// As `add`, for all the records that gave the chunk.
    pub(super) fn append<'a>(
        &mut self,
        plan: &Arc<Plan>,
        records: impl Iterator<Item = Record<'a>>,
        chunk: EncodedChunk,
    ) {
        let mut records = records.peekable();
        if self.records == 0 {
            self.first_ms = records.peek().and_then(|record| record.timestamp_ms);
        }
        let index = self.involve(plan);
        let share = &mut self.shares[index].1;
        let before = share.bytes();
        self.rows += chunk.rows.len();
        self.records += chunk.counts.len();
        share.rows.append(chunk.rows, plan);
        for (record, count) in records.zip(chunk.counts) {
            share.note(plan, &record, count);
            self.range.end = record.offset + 1;
        }
        self.bytes += share.bytes() - before;
    }

    /// Makes the slice depend on the plan, so that its table is looked at before the batch leaves.
    /// Gives the index of its share.
    #[inline]
    pub(super) fn involve(&mut self, plan: &Arc<Plan>) -> usize {
        let address = |(plan, _): &(Arc<Plan>, Share)| Arc::as_ptr(plan);
        let found = (self.shares).binary_search_by_key(&Arc::as_ptr(plan), address);
        found.unwrap_or_else(|index| {
            let share = Share {
                partition: self.range.partition,
                rows: Rows::new(plan),
                row_offsets: Vec::new(),
                digest: 0,
            };
            // With one table this is noise, and it would upset a tiny WEIR_BATCH_MAX_BYTES.
            if !self.shares.is_empty() {
                self.bytes += size_of::<Share>() + plan.table().columns.len() * COLUMN_BYTES;
            }
            self.shares.insert(index, (plan.clone(), share));
            index
        })
    }

    /// Goes past a record, and keeps nothing of it.
    #[inline]
    pub fn pass(&mut self, record: &Record) {
        if self.records == 0 {
            self.first_ms = record.timestamp_ms;
        }
        self.records += 1;
        self.range.end = record.offset + 1;
    }

    /// A tombstone is not counted, because the second delete of a key has one like the first's.
    pub fn drop_duplicate(&mut self, record: &Record) {
        self.duplicates += usize::from(record.value.is_some());
        self.pass(record);
    }

    pub fn set_aside(&mut self, record: &Record, error: String, target: &TableName) {
        let letter = DeadLetter::new(record, error, target.to_string());
        let previous = self.range.dead_letters.last().unwrap_or(&self.range.start);
        self.letter_room += 2 + (record.offset - previous).checked_ilog10().unwrap_or(0) as usize;
        self.bytes += letter.bytes();
        self.letters.push(letter);
        self.range.dead_letters.push(record.offset);
        self.pass(record);
    }

    /// Passes offsets that hold no record for weir: markers, aborted and compacted records.
    pub fn extend_to(&mut self, end: i64) {
        self.range.end = self.range.end.max(end);
    }

    pub fn row_count(&self) -> usize {
        self.rows
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn head(&self) -> Head {
        Head {
            partition: self.range.partition,
            offset: self.range.start,
            oldest: match self.records {
                0 => Oldest::NoneBefore(self.range.end),
                _ => Oldest::Record(self.first_ms),
            },
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.range.start == self.range.end
    }

    pub(super) fn has_room_for_letters(&self) -> bool {
        self.letter_room < LETTER_ROOM
    }

    pub(super) fn size_in_intent(&self) -> usize {
        Metadata::size_of(&self.range)
    }
}

/// The time tells a record from the one at the same offset of a recreated topic. Intents store
/// the result, so this must not change.
pub(super) fn digest_with(digest: u64, offset: i64, timestamp_ms: Option<i64>, rows: usize) -> u64 {
    let words = [
        offset as u64,
        timestamp_ms.unwrap_or(-1) as u64,
        rows as u64,
    ];
    xxhash_rust::xxh3::xxh3_64_with_seed(words.map(u64::to_le_bytes).as_flattened(), digest)
}
