//! Tables, records and plans for the tests of the encoder and of its callers.

pub mod changelogs;
pub mod server;

use std::sync::Arc;

use super::{BadRecord, Block, ChangelogOptions, Encoder, Options, Plan, Rows, UnknownFields};
use crate::format::Format;
use crate::record::{Header, Record};
use crate::sql::{Column, DefaultKind, Table, TableName};

pub const OPTIONS: Options = Options {
    format: Format::Json,
    unknown_fields: UnknownFields::Ignore,
    column_map: Vec::new(),
    changelog: ChangelogOptions::DEFAULT,
};
pub const STRICT: Options = Options {
    format: Format::Json,
    unknown_fields: UnknownFields::Error,
    column_map: Vec::new(),
    changelog: ChangelogOptions::DEFAULT,
};
pub static NO_HEADERS: Vec<Header> = Vec::new();

pub fn record(value: &(impl AsRef<[u8]> + ?Sized)) -> Record<'_> {
    Record {
        topic: "orders",
        partition: 3,
        offset: 1042,
        timestamp_ms: None,
        key: None,
        value: Some(value.as_ref()),
        headers: &NO_HEADERS,
        file_origin: None,
    }
}

/// A table that exists on no server.
pub fn table(columns: &[(&str, &str)]) -> Table {
    let column = |(name, type_name): &(&str, &str)| Column {
        name: (*name).to_owned(),
        type_name: (*type_name).to_owned(),
        default_kind: DefaultKind::None,
        default_expression: String::new(),
        in_partition_key: false,
        in_sorting_key: false,
    };
    Table {
        name: TableName::new("shop", "orders"),
        engine: "MergeTree".to_owned(),
        engine_arguments: Vec::new(),
        partition_key: String::new(),
        columns: columns.iter().map(column).collect(),
        checks: Vec::new(),
        server_timezone: "UTC".to_owned(),
        feeds_partitioned_view: false,
        has_ttl: false,
        sharding: None,
    }
}

pub fn plan(table: Table) -> Arc<Plan> {
    Arc::new(Plan::new(Arc::new(table), &OPTIONS).unwrap())
}

pub fn rows(plan: &Arc<Plan>, values: &[impl AsRef<str>]) -> Rows {
    let (mut encoder, mut rows) = (Encoder::new(plan.clone()), Rows::new(plan));
    for value in values {
        let value = value.as_ref();
        encoder
            .encode(&record(value), &mut rows)
            .unwrap_or_else(|bad| panic!("{bad}\n{value}"));
    }
    rows
}

pub fn block(plan: &Arc<Plan>, values: &[impl AsRef<str>]) -> Block {
    plan.seal(vec![rows(plan, values)])
}

pub fn refusal(plan: &Arc<Plan>, value: &(impl AsRef<[u8]> + ?Sized)) -> Box<BadRecord> {
    let outcome = Encoder::new(plan.clone()).encode(&record(value), &mut Rows::new(plan));
    outcome.expect_err(&super::excerpt(value.as_ref()))
}
