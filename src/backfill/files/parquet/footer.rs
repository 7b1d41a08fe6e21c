//! The end of a Parquet file, which has its schema and says where its row groups are.

use std::ops::Range;

use parquet::file::metadata::{
    ColumnChunkMetaData, ParquetMetaDataOptions, ParquetMetaDataReader, ParquetStatisticsPolicy,
    RowGroupMetaData,
};

use super::guard::DecodeError;
use super::schema::ParquetSchema;
use crate::backfill::files::source::ByteSource;
use crate::backfill::files::{FileError, FileSpan};

const MAGIC: &[u8] = b"PAR1";
/// The footer's length, and the magic.
const TRAILER_BYTES: u64 = 8;
const MAX_FOOTER_BYTES: u64 = 64 << 20;

pub struct Footer {
    pub schema: ParquetSchema,
    /// The row groups that have rows, each with its rows' numbers in the file.
    pub groups: Vec<(Range<u64>, RowGroupMetaData)>,
}

impl Footer {
    pub fn read(source: &ByteSource) -> Result<Self, DecodeError> {
        let footer = footer_range(source)?;
        let options = ParquetMetaDataOptions::new()
            .with_column_stats_policy(ParquetStatisticsPolicy::SkipAll);
        let bytes = source.bytes(footer.clone())?;
        let metadata = ParquetMetaDataReader::decode_metadata_with_options(&bytes, Some(&options))?;
        let schema = ParquetSchema::new(metadata.file_metadata().schema()).map_err(|cause| {
            let hint = "Write the file with that column as text, or without it";
            FileError::unsupported(&source.file.url, cause, hint)
        })?;
        let total = metadata.file_metadata().num_rows();
        let miscounted = || DecodeError::corrupt("its row groups do not add up to its rows");
        let (mut groups, mut rows) = (Vec::new(), 0_u64);
        for group in metadata.into_builder().take_row_groups() {
            let count = u64::try_from(group.num_rows()).map_err(|_| miscounted())?;
            let end = rows.checked_add(count).ok_or_else(miscounted)?;
            if count == 0 {
                continue;
            }
            let lies_within = |column| extent(column).end <= footer.start;
            if group.num_columns() != schema.leaves.len()
                || !group.columns().iter().all(lies_within)
            {
                return Err(DecodeError::corrupt("a column lies outside the file"));
            }
            groups.push((rows..end, group));
            rows = end;
        }
        if u64::try_from(total) != Ok(rows) {
            return Err(miscounted());
        }
        Ok(Self { schema, groups })
    }

    pub fn spans(&self, size: u64, split_bytes: u64) -> Vec<FileSpan> {
        let starting = |row| FileSpan {
            start: row,
            end: row,
            bytes: 0,
        };
        let (mut spans, mut span, mut unshared) = (Vec::new(), starting(0), size);
        for (rows, group) in &self.groups {
            if span.bytes >= split_bytes.max(1) {
                spans.push(span);
                span = starting(rows.start);
            }
            let extents = group.columns().iter().map(extent);
            let bytes = extents.map(|it| it.end - it.start).sum::<u64>();
            span.end = rows.end;
            span.bytes += bytes.min(unshared);
            unshared -= bytes.min(unshared);
        }
        span.bytes += unshared;
        spans.push(span);
        spans
    }
}

/// Where a column's pages are in the file.
pub fn extent(column: &ColumnChunkMetaData) -> Range<u64> {
    let (start, length) = column.byte_range();
    start..start + length
}

fn footer_range(source: &ByteSource) -> Result<Range<u64>, DecodeError> {
    let (url, size) = (&source.file.url, source.file.size);
    let end = size.saturating_sub(TRAILER_BYTES);
    let trailer = source.bytes(end..size)?;
    let Some((length, MAGIC)) = trailer.split_first_chunk() else {
        return Err(FileError::damaged(url, "it is cut off: it has no Parquet footer").into());
    };
    let length = u64::from(u32::from_le_bytes(*length));
    if length > end {
        return Err(DecodeError::corrupt("its footer is longer than the file"));
    }
    if length > MAX_FOOTER_BYTES {
        let hint = "Write it with larger row groups";
        return Err(FileError::refused(url, "its footer is over 64 MiB", hint).into());
    }
    Ok(end - length..end)
}
