//! A resend after ClickHouse has restarted.
//!
//! A table that is not replicated logs a block's token just before it commits the block's part. If
//! the server dies between the two, it drops that block of the resend and reports success. No query
//! shows such a token, so weir makes good what it can and checks what the table lets it check.

use std::sync::Arc;

use serde::Deserialize;

use super::rebuild::within_ranges;
use crate::batch::Part;
use crate::delivery::{Digest, Intent, StoreState, TargetState};
use crate::sink::{InsertFailure, Lease, Server, SinkError};
use crate::table::{Table, TableName, quote_text};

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
    /// The table's block counter before the first attempt. `None` if its parts prove nothing.
    counter: Option<u64>,
    /// Picks the batch's rows by their lineage.
    condition: Option<Arc<str>>,
}

pub enum Resent {
    Stored,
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
        let stores = &state.stores;
        let own = stores.iter().find(|store| store.table == table.name);
        let counter_of = |identity: Digest| {
            let mark = insert.marks.iter().find(|mark| mark.identity == identity);
            mark.map_or(0, |mark| mark.counter)
        };
        // Other tables may rightly have no part of it.
        let keeps_rows =
            !table.has_ttl && ["MergeTree", "ReplacingMergeTree"].contains(&&*table.engine);
        let is_exposed = |store: &StoreState| store.window_seconds.is_none();
        stores.iter().any(is_exposed).then(|| Self {
            sealed_ms: intent.time_ms,
            is_idempotent: state.idempotent,
            is_plain: keeps_rows && table.engine == "MergeTree",
            has_views,
            counter: (own.filter(|_| keeps_rows)).map(|it| counter_of(it.mark.identity)),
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
            true => Resent::Stored,
            false => {
                (self.shortfall(clickhouse, part).await?).map_or(Resent::Stored, Resent::Short)
            }
        })
    }

    async fn has_restarted(&self, clickhouse: &Server) -> Result<bool, SinkError> {
        let uptime = number(clickhouse, "SELECT toUInt64(uptime()) AS number").await?;
        let age_ms = jiff::Timestamp::now().as_millisecond() - self.sealed_ms;
        Ok(uptime as i64 * 1000 < age_ms + CLOCK_SLACK_MS)
    }

    /// The most of the rows that the table can have, if that is surely too few.
    async fn shortfall(&self, clickhouse: &Server, part: &Part) -> Result<Option<u64>, SinkError> {
        let Some(counter) = self.counter else {
            return Ok(None);
        };
        let TableName { database, name } = &part.table;
        let newer_parts = format!(
            "FROM system.parts WHERE database = {} AND table = {} AND active \
             AND max_block_number > {counter}",
            quote_text(database),
            quote_text(name)
        );
        // A part that is merged meanwhile changes its name, but not its table partition.
        let by_lineage = self
            .condition
            .as_ref()
            .filter(|_| self.is_plain)
            .map(|condition| {
                format!(
                    "SELECT count() AS number FROM {} WHERE {condition} \
                 AND _partition_id IN (SELECT partition_id {newer_parts})",
                    part.table.quoted()
                )
            });
        let mut found = number(
            clickhouse,
            &format!("SELECT sum(rows) AS number {newer_parts}"),
        )
        .await?;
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

async fn number(clickhouse: &Server, sql: &str) -> Result<u64, SinkError> {
    #[derive(Deserialize)]
    struct Row {
        number: u64,
    }
    let rows: Vec<Row> = clickhouse.query_within(clickhouse.timeout(), sql).await?;
    Ok(rows.first().map_or(0, |row| row.number))
}
