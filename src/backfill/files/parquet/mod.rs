//! Reads the rows of a Parquet file as JSON objects, one to a line.
//!
//! The `parquet` crate decodes pages into levels and values, and the rows are put together here.
//! Its Arrow reader would wrap INT96 times outside 1677 to 2262, fail a whole batch for one
//! string that is not UTF-8, and copy a dictionary's strings for every row.

mod column;
mod footer;
mod guard;
mod pages;
mod row;
mod schema;
mod value;

use std::collections::VecDeque;
use std::sync::Arc;

use parquet::file::metadata::RowGroupMetaData;

use super::source::ByteSource;
use super::{Chunks, FileError, FileSpan, Line, LineChunk, ReadLimits};
use column::LeafColumn;
use footer::Footer;
use guard::{DecodeError, guarded};
use schema::ParquetSchema;

pub fn split(source: &ByteSource, split_bytes: u64) -> Result<Vec<FileSpan>, FileError> {
    guarded(&source.file.url, || {
        Ok(Footer::read(source)?.spans(source.file.size, split_bytes))
    })
}

pub struct ParquetReader {
    source: Arc<ByteSource>,
    schema: ParquetSchema,
    span: FileSpan,
    limits: ReadLimits,
    /// The row groups that are not begun.
    groups: VecDeque<RowGroupMetaData>,
    columns: Vec<LeafColumn>,
    /// These are row numbers in the file: the next row, the end of its group, and the first that is
    /// wanted.
    next_row: u64,
    group_end: u64,
    first_wanted: u64,
    /// It waits until the rows before it are handed out.
    failure: Option<FileError>,
}

impl ParquetReader {
    pub fn open(
        source: ByteSource,
        span: FileSpan,
        skip: u64,
        limits: ReadLimits,
    ) -> Result<Self, FileError> {
        let footer = guarded(&source.file.url, || Footer::read(&source))?;
        let first_wanted = span.start.saturating_add(skip).min(span.end);
        let (mut groups, mut next_row) = (VecDeque::new(), 0);
        for (rows, group) in footer.groups {
            if rows.end <= first_wanted {
                next_row = rows.end;
            } else if rows.start < span.end {
                groups.push_back(group);
            }
        }
        Ok(Self {
            source: Arc::new(source),
            schema: footer.schema,
            span,
            limits,
            groups,
            columns: Vec::new(),
            next_row,
            group_end: next_row,
            first_wanted,
            failure: None,
        })
    }

    /// Moves on to the next row group if need be. Returns false once there is none.
    fn has_row(&mut self) -> Result<bool, DecodeError> {
        if self.next_row == self.group_end {
            let Some(group) = self.groups.pop_front() else {
                return Ok(false);
            };
            let memory = self.limits.memory;
            self.columns = LeafColumn::all(&self.source, &group, &self.schema, memory)?;
            self.group_end += group.num_rows() as u64;
        }
        Ok(true)
    }

    fn fill(&mut self, text: &mut Vec<u8>, lines: &mut Vec<Line>) -> Result<(), DecodeError> {
        let limits = self.limits;
        while text.len() < limits.chunk_bytes.max(1)
            && lines.len() < limits.chunk_lines()
            && self.has_row()?
        {
            let start = text.len();
            let is_wanted = self.next_row >= self.first_wanted;
            let room = if is_wanted { limits.line_bytes } else { 0 };
            let is_cut = row::write(&self.schema, &mut self.columns, text, room)?;
            // The group is checked before its last row goes out, because a restart would not read
            // it again.
            if self.next_row + 1 == self.group_end {
                self.columns.drain(..).try_for_each(LeafColumn::finish)?;
            }
            if is_wanted {
                lines.push(Line {
                    index: self.next_row - self.span.start,
                    range: start..text.len(),
                    is_cut,
                });
            }
            self.next_row += 1;
        }
        Ok(())
    }
}

impl Chunks for ParquetReader {
    fn next_chunk(&mut self) -> Result<Option<LineChunk>, FileError> {
        let (mut text, mut lines) = (Vec::new(), Vec::new());
        let source = self.source.clone();
        if self.failure.is_none() {
            let outcome = guarded(&source.file.url, || self.fill(&mut text, &mut lines));
            self.failure = outcome.err().map(|it| it.near_line(self.next_row + 1));
        }
        let Some(last) = lines.last() else {
            return self.failure.clone().map_or(Ok(None), Err);
        };
        text.truncate(last.range.end);
        text.shrink_to_fit();
        let FileSpan { start, end, bytes } = self.span;
        let share = u128::from(self.next_row - start) * u128::from(bytes);
        Ok(Some(LineChunk {
            text,
            lines,
            bytes_read: (share / u128::from((end - start).max(1))) as u64,
        }))
    }
}
