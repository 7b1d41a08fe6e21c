//! The open slices of one topic, and when they become a batch.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::cursor::{Cursor, Fetch};
use super::guard::{Guard, Ruling};
use super::{Policy, Rejection, Sealed, Stop, Stopped, misfit};
use crate::delivery::{Moment, Range};
use crate::encode::{Encoder, Plan, UnknownSeen};
use crate::source::{Item, Record};

/// While a backlog is arriving, a batch below this size outwaits `Limits::wait`, for a while.
const BACKLOG_ROWS: usize = 250_000;
const BACKLOG_PATIENCE: Duration = Duration::from_secs(10);
const BACKLOG_SILENCE: Duration = Duration::from_secs(1);
const FETCH_RETRY: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub rows: usize,
    pub bytes: usize,
    pub wait: Duration,
}

pub struct Lane {
    limits: Limits,
    /// `limits.rows` is below this while a bad row is being searched for.
    most_rows: usize,
    /// The last batch was stored. Two halves in a row mean that the bad row is elsewhere.
    half_was_good: bool,
    encoder: Option<Encoder>,
    cursors: BTreeMap<i32, Cursor>,
    guard: Guard,
    /// Records that the server has found to break a constraint, by partition and offset.
    violations: BTreeMap<(i32, i64), Rejection>,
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

impl Lane {
    pub fn new(limits: Limits, policy: Policy) -> Self {
        Self {
            most_rows: limits.rows,
            half_was_good: false,
            limits,
            encoder: None,
            cursors: BTreeMap::new(),
            guard: Guard::new(policy),
            violations: BTreeMap::new(),
            totals: Totals::default(),
            last_record: Moment::ZERO,
        }
    }

    pub fn plan(&self) -> Option<&Arc<Plan>> {
        self.encoder.as_ref().map(Encoder::plan)
    }

    /// Everything that is not sealed is read again under the new plan, bad records included.
    pub fn set_plan(&mut self, plan: Arc<Plan>) {
        self.encoder = Some(Encoder::new(plan));
        self.violations.clear();
        self.guard.restart();
        self.narrow(self.most_rows);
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
        self.cursors
            .insert(partition, Cursor::new(partition, offset, last));
        self.recount();
    }

    pub fn halt(&mut self, partition: i32) {
        self.cursors.remove(&partition);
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

    /// Tells the lane that a batch of its records is stored.
    pub fn delivered(&mut self, ranges: &[Range], good_records: usize) {
        self.guard.count_stored(good_records);
        if std::mem::replace(&mut self.half_was_good, true) {
            self.limits.rows = self.most_rows.min(self.limits.rows.saturating_mul(2));
        }
        self.violations.retain(|(partition, offset), _| {
            !ranges
                .iter()
                .any(|range| range.partition == *partition && *offset < range.end)
        });
    }

    /// Takes one partition's messages until the lane is full, and says how many it took.
    pub fn accept<'a>(
        &mut self,
        partition: i32,
        items: impl ExactSizeIterator<Item = Item<'a>>,
        now: Moment,
    ) -> usize {
        let offered = items.len();
        let (Some(encoder), Some(cursor)) = (&mut self.encoder, self.cursors.get_mut(&partition))
        else {
            return offered;
        };
        let mut taken = 0;
        for item in items {
            if cursor.fetch != Fetch::On {
                taken = offered;
                break;
            }
            if self.totals.reach(&self.limits) {
                break;
            }
            taken += 1;
            match item {
                Item::Record(record) if record.offset < cursor.next() => {}
                Item::Record(record) if record.offset >= cursor.limit() => {
                    cursor.slice.extend_to(cursor.limit());
                    cursor.fetch = Fetch::Astray;
                }
                Item::Record(record) => {
                    let before = cursor.slice.bytes();
                    let added = match self.violations.get(&(partition, record.offset)) {
                        Some(violation) => Err(violation.clone()),
                        None if self.guard.skips(partition, record.offset) => {
                            Err(misfit(encoder, &record)
                                .map_or(Rejection::Skipped, Rejection::Misfit))
                        }
                        None => cursor
                            .slice
                            .add(encoder, &record)
                            .map_err(Rejection::Misfit),
                    };
                    match added {
                        Ok(rows) => self.totals.rows += rows,
                        Err(rejection) => {
                            let ruling = self.guard.rule(
                                partition,
                                record.offset,
                                &rejection,
                                self.totals.rows,
                            );
                            reject(cursor, &record, rejection, ruling, now);
                            self.totals.crowded |= !cursor.slice.has_room_for_letters();
                        }
                    }
                    self.totals.bytes += cursor.slice.bytes().saturating_sub(before);
                    self.last_record = now;
                }
                Item::End(offset) => cursor.slice.extend_to(offset.min(cursor.limit())),
                Item::OutOfRange => cursor.stop(Stop::OutOfRange, now),
                Item::Error(error) => cursor.stop(Stop::FetchError(error), now),
            }
        }
        if !cursor.slice.is_empty() {
            cursor.opened.get_or_insert(now);
        }
        taken
    }

    /// What the reader must do to match the cursors. Unless `open`, nothing is read.
    pub fn take_seeks(&mut self, open: bool, now: Moment) -> Vec<(i32, Option<i64>)> {
        let open = open && self.encoder.is_some();
        let seeks = self.cursors.iter_mut().filter_map(|(partition, cursor)| {
            if matches!(cursor.stop, Some((Stop::FetchError(_), since)) if now > since + FETCH_RETRY) {
                cursor.stop = None;
            }
            Some((*partition, cursor.take_seek(open)?))
        });
        seeks.collect()
    }

    /// Reads on from the same offset, when the reason for a stop has gone.
    pub fn resume(&mut self, partition: i32) {
        if let Some(cursor) = self.cursors.get_mut(&partition) {
            cursor.stop = None;
        }
    }

    pub fn stopped(&self) -> impl Iterator<Item = (i32, Stopped)> {
        self.cursors.iter().filter_map(|(partition, cursor)| {
            let (stop, since) = cursor.stop.clone()?;
            let offset = cursor.next();
            Some((
                *partition,
                Stopped {
                    stop,
                    offset,
                    since,
                },
            ))
        })
    }

    pub fn is_full(&self) -> bool {
        self.totals.reach(&self.limits)
    }

    pub fn bytes(&self) -> usize {
        self.totals.bytes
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
        let behind =
            |(partition, cursor): (&i32, &Cursor)| end_of(*partition) > Some(cursor.next());
        Some(
            match self.totals.rows < BACKLOG_ROWS && reading.any(behind) {
                true => {
                    (self.last_record + BACKLOG_SILENCE).clamp(on_time, on_time + BACKLOG_PATIENCE)
                }
                false => on_time,
            },
        )
    }

    /// Seals the oldest slices, as many as `room` bytes of an intent can list.
    pub fn seal(&mut self, mut room: usize) -> Option<Sealed> {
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
        (!slices.is_empty()).then(|| Sealed::new(self.plan().cloned(), slices))
    }

    pub fn take_unknown_fields(&mut self) -> Option<UnknownSeen> {
        self.encoder.as_mut().map(Encoder::take_unknown_fields)
    }

    pub fn take_passed(&mut self) -> Vec<(&'static str, u64)> {
        self.encoder
            .as_mut()
            .map_or_else(Vec::new, Encoder::take_passed)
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

#[cold]
fn reject(cursor: &mut Cursor, record: &Record, rejection: Rejection, ruling: Ruling, now: Moment) {
    let stop = match ruling {
        Ruling::SetAside => return cursor.slice.set_aside(record, rejection.to_string()),
        Ruling::Block => Stop::BadRecord(rejection),
        Ruling::TooMany { bad, records } => Stop::TooManyBadRecords {
            last: rejection,
            bad,
            records,
        },
    };
    // The committed offset is to stand exactly at the record, past any marker before it.
    cursor.slice.extend_to(record.offset);
    cursor.stop(stop, now);
}
