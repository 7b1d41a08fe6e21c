//! A record's envelope to row changes. No IO and no clock.
//!
//! ```text
//! json:    Record ──► Objects ──► a Reader at each row
//! others:  Record ──► Decoder ──► Event ──► Changes ──► Images of old and new rows
//! ```
//!
//! Nothing here knows the target table. An [`Image`] points into the record, and its [`Encoding`]s
//! say how the connector wrote each value.

mod canal;
mod connect;
mod debezium;
mod decoder;
mod delta;
mod detect;
mod encoding;
mod event;
mod extended_json;
mod identity;
mod image;
mod malformed;
mod maxwell;
mod mongodb;
mod objects;
mod outline;
mod path;
mod render;
mod schemas;
mod snapshot;
mod source;
mod source_block;
mod stand_ins;
mod time_field;
mod upsert;
mod value;

pub use canal::labels as mysql_labels;
pub use decoder::Decoder;
pub use delta::{Delta, Edit, EditKind};
pub use detect::{carries_row, looks_like};
pub use encoding::Encoding;
pub use event::{Change, Changes, Event, Key, KeyNames, Old, Passed};
pub use identity::{Dedup, DedupBy, Identifier, Identity};
pub use image::{Image, Part};
pub use malformed::Malformed;
pub use objects::Objects;
pub use path::{Path, Step, follow};
pub use render::Renderer;
pub use source::{Snapshot, Source};
pub use stand_ins::{could_be_base64, is_filler, is_placeholder};
pub use time_field::{TimeField, TimeReader, micros_of};
pub use upsert::FLAT_FIELDS;
pub use value::{Unreadable, ValueScratch};

pub const MAX_RECORD_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum Format {
    /// Each JSON object is a new row
    Json,
    /// Debezium's envelope for relational databases, and Flink's debezium-json
    Debezium,
    /// Debezium's rows after ExtractNewRecordState
    DebeziumFlat,
    /// A key and its row, where a tombstone deletes: Flink's upsert-kafka, or any compacted topic
    Upsert,
    /// Change streams from MongoDB's own connector
    Mongodb,
    /// Debezium's envelope for MongoDB
    DebeziumMongodb,
    /// Canal's flat messages
    Canal,
    /// Maxwell's messages
    Maxwell,
}

impl Format {
    /// Whether its records can tell where in the source's log a change is.
    pub fn has_positions(self) -> bool {
        matches!(
            self,
            Self::Debezium | Self::DebeziumFlat | Self::Mongodb | Self::Maxwell
        )
    }

    /// The value of `WEIR_FORMAT`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Json => "json",
            Self::Debezium => "debezium",
            Self::DebeziumFlat => "debezium-flat",
            Self::Upsert => "upsert",
            Self::Mongodb => "mongodb",
            Self::DebeziumMongodb => "debezium-mongodb",
            Self::Canal => "canal",
            Self::Maxwell => "maxwell",
        }
    }
}
