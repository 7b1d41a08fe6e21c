//! Writes Nested columns. Both `"n": [{"a": 1}]` and `"n": {"a": [1]}` fill the array `n.a`.

use jiter::Peek;

use super::row::skip_value;
use super::scalar::wrong_kind;
use super::writer::{RecordWriter, blame};
use crate::columns::{Array, ColumnNode};
use crate::encode::error::{EncodeError, EncodeResult, Problem};
use crate::encode::layout::{ColumnSlot, FieldTarget, Layout, NestedGroup};
use crate::json::JsonReader;

impl RecordWriter<'_> {
    #[inline(never)]
    pub fn group(
        &mut self,
        layout: &Layout,
        group: &NestedGroup,
        reader: &mut JsonReader,
        peek: Peek,
    ) -> EncodeResult {
        let start = reader.position();
        let outcome = match peek {
            Peek::Null => Ok(reader.known_null()?),
            Peek::Array => self.array_of_objects(layout, group, reader),
            Peek::Object => self
                .object(&group.names, reader, |writer, index, reader, peek| {
                    writer.field(layout, group.members[index], reader, peek)
                })
                .map(|frame| self.scratch.seen.truncate(frame)),
            _ => Err(wrong_kind(reader, peek)),
        };
        outcome.map_err(|error| {
            let is_misfit = matches!(error.kind, Problem::BadValue(_));
            let column = group.members.iter().find_map(|member| match member {
                FieldTarget::Slot(slot) => Some(layout.slots[*slot].column),
                FieldTarget::Unsupported(column) => Some(*column),
                _ => None,
            });
            match column {
                Some(column) if is_misfit => blame(error, reader, start).in_column(column),
                _ => error,
            }
        })
    }

    /// Pads the arrays that the row lacks to the length of those that it has.
    pub fn pad_arrays(&mut self, layout: &Layout, group: &NestedGroup) -> EncodeResult {
        let mut first: Option<(&ColumnSlot, u64)> = None;
        for (index, slot, array) in arrays(layout, group) {
            if self.scratch.filled[index] {
                let length = self.buffers[array.offsets].last_array_length();
                let (other, other_length) = *first.get_or_insert((slot, length));
                if length != other_length {
                    let kind = Problem::UnequalLengths {
                        length,
                        other: other.name.clone(),
                        other_length,
                    };
                    return Err(EncodeError::new(kind)
                        .in_field(&slot.name)
                        .in_column(slot.column));
                }
            }
        }
        let length = first.map_or(0, |(_, length)| length);
        for (index, slot, array) in arrays(layout, group) {
            if !self.scratch.filled[index] {
                self.spend(array.min_element_bytes.saturating_mul(length as usize))?;
                (0..length).for_each(|_| array.element.write_zero(self.buffers));
                self.buffers[array.offsets].end_array(length);
                self.end_slot(index, slot, true);
            }
        }
        Ok(())
    }

    fn array_of_objects(
        &mut self,
        layout: &Layout,
        group: &NestedGroup,
        reader: &mut JsonReader,
    ) -> EncodeResult {
        // This frame records which members any element has had. The others get their DEFAULT.
        let given = self.scratch.seen.len();
        self.scratch.seen.resize(given + group.members.len(), false);
        let element_bytes = arrays(layout, group)
            .map(|(.., array)| array.min_element_bytes)
            .sum();
        let length = self.elements(reader, |writer, _, reader, peek| {
            writer.spend(element_bytes)?;
            let start = reader.position();
            writer
                .group_element(layout, group, given, reader, peek)
                .map_err(|error| blame(error, reader, start))
        })?;
        for (position, member) in group.members.iter().enumerate() {
            if let Some((index, slot, array)) = self.open_array(layout, *member) {
                self.buffers[array.offsets].end_array(length);
                self.end_slot(
                    index,
                    slot,
                    length > 0 && !self.scratch.seen[given + position],
                );
            }
        }
        self.scratch.seen.truncate(given);
        Ok(())
    }

    fn group_element(
        &mut self,
        layout: &Layout,
        group: &NestedGroup,
        given: usize,
        reader: &mut JsonReader,
        peek: Peek,
    ) -> EncodeResult {
        let write = |writer: &mut Self, position: usize, reader: &mut JsonReader, peek: Peek| {
            writer.scratch.seen[given + position] = true;
            match writer.open_array(layout, group.members[position]) {
                Some((_, slot, array)) => writer
                    .value(&array.element, reader, peek)
                    .map_err(|error| error.in_column(slot.column)),
                None => skip_value(group.members[position], reader, peek),
            }
        };
        let frame = match peek {
            Peek::Array => return self.positional(group.members.len(), reader, write),
            Peek::Object => Some(self.object(&group.names, reader, write)?),
            Peek::Null => reader.known_null().map(|()| None)?,
            _ => return Err(wrong_kind(reader, peek)),
        };
        for (position, member) in group.members.iter().enumerate() {
            if !frame.is_some_and(|frame| self.scratch.seen[frame + position])
                && let Some((.., array)) = self.open_array(layout, *member)
            {
                array.element.write_zero(self.buffers);
            }
        }
        self.scratch.seen.truncate(given + group.members.len());
        Ok(())
    }

    /// Returns a member's array, unless an earlier field of this row has filled it.
    fn open_array<'l>(
        &self,
        layout: &'l Layout,
        member: FieldTarget,
    ) -> Option<(usize, &'l ColumnSlot, &'l Array)> {
        array_of(layout, member).filter(|(index, ..)| !self.scratch.filled[*index])
    }
}

fn arrays<'l>(
    layout: &'l Layout,
    group: &'l NestedGroup,
) -> impl Iterator<Item = (usize, &'l ColumnSlot, &'l Array)> {
    group
        .members
        .iter()
        .filter_map(|member| array_of(layout, *member))
}

fn array_of(layout: &Layout, member: FieldTarget) -> Option<(usize, &ColumnSlot, &Array)> {
    let FieldTarget::Slot(index) = member else {
        return None;
    };
    let slot = &layout.slots[index];
    match &slot.node {
        ColumnNode::Array(array) => Some((index, slot, array)),
        _ => None,
    }
}
