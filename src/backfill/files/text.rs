//! Cuts text into chunks of whole lines.
//!
//! A line starts at byte 0 and after each newline, and belongs to the span that it starts in. So
//! a reader begins one byte before its span, passes the first newline, and finishes its last line
//! beyond the span's end.

use std::mem;
use std::ops::Range;

use memchr::{memchr, memchr_iter};

use super::archive::Archive;
use super::source::{BLOCK_BYTES, ByteSource, Stream};
use super::{Chunks, FileError, FileKind, FileSpan, Line, LineChunk, ReadLimits};

const BOM: &[u8] = b"\xef\xbb\xbf";
/// What a line may have around its content: a byte order mark and a carriage return.
const FRAME_BYTES: usize = BOM.len() + 1;

enum Input {
    Plain(Stream),
    Archive(Archive),
}

pub struct Text {
    input: Input,
    span: FileSpan,
    limits: ReadLimits,
    skip: u64,
    /// The text that is read, but not yet handed out.
    rest: Vec<u8>,
    /// Where `rest` starts in the text.
    position: u64,
    /// No line that starts here or later is this reader's.
    end: u64,
    next_index: u64,
    is_in_foreign_line: bool,
    is_drained: bool,
    /// The error that follows `rest`. It waits until the whole lines before it are handed out.
    failure: Option<FileError>,
}

impl Text {
    pub fn open(
        source: ByteSource,
        kind: FileKind,
        span: FileSpan,
        skip: u64,
        limits: ReadLimits,
    ) -> Result<Self, FileError> {
        let (url, position) = (source.file.url.clone(), span.start.saturating_sub(1));
        let stream = source.stream(position..span.end, limits.memory);
        let (input, end) = if kind == FileKind::Lines {
            (Input::Plain(stream), span.end)
        } else {
            let archive = Archive::open(&url, kind, stream, limits.memory)?;
            (Input::Archive(archive), u64::MAX)
        };
        Ok(Self {
            input,
            span,
            limits,
            skip,
            rest: Vec::new(),
            position,
            end,
            next_index: 0,
            is_in_foreign_line: span.start > 0,
            is_drained: false,
            failure: None,
        })
    }

    /// How much text to hold from `position` on: a chunk, but little beyond the span.
    fn usual_bytes(&self) -> usize {
        let left = self.end.saturating_sub(self.position);
        let near = left.saturating_add(BLOCK_BYTES.start / 2);
        near.min(self.limits.chunk_bytes.max(1) as u64) as usize
    }

    /// Reads until `text` is that long, or the input ends or fails.
    fn fill(&mut self, text: &mut Vec<u8>, length: usize) {
        let mut filled = text.len();
        if filled < length {
            let begun = mem::replace(text, vec![0; length]);
            text[..filled].copy_from_slice(&begun);
        }
        while filled < text.len() && !self.is_drained && self.failure.is_none() {
            let count = match &mut self.input {
                Input::Plain(stream) => stream.read(&mut text[filled..]),
                Input::Archive(archive) => archive.read(&mut text[filled..]),
            };
            match count {
                Ok(0) => self.is_drained = true,
                Ok(count) => filled += count,
                Err(error) => self.failure = Some(error),
            }
        }
        text.truncate(filled);
    }

    /// Fails if the line that is begun will never end.
    fn expect_more(&self) -> Result<(), FileError> {
        let failure = self.failure.clone();
        failure.map_or(Ok(()), |error| Err(error.near_line(self.next_index + 1)))
    }

    /// Drops the rest of a line, giving up at `limit`. Says whether all of it was blank.
    fn pass_line(&mut self, limit: u64) -> Result<bool, FileError> {
        let (mut text, mut was_blank) = (Vec::new(), true);
        while self.position < limit && !self.is_drained {
            self.expect_more()?;
            text.clear();
            self.fill(&mut text, self.usual_bytes());
            let newline = memchr(b'\n', &text);
            let passed = newline.map_or(text.len(), |at| at + 1);
            was_blank = was_blank && is_blank(&text[..passed]);
            self.position += passed as u64;
            if newline.is_some() {
                self.rest = text.split_off(passed);
                break;
            }
        }
        Ok(was_blank)
    }

    /// Counts a line, and describes it if it is wanted.
    fn line(&mut self, text: &[u8], mut range: Range<usize>, ends_blank: bool) -> Option<Line> {
        let index = self.next_index;
        self.next_index += 1;
        if text[range.clone()].starts_with(BOM) {
            range.start += BOM.len();
        }
        if text[range.clone()].ends_with(b"\r") {
            range.end -= 1;
        }
        if index < self.skip || (ends_blank && is_blank(&text[range.clone()])) {
            return None;
        }
        let kept = range.len().min(self.limits.line_bytes);
        Some(Line {
            index,
            is_cut: kept < range.len(),
            range: range.start..range.start + kept,
        })
    }

    /// Returns the wanted lines among the whole lines of `text`, and how far the whole lines reach.
    fn whole_lines(&mut self, text: &[u8]) -> (Vec<Line>, usize) {
        let (mut lines, mut start) = (Vec::new(), 0);
        let last = self.is_drained.then_some(text.len());
        for stop in memchr_iter(b'\n', text).chain(last) {
            let is_full = lines.len() == self.limits.chunk_lines();
            if is_full || start == text.len() || self.position + start as u64 >= self.end {
                break;
            }
            lines.extend(self.line(text, start..stop, true));
            start = text.len().min(stop + 1);
        }
        (lines, start)
    }

    fn bytes_read(&self) -> u64 {
        let read = match &self.input {
            Input::Plain(_) => self.position.saturating_sub(self.span.start),
            Input::Archive(archive) => archive.position(),
        };
        read.min(self.span.bytes)
    }
}

impl Chunks for Text {
    fn next_chunk(&mut self) -> Result<Option<LineChunk>, FileError> {
        if mem::take(&mut self.is_in_foreign_line) {
            self.pass_line(self.end)?;
        }
        let too_long = self.limits.line_bytes.saturating_add(FRAME_BYTES + 1);
        while self.position < self.end && !(self.is_drained && self.rest.is_empty()) {
            let mut text = mem::take(&mut self.rest);
            let stretched = match memchr(b'\n', &text) {
                Some(_) => 0,
                None => too_long.min(2 * text.len()),
            };
            self.fill(&mut text, self.usual_bytes().max(stretched));
            let (mut lines, reach) = self.whole_lines(&text);
            if reach > 0 {
                self.position += reach as u64;
                self.rest = text.split_off(reach);
            } else if text.len() < too_long {
                self.expect_more()?;
                self.rest = text;
                continue;
            } else {
                self.position += text.len() as u64;
                let ends_blank = self.pass_line(u64::MAX)?;
                lines.extend(self.line(&text, 0..text.len(), ends_blank));
            }
            if !lines.is_empty() {
                if text.len() < text.capacity() / 2 {
                    text.shrink_to_fit();
                }
                return Ok(Some(LineChunk {
                    text,
                    lines,
                    bytes_read: self.bytes_read(),
                }));
            }
        }
        Ok(None)
    }
}

fn is_blank(text: &[u8]) -> bool {
    let is_space = |byte: &u8| matches!(byte, b' ' | b'\t' | b'\r' | b'\n');
    text.iter().all(is_space)
}

pub fn count_newlines(source: ByteSource, range: Range<u64>) -> Result<u64, FileError> {
    let mut stream = source.stream(range.clone(), 2 * BLOCK_BYTES.end as usize);
    let (mut buffer, mut newlines) = (vec![0; 256 << 10], 0);
    loop {
        let wanted = (range.end - stream.position()).min(buffer.len() as u64);
        match stream.read(&mut buffer[..wanted as usize])? {
            0 => return Ok(newlines),
            count => newlines += memchr_iter(b'\n', &buffer[..count]).count() as u64,
        }
    }
}
