//! A Kafka table's settings, from its arguments, its named collection and its SETTINGS.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::sql::TableName;
use crate::sql::lexer::{Token, items, text_of, tokens};

/// The engine's arguments, in the server's order. Its manual lists two more, which it does not take
/// by position.
const POSITIONAL: [&str; 17] = [
    "kafka_broker_list",
    "kafka_topic_list",
    "kafka_group_name",
    "kafka_format",
    "kafka_row_delimiter",
    "kafka_schema",
    "kafka_num_consumers",
    "kafka_max_block_size",
    "kafka_skip_broken_messages",
    "kafka_commit_every_batch",
    "kafka_client_id",
    "kafka_poll_timeout_ms",
    "kafka_flush_interval_ms",
    "kafka_thread_per_consumer",
    "kafka_handle_error_mode",
    "kafka_commit_on_select",
    "kafka_max_rows_per_message",
];
const WITH_MACROS: [&str; 6] = [
    "kafka_broker_list",
    "kafka_topic_list",
    "kafka_group_name",
    "kafka_format",
    "kafka_client_id",
    "kafka_keeper_path",
];
const HIDDEN: &str = "[HIDDEN]";
/// How deep macros may be nested, as in the server.
const MACRO_DEPTH: usize = 10;

pub type Pairs = BTreeMap<String, String>;

/// A row of `system.tables`.
#[derive(Deserialize)]
pub struct TableRow {
    #[serde(flatten)]
    pub table: TableName,
    pub uuid: String,
    pub engine: String,
    pub engine_full: String,
    pub create_table_query: String,
    pub as_select: String,
    pub readers: Vec<(String, String)>,
}

/// What a definition may refer to. Named collections may hold secrets, so it has no `Debug`.
#[derive(Default)]
pub struct ServerDefinitions {
    pub macros: Pairs,
    pub collections: BTreeMap<String, Pairs>,
}

#[derive(Default)]
pub struct Engine {
    /// A value is `None` where the server hides it, or a macro in it.
    pub settings: BTreeMap<String, Option<String>>,
    /// A named collection of which the server does not show even the keys.
    pub unseen_collection: Option<String>,
    pub uses_server_macros: bool,
}

impl Engine {
    pub fn read(row: &TableRow, definitions: &ServerDefinitions) -> Self {
        let (sql, mut engine) = (row.engine_full.as_str(), Self::default());
        let tokens = tokens(sql);
        let arguments = items(tokens.get(1..).unwrap_or_default());
        match arguments.first().and_then(|first| first[0].name()) {
            Some(name) if arguments[0].len() == 1 => {
                match definitions.collections.get(&name) {
                    Some(pairs) => (pairs.iter()).for_each(|(key, it)| engine.set(key, it.clone())),
                    None => engine.unseen_collection = Some(name),
                }
                arguments[1..].iter().for_each(|it| engine.assign(sql, it));
            }
            _ => (POSITIONAL.iter().zip(&arguments))
                .for_each(|(name, value)| engine.set(name, literal(sql, value))),
        }
        if let Some(start) = tokens.iter().position(|it| it.is_top_level("SETTINGS")) {
            let assignments = tokens[start + 1..].split(|token| token.is_top_level(","));
            assignments.for_each(|it| engine.assign(sql, it));
        }
        for name in WITH_MACROS {
            if let Some(text) = engine.text(name).map(str::to_owned) {
                let expanded = engine.expand(text, row, &definitions.macros);
                engine.settings.insert(name.to_owned(), expanded);
            }
        }
        engine
    }

    /// Returns `None` if the setting is unset, empty or hidden.
    pub fn text(&self, name: &str) -> Option<&str> {
        (self.settings.get(name)?.as_deref()).filter(|it| !it.is_empty())
    }

    /// Whether the setting is other than empty, zero or false. A hidden value counts as on.
    pub fn is_on(&self, name: &str) -> bool {
        (self.settings.get(name)).is_some_and(|it| it.as_deref().is_none_or(is_on))
    }

    pub fn count(&self, name: &str) -> Option<u64> {
        self.text(name)?.parse().ok().filter(|count| *count > 0)
    }

    fn set(&mut self, name: &str, value: String) {
        let value = Some(value).filter(|it| it != HIDDEN);
        self.settings.insert(name.to_owned(), value);
    }

    fn assign(&mut self, sql: &str, assignment: &[Token]) {
        let mut sides = assignment.splitn(2, |token| token.text == "=");
        if let (Some(name), Some(value)) = (sides.next(), sides.next()) {
            self.set(&literal(sql, name), literal(sql, value));
        }
    }

    fn expand(&mut self, mut text: String, row: &TableRow, macros: &Pairs) -> Option<String> {
        for _ in 0..MACRO_DEPTH {
            if !text.contains('{') {
                return Some(text);
            }
            let (mut expanded, mut rest) = (String::new(), text.as_str());
            while let Some((before, inside)) = rest.split_once('{') {
                let (name, after) = inside.split_once('}')?;
                self.uses_server_macros |= macros.contains_key(name);
                expanded += before;
                expanded += match (macros.get(name), name) {
                    (Some(value), _) => value,
                    (None, "database") => &row.table.database,
                    (None, "table") => &row.table.name,
                    (None, "uuid") => &row.uuid,
                    _ => return None,
                };
                rest = after;
            }
            text = expanded + rest;
        }
        None
    }
}

pub fn is_on(value: &str) -> bool {
    !(value.is_empty() || value.eq_ignore_ascii_case("false") || value.parse() == Ok(0.0))
}

fn literal(sql: &str, value: &[Token]) -> String {
    match value {
        [only] => only.value(),
        _ => text_of(sql, value).to_owned(),
    }
}
