use std::mem;

use bytes::Bytes;
use xxhash_rust::xxh3::Xxh3;

use super::insert::{ColumnHeader, InsertForm};
use crate::columns::{Buffer, dictionary, push_string, push_varint};
use crate::encode::layout::InsertColumn;
use crate::encode::{Plan, Rows};

/// Smaller buffers are copied together, so that many idle partitions do not make many tiny writes.
const MIN_SHARED_BYTES: usize = 16 << 10;
/// Announces a JSON column that is sent as text.
const JSON_AS_TEXT: [u8; 8] = 1_u64.to_le_bytes();

/// The body of one insert: exactly one Native block.
#[derive(Clone, Debug)]
pub struct Block {
    /// None is empty.
    pub chunks: Vec<Bytes>,
    pub rows: usize,
    /// A stable hash of all that may decide the table partition of each row.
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
        let mut body = Body::default();
        let flags = self
            .layout
            .inputs
            .iter()
            .filter(|input| input.missing.is_some())
            .count();
        push_varint(
            &mut body.pending,
            self.layout.inputs.len()
                + if self.form == InsertForm::Select {
                    flags
                } else {
                    0
                },
        );
        push_varint(&mut body.pending, rows);
        for input in &self.layout.inputs {
            if let Some([keys, indexes]) = self.with_dictionary(input, &slices, rows) {
                let name = self.table().columns[input.column].name.clone();
                let type_name = dictionary::TYPE.to_owned();
                push_header(&mut body.pending, &ColumnHeader { name, type_name });
                body.take(keys);
                body.take(indexes);
                continue;
            }
            match (input.missing, self.form, &self.sent_with_flag(input)[..]) {
                (Some(missing), InsertForm::Plain, [.., values]) => {
                    let name = self.table().columns[input.column].name.clone();
                    let type_name = format!("Nullable({})", values.type_name);
                    push_header(&mut body.pending, &ColumnHeader { name, type_name });
                    body.take_buffer(&mut slices, missing);
                }
                (Some(missing), InsertForm::Select, [flags, values]) => {
                    push_header(&mut body.pending, flags);
                    body.take_buffer(&mut slices, missing);
                    push_header(&mut body.pending, values);
                }
                (.., sent) => sent
                    .iter()
                    .for_each(|values| push_header(&mut body.pending, values)),
            }
            if rows > 0 {
                body.pending
                    .extend(JSON_AS_TEXT.repeat(self.json_count(input)));
            }
            for buffer in &input.buffers {
                body.take_buffer(&mut slices, *buffer);
            }
        }
        body.flush();
        Block {
            chunks: body.chunks,
            rows,
            placement,
        }
    }

    /// The select form names the plain type, and the check query reads only that.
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
            .flat_map(|it| it.buffers[input.buffers[0]].pages());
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
                let parts = || slices.iter().flat_map(|it| it.buffers[*buffer].pages());
                hasher.update(&(parts().map(<[u8]>::len).sum::<usize>() as u64).to_le_bytes());
                parts().for_each(|part| hasher.update(part));
            }
        }
        hasher.digest()
    }
}

pub fn push_header(out: &mut Vec<u8>, column: &ColumnHeader) {
    push_string(out, column.name.as_bytes());
    push_string(out, column.type_name.as_bytes());
}

#[derive(Default)]
struct Body {
    chunks: Vec<Bytes>,
    pending: Vec<u8>,
}

impl Body {
    fn take_buffer(&mut self, slices: &mut [Rows], buffer: usize) {
        let buffers = slices
            .iter_mut()
            .map(|it| mem::take(&mut it.buffers[buffer]));
        (buffers.flat_map(Buffer::into_pages)).for_each(|page| self.take(page));
    }

    fn take(&mut self, data: Vec<u8>) {
        if data.len() >= MIN_SHARED_BYTES {
            self.flush();
            return self.chunks.push(data.into());
        }
        self.pending.extend_from_slice(&data);
        if self.pending.len() >= 3 * MIN_SHARED_BYTES {
            self.flush();
        }
    }

    fn flush(&mut self) {
        if !self.pending.is_empty() {
            self.chunks.push(mem::take(&mut self.pending).into());
        }
    }
}
