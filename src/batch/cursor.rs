//! Where reading stands in one partition.

use std::sync::Arc;
use std::time::Duration;

use super::{Slice, Waiter};
use crate::delivery::{Moment, Range};
use crate::kafka::{BEGINNING, Item};
use crate::process::dedup::Deduplicator;
use crate::process::{Outcome, Processor, RecordContext, Rejection};
use crate::record::Record;
use crate::sql::TableName;

const FETCH_RETRY_DELAY: Duration = Duration::from_secs(2);
/// A rest that is not renewed ends by itself, so a metadata request that hangs delays no record.
const MAX_REST: Duration = Duration::from_secs(2);

/// Why a partition is not read past its next offset.
#[derive(Clone, Debug)]
pub enum Stop {
    BadRecord(Rejection),
    TooManyBadRecords {
        last: Rejection,
        bad: usize,
        records: usize,
    },
    /// The record is a truncate. The rows of its table that meet this SQL condition must go first.
    Truncate(String),
    /// The record's table cannot be written, or must be altered first.
    NoTable,
    /// The partition's dedup window cannot grow.
    DedupMemoryFull,
    /// Kafka does not have the next offset.
    OutOfRange,
    /// The error may pass, so reading starts again after a while.
    FetchError(String),
}

#[derive(Clone, Debug)]
pub struct Stopped {
    pub stop: Stop,
    pub offset: i64,
    pub since: Moment,
    /// The record, if it has a table. A change to that table may end the stop.
    pub waiter: Option<Arc<Waiter>>,
}

pub(super) struct Cursor {
    /// Its end is the next offset to read.
    slice: Slice,
    /// When the slice stopped being empty.
    opened: Option<Moment>,
    stopped: Option<Stopped>,
    /// Nothing from here on is read until the records before it are sealed.
    fence: Option<i64>,
    /// Nothing from here on is ever read.
    last: Option<i64>,
    fetch: Fetch,
    /// The partition had nothing to read, and is left out of the fetches until then.
    rests_until: Moment,
    deduplicator: Option<Box<Deduplicator>>,
    /// Until this ends, what is read lies before the slice and only fills the dedup window.
    warm_up: Option<WarmUp>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WarmUp {
    FromWindow,
    /// Retention has passed the start of the dedup window.
    FromBeginning,
}

/// What the reader has been told about the partition.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fetch {
    Off,
    On,
    /// It may be fetching, but not from the next offset.
    NeedsSeek,
}

impl Cursor {
    /// With a deduplicator, it first reads what that has not seen of the dedup window.
    pub fn new(
        partition: i32,
        offset: i64,
        last: Option<i64>,
        mut deduplicator: Option<Box<Deduplicator>>,
    ) -> Self {
        let warm_up = deduplicator.as_mut().and_then(|deduplicator| {
            deduplicator.move_to(offset);
            (deduplicator.next() < offset).then_some(WarmUp::FromWindow)
        });
        Self {
            slice: Slice::new(partition, offset),
            opened: None,
            stopped: None,
            fence: None,
            last,
            fetch: Fetch::NeedsSeek,
            rests_until: Moment::ZERO,
            deduplicator,
            warm_up,
        }
    }

    pub fn into_deduplicator(self) -> Option<Box<Deduplicator>> {
        self.deduplicator
    }

    #[inline]
    pub fn slice(&self) -> &Slice {
        &self.slice
    }

    pub fn slice_mut(&mut self) -> &mut Slice {
        &mut self.slice
    }

    pub fn opened(&self) -> Option<Moment> {
        self.opened
    }

    pub fn stopped(&self) -> Option<&Stopped> {
        self.stopped.as_ref()
    }

    #[inline]
    pub fn next(&self) -> i64 {
        self.slice.range().end
    }

    /// The first offset that may not be read now.
    #[inline]
    pub fn limit(&self) -> i64 {
        let [fence, last] = [self.fence, self.last].map(|limit| limit.unwrap_or(i64::MAX));
        fence.min(last)
    }

    pub fn wants_records(&self) -> bool {
        self.stopped.is_none() && self.next() < self.limit()
    }

    /// Whether the reader's messages follow on from the next offset.
    #[inline]
    pub fn is_fetching(&self) -> bool {
        self.fetch == Fetch::On
    }

    /// Whether it has no records on their way into a batch.
    pub fn is_idle(&self) -> bool {
        self.opened.is_none() && (self.stopped.is_some() || self.fence.is_none())
    }

    /// Takes one of the reader's messages, and gives its record if that is the next to process.
    #[inline]
    pub fn receive<'a>(
        &mut self,
        item: Item<'a>,
        processor: &mut Processor,
        now: Moment,
    ) -> Option<Record<'a>> {
        match item {
            _ if self.warm_up.is_some() => self.warm_up(item, processor, now),
            Item::Record(record) if record.offset < self.next() => {}
            Item::Record(record) if record.offset >= self.limit() => {
                self.slice.extend_to(self.limit());
                self.fetch = Fetch::NeedsSeek;
            }
            Item::Record(record) => return Some(record),
            Item::End(offset) => self.slice.extend_to(offset.min(self.limit())),
            Item::OutOfRange => self.stop(Stop::OutOfRange, None, now),
            Item::Error(error) => self.stop(Stop::FetchError(error), None, now),
        }
        None
    }

    /// Like [`Slice::add`], with the partition's deduplicator.
    #[inline]
    pub fn add(
        &mut self,
        processor: &mut Processor,
        record: &Record,
        context: RecordContext,
    ) -> Outcome {
        let context = RecordContext {
            deduplicator: self.deduplicator.as_deref_mut(),
            ..context
        };
        self.slice.add(processor, record, context)
    }

    /// Notes the time, if the slice has just stopped being empty.
    pub fn note_opened(&mut self, now: Moment) {
        if !self.slice.is_empty() {
            self.opened.get_or_insert(now);
        }
    }

    pub fn stop(&mut self, stop: Stop, waiter: Option<Waiter>, now: Moment) {
        self.stopped = Some(Stopped {
            stop,
            offset: self.next(),
            since: now,
            waiter: waiter.map(Arc::new),
        });
        self.fetch = Fetch::NeedsSeek;
    }

    pub fn resume(&mut self) {
        self.stopped = None;
    }

    pub fn resume_if_waiting_for(&mut self, table: &TableName) {
        self.stopped.take_if(|stopped| {
            let waiter = stopped.waiter.as_ref();
            waiter.is_some_and(|waiter| waiter.table == *table)
        });
    }

    pub fn set_last(&mut self, last: i64) {
        if self.last != Some(last) {
            (self.last, self.fetch) = (Some(last), Fetch::NeedsSeek);
        }
    }

    /// Rests if it has read up to `quiet_end`, and wakes otherwise.
    pub fn rest(&mut self, quiet_end: Option<i64>, now: Moment) {
        let rests = self.warm_up.is_none() && quiet_end == Some(self.next());
        self.rests_until = if rests { now + MAX_REST } else { now };
    }

    /// Drops the open slice, to read it again.
    pub fn reread(&mut self) {
        self.restart(self.slice.range().start);
    }

    /// Reads a sealed range again, unless the cursor has been moved since. With `is_fenced`, the
    /// next slice ends no later than the range.
    pub fn take_back(&mut self, range: &Range, is_fenced: bool) {
        if self.slice.range().start == range.end {
            self.restart(range.start);
            self.fence = self.fence.or(is_fenced.then_some(range.end));
        }
    }

    /// Frees the dedup verdicts of the offsets before `end`, which are stored.
    pub fn note_stored(&mut self, end: i64) {
        if let Some(deduplicator) = &mut self.deduplicator {
            deduplicator.forget_before(end.min(self.slice.range().start));
        }
    }

    /// Hands over what was read, and goes on after it.
    pub fn take_slice(&mut self) -> Slice {
        let next = self.next();
        self.opened = None;
        self.fence = self.fence.filter(|fence| *fence > next);
        let fresh = Slice::new(self.slice.range().partition, next);
        std::mem::replace(&mut self.slice, fresh)
    }

    /// Says what to tell the reader, if anything: an offset to read from, or `None` to pause.
    /// A stop that can pass by itself ends here.
    pub fn take_seek(&mut self, may_read: bool, now: Moment) -> Option<Option<i64>> {
        self.stopped.take_if(|stopped| match stopped.stop {
            Stop::FetchError(_) => now > stopped.since + FETCH_RETRY_DELAY,
            Stop::DedupMemoryFull => self.deduplicator.as_mut().is_some_and(|it| it.has_room()),
            _ => false,
        });
        let reads = may_read && now >= self.rests_until && self.wants_records();
        let wanted = if reads { Fetch::On } else { Fetch::Off };
        let has_changed = std::mem::replace(&mut self.fetch, wanted) != wanted;
        let offset = match (self.warm_up, &self.deduplicator) {
            (Some(WarmUp::FromBeginning), _) => BEGINNING,
            (Some(WarmUp::FromWindow), Some(deduplicator)) => deduplicator.next(),
            _ => self.next(),
        };
        has_changed.then(|| reads.then_some(offset))
    }

    fn restart(&mut self, offset: i64) {
        *self = Self {
            fence: self.fence.filter(|fence| *fence > offset),
            deduplicator: self.deduplicator.take(),
            warm_up: self.warm_up,
            ..Self::new(self.slice.range().partition, offset, self.last, None)
        };
    }

    /// Takes a message from before the next offset, only to fill the dedup window.
    #[inline(never)]
    fn warm_up(&mut self, item: Item, processor: &mut Processor, now: Moment) {
        match item {
            Item::Record(record) if record.offset < self.next() => {
                self.warm_up = Some(WarmUp::FromWindow);
                if let Some(deduplicator) = &mut self.deduplicator
                    && processor.remember(&record, deduplicator).is_err()
                {
                    self.stop(Stop::DedupMemoryFull, None, now);
                }
            }
            // A seek to the next offset shows whether Kafka still has it.
            Item::Record(_) | Item::End(_) => (self.warm_up, self.fetch) = (None, Fetch::NeedsSeek),
            Item::OutOfRange => {
                (self.warm_up, self.fetch) = (Some(WarmUp::FromBeginning), Fetch::NeedsSeek);
            }
            Item::Error(error) => self.stop(Stop::FetchError(error), None, now),
        }
    }
}
