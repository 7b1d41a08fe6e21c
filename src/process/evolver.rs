//! Asks `schema` whether a record needs its table created or altered.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::encode::{BadRecord, Encoded, Encoder, Rows, Truncate, UnknownFields};
use crate::format::{Decoded, ValueScratch};
use crate::schema::{CreateTable, Mismatch, Settings, Watcher};
use crate::sql::TableName;

pub struct Evolver {
    settings: Arc<Settings>,
    creates_tables: bool,
    watches_fields: bool,
    watchers: FxHashMap<TableName, Watcher>,
    scratch: ValueScratch,
    /// The tables that the last inspection did not find, and that a record may create.
    missing: BTreeSet<TableName>,
    /// The missing tables for which a record was passed, because it had no rows to delete.
    passed_for: BTreeSet<TableName>,
    /// With more partitions, another may hold unread rows that precede a truncate.
    has_one_partition: bool,
}

impl Evolver {
    pub fn new(settings: Settings, creates_tables: bool) -> Self {
        Self {
            watches_fields: settings.options.unknown_fields == UnknownFields::Add,
            settings: Arc::new(settings),
            creates_tables,
            watchers: FxHashMap::default(),
            scratch: ValueScratch::default(),
            missing: BTreeSet::new(),
            passed_for: BTreeSet::new(),
            has_one_partition: false,
        }
    }

    /// For records that a batch has taken already. It asks for no alteration, and passes every
    /// record that the batch can have passed because its table was missing.
    pub fn for_rebuild(settings: Settings, missing: BTreeSet<TableName>) -> Self {
        Self {
            watches_fields: false,
            missing,
            has_one_partition: true,
            ..Self::new(settings, true)
        }
    }

    pub fn set_has_one_partition(&mut self, has_one_partition: bool) {
        self.has_one_partition = has_one_partition;
    }

    pub fn may_create(&self, table: &TableName) -> bool {
        self.missing.contains(table)
    }

    /// Takes the result of an inspection. Returns whether the open slices must be read again,
    /// because a rebuild would not pass a record whose table has rows in the same batch.
    pub fn set_missing(&mut self, table: &TableName, is_missing: bool) -> bool {
        if is_missing && self.creates_tables {
            self.missing.insert(table.clone());
            return false;
        }
        self.missing.remove(table);
        self.passed_for.remove(table)
    }

    /// Makes the next record for each missing table have it inspected again.
    pub fn forget_missing(&mut self) -> BTreeSet<TableName> {
        std::mem::take(&mut self.missing)
    }

    #[inline]
    pub(super) fn watches_fields(&self) -> bool {
        self.watches_fields
    }

    /// Like [`Encoder::encode`], unless the table must change first.
    #[inline(never)]
    pub(super) fn encode(
        &mut self,
        encoder: &mut Encoder,
        decoded: &Decoded,
        rows: &mut Rows,
    ) -> Result<Encoded, Mismatch> {
        let table = encoder.plan().table();
        let known = self.watchers.get_mut(&table.name);
        let watcher = match known.filter(|watcher| Arc::ptr_eq(watcher.table(), table)) {
            Some(watcher) => watcher,
            None => {
                let watcher = Watcher::new(table.clone(), self.settings.clone());
                let entry = self.watchers.entry(table.name.clone());
                entry.insert_entry(watcher).into_mut()
            }
        };
        watcher.encode(encoder, decoded, rows, &mut self.scratch)
    }

    /// Whether a record whose table has no plan needs one. It does not if the table is missing
    /// and the record would only delete from it.
    pub(super) fn needs_table(
        &mut self,
        table: &TableName,
        decoded: &Decoded,
    ) -> Result<bool, Box<BadRecord>> {
        if !self.may_create(table) {
            return Ok(true);
        }
        let mut settings = Settings::clone(&self.settings);
        let truncate = &mut settings.options.changelog.truncate;
        if *truncate == Truncate::Apply && !self.has_one_partition {
            *truncate = Truncate::Block;
        }
        let is_needed = CreateTable::for_decoded(table, decoded, &settings)?.is_some();
        if !is_needed {
            self.passed_for.insert(table.clone());
        }
        Ok(is_needed)
    }

    pub(super) fn retain(&mut self, has_plan: impl Fn(&TableName) -> bool) {
        self.watchers.retain(|table, _| has_plan(table));
    }
}
