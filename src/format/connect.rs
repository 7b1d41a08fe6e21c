//! What Kafka Connect's JSON converter puts around a key or a value.

use jiter::Peek;

use super::encoding::{Field, Fields, MAX_SCALE};
use super::objects::json_text;
use super::schemas::Schemas;
use super::{Encoding, MAX_RECORD_BYTES, Malformed, Part};
use crate::columns::Unit;
use crate::json::{Json, plain_string, skim};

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
    mut skim: impl FnMut(&'a str) -> Option<usize>,
) -> Result<Option<Part<'a>>, Malformed> {
    let Some(bytes) = bytes else {
        return Ok(None);
    };
    if let Some((text, index)) = schemas.last()
        && let Some(json) = payload_after(text, bytes, &mut skim)
    {
        let encoding = schemas.at(index);
        return Ok(Some(Part { json, encoding }));
    }
    let whole = Json::new(json_text(bytes)?);
    if starts_as_no_wrapper(whole.raw().as_bytes()) {
        return Ok(Some(Part {
            json: whole,
            encoding: undeclared,
        }));
    }
    let (json, encoding) = match wrapper(whole, schemas, skim)? {
        Some((schema, payload)) if schema.is_null() => (payload, undeclared),
        Some((schema, payload)) => (payload, schemas.get(schema, parse_schema)?),
        None => (whole, undeclared),
    };
    Ok((!json.is_null()).then_some(Part { json, encoding }))
}

/// The payload, if it is a valid object in a wrapper with this schema, written as Connect writes
/// it. The schema is most of such a record, and is passed over only once, to compare it.
#[inline]
fn payload_after<'a>(
    schema: &str,
    bytes: &'a [u8],
    mut skim: impl FnMut(&'a str) -> Option<usize>,
) -> Option<Json<'a>> {
    let payload = (bytes.strip_prefix(b"{\"schema\":")?)
        .strip_prefix(schema.as_bytes())?
        .strip_prefix(b",\"payload\":")?
        .strip_suffix(b"}")
        .filter(|it| it.starts_with(b"{") && bytes.len() <= MAX_RECORD_BYTES)?;
    let text = simdutf8::basic::from_utf8(payload).ok()?;
    let length = skim(text).or_else(|| skim::value(payload, 0))?;
    (length == text.len()).then(|| Json::trimmed(text))
}

/// Whether it plainly starts as an object whose first key is neither `schema` nor `payload`.
#[inline(always)]
fn starts_as_no_wrapper(text: &[u8]) -> bool {
    let key = text.strip_prefix(b"{").and_then(plain_string);
    key.is_some_and(|key| {
        !matches!(key, b"schema" | b"payload")
            && matches!(text[key.len() + 3..], [b':', b'!'..=u8::MAX, ..])
    })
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

#[cfg(test)]
mod tests {
    use super::*;

    const SCHEMA: &str = r#"{"type":"struct","fields":[{"type":"bytes","field":"é"}]}"#;

    fn wrapped(payload: &str) -> Vec<u8> {
        format!(r#"{{"schema":{SCHEMA},"payload":{payload}}}"#).into_bytes()
    }

    /// With a cache that has just seen the schema, and with an empty one.
    fn read_both_ways(bytes: &[u8]) -> [String; 2] {
        let mut warm = Schemas::default();
        unwrap(Some(&wrapped("{}")), &mut warm, &Encoding::Plain).unwrap();
        [warm, Schemas::default()].map(|mut schemas| {
            let part = unwrap(Some(bytes), &mut schemas, &Encoding::Plain);
            format!("{:?}", part.map(|it| it.map(|it| (it.json, it.encoding))))
        })
    }

    #[test]
    fn a_known_schema_changes_neither_a_payload_nor_an_error() {
        let sample = wrapped(r#"{"é":"AQ==","n":[1,{"a":null}]}"#);
        let marks = b"\"\\{}[],: \n1n\xc3\xff\0";
        let mut rng = fastrand::Rng::with_seed(7);
        let mut compared_only = 0;
        for _ in 0..20_000 {
            let mut bytes = sample.clone();
            for _ in 0..rng.u8(..3) {
                let at = rng.usize(..=bytes.len());
                let added = rng.bool().then(|| marks[rng.usize(..marks.len())]);
                bytes.splice(at..bytes.len().min(at + rng.usize(..2)), added);
            }
            let [warm, cold] = read_both_ways(&bytes);
            assert_eq!(warm, cold, "{}", bytes.escape_ascii());
            compared_only += usize::from(payload_after(SCHEMA, &bytes, |_| None).is_some());
        }
        assert!((5_000..15_000).contains(&compared_only), "{compared_only}");
    }

    #[test]
    fn a_known_schema_lets_no_large_record_pass() {
        let payload = format!(r#"{{"é":"{}"}}"#, "A".repeat(MAX_RECORD_BYTES));
        for outcome in read_both_ways(&wrapped(&payload)) {
            assert!(outcome.starts_with("Err(TooLarge("), "{outcome:.80}");
        }
    }
}
