use std::fmt;
use std::sync::Arc;

use super::DeadLetter;
use crate::delivery::{Metadata, Range};
use crate::encode::{BadRecord, Encoder, Rows};
use crate::source::Record;

/// What one partition's dead letters may take of an intent.
const LETTER_ROOM: usize = 1000;

/// Why a record cannot be stored.
#[derive(Clone, Debug)]
pub enum Rejection {
    Misfit(Box<BadRecord>),
    Constraint {
        name: Arc<str>,
        table: Arc<str>,
    },
    /// What the server said when it tried the constraints on the record.
    Uncheckable(Arc<str>),
    /// It fits as far as weir can see, but the operator has named it.
    Skipped,
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Misfit(bad) => bad.fmt(f),
            Self::Uncheckable(error) => write!(f, "a CHECK constraint fails on it. {error}"),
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
    pub(super) rows: Option<Rows>,
    /// The record of each row, kept only if the table has constraints to trace back.
    pub(super) row_offsets: Vec<i64>,
    pub(super) letters: Vec<DeadLetter>,
    /// Of the records that gave rows.
    pub(super) digest: u64,
    pub(super) records: usize,
    letter_bytes: usize,
    letter_room: usize,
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
            rows: None,
            row_offsets: Vec::new(),
            letters: Vec::new(),
            digest: 0,
            records: 0,
            letter_bytes: 0,
            letter_room: 0,
        }
    }

    /// Adds the record's rows, or nothing.
    pub fn add(&mut self, encoder: &mut Encoder, record: &Record) -> Result<usize, Box<BadRecord>> {
        let rows = self.rows.get_or_insert_with(|| Rows::new(encoder.plan()));
        let count = encoder.encode(record, rows)?;
        if count > 0 {
            self.digest = digest_with(self.digest, record.offset, record.timestamp_ms, count);
            if !encoder.plan().table().checks.is_empty() {
                self.row_offsets
                    .extend(std::iter::repeat_n(record.offset, count));
            }
        }
        self.records += 1;
        self.range.end = record.offset + 1;
        Ok(count)
    }

    pub fn set_aside(&mut self, record: &Record, error: String) {
        let letter = DeadLetter::new(record, error);
        let previous = self.range.dead_letters.last().unwrap_or(&self.range.start);
        self.letter_room += 2 + (record.offset - previous).checked_ilog10().unwrap_or(0) as usize;
        self.letter_bytes += letter.bytes();
        self.letters.push(letter);
        self.range.dead_letters.push(record.offset);
        self.records += 1;
        self.range.end = record.offset + 1;
    }

    /// Passes offsets that hold no record for weir: markers, aborted and compacted records.
    pub fn extend_to(&mut self, end: i64) {
        self.range.end = self.range.end.max(end);
    }

    pub fn row_count(&self) -> usize {
        self.rows.as_ref().map_or(0, Rows::len)
    }

    pub fn bytes(&self) -> usize {
        let rows = self.rows.as_ref().map_or(0, Rows::bytes);
        rows + self.letter_bytes + size_of_val(&self.row_offsets[..])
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
