//! Waiting until what a server shows is all that has been written.
//!
//! A replica that lags has a low block counter and old rows, and a shard may still be at work on an
//! insert whose sender has long had its error. A first attempt need not care, since a low mark only
//! makes a later verdict stricter. A resend and a lookup must.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Once;
use std::time::{Duration, Instant};

use serde::Deserialize;

use super::{ByNode, Cluster};
use crate::clickhouse::catalog::entries::among;
use crate::clickhouse::catalog::replicas::unless_hidden;
use crate::clickhouse::{ClickHouseError, Client, TargetError};
use crate::delivery::BatchId;
use crate::sql::{Table, TableName};

/// After this long, the caller fails and backs off.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A row of `system.replicas`.
#[derive(Deserialize)]
struct ReplicaLog {
    #[serde(flatten)]
    table: TableName,
    is_readonly: u8,
    log_max_index: u64,
    /// The first entry that the replica has not copied to its queue.
    log_pointer: u64,
}

/// The entries of a replica's queue that add or remove rows, by their numbers.
#[derive(Deserialize)]
struct Queue {
    #[serde(flatten)]
    table: TableName,
    first: u64,
    last: u64,
}

/// For each replica, the number that it must get past.
#[derive(Default)]
struct Goals(Option<BTreeMap<(u32, TableName), u64>>);

impl Goals {
    /// Takes each replica's present number and its last. The first call fixes the goals, so other
    /// writers cannot prolong the wait. It gives a table that has not got there.
    fn lagging<'a>(
        &mut self,
        places: impl Iterator<Item = (u32, &'a TableName, u64, u64)> + Clone,
    ) -> Option<&'a TableName> {
        let goal = |(node, table, _, last): (_, &TableName, _, _)| ((node, table.clone()), last);
        let goals = (self.0).get_or_insert_with(|| places.clone().map(goal).collect());
        let is_behind = |(node, table, present, _): &(u32, &TableName, u64, u64)| {
            (goals.get(&(*node, (*table).clone()))).is_some_and(|goal| present <= goal)
        };
        places.into_iter().find(is_behind).map(|it| it.1)
    }
}

/// Call before the inspection that judges a resend of `batch` to these tables.
pub async fn await_earlier_attempts(
    client: &Client,
    tables: &[TableName],
    batch: BatchId,
) -> Result<(), ClickHouseError> {
    let mut stores = Vec::new();
    // The inspection that follows reports any other fault.
    for found in client.catalog().inspect_all(tables).await? {
        if let Ok(found) = TargetError::of_table(found)? {
            stores.extend(found.state.stores);
        }
    }
    let mut replicated = BTreeMap::<_, BTreeSet<_>>::new();
    for store in &stores {
        let cluster = store.shard.as_ref().map(|shard| &*shard.cluster);
        let tables = replicated.entry(cluster).or_default();
        tables.extend(store.window_seconds.map(|_| store.table.clone()));
    }
    // The server is asked before its shards, since an insert passes them in that order.
    if stores.iter().any(|it| it.shard.is_some()) {
        replicated.entry(None).or_default();
        for name in replicated.keys() {
            let shards = stores.iter().filter_map(|it| it.shard.as_ref());
            let there = shards.filter(|shard| *name == Some(&shard.cluster));
            let nodes = there.map(|shard| shard.node).collect();
            require_idle(client.cluster(*name), nodes, batch).await?;
        }
    }
    for (name, tables) in replicated.iter().filter(|it| !it.1.is_empty()) {
        await_replicas(client.cluster(*name), tables).await?;
    }
    Ok(())
}

/// Call before reading rows that must include every acknowledged insert.
pub async fn await_rows_of(client: &Client, table: &Table) -> Result<(), ClickHouseError> {
    if !table.is_replicated() {
        return Ok(());
    }
    let tables = BTreeSet::from([table.local_name().clone()]);
    await_replicas(client.cluster(table.cluster()), &tables).await
}

/// A shard lists an insert before it takes any rows. So one that is listed nowhere is over.
async fn require_idle(
    cluster: Cluster<'_>,
    nodes: Vec<u32>,
    batch: BatchId,
) -> Result<(), ClickHouseError> {
    let sql = format!(
        "SELECT query_id FROM system.processes WHERE startsWith(initial_query_id, 'weir/{batch}')"
    );
    let running = cluster.query::<serde::de::IgnoredAny>(&sql).await?;
    let all_answer = nodes.iter().all(|node| running.contains_key(node));
    if all_answer && running.values().all(Vec::is_empty) {
        return Ok(());
    }
    Err(ClickHouseError::Waiting(format!(
        "an earlier attempt at batch {batch} is still running on the server or on a shard, or \
         one of them does not say"
    )))
}

/// Does what `SYSTEM SYNC REPLICA … LIGHTWEIGHT` does, but on shards too, and with no more than
/// SELECT.
async fn await_replicas(
    cluster: Cluster<'_>,
    tables: &BTreeSet<TableName>,
) -> Result<(), ClickHouseError> {
    static WARNING: Once = Once::new();
    let waited = await_log_and_queue(cluster, tables).await;
    if cluster.name.is_some() || cluster.client.failover().has_several_urls() {
        return waited;
    }
    // One fixed server has all that this process wrote, and needs no further grant.
    if unless_hidden(waited)?.is_none() {
        WARNING.call_once(|| {
            tracing::warn!(
                "weir cannot see whether this replica lags, so every process of the group \
                 must write to it. GRANT SELECT ON system.replicas and system.replication_queue"
            );
        });
    }
    Ok(())
}

async fn await_log_and_queue(
    cluster: Cluster<'_>,
    tables: &BTreeSet<TableName>,
) -> Result<(), ClickHouseError> {
    let (condition, deadline) = (among("table", tables), Instant::now() + CATCH_UP_TIMEOUT);
    let pause = |table: &TableName| {
        let cause = format!("a replica of {table} is read-only, or lacks rows that another has");
        async move {
            tokio::time::sleep(POLL_INTERVAL).await;
            (Instant::now() < deadline)
                .then_some(())
                .ok_or(ClickHouseError::Waiting(cause))
        }
    };
    let logs = format!(
        "SELECT database, table AS name, is_readonly, log_max_index, log_pointer \
         FROM system.replicas WHERE {condition}"
    );
    let mut goals = Goals::default();
    while let Some(table) = behind_in_log(&mut goals, &cluster.query(&logs).await?) {
        pause(&table).await?;
    }
    let queues = format!(
        "SELECT database, table AS name, min(number) AS first, max(number) AS last FROM \
         (SELECT database, table, toUInt64OrZero(extract(node_name, '[0-9]+$')) AS number \
         FROM system.replication_queue WHERE {condition} AND type IN ('GET_PART', \
         'ATTACH_PART', 'DROP_RANGE', 'DROP_PART', 'REPLACE_RANGE')) GROUP BY database, table"
    );
    let mut goals = Goals::default();
    while let Some(table) = behind_in_queue(&mut goals, &cluster.query(&queues).await?) {
        pause(&table).await?;
    }
    Ok(())
}

fn each<Row>(rows: &ByNode<Vec<Row>>) -> impl Iterator<Item = (u32, &Row)> + Clone {
    (rows.iter()).flat_map(|(node, rows)| rows.iter().map(|row| (*node, row)))
}

fn behind_in_log(goals: &mut Goals, logs: &ByNode<Vec<ReplicaLog>>) -> Option<TableName> {
    if let Some((_, log)) = each(logs).find(|(_, it)| it.is_readonly != 0) {
        return Some(log.table.clone());
    }
    // A log that has never had an entry shows 0 for both. One with a single entry does too, but
    // only until the replica's watch on it fires.
    let begun = each(logs).filter(|(_, it)| it.log_max_index > 0);
    let places = begun.map(|(node, it)| (node, &it.table, it.log_pointer, it.log_max_index));
    goals.lagging(places).cloned()
}

fn behind_in_queue(goals: &mut Goals, queues: &ByNode<Vec<Queue>>) -> Option<TableName> {
    let places = each(queues).map(|(node, it)| (node, &it.table, it.first, it.last));
    goals.lagging(places).cloned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table() -> TableName {
        TableName::new("shop", "orders")
    }

    #[test]
    fn a_replica_must_pass_the_log_as_it_was_at_first() {
        let mut goals = Goals::default();
        let mut is_behind = |is_readonly, log_pointer, log_max_index| {
            let log = ReplicaLog {
                table: table(),
                is_readonly,
                log_max_index,
                log_pointer,
            };
            behind_in_log(&mut goals, &[(1, vec![log])].into()).is_some()
        };
        assert!(is_behind(1, 0, 0));
        assert!(is_behind(0, 5, 7));
        assert!(is_behind(0, 7, 9));
        assert!(!is_behind(0, 8, 12));
    }

    #[test]
    fn a_replica_must_fetch_the_parts_that_were_queued_at_first() {
        let mut goals = Goals::default();
        let mut is_behind = |queued: Option<(u64, u64)>| {
            let queue = queued.map(|(first, last)| Queue {
                table: table(),
                first,
                last,
            });
            let queues = [(1, Vec::new()), (2, Vec::from_iter(queue))];
            behind_in_queue(&mut goals, &queues.into()).is_some()
        };
        assert!(is_behind(Some((3, 4))));
        assert!(is_behind(Some((4, 9))));
        assert!(!is_behind(Some((5, 9))));
        assert!(!is_behind(None));
    }
}
