//! Reads from a Kafka Connect schema how each value is encoded.

use crate::columns::Unit;
use crate::format::value::encoding::{Field, Fields, MAX_SCALE};
use crate::format::{Encoding, Malformed};
use crate::json::Json;

pub fn parse_schema(schema: Json) -> Result<Encoding, Malformed> {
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
