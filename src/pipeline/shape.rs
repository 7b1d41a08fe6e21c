//! Runs what `design` has worked out, as part of a look: CREATE, ALTER and the view of live rows.
//!
//! Any number of processes may do so at once, and any may die between two statements. Each
//! statement is harmless to repeat, a widening carries its guard, and the view is compared with
//! its table whenever a process meets that table or sees it change.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;

use super::Context;
use crate::batch::Waiter;
use crate::clickhouse::{ClickHouseError, TargetError};
use crate::config::Config;
use crate::delivery::Intent;
use crate::encode::Plan;
use crate::schema::{
    Alteration, CreateTable, FOR_TOPIC, GUARD_PREFIX, LiveView, OWN_COMMENT, Settings,
    VIEW_COMMENT, as_announced, on_cluster,
};
use crate::sql::{Table, TableName, definition, quote_text};
use crate::target::{Targets, look, look_at_all};

const UNKNOWN_DATABASE: u32 = 81;
/// The view is replaced again if its table has changed meanwhile.
const VIEW_ATTEMPTS: usize = 3;

/// Why each of these tables, which can be written as it is, was not altered.
pub type Refusals = BTreeMap<TableName, TargetError>;

/// As [`look_at_all`], after the changes that the waiting records ask for.
pub(super) async fn look_and_reshape(
    context: &Context,
    topic: &str,
    known: BTreeMap<TableName, Option<Arc<Plan>>>,
    waiters: &[Arc<Waiter>],
) -> Result<(Targets, Refusals), ClickHouseError> {
    let (clickhouse, config) = (&context.clickhouse, &context.config);
    let mut refusals = Refusals::new();
    if !config.evolves_tables(topic) {
        return Ok((look_at_all(clickhouse, config, known).await?, refusals));
    }
    let settings = config.schema_settings(topic);
    let alterations = waiters.iter().filter_map(|it| it.alteration.as_ref());
    let alterations: BTreeMap<_, _> = alterations.map(|it| (&it.table.name, it)).collect();
    for (table, alteration) in alterations {
        if let Some(refusal) = lasting(alter(context, alteration).await)? {
            refusals.insert(table.clone(), refusal);
        }
    }
    let mut targets = look_at_all(clickhouse, config, known.clone()).await?;
    for Waiter { table, record, .. } in waiters.iter().map(Arc::as_ref) {
        let is_missing = matches!(targets.get(table), Some(Err(TargetError::Missing(_))));
        let design = || CreateTable::for_record(table, &record.as_record(topic), &settings);
        if config.tables.may_create
            && is_missing
            && let Ok(Some(blueprint)) = design()
        {
            let created = match lasting(create(context, &blueprint).await)? {
                Some(refusal) => Err(refusal),
                None => look(clickhouse, config, table, None).await,
            };
            let created = match created {
                Err(TargetError::Sink(error)) => return Err(error),
                Err(TargetError::Missing(_)) => Err(TargetError::Unusable(format!(
                    "{table} was created, but this user cannot see it. GRANT SHOW, INSERT ON {}",
                    table.quoted()
                ))),
                other => other,
            };
            targets.insert(table.clone(), created);
        }
    }
    for (table, target) in &mut targets {
        let known = known.get(table).and_then(Option::as_ref);
        if let Ok(found) = target
            && !known.is_some_and(|plan| Arc::ptr_eq(plan, &found.plan))
        {
            // The record is judged again by the table as it is now.
            refusals.remove(table);
            let tended = tend_view(context, found.plan.table(), &settings).await;
            if let Some(refusal) = lasting(tended)? {
                *target = Err(refusal);
            }
        }
    }
    Ok((targets, refusals))
}

/// The plan to rebuild an insert by: the table's own, unless its new columns would hide the insert.
pub(super) fn announced_plan(config: &Config, intent: &Intent, plan: &Arc<Plan>) -> Arc<Plan> {
    let mut inserts = intent.inserts.iter();
    let earlier = inserts
        .find(|it| it.table == plan.table().name)
        .and_then(|insert| {
            let fingerprint = insert.fingerprint.plan.0 ^ config.selection();
            as_announced(plan, fingerprint)
        });
    earlier.map_or_else(|| plan.clone(), Arc::new)
}

/// A server that does not answer fails the whole look. Any other error is one table's.
fn lasting(outcome: Result<(), TargetError>) -> Result<Option<TargetError>, ClickHouseError> {
    match outcome {
        Err(TargetError::Sink(error)) => Err(error),
        other => Ok(other.err()),
    }
}

fn refused(error: ClickHouseError, task: &str, statement: &str) -> TargetError {
    match error.is_transient() {
        true => error.into(),
        false => by_hand(&format!("weir cannot {task} ({error})"), statement),
    }
}

fn by_hand(cause: &str, statement: &str) -> TargetError {
    // Names and defaults have their line breaks escaped.
    let lines: Vec<_> = statement.lines().map(str::trim).collect();
    TargetError::Unusable(format!(
        "{cause}. Run this and weir resumes by itself: {}",
        lines.join(" ")
    ))
}

fn count(context: &Context, table: &TableName, kind: &str, changes: usize) {
    let counter = &context.shared.metrics.schema_changes;
    if changes > 0 {
        (counter.with_label_values(&[&table.to_string(), kind])).inc_by(changes as u64);
    }
}

async fn create(context: &Context, blueprint: &CreateTable) -> Result<(), TargetError> {
    let (clickhouse, name) = (&context.clickhouse, &blueprint.table.name);
    let statement = blueprint.create_table();
    let mut outcome = clickhouse.execute(&statement).await;
    // Asked for only now, since even IF NOT EXISTS takes a grant.
    if matches!(&outcome, Err(error) if error.code() == Some(UNKNOWN_DATABASE)) {
        let database = blueprint.create_database();
        let created = clickhouse.execute(&database).await;
        created.map_err(|error| refused(error, "create a database", &database))?;
        outcome = clickhouse.execute(&statement).await;
    }
    outcome.map_err(|error| refused(error, &format!("create {name}"), &statement))?;
    let columns = blueprint.table.columns.len();
    tracing::info!("created {name} with {columns} columns");
    count(context, name, "table_created", 1);
    Ok(())
}

/// Does nothing if the table is no longer the one that the alteration was worked out for.
async fn alter(context: &Context, alteration: &Alteration) -> Result<(), TargetError> {
    let (clickhouse, name) = (&context.clickhouse, &alteration.table.name);
    let guard = last_guard(context, name).await?;
    let inspection = match clickhouse.inspect(name).await {
        Ok(found) if found.table == alteration.table => found,
        Err(TargetError::Sink(error)) => return Err(error.into()),
        _ => return Ok(()),
    };
    let statement = alteration.statement();
    if let Some(sharding) = &alteration.table.sharding {
        let cause = format!(
            "the record needs a change to {name}, and weir changes no Distributed table. Alter {} \
             in the same way on each shard first",
            sharding.local
        );
        return Err(by_hand(&cause, &statement));
    }
    if !context.config.tables.may_alter {
        let cause = format!("the record needs a change to {name}, and WEIR_ALTER_TABLES is false");
        return Err(by_hand(&cause, &statement));
    }
    if inspection.has_views && views_may_read(context, alteration).await? {
        let cause = format!(
            "the record needs a wider column in {name}, whose materialized views would cast its \
             values to their targets' types. Widen those first"
        );
        return Err(by_hand(&cause, &statement));
    }
    if let Err(error) = clickhouse.execute(&alteration.guarded(guard)).await {
        // If another process was first, the look finds the table changed and drops this refusal.
        return Err(refused(error, &format!("alter {name}"), &statement));
    }
    if clickhouse
        .inspect(name)
        .await
        .is_ok_and(|it| it.table == alteration.table)
    {
        return Err(by_hand(
            &format!("weir has altered {name}, and does not see the change"),
            &statement,
        ));
    }
    tracing::info!("altered {name}: {statement}");
    count(context, name, "column_added", alteration.added.len());
    count(context, name, "column_widened", alteration.widened.len());
    Ok(())
}

fn is_named(table: &TableName, name_column: &str) -> String {
    let [database, name] = [&table.database, &table.name].map(|it| quote_text(it));
    format!("database = {database} AND {name_column} = {name}")
}

async fn last_guard(context: &Context, table: &TableName) -> Result<u64, ClickHouseError> {
    #[derive(Deserialize)]
    struct Guard {
        last: u64,
    }
    let sql = format!(
        "SELECT arrayMax(arrayMap(it -> toUInt64OrZero(it), extractAll(create_table_query, \
         'CONSTRAINT {GUARD_PREFIX}([0-9]+) ASSUME'))) AS last FROM system.tables WHERE {}",
        is_named(table, "name")
    );
    let found: Vec<Guard> = context.clickhouse.query(&sql).await?;
    Ok(found.first().map_or(0, |it| it.last))
}

/// Whether a materialized view may read a column that is to be widened.
async fn views_may_read(
    context: &Context,
    alteration: &Alteration,
) -> Result<bool, ClickHouseError> {
    #[derive(Deserialize)]
    struct View {
        as_select: String,
    }
    // A batch in flight is recognized by all its columns if it feeds a partitioned table.
    if alteration.widened.is_empty() || alteration.table.feeds_partitioned_view {
        return Ok(!alteration.widened.is_empty());
    }
    let sql = format!(
        "SELECT as_select FROM system.tables WHERE (database, name) IN (SELECT \
         arrayJoin(arrayZip(dependencies_database, dependencies_table)) FROM system.tables WHERE {})",
        is_named(&alteration.table.name, "name")
    );
    let views: Vec<View> = context.clickhouse.query(&sql).await?;
    Ok(views.iter().any(|View { as_select }| {
        let names = definition::names_in(as_select);
        let mut widened = alteration.widened.iter();
        as_select.contains('*')
            || names.contains("COLUMNS")
            || widened.any(|it| names.contains(&it.name))
    }))
}

fn made_for_another(table: &TableName, owner: &str, settings: &Settings) -> TargetError {
    let cause = format!(
        "{table} was created for the topic {owner:?}, whose rows those of {} would replace where \
         their keys are equal. Give each topic a table of its own with WEIR_TABLE. Only if no key \
         is in both, share the table",
        settings.topic
    );
    let (cluster, comment) = (
        on_cluster(settings.cluster.as_deref()),
        quote_text(OWN_COMMENT),
    );
    by_hand(
        &cause,
        &format!(
            "ALTER TABLE {}{cluster} MODIFY COMMENT {comment}",
            table.quoted()
        ),
    )
}

/// Gives a table that weir designed its view, with the columns that the table has now. Refuses
/// one that was designed for another topic.
async fn tend_view(
    context: &Context,
    table: &Table,
    settings: &Settings,
) -> Result<(), TargetError> {
    #[derive(Deserialize)]
    struct Found {
        name: String,
        comment: String,
        columns: Vec<(String, String)>,
    }
    let Some(view) = LiveView::of(table) else {
        return Ok(());
    };
    let [database, source, own] =
        [&table.name.database, &table.name.name, &view.name.name].map(|it| quote_text(it));
    let sql = format!(
        "SELECT name, comment, columns FROM (SELECT name, comment FROM system.tables \
         WHERE database = {database} AND name IN ({source}, {own})) AS tables JOIN (SELECT table, \
         groupArray([name, type]) AS columns FROM system.columns WHERE database = {database} AND \
         table IN ({source}, {own}) AND default_kind IN ('', 'DEFAULT') GROUP BY table) AS listed \
         ON table = name"
    );
    let cluster = settings.cluster.as_deref();
    for _ in 0..VIEW_ATTEMPTS {
        let found: Vec<Found> = context.clickhouse.query(&sql).await?;
        let find = |wanted: &TableName| found.iter().find(|it| it.name == wanted.name);
        let Some(source) = find(&table.name).filter(|it| it.comment.starts_with(OWN_COMMENT))
        else {
            return Ok(());
        };
        let owner = source.comment[OWN_COMMENT.len()..].strip_prefix(FOR_TOPIC);
        if let Some(owner) = owner.filter(|it| *it != settings.topic) {
            return Err(made_for_another(&table.name, owner, settings));
        }
        let statement = match find(&view.name) {
            None => view.create(cluster),
            Some(found) if found.comment != VIEW_COMMENT => {
                tracing::warn!(
                    "{} has no view of its live rows: {} is taken",
                    table.name,
                    view.name
                );
                return Ok(());
            }
            Some(found) if view.is_current(&found.columns, &source.columns) => return Ok(()),
            Some(_) => view.replace(cluster),
        };
        let outcome = context.clickhouse.execute(&statement).await;
        outcome
            .map_err(|error| refused(error, &format!("keep {} current", view.name), &statement))?;
    }
    Ok(())
}
