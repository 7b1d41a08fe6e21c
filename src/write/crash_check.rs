//! The check that follows a resend, in case ClickHouse crashed during an earlier attempt.
//!
//! A table that is not replicated logs a block's token just before it commits the block's part. If
//! the server dies between the two, it drops that block of the resend and reports success. No query
//! shows such a token, so weir counts the rows where the table allows that, and repairs what it can.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use crate::clickhouse::{ClickHouseError, Client};
use crate::delivery::{Insert, StoreState, TargetState};
use crate::sql::{Table, TableName, quote_text};

/// The allowance for the clocks of two hosts. Too much of it only costs a query.
const CLOCK_SLACK_MS: i64 = 60_000;

#[derive(Clone)]
pub struct CrashCheck {
    table: TableName,
    /// The table that has the parts. It differs from `table` if that is Distributed.
    local: TableName,
    /// The cluster of a Distributed table.
    cluster: Option<String>,
    sealed_ms: i64,
    is_idempotent: bool,
    /// Whether the table keeps every row that it is given.
    keeps_every_row: bool,
    has_views: bool,
    /// Each server's block counter before the first attempt. It is empty if parts prove nothing.
    counters: Vec<(u32, u64)>,
    /// The servers that have a store that is not replicated, by cluster. `None` is the server itself.
    exposed: BTreeMap<Option<String>, BTreeSet<u32>>,
    /// The SQL condition that picks the insert's rows by their lineage columns.
    condition: Option<String>,
}

pub enum Finding {
    /// Nothing shows that a row is missing.
    Stored,
    /// The server has restarted, and the table collapses a second copy of the rows.
    HarmlessToRepeat,
    /// None of the rows is stored, and no view has seen them.
    Absent,
    /// The table has at most this many of the rows.
    Short(u64),
}

impl CrashCheck {
    /// `None` if every store is replicated, because Keeper commits a token together with its part.
    pub fn new(
        announced: &Insert,
        sealed_ms: i64,
        table: &Table,
        state: &TargetState,
        has_views: bool,
        condition: Option<String>,
    ) -> Option<Self> {
        let node_of = |store: &StoreState| store.shard.as_ref().map_or(0, |shard| shard.node);
        let mut exposed = BTreeMap::<_, BTreeSet<_>>::new();
        for store in state.stores.iter().filter(|it| it.window_seconds.is_none()) {
            let cluster = store.shard.as_ref().map(|shard| shard.cluster.clone());
            exposed.entry(cluster).or_default().insert(node_of(store));
        }
        let sharding = table.sharding.as_ref();
        // Any other table may rightly have no part from the insert.
        let keeps_parts =
            !table.has_ttl && ["MergeTree", "ReplacingMergeTree"].contains(&&*table.engine);
        let is_own = |store: &&StoreState| {
            store.table == *table.local_name() && store.shard.is_some() == sharding.is_some()
        };
        let counter_of = |store: &StoreState| {
            let mark = store.mark_in(announced);
            (node_of(store), mark.map_or(0, |mark| mark.counter))
        };
        let own_stores = state.stores.iter().filter(is_own).filter(|_| keeps_parts);
        (!exposed.is_empty()).then(|| Self {
            table: table.name.clone(),
            local: table.local_name().clone(),
            cluster: table.cluster().map(Into::into),
            sealed_ms,
            is_idempotent: state.idempotent,
            keeps_every_row: keeps_parts && table.engine == "MergeTree",
            has_views: sharding.map_or(has_views, |sharding| sharding.has_views),
            counters: own_stores.map(counter_of).collect(),
            exposed,
            condition,
        })
    }

    /// Call once ClickHouse has acknowledged the resend, which had `rows` rows.
    pub async fn examine(
        &self,
        clickhouse: &Client,
        token: &str,
        rows: u64,
    ) -> Result<Finding, ClickHouseError> {
        if !self.has_restarted(clickhouse).await? {
            return Ok(Finding::Stored);
        }
        if self.is_idempotent {
            return Ok(Finding::HarmlessToRepeat);
        }
        let shows_every_row = self.keeps_every_row && !self.has_views;
        Ok(match self.shortfall(clickhouse, rows).await? {
            Some(0) if shows_every_row => Finding::Absent,
            Some(found) => Finding::Short(found),
            None => {
                if !shows_every_row || self.condition.is_none() {
                    tracing::warn!(
                        "ClickHouse has restarted since {token} was first sent. If it crashed \
                         just as it committed that insert, a block may be missing from {} or \
                         from a view's table, and weir cannot see that",
                        self.table
                    );
                }
                Finding::Stored
            }
        })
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

    /// The most of the insert's `rows` that the table can have, if that is surely too few.
    pub async fn shortfall(
        &self,
        clickhouse: &Client,
        rows: u64,
    ) -> Result<Option<u64>, ClickHouseError> {
        #[derive(Deserialize)]
        struct Count {
            number: u64,
        }
        let Some((_, first_counter)) = self.counters.first() else {
            return Ok(None);
        };
        let parts = format!(
            "FROM system.parts WHERE database = {} AND table = {} AND active",
            quote_text(&self.local.database),
            quote_text(&self.local.name)
        );
        // Each server counts from every server's counter, and only the count from its own is taken.
        let (nodes, sums): (Vec<_>, Vec<_>) = (self.counters.iter())
            .map(|(node, counter)| (*node, format!("sumIf(rows, max_block_number > {counter})")))
            .unzip();
        let sql = format!("SELECT [{}] AS numbers {parts}", sums.join(", "));
        let counts = numbers(clickhouse, self.cluster.as_deref(), &nodes, &sql).await?;
        let own = counts.iter().enumerate();
        let mut found = own.filter_map(|(index, counts)| counts.get(index)).sum();
        if let Some(condition) = self.condition.as_ref().filter(|_| self.keeps_every_row) {
            let table = self.table.quoted();
            let mut sql = format!("SELECT count() AS number FROM {table} WHERE {condition}");
            // A part that is merged meanwhile changes its name, but not its table partition.
            if self.cluster.is_none() {
                sql += &format!(
                    " AND _partition_id IN \
                     (SELECT partition_id {parts} AND max_block_number > {first_counter})"
                );
            }
            match clickhouse
                .query_within::<Count>(clickhouse.timeout(), &sql)
                .await
            {
                Err(error) if error.is_denied() => {}
                counted => found = counted?.first().map_or(0, |count| count.number),
            }
        }
        let expected = if self.keeps_every_row { rows } else { 1 };
        Ok(Some(found).filter(|found| *found < expected))
    }
}

/// The one row that each of these servers gives, in their order.
async fn numbers(
    clickhouse: &Client,
    cluster: Option<&str>,
    nodes: impl IntoIterator<Item = &u32>,
    sql: &str,
) -> Result<Vec<Vec<u64>>, ClickHouseError> {
    #[derive(Deserialize)]
    struct Row {
        numbers: Vec<u64>,
    }

    let mut rows = clickhouse.cluster(cluster).query::<Row>(sql).await?;
    let each = (nodes.into_iter()).map(|node| Some(rows.remove(node)?.pop()?.numbers));
    let silent =
        || ClickHouseError::Waiting("a shard went away before its rows were checked".into());
    each.collect::<Option<_>>().ok_or_else(silent)
}
