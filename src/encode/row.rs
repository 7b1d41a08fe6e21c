//! Takes one object into one row.

use jiter::Peek;

use super::fault::{Fault, Kind, Outcome};
use super::layout::{Layout, Slot, Target};
use super::node::Node;
use super::writer::{Writer, blame};
use crate::format::{Image, Json, Reader};
use crate::record::Record;

impl Writer<'_> {
    #[inline]
    pub fn row(&mut self, layout: &Layout, record: &Record, reader: &mut Reader) -> Outcome {
        self.spend(layout.least_row_bytes)?;
        self.scratch.filled.fill(false);
        let start = reader.position();
        let (text, mut has_match, mut has_short_match) = (reader.text, false, false);
        let frame = self.object_with_shortcuts(
            &layout.fields,
            reader,
            #[inline(always)]
            |writer, place| has_short_match |= writer.short_fields(layout, text, place),
            #[inline(always)]
            |writer, index, reader, peek| {
                let target = layout.targets[index];
                has_match |= matches!(target, Target::Slot(_) | Target::Group(_));
                writer.field(layout, target, reader, peek)
            },
        )?;
        self.scratch.seen.truncate(frame);
        if !layout.column_map.is_empty() {
            let row = Image::plain(Json::new(&reader.text[start..reader.position()]));
            has_match |= (layout.column_map).visit(&layout.slots, row, false, |slot, value| {
                let (mut reader, peek) = (value.json.reader(), value.json.peek());
                self.field(layout, Target::Slot(slot), &mut reader, peek)
            })?;
        }
        if !has_match && !has_short_match {
            return Err(blame(Fault::new(Kind::NoFieldMatches), reader, start));
        }
        self.end_row(layout, record)
    }

    /// Fills the slots that no field has.
    #[inline(always)]
    pub fn end_row(&mut self, layout: &Layout, record: &Record) -> Outcome {
        for (lineage, index) in &layout.lineage {
            let slot = &layout.slots[*index];
            if self
                .lineage(*lineage, &slot.node, record)
                .map_err(|fault| fault.in_column(slot.column))?
            {
                self.end_slot(*index, slot, false);
            }
        }
        for group in &layout.groups {
            self.even_out(layout, group)?;
        }
        if self.scratch.filled.iter().fold(true, |all, it| all & it) {
            return Ok(());
        }
        for (index, slot) in layout.slots.iter().enumerate() {
            if !self.scratch.filled[index] {
                self.zero(&slot.node);
                self.end_slot(index, slot, true);
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub fn field(
        &mut self,
        layout: &Layout,
        target: Target,
        reader: &mut Reader,
        peek: Peek,
    ) -> Outcome {
        match target {
            Target::Slot(index) if !self.scratch.filled[index] => {
                let slot = &layout.slots[index];
                // A column that cannot hold NULL treats it as a missing field.
                if peek == Peek::Null && !matches!(slot.node, Node::Nullable { .. }) {
                    return Ok(reader.known_null()?);
                }
                self.value(&slot.node, reader, peek)
                    .map_err(|fault| fault.in_column(slot.column))?;
                self.end_slot(index, slot, false);
                Ok(())
            }
            Target::Group(index) => self.group(layout, &layout.groups[index], reader, peek),
            _ => pass_over(target, reader, peek),
        }
    }

    #[inline]
    pub fn end_slot(&mut self, index: usize, slot: &Slot, is_missing: bool) {
        self.scratch.filled[index] = true;
        if let Some(missing) = slot.missing {
            self.buffers[missing].data.push(is_missing.into());
        }
    }
}

/// Skips a value that is not stored, unless that would lose what a column should have held.
pub fn pass_over(target: Target, reader: &mut Reader, peek: Peek) -> Outcome {
    let value = reader.skip(peek)?;
    match target {
        Target::Unsupported(column) if peek != Peek::Null => Err(Fault::new(Kind::UnsupportedType)
            .with_value(value)
            .in_column(column)),
        _ => Ok(()),
    }
}
