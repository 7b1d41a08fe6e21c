//! From a catalog to what a writer must know of its table, with no IO.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::catalog::{Catalog, Entry};
use super::hazards::check_reach;
use super::repeatability::{unrepeatable_view_key, varying_columns};
use super::server::Defaults;
use super::sharded_table::over_shards;
use super::stores::{Store, stores_of};
use super::{Inspection, TargetError};
use crate::delivery::{Digest, TargetState};
use crate::sql::{Table, TableName, definition};

pub(super) fn assess(
    name: &TableName,
    catalog: &Catalog,
    defaults: &Defaults,
) -> Result<Inspection, TargetError> {
    let root = catalog
        .get(name)
        .filter(|root| root.is_view() || !root.columns.is_empty());
    let root = root.ok_or_else(|| TargetError::Missing(name.clone()))?;
    check_reach(name, catalog, defaults)?;
    let stores = stores_of(name, catalog, defaults)?;
    let mut table = describe(name, root, catalog, defaults);
    if let Some(spread) = root.usable_spread() {
        table = over_shards(table, spread, catalog.len() > 1)?;
    }

    let varying = varying_columns(&table.columns);
    let is_steady = |sql: &String| definition::names_in(sql).is_disjoint(&varying);
    let mut sorted = table.columns.iter().filter(|it| it.in_sorting_key);
    let has_steady_version = table.engine_arguments.first().is_some_and(is_steady)
        && is_steady(&root.sorting_key)
        && sorted.all(|it| !varying.contains(&it.name));
    let has_views = (table.sharding.as_ref()).map_or(catalog.len() > 1, |it| it.has_views);
    Ok(Inspection {
        windowless: cures(&stores),
        token_logs: token_logs(&stores),
        state: TargetState {
            stores: stores.into_iter().map(|it| it.state).collect(),
            idempotent: table.engine.ends_with("ReplacingMergeTree")
                && has_steady_version
                && !has_views,
            unrepeatable: unrepeatable_view_key(catalog, root, &varying),
            time: root.now,
        },
        has_views: has_views || table.sharding.is_some(),
        feeds_views: !root.successors().is_empty(),
        table: Arc::new(table),
    })
}

pub(super) fn describe(
    name: &TableName,
    entry: &Entry,
    catalog: &Catalog,
    defaults: &Defaults,
) -> Table {
    let mut engine_arguments = definition::engine_arguments(&entry.engine_full);
    if entry.is_replicated() {
        engine_arguments.retain(|argument| !argument.starts_with('\''));
    }
    let parts_rows = |entry: &Entry| !entry.partition_key.is_empty() || entry.is_distributed();
    Table {
        name: name.clone(),
        engine: entry.engine.clone(),
        engine_arguments,
        partition_key: entry.partition_key.clone(),
        columns: entry.columns.clone(),
        checks: definition::checks(&entry.create_table_query),
        server_timezone: defaults.timezone.clone(),
        has_ttl: definition::has_ttl(&entry.engine_full),
        feeds_partitioned_view: (catalog.iter()).any(|(table, it)| table != name && parts_rows(it)),
        sharding: None,
    }
}

/// One statement for each table, however many shards lack the window. It lowers none of theirs.
fn cures(stores: &[Store]) -> Vec<(TableName, String)> {
    let each = stores.iter().filter_map(|store| {
        let table = &store.state.table;
        let namesakes = stores.iter().filter(|it| it.state.table == *table);
        let largest = namesakes.map(|it| it.state.mark.window).max()?;
        Some((store.cure(largest)?, table.clone()))
    });
    let distinct: BTreeMap<_, _> = each.collect();
    let cures = distinct.into_iter();
    cures.map(|(statement, table)| (table, statement)).collect()
}

fn token_logs(stores: &[Store]) -> Result<Digest, TableName> {
    let each = stores.iter().map(|Store { state, log, .. }| {
        let log = log.as_ref().ok_or_else(|| state.table.clone())?;
        Ok(format!(
            "{log} {} {}\n",
            state.mark.identity, state.mark.route
        ))
    });
    each.collect::<Result<String, _>>().map(Digest::of)
}
