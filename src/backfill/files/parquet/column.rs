//! One column of a row group, decoded a few rows at a time.

use std::sync::Arc;

use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::DataType;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};

use super::guard::DecodeError;
use super::pages;
use super::schema::{Levels, ParquetSchema};
use super::value::{Value, ValueKind};
use crate::backfill::files::source::ByteSource;

/// The size of all columns' batches together. It is fixed, so that every reader of a damaged file
/// stops at the same row.
const BATCHES_BYTES: u64 = 2 << 20;
const MAX_BATCH_ROWS: u64 = 1024;
/// The size of a decoded string's handle and its levels.
const ENTRY_BYTES: u64 = 40;

pub struct LeafColumn {
    name: String,
    kind: ValueKind,
    values: Box<dyn Values>,
    highest: Levels,
    batch_rows: usize,
    /// The levels of a batch of whole rows. A list is empty where its levels can only be 0.
    definitions: Vec<i16>,
    repetitions: Vec<i16>,
    entries: usize,
    next_entry: usize,
    next_value: usize,
}

impl LeafColumn {
    /// Half of `memory` is for reading ahead. The rest is left for pages and batches.
    pub fn all(
        source: &Arc<ByteSource>,
        group: &RowGroupMetaData,
        schema: &ParquetSchema,
        memory: usize,
    ) -> Result<Vec<Self>, DecodeError> {
        let pages = pages::of_each_column(source, group, memory as u64 / 2)?;
        let batch_bytes = BATCHES_BYTES / group.num_columns() as u64;
        let columns = group.columns().iter().zip(&schema.leaves).zip(pages);
        let columns = columns.map(|((column, kind), pages)| Self {
            name: column.column_path().string(),
            kind: *kind,
            values: values(get_column_reader(column.column_descr_ptr(), pages)),
            highest: Levels {
                definition: column.column_descr().max_def_level(),
                repetition: column.column_descr().max_rep_level(),
            },
            batch_rows: batch_rows(column, group.num_rows() as u64, batch_bytes),
            definitions: Vec::new(),
            repetitions: Vec::new(),
            entries: 0,
            next_entry: 0,
            next_value: 0,
        });
        Ok(columns.collect())
    }

    pub fn start_row(&mut self) -> Result<(), DecodeError> {
        if self.next_entry == self.entries {
            self.definitions.clear();
            self.repetitions.clear();
            let (definitions, repetitions) = (&mut self.definitions, &mut self.repetitions);
            let entries = self
                .values
                .decode(self.batch_rows, definitions, repetitions);
            self.entries =
                entries.map_err(|error| DecodeError::from(error).in_column(&self.name))?;
            (self.next_entry, self.next_value) = (0, 0);
        }
        Ok(())
    }

    /// Fails if the column has more than its row group's rows.
    pub fn finish(mut self) -> Result<(), DecodeError> {
        self.start_row()?;
        if self.next_entry == self.entries {
            Ok(())
        } else {
            Err(self.out_of_step())
        }
    }

    /// The definition level of the next entry, which must exist.
    pub fn definition(&self) -> Result<i16, DecodeError> {
        if self.next_entry == self.entries {
            return Err(self.out_of_step());
        }
        Ok(self.definitions.get(self.next_entry).copied().unwrap_or(0))
    }

    /// The repetition level of the next entry. After a batch it is 0, because a new row begins.
    pub fn repetition(&self) -> i16 {
        self.repetitions.get(self.next_entry).copied().unwrap_or(0)
    }

    /// Passes an entry, which must have these levels.
    pub fn take_levels(&mut self, levels: Levels) -> Result<(), DecodeError> {
        if self.definition()? != levels.definition || self.repetition() != levels.repetition {
            return Err(self.out_of_step());
        }
        self.next_entry += 1;
        Ok(())
    }

    pub fn take_value(
        &mut self,
        repetition: i16,
        text: Option<&mut Vec<u8>>,
    ) -> Result<(), DecodeError> {
        self.take_levels(Levels {
            repetition,
            ..self.highest
        })?;
        if let Some(text) = text {
            self.values.write(self.next_value, self.kind, text);
        }
        self.next_value += 1;
        Ok(())
    }

    #[cold]
    fn out_of_step(&self) -> DecodeError {
        DecodeError::corrupt("its values do not match the rows").in_column(&self.name)
    }
}

fn batch_rows(column: &ColumnChunkMetaData, rows: u64, batch_bytes: u64) -> usize {
    let handles = column
        .num_values()
        .unsigned_abs()
        .saturating_mul(ENTRY_BYTES);
    let bytes = handles.saturating_add(column.uncompressed_size().unsigned_abs());
    (batch_bytes / (bytes / rows).max(1)).clamp(1, MAX_BATCH_ROWS) as usize
}

/// A batch of values of any physical type.
trait Values: Send {
    /// Replaces the batch, and counts its entries.
    fn decode(
        &mut self,
        rows: usize,
        definitions: &mut Vec<i16>,
        repetitions: &mut Vec<i16>,
    ) -> Result<usize, ParquetError>;

    fn write(&self, at: usize, kind: ValueKind, text: &mut Vec<u8>);
}

struct ValueBatch<T: DataType>(ColumnReaderImpl<T>, Vec<T::T>);

impl<T: DataType<T: Value>> Values for ValueBatch<T> {
    fn decode(
        &mut self,
        rows: usize,
        definitions: &mut Vec<i16>,
        repetitions: &mut Vec<i16>,
    ) -> Result<usize, ParquetError> {
        let Self(reader, values) = self;
        values.clear();
        let counts = reader.read_records(rows, Some(definitions), Some(repetitions), values)?;
        Ok(counts.2)
    }

    fn write(&self, at: usize, kind: ValueKind, text: &mut Vec<u8>) {
        self.1[at].write(kind, text);
    }
}

fn values(reader: ColumnReader) -> Box<dyn Values> {
    match reader {
        ColumnReader::BoolColumnReader(reader) => Box::new(ValueBatch(reader, Vec::new())),
        ColumnReader::Int32ColumnReader(reader) => Box::new(ValueBatch(reader, Vec::new())),
        ColumnReader::Int64ColumnReader(reader) => Box::new(ValueBatch(reader, Vec::new())),
        ColumnReader::Int96ColumnReader(reader) => Box::new(ValueBatch(reader, Vec::new())),
        ColumnReader::FloatColumnReader(reader) => Box::new(ValueBatch(reader, Vec::new())),
        ColumnReader::DoubleColumnReader(reader) => Box::new(ValueBatch(reader, Vec::new())),
        ColumnReader::ByteArrayColumnReader(reader) => Box::new(ValueBatch(reader, Vec::new())),
        ColumnReader::FixedLenByteArrayColumnReader(reader) => {
            Box::new(ValueBatch(reader, Vec::new()))
        }
    }
}
