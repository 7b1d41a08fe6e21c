//! Builds a query that finds the rows of a block that break a CHECK constraint, without inserting
//! any.

use super::insert::{InsertForm, inline_rows, list};
use crate::columns::{BlockReader, BlockWriter, ColumnHeader, ColumnNode};
use crate::encode::layout::InsertColumn;
use crate::encode::{Block, Plan};
use crate::sql::quote_text;

impl Plan {
    /// Returns a SELECT that gives each refused `row` in order, with the first `constraint` that it
    /// breaks. Returns `None` if the table has no constraints.
    ///
    /// # Panics
    /// If this plan did not seal the block.
    pub fn check_query(&self, block: &Block, batch_time_ms: i64) -> Option<String> {
        let checks = &self.table().checks;
        if checks.is_empty() {
            return None;
        }
        let (row, broken) = (
            format!("{}row", self.own_prefix),
            format!("{}broken", self.own_prefix),
        );
        let needed = self.derived.with_sources(
            checks
                .iter()
                .flat_map(|check| self.derived.read_by(&check.expression)),
        );

        let row_numbers = Vec::from_iter((0..block.rows as u32).flat_map(u32::to_le_bytes));
        let mut columns = vec![(ColumnHeader::new(&row, "UInt32"), &row_numbers[..])];
        let sealed = block.chunks.concat();
        let mut reader = BlockReader(&sealed);
        let _column_and_row_counts = (reader.varint(), reader.varint());
        for input in &self.layout.inputs {
            let parts = self.next_parts(input, block.rows, &mut reader);
            if needed.contains(&input.column) {
                columns.extend(self.sent_with_flag(input).into_iter().zip(parts));
            }
        }
        let mut native = BlockWriter::new(columns.len(), block.rows);
        for (header, data) in &columns {
            native.start_column(header);
            native.push_bytes(data.to_vec());
        }

        let source = inline_rows(
            "Native",
            columns.into_iter().map(|(header, _)| header),
            &native.finish().concat(),
        );
        let source = self.with_derived_columns(source, needed, batch_time_ms);
        // The server lets a row pass only on exactly 1: not on NULL, and not on 2.
        let cases = list(checks.iter().map(|check| {
            format!(
                "ifNull(({}) != 1, 1), {}",
                check.expression,
                quote_text(&check.name)
            )
        }));
        Some(format!(
            "SELECT toUInt64({row}) AS `row`, {broken} AS `constraint` FROM (SELECT {row}, \
             multiIf({cases}, '') AS {broken} FROM {source}) \
             WHERE {broken} != '' ORDER BY `row` SETTINGS allow_suspicious_fixed_string_types = 1"
        ))
    }

    /// Reads one column of the block, and returns its DEFAULT flags, if it has any, and its values.
    fn next_parts<'a>(
        &self,
        input: &InsertColumn,
        rows: usize,
        reader: &mut BlockReader<'a>,
    ) -> Vec<&'a [u8]> {
        let mut parts = Vec::new();
        reader.skip_strings(2);
        if input.missing.is_some() {
            parts.push(reader.take(rows));
            if self.form == InsertForm::Select {
                reader.skip_strings(2);
            }
        }
        let start = reader.0;
        if rows > 0 {
            reader.take(8 * self.json_count(input));
        }
        // The members of an unflattened Nested column share the first one's offsets.
        let mut shared_elements = None;
        for slot in &self.layout.slots[input.slots.clone()] {
            match &slot.node {
                ColumnNode::Array(array) => {
                    let elements = *shared_elements.get_or_insert_with(|| reader.offsets(rows));
                    reader.skip(&array.element, elements);
                }
                node => reader.skip(node, rows),
            }
        }
        parts.push(&start[..start.len() - reader.0.len()]);
        parts
    }
}
