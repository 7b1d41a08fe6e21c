//! Puts one row together from its columns' levels and values.

use super::column::LeafColumn;
use super::guard::DecodeError;
use super::schema::{FieldNode, Levels, ParquetSchema, Shape};

/// Appends the next row, or its first `room` bytes. Says whether it is cut.
pub fn write(
    schema: &ParquetSchema,
    columns: &mut [LeafColumn],
    text: &mut Vec<u8>,
    room: usize,
) -> Result<bool, DecodeError> {
    columns.iter_mut().try_for_each(LeafColumn::start_row)?;
    let end = text.len().saturating_add(room);
    let mut row = RowWriter { columns, text, end };
    row.node(&schema.root, Levels::default())?;
    let is_cut = text.len() > end;
    text.truncate(end);
    Ok(is_cut)
}

struct RowWriter<'a> {
    columns: &'a mut [LeafColumn],
    text: &'a mut Vec<u8>,
    end: usize,
}

impl RowWriter<'_> {
    /// `implied` is what the parents imply for the node's next entry in each of its columns: the
    /// lowest definition level, and the exact repetition level.
    fn node(&mut self, node: &FieldNode, implied: Levels) -> Result<(), DecodeError> {
        self.text.truncate(self.end.saturating_add(1));
        let level = self.columns[node.leaves.start].definition()?;
        if level < node.defined {
            return self.absent(node, implied, level, b"null");
        }
        let inside = Levels {
            definition: node.defined,
            ..implied
        };
        match &node.shape {
            Shape::Leaf => {
                let has_room = self.text.len() <= self.end;
                let text = has_room.then_some(&mut *self.text);
                self.columns[node.leaves.start].take_value(implied.repetition, text)?;
            }
            Shape::Object(fields) => {
                for (at, (name, field)) in fields.iter().enumerate() {
                    self.text.push(if at == 0 { b'{' } else { b',' });
                    self.text.extend_from_slice(name.as_bytes());
                    self.node(field, inside)?;
                }
                self.text.push(b'}');
            }
            Shape::Tuple(fields) => {
                for (at, field) in fields.iter().enumerate() {
                    self.text.push(if at == 0 { b'[' } else { b',' });
                    self.node(field, inside)?;
                }
                self.text.push(b']');
            }
            Shape::KeyValue(entry) => {
                self.node(&entry[0], inside)?;
                self.text.push(b':');
                self.node(&entry[1], inside)?;
            }
            Shape::Repeated { element, levels } => {
                let brackets = match element.shape {
                    Shape::KeyValue(_) => b"{}",
                    _ => b"[]",
                };
                if level < levels.definition {
                    return self.absent(node, inside, level, brackets);
                }
                let first = Levels {
                    definition: levels.definition,
                    ..implied
                };
                self.text.push(brackets[0]);
                self.node(element, first)?;
                while self.columns[node.leaves.start].repetition() == levels.repetition {
                    self.text.push(b',');
                    self.node(element, *levels)?;
                }
                self.text.push(brackets[1]);
            }
        }
        Ok(())
    }

    /// A null or an empty list, for which each column below it has one entry and no value.
    fn absent(
        &mut self,
        node: &FieldNode,
        implied: Levels,
        level: i16,
        text: &[u8],
    ) -> Result<(), DecodeError> {
        for column in &mut self.columns[node.leaves.clone()] {
            column.take_levels(Levels {
                definition: level.max(implied.definition),
                ..implied
            })?;
        }
        self.text.extend_from_slice(text);
        Ok(())
    }
}
