//! Models lookups. A partition stands for a key, and its old row is its highest offset in the
//! table.

use std::collections::BTreeMap;

use super::checkers::{Checked, Violation};
use super::clickhouse::{Row, Table};
use super::coverage::Reached;
use super::plan::Removal;
use super::world::World;
use crate::delivery::{BatchId, Digest, Intent};

/// The offset that a lookup found for each log.
pub type LookupResult = BTreeMap<usize, i64>;
/// The table of kept old rows.
pub type Kept = BTreeMap<(BatchId, Digest), LookupResult>;

impl World {
    /// What the intent names for the table, or else what the table has now, which is then kept.
    pub fn old_rows(
        &mut self,
        topic: &str,
        intent: &Intent,
        table: Table,
    ) -> (LookupResult, Option<Digest>) {
        if !self.plan.looks_up || table == Table::DeadLetters {
            return (LookupResult::new(), None);
        }
        let logs = intent
            .ranges
            .iter()
            .map(|it| self.index_of(topic, it.partition));
        let latest = |log| {
            let rows = self.own_rows(table).filter(|row| row.partition == log);
            Some((log, rows.map(|row| row.offset).max()?))
        };
        let found: LookupResult = logs.filter_map(latest).collect();
        let listed = intent.inserts.iter().find(|it| it.table == table.name());
        if let Some(insert) = listed.filter(|_| self.plan.removal != Some(Removal::KeptOldRows)) {
            let digest = insert.fingerprint.old_rows;
            let kept = digest.map_or_else(LookupResult::new, |it| {
                self.kept[&(intent.batch, it)].clone()
            });
            if kept != found {
                self.coverage.hit(Reached::OldRowsChangedByFirstAttempt);
            }
            return (kept, digest);
        }
        let digest = (!found.is_empty()).then(|| Digest::of(format!("{found:?}")));
        self.kept
            .extend(digest.map(|it| ((intent.batch, it), found.clone())));
        (found, digest)
    }

    fn own_rows(&self, table: Table) -> impl Iterator<Item = &Row> {
        self.clickhouse.stores[self.clickhouse.fed_by(table).start]
            .rows
            .iter()
    }

    /// A row's lookup must have seen all earlier batches, and nothing of its own or a later one.
    pub fn check_old_row(&self, table: Table, row: &Row) -> Checked {
        if !self.plan.looks_up || table == Table::DeadLetters {
            return Ok(());
        }
        let is_misjudged = |other: &Row| match other.batch != row.batch && other.offset < row.offset
        {
            // A late copy may bring a row that the batch's rebuild no longer had.
            true if self.logs[row.partition].records[other.offset as usize].compacted => false,
            is_earlier => is_earlier != (Some(other.offset) <= row.old_row),
        };
        let mut others = self
            .own_rows(table)
            .filter(|it| it.partition == row.partition);
        if others.any(is_misjudged) {
            Err(Violation::WrongOldRow(*row))
        } else {
            Ok(())
        }
    }
}
