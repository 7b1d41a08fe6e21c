//! Takes the changes of one record into rows.
//!
//! | Change | History | State | Sums |
//! |---|---|---|---|
//! | Insert | +I | +I | +I |
//! | Update | -U if known, +U | -U if the row moves, +U | -U, +U |
//! | Delete | -D | -D | -D |

use jiter::Peek;

use super::decoded::Reading;
use super::fault::{Fault, Kind, Outcome};
use super::layout::{Layout, Target};
use super::lineage::Lineage;
use super::marks::{Mark, Marked, Op};
use super::meaning::{Meaning, Rules};
use super::node::Node;
use super::placement::has_real_value;
use super::refusal::Refusal;
use super::row::pass_over;
use super::scalar::Scalar;
use super::writer::Writer;
use super::{MAX_ROWS_OF_RECORD, MissingDocuments, OldRows, Plan, Truncate, VersionSource};
use crate::changelog::{
    Change, Encoding, Event, Format, Image, Json, Key, KeyNames, Malformed, Old, Part, Passed,
    Reader, Snapshot, Source, is_placeholder,
};
use crate::source::Record;

/// One record on its way into rows.
pub struct Application<'a, 'w> {
    pub writer: &'a mut Writer<'w>,
    pub plan: &'a Plan,
    pub rules: &'a Rules,
    pub record: &'a Record<'a>,
    pub rows: usize,
    /// How many of the record's changes are done.
    pub changes: usize,
}

impl Application<'_, '_> {
    /// Tells why, if the event gives no row.
    pub fn event(&mut self, event: Event) -> Outcome<Option<Passed>> {
        let (changes, key, source) = match event {
            Event::Changes {
                changes,
                key,
                source,
            } => (changes, key, source),
            Event::Truncate(source) => return self.truncate(&source),
            Event::Passed(passed) => return Ok(Some(passed)),
        };
        let mut passed = Passed::Empty;
        for change in changes {
            let change = change?;
            if self.changes == 0 && !matches!(change, Change::Tombstone) {
                self.check_key(key)?;
            }
            passed = self.change(change, key, &source)?.unwrap_or(passed);
            self.changes += 1;
        }
        Ok((self.rows == 0).then_some(passed))
    }

    fn truncate(&mut self, source: &Source) -> Outcome<Option<Passed>> {
        match (self.plan.options.changelog.truncate, self.rules.meaning) {
            (Truncate::Block, _) => Err(Refusal::Truncate.into()),
            (Truncate::Ignore, _) => Ok(Some(Passed::TruncateIgnored)),
            (Truncate::Apply, Meaning::History) => self
                .row(Op::Truncate, Image::default(), source)
                .map(|()| None),
            (Truncate::Apply, _) => {
                let rows = self.plan.rows_before(self.record, source);
                Err(rows
                    .map_or(Refusal::TruncateWithoutOrder, Refusal::TruncateToApply)
                    .into())
            }
        }
    }

    fn check_key(&self, key: Key) -> Outcome {
        let options = &self.plan.options.changelog;
        if self.rules.meaning == Meaning::History {
            return Ok(());
        }
        // Only a topic that has more than one partition has records in another than the first.
        if key.is_scattered
            && self.record.partition > 0
            && options.version_source == VersionSource::Offset
        {
            return Err(Refusal::ScatteredKey.into());
        }
        self.rules
            .placement
            .check_key(&self.plan.layout, key, &options.primary_key)
    }

    fn change(&mut self, change: Change, key: Key, source: &Source) -> Outcome<Option<Passed>> {
        let meaning = self.rules.meaning;
        match change {
            Change::Insert(_)
                if meaning == Meaning::Sums && source.snapshot == Snapshot::Incremental =>
            {
                return Err(Refusal::IncrementalSnapshot.into());
            }
            Change::Insert(new) => self.row(Op::Insert, new, source)?,
            Change::Update { old, new } => {
                if let Some(old) = self.row_to_retract(old, new, key)? {
                    self.row(Op::UpdateBefore, old, source)?;
                }
                self.row(Op::UpdateAfter, new, source)?;
            }
            Change::Delete(old) => {
                self.row(Op::Delete, self.row_to_delete(old, key, source)?, source)?
            }
            Change::Tombstone if self.can_delete_by(key) => {
                self.row(Op::Delete, key_image(key), source)?
            }
            Change::Tombstone => return Ok(Some(Passed::Tombstone)),
            Change::Delta { old, is_gone } => {
                let stated = self.plan.options.changelog.missing_documents;
                if !is_gone && stated == MissingDocuments::Block {
                    return Err(Refusal::Delta.into());
                }
                match meaning {
                    Meaning::Sums => return Err(Refusal::NoOldRow.into()),
                    // The delete that follows has the row as it was last, which may be in another place.
                    Meaning::State if self.rules.placement.beyond_key(key, &[])?.is_some() => {
                        self.row(
                            Op::UpdateBefore,
                            self.row_to_delete(old, key, source)?,
                            source,
                        )?;
                    }
                    _ => return Ok(Some(Passed::DocumentGone)),
                }
            }
        }
        Ok(None)
    }

    /// The old row of an update, if the table must be told of it.
    fn row_to_retract<'i>(&self, old: Old<'i>, new: Image, key: Key) -> Outcome<Option<Image<'i>>> {
        let placement = &self.rules.placement;
        // In the other formats, a field that the old row lacks is one that it did not have.
        let lists_all_columns = self.plan.options.format == Format::Debezium;
        match (self.rules.meaning, old.image()) {
            (Meaning::History, old) => Ok(old),
            (Meaning::Sums, Some(old)) if !lists_all_columns || width(old) >= width(new) => {
                Ok(Some(old))
            }
            (Meaning::Sums, _) => Err(Refusal::NoOldRow.into()),
            (Meaning::State, Some(old)) if !placement.has_moved(old, new)? => Ok(None),
            (Meaning::State, Some(old)) => match placement.left_out(old, new)? {
                Some(column) if lists_all_columns => Err(refuse(Refusal::NoOldRow, column)),
                _ => Ok(Some(old)),
            },
            (Meaning::State, None) => match placement.beyond_key(key, self.steady_fields(key))? {
                Some(column) => Err(refuse(Refusal::NoOldRow, column)),
                None => Ok(None),
            },
        }
    }

    /// With no Kafka key, the setting names the fields by which a new row finds its old one.
    fn steady_fields(&self, key: Key) -> &[String] {
        match key.part {
            Some(_) => &[],
            None => &self.plan.options.changelog.primary_key,
        }
    }

    fn row_to_delete<'i>(&self, old: Old<'i>, key: Key<'i>, source: &Source) -> Outcome<Image<'i>> {
        let Rules {
            meaning, placement, ..
        } = self.rules;
        let is_trusted = *meaning == Meaning::History
            || self.plan.options.changelog.old_rows == OldRows::Complete
            // PostgreSQL publishes the deletes of a table with no key only if it logs whole rows.
            || key.part.is_none();
        match old {
            Old::Doubtful(Image {
                base: Some(row), ..
            }) if !is_trusted => {
                if let Some(column) = placement.doubtful(row, key)? {
                    return Err(refuse(Refusal::DoubtfulOldRow, column));
                }
                if *meaning == Meaning::Sums && has_real_value(row, key)? == Some(false) {
                    return Err(Refusal::DoubtfulOldRow.into());
                }
                Ok(Image::of(row))
            }
            Old::Row(image) | Old::Doubtful(image) => Ok(image),
            Old::Unknown if *meaning == Meaning::Sums => Err(Refusal::NoOldRow.into()),
            Old::Unknown => {
                let unknown_source = placement.source_column.filter(|_| source.table.is_none());
                match placement.beyond_key(key, &[])?.or(unknown_source) {
                    Some(column) => Err(refuse(Refusal::NoOldRow, column)),
                    None if key.part.is_some() || self.stores_kafka_key() => Ok(key_image(key)),
                    None if matches!(key.names, KeyNames::Opaque) => Err(Refusal::OpaqueKey.into()),
                    None => Err(
                        Malformed::Envelope("it is a delete with neither a row nor a key").into(),
                    ),
                }
            }
        }
    }

    /// A second delete does no harm to the current state, and compaction may have left only this one.
    fn can_delete_by(&self, key: Key) -> bool {
        let Rules {
            meaning, placement, ..
        } = self.rules;
        *meaning == Meaning::State
            && self.plan.options.changelog.version_source == VersionSource::Offset
            && placement.source_column.is_none()
            && key.part.is_some()
            && self.check_key(key).is_ok()
            && matches!(placement.beyond_key(key, &[]), Ok(None))
    }

    fn stores_kafka_key(&self) -> bool {
        let lineage = &self.plan.layout.lineage;
        self.record.key.is_some() && lineage.iter().any(|(it, _)| *it == Lineage::Key)
    }

    fn row(&mut self, op: Op, image: Image, source: &Source) -> Outcome {
        let Plan {
            layout, options, ..
        } = self.plan;
        if self.rows == MAX_ROWS_OF_RECORD {
            return Err(Fault::new(Kind::TooManyRows));
        }
        let marked = Marked {
            op,
            image,
            source,
            epoch: options.changelog.version_epoch,
            offset: self.record.offset,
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
        let is_stored_whole =
            || layout.has_mark(Mark::Document) || (!op.adds() && self.stores_kafka_key());
        if let Some(part) = image
            .parts()
            .last()
            .filter(|_| !has_match && !is_stored_whole())
        {
            return Err(Fault::new(Kind::NoFieldMatches).with_value(part.json.raw().as_bytes()));
        }
        for (mark, index) in &layout.marks {
            let slot = &layout.slots[*index];
            let outcome = self.writer.mark(*mark, &slot.node, &marked);
            if outcome.map_err(|fault| fault.in_column(slot.column))? {
                self.writer.end_slot(*index, slot, false);
            }
        }
        self.writer.end_row(layout, self.record)?;
        self.rows += 1;
        Ok(())
    }

    /// Tells whether the row has any of the mapped paths.
    fn mapped(&mut self, row: &Marked) -> Outcome<bool> {
        let (layout, rules) = (&self.plan.layout, self.rules);
        let fill = |slot, Part { json, encoding }: Part| {
            let (target, reader) = (Target::Slot(slot), &mut json.reader());
            (self.writer).changed_field(layout, rules, row, target, encoding, reader, json.peek())
        };
        (layout.column_map).visit(&layout.slots, row.image, row.may_have_placeholders, fill)
    }

    /// Tells whether any of its fields has a column.
    fn part(&mut self, part: Part, taken: usize, row: &Marked) -> Outcome<bool> {
        let (layout, rules) = (&self.plan.layout, self.rules);
        let tape = std::mem::take(&mut self.writer.scratch.spare_tape);
        let mut reader = Reader::new(part.json.raw(), tape);
        let peek = reader.peek()?;
        if peek != Peek::Object {
            reader.skip(peek)?;
            return Err(Malformed::not_an_object(peek).into());
        }
        let mut has_match = false;
        let frame = self.writer.object(
            &layout.fields,
            &mut reader,
            |writer, index, reader, peek| {
                let target = layout.targets[index];
                has_match |= matches!(target, Target::Slot(_) | Target::Group(_));
                if std::mem::replace(&mut writer.scratch.seen[taken + index], true) {
                    return pass_over(Target::Taken, reader, peek);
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
        Ok(has_match)
    }
}

impl Writer<'_> {
    /// Takes the announced value of a field, or of a mapped path, to its target.
    #[inline(always)]
    #[expect(
        clippy::too_many_arguments,
        reason = "the loop over fields has them all at hand"
    )]
    fn changed_field(
        &mut self,
        layout: &Layout,
        rules: &Rules,
        row: &Marked,
        target: Target,
        declared: &Encoding,
        reader: &mut Reader,
        peek: Peek,
    ) -> Outcome {
        let slot = match target {
            Target::Slot(slot) if !self.scratch.filled[slot] => Some(slot),
            Target::Group(_) => None,
            _ => return pass_over(target, reader, peek),
        };
        if row.may_have_placeholders
            && stands_for_nothing(
                row.op,
                rules,
                slot.map(|it| &layout.slots[it].node),
                slot.and_then(|it| rules.encodings[it].as_ref())
                    .unwrap_or(declared),
                reader,
            )?
        {
            return pass_over(target, reader, peek);
        }
        let Some(index) = slot else {
            let write = |writer: &mut Writer, json: Json| {
                writer.field(layout, target, &mut json.reader(), json.peek())
            };
            return self
                .rendered(declared, Json::take(reader, peek)?, write)
                .map(drop);
        };
        let (slot, stated) = (&layout.slots[index], rules.encodings[index].as_ref());
        let outcome = self.decoded(&slot.node, Reading { declared, stated }, reader, peek);
        match outcome.map_err(|fault| fault.in_column(slot.column))? {
            true => {}
            false if matches!(slot.node, Node::Nullable { .. }) => self.zero(&slot.node),
            // A column that cannot hold NULL treats it as a missing field.
            false => return Ok(()),
        }
        self.end_slot(index, slot, false);
        Ok(())
    }
}

/// Whether the announced value is one that Debezium made up, in a row that can do without it.
#[inline]
fn stands_for_nothing(
    op: Op,
    rules: &Rules,
    node: Option<&Node>,
    encoding: &Encoding,
    reader: &Reader,
) -> Outcome<bool> {
    if is_placeholder(reader.rest()) {
        return match op.adds() || rules.meaning == Meaning::Sums {
            true => Err(Refusal::Placeholder.into()),
            false => Ok(true),
        };
    }
    let takes_empty_text = || match node.and_then(Node::scalar) {
        // Bits that are all zero are written as no bytes.
        _ if matches!(encoding, Encoding::Bits) => true,
        Some(Scalar::Enum(members)) => members.has(""),
        scalar => matches!(scalar, Some(Scalar::String | Scalar::FixedString(_))),
    };
    Ok(op == Op::Delete && reader.rest().starts_with(b"\"\"") && !takes_empty_text())
}

fn key_image(key: Key) -> Image {
    Image {
        overlay: key.part,
        base: None,
    }
}

fn width(image: Image) -> usize {
    image.parts().map(|part| part.json.members().count()).sum()
}

#[cold]
fn refuse(refusal: Refusal, column: usize) -> Box<Fault> {
    Box::<Fault>::from(refusal).in_column(column)
}
