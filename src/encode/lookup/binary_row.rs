//! Takes single rows out of column buffers, and puts them back.

use crate::columns::{Buffer, ColumnReader, append_value};
use crate::encode::layout::Layout;

/// A row with a cell for each slot. A cell is a byte that is 1 if the column's DEFAULT applies, and
/// then the value as RowBinary.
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

    /// Returns a copy that has `other`'s cell in each slot for which `takes` is true.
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
        slots
            .iter()
            .all(|slot| self.cell(*slot) == other.cell(*slot))
    }

    /// Replaces `key` with the values of these slots, end to end.
    pub fn write_key(&self, slots: &[usize], key: &mut Vec<u8>) {
        key.clear();
        for slot in slots {
            key.extend_from_slice(self.value(*slot));
        }
    }

    /// Reads the next row of the buffers.
    pub fn read(layout: &Layout, reader: &mut ColumnReader) -> Self {
        let mut row = Self::default();
        for slot in &layout.slots {
            row.bytes
                .push(slot.missing.map_or(0, |flags| reader.next_flag(flags)));
            reader.next_value(&slot.node, &mut row.bytes);
            row.ends.push(row.bytes.len());
        }
        row
    }

    pub fn write_to(&self, layout: &Layout, buffers: &mut [Buffer]) {
        for (index, slot) in layout.slots.iter().enumerate() {
            if let Some(missing) = slot.missing {
                buffers[missing].data.push(self.cell(index)[0]);
            }
            append_value(buffers, &slot.node, self.value(index));
        }
    }
}
