//! Asks the server which rows of a block break a CHECK constraint, without inserting any.

use super::insert::{ColumnHeader, InsertForm, inline_rows, list};
use super::seal::push_header;
use crate::columns::{ColumnNode, Scalar, push_varint, split_varint};
use crate::encode::layout::InsertColumn;
use crate::encode::{Block, Plan};
use crate::sql::quote_text;

impl Plan {
    /// A SELECT that gives `row` and the first `constraint` that it breaks, for each refused row
    /// in order. `None` if there is nothing to check.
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

        let mut columns = vec![ColumnHeader {
            name: row.clone(),
            type_name: "UInt32".to_owned(),
        }];
        let mut data = Vec::new();
        push_header(&mut data, &columns[0]);
        data.extend((0..block.rows as u32).flat_map(u32::to_le_bytes));
        let sealed = block.chunks.concat();
        let mut cursor = BlockReader(&sealed);
        let _column_and_row_counts = (cursor.varint(), cursor.varint());
        for input in &self.layout.inputs {
            let parts = self.next_parts(input, block.rows, &mut cursor);
            if needed.contains(&input.column) {
                for (sent, part) in self.sent_with_flag(input).into_iter().zip(parts) {
                    push_header(&mut data, &sent);
                    data.extend_from_slice(part);
                    columns.push(sent);
                }
            }
        }
        let mut native = Vec::new();
        push_varint(&mut native, columns.len());
        push_varint(&mut native, block.rows);
        native.append(&mut data);

        let source = inline_rows("Native", columns, &native);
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

    /// An input's flags, if it has any, and its values.
    fn next_parts<'a>(
        &self,
        input: &InsertColumn,
        rows: usize,
        cursor: &mut BlockReader<'a>,
    ) -> Vec<&'a [u8]> {
        let mut parts = Vec::new();
        cursor.skip_strings(2);
        if input.missing.is_some() {
            parts.push(cursor.take(rows));
            if self.form == InsertForm::Select {
                cursor.skip_strings(2);
            }
        }
        let start = cursor.0;
        if rows > 0 {
            cursor.take(8 * self.json_count(input));
        }
        // The members of an unflattened Nested column share the first one's offsets.
        let mut shared_elements = None;
        for slot in &self.layout.slots[input.slots.clone()] {
            match &slot.node {
                ColumnNode::Array(array) => {
                    let elements = *shared_elements.get_or_insert_with(|| cursor.offsets(rows));
                    cursor.skip(&array.element, elements);
                }
                node => cursor.skip(node, rows),
            }
        }
        parts.push(&start[..start.len() - cursor.0.len()]);
        parts
    }
}

/// Walks a block that weir wrote itself.
struct BlockReader<'a>(&'a [u8]);

impl<'a> BlockReader<'a> {
    fn skip(&mut self, node: &ColumnNode, count: usize) {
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

    /// Gives the number of elements.
    fn offsets(&mut self, count: usize) -> usize {
        self.take(8 * count)
            .last_chunk()
            .map_or(0, |last| u64::from_le_bytes(*last) as usize)
    }

    fn skip_strings(&mut self, count: usize) {
        for _ in 0..count {
            let length = self.varint();
            self.take(length);
        }
    }

    fn varint(&mut self) -> usize {
        let value;
        (value, self.0) = split_varint(self.0).expect("a whole count");
        value
    }

    fn take(&mut self, length: usize) -> &'a [u8] {
        let (taken, rest) = self.0.split_at(length);
        self.0 = rest;
        taken
    }
}
