//! Applying a source table's truncate to its target.
//!
//! It is a DELETE of the rows that precede the record, not a TRUNCATE. That is harmless to repeat
//! and to run late, so it needs neither an intent nor a lease, and it keeps the table's tokens.

use std::sync::Arc;

use anyhow::anyhow;

use super::inputs::Inputs;
use super::{Inspector, Target};
use crate::clickhouse::{Client, TargetError};
use crate::config::Config;
use crate::encode::Plan;
use crate::error::{Diagnosis, StepError};
use crate::record::Partition;

pub async fn apply(
    clickhouse: &Client,
    inputs: &Inputs,
    topic: &str,
    plan: Arc<Plan>,
    condition: &str,
) -> Result<(), StepError> {
    let (config, table) = (&inputs.config, &plan.table().name);
    // Kafka is asked anew, since a partition may have been added just before the record was produced.
    let partitions = inputs.partitions().await.map_err(StepError::Metadata)?;
    let inspector = Inspector::new(clickhouse, config);
    let target = inspector.inspect(table, Some(plan.clone())).await?;
    if partitions
        .iter()
        .all(|partition| *partition.topic != *topic)
    {
        return Err(StepError::Metadata(anyhow!("Kafka does not list {topic}")));
    }
    if !Arc::ptr_eq(&target.plan, &plan) {
        return Err(StepError::TableChanged(table.clone()));
    }
    if let Some(cause) = obstacle(config, topic, &partitions, &target, condition) {
        return Err(TargetError::Unusable(Diagnosis::without_hint(cause)).into());
    }
    let delete = format!(
        "ALTER TABLE {} DELETE WHERE {condition} SETTINGS mutations_sync = 2",
        table.quoted()
    );
    Ok(clickhouse.execute(&delete).await?)
}

/// Why a DELETE would not remove exactly the rows that the source has lost, if it would not.
fn obstacle(
    config: &Config,
    topic: &str,
    partitions: &[Partition],
    target: &Target,
    condition: &str,
) -> Option<String> {
    let (table, name) = (&target.table, &target.table.name);
    let (own, others): (Vec<_>, Vec<_>) = partitions.iter().partition(|it| *it.topic == *topic);
    let tells_topics_apart = table.columns.iter().any(|column| column.name == "_topic");
    let shares_table = |other: &&Partition| config.route_of(&other.topic).may_lead_to(name);
    if own.len() > 1 {
        let count = own.len();
        Some(format!(
            "{topic} has {count} partitions, so what came before it is unknown"
        ))
    } else if !tells_topics_apart && let Some(other) = others.into_iter().find(shares_table) {
        Some(format!(
            "{name} holds {} too, and has no _topic column",
            other.topic
        ))
    } else if table.sharding.is_some() {
        Some(format!(
            "{name} is a Distributed table, which takes no DELETE. On each shard, the statement \
             is ALTER TABLE {} DELETE WHERE {condition}",
            table.local_name().quoted()
        ))
    } else if target.has_views {
        Some(format!("the views of {name} would keep the old rows"))
    } else {
        None
    }
}
