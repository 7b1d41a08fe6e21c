//! A table as a writer needs it: its plan, its token logs and its constraints.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;

use crate::batch::{Rejection, TableBlock};
use crate::clickhouse::{ClickHouseError, Inspection, Server, TRANSACTIONS, TargetError};
use crate::config::Config;
use crate::delivery::TargetState;
use crate::encode::Plan;
use crate::process::route::Route;
use crate::sql::TableName;

#[derive(Clone)]
pub struct Target {
    pub plan: Arc<Plan>,
    pub state: TargetState,
    pub has_views: bool,
}

/// Readies a table for writing. The plan is `known` again if the table has not changed.
pub async fn look(
    clickhouse: &Server,
    config: &Config,
    table: &TableName,
    known: Option<Arc<Plan>>,
) -> Result<Target, TargetError> {
    plan_for(
        clickhouse.ready(table, config.tables.may_alter).await?,
        config,
        known,
    )
}

/// What a look found of each table.
pub type Targets = BTreeMap<TableName, Result<Target, TargetError>>;

/// As [`look`], for tables with their known plans. It fails whole if the server does.
pub async fn look_at_all(
    clickhouse: &Server,
    config: &Config,
    known: BTreeMap<TableName, Option<Arc<Plan>>>,
) -> Result<Targets, ClickHouseError> {
    let names: Vec<_> = known.keys().cloned().collect();
    let mut targets = Targets::new();
    for ((name, plan), inspection) in known.into_iter().zip(clickhouse.inspect_all(&names).await?) {
        let ready = match inspection {
            Ok(found) => {
                clickhouse
                    .give_windows(found, config.tables.may_alter)
                    .await
            }
            Err(TargetError::Missing(_))
                if config.routing.transaction_table().as_ref() == Some(&name) =>
            {
                clickhouse
                    .ready_or_create(&name, &TRANSACTIONS, config.tables.may_alter)
                    .await
            }
            Err(error) => Err(error),
        };
        if let Err(TargetError::Sink(error)) = ready {
            return Err(error);
        }
        targets.insert(name, ready.and_then(|found| plan_for(found, config, plan)));
    }
    Ok(targets)
}

/// The tables that exist, and to which some record may lead by one of the routes.
pub async fn tables_in_reach(
    clickhouse: &Server,
    routes: &[Route],
) -> Result<Vec<TableName>, ClickHouseError> {
    let mut tables = clickhouse.writable_tables().await?;
    tables.retain(|table| routes.iter().any(|route| route.may_lead_to(table)));
    Ok(tables)
}

pub fn plan_for(
    inspection: Inspection,
    config: &Config,
    known: Option<Arc<Plan>>,
) -> Result<Target, TargetError> {
    let Inspection {
        table,
        mut state,
        has_views,
        ..
    } = inspection;
    let plan = match known.filter(|plan| *plan.table() == table) {
        Some(plan) => plan,
        None => Plan::new(table.clone(), &config.options_for(&table.name))
            .map(Arc::new)
            .map_err(|error| TargetError::Unusable(error.to_string()))?,
    };
    state.unrepeatable = plan.unrepeatable_partition_key().or(state.unrepeatable);
    Ok(Target {
        plan,
        state,
        has_views,
    })
}

/// The records whose rows the table's CHECK constraints would refuse, by partition and offset.
pub async fn violations(
    clickhouse: &Server,
    config: &Config,
    block: &TableBlock,
    time_ms: i64,
) -> Result<BTreeMap<(i32, i64), Rejection>, TargetError> {
    #[derive(Deserialize)]
    struct Violation {
        row: usize,
        constraint: String,
    }
    let Some(query) = block.check_query(time_ms) else {
        return Ok(BTreeMap::new());
    };
    let table: Arc<str> = block.table().to_string().into();
    let found: Vec<Violation> = clickhouse
        .query_within(config.clickhouse.timeout, &query)
        .await?;
    let traced = found
        .into_iter()
        .rev()
        .filter_map(|Violation { row, constraint }| {
            let (name, table) = (constraint.into(), table.clone());
            Some((block.record_of(row)?, Rejection::Constraint { name, table }))
        });
    Ok(traced.collect())
}
