//! The open slices of one topic, and when they become a batch.

mod reading;
mod resends;
mod resting;
mod waits;
mod workers;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

pub use self::resends::without_identity;
pub use self::workers::Workers;
use super::cursor::{Cursor, Fetch};
use super::policy::Guard;
use super::{Head, Policy, Rejection, SealReason, Sealed, Sealing, Stop, Stopped, Waiter};
use crate::delivery::{Moment, Range};
use crate::encode::{Plan, UnknownFieldCounts};
use crate::process::dedup::Resends;
use crate::process::route::Route;
use crate::process::{Evolver, Overlap, Tables};
use crate::record::is_position;
use crate::sql::TableName;

/// While a backlog is arriving, a batch below this size outwaits `Limits::wait`, for a while.
const BACKLOG_ROWS: usize = 250_000;
const BACKLOG_TIMEOUT: Duration = Duration::from_secs(10);
const BACKLOG_SILENCE: Duration = Duration::from_secs(1);
const FETCH_RETRY: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub rows: usize,
    pub bytes: usize,
    pub wait: Duration,
}

pub struct Batcher {
    limits: Limits,
    /// `limits.rows` is below this while a bad row is being searched for.
    most_rows: usize,
    /// The last batch was stored. Two halves in a row mean that the bad row is elsewhere.
    half_was_good: bool,
    tables: Tables,
    /// Only if weir may create or alter tables.
    pub evolver: Option<Evolver>,
    /// The first record for each table that has no plan yet. Nothing is taken from the reader
    /// until these have been looked at, so that a new table costs no seek.
    awaited: BTreeMap<TableName, Arc<Waiter>>,
    /// Tables whose last look failed. A record for one stops its partition.
    refused: BTreeSet<TableName>,
    cursors: BTreeMap<i32, Cursor>,
    guard: Guard,
    resends: Option<Box<Resends>>,
    /// Only after a history load that is cut by a time field.
    pub overlap: Option<Box<Overlap>>,
    /// Records that break a constraint or that a lookup cannot complete, by partition and offset.
    violations: BTreeMap<(i32, i64), Rejection>,
    waits: BTreeMap<i32, waits::Wait>,
    totals: Totals,
    last_record: Moment,
}

#[derive(Default)]
struct Totals {
    rows: usize,
    bytes: usize,
    /// A slice holds all the dead letters that an intent can list.
    crowded: bool,
}

impl Totals {
    fn reach(&self, limits: &Limits) -> bool {
        self.rows >= limits.rows || self.bytes >= limits.bytes || self.crowded
    }
}

impl Batcher {
    pub fn new(route: Route, limits: Limits, policy: Policy) -> Self {
        Self {
            most_rows: limits.rows,
            half_was_good: false,
            limits,
            tables: Tables::new(route),
            evolver: None,
            awaited: BTreeMap::new(),
            refused: BTreeSet::new(),
            cursors: BTreeMap::new(),
            guard: Guard::new(policy),
            resends: None,
            overlap: None,
            violations: BTreeMap::new(),
            waits: BTreeMap::new(),
            totals: Totals::default(),
            last_record: Moment::ZERO,
        }
    }

    pub fn route(&self) -> &Route {
        self.tables.route()
    }

    pub fn plan(&self, table: &TableName) -> Option<&Arc<Plan>> {
        self.tables.plan(table)
    }

    /// Takes the outcome of a look: a new plan, or `None` if the table cannot be written. If it
    /// had a plan, all that is not sealed is read again, bad records included.
    pub fn set_plan(&mut self, table: &TableName, plan: Option<Arc<Plan>>) {
        self.awaited.remove(table);
        if self.plan(table).is_some() {
            self.tables.retain(|plan| plan.table().name != *table);
            self.violations.clear();
            self.guard.restart();
            self.narrow(self.most_rows);
        }
        let Some(plan) = plan else {
            self.refused.insert(table.clone());
            return;
        };
        self.refused.remove(table);
        self.tables.add(plan);
        let waits = |it: &mut Stopped| it.waiter.as_ref().is_some_and(|it| it.table == *table);
        for cursor in self.cursors.values_mut() {
            cursor.stop.take_if(waits);
        }
    }

    /// Takes from a look whether the table exists.
    pub fn set_missing(&mut self, table: &TableName, is_missing: bool) {
        if (self.evolver.as_mut()).is_some_and(|it| it.looked(table, is_missing)) {
            self.narrow(self.most_rows);
        }
    }

    /// Whether a record waits for the table, or has been stopped by it, or all records go there.
    pub fn needs_plan(&self, table: &TableName) -> bool {
        self.route().table() == Some(table)
            || self.refused.contains(table)
            || self.waiters().any(|waiter| waiter.table == *table)
    }

    /// Whether records stay in the reader's queue until a look has ended.
    pub fn awaits_tables(&self) -> bool {
        !self.awaited.is_empty()
    }

    /// The records whose tables the next look must cover.
    pub fn waiters(&self) -> impl Iterator<Item = &Arc<Waiter>> {
        let stopped = self.stopped().filter_map(|(_, it)| it.waiter.as_ref());
        stopped.chain(self.awaited.values())
    }

    /// Frees the plans that no open slice and no stop needs. A record for one has it made again.
    pub fn forget_idle_tables(&mut self) {
        let shares = self.cursors.values().flat_map(|it| &it.slice.shares);
        let waited_for = self.waiters().filter_map(|it| self.plan(&it.table));
        let plans = shares.map(|(plan, _)| plan).chain(waited_for);
        let needed: BTreeSet<_> = plans.map(Arc::as_ptr).collect();
        (self.tables).retain(|plan| needed.contains(&Arc::as_ptr(plan)));
        if let Some(evolver) = &mut self.evolver {
            evolver.retain(|table| self.tables.plan(table).is_some());
        }
    }

    /// Reads everything that is not sealed again, into a batch of at most this many rows. The
    /// limit grows back as batches are stored.
    pub fn narrow(&mut self, rows: usize) {
        (self.limits.rows, self.half_was_good) = (rows.clamp(1, self.most_rows), false);
        for cursor in self.cursors.values_mut() {
            cursor.restart(cursor.slice.range.start);
        }
        self.recount();
    }

    /// Reads the partition from `offset` up to `last`, dropping what was read of it before.
    pub fn read(&mut self, partition: i32, offset: i64, last: Option<i64>) {
        // Its last owner may have created a table, and stored rows that a later record deletes.
        for table in self.evolver.iter_mut().flat_map(Evolver::forget_missing) {
            self.refused.remove(&table);
        }
        let mut cursor = Cursor::new(partition, offset, last);
        self.pass_sieve_to(partition, &mut cursor);
        self.cursors.insert(partition, cursor);
        self.recount();
    }

    /// Moves the offset from which nothing is read, and keeps what was read.
    pub fn set_last(&mut self, partition: i32, last: i64) {
        let cursor = self.cursors.get_mut(&partition);
        if let Some(cursor) = cursor.filter(|it| it.last != Some(last)) {
            (cursor.last, cursor.fetch) = (Some(last), Fetch::Astray);
        }
    }

    /// The partitions that are reading history files.
    pub fn in_history(&self) -> Vec<i32> {
        let cursors = self.cursors.iter().filter(|(_, it)| is_position(it.next()));
        cursors.map(|(partition, _)| *partition).collect()
    }

    pub fn halt(&mut self, partition: i32) {
        self.cursors.remove(&partition);
        self.waits.remove(&partition);
        self.recount();
    }

    /// Takes back a sealed batch that was never offered. A partition that has been restarted
    /// since is left alone. With `violations`, the next batch stays within these ranges, which
    /// the server has checked.
    pub fn take_back(&mut self, ranges: &[Range], violations: BTreeMap<(i32, i64), Rejection>) {
        for range in ranges {
            let cursor = self.cursors.get_mut(&range.partition);
            if let Some(cursor) = cursor.filter(|it| it.slice.range.start == range.end) {
                cursor.restart(range.start);
                cursor.fence = cursor
                    .fence
                    .or((!violations.is_empty()).then_some(range.end));
            }
        }
        if !violations.is_empty() {
            self.limits.rows = self.most_rows;
        }
        self.violations.extend(violations);
        self.recount();
    }

    /// Tells the batcher that a batch of its records is stored.
    pub fn delivered(&mut self, ranges: &[Range], good_records: usize) {
        self.guard.count_stored(good_records);
        self.end_waits(ranges);
        if std::mem::replace(&mut self.half_was_good, true) {
            self.limits.rows = self.most_rows.min(self.limits.rows.saturating_mul(2));
        }
        for range in ranges {
            let cursor = self.cursors.get_mut(&range.partition);
            if let Some(Cursor {
                sieve: Some(sieve),
                slice,
                ..
            }) = cursor
            {
                sieve.forget_before(range.end.min(slice.range.start));
            }
        }
        self.violations.retain(|(partition, offset), _| {
            !ranges
                .iter()
                .any(|range| range.partition == *partition && *offset < range.end)
        });
    }

    /// What the reader must do to match the cursors. Unless `open`, nothing is read.
    pub fn take_seeks(&mut self, open: bool, now: Moment) -> Vec<(i32, Option<i64>)> {
        self.retry_waits(now);
        let seeks = self.cursors.iter_mut().filter_map(|(partition, cursor)| {
            let may_retry = |it: &mut Stopped| match it.stop {
                Stop::FetchError(_) => now > it.since + FETCH_RETRY,
                Stop::WindowsFull => cursor.sieve.as_mut().is_some_and(|it| it.has_room()),
                _ => false,
            };
            cursor.stop.take_if(may_retry);
            Some((
                *partition,
                cursor.take_seek(open && now >= cursor.rests_until)?,
            ))
        });
        seeks.collect()
    }

    /// Reads on from the same offset, when the reason for a stop has gone.
    pub fn resume(&mut self, partition: i32) {
        if let Some(cursor) = self.cursors.get_mut(&partition) {
            cursor.stop = None;
        }
    }

    pub fn stopped(&self) -> impl Iterator<Item = (i32, &Stopped)> {
        let cursors = self.cursors.iter();
        cursors.filter_map(|(partition, cursor)| Some((*partition, cursor.stop.as_ref()?)))
    }

    pub fn is_full(&self) -> bool {
        self.totals.reach(&self.limits)
    }

    /// Of the open slices.
    pub fn bytes(&self) -> usize {
        self.totals.bytes
    }

    pub fn plan_bytes(&self) -> usize {
        self.tables.bytes()
    }

    /// When the oldest record that is not sealed was read.
    pub fn opened(&self) -> Option<Moment> {
        self.cursors
            .values()
            .filter_map(|cursor| cursor.opened)
            .min()
    }

    /// When the open slices should be sealed, if no more arrives. `end_of` is where a partition
    /// was last seen to end.
    pub fn due(&self, end_of: impl Fn(i32) -> Option<i64>) -> Option<Moment> {
        let opened = self.opened()?;
        let mut reading = self
            .cursors
            .iter()
            .filter(|(_, it)| it.wants_records())
            .peekable();
        if self.is_full() || reading.peek().is_none() {
            return Some(opened);
        }
        let on_time = opened + self.limits.wait;
        let behind = |(partition, cursor): (&i32, &Cursor)| {
            is_position(cursor.next()) || end_of(*partition) > Some(cursor.next())
        };
        Some(
            match self.totals.rows < BACKLOG_ROWS && reading.any(behind) {
                true => {
                    (self.last_record + BACKLOG_SILENCE).clamp(on_time, on_time + BACKLOG_TIMEOUT)
                }
                false => on_time,
            },
        )
    }

    /// Seals the oldest slices, as many as `room` bytes of an intent can list.
    pub fn seal(&mut self, mut room: usize) -> Option<Sealed> {
        let sealing = self.opened().map(|opened| Sealing {
            reason: self.seal_reason(),
            opened,
        });
        let mut open: Vec<_> = self
            .cursors
            .values_mut()
            .filter(|it| it.opened.is_some())
            .collect();
        open.sort_by_key(|cursor| cursor.opened);
        let mut slices = Vec::new();
        for cursor in open {
            match room.checked_sub(cursor.slice.size_in_intent()) {
                Some(left) => room = left,
                None if slices.is_empty() => room = 0,
                None => continue,
            }
            slices.push(cursor.take_slice());
        }
        self.recount();
        let mut sealed = (!slices.is_empty()).then(|| Sealed::new(slices))?;
        sealed.sealing = sealing;
        Some(sealed)
    }

    fn seal_reason(&self) -> SealReason {
        match &self.totals {
            totals if totals.rows >= self.limits.rows => SealReason::Rows,
            totals if totals.bytes >= self.limits.bytes => SealReason::Bytes,
            totals if totals.crowded => SealReason::DeadLetters,
            _ if self.cursors.values().any(Cursor::wants_records) => SealReason::Wait,
            _ => SealReason::End,
        }
    }

    /// Of the open slices.
    pub fn heads(&self) -> impl Iterator<Item = Head> {
        let slices = self.cursors.values().map(|cursor| &cursor.slice);
        slices.filter(|it| !it.is_empty()).map(|it| it.head())
    }

    pub fn take_unknown_fields(&mut self, table: &TableName) -> Option<UnknownFieldCounts> {
        self.tables.take_unknown_fields(table)
    }

    pub fn take_passed(&mut self) -> Vec<(&'static str, u64)> {
        self.tables.take_passed()
    }

    fn recount(&mut self) {
        let slices = || self.cursors.values().map(|cursor| &cursor.slice);
        self.totals = Totals {
            rows: slices().map(|slice| slice.row_count()).sum(),
            bytes: slices().map(|slice| slice.bytes()).sum(),
            crowded: !slices().all(|slice| slice.has_room_for_letters()),
        };
    }
}
