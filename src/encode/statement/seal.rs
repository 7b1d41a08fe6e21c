//! Seals the rows of a batch into the one Native block of its insert.

use std::mem;

use bytes::Bytes;
use xxhash_rust::xxh3::Xxh3;

use super::insert::InsertForm;
use crate::columns::{BlockWriter, ColumnHeader, dictionary, push_string};
use crate::encode::layout::InsertColumn;
use crate::encode::{Plan, Rows};

/// The body of one insert, which is exactly one Native block.
#[derive(Clone, Debug)]
pub struct Block {
    /// The block's bytes. No chunk is empty.
    pub chunks: Vec<Bytes>,
    pub rows: usize,
    /// A stable hash of every value that may decide the table partition of a row.
    pub placement: u64,
}

impl Plan {
    /// Joins the slices' rows, in the order given.
    ///
    /// # Panics
    /// If a slice belongs to a plan with another fingerprint, or lacks old rows.
    pub fn seal(&self, mut slices: Vec<Rows>) -> Block {
        assert!(
            slices
                .iter()
                .all(|slice| slice.fingerprint == self.fingerprint()),
            "rows of another plan"
        );
        assert!(!slices.iter().any(Rows::lack_old_rows), "incomplete rows");
        self.rebase_offsets(&mut slices);
        let placement = self.placement(&slices);
        let rows = slices.iter().map(Rows::len).sum();
        let inputs = &self.layout.inputs;
        let flag_columns = match self.form {
            InsertForm::Plain => 0,
            InsertForm::Select => inputs
                .iter()
                .filter(|input| input.missing.is_some())
                .count(),
        };
        let mut body = BlockWriter::new(inputs.len() + flag_columns, rows);
        for input in inputs {
            self.write_column(input, &mut slices, rows, &mut body);
        }
        Block {
            chunks: body.finish(),
            rows,
            placement,
        }
    }

    /// Moves one column's buffers out of the slices and into the block.
    fn write_column(
        &self,
        input: &InsertColumn,
        slices: &mut [Rows],
        rows: usize,
        body: &mut BlockWriter,
    ) {
        let name = &self.table().columns[input.column].name;
        if let Some([keys, indexes]) = self.with_dictionary(input, slices, rows) {
            body.start_column(&ColumnHeader::new(name, dictionary::TYPE));
            body.push_bytes(keys);
            body.push_bytes(indexes);
            return;
        }
        let mut move_buffer = |body: &mut BlockWriter, buffer: usize| {
            for slice in slices.iter_mut() {
                body.push_buffer(mem::take(&mut slice.buffers[buffer]));
            }
        };
        match (input.missing, self.form, &self.sent_with_flag(input)[..]) {
            (Some(missing), InsertForm::Plain, [.., values]) => {
                let nullable = format!("Nullable({})", values.type_name);
                body.start_column(&ColumnHeader::new(name, nullable));
                move_buffer(body, missing);
            }
            (Some(missing), InsertForm::Select, [flags, values]) => {
                body.start_column(flags);
                move_buffer(body, missing);
                body.start_column(values);
            }
            (.., headers) => headers.iter().for_each(|header| body.start_column(header)),
        }
        if rows > 0 {
            body.announce_json_texts(self.json_count(input));
        }
        for buffer in &input.buffers {
            move_buffer(body, *buffer);
        }
    }

    /// Encodes the column with a dictionary where that is possible. The select form and the check
    /// query both expect plain strings.
    fn with_dictionary(
        &self,
        input: &InsertColumn,
        slices: &[Rows],
        rows: usize,
    ) -> Option<[Vec<u8>; 2]> {
        let is_fit = rows >= dictionary::MIN_ROWS
            && self.table().columns[input.column].type_name == dictionary::TYPE
            && input.missing.is_none()
            && self.form == InsertForm::Plain
            && self.table().checks.is_empty();
        let parts = slices
            .iter()
            .flat_map(|slice| slice.buffers[input.buffers[0]].pages());
        is_fit.then(|| dictionary::encode(parts, rows))?
    }

    pub fn json_count(&self, input: &InsertColumn) -> usize {
        self.layout.slots[input.slots.clone()]
            .iter()
            .map(|slot| slot.node.json_count())
            .sum()
    }

    fn rebase_offsets(&self, slices: &mut [Rows]) {
        for (buffer, holds_offsets) in self.layout.holds_offsets.iter().enumerate() {
            if *holds_offsets {
                let mut elements = 0;
                for slice in slices.iter_mut() {
                    elements = slice.buffers[buffer].rebase_offsets(elements);
                }
            }
        }
    }

    fn placement(&self, slices: &[Rows]) -> u64 {
        let table = self.table();
        let mut placing: Vec<usize> = self.derived.placing.iter().copied().collect();
        placing.sort_by_key(|index| &table.columns[*index].name);
        let mut hasher = Xxh3::new();
        for index in placing {
            let mut heading = Vec::new();
            push_string(&mut heading, table.columns[index].name.as_bytes());
            push_string(
                &mut heading,
                table.columns[index].default_expression.as_bytes(),
            );
            hasher.update(&heading);
            let input = self.layout.input_of(index);
            for buffer in input
                .iter()
                .flat_map(|input| input.missing.iter().chain(&input.buffers))
            {
                let parts = || {
                    slices
                        .iter()
                        .flat_map(|slice| slice.buffers[*buffer].pages())
                };
                hasher.update(&(parts().map(<[u8]>::len).sum::<usize>() as u64).to_le_bytes());
                parts().for_each(|part| hasher.update(part));
            }
        }
        hasher.digest()
    }
}
