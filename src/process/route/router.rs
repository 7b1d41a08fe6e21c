//! From one record to its table.

use std::borrow::Cow;

use super::template::Piece;
use super::{BadRoute, Route, Rules};
use crate::encode::excerpt;
use crate::format::{
    Change, Changes, Decoder, Event, Format, Malformed, Passed, Source, looks_like,
};
use crate::json::Json;
use crate::record::Record;
use crate::sql::TableName;

/// The kind of passed record that a filter leaves out.
const EXCLUDED: &str = "excluded";

/// Where a record goes. It depends on the settings and the record alone, as a rebuild needs.
pub enum Destination<Known> {
    Known(Known),
    New(TableName),
    /// It gives no row in any table, for this reason.
    Passed(&'static str),
}

pub struct Router {
    route: Route,
    decoder: Box<Decoder>,
    /// The last record's, kept for its buffers.
    table: TableName,
    source: String,
}

/// What an envelope says, as far as routing goes.
#[derive(Default)]
struct Origin<'a> {
    database: Option<Cow<'a, str>>,
    table: Option<Cow<'a, str>>,
    is_truncate: bool,
    /// Debezium's, which has no source and repeats the delete before it.
    is_tombstone: bool,
}

impl Router {
    pub fn new(route: Route) -> Self {
        Self {
            table: route.name(),
            route,
            decoder: Box::default(),
            source: String::new(),
        }
    }

    pub fn route(&self) -> &Route {
        &self.route
    }

    /// `find` looks a table up among those that the caller has met.
    pub fn aim<Known>(
        &mut self,
        record: &Record,
        find: impl FnOnce(&TableName) -> Option<Known>,
    ) -> Result<Destination<Known>, BadRoute> {
        let route = &self.route;
        let (rules, reads_source) = (&route.routing.rules, route.reads_source());
        let mut origin = Origin::default();
        if reads_source {
            match open(&mut self.decoder, rules, record) {
                Ok(Ok(found)) => origin = found,
                Ok(Err(passed)) => return Ok(Destination::Passed(passed.name())),
                Err(malformed) => return Err(unreadable(malformed, rules.format, record)),
            }
            if let Some(kind) = leaves_out(route, &origin, &mut self.source)? {
                return Ok(Destination::Passed(kind));
            }
        }
        let named = match route.table() {
            Some(_) => Ok(()),
            None => fill(route, &origin, record, &mut self.table),
        };
        if let Some(known) = named.is_ok().then(|| find(&self.table)).flatten() {
            return Ok(Destination::Known(known));
        }
        // Only now is it worth asking whether the record needs a table at all.
        if !reads_source && !route.is_of_transactions() {
            match open(&mut self.decoder, rules, record) {
                Ok(Err(passed)) => return Ok(Destination::Passed(passed.name())),
                Ok(Ok(origin)) if origin.is_tombstone && named.is_err() => {
                    return Ok(Destination::Passed(Passed::Tombstone.name()));
                }
                _ => {}
            }
        }
        named?;
        if route.table().is_none() {
            route.vet(&self.table)?;
        }
        Ok(Destination::New(self.table.clone()))
    }
}

/// The record's origin, or why it gives no row.
fn open<'a>(
    decoder: &'a mut Decoder,
    rules: &Rules,
    record: &Record<'a>,
) -> Result<Result<Origin<'a>, Passed>, Malformed> {
    if rules.format == Format::Json {
        let origin = record.value.map(|_| Origin::default());
        return Ok(origin.ok_or(Passed::Tombstone));
    }
    let of = |source: Source<'a>| Origin {
        database: source.database.and_then(Json::text),
        table: source.table.and_then(Json::text),
        ..Origin::default()
    };
    Ok(match decoder.decode(rules.format, None, record)? {
        Event::Passed(passed) => Err(passed),
        Event::Truncate(_) if rules.ignores_truncates => Err(Passed::TruncateIgnored),
        Event::Truncate(source) => Ok(Origin {
            is_truncate: true,
            ..of(source)
        }),
        Event::Changes {
            changes, source, ..
        } => Ok(Origin {
            is_tombstone: matches!(changes, Changes::One(Some(Change::Tombstone))),
            ..of(source)
        }),
    })
}

/// The kind of passed record that it is, if its source is unwanted or cannot matter.
fn leaves_out(
    route: &Route,
    origin: &Origin,
    source: &mut String,
) -> Result<Option<&'static str>, BadRoute> {
    let Rules { filter, format, .. } = &route.routing.rules;
    let mut spell = |database: &str, table: &str| {
        source.clear();
        source.extend([database, ".", table]);
    };
    let is_wanted = match (&origin.database, &origin.table) {
        _ if origin.is_tombstone => return Ok(Some(Passed::Tombstone.name())),
        (Some(database), None) if origin.is_truncate => {
            spell(database, "");
            let is_wanted = filter.may_want_any_of(source);
            if is_wanted && route.template.pieces().any(|it| *it == Piece::Table) {
                return match format {
                    // A drop of each collection has come before it.
                    Format::Mongodb => Ok(Some(Passed::SchemaChange.name())),
                    _ => Err(BadRoute::DatabaseDropped(excerpt(database.as_bytes()))),
                };
            }
            is_wanted
        }
        _ if !filter.is_set() => true,
        (Some(database), Some(table)) => {
            spell(database, table);
            filter.wants(source)
        }
        _ => return Err(BadRoute::Sourceless),
    };
    Ok((!is_wanted).then_some(EXCLUDED))
}

fn fill(
    route: &Route,
    origin: &Origin,
    record: &Record,
    table: &mut TableName,
) -> Result<(), BadRoute> {
    let template = &route.template;
    for (pieces, name) in [
        (&template.database, &mut table.database),
        (&template.name, &mut table.name),
    ] {
        name.clear();
        for piece in pieces {
            let before = name.len();
            match piece {
                Piece::Text(text) => {
                    name.push_str(text);
                    continue;
                }
                Piece::Database => name.extend(origin.database.as_deref()),
                Piece::Table => name.extend(origin.table.as_deref()),
                // The last header of a name counts, as in Kafka's own clients.
                Piece::Header(wanted) => record.headers.visit(&mut |header, value| {
                    if header == wanted.as_bytes() {
                        name.truncate(before);
                        name.extend(value.and_then(|it| str::from_utf8(it).ok()));
                    }
                }),
                Piece::Topic | Piece::Group(_) => {}
            }
            if name.len() == before {
                return Err(BadRoute::Missing(piece.to_string()));
            }
        }
    }
    Ok(())
}

#[cold]
fn unreadable(malformed: Malformed, format: Format, record: &Record) -> BadRoute {
    match looks_like(record).filter(|found| *found != format) {
        Some(found) => BadRoute::OtherFormat(found),
        None => BadRoute::Malformed(malformed.to_string()),
    }
}
