//! Completing a batch's rows from those that are stored, and doing so again for a rebuild.
//!
//! A lookup is right because it runs between batches: all of a partition's earlier changes are
//! stored, and none of this batch's. The batch's own insert ends that, so what was found is written
//! to ClickHouse before the announce, the intent names it, and a rebuild never looks again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::block_in_place;

use super::Context;
use crate::batch::{Rejection, TableRows};
use crate::clickhouse::{ClickHouseError, Receipt, TargetError};
use crate::delivery::{BatchId, Digest, Intent};
use crate::encode::{CompletedRows, CompletionError, Lookup, Plan, Rows, StoredRows};

/// Each batch may hold its share of the memory limit.
const CONCURRENT_BATCHES: usize = 2;
/// Any more are left to the table's TTL.
const MAX_SPENT: usize = 10_000;

pub struct Lookups {
    turns: Arc<Semaphore>,
    /// Of batches that are settled or were never offered. The next write of old rows empties them.
    spent: Mutex<Vec<Receipt>>,
    has_warned: AtomicBool,
}

/// The lookups of one batch, over all its tables.
pub struct Completer<'a> {
    context: &'a Context,
    topic: &'a str,
    batch: BatchId,
    /// `None` for a rebuild, which cannot be made smaller, and of which there is one at a time.
    bytes_left: Option<usize>,
    turn: Option<OwnedSemaphorePermit>,
    /// What it has written for a new batch. These are spent unless the batch is offered.
    written: Vec<Receipt>,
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

impl From<ClickHouseError> for LookupError {
    fn from(error: ClickHouseError) -> Self {
        Self::Target(error.into())
    }
}

impl From<CompletionError> for LookupError {
    fn from(incomplete: CompletionError) -> Self {
        match incomplete {
            CompletionError::BadRecords(found) => {
                let reject =
                    |(partition, offset, bad)| ((partition, offset), Rejection::Misfit(bad));
                Self::Violations(found.into_iter().map(reject).collect())
            }
            CompletionError::TooLarge => Self::TooLarge,
            CompletionError::Unreadable => {
                ClickHouseError::Unreachable("its old rows are not the RowBinary asked for".into())
                    .into()
            }
        }
    }
}

impl Lookups {
    pub fn new() -> Self {
        Self {
            turns: Arc::new(Semaphore::new(CONCURRENT_BATCHES)),
            spent: Mutex::default(),
            has_warned: AtomicBool::new(false),
        }
    }

    pub fn settled(&self, intent: &Intent) {
        let digests = intent
            .inserts
            .iter()
            .filter_map(|it| it.fingerprint.old_rows);
        let batch = intent.batch;
        self.spend(digests.map(|digest| Receipt { batch, digest }));
    }

    fn spend(&self, receipts: impl IntoIterator<Item = Receipt>) {
        let mut spent = self.spent.lock();
        spent.extend(receipts);
        spent.truncate(MAX_SPENT);
    }
}

impl Drop for Completer<'_> {
    fn drop(&mut self) {
        self.context.lookups.spend(self.written.drain(..));
    }
}

impl<'a> Completer<'a> {
    pub(super) fn new(context: &'a Context, topic: &'a str, batch: BatchId, is_new: bool) -> Self {
        Self {
            context,
            topic,
            batch,
            bytes_left: is_new.then(|| context.config.memory.lookup),
            turn: None,
            written: Vec::new(),
        }
    }

    /// For a batch that will be offered. One that has grown large keeps its turn while it is sent.
    pub fn finish(mut self) -> Option<Arc<OwnedSemaphorePermit>> {
        self.written.clear();
        let is_large = |left| left < self.context.config.memory.lookup / 8 * 7;
        self.turn
            .take()
            .filter(|_| self.bytes_left.is_some_and(is_large))
            .map(Arc::new)
    }

    /// Completes rows that have never been sent, and keeps what they took from the table.
    pub async fn look_up(
        &mut self,
        table: &mut TableRows,
        has_views: bool,
    ) -> Result<(), LookupError> {
        let Some(slices) = take_incomplete(table) else {
            return Ok(());
        };
        if self.turn.is_none() && self.bytes_left.is_some() {
            self.turn = self
                .context
                .lookups
                .turns
                .clone()
                .acquire_owned()
                .await
                .ok();
        }
        let plan = table.plan.clone();
        let lookup = block_in_place(|| Lookup::new(&plan, &slices))?.expect("rows with needs");
        let completed = match self.with_stored_rows(table, &lookup, has_views).await {
            // The records' own old rows are better than none.
            Err(LookupError::Target(error)) if lookup.is_optional() && is_not_allowed(&error) => {
                if !self
                    .context
                    .lookups
                    .has_warned
                    .swap(true, Ordering::Relaxed)
                {
                    let name = &plan.table().name;
                    tracing::warn!(
                        "old rows for {name} are trusted, and not checked against it: {error}"
                    );
                }
                block_in_place(|| lookup.complete(&StoredRows::default(), usize::MAX))?
            }
            completed => completed?,
        };
        let bytes = completed.slices.iter().map(Rows::bytes).sum();
        self.bytes_left = self.bytes_left.map(|left| left.saturating_sub(bytes));
        if completed.left_out > 0 {
            let passed = &self.context.shared.metrics.passed;
            (passed.with_label_values(&[self.topic, "superseded"])).inc_by(completed.left_out);
        }
        put_back(table, completed);
        Ok(())
    }

    async fn with_stored_rows(
        &mut self,
        table: &mut TableRows,
        lookup: &Lookup<'_>,
        has_views: bool,
    ) -> Result<CompletedRows, LookupError> {
        let most_bytes = self.bytes_left.filter(|_| lookup.is_divisible());
        let most_bytes = most_bytes.unwrap_or(usize::MAX);
        // Rows take several times their RowBinary once they are read.
        let found = self.query(table, lookup, has_views, most_bytes / 4).await?;
        let completed = block_in_place(|| lookup.complete(&found, most_bytes))?;
        drop(found);
        if completed.used.rows.is_empty() {
            return Ok(completed);
        }
        let Context {
            clickhouse,
            config,
            lookups,
            ..
        } = self.context;
        let (batch, digest) = (self.batch, Digest(completed.used.digest()));
        let (keeper, spent) = (
            config.old_rows_table(),
            std::mem::take(&mut *lookups.spent.lock()),
        );
        let receipt = Receipt { batch, digest };
        let kept = clickhouse
            .keep_old_rows(&keeper, receipt, &completed.used, &spent)
            .await;
        kept.inspect_err(|_| lookups.spend(spent))?;
        // A rebuild may write an entry that another process has announced.
        self.written.extend(self.bytes_left.map(|_| receipt));
        table.old_rows = Some(digest);
        Ok(completed)
    }

    async fn query(
        &self,
        table: &TableRows,
        lookup: &Lookup<'_>,
        has_views: bool,
        most_bytes: usize,
    ) -> Result<StoredRows, LookupError> {
        let Some((sql, columns)) = lookup.query(has_views) else {
            return Ok(StoredRows::default());
        };
        let asked = Instant::now();
        let clickhouse = &self.context.clickhouse;
        let stay = clickhouse.stay();
        clickhouse.await_rows_of(table.plan.table()).await?;
        let rows = clickhouse.query_bytes(&sql, "RowBinary", most_bytes);
        let rows = rows.await?.ok_or(LookupError::TooLarge)?;
        stay.check()?;
        let (metrics, label) = (
            &self.context.shared.metrics,
            [table.plan.table().name.to_string()],
        );
        metrics.lookups.with_label_values(&label).inc();
        (metrics.lookup_keys.with_label_values(&label)).inc_by(lookup.key_count() as u64);
        (metrics.lookup_seconds.with_label_values(&label)).inc_by(asked.elapsed().as_secs_f64());
        Ok(StoredRows { columns, rows })
    }

    /// Completes rows as their first attempt did. With no digest, no stored row made a difference.
    pub async fn repeat(
        &self,
        table: &mut TableRows,
        digest: Option<Digest>,
    ) -> Result<(), LookupError> {
        table.old_rows = digest;
        let Some(slices) = take_incomplete(table) else {
            return Ok(());
        };
        let found = match digest {
            Some(digest) => self.load(&table.plan, digest).await?,
            None => StoredRows::default(),
        };
        let completed = block_in_place(|| {
            let lookup = Lookup::new(&table.plan, &slices)?.expect("rows with needs");
            lookup.complete(&found, usize::MAX)
        })?;
        put_back(table, completed);
        Ok(())
    }

    async fn load(&self, plan: &Plan, digest: Digest) -> Result<StoredRows, TargetError> {
        let (clickhouse, batch) = (&self.context.clickhouse, self.batch);
        let keeper = self.context.config.old_rows_table();
        let kept = clickhouse
            .kept_old_rows(&keeper, Receipt { batch, digest })
            .await?;
        let kept = kept.ok_or_else(|| {
            TargetError::Unusable(format!(
                "the old rows that batch {batch} took from {} are no longer in {keeper}. If that \
                 table or WEIR_CLICKHOUSE_DATABASE has changed, change it back",
                plan.table().name
            ))
        })?;
        let Some((sql, columns)) = kept.conversion(plan) else {
            return Ok(kept);
        };
        let rows = clickhouse
            .query_bytes(&sql, "RowBinary", usize::MAX)
            .await?;
        Ok(StoredRows {
            columns,
            rows: rows.unwrap_or_default(),
        })
    }
}

/// `None` if no row lacks anything.
fn take_incomplete(table: &mut TableRows) -> Option<Vec<Rows>> {
    let TableRows { plan, shares, .. } = table;
    let take = |rows: &mut Rows| std::mem::replace(rows, Rows::new(plan));
    let is_incomplete = shares.iter().any(|it| it.rows.lack_old_rows());
    is_incomplete.then(|| shares.iter_mut().map(|it| take(&mut it.rows)).collect())
}

fn put_back(
    table: &mut TableRows,
    CompletedRows {
        slices, origins, ..
    }: CompletedRows,
) {
    for ((share, rows), origins) in table.shares.iter_mut().zip(slices).zip(origins) {
        let offsets = origins.iter().filter_map(|row| share.row_offsets.get(*row));
        (share.row_offsets, share.rows) = (offsets.copied().collect(), rows);
    }
}

/// The user may not read the table, or may not create or write the table of old rows.
fn is_not_allowed(error: &TargetError) -> bool {
    match error {
        TargetError::Sink(error) => error.is_denied(),
        other => matches!(other, TargetError::Unusable(_)),
    }
}
