//! Finds the few records that may need a change to their table.

use std::sync::{Arc, LazyLock};

use memchr::memmem::{self, Finder};
use xxhash_rust::xxh3::xxh3_128;

use super::cells::{Cells, is_mongodb};
use super::declared::schema_of;
use super::evolution::{Evolution, type_of};
use super::loss::loss;
use super::names::{Place, Places};
use super::{Settings, Verdict};
use crate::encode::{BadRecord, is_own_column};
use crate::format::{Decoder, Format, ValueScratch};
use crate::record::Record;
use crate::sql::{ColumnType, Table};

/// Partitions may be on both sides of a few migrations. Beyond this, the oldest is judged again.
const MAX_SCHEMAS: usize = 8;

/// Buffers that a larger record needed are freed again.
const LARGEST_USUAL_RECORD: usize = 1 << 20;
const MAX_OWN_NAME: usize = 20;

/// Belongs to one version of one table.
pub struct Watcher {
    table: Arc<Table>,
    settings: Arc<Settings>,
    places: Places,
    cells: Cells,
    types: Vec<Option<ColumnType>>,
    /// Those that need no change to the table, newest last.
    schemas: Vec<KnownSchema>,
}

/// What all watchers of a thread share.
#[derive(Default)]
pub struct Workspace {
    decoder: Box<Decoder>,
    values: ValueScratch,
}

struct KnownSchema {
    digest: u128,
    /// Where it stood in its record.
    start: usize,
    length: usize,
    may_lose_values: bool,
}

impl Watcher {
    pub fn new(table: Arc<Table>, settings: Arc<Settings>) -> Self {
        // A stated encoding says how the column is meant to read its values.
        let stated = |name| {
            settings
                .options
                .changelog
                .encoding_of(&table.name, name)
                .is_some()
        };
        let types = table
            .columns
            .iter()
            .map(|it| type_of(it).filter(|_| !stated(&it.name)));
        Self {
            places: Places::new(&table, settings.options.format != Format::Json),
            types: types.collect(),
            cells: Cells::new(&table.name, &settings.options),
            table,
            settings,
            schemas: Vec::new(),
        }
    }

    pub fn table(&self) -> &Arc<Table> {
        &self.table
    }

    /// Call before the record is encoded, for what the encoder would take and change.
    pub fn before(&mut self, record: &Record, space: &mut Workspace) -> Option<Verdict> {
        let (format, value) = (self.settings.options.format, record.value?);
        let mut known = self.schemas.iter().rev();
        let known = known.find(|it| it.is_in(value, format));
        let schema = match known {
            None if may_have_schema(value, format) => schema_of(Some(value), format),
            _ => None,
        };
        let needs_each = is_mongodb(format) || known.is_some_and(|it| it.may_lose_values);
        let may_hide_field = known.is_none() && has_own_name(value, format);
        if schema.is_none() && !((needs_each || may_hide_field) && self.is_suspect(record, space)) {
            return None;
        }
        let evolution = Evolution::new(&self.table, &self.places, &self.settings, record);
        let verdict = evolution.before_encoding();
        if let Some(text) = schema.map(|it| it.raw())
            && verdict.is_none()
            && evolution.has_rows()
        {
            if self.schemas.len() == MAX_SCHEMAS {
                self.schemas.remove(0);
            }
            self.schemas.push(KnownSchema {
                start: memmem::find(value, text.as_bytes()).unwrap_or(0),
                length: text.len(),
                digest: xxh3_128(text.as_bytes()),
                may_lose_values: evolution.may_lose_values(),
            });
        }
        verdict
    }

    /// Call when the encoder has refused the record.
    #[cold]
    pub fn after(&self, record: &Record, bad: Box<BadRecord>) -> Verdict {
        Evolution::new(&self.table, &self.places, &self.settings, record).after_refusal(bad)
    }

    /// Whether a value has no column, or one that might change it.
    fn is_suspect(&self, record: &Record, space: &mut Workspace) -> bool {
        let mut is_suspect = false;
        let visited = self.cells.visit(&mut space.decoder, record, &mut |cell| {
            is_suspect |= match self.places.find(cell.name, |name| cell.row.json.has(name)) {
                Place::Column(index) => (self.types[index].as_ref())
                    .filter(|_| cell.is_new)
                    .is_some_and(|it| {
                        loss(it, cell.encoding, cell.json, &mut space.values).is_some()
                    }),
                Place::Nested => false,
                Place::Nowhere => !cell.json.is_null(),
            };
        });
        if record.value.map_or(0, <[u8]>::len) > LARGEST_USUAL_RECORD {
            *space = Workspace::default();
        }
        is_suspect && visited.is_ok()
    }
}

impl KnownSchema {
    fn is_in(&self, value: &[u8], format: Format) -> bool {
        static CANAL_TYPES: LazyLock<Finder> = LazyLock::new(|| Finder::new("\"mysqlType\":"));
        let stands_at = |start: usize| {
            let rest = value.get(start..).unwrap_or_default();
            rest.trim_ascii_start().get(..self.length).map(xxh3_128) == Some(self.digest)
        };
        match format {
            Format::Canal => (CANAL_TYPES.find(value))
                .is_some_and(|at| stands_at(at + CANAL_TYPES.needle().len())),
            _ => stands_at(self.start),
        }
    }
}

/// Without parsing the record.
fn may_have_schema(value: &[u8], format: Format) -> bool {
    let first_key = value.trim_ascii_start().get(1..).unwrap_or_default();
    let starts_with = |key: &[u8]| first_key.trim_ascii_start().starts_with(key);
    match format {
        Format::Canal => true,
        Format::Json | Format::Maxwell | Format::DebeziumMongodb => false,
        _ => starts_with(b"\"schema\"") || starts_with(b"\"payload\""),
    }
}

/// Whether a field may be named as a column that weir fills, which the encoder passes over.
fn has_own_name(value: &[u8], format: Format) -> bool {
    static START: LazyLock<Finder> = LazyLock::new(|| Finder::new("\"_"));
    START.find_iter(value).any(|at| {
        let name = &value[at + 1..value.len().min(at + 1 + MAX_OWN_NAME)];
        let name = name.split(|byte| *byte == b'"').next().unwrap_or_default();
        let name = str::from_utf8(name).unwrap_or_default();
        is_own_column(&name.to_ascii_lowercase(), format != Format::Json)
    })
}
