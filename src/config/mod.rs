//! Settings: each an environment variable and a flag.

mod access;
mod args;
mod history;
mod import;
mod passthrough;
mod quorum;
mod resends;
mod values;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub use access::connection;
pub use args::{Action, Args, LogFormat, OnError, parse, variables};
pub use import::Import;
pub use values::{AuditStart, Listen, Start};

use crate::batch::{Allowance, Limits};
use crate::clickhouse::Connection;
use crate::encode::{ChangelogOptions, Options, Truncate, UnknownFields, VersionSource};
use crate::format::Format;
use crate::kafka::{Kafka, Topics};
use crate::record::RecordId;
use crate::route::{Filter, Route, Routing, Rules};
use crate::schema;
use crate::sql::TableName;

/// Exits with 2. The text names the variable and what it accepts, and never holds a secret.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadSetting(pub String);

/// The settings, checked against each other. It holds secrets, so it has no `Debug`.
pub struct Config {
    pub kafka: Kafka,
    pub topics: Topics,
    pub routing: Arc<Routing>,
    /// What the windows of resent events have taken.
    pub windows: Arc<Allowance>,
    pub clickhouse: Connection,
    pub args: Args,
}

impl Config {
    pub fn new(args: Args, environment: &BTreeMap<String, String>) -> Result<Self, BadSetting> {
        let required = |name: &str, what: &str| BadSetting(format!("{name} is required: {what}"));
        let brokers = args.kafka_brokers.clone().ok_or_else(|| {
            required(
                "WEIR_KAFKA_BROKERS",
                "host:port of a broker, or several with commas",
            )
        })?;
        let topics = (args.topics.clone())
            .ok_or_else(|| required("WEIR_TOPICS", "topic names or ^regexes, with commas"))?
            .without(args.exclude_topics.clone());
        let (options, files) = passthrough::kafka_options(&args.kafka_opt, environment)?;
        let kafka = Kafka::new(brokers, args.group.clone(), options, files).map_err(BadSetting)?;
        check_changelog(&args)?;
        resends::check(&args, &topics)?;
        history::check(&args, &topics)?;
        let clickhouse = connection(&args, environment)?;
        Ok(Self {
            kafka,
            routing: routing(&args, &topics)?,
            windows: Allowance::new(resends::window_memory(&args)),
            topics,
            clickhouse,
            args,
        })
    }

    pub fn route_of(&self, topic: &str) -> Route {
        self.routing.route_of(topic)
    }

    /// A regex easily takes in a connector's heartbeats and schema changes, which need no table.
    pub fn may_be_side_topic(&self, topic: &str) -> bool {
        let is_named = self.topics.names.iter().any(|name| name == topic);
        // A table that weir creates is missing until a record needs it.
        (self.args.format != Format::Json && !is_named) || self.args.create_tables
    }

    pub fn dead_letter_table_of(&self, topic: &str) -> TableName {
        self.routing.dead_letter_table_of(topic)
    }

    /// A digest of the settings that drop records before any plan sees them. 0 if none is set.
    pub fn selection(&self) -> u64 {
        self.routing.filter_digest() ^ self.dedup_digest()
    }

    pub fn old_rows_table(&self) -> TableName {
        TableName::new(
            &self.args.clickhouse_database,
            crate::clickhouse::OLD_ROWS.name_in_ddl,
        )
    }

    pub fn accepts_gap(&self, place: &RecordId) -> bool {
        (self.args.accept_gap.as_ref()).is_some_and(|list| list.0.contains(place))
    }

    pub fn options_for(&self, table: &TableName) -> Options {
        let options = self.encode_options();
        match self.routing.transaction_table().as_ref() == Some(table) {
            true => Options {
                format: Format::Json,
                unknown_fields: UnknownFields::Ignore,
                column_map: Vec::new(),
                ..options
            },
            false => options,
        }
    }

    /// Whether weir may create the topic's tables, or change their columns.
    pub fn reshapes(&self, topic: &str) -> bool {
        (self.args.create_tables || self.args.unknown_fields == Some(UnknownFields::Add))
            && !self.route_of(topic).is_of_transactions()
    }

    pub fn design_settings(&self, topic: &str) -> schema::Settings {
        let route = self.route_of(topic);
        schema::Settings {
            options: self.encode_options(),
            is_replicated: self.args.create_replicated,
            cluster: self.args.clickhouse_cluster.clone(),
            topic: topic.to_owned(),
            routes_by_database: route.names_source_database(),
            routes_by_table: route.names_source_table(),
        }
    }

    pub fn encode_options(&self) -> Options {
        let args = &self.args;
        Options {
            format: args.format,
            unknown_fields: args.unknown_fields.unwrap_or(match args.create_tables {
                // A field that the first record lacks would be lost.
                true => UnknownFields::Add,
                false => UnknownFields::Ignore,
            }),
            column_map: (args.column_map.clone()).map_or_else(Vec::new, |list| list.0),
            changelog: ChangelogOptions {
                truncate: args.truncate,
                version_source: args.version_source,
                version_epoch: args.version_epoch,
                old_rows: args.old_rows,
                missing_documents: args.missing_documents,
                primary_key: args
                    .primary_key
                    .clone()
                    .map_or_else(Vec::new, |list| list.0),
                column_encodings: args
                    .column_encodings
                    .clone()
                    .map_or_else(Vec::new, |list| list.0),
            },
        }
    }

    /// For all batches together, open and in flight. One rebuilt batch may come on top, and
    /// the rest of the limit is for Kafka's queues, the allocator's slack and the program itself.
    pub fn batch_memory(&self) -> usize {
        self.args.memory_limit / 4
    }

    /// For one reader's queue. A rebuild has a second one, a quarter as large.
    pub fn reader_memory(&self) -> usize {
        self.args.memory_limit / 4
    }

    /// For the rows that one lookup makes. A batch that needs more is halved.
    pub fn lookup_memory(&self) -> usize {
        self.args.memory_limit / 8
    }

    /// One core is left to librdkafka, which unpacks on a thread of its own.
    pub fn workers(&self) -> usize {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        (self.args.workers).map_or((cores - 1).clamp(1, 8), usize::from)
    }

    pub fn batch_limits(&self) -> Limits {
        Limits {
            rows: self.args.batch_max_rows,
            // One batch fills while another is in flight.
            bytes: self.args.batch_max_bytes.min(self.batch_memory() / 2),
            wait: self.args.batch_max_wait,
        }
    }

    /// At most a third of the time in which the group replaces a silent member. A KIP-848
    /// group's session is the broker's setting, so the upper bound suits its shortest too.
    pub fn lease(&self) -> Duration {
        Duration::from_secs(2).min(self.kafka.session_timeout() / 3)
    }
}

fn routing(args: &Args, topics: &Topics) -> Result<Arc<Routing>, BadSetting> {
    let is_excluded = |name: &&String| args.exclude_topics.iter().any(|it| it.matches(name));
    if let Some(name) = topics.names.iter().find(is_excluded) {
        return Err(BadSetting(format!(
            "WEIR_EXCLUDE_TOPICS leaves out {name}, which WEIR_TOPICS names. Take it out of one"
        )));
    }
    let rules = Rules {
        topics: topics.clone(),
        database: args.clickhouse_database.clone(),
        table: args.table.clone(),
        map: args.table_map.clone().map_or_else(Vec::new, |list| list.0),
        dead_letters: args.dead_letter_table.clone(),
        transactions: (args.transaction_topic.clone())
            .map(|topic| (topic, args.transaction_table.clone())),
        filter: Filter {
            include: args.include.clone(),
            exclude: args.exclude.clone(),
        },
        format: args.format,
        ignores_truncates: args.truncate == Truncate::Ignore,
        max_tables: args.max_tables,
    };
    Routing::new(rules).map_err(BadSetting)
}

fn check_changelog(args: &Args) -> Result<(), BadSetting> {
    let format = args.format.name();
    if args.format == Format::Json && args.column_encodings.is_some() {
        return Err(BadSetting(format!(
            "WEIR_COLUMN_ENCODINGS is for changelogs, and WEIR_FORMAT is {format}"
        )));
    }
    if args.version_source == VersionSource::SourcePosition && !args.format.has_positions() {
        return Err(BadSetting(format!(
            "WEIR_VERSION_SOURCE cannot be source-position: the format {format} has no position \
             that orders a row's changes"
        )));
    }
    Ok(())
}

/// One warning for each `WEIR_` variable that means nothing. Kubernetes injects some.
pub fn unknown_variables(environment: &BTreeMap<String, String>) -> Vec<String> {
    let known = variables();
    let passed_through = [passthrough::KAFKA_PREFIX, passthrough::CLICKHOUSE_PREFIX];
    let unknown = environment.keys().filter(|name| {
        !known.contains(name) && !passed_through.iter().any(|prefix| name.starts_with(prefix))
    });
    let warn = |name: &String| {
        let nearest = known
            .iter()
            .min_by_key(|it| strsim::damerau_levenshtein(name, it))?;
        let name = name.escape_debug();
        Some(format!(
            "{name} is not a setting and is ignored; the nearest is {nearest}"
        ))
    };
    unknown.filter_map(warn).collect()
}

/// The `WEIR_` variables. An empty one counts as unset, as templates leave them.
pub fn environment() -> BTreeMap<String, String> {
    let text = |it: std::ffi::OsString| it.to_string_lossy().into_owned();
    let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
    variables
        .filter(|(name, value)| name.starts_with("WEIR_") && !value.is_empty())
        .collect()
}
