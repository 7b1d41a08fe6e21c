//! What Kafka Connect's JSON converter puts around a key or a value.

use jiter::Peek;

use super::encoding::{Field, Fields, MAX_SCALE};
use super::objects::json_text;
use super::schemas::Schemas;
use super::{Encoding, Json, Malformed, Part, Unit};

/// The payload with its schema, or else all of the text with `undeclared`. `None` is a tombstone.
pub fn unwrap<'a>(
    bytes: Option<&'a [u8]>,
    schemas: &'a mut Schemas,
    undeclared: &'static Encoding,
) -> Result<Option<Part<'a>>, Malformed> {
    unwrap_skimming(bytes, schemas, undeclared, |_| None)
}

/// `skim` gets the text from the payload on. If it gives the payload's length, it has found it
/// valid, and saves a pass over it.
#[inline]
pub fn unwrap_skimming<'a>(
    bytes: Option<&'a [u8]>,
    schemas: &'a mut Schemas,
    undeclared: &'static Encoding,
    skim: impl FnMut(&'a str) -> Option<usize>,
) -> Result<Option<Part<'a>>, Malformed> {
    let Some(bytes) = bytes else {
        return Ok(None);
    };
    let whole = Json::new(json_text(bytes)?);
    let (json, encoding) = match wrapper(whole, schemas, skim)? {
        Some((schema, payload)) if schema.is_null() => (payload, undeclared),
        Some((schema, payload)) => (payload, schemas.get(schema, parse_schema)?),
        None => (whole, undeclared),
    };
    Ok((!json.is_null()).then_some(Part { json, encoding }))
}

/// The schema and the payload, if the text is an object of just these two.
fn wrapper<'a>(
    whole: Json<'a>,
    schemas: &Schemas,
    mut skim: impl FnMut(&'a str) -> Option<usize>,
) -> Result<Option<(Json<'a>, Json<'a>)>, Malformed> {
    if whole.peek() != Peek::Object {
        return Ok(None);
    }
    let mut reader = whole.reader();
    let (mut schema, mut payload) = (None, None);
    while let Some(key) = reader.lasting_key(reader.position() == 0)? {
        let peek = reader.peek()?;
        match (&*key, peek) {
            ("schema", Peek::Object | Peek::Null) => {
                schema = Some(schemas.take(&mut reader, peek)?)
            }
            ("payload", _) => {
                let rest = &whole.raw()[reader.position()..];
                payload = Some(match skim(rest) {
                    Some(length) => {
                        reader.pass_valid(length);
                        Json::trimmed(&rest[..length])
                    }
                    None => Json::take(&mut reader, peek)?,
                })
            }
            _ => return Ok(None),
        }
    }
    reader.finish()?;
    Ok(schema.zip(payload))
}

fn parse_schema(schema: Json) -> Result<Encoding, Malformed> {
    let [kind, name, parameters, fields, items, values] =
        schema.pick(["type", "name", "parameters", "fields", "items", "values"])?;
    let [scale, column_type] = match parameters {
        Some(parameters) => parameters.pick(["scale", "__debezium.source.column.type"])?,
        None => [None; 2],
    };
    let name = name.and_then(Json::word).unwrap_or_default();
    if name == "org.apache.kafka.connect.data.Decimal" {
        let scale = scale.and_then(Json::integer);
        let scale = scale.filter(|scale| (-MAX_SCALE..=MAX_SCALE).contains(scale));
        let problem = "its schema has a decimal with no scale, or with one beyond 1000";
        return scale
            .map(Encoding::Decimal)
            .ok_or(Malformed::Envelope(problem));
    }
    if let Some(encoding) = logical_type(name) {
        return Ok(encoding);
    }
    let is_unsigned = || {
        let name = column_type.and_then(Json::word).unwrap_or_default();
        name.contains("UNSIGNED") || name == "SERIAL"
    };
    Ok(match (kind.and_then(Json::word), fields, items, values) {
        (Some("bytes"), ..) => Encoding::Base64,
        (Some("int64"), ..) if is_unsigned() => Encoding::Unsigned,
        (Some("struct"), Some(fields), ..) => {
            let fields = fields.elements().map(|field| parse_field(field?));
            Encoding::Struct(Fields::new(fields.collect::<Result<_, _>>()?))
        }
        (Some("array"), _, Some(items), _) => Encoding::Array(parse_schema(items)?.into()),
        (Some("map"), .., Some(values)) => Encoding::Map(parse_schema(values)?.into()),
        _ => Encoding::Plain,
    })
}

fn parse_field(field: Json) -> Result<Field, Malformed> {
    let [name, default] = field.pick(["field", "default"])?;
    let name = name.and_then(Json::text);
    Ok(Field {
        name: (name.ok_or(Malformed::Envelope("its schema has a field with no name"))?).into(),
        encoding: parse_schema(field)?,
        default: default.map(|json| json.raw().to_owned()),
    })
}

/// Logical types that are text, such as UUID, JSON and zoned times, need no decoding.
fn logical_type(name: &str) -> Option<Encoding> {
    let packages = [
        "io.debezium.time.",
        "io.debezium.data.",
        "org.apache.kafka.connect.data.",
    ];
    let name = packages.iter().find_map(|it| name.strip_prefix(it))?;
    Some(match name {
        "Date" => Encoding::Days,
        "Time" => Encoding::Duration(Unit::Millis),
        "MicroTime" | "MicroDuration" => Encoding::Duration(Unit::Micros),
        "NanoTime" | "NanoDuration" => Encoding::Duration(Unit::Nanos),
        "Timestamp" => Encoding::Instant(Unit::Millis),
        "MicroTimestamp" => Encoding::Instant(Unit::Micros),
        "NanoTimestamp" => Encoding::Instant(Unit::Nanos),
        "VariableScaleDecimal" => Encoding::VariableDecimal,
        "Bits" => Encoding::Bits,
        _ => return None,
    })
}
