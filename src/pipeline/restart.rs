//! A resend after ClickHouse has restarted.
//!
//! A table that is not replicated logs a block's token just before it commits the block's part. If
//! the server dies between the two, it drops that block of the resend and reports success. No query
//! shows such a token, so weir makes good what it can and checks what the table lets it check.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::Deserialize;

use super::rebuild::within_ranges;
use crate::batch::Part;
use crate::clickhouse::{ClickHouseError, InsertFailure, Lease, Server, Site};
use crate::delivery::{Digest, Intent, StoreState, TargetState};
use crate::sql::{Table, TableName, quote_text};

/// For the clocks of two hosts. Too much only costs a query.
const CLOCK_SLACK_MS: i64 = 60_000;

/// What a rebuild knows of an insert that may have been under way when the server died.
#[derive(Clone)]
pub struct Suspect {
    sealed_ms: i64,
    is_idempotent: bool,
    /// It keeps every row that it is given.
    is_plain: bool,
    has_views: bool,
    /// The table's block counter before the first attempt, by server. Empty if parts prove nothing.
    counters: Vec<(u32, u64)>,
    /// That has the parts.
    local: TableName,
    /// The target's own cluster, if it is Distributed.
    cluster: Option<String>,
    /// The servers with a store that is not replicated, by cluster. `None` is the server itself.
    exposed: BTreeSet<(Option<String>, u32)>,
    /// Picks the batch's rows by their lineage.
    condition: Option<Arc<str>>,
}

pub enum Resent {
    Stored,
    /// It is stored, and took a second token.
    Repaired,
    /// The table has at most this many of the rows.
    Short(u64),
}

impl Suspect {
    pub fn of(
        intent: &Intent,
        topic: &str,
        table: &Table,
        state: &TargetState,
        has_views: bool,
        lineage: Option<[&str; 3]>,
    ) -> Option<Self> {
        let insert = intent.inserts.iter().find(|it| it.table == table.name)?;
        let node_of = |store: &StoreState| store.shard.as_ref().map_or(0, |it| it.node);
        let is_own = |store: &&StoreState| {
            store.table == *table.local_name() && store.shard.is_some() == table.sharding.is_some()
        };
        let counter_of = |store: &StoreState| {
            let mark = store.mark_in(insert);
            (node_of(store), mark.map_or(0, |mark| mark.counter))
        };
        // Other tables may rightly have no part of it.
        let keeps_rows =
            !table.has_ttl && ["MergeTree", "ReplacingMergeTree"].contains(&&*table.engine);
        let exposed = state.stores.iter().filter(|it| it.window_seconds.is_none());
        let cluster_of = |store: &StoreState| store.shard.as_ref().map(|it| it.cluster.clone());
        let exposed: BTreeSet<_> = exposed.map(|it| (cluster_of(it), node_of(it))).collect();
        let own = state.stores.iter().filter(is_own).filter(|_| keeps_rows);
        let sharding = table.sharding.as_ref();
        (!exposed.is_empty()).then(|| Self {
            sealed_ms: intent.time_ms,
            is_idempotent: state.idempotent,
            is_plain: keeps_rows && table.engine == "MergeTree",
            has_views: sharding.map_or(has_views, |it| it.has_views),
            counters: own.map(counter_of).collect(),
            local: table.local_name().clone(),
            cluster: sharding.map(|it| it.cluster.clone()),
            exposed,
            condition: lineage.map(|it| within_ranges(topic, &intent.ranges, it).into()),
        })
    }

    /// Call once the resend is acknowledged.
    pub async fn confirm(
        &self,
        clickhouse: &Server,
        part: &Part,
        token: &str,
        lease: Lease,
    ) -> Result<Resent, InsertFailure> {
        if !self.has_restarted(clickhouse).await? {
            return Ok(Resent::Stored);
        }
        let again = match self.is_idempotent {
            true => format!("{token}/{}", Digest(fastrand::u64(..))),
            false => match self.shortfall(clickhouse, part).await? {
                // The first token stops every copy of this insert, and the second every other repair.
                Some(0) if self.is_plain && !self.has_views => format!("{token}/again"),
                Some(found) => return Ok(Resent::Short(found)),
                None => {
                    if self.has_views || !self.is_plain || self.condition.is_none() {
                        tracing::warn!(
                            "ClickHouse has restarted since {token} was first sent. If it crashed \
                             just as it committed that insert, a block may be missing from {} or \
                             from a view's table, and weir cannot see that",
                            part.table
                        );
                    }
                    return Ok(Resent::Stored);
                }
            },
        };
        let Part {
            statement, block, ..
        } = part;
        clickhouse.insert(statement, block, &again, lease).await?;
        Ok(match self.is_idempotent {
            true => Resent::Repaired,
            false => {
                (self.shortfall(clickhouse, part).await?).map_or(Resent::Repaired, Resent::Short)
            }
        })
    }

    async fn has_restarted(&self, clickhouse: &Server) -> Result<bool, ClickHouseError> {
        let clusters: BTreeSet<_> = self.exposed.iter().map(|it| it.0.as_deref()).collect();
        for cluster in clusters {
            let nodes = self.exposed.iter().filter(|it| it.0.as_deref() == cluster);
            let nodes: Vec<_> = nodes.map(|it| it.1).collect();
            let sql = "SELECT [toUInt64(uptime())] AS numbers";
            let uptimes = numbers(clickhouse, cluster, &nodes, sql).await?;
            let age_ms = jiff::Timestamp::now().as_millisecond() - self.sealed_ms;
            let is_young = |uptime: &u64| *uptime as i64 * 1000 < age_ms + CLOCK_SLACK_MS;
            if uptimes.iter().flatten().any(is_young) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The most of the rows that the table can have, if that is surely too few.
    async fn shortfall(
        &self,
        clickhouse: &Server,
        part: &Part,
    ) -> Result<Option<u64>, ClickHouseError> {
        let Some((_, first_counter)) = self.counters.first() else {
            return Ok(None);
        };
        let parts = format!(
            "FROM system.parts WHERE database = {} AND table = {} AND active",
            quote_text(&self.local.database),
            quote_text(&self.local.name)
        );
        // A part that is merged meanwhile changes its name, but not its table partition.
        let in_newer_parts = match self.cluster {
            Some(_) => String::new(),
            None => format!(
                " AND _partition_id IN \
                 (SELECT partition_id {parts} AND max_block_number > {first_counter})"
            ),
        };
        let by_lineage = (self.condition.as_ref().filter(|_| self.is_plain)).map(|condition| {
            let table = part.table.quoted();
            format!("SELECT count() AS number FROM {table} WHERE {condition}{in_newer_parts}")
        });
        // Each server counts from every mark, and only the count from its own is taken.
        let (nodes, sums): (Vec<_>, Vec<_>) = (self.counters.iter())
            .map(|(node, counter)| (*node, format!("sumIf(rows, max_block_number > {counter})")))
            .unzip();
        let sql = format!("SELECT [{}] AS numbers {parts}", sums.join(", "));
        let counts = numbers(clickhouse, self.cluster.as_deref(), &nodes, &sql).await?;
        let own = counts.iter().enumerate();
        let mut found = own.filter_map(|(index, counts)| counts.get(index)).sum();
        if let Some(sql) = by_lineage {
            found = match number(clickhouse, &sql).await {
                Err(error) if error.is_denied() => found,
                counted => counted?,
            };
        }
        let least = if self.is_plain {
            part.fingerprint.rows
        } else {
            1
        };
        Ok(Some(found).filter(|found| *found < least))
    }
}

async fn number(clickhouse: &Server, sql: &str) -> Result<u64, ClickHouseError> {
    #[derive(Deserialize)]
    struct Row {
        number: u64,
    }
    let rows: Vec<Row> = clickhouse.query_within(clickhouse.timeout(), sql).await?;
    Ok(rows.first().map_or(0, |row| row.number))
}

/// The one row of each of these servers, in their order.
async fn numbers(
    clickhouse: &Server,
    cluster: Option<&str>,
    nodes: &[u32],
    sql: &str,
) -> Result<Vec<Vec<u64>>, ClickHouseError> {
    #[derive(Deserialize)]
    struct Row {
        numbers: Vec<u64>,
    }
    let site = cluster.map_or(Site::Here, Site::Cluster);
    let mut rows = clickhouse.ask::<Row>(site, sql).await?;
    let each = (nodes.iter()).map(|node| Some(rows.remove(node)?.pop()?.numbers));
    let silent =
        || ClickHouseError::Waiting("a shard went away before its rows were checked".into());
    each.collect::<Option<_>>().ok_or_else(silent)
}
