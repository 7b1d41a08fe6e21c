//! Single rows, taken out of column buffers and put back.

use crate::columns::{Buffer, ColumnNode, Scalar, push_varint, split_varint};
use crate::encode::json::writer::RowWriter;
use crate::encode::layout::Layout;

/// A cell for each slot: a byte that is 1 if the column's DEFAULT applies, then RowBinary.
#[derive(Clone, Debug, Default)]
pub struct BinaryRow {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl BinaryRow {
    pub fn cell(&self, slot: usize) -> &[u8] {
        let start = slot.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.bytes[start..self.ends[slot]]
    }

    pub fn value(&self, slot: usize) -> &[u8] {
        &self.cell(slot)[1..]
    }

    pub fn size(&self) -> usize {
        self.bytes.len() + size_of_val(&self.ends[..]) + size_of::<Self>()
    }

    pub fn push_cell(&mut self, cell: &[u8]) {
        self.bytes.extend_from_slice(cell);
        self.ends.push(self.bytes.len());
    }

    pub fn push_value(&mut self, value: &[u8]) {
        self.bytes.push(0);
        self.push_cell(value);
    }

    /// With `other`'s cell in each slot that `takes`.
    pub fn mixed(&self, other: &Self, takes: impl Fn(usize) -> bool) -> Self {
        let mut row = Self {
            bytes: Vec::with_capacity(self.bytes.len().max(other.bytes.len())),
            ends: Vec::with_capacity(self.ends.len()),
        };
        for slot in 0..self.ends.len() {
            row.push_cell(if takes(slot) { other } else { self }.cell(slot));
        }
        row
    }

    pub fn replace_cell(&mut self, slot: usize, cell: &[u8]) {
        let (end, old_length) = (self.ends[slot], self.cell(slot).len());
        self.bytes
            .splice(end - old_length..end, cell.iter().copied());
        for end in &mut self.ends[slot..] {
            *end = *end - old_length + cell.len();
        }
    }

    pub fn agrees_in(&self, other: &Self, slots: &[usize]) -> bool {
        slots.iter().all(|it| self.cell(*it) == other.cell(*it))
    }

    /// The values of these slots, end to end.
    pub fn write_key(&self, slots: &[usize], key: &mut Vec<u8>) {
        key.clear();
        for slot in slots {
            key.extend_from_slice(self.value(*slot));
        }
    }

    pub fn write_to(&self, layout: &Layout, writer: &mut RowWriter) {
        for (index, slot) in layout.slots.iter().enumerate() {
            if let Some(missing) = slot.missing {
                writer.buffers[missing].data.push(self.cell(index)[0]);
            }
            push(writer, &slot.node, self.value(index));
        }
    }
}

/// Reads buffers that weir wrote itself. Each slot has its own, so any may be left out throughout.
pub struct ColumnReader<'a> {
    buffers: &'a [Buffer],
    positions: Vec<BufferPosition<'a>>,
}

#[derive(Clone, Default)]
struct BufferPosition<'a> {
    /// Of the page before `next_page`.
    rest: &'a [u8],
    next_page: usize,
    /// If it holds offsets, the last one that was read.
    offset: u64,
}

impl<'a> ColumnReader<'a> {
    pub fn new(buffers: &'a [Buffer]) -> Self {
        Self {
            buffers,
            positions: vec![BufferPosition::default(); buffers.len()],
        }
    }

    pub fn next_row(&mut self, layout: &Layout, row: &mut BinaryRow) {
        row.bytes.clear();
        row.ends.clear();
        for slot in &layout.slots {
            let flag = slot.missing.map_or(0, |flags| self.take(flags, 1)[0]);
            row.bytes.push(flag);
            self.next_value(&slot.node, &mut row.bytes);
            row.ends.push(row.bytes.len());
        }
    }

    pub fn next_value(&mut self, node: &ColumnNode, out: &mut Vec<u8>) {
        match node {
            ColumnNode::Scalar { values, .. } | ColumnNode::Json { texts: values, .. } => {
                let length = length_of(node, self.rest(*values)).expect("a whole value");
                out.extend_from_slice(self.take(*values, length));
            }
            ColumnNode::Nullable { nulls, inner } => {
                let is_null = self.take(*nulls, 1)[0];
                out.push(is_null);
                let start = out.len();
                self.next_value(inner, out);
                if is_null != 0 {
                    out.truncate(start);
                }
            }
            ColumnNode::Array(array) | ColumnNode::Map(array) => {
                let end = self.take(array.offsets, 8).try_into().expect("8 bytes");
                let (position, end) = (&mut self.positions[array.offsets], u64::from_le_bytes(end));
                let length = (end - std::mem::replace(&mut position.offset, end)) as usize;
                push_varint(out, length);
                (0..length).for_each(|_| self.next_value(&array.element, out));
            }
            ColumnNode::Tuple { elements, .. } => {
                elements.iter().for_each(|it| self.next_value(it, out));
            }
        }
    }

    fn take(&mut self, buffer: usize, length: usize) -> &'a [u8] {
        let taken;
        (taken, self.positions[buffer].rest) = self.rest(buffer).split_at(length);
        taken
    }

    /// Of the page that has the next value.
    fn rest(&mut self, buffer: usize) -> &'a [u8] {
        let position = &mut self.positions[buffer];
        if position.rest.is_empty() {
            position.rest =
                (self.buffers[buffer].pages().nth(position.next_page)).unwrap_or_default();
            position.next_page += 1;
        }
        position.rest
    }
}

/// Takes one RowBinary value off the front. `None` if the bytes hold no whole one.
pub fn split_value<'a>(node: &ColumnNode, bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    bytes.split_off(..length_of(node, bytes)?)
}

fn length_of(node: &ColumnNode, bytes: &[u8]) -> Option<usize> {
    let mut rest = bytes;
    match node {
        ColumnNode::Scalar {
            scalar: Scalar::String,
            ..
        }
        | ColumnNode::Json { .. } => {
            let (length, text) = split_varint(bytes)?;
            rest = text.get(length..)?;
        }
        ColumnNode::Scalar { scalar, .. } => rest = bytes.get(scalar.bytes()..)?,
        ColumnNode::Nullable { inner, .. } => {
            if *rest.split_off_first()? == 0 {
                split_value(inner, &mut rest)?;
            }
        }
        ColumnNode::Array(array) | ColumnNode::Map(array) => {
            let length;
            (length, rest) = split_varint(bytes)?;
            for _ in 0..length {
                split_value(&array.element, &mut rest)?;
            }
        }
        ColumnNode::Tuple { elements, .. } => {
            for element in elements {
                split_value(element, &mut rest)?;
            }
        }
    }
    Some(bytes.len() - rest.len())
}

/// Appends the value at the front of `bytes`, which is known to be whole, and gives the rest.
fn push<'a>(writer: &mut RowWriter, node: &ColumnNode, mut bytes: &'a [u8]) -> &'a [u8] {
    match node {
        ColumnNode::Scalar { values, .. } | ColumnNode::Json { texts: values, .. } => {
            let value = split_value(node, &mut bytes).expect("a whole value");
            writer.buffers[*values].data.extend_from_slice(value);
            bytes
        }
        ColumnNode::Nullable { nulls, inner } if bytes[0] == 0 => {
            writer.buffers[*nulls].data.push(0);
            push(writer, inner, &bytes[1..])
        }
        ColumnNode::Nullable { .. } => {
            writer.zero(node);
            &bytes[1..]
        }
        ColumnNode::Array(array) | ColumnNode::Map(array) => {
            let (length, elements) = split_varint(bytes).expect("a whole value");
            writer.buffers[array.offsets].end_array(length as u64);
            (0..length).fold(elements, |rest, _| push(writer, &array.element, rest))
        }
        ColumnNode::Tuple { elements, .. } => elements
            .iter()
            .fold(bytes, |rest, element| push(writer, element, rest)),
    }
}
