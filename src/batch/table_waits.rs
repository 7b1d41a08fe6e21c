//! The records that wait for their tables to be inspected.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::record::{OwnedRecord, Record};
use crate::schema::Alteration;
use crate::sql::TableName;

/// One inspection is asked about at most this many new tables.
const MAX_AWAITED: usize = 64;

/// A record that waits for its table to be inspected.
#[derive(Debug)]
pub struct Waiter {
    pub table: TableName,
    pub record: OwnedRecord,
    /// What must be run on the table first.
    pub alteration: Option<Arc<Alteration>>,
}

#[derive(Default)]
pub(super) struct TableWaits {
    /// The first record for each table that has no plan yet. Nothing is taken from the reader
    /// until these tables are inspected, so that a new table costs no seek.
    awaited: BTreeMap<TableName, Arc<Waiter>>,
    /// The tables whose last inspection failed. A record for one stops its partition.
    refused: BTreeSet<TableName>,
}

impl Waiter {
    pub(super) fn new(table: TableName, record: &Record) -> Self {
        Self {
            table,
            record: record.into(),
            alteration: None,
        }
    }

    pub(super) fn for_alteration(alteration: Arc<Alteration>, record: &Record) -> Self {
        Self {
            table: alteration.table.name.clone(),
            record: record.into(),
            alteration: Some(alteration),
        }
    }
}

impl TableWaits {
    pub fn add(&mut self, table: TableName, record: &Record) {
        let waiter = |table: &TableName| Arc::new(Waiter::new(table.clone(), record));
        self.awaited.entry(table).or_insert_with_key(waiter);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.awaited.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.awaited.len() >= MAX_AWAITED
    }

    pub fn waiters(&self) -> impl Iterator<Item = &Arc<Waiter>> {
        self.awaited.values()
    }

    pub fn is_refused(&self, table: &TableName) -> bool {
        self.refused.contains(table)
    }

    pub fn forget_refusal(&mut self, table: &TableName) {
        self.refused.remove(table);
    }

    /// Takes the result of an inspection.
    pub fn settle(&mut self, table: &TableName, is_usable: bool) {
        self.awaited.remove(table);
        if is_usable {
            self.refused.remove(table);
        } else {
            self.refused.insert(table.clone());
        }
    }
}
