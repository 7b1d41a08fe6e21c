//! Where reading stands in one partition.

use std::sync::Arc;

use super::{Rejection, Slice};
use crate::delivery::Moment;
use crate::kafka::BEGINNING;
use crate::process::dedup::Deduplicator;
use crate::record::{OwnedRecord, Record};
use crate::schema::Alteration;
use crate::sql::TableName;

/// Why a partition is not read past its next offset.
#[derive(Clone, Debug)]
pub enum Stop {
    BadRecord(Rejection),
    TooManyBadRecords {
        last: Rejection,
        bad: usize,
        records: usize,
    },
    /// The record's table cannot be written, or must be altered first.
    NoTable,
    /// Its window of identities cannot grow.
    WindowsFull,
    /// Kafka does not have the next offset.
    OutOfRange,
    /// It may pass, so reading starts again after a while.
    FetchError(String),
}

#[derive(Clone, Debug)]
pub struct Stopped {
    pub stop: Stop,
    pub offset: i64,
    pub since: Moment,
    /// The record, if it has a table, a change to which may end the stop.
    pub waiter: Option<Arc<Waiter>>,
}

/// A record that waits for its table to be looked at.
#[derive(Debug)]
pub struct Waiter {
    pub table: TableName,
    pub record: OwnedRecord,
    /// What the look is to run for it.
    pub alteration: Option<Arc<Alteration>>,
}

impl Waiter {
    pub(super) fn new(table: TableName, record: &Record) -> Arc<Self> {
        Arc::new(Self {
            table,
            record: OwnedRecord::from(record),
            alteration: None,
        })
    }

    pub(super) fn for_alteration(alteration: Arc<Alteration>, record: &Record) -> Arc<Self> {
        Arc::new(Self {
            table: alteration.table.name.clone(),
            record: OwnedRecord::from(record),
            alteration: Some(alteration),
        })
    }
}

pub(super) struct Cursor {
    /// Its end is the next offset to read.
    pub slice: Slice,
    /// When the slice stopped being empty.
    pub opened: Option<Moment>,
    pub stop: Option<Stopped>,
    /// Nothing from here on is read until the records before it are sealed.
    pub fence: Option<i64>,
    /// Nothing from here on is ever read.
    pub last: Option<i64>,
    pub fetch: Fetch,
    /// It had nothing to read, and is left out of the fetches until then.
    pub rests_until: Moment,
    /// If resent events are dropped. It outlasts restarts.
    pub sieve: Option<Box<Deduplicator>>,
    /// Until this ends, what is read lies before the slice and goes only to the sieve.
    pub warm_up: Option<WarmUp>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WarmUp {
    FromWindow,
    /// Retention has passed the window's start.
    FromBeginning,
}

/// What the reader has been told about the partition.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fetch {
    Off,
    On,
    /// It is fetching, but not from the next offset.
    Astray,
}

impl Cursor {
    pub fn new(partition: i32, offset: i64, last: Option<i64>) -> Self {
        Self {
            slice: Slice::new(partition, offset),
            opened: None,
            stop: None,
            fence: None,
            last,
            fetch: Fetch::Astray,
            rests_until: Moment::ZERO,
            sieve: None,
            warm_up: None,
        }
    }

    pub fn next(&self) -> i64 {
        self.slice.range.end
    }

    pub fn limit(&self) -> i64 {
        self.fence
            .into_iter()
            .chain(self.last)
            .min()
            .unwrap_or(i64::MAX)
    }

    pub fn wants_records(&self) -> bool {
        self.stop.is_none() && self.next() < self.limit()
    }

    /// Drops what was read, and reads from `offset`.
    pub fn restart(&mut self, offset: i64) {
        *self = Self {
            fence: self.fence.filter(|fence| *fence > offset),
            sieve: self.sieve.take(),
            warm_up: self.warm_up,
            ..Self::new(self.slice.range.partition, offset, self.last)
        };
    }

    /// Hands over what was read, and goes on after it.
    pub fn take_slice(&mut self) -> Slice {
        let next = Slice::new(self.slice.range.partition, self.next());
        self.opened = None;
        self.fence = self.fence.filter(|fence| *fence > next.range.start);
        std::mem::replace(&mut self.slice, next)
    }

    pub fn stop(&mut self, stop: Stop, waiter: Option<Arc<Waiter>>, now: Moment) {
        self.stop = Some(Stopped {
            stop,
            offset: self.next(),
            since: now,
            waiter,
        });
        self.fetch = Fetch::Astray;
    }

    /// What to tell the reader, if anything: an offset to read from, or `None` to stop.
    pub fn take_seek(&mut self, lane_is_open: bool) -> Option<Option<i64>> {
        let wanted = if lane_is_open && self.wants_records() {
            Fetch::On
        } else {
            Fetch::Off
        };
        let changed = std::mem::replace(&mut self.fetch, wanted) != wanted;
        let offset = match (self.warm_up, &self.sieve) {
            (Some(WarmUp::FromBeginning), _) => BEGINNING,
            (Some(WarmUp::FromWindow), Some(sieve)) => sieve.next(),
            _ => self.next(),
        };
        changed.then(|| (wanted == Fetch::On).then_some(offset))
    }
}
