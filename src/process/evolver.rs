//! Asks `design` what a batcher's records need of their tables.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::batch::Slice;
use crate::encode::{BadRecord, Encoder, Truncate, UnknownFields};
use crate::record::Record;
use crate::schema::{CreateTable, Settings, Verdict, Watcher, Workspace};
use crate::sql::TableName;

pub struct Evolver {
    settings: Arc<Settings>,
    creates_tables: bool,
    watchers: FxHashMap<TableName, Watcher>,
    space: Workspace,
    /// Tables that the last look did not find, and that a record may create.
    missing: BTreeSet<TableName>,
    /// Those among them for which a record was passed, since it had no rows to delete.
    passed_for: BTreeSet<TableName>,
    /// With more, another partition may hold unread rows that precede a truncate.
    pub has_one_partition: bool,
}

impl Evolver {
    pub fn new(settings: Settings, creates_tables: bool) -> Self {
        Self {
            settings: Arc::new(settings),
            creates_tables,
            watchers: FxHashMap::default(),
            space: Workspace::default(),
            missing: BTreeSet::new(),
            passed_for: BTreeSet::new(),
            has_one_partition: false,
        }
    }

    #[inline]
    pub fn watches_fields(&self) -> bool {
        self.settings.options.unknown_fields == UnknownFields::Add
    }

    /// As [`Slice::add`], unless the table must change first.
    #[inline]
    pub fn add(
        evolver: &mut Option<Self>,
        slice: &mut Slice,
        encoder: &mut Encoder,
        record: &Record,
    ) -> Result<usize, Verdict> {
        match evolver {
            Some(evolver) if evolver.watches_fields() => {
                evolver.watch_and_add(slice, encoder, record)
            }
            _ => slice.add(encoder, record).map_err(Verdict::Bad),
        }
    }

    #[inline(never)]
    fn watch_and_add(
        &mut self,
        slice: &mut Slice,
        encoder: &mut Encoder,
        record: &Record,
    ) -> Result<usize, Verdict> {
        let table = encoder.plan().table();
        let known = self.watchers.get_mut(&table.name);
        let watcher = match known.filter(|it| Arc::ptr_eq(it.table(), table)) {
            Some(watcher) => watcher,
            None => {
                let watcher = Watcher::new(table.clone(), self.settings.clone());
                let entry = self.watchers.entry(table.name.clone());
                entry.insert_entry(watcher).into_mut()
            }
        };
        match watcher.before(record, &mut self.space) {
            Some(verdict) => Err(verdict),
            None => (slice.add(encoder, record)).map_err(|bad| watcher.after(record, bad)),
        }
    }

    pub fn may_create(&self, table: &TableName) -> bool {
        self.missing.contains(table)
    }

    /// For a record whose table is missing. One that needs none is to be passed.
    pub fn needs_table(
        &mut self,
        table: &TableName,
        record: &Record,
    ) -> Result<bool, Box<BadRecord>> {
        let mut settings = Settings::clone(&self.settings);
        let truncate = &mut settings.options.changelog.truncate;
        if *truncate == Truncate::Apply && !self.has_one_partition {
            *truncate = Truncate::Block;
        }
        let is_needed = CreateTable::for_record(table, record, &settings)?.is_some();
        if !is_needed {
            self.passed_for.insert(table.clone());
        }
        Ok(is_needed)
    }

    /// Takes the outcome of a look. Tells whether what was read must be read again, because a
    /// rebuild would not pass a record whose table has rows in the same batch.
    pub fn looked(&mut self, table: &TableName, is_missing: bool) -> bool {
        if is_missing && self.creates_tables {
            self.missing.insert(table.clone());
            return false;
        }
        self.missing.remove(table);
        self.passed_for.remove(table)
    }

    /// The next record for each has its table looked at again.
    pub fn forget_missing(&mut self) -> BTreeSet<TableName> {
        std::mem::take(&mut self.missing)
    }

    pub fn retain(&mut self, has_plan: impl Fn(&TableName) -> bool) {
        self.watchers.retain(|table, _| has_plan(table));
    }
}
