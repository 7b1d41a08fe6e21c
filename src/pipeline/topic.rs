//! One topic's batcher, and what is known of its tables.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::jobs::Job;
use super::ledger::Origin;
use super::truncate::Truncate;
use crate::batch::{Batcher, Sealed, Stop};
use crate::clickhouse::TargetError;
use crate::config::Config;
use crate::delivery::{BatchId, Metadata, Moment, Range};
use crate::error::StepError;
use crate::observe::Blocked;
use crate::process::Evolver;
use crate::process::dedup::DedupMemory;
use crate::sql::TableName;
use crate::write::{InspectRequest, Refusals, Target, Targets};

/// How often a table that blocks something is looked at, in case it was cured.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// One view on the dead letters is allowed for.
const LETTER_STORES: usize = 2;

pub struct Topic {
    pub batcher: Batcher,
    /// At most one look runs at a time, with the batch that waits for it.
    pub looking: Option<(Job, Option<Waiting>)>,
    /// Nothing is read until a look has been answered.
    pub paused: bool,
    /// The last look failed whole.
    pub look_error: Option<TargetError>,
    /// Why each table that has no plan cannot be written.
    table_errors: BTreeMap<TableName, TargetError>,
    unaltered: Refusals,
    /// The topic's one table blocks it even before a record needs that table.
    pub insists_on_table: bool,
    /// A table of the last look, to find out by when the server answers again.
    probe: Option<TableName>,
    /// The last batch could not be prepared, though the look succeeded.
    pub batch_error: Option<TargetError>,
    /// Why the last insert or rebuild failed, until a batch is stored.
    pub setback: Option<String>,
    /// Inserts refused in a row.
    pub refusals: u32,
    /// The tables of all stops up to this moment have been looked at since.
    pub verified: Moment,
    /// Since when its records have stood in the way of other topics'.
    pub full_since: Option<Moment>,
    /// What the lineage columns showed of a batch in doubt.
    pub evidence: BTreeMap<(BatchId, TableName), String>,
    pub truncate: Option<Truncate>,
    pub has_dropped_tombstones: bool,
    /// What a history load takes of each partition's commit metadata.
    pub bookmark_bytes: usize,
    failures: u32,
    next_look: Moment,
    letters: TableName,
    /// The longest name and the most stores that an insert may have.
    widest: (TableName, usize),
}

/// A sealed batch that is not offered yet.
pub struct Waiting {
    pub ranges: Vec<Range>,
    pub records: usize,
    pub duplicates: usize,
    pub bytes: usize,
    pub origin: Origin,
}

impl Topic {
    pub fn new(config: &Config, name: &str, dedup_memory: &Arc<DedupMemory>) -> Self {
        let letters = config.dead_letter_table_of(name);
        let (route, policy) = (config.route_of(name), config.bad_records.policy_for(name));
        let evolver = (config.evolves_tables(name))
            .then(|| Evolver::new(config.schema_settings(name), config.tables.may_create));
        let batcher = Batcher::new(route, &config.encode_options, config.batch_limits, policy)
            .with_dedup(config.dedup_of(name), dedup_memory)
            .with_evolver(evolver);
        Self {
            batcher,
            looking: None,
            paused: true,
            look_error: None,
            table_errors: BTreeMap::new(),
            unaltered: Refusals::new(),
            insists_on_table: !config.may_be_side_topic(name),
            probe: None,
            batch_error: None,
            setback: None,
            refusals: 0,
            verified: Moment::ZERO,
            full_since: None,
            evidence: BTreeMap::new(),
            truncate: None,
            has_dropped_tombstones: false,
            bookmark_bytes: 0,
            failures: 0,
            next_look: Moment::ZERO,
            widest: (letters.clone(), LETTER_STORES),
            letters,
        }
    }

    pub fn waiting(&self) -> Option<&Waiting> {
        self.looking.as_ref()?.1.as_ref()
    }

    pub fn intent_room(&self) -> usize {
        let (name, stores) = (&self.widest.0, self.widest.1);
        let room = Metadata::room_for_ranges(&match self.batcher.route().table() {
            Some(_) => [(name, stores), (&self.letters, LETTER_STORES)],
            None => [(name, 0), (name, stores)],
        });
        room.saturating_sub(self.bookmark_bytes)
    }

    /// A record counts as bad only once its table has been looked at since it was read.
    pub fn needs_look(&self, now: Moment) -> bool {
        let mut stops = (self.batcher.stopped())
            .filter(|(_, it)| !matches!(it.stop, Stop::OutOfRange | Stop::FetchError(_)));
        let is_due = now >= self.next_look;
        match self.paused {
            true => is_due,
            false => {
                self.batcher.awaits_tables()
                    || stops.any(|(_, it)| it.since > self.verified || is_due)
                    || (is_due && self.sole_table_error().is_some())
            }
        }
    }

    /// It covers the tables of the batch, and of every record that waits.
    pub fn next_look(&mut self, topic: Arc<str>, sealed: Option<Sealed>) -> InspectRequest {
        let batcher = &self.batcher;
        let waiters: Vec<_> = batcher.waiters().cloned().collect();
        let names = (waiters.iter().map(|waiter| &waiter.table))
            .chain(batcher.route().table())
            .chain(self.probe.iter().filter(|_| self.paused));
        let mut tables: BTreeMap<_, _> =
            (names.map(|table| (table.clone(), batcher.plan(table).cloned()))).collect();
        let of_batch = sealed.iter().flat_map(|sealed| &sealed.tables);
        tables.extend(of_batch.map(|(table, rows)| (table.clone(), Some(rows.plan.clone()))));
        self.probe = tables.keys().next().cloned();
        InspectRequest {
            topic,
            tables,
            waiters,
            sealed,
        }
    }

    /// Gives the records of the waiting batch back to the batcher, if they include the partition's.
    pub fn cancel_batch_with(&mut self, partition: i32) {
        if self
            .waiting()
            .is_some_and(|it| it.ranges.iter().any(|it| it.partition == partition))
            && let Some((_, Some(waiting))) = self.looking.take()
        {
            self.batcher.take_back(&waiting.ranges, BTreeMap::new());
        }
    }

    /// Says whether a table has changed.
    pub fn looked(
        &mut self,
        targets: Targets,
        refusals: Refusals,
        seen: Moment,
        now: Moment,
    ) -> bool {
        (self.paused, self.look_error, self.verified) = (false, None, seen);
        self.next_look = now + WATCH_INTERVAL;
        if self.batch_error.is_none() {
            self.failures = 0;
        }
        let mut has_changed = false;
        for (table, target) in targets {
            (self.batcher).set_missing(&table, matches!(target, Err(TargetError::Missing(_))));
            match target {
                Ok(target) => {
                    self.make_room_for(&table, target.state.stores.len());
                    self.table_errors.remove(&table);
                    has_changed |= self.adopt(&table, target);
                }
                Err(error) => {
                    self.batcher.set_plan(&table, None);
                    self.table_errors.insert(table, error);
                }
            }
        }
        self.unaltered = refusals;
        has_changed
    }

    fn make_room_for(&mut self, table: &TableName, stores: usize) {
        if self.batcher.route().table().is_some() {
            self.widest = (table.clone(), stores);
        } else if Metadata::size_of(table) > Metadata::size_of(&self.widest.0) {
            self.widest.0 = table.clone();
        }
        self.widest.1 = self.widest.1.max(stores);
    }

    fn adopt(&mut self, name: &TableName, target: Target) -> bool {
        match self.batcher.plan(name) {
            Some(plan) if Arc::ptr_eq(plan, &target.plan) => return false,
            Some(_) => {
                tracing::info!("the columns of {name} have changed, and are used from here on");
            }
            None if self.batcher.needs_plan(name) => {}
            // It was forgotten to make room.
            None => return false,
        }
        for (column, type_name) in target.plan.unsupported_columns() {
            tracing::warn!(
                "weir cannot fill column {column:?} of {name}, of type {type_name}: it keeps its \
                 default, and a record that has this field is refused"
            );
        }
        if let Some(reason) = &target.state.unrepeatable {
            tracing::warn!("a batch for {name} that a crash interrupts will be in doubt: {reason}");
        }
        self.batch_error = None;
        self.batcher.set_plan(name, Some(target.plan));
        true
    }

    /// Stops reading until a later look succeeds.
    pub fn pause(&mut self, now: Moment) {
        self.next_look = now + MAX_BACKOFF.min(FIRST_BACKOFF * (1 << self.failures.min(16)));
        self.failures = self.failures.saturating_add(1);
        self.paused = true;
    }

    fn error(&self) -> Option<&TargetError> {
        self.look_error.as_ref().or(self.batch_error.as_ref())
    }

    fn sole_table_error(&self) -> Option<&TargetError> {
        let error = self.table_errors.get(self.batcher.route().table()?);
        error.filter(|error| self.insists_on_table || !matches!(error, TargetError::Missing(_)))
    }

    /// What blocks all its partitions.
    pub fn blocked(&self) -> Option<Blocked> {
        explain_target_error(self.error().or(self.sole_table_error())?)
    }

    /// What blocks a record for this table.
    pub fn blocked_by(&self, table: &TableName) -> Option<Blocked> {
        explain_target_error(self.table_errors.get(table).or(self.unaltered.get(table))?)
    }

    pub fn retrying(&self) -> Option<String> {
        let passing = self
            .error()
            .filter(|error| explain_target_error(error).is_none());
        passing
            .map(ToString::to_string)
            .or_else(|| self.setback.clone())
    }
}

fn explain_target_error(error: &TargetError) -> Option<Blocked> {
    StepError::from(error.clone())
        .triage()
        .disposition
        .into_block()
}
