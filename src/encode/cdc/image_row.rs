//! Takes one image of a change, old or new, into one row.

use jiter::Peek;

use super::changes::ChangeWriter;
use super::column::{CdcColumn, ChangeRow, RowKind};
use super::table_mode::{CdcRules, TableMode};
use crate::columns::{ColumnNode, Scalar};
use crate::encode::error::{EncodeError, EncodeResult, Problem};
use crate::encode::json::encoded::ValueEncoding;
use crate::encode::json::row::pass_over;
use crate::encode::json::writer::RowWriter;
use crate::encode::layout::{FieldTarget, Layout};
use crate::encode::{MAX_ROWS_OF_RECORD, Plan};
use crate::format::{Encoding, Format, Image, Part, Source, is_placeholder};
use crate::json::{Json, JsonError, JsonReader};

impl ChangeWriter<'_, '_> {
    pub fn row(&mut self, op: RowKind, image: Image, source: &Source) -> EncodeResult {
        let Plan {
            layout, options, ..
        } = self.plan;
        if self.rows == MAX_ROWS_OF_RECORD {
            return Err(EncodeError::new(Problem::TooManyRows));
        }
        let marked = ChangeRow {
            op,
            image,
            source,
            epoch: options.changelog.version_epoch,
            offset: self.record.offset,
            rank: self.record.file_origin.map(|file_origin| file_origin.rank),
            encodings: match self.record.is_snapshot_row() {
                true => &self.rules.snapshot_encodings,
                false => &self.rules.encodings,
            },
            change: self.changes,
            may_have_placeholders: matches!(
                options.format,
                Format::Debezium | Format::DebeziumFlat
            ),
        };
        self.writer.spend(layout.least_row_bytes)?;
        self.writer.scratch.filled.fill(false);
        // A frame that tells which fields a part before the present one has had.
        let taken = self.writer.scratch.seen.len();
        self.writer
            .scratch
            .seen
            .resize(taken + layout.fields.len(), false);
        let mut has_match = false;
        for part in image.parts() {
            has_match |= self.part(part, taken, &marked)?;
        }
        self.writer.scratch.seen.truncate(taken);
        if !layout.column_map.is_empty() {
            has_match |= self.mapped(&marked)?;
        }
        let is_stored_whole = || {
            layout.has_cdc_column(CdcColumn::Document) || (!op.adds() && self.stores_kafka_key())
        };
        if let Some(part) = image
            .parts()
            .last()
            .filter(|_| !has_match && !is_stored_whole())
        {
            return Err(
                EncodeError::new(Problem::NoFieldMatches).with_value(part.json.raw().as_bytes())
            );
        }
        for (mark, index) in &layout.cdc_columns {
            let slot = &layout.slots[*index];
            let outcome = self.writer.mark(*mark, &slot.node, &marked);
            if outcome.map_err(|error| error.in_column(slot.column))? {
                self.writer.end_slot(*index, slot, false);
            }
        }
        self.writer.end_row(layout, self.record)?;
        self.needs.ops.push(op);
        self.rows += 1;
        Ok(())
    }

    /// Tells whether the row has any of the mapped paths.
    fn mapped(&mut self, row: &ChangeRow) -> EncodeResult<bool> {
        let (layout, rules) = (&self.plan.layout, self.rules);
        let fill = |slot, Part { json, encoding }: Part| {
            let (target, reader) = (FieldTarget::Slot(slot), &mut json.reader());
            (self.writer).changed_field(layout, rules, row, target, encoding, reader, json.peek())
        };
        (layout.column_map).visit(&layout.slots, row.image, row.may_have_placeholders, fill)
    }

    /// Tells whether any of its fields has a column.
    fn part(&mut self, part: Part, taken: usize, row: &ChangeRow) -> EncodeResult<bool> {
        let (layout, rules) = (&self.plan.layout, self.rules);
        let tape = std::mem::take(&mut self.writer.scratch.spare_tape);
        let mut reader = JsonReader::new(part.json.raw(), tape);
        let peek = reader.peek()?;
        if peek != Peek::Object {
            reader.skip(peek)?;
            return Err(JsonError::not_an_object(peek).into());
        }
        let (mut has_match, mut has_short_match) = (false, false);
        let frame = self.writer.object_with_shortcuts(
            &layout.fields,
            &mut reader,
            #[inline(always)]
            |writer, place| {
                has_short_match |=
                    writer.short_changed_fields(layout, row.encodings, part, taken, place);
            },
            |writer, index, reader, peek| {
                let target = layout.targets[index];
                has_match |= matches!(target, FieldTarget::Slot(_) | FieldTarget::Group(_));
                if std::mem::replace(&mut writer.scratch.seen[taken + index], true) {
                    return pass_over(FieldTarget::Taken, reader, peek);
                }
                let declared = part.encoding.member(layout.fields.text(index));
                writer.changed_field(layout, rules, row, target, declared, reader, peek)
            },
        )?;
        self.writer.scratch.seen.truncate(frame);
        if !reader.rest().is_empty() {
            reader.finish()?;
        }
        self.writer.scratch.spare_tape = reader.into_tape();
        Ok(has_match || has_short_match)
    }
}

impl RowWriter<'_> {
    /// Takes the announced value of a field, or of a mapped path, to its target.
    #[inline(always)]
    #[expect(
        clippy::too_many_arguments,
        reason = "the loop over fields has them all at hand"
    )]
    fn changed_field(
        &mut self,
        layout: &Layout,
        rules: &CdcRules,
        row: &ChangeRow,
        target: FieldTarget,
        declared: &Encoding,
        reader: &mut JsonReader,
        peek: Peek,
    ) -> EncodeResult {
        let slot = match target {
            FieldTarget::Slot(slot) if !self.scratch.filled[slot] => Some(slot),
            FieldTarget::Group(_) => None,
            _ => return pass_over(target, reader, peek),
        };
        if row.may_have_placeholders {
            if is_placeholder(reader.rest()) {
                if row.op.adds() || rules.mode == TableMode::Collapsing {
                    self.scratch.unchanged.add_field(layout, target);
                }
                return pass_over(target, reader, peek);
            }
            let encoding = || slot.and_then(|it| row.encodings[it].as_ref());
            if row.op == RowKind::Delete
                && reader.rest().starts_with(b"\"\"")
                && !takes_empty_text(
                    slot.map(|it| &layout.slots[it].node),
                    encoding().unwrap_or(declared),
                )
            {
                return pass_over(target, reader, peek);
            }
        }
        let Some(index) = slot else {
            let write = |writer: &mut RowWriter, json: Json| {
                writer.field(layout, target, &mut json.reader(), json.peek())
            };
            return self
                .rendered(declared, Json::take(reader, peek)?, write)
                .map(drop);
        };
        let (slot, stated) = (&layout.slots[index], row.encodings[index].as_ref());
        let outcome = self.decoded(&slot.node, ValueEncoding { declared, stated }, reader, peek);
        match outcome.map_err(|error| error.in_column(slot.column))? {
            true => {}
            false if matches!(slot.node, ColumnNode::Nullable { .. }) => {
                slot.node.write_zero(self.buffers)
            }
            // A column that cannot hold NULL treats it as a missing field.
            false => return Ok(()),
        }
        self.end_slot(index, slot, false);
        Ok(())
    }
}

/// Where it does not, empty text in a delete is a filler that Debezium made up.
fn takes_empty_text(node: Option<&ColumnNode>, encoding: &Encoding) -> bool {
    match node.and_then(ColumnNode::scalar) {
        // Bits that are all zero are written as no bytes.
        _ if matches!(encoding, Encoding::Bits) => true,
        Some(Scalar::Enum(members)) => members.has(""),
        scalar => matches!(scalar, Some(Scalar::String | Scalar::FixedString(_))),
    }
}
