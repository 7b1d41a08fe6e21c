//! Fetches a column's pages as they are needed, and checks the sizes that they claim.
//!
//! The decoder allocates what a page's header asks for, and a failed allocation ends the process.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;

use super::footer::extent;
use super::guard::DecodeError;
use crate::backfill::files::FileError;
use crate::backfill::files::source::{BLOCK_BYTES, ByteSource};

const MAX_PAGE_BYTES: u64 = 512 << 20;
const MIN_BUFFER_BYTES: u64 = 16 << 10;

/// A row group that fits `memory` is fetched at once. Otherwise each column gets its share.
pub fn of_each_column(
    source: &Arc<ByteSource>,
    group: &RowGroupMetaData,
    memory: u64,
) -> Result<Vec<Box<dyn PageReader>>, DecodeError> {
    let extents = || group.columns().iter().map(extent);
    let start = extents().map(|it| it.start).min().unwrap_or(0);
    let end = extents().map(|it| it.end).max().unwrap_or(0);
    let fetched = if end - start <= memory {
        source.bytes(start..end)?
    } else {
        Bytes::new()
    };
    let mut readers: Vec<Box<dyn PageReader>> = Vec::new();
    for column in group.columns() {
        let extent = extent(column);
        let share = (extent.end - extent.start) as f64 / (end - start).max(1) as f64;
        let buffer = ColumnBytes {
            source: source.clone(),
            end: extent.end,
            ahead: ((share * memory as f64) as u64).clamp(MIN_BUFFER_BYTES, BLOCK_BYTES.end),
            unpacked_bytes: column.uncompressed_size().unsigned_abs(),
            held: Mutex::new((start, fetched.clone())),
        };
        let (input, rows) = (
            Arc::new(PageInput(Arc::new(buffer))),
            group.num_rows() as usize,
        );
        readers.push(Box::new(Pages {
            reader: SerializedPageReader::new(input, column, rows, None)?,
            values_left: column.num_values(),
        }));
    }
    Ok(readers)
}

/// The part of a column's bytes that is at hand.
struct ColumnBytes {
    source: Arc<ByteSource>,
    end: u64,
    ahead: u64,
    unpacked_bytes: u64,
    /// The bytes, and where in the file they start.
    held: Mutex<(u64, Bytes)>,
}

impl ColumnBytes {
    fn bytes(&self, range: Range<u64>) -> io::Result<Bytes> {
        if range.end > self.end {
            return Err(io::Error::other("a page runs past its column"));
        }
        let mut held = self.held.lock();
        if range.start < held.0 || range.end > held.0 + held.1.len() as u64 {
            // The next page's header comes with a page, however large that is.
            let end = (range.start + self.ahead).max(range.end + MIN_BUFFER_BYTES / 2);
            held.1 = Bytes::new();
            let bytes = self.source.bytes(range.start..end.min(self.end));
            *held = (range.start, bytes.map_err(io::Error::other)?);
        }
        let within = (range.start - held.0) as usize..(range.end - held.0) as usize;
        Ok(held.1.slice(within))
    }

    fn check_header(&self, at: u64) -> io::Result<()> {
        let header = self.bytes(at..self.end.min(at + 16))?;
        match unpacked_size(&header) {
            Some(size) if size > self.unpacked_bytes.max(BLOCK_BYTES.end) => {
                Err(io::Error::other("a page is larger than its column"))
            }
            Some(size) if size > MAX_PAGE_BYTES => {
                let (url, hint) = (&self.source.file.url, "Write it with smaller pages");
                let refusal = FileError::refused(url, "it has a page of over 512 MiB", hint);
                Err(io::Error::other(refusal))
            }
            _ => Ok(()),
        }
    }
}

/// A header is in Thrift's compact form, and starts with the page's type and its size.
fn unpacked_size(header: &[u8]) -> Option<u64> {
    let [0x15, _, 0x15, digits @ ..] = header else {
        return None;
    };
    let last = digits.iter().take(9).position(|digit| *digit < 0x80)?;
    let digits = digits[..=last].iter().rev();
    Some(digits.fold(0, |number, digit| number << 7 | u64::from(digit & 0x7f)) >> 1)
}

struct PageInput(Arc<ColumnBytes>);

impl Length for PageInput {
    fn len(&self) -> u64 {
        self.0.source.file.size
    }
}

impl ChunkReader for PageInput {
    type T = Header;

    fn get_read(&self, start: u64) -> Result<Header> {
        Ok(Header {
            buffer: self.0.clone(),
            start,
            at: start,
        })
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        Ok(self.0.bytes(start..start + length as u64)?)
    }
}

struct Header {
    buffer: Arc<ColumnBytes>,
    start: u64,
    at: u64,
}

impl Read for Header {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.at == self.start {
            self.buffer.check_header(self.start)?;
        }
        let bytes = self.buffer.bytes(self.at..self.at + into.len() as u64)?;
        into.copy_from_slice(&bytes);
        self.at += into.len() as u64;
        Ok(into.len())
    }
}

struct Pages {
    reader: SerializedPageReader<PageInput>,
    values_left: i64,
}

impl PageReader for Pages {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        let mut page = self.reader.get_next_page()?;
        // The decoder would take an empty page for the column's end.
        while page
            .as_ref()
            .is_some_and(|it| it.is_data_page() && it.num_values() == 0)
        {
            page = self.reader.get_next_page()?;
        }
        let is_plausible = match &page {
            Some(Page::DictionaryPage {
                buf, num_values, ..
            }) => *num_values as usize <= buf.len() * 8,
            Some(page) => {
                self.values_left -= i64::from(page.num_values());
                self.values_left >= 0
            }
            None => true,
        };
        if is_plausible {
            Ok(page)
        } else {
            Err(ParquetError::General("a page has too many values".into()))
        }
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        self.reader.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.reader.skip_next_page()
    }
}

impl Iterator for Pages {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Result<Page>> {
        self.get_next_page().transpose()
    }
}
