//! Completing a batch's rows from those that are stored, and doing so again for a rebuild.
//!
//! A lookup is right because it runs between batches: all of a partition's earlier changes are
//! stored, and none of this batch's. The batch's own insert ends that, so what was found is written
//! to ClickHouse before the announce, the intent names it, and a rebuild never looks again.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Instant;

use tokio::sync::Semaphore;

use super::Context;
use crate::batch::{Rejection, TableRows};
use crate::delivery::{BatchId, Digest, Intent};
use crate::encode::{Completed, Found, Incomplete, Lookup, Rows};
use crate::sink::{Receipt, SinkError, TargetError};

/// Each may hold its share of the memory limit.
const CONCURRENT_LOOKUPS: usize = 2;
/// Any more are left to the table's TTL.
const MOST_SPENT: usize = 10_000;

pub struct Lookups {
    turns: Semaphore,
    /// Of settled batches. The next write of old rows empties them.
    spent: Mutex<Vec<Receipt>>,
}

#[derive(Clone, Copy)]
pub enum Origin {
    /// The table, for a batch that can still be made smaller.
    Table,
    /// The table, however much that gives.
    TableUnbounded,
    /// What the batch's intent names. `None` if no stored row made a difference.
    Kept(Option<Digest>),
}

#[derive(Debug, thiserror::Error)]
pub enum LookupError {
    #[error(transparent)]
    Target(#[from] TargetError),
    #[error("some records cannot be completed")]
    Violations(BTreeMap<(i32, i64), Rejection>),
    #[error("its old rows take too much memory, or its records disagree on the key")]
    TooLarge,
}

impl From<SinkError> for LookupError {
    fn from(error: SinkError) -> Self {
        Self::Target(error.into())
    }
}

impl From<Incomplete> for LookupError {
    fn from(incomplete: Incomplete) -> Self {
        match incomplete {
            Incomplete::BadRecords(found) => {
                let reject =
                    |(partition, offset, bad)| ((partition, offset), Rejection::Misfit(bad));
                Self::Violations(found.into_iter().map(reject).collect())
            }
            Incomplete::TooLarge => Self::TooLarge,
            Incomplete::Unreadable => {
                SinkError::Unreachable("its old rows are not the RowBinary asked for".into()).into()
            }
        }
    }
}

impl Lookups {
    pub fn new() -> Self {
        Self {
            turns: Semaphore::new(CONCURRENT_LOOKUPS),
            spent: Mutex::default(),
        }
    }

    pub fn settled(&self, intent: &Intent) {
        let (batch, mut spent) = (intent.batch, self.spent());
        let digests = intent
            .inserts
            .iter()
            .filter_map(|it| it.fingerprint.old_rows);
        spent.extend(digests.map(|digest| Receipt { batch, digest }));
        spent.truncate(MOST_SPENT);
    }

    fn spent(&self) -> std::sync::MutexGuard<'_, Vec<Receipt>> {
        self.spent.lock().expect("a panic ends the process")
    }
}

impl Context {
    /// Gives what [`keep_old_rows`](Self::keep_old_rows) must store before these rows are announced.
    pub(super) async fn complete(
        &self,
        table: &mut TableRows,
        batch: BatchId,
        has_views: bool,
        origin: Origin,
    ) -> Result<Option<Found>, LookupError> {
        if let Origin::Kept(digest) = origin {
            table.old_rows = digest;
        }
        if !table.shares.iter().any(|it| it.rows.lack_old_rows()) {
            return Ok(None);
        }
        let _turn = self.lookups.turns.acquire().await;
        let plan = table.plan.clone();
        let take = |rows: &mut Rows| std::mem::replace(rows, Rows::new(&plan));
        let slices: Vec<_> = table
            .shares
            .iter_mut()
            .map(|it| take(&mut it.rows))
            .collect();
        let Some(lookup) = tokio::task::block_in_place(|| Lookup::new(&plan, &slices))? else {
            return Ok(None);
        };
        let most_bytes = match origin {
            Origin::Table => self.config.lookup_memory(),
            Origin::TableUnbounded | Origin::Kept(_) => usize::MAX,
        };
        let found = match origin {
            Origin::Kept(None) => Found::default(),
            Origin::Kept(Some(digest)) => self.load(table, Receipt { batch, digest }).await?,
            // Rows take several times their RowBinary once they are read.
            _ => {
                self.look_up(table, &lookup, has_views, most_bytes / 4)
                    .await?
            }
        };
        let Completed {
            slices,
            origins,
            used,
        } = tokio::task::block_in_place(|| lookup.complete(&found, most_bytes))?;
        for ((share, rows), origins) in table.shares.iter_mut().zip(slices).zip(origins) {
            let offsets = origins.iter().filter_map(|row| share.row_offsets.get(*row));
            (share.row_offsets, share.rows) = (offsets.copied().collect(), rows);
        }
        if matches!(origin, Origin::Kept(_)) || used.rows.is_empty() {
            return Ok(None);
        }
        table.old_rows = Some(Digest(used.digest()));
        Ok(Some(used))
    }

    async fn look_up(
        &self,
        table: &TableRows,
        lookup: &Lookup<'_>,
        has_views: bool,
        most_bytes: usize,
    ) -> Result<Found, LookupError> {
        let Some((sql, columns)) = lookup.query(has_views) else {
            return Ok(Found::default());
        };
        let asked = Instant::now();
        let rows = self.clickhouse.query_bytes(&sql, "RowBinary", most_bytes);
        let rows = rows.await?.ok_or(LookupError::TooLarge)?;
        let (metrics, label) = (&self.shared.metrics, [table.plan.table().name.to_string()]);
        let counts = [
            (&metrics.lookups, 1),
            (&metrics.lookup_keys, lookup.key_count() as u64),
        ];
        for (counter, count) in counts {
            counter.with_label_values(&label).inc_by(count);
        }
        (metrics.lookup_seconds.with_label_values(&label)).inc_by(asked.elapsed().as_secs_f64());
        Ok(Found { columns, rows })
    }

    async fn load(&self, table: &TableRows, receipt: Receipt) -> Result<Found, TargetError> {
        let keeper = self.config.old_rows_table();
        let kept = self.clickhouse.kept_old_rows(&keeper, receipt).await?;
        let kept = kept.ok_or_else(|| {
            TargetError::Unusable(format!(
                "the old rows that batch {} took from {} are no longer in {keeper}. If that table \
                 or WEIR_CLICKHOUSE_DATABASE has changed, change it back",
                receipt.batch,
                table.plan.table().name
            ))
        })?;
        let Some((sql, columns)) = kept.conversion(&table.plan) else {
            return Ok(kept);
        };
        let rows = self.clickhouse.query_bytes(&sql, "RowBinary", usize::MAX);
        let rows = rows.await?.unwrap_or_default();
        Ok(Found { columns, rows })
    }

    pub(super) async fn keep_old_rows(
        &self,
        batch: BatchId,
        found: &Found,
    ) -> Result<(), TargetError> {
        let (table, spent) = (
            self.config.old_rows_table(),
            std::mem::take(&mut *self.lookups.spent()),
        );
        let kept = self
            .clickhouse
            .keep_old_rows(&table, batch, found, &spent)
            .await;
        if kept.is_err() {
            self.lookups.spent().extend(spent);
        }
        kept
    }
}
