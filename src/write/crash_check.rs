//! The check that follows a resend, in case ClickHouse crashed during an earlier attempt.
//!
//! A table that is not replicated logs a block's token just before it commits the block's part. If
//! the server dies between the two, it drops that block of the resend and reports success. No query
//! shows such a token, so weir counts the rows where the table allows that, and repairs what it can.

use std::collections::{BTreeMap, BTreeSet};

use super::{InsertOutcome, PreparedInsert};
use crate::clickhouse::{ClickHouseError, Client, InsertFailure, Lease};
use crate::delivery::{Digest, Insert, StoreState, TargetState};
use crate::sql::Table;

/// The allowance for the clocks of two hosts. Too much of it only costs a query.
const CLOCK_SLACK_MS: i64 = 60_000;

#[derive(Clone)]
pub struct CrashCheck {
    /// It has each store's block counter before the first attempt.
    announced: Insert,
    sealed_ms: i64,
    /// The servers that have a store that is not replicated, by cluster. `None` is the server itself.
    exposed: BTreeMap<Option<String>, BTreeSet<u32>>,
    /// The SQL condition that picks the insert's rows by their lineage columns.
    condition: Option<String>,
}

impl CrashCheck {
    /// `None` if every store is replicated, because Keeper commits a token together with its part.
    pub fn new(
        announced: &Insert,
        sealed_ms: i64,
        state: &TargetState,
        condition: Option<String>,
    ) -> Option<Self> {
        let mut exposed = BTreeMap::<_, BTreeSet<_>>::new();
        for store in state.stores.iter().filter(|it| it.window_seconds.is_none()) {
            let cluster = store.shard.as_ref().map(|shard| shard.cluster.clone());
            exposed.entry(cluster).or_default().insert(node_of(store));
        }
        (!exposed.is_empty()).then(|| Self {
            announced: announced.clone(),
            sealed_ms,
            exposed,
            condition,
        })
    }

    /// Call once ClickHouse has acknowledged the resend of `insert` under `token`.
    pub async fn run(
        &self,
        clickhouse: &Client,
        insert: &PreparedInsert,
        token: &str,
        lease: &Lease,
    ) -> Result<InsertOutcome, InsertFailure> {
        if !self.has_restarted(clickhouse).await? {
            return Ok(InsertOutcome::Stored);
        }
        // Such a table collapses a second copy of the rows.
        if insert.state.idempotent {
            let token = format!("{token}/{}", Digest(fastrand::u64(..)));
            insert.send_block(clickhouse, &token, lease).await?;
            return Ok(InsertOutcome::Repaired);
        }
        let sharding = insert.table.sharding.as_ref();
        let has_views = sharding.map_or(insert.has_views, |sharding| sharding.has_views);
        let shows_every_row = keeps_every_row(&insert.table) && !has_views;
        match self.shortfall(clickhouse, insert).await? {
            // None of the rows is stored, and no view has seen them. The first token stops every
            // copy of this insert, and the second every other repair.
            Some(0) if shows_every_row => {
                let token = format!("{token}/again");
                insert.send_block(clickhouse, &token, lease).await?;
                let shortfall = self.shortfall(clickhouse, insert).await?;
                Ok(shortfall.map_or(InsertOutcome::Repaired, InsertOutcome::Short))
            }
            Some(found) => Ok(InsertOutcome::Short(found)),
            None => {
                if !shows_every_row || self.condition.is_none() {
                    tracing::warn!(
                        "ClickHouse has restarted since {token} was first sent. If it crashed \
                         just as it committed that insert, a block may be missing from {} or \
                         from a view's table, and weir cannot see that",
                        insert.table()
                    );
                }
                Ok(InsertOutcome::Stored)
            }
        }
    }

    async fn has_restarted(&self, clickhouse: &Client) -> Result<bool, ClickHouseError> {
        for (cluster, nodes) in &self.exposed {
            let sql = "SELECT [toUInt64(uptime())] AS numbers";
            let uptimes = numbers(clickhouse, cluster.as_deref(), nodes, sql).await?;
            let age_ms = jiff::Timestamp::now().as_millisecond() - self.sealed_ms;
            let is_young = |uptime: &u64| *uptime as i64 * 1000 < age_ms + CLOCK_SLACK_MS;
            if uptimes.iter().flatten().any(is_young) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The most of the insert's rows that the table can have, if that is surely too few.
    async fn shortfall(
        &self,
        clickhouse: &Client,
        insert: &PreparedInsert,
    ) -> Result<Option<u64>, ClickHouseError> {
        let table = &insert.table;
        let is_own = |store: &&StoreState| {
            store.table == *table.local_name() && store.shard.is_some() == table.sharding.is_some()
        };
        let counter_of = |store: &StoreState| {
            let mark = store.mark_in(&self.announced);
            (node_of(store), mark.map_or(0, |mark| mark.counter))
        };
        let counters = Vec::from_iter(insert.state.stores.iter().filter(is_own).map(counter_of));
        let Some((_, first_counter)) = counters.first().filter(|_| keeps_parts(table)) else {
            return Ok(None);
        };
        let local = table.local_name().condition("table");
        let parts = format!("FROM system.parts WHERE {local} AND active");
        // Each server counts from every server's counter, and only the count from its own is taken.
        let (nodes, sums): (Vec<_>, Vec<_>) = (counters.iter())
            .map(|(node, counter)| (*node, format!("sumIf(rows, max_block_number > {counter})")))
            .unzip();
        let sql = format!("SELECT [{}] AS numbers {parts}", sums.join(", "));
        let counts = numbers(clickhouse, table.cluster(), &nodes, &sql).await?;
        let own = counts.iter().enumerate();
        let mut found = own.filter_map(|(index, counts)| counts.get(index)).sum();
        if !keeps_every_row(table) {
            return Ok((found == 0).then_some(found));
        }
        if let Some(condition) = &self.condition {
            let name = table.name.quoted();
            let mut sql = format!("SELECT [count()] AS numbers FROM {name} WHERE {condition}");
            // A part that is merged meanwhile changes its name, but not its table partition.
            if table.sharding.is_none() {
                sql += &format!(
                    " AND _partition_id IN \
                     (SELECT partition_id {parts} AND max_block_number > {first_counter})"
                );
            }
            match clickhouse.scan::<Numbers>(&sql).await {
                Err(error) if error.is_denied() => {}
                counted => found = counted?.iter().flat_map(|row| &row.numbers).sum(),
            }
        }
        Ok((found < insert.fingerprint().rows).then_some(found))
    }
}

fn node_of(store: &StoreState) -> u32 {
    store.shard.as_ref().map_or(0, |shard| shard.node)
}

/// Any other table may rightly have no part from an insert.
fn keeps_parts(table: &Table) -> bool {
    !table.has_ttl && ["MergeTree", "ReplacingMergeTree"].contains(&&*table.engine)
}

fn keeps_every_row(table: &Table) -> bool {
    !table.has_ttl && table.engine == "MergeTree"
}

#[derive(serde::Deserialize)]
struct Numbers {
    numbers: Vec<u64>,
}

/// The one row that each of these servers gives, in their order.
async fn numbers(
    clickhouse: &Client,
    cluster: Option<&str>,
    nodes: impl IntoIterator<Item = &u32>,
    sql: &str,
) -> Result<Vec<Vec<u64>>, ClickHouseError> {
    let mut rows = clickhouse.cluster(cluster).query::<Numbers>(sql).await?;
    let each = (nodes.into_iter()).map(|node| Some(rows.remove(node)?.pop()?.numbers));
    let silent =
        || ClickHouseError::Waiting("a shard went away before its rows were checked".into());
    each.collect::<Option<_>>().ok_or_else(silent)
}
