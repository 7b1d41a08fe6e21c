//! What makes two records the same event, for `WEIR_DEDUP_BY`.

use std::fmt;
use std::str::FromStr;

use xxhash_rust::xxh3::xxh3_128;

use super::source::Position;
use super::{
    Change, Decoder, Event, Format, Image, Key, Malformed, Objects, Old, Path, Snapshot, Source,
};
use crate::json::{Json, ReaderScratch};
use crate::record::Record;

/// Recent Debezium gives this header a new value at each start of a connector.
const RUN_HEADER: &[u8] = b"__debezium.context.runId";
/// Scratch space that a larger record needed is freed again.
const LARGEST_USUAL_RECORD: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DedupBy {
    SourcePosition,
    Key,
    Header(String),
    Field(Path),
}

/// `WEIR_DEDUP_BY` and `WEIR_DEDUP_WINDOW`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dedup {
    pub by: DedupBy,
    /// In offsets.
    pub window: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Identity {
    /// No other event has it.
    Unique(u128),
    /// Equal changes may share one place in the source's log, and only their count tells them apart.
    Shared {
        id: u128,
        /// The same for all records of that place that one run of the connector has sent.
        run: u128,
        ends_run: bool,
    },
    /// It is never dropped: a snapshot's row, or a record that gives no row or cannot be read.
    Exempt,
    /// It has a change, but not what the setting names.
    Missing,
}

/// Finds identities. What it keeps between records are only caches and buffers.
pub struct Identifier {
    by: DedupBy,
    format: Format,
    decoder: Decoder,
    facts: Facts,
    text: String,
}

impl Identifier {
    pub fn new(by: DedupBy, format: Format) -> Self {
        Self {
            by,
            format,
            decoder: Decoder::default(),
            facts: Facts::default(),
            text: String::new(),
        }
    }

    pub fn identify(&mut self, record: &Record) -> Identity {
        self.facts.0.clear();
        // The encoder is the one to tell what is wrong with a record.
        let identity = self.try_identify(record).unwrap_or(Identity::Exempt);
        if record.value.map_or(0, <[u8]>::len) > LARGEST_USUAL_RECORD {
            *self = Self::new(self.by.clone(), self.format);
        }
        identity
    }

    fn try_identify(&mut self, record: &Record) -> Result<Identity, Malformed> {
        let Self {
            by,
            format,
            decoder,
            facts,
            text,
        } = self;
        let is_debezium = matches!(format, Format::Debezium | Format::DebeziumMongodb);
        let is_named = match (&*by, record.value) {
            // It only repeats the delete before it, so of those of one key the first is enough.
            // A resent one would delete a row that was created again.
            (_, None) if is_debezium => {
                facts.add("tombstone");
                facts.add_some(record.key)
            }
            (DedupBy::SourcePosition, _) => {
                let event = decoder.decode(*format, None, record)?;
                return by_position(event, *format, record, facts);
            }
            (DedupBy::Key, value) => value.is_some() && facts.add_some(record.key),
            (DedupBy::Header(name), _) => facts.add_header(record, name.as_bytes()),
            (DedupBy::Field(_), None) => false,
            (DedupBy::Field(path), Some(value)) if *format == Format::Json => {
                let mut objects =
                    Objects::open(decoder.unwrapped(value, text), ReaderScratch::default())?;
                let mut is_named = None;
                while let Some(reader) = objects.next_row()? {
                    let row = Image::plain(Json::take(reader, jiter::Peek::Object)?);
                    is_named = Some(facts.add_field(row, path)? && is_named != Some(false));
                }
                is_named == Some(true)
            }
            (DedupBy::Field(path), Some(value)) => {
                let envelope = decoder.payload(value)?.map(|it| it.opened(text));
                let envelope = envelope.transpose()?;
                envelope.map_or(Ok(false), |it| facts.add_field(Image::of(it), path))?
            }
        };
        if is_named {
            return Ok(Identity::Unique(facts.hash()));
        }
        let has_change = match (*format, record.value) {
            (Format::Json, None) => false,
            (_, None) if is_debezium => false,
            (Format::Json, Some(value)) => {
                let mut objects =
                    Objects::open(decoder.unwrapped(value, text), ReaderScratch::default())?;
                objects.next_row()?.is_some()
            }
            _ => !matches!(decoder.decode(*format, None, record)?, Event::Passed(_)),
        };
        Ok(match has_change {
            true => Identity::Missing,
            false => Identity::Exempt,
        })
    }
}

fn by_position(
    event: Event,
    format: Format,
    record: &Record,
    facts: &mut Facts,
) -> Result<Identity, Malformed> {
    let (change, key, source) = match event {
        Event::Changes {
            mut changes,
            key,
            source,
        } => (changes.next().transpose()?, Some(key), source),
        Event::Truncate(source) => (None, None, source),
        Event::Passed(_) => return Ok(Identity::Exempt),
    };
    if let Some(Change::Tombstone) = change {
        facts.add("tombstone");
        facts.add_some(record.key);
        return Ok(Identity::Unique(facts.hash()));
    }
    if source.snapshot != Snapshot::No {
        return Ok(Identity::Exempt);
    }
    if !facts.add_place(&source) {
        return Ok(Identity::Missing);
    }
    let place = facts.0.len();
    let key = key.and_then(|Key { part, .. }| part);
    facts.add(key.map_or("", |key| key.json.raw()));
    let (op, old, new) = match change {
        Some(Change::Insert(new)) => ("c", Old::Unknown, Some(new)),
        Some(Change::Update { old, new }) => ("u", old, Some(new)),
        Some(Change::Delete(old)) => ("d", old, None),
        Some(_) => ("u", Old::Unknown, None),
        None => ("t", Old::Unknown, None),
    };
    facts.add(op);
    // These leave the row out, because a connector that looks values up may find newer ones. An
    // insert needs it: the rows of a COPY share an LSN, and `message.key.columns` need not be unique.
    let is_keyed_lsn = matches!(source.position, Position::Postgres { .. }) && key.is_some();
    if (is_keyed_lsn && op != "c") || source.token.is_some() || change.is_none() {
        return Ok(Identity::Unique(facts.hash()));
    }
    for image in [old.image(), new] {
        facts.add_row(image.unwrap_or_default(), format)?;
    }
    let id = facts.hash();
    facts.0.truncate(place);
    let tells_runs_apart = facts.add_header(record, RUN_HEADER);
    // Counting would keep a resent change that directly follows its first copy.
    let numbers_rows =
        format == Format::Debezium && matches!(source.position, Position::Binlog { .. });
    if !tells_runs_apart
        && (numbers_rows || is_keyed_lsn || (format == Format::DebeziumFlat && key.is_some()))
    {
        return Ok(Identity::Unique(id));
    }
    let ends_run = format == Format::Maxwell && is_commit(record)?;
    let run = facts.hash();
    Ok(Identity::Shared { id, run, ends_run })
}

/// Maxwell marks a transaction's last row.
fn is_commit(record: &Record) -> Result<bool, Malformed> {
    let text = super::objects::json_text(record.value.unwrap_or_default())?;
    let [commit] = Json::new(text).pick(["commit"])?;
    Ok(commit.is_some_and(Json::is_true))
}

/// The parts of an identity, each after its length. Those that can be absent tell whether they are there.
#[derive(Default)]
struct Facts(Vec<u8>);

impl Facts {
    fn add(&mut self, fact: impl AsRef<[u8]>) {
        let fact = fact.as_ref();
        self.0.extend_from_slice(&(fact.len() as u32).to_le_bytes());
        self.0.extend_from_slice(fact);
    }

    /// An id that says nothing would make all events that have it the same.
    fn add_some(&mut self, fact: Option<&[u8]>) -> bool {
        let fact = fact.filter(|it| !matches!(*it, b"" | b"null" | b"\"\""));
        fact.inspect(|fact| self.add(fact)).is_some()
    }

    fn add_header(&mut self, record: &Record, wanted: &[u8]) -> bool {
        let mut is_there = false;
        record.headers.visit(&mut |name, value| {
            is_there |= name == wanted && self.add_some(value);
        });
        is_there
    }

    fn add_field(&mut self, object: Image, path: &Path) -> Result<bool, Malformed> {
        Ok(self.add_some(path.find(object)?.as_deref().map(str::as_bytes)))
    }

    /// PostgreSQL's `sequence` is left out: its first half depends on where the connector started.
    fn add_place(&mut self, source: &Source) -> bool {
        match (source.token, source.position) {
            (Some(place), _)
            | (None, Position::Other(place))
            | (
                None,
                Position::Postgres {
                    lsn: Some(place), ..
                },
            ) => self.add(place.raw()),
            (None, Position::Binlog { file, offset, row }) if !file.is_empty() => {
                self.add(file);
                self.add(offset.to_le_bytes());
                self.add(row.to_le_bytes());
            }
            _ => return false,
        }
        for fact in [source.transaction, source.database, source.table] {
            self.add(fact.map_or("", Json::raw));
        }
        true
    }

    fn add_row(&mut self, image: Image, format: Format) -> Result<(), Malformed> {
        for part in image.parts() {
            if format != Format::DebeziumFlat {
                self.add(part.json.raw());
                continue;
            }
            // What flattening adds has the connector's clock.
            for member in part.json.members() {
                let (name, value) = member?;
                if !name.starts_with("__") {
                    self.add(value.raw());
                }
            }
        }
        self.add("");
        Ok(())
    }

    fn hash(&self) -> u128 {
        xxh3_128(&self.0)
    }
}

impl FromStr for DedupBy {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text, text.split_once(':')) {
            ("source-position", _) => Ok(Self::SourcePosition),
            ("key", _) => Ok(Self::Key),
            (_, Some(("header", name))) if !name.is_empty() => Ok(Self::Header(name.to_owned())),
            (_, Some(("field", path))) => path.parse().map(Self::Field),
            _ => Err("expected source-position, key, header:NAME or field:PATH"),
        }
    }
}

/// As the setting spells it.
impl fmt::Display for DedupBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SourcePosition => f.write_str("source-position"),
            Self::Key => f.write_str("key"),
            Self::Header(name) => write!(f, "header:{name}"),
            Self::Field(path) => write!(f, "field:{path}"),
        }
    }
}
