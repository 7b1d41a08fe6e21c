//! Encodes dead letters as rows of the table in sql/dead_letters.sql.

use bytes::Bytes;

use crate::columns::{push_string, push_varint};
use crate::delivery::BatchId;
use crate::position::Position;
use crate::record::{FileOrigin, Header, LineError, OwnedRecord, Record};
use crate::sql::TableName;

pub const COLUMNS: &str = "topic, partition, offset, timestamp, key, value, headers, error, target, \
                       consumer_group, batch, failed_at";

/// Dead letters store it, so its value never changes: `[rank, is_row, place]`.
const FILE_ORIGIN_HEADER: &[u8] = b"weir.history";

/// A record that was set aside, byte for byte, and the reason.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeadLetter {
    pub record: OwnedRecord,
    pub error: String,
    /// The table that it was meant for, or the template if its route gave none.
    pub target: String,
}

impl DeadLetter {
    pub fn new(record: &Record, error: String, target: String) -> Self {
        Self {
            record: record.into(),
            error,
            target,
        }
    }

    /// Adds the header that a line of a file needs to give the same rows later, unless it never
    /// can.
    fn stored_headers(&self) -> Vec<Header> {
        let own = self
            .record
            .file_origin
            .filter(|it| it.line_error.is_none())
            .map(|it| {
                let value = serde_json::to_vec(&(it.rank, it.is_row, it.place));
                (FILE_ORIGIN_HEADER.into(), value.ok())
            });
        self.record.headers.iter().cloned().chain(own).collect()
    }

    /// Takes the header that `stored_headers` added off a dead letter that was read from the table.
    pub fn restored(mut self) -> Self {
        if !Position::from_offset(self.record.offset).is_in_files() {
            return self;
        }
        let own = self
            .record
            .headers
            .pop_if(|(name, _)| name == FILE_ORIGIN_HEADER);
        let parts = own.and_then(|(_, value)| serde_json::from_slice(&value?).ok());
        let (rank, is_row, place) = parts.unwrap_or_default();
        self.record.file_origin = Some(FileOrigin {
            rank,
            is_row,
            place,
            line_error: parts.is_none().then_some(LineError::SetAside),
        });
        self
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.record.heap_bytes() + self.error.len() + self.target.len()
    }
}

pub fn dead_letter_statement(table: &TableName) -> String {
    format!("INSERT INTO {} ({COLUMNS}) FORMAT Native", table.quoted())
}

/// Encodes the dead letters as one Native block.
pub fn dead_letter_block(
    dead_letters: &[DeadLetter],
    [topic, group]: [&str; 2],
    batch: BatchId,
    time_ms: i64,
) -> Bytes {
    const TIME: &str = "DateTime64(3, 'UTC')";
    let mut block = Block(Vec::new());
    push_varint(&mut block.0, COLUMNS.split(',').count());
    push_varint(&mut block.0, dead_letters.len());
    let each = || dead_letters.iter();

    block
        .column("topic", "String")
        .strings(each().map(|_| topic));
    block
        .column("partition", "Int32")
        .fixed(each().map(|it| it.record.partition.to_le_bytes()));
    block
        .column("offset", "Int64")
        .fixed(each().map(|it| it.record.offset.to_le_bytes()));
    (block.column("timestamp", &format!("Nullable({TIME})")))
        .fixed(each().map(|it| [it.record.timestamp_ms.is_none().into()]))
        .fixed(each().map(|it| it.record.timestamp_ms.unwrap_or(0).to_le_bytes()));
    block
        .column("key", "Nullable(String)")
        .nullable_strings(each().map(|it| &it.record.key));
    block
        .column("value", "Nullable(String)")
        .nullable_strings(each().map(|it| &it.record.value));
    let headers = Vec::from_iter(each().map(DeadLetter::stored_headers));
    let header_ends = headers.iter().scan(0_u64, |end, headers| {
        *end += headers.len() as u64;
        Some(end.to_le_bytes())
    });
    let headers = headers.iter().flatten();
    (block.column(
        "headers",
        "Array(Tuple(name String, value Nullable(String)))",
    ))
    .fixed(header_ends)
    .strings(headers.clone().map(|(name, _)| name))
    .nullable_strings(headers.map(|(_, value)| value));
    block
        .column("error", "String")
        .strings(each().map(|it| &it.error));
    block
        .column("target", "String")
        .strings(each().map(|it| &it.target));
    block
        .column("consumer_group", "String")
        .strings(each().map(|_| group));
    block
        .column("batch", "String")
        .strings(each().map(|_| batch.to_string()));
    block
        .column("failed_at", TIME)
        .fixed(each().map(|_| time_ms.to_le_bytes()));
    block.0.into()
}

struct Block(Vec<u8>);

impl Block {
    fn column(&mut self, name: &str, type_name: &str) -> &mut Self {
        self.strings([name, type_name].into_iter())
    }

    fn fixed<const N: usize>(&mut self, values: impl Iterator<Item = [u8; N]>) -> &mut Self {
        self.0.extend(values.flatten());
        self
    }

    fn strings(&mut self, values: impl Iterator<Item = impl AsRef<[u8]>>) -> &mut Self {
        for value in values {
            push_string(&mut self.0, value.as_ref());
        }
        self
    }

    fn nullable_strings<'a>(&mut self, values: impl Iterator<Item = &'a Option<Vec<u8>>> + Clone) {
        self.fixed(values.clone().map(|value| [value.is_none().into()]));
        self.strings(values.map(|value| value.as_deref().unwrap_or_default()));
    }
}
