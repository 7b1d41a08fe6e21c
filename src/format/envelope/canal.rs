//! Canal's flat messages: many rows each, with every value a string.

use jiter::Peek;

use crate::columns::Unit;
use crate::format::codec::SchemaCache;
use crate::format::event::Action;
use crate::format::value::encoding::{Field, Fields};
use crate::format::{Changes, Encoding, Event, Key, KeyNames, Malformed, Passed, Source};
use crate::json::Json;

pub fn decode<'a>(
    value: Option<Json<'a>>,
    schemas: &'a mut SchemaCache,
) -> Result<Event<'a>, Malformed> {
    let Some(message) = value else {
        return Ok(Event::Passed(Passed::Tombstone));
    };
    let [
        rows,
        old_values,
        kind,
        is_ddl,
        types,
        key,
        database,
        table,
        time,
        transaction,
    ] = message.pick([
        "data",
        "old",
        "type",
        "isDdl",
        "mysqlType",
        "pkNames",
        "database",
        "table",
        "es",
        "gtid",
    ])?;
    let source = Source {
        database,
        table,
        time: time.and_then(Json::integer).zip(Some(Unit::Millis)),
        transaction: transaction.filter(|gtid| gtid.word() != Some("")),
        ..Source::default()
    };
    let action = match kind.and_then(Json::word).unwrap_or_default() {
        "INSERT" => Action::Insert,
        "UPDATE" => Action::Update,
        "DELETE" => Action::Delete,
        "TRUNCATE" | "ERASE" => return Ok(Event::Truncate(source)),
        "QUERY" => return Ok(Event::Passed(Passed::SchemaChange)),
        "MHEARTBEAT" => return Ok(Event::Passed(Passed::Heartbeat)),
        _ if is_ddl.is_some_and(Json::is_true) => return Ok(Event::Passed(Passed::SchemaChange)),
        _ if rows.is_none() => return Err(Malformed::NoEnvelope),
        _ => return Err(Malformed::Envelope("its \"type\" is not one of Canal's")),
    };
    let Some(rows) = rows else {
        return if message.has("data") {
            Ok(Event::Passed(Passed::Empty))
        } else {
            Err(Malformed::Envelope("it has no \"data\""))
        };
    };
    let encoding = match types.filter(|types| types.peek() == Peek::Object) {
        Some(types) => schemas.get(types, parse_types)?,
        None => &Encoding::Plain,
    };
    let names = match key {
        Some(names) if names.elements().next().is_some() => KeyNames::List(names),
        // Flink's canal-json has no such field at all.
        _ if !message.has("pkNames") => KeyNames::Untold,
        _ => KeyNames::Keyless,
    };
    Ok(Event::Changes {
        changes: Changes::Many {
            action,
            rows,
            old_values,
            encoding,
        },
        key: Key::new(None, names),
        source,
    })
}

fn parse_types(types: Json) -> Result<Encoding, Malformed> {
    let fields = types.members().map(|member| {
        let (name, mysql_type) = member?;
        Ok(Field {
            name: name.into(),
            encoding: encoding_of(&mysql_type.text().unwrap_or_default()),
            default: None,
        })
    });
    Ok(Encoding::Struct(Fields::new(
        fields.collect::<Result<_, Malformed>>()?,
    )))
}

fn encoding_of(mysql_type: &str) -> Encoding {
    let (name, arguments) = mysql_type.split_once('(').unwrap_or((mysql_type, ""));
    match name.trim().to_ascii_lowercase().as_str() {
        "enum" if !arguments.is_empty() => Encoding::Enum(labels(arguments)),
        "set" if !arguments.is_empty() => Encoding::Set(labels(arguments)),
        "binary" | "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" | "geometry"
        | "point" | "linestring" | "polygon" | "multipoint" | "multilinestring"
        | "multipolygon" | "geometrycollection" | "geomcollection" => Encoding::Latin1,
        _ => Encoding::Plain,
    }
}

/// Reads the labels from a list such as `'a','b''s')`.
pub fn labels(mut list: &str) -> Vec<String> {
    let mut labels = Vec::new();
    while let Some(start) = list.find(['\'', '"'])
        && let Some((label, rest)) = crate::sql::unquote(&list[start..])
    {
        labels.push(label);
        list = rest;
    }
    labels
}
