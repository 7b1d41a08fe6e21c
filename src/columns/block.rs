//! Writes and walks a Native block: a count of columns, a count of rows, and then each column's
//! name, type and data.

use std::mem;

use bytes::Bytes;

use super::{Buffer, ColumnNode, Scalar, push_string, push_varint, split_varint};

/// Smaller pages are copied together, so that many idle partitions do not make many tiny writes.
const MIN_SHARED_BYTES: usize = 16 << 10;
/// This prefix tells the server that a JSON column is sent as text.
const JSON_AS_TEXT: [u8; 8] = 1_u64.to_le_bytes();

/// The name and type of one column of a block.
pub struct ColumnHeader {
    pub name: String,
    pub type_name: String,
}

impl ColumnHeader {
    pub fn new(name: impl Into<String>, type_name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            type_name: type_name.into(),
        }
    }
}

/// Builds a block as a list of chunks. A large page becomes a chunk without being copied.
pub struct BlockWriter {
    chunks: Vec<Bytes>,
    pending: Vec<u8>,
}

impl BlockWriter {
    pub fn new(columns: usize, rows: usize) -> Self {
        let mut pending = Vec::new();
        push_varint(&mut pending, columns);
        push_varint(&mut pending, rows);
        Self {
            chunks: Vec::new(),
            pending,
        }
    }

    pub fn start_column(&mut self, header: &ColumnHeader) {
        push_string(&mut self.pending, header.name.as_bytes());
        push_string(&mut self.pending, header.type_name.as_bytes());
    }

    /// A column that has rows must call this before its data, with its [`ColumnNode::json_count`].
    pub fn announce_json_texts(&mut self, count: usize) {
        self.pending.extend(JSON_AS_TEXT.repeat(count));
    }

    pub fn push_buffer(&mut self, buffer: Buffer) {
        buffer.into_pages().for_each(|page| self.push_bytes(page));
    }

    pub fn push_bytes(&mut self, data: Vec<u8>) {
        if data.len() >= MIN_SHARED_BYTES {
            self.flush();
            return self.chunks.push(data.into());
        }
        self.pending.extend_from_slice(&data);
        if self.pending.len() >= 3 * MIN_SHARED_BYTES {
            self.flush();
        }
    }

    /// Returns the block's bytes. No chunk is empty.
    pub fn finish(mut self) -> Vec<Bytes> {
        self.flush();
        self.chunks
    }

    fn flush(&mut self) {
        if !self.pending.is_empty() {
            self.chunks.push(mem::take(&mut self.pending).into());
        }
    }
}

/// Walks a block that weir wrote itself, so it panics on a malformed one. It holds the unread
/// bytes.
pub struct BlockReader<'a>(pub &'a [u8]);

impl<'a> BlockReader<'a> {
    pub fn skip(&mut self, node: &ColumnNode, count: usize) {
        match node {
            ColumnNode::Scalar {
                scalar: Scalar::String,
                ..
            }
            | ColumnNode::Json { .. } => self.skip_strings(count),
            ColumnNode::Scalar { scalar, .. } => {
                self.take(count * scalar.bytes());
            }
            ColumnNode::Nullable { inner, .. } => {
                self.take(count);
                self.skip(inner, count);
            }
            ColumnNode::Array(array) | ColumnNode::Map(array) => {
                let elements = self.offsets(count);
                self.skip(&array.element, elements);
            }
            ColumnNode::Tuple { elements, .. } => elements
                .iter()
                .for_each(|element| self.skip(element, count)),
        }
    }

    /// Reads the offsets of `count` arrays, and returns the number of their elements.
    pub fn offsets(&mut self, count: usize) -> usize {
        self.take(8 * count)
            .last_chunk()
            .map_or(0, |last| u64::from_le_bytes(*last) as usize)
    }

    pub fn skip_strings(&mut self, count: usize) {
        for _ in 0..count {
            let length = self.varint();
            self.take(length);
        }
    }

    pub fn varint(&mut self) -> usize {
        let value;
        (value, self.0) = split_varint(self.0).expect("a whole count");
        value
    }

    pub fn take(&mut self, length: usize) -> &'a [u8] {
        let (taken, rest) = self.0.split_at(length);
        self.0 = rest;
        taken
    }
}
