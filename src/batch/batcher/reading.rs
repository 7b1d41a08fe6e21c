//! Taking the reader's messages into a batcher's slices.

use std::sync::Arc;

use super::{Batcher, without_identity};
use crate::batch::cursor::{Cursor, Fetch};
use crate::batch::policy::Ruling;
use crate::batch::{Rejection, Stop, Waiter, misfit};
use crate::delivery::Moment;
use crate::kafka::Item;
use crate::process::dedup::DedupVerdict;
use crate::process::route::Destination;
use crate::process::{Evolver, Overlap};
use crate::record::Record;
use crate::schema::{self, Alteration};
use crate::sql::TableName;

/// Of the new tables that one look is asked about.
const MAX_AWAITED: usize = 64;

/// Why a record is not in its slice.
enum Obstacle {
    /// With its table, unless its route gives none.
    Rejected(Rejection, Option<TableName>),
    NoPlan(TableName),
    Alter(Arc<Alteration>),
}

impl Batcher {
    /// Takes one partition's messages until the batcher is full or a record needs a table that is
    /// yet to be looked at, and says how many it took.
    pub fn accept<'a>(
        &mut self,
        partition: i32,
        mut items: impl ExactSizeIterator<Item = Item<'a>>,
        now: Moment,
    ) -> usize {
        let offered = items.len();
        let Some(mut cursor) = self.cursors.remove(&partition) else {
            return offered;
        };
        let mut taken = 0;
        while let Some(item) = items.next() {
            if cursor.fetch != Fetch::On {
                taken = offered;
                break;
            }
            if self.totals.reach(&self.limits) || self.awaits_tables() {
                break;
            }
            match item {
                _ if cursor.warm_up.is_some() => self.warm_up(&mut cursor, item, now),
                Item::Record(record) if record.offset < cursor.next() => {}
                Item::Record(record) if record.offset >= cursor.limit() => {
                    cursor.slice.extend_to(cursor.limit());
                    cursor.fetch = Fetch::Astray;
                }
                Item::Record(record) => {
                    let before = cursor.slice.bytes();
                    if let Err(obstacle) = self.add(&mut cursor, &record, now) {
                        self.meet(obstacle, &mut cursor, &record, now);
                    }
                    self.totals.bytes += cursor.slice.bytes().saturating_sub(before);
                    self.last_record = now;
                    if self.awaits_tables() {
                        self.look_ahead(items, cursor.limit());
                        break;
                    }
                }
                Item::End(offset) => cursor.slice.extend_to(offset.min(cursor.limit())),
                Item::OutOfRange => cursor.stop(Stop::OutOfRange, None, now),
                Item::Error(error) => cursor.stop(Stop::FetchError(error), None, now),
            }
            taken += 1;
        }
        if !cursor.slice.is_empty() {
            cursor.opened.get_or_insert(now);
        }
        self.cursors.insert(partition, cursor);
        taken
    }

    /// A record that ends in `Obstacle::NoPlan` comes here again.
    #[inline]
    fn add(&mut self, cursor: &mut Cursor, record: &Record, now: Moment) -> Result<(), Obstacle> {
        let verdict = match self.judge(cursor, record, now) {
            Some(_) if (self.overlap.as_mut()).is_some_and(|it| it.is_in_files(record)) => {
                self.tables.count_passed(Overlap::KIND);
                cursor.slice.pass(record);
                return Ok(());
            }
            Some(DedupVerdict::Duplicate) => {
                cursor.slice.drop_duplicate(record);
                return Ok(());
            }
            Some(verdict) => verdict,
            None => return Ok(()),
        };
        let lacking = self
            .resends
            .as_ref()
            .filter(|_| verdict == DedupVerdict::NoIdentity);
        let is_skipped = self.guard.skips(record.partition, record.offset);
        let encoder = match self.tables.aim(record) {
            Ok(Destination::Known(encoder)) => encoder,
            Ok(Destination::New(table)) if is_skipped => {
                return Err(Obstacle::Rejected(Rejection::Skipped, Some(table)));
            }
            Ok(Destination::New(table)) => return Err(Obstacle::NoPlan(table)),
            Ok(Destination::Passed(_)) if is_skipped => {
                return Err(Obstacle::Rejected(Rejection::Skipped, None));
            }
            Ok(Destination::Passed(kind)) => {
                self.tables.count_passed(kind);
                cursor.slice.pass(record);
                return Ok(());
            }
            Err(bad) => return Err(Obstacle::Rejected(Rejection::Unroutable(bad), None)),
        };
        let rejection = match self.violations.get(&(record.partition, record.offset)) {
            Some(violation) => violation.clone(),
            None if is_skipped => {
                misfit(encoder, record).map_or(Rejection::Skipped, Rejection::Misfit)
            }
            None if let Some(resends) = lacking => {
                without_identity(&resends.dedup.by, encoder, record)
            }
            None => match Evolver::add(&mut self.evolver, &mut cursor.slice, encoder, record) {
                Ok(rows) => {
                    self.totals.rows += rows;
                    return Ok(());
                }
                Err(schema::Verdict::Alter(alteration)) => return Err(Obstacle::Alter(alteration)),
                Err(schema::Verdict::Bad(bad)) => Rejection::Misfit(bad),
            },
        };
        cursor.slice.involve(encoder.plan());
        let table = encoder.plan().table().name.clone();
        Err(Obstacle::Rejected(rejection, Some(table)))
    }

    #[cold]
    fn meet(&mut self, obstacle: Obstacle, cursor: &mut Cursor, record: &Record, now: Moment) {
        let (rejection, table) = match obstacle {
            Obstacle::Rejected(rejection, table) => (rejection, table),
            Obstacle::Alter(alteration) => {
                cursor.slice.extend_to(record.offset);
                let waiter = Waiter::for_alteration(alteration, record);
                return cursor.stop(Stop::NoTable, Some(waiter), now);
            }
            Obstacle::NoPlan(table) => match (self.route().admit(&table), &mut self.evolver) {
                (Err(bad), _) => (Rejection::Unroutable(bad), None),
                (_, Some(evolver)) if evolver.may_create(&table) => {
                    match evolver.needs_table(&table, record) {
                        Ok(true) => return self.await_table(table, record),
                        Ok(false) => return cursor.slice.pass(record),
                        Err(bad) => (Rejection::Misfit(bad), Some(table)),
                    }
                }
                _ if self.refused.contains(&table) => {
                    cursor.slice.extend_to(record.offset);
                    return cursor.stop(Stop::NoTable, Some(Waiter::new(table, record)), now);
                }
                _ => return self.await_table(table, record),
            },
        };
        let pending = self.totals.rows;
        let ruling = (self.guard).rule(record.partition, record.offset, &rejection, pending);
        let stop = match ruling {
            Ruling::SetAside => {
                let target = table.unwrap_or_else(|| self.route().name());
                (cursor.slice).set_aside(record, rejection.to_string(), &target);
                self.totals.crowded |= !cursor.slice.has_room_for_letters();
                return;
            }
            Ruling::Block => Stop::BadRecord(rejection),
            Ruling::TooMany { bad, records } => Stop::TooManyBadRecords {
                last: rejection,
                bad,
                records,
            },
        };
        // The committed offset is to stand exactly at the record, past any marker before it.
        cursor.slice.extend_to(record.offset);
        let waiter = table.map(|table| Waiter::new(table, record));
        cursor.stop(stop, waiter, now);
    }

    fn await_table(&mut self, table: TableName, record: &Record) {
        let waiter = || Waiter::new(table.clone(), record);
        self.awaited.entry(table.clone()).or_insert_with(waiter);
    }

    /// Finds the other new tables among the messages at hand, so that one look serves them all.
    #[cold]
    fn look_ahead<'a>(&mut self, items: impl Iterator<Item = Item<'a>>, limit: i64) {
        for item in items {
            if self.awaited.len() >= MAX_AWAITED {
                return;
            }
            if let Item::Record(record) = item
                && record.offset < limit
                && !self.guard.skips(record.partition, record.offset)
                && let Ok(Destination::New(table)) = self.tables.aim(&record)
                && !self.refused.contains(&table)
                && self.route().admit(&table).is_ok()
            {
                self.await_table(table, &record);
            }
        }
    }
}
