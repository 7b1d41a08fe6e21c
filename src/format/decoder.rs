use jiter::Peek;

use super::outline::Outline;
use super::schemas::Schemas;
use super::source_block::SourceBlockCache;
use super::{
    Encoding, Event, Format, Malformed, Part, canal, connect, debezium, maxwell, mongodb, snapshot,
    upsert,
};
use crate::json::{Json, JsonError};
use crate::record::Record;

/// More than any format has strings that hold JSON.
const TEXT_BUFFERS: usize = 14;

/// Turns records into events. What it keeps between them are only caches and buffers.
#[derive(Default)]
pub struct Decoder {
    value_schemas: Schemas,
    key_schemas: Schemas,
    source_blocks: SourceBlockCache,
    texts: [String; TEXT_BUFFERS],
}

/// The key of the record at hand, which is read only if its event needs it.
pub struct KeySource<'a> {
    pub bytes: Option<&'a [u8]>,
    schemas: &'a mut Schemas,
}

/// Room for JSON that is not in the record as such.
pub struct Texts<'a>(std::slice::IterMut<'a, String>);

impl Decoder {
    /// `key_field` is the field that an `upsert` key fills if it is not an object.
    pub fn decode<'a>(
        &'a mut self,
        format: Format,
        key_field: Option<&str>,
        record: &Record<'a>,
    ) -> Result<Event<'a>, Malformed> {
        if record.is_snapshot_row() {
            return snapshot::decode(format, record.value, &mut self.value_schemas);
        }
        let key = KeySource {
            bytes: record.key,
            schemas: &mut self.key_schemas,
        };
        let texts = &mut Texts(self.texts.iter_mut());
        let schemas = &mut self.value_schemas;
        let undeclared = match format {
            Format::Canal => return canal::decode(record.value, schemas),
            Format::Maxwell => return maxwell::decode(record.value, record.key),
            Format::Debezium | Format::DebeziumFlat => &Encoding::Undeclared,
            _ => &Encoding::Plain,
        };
        if let Format::Debezium | Format::DebeziumMongodb = format {
            let outline = &mut Outline::default();
            let skim = |payload| outline.skim(payload, &mut self.source_blocks);
            let value = connect::unwrap_skimming(record.value, schemas, undeclared, skim)?;
            if let Some(value) = value {
                outline.read(value.json, &mut self.source_blocks)?;
            }
            return match format {
                Format::Debezium => debezium::relational(value, outline, key),
                _ => debezium::mongodb(value, outline, key, texts),
            };
        }
        let value = connect::unwrap(record.value, schemas, undeclared)?;
        match format {
            Format::DebeziumFlat => upsert::flat(value, key),
            Format::Mongodb => mongodb::decode(value, key, texts),
            _ => upsert::decode(value, key, key_field, texts),
        }
    }

    /// A value without Kafka Connect's wrapper. `None` is a tombstone.
    pub fn payload<'a>(&'a mut self, value: &'a [u8]) -> Result<Option<Part<'a>>, Malformed> {
        connect::unwrap(Some(value), &mut self.value_schemas, &Encoding::Plain)
    }

    /// The objects of a record in the `json` format, if Kafka Connect has put them in a string, in
    /// its wrapper or in both. Any other value comes back as it is, to be read or refused as such.
    #[inline]
    pub fn unwrapped<'a>(&'a mut self, value: &'a [u8], buffer: &'a mut String) -> &'a [u8] {
        if !value.starts_with(b"\"") && !value.starts_with(b"{\"schema\":") {
            return value;
        }
        let inside = self
            .payload(value)
            .and_then(|part| part.map(|it| it.opened(buffer)).transpose());
        match inside {
            // The format decodes nothing, and would misread a decimal's bytes.
            Ok(Some(Part { json, encoding })) if encoding.is_plain() => json.raw().as_bytes(),
            Ok(None) => b"",
            _ => value,
        }
    }
}

impl<'a> KeySource<'a> {
    /// A key that is not JSON comes back as it is, to be refused by whoever reads it as JSON.
    pub fn read(self, undeclared: &'static Encoding) -> Result<Option<Part<'a>>, Malformed> {
        connect::unwrap(self.bytes, self.schemas, undeclared).map_err(Malformed::in_key)
    }
}

impl<'a> Texts<'a> {
    /// The JSON that a string holds, or the value itself if it is no string.
    pub fn inside(&mut self, json: Json<'a>) -> Result<Json<'a>, Malformed> {
        match json.peek() {
            Peek::String => Ok(Json::new(json.text_in(self.buffer()?)?)),
            _ => Ok(json),
        }
    }

    /// An object of one member, whose value is JSON already.
    pub fn object(&mut self, name: &str, value: &str) -> Result<Json<'a>, Malformed> {
        let buffer = self.buffer()?;
        buffer.push('{');
        super::render::push_quoted(buffer, name);
        buffer.extend([":", value, "}"]);
        Ok(Json::new(buffer))
    }

    pub fn quoted(&mut self, text: &str) -> Result<&'a str, Malformed> {
        let buffer = self.buffer()?;
        super::render::push_quoted(buffer, text);
        Ok(buffer)
    }

    pub fn buffer(&mut self) -> Result<&'a mut String, Malformed> {
        let buffer = self.0.next().ok_or(JsonError::TooDeep)?;
        buffer.clear();
        Ok(buffer)
    }
}
