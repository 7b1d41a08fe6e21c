//! Checks that a table's old rows can be looked up cheaply, and kept for a rebuild.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::Deserialize;

use super::Report;
use super::tables::TableChecker;
use crate::clickhouse::OLD_ROWS;
use crate::sql::{Table, definition, quote_name, quote_text};

#[derive(Deserialize)]
struct Index {
    expression: String,
    is_primary: u8,
}

/// `key` names the columns by which the sample's changes find their old rows.
pub async fn judge(
    report: &mut Report,
    tables: &TableChecker<'_>,
    table: &Table,
    key: &[String],
) -> Result<()> {
    let TableChecker { config, clickhouse } = tables;
    let (name, columns) = (&table.name, key.join(", "));
    let local = table.local_name();
    let (database, quoted) = (quote_text(&local.database), quote_text(&local.name));
    let indexes = format!(
        "SELECT primary_key AS expression, 1 AS is_primary FROM system.tables \
         WHERE database = {database} AND name = {quoted} UNION ALL \
         SELECT expr, 0 FROM system.data_skipping_indices \
         WHERE database = {database} AND table = {quoted}"
    );
    // These columns only tell source tables apart, so an index on them narrows little.
    let is_scope = |column: &String| ["_topic", "_source_db", "_source_table"].contains(&&**column);
    let own: Vec<_> = key.iter().filter(|column| !is_scope(column)).collect();
    let narrows = |index: &Index| {
        let parts = definition::engine_arguments(&format!("key({})", index.expression));
        let mut read = parts.iter().map(|part| definition::names_in(part));
        let finds = |names: BTreeSet<String>| own.iter().any(|it| names.contains(*it));
        match index.is_primary {
            0 => read.any(finds),
            _ => read
                .find(|names| !names.iter().all(is_scope))
                .is_some_and(finds),
        }
    };
    let indexes = clickhouse
        .cluster(table.cluster())
        .query::<Index>(&indexes)
        .await;
    match (indexes, own.first()) {
        (Err(error), _) => report.warn(format!("cannot read the indexes of {name}: {error}"))?,
        (Ok(indexes), Some(first)) if !indexes.values().all(|it| it.iter().any(narrows)) => {
            let table = local.quoted();
            report.warn(format!(
                "each batch would scan {name} for old rows, because no index finds ({columns}). \
                 Run: ALTER TABLE {table} ADD INDEX weir_lookup {} TYPE bloom_filter(0.001) \
                 GRANULARITY 1; ALTER TABLE {table} MATERIALIZE INDEX weir_lookup",
                quote_name(first)
            ))?;
        }
        _ => report.ok(format!(
            "old rows are looked up by ({columns}), which has an index"
        ))?,
    }
    for (what, on) in [
        ("SELECT", &*name.quoted()),
        ("CREATE TEMPORARY TABLE", "*.*"),
    ] {
        tables
            .privilege(report, what, on, "look old rows up")
            .await?;
    }
    let (keeper, purpose) = (
        config.old_rows_table(),
        format!("keep {}", OLD_ROWS.purpose),
    );
    if clickhouse.catalog().inspect(&keeper).await.is_err() {
        (tables.may_create(report, &keeper, "ReplacingMergeTree", &purpose)).await?;
    }
    tables
        .privilege(report, "SELECT, INSERT", &keeper.quoted(), &purpose)
        .await
}
