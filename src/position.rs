//! Where a partition stands: in its history files, or in the topic.
//!
//! Intents, batches and dead letters store either as one `i64`, called an offset. A line of a file
//! is numbered from 2^62 on, far above any offset of Kafka's, with its split in bits 30 to 47 and
//! its index within that split below. This numbering is a stored format.

use serde::{Deserialize, Serialize};

const LINE_BITS: u32 = 30;

/// The files come before the topic, and so do their positions in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Position {
    Files(FilePosition),
    Topic(i64),
}

/// One line among all the history files of a load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "i64", into = "i64")]
pub struct FilePosition(i64);

impl Position {
    #[inline]
    pub fn from_offset(offset: i64) -> Self {
        FilePosition::from_offset(offset).map_or(Self::Topic(offset), Self::Files)
    }

    #[inline]
    pub fn is_in_files(self) -> bool {
        matches!(self, Self::Files(_))
    }
}

impl FilePosition {
    pub const FIRST: Self = Self(1 << 62);
    /// The most lines that one split may have.
    pub const MAX_LINES: u64 = (1 << LINE_BITS) - 1;

    #[inline]
    pub fn new(split: usize, line: u64) -> Self {
        Self(Self::FIRST.0 + ((split as i64) << LINE_BITS) + line as i64)
    }

    /// The position after a split's last line, which is the start of the next split.
    pub fn after(split: usize) -> Self {
        Self::new(split + 1, 0)
    }

    /// Gives `None` for an offset in the topic.
    #[inline]
    pub fn from_offset(offset: i64) -> Option<Self> {
        (offset >= Self::FIRST.0).then_some(Self(offset))
    }

    #[inline]
    pub fn offset(self) -> i64 {
        self.0
    }

    /// Counts from the first position. It orders the lines of all files in 48 bits.
    #[inline]
    pub fn ordinal(self) -> u64 {
        (self.0 - Self::FIRST.0) as u64
    }

    pub fn split(self) -> usize {
        (self.ordinal() >> LINE_BITS) as usize
    }

    pub fn line(self) -> u64 {
        self.ordinal() & Self::MAX_LINES
    }
}

impl TryFrom<i64> for FilePosition {
    type Error = &'static str;

    fn try_from(offset: i64) -> Result<Self, Self::Error> {
        Self::from_offset(offset).ok_or("not a position in history files")
    }
}

impl From<FilePosition> for i64 {
    fn from(position: FilePosition) -> Self {
        position.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_keeps_its_released_number() {
        let position = FilePosition::new(1, 42);
        assert_eq!(position.offset(), (1 << 62) + (1 << 30) + 42);
        assert_eq!((position.split(), position.line()), (1, 42));
    }

    #[test]
    fn every_line_of_the_files_comes_before_the_topic() {
        let last_line = FilePosition::new(1 << 17, FilePosition::MAX_LINES).offset();
        assert!(Position::from_offset(last_line) < Position::from_offset(0));
        assert!(!Position::from_offset(FilePosition::FIRST.offset() - 1).is_in_files());
    }
}
