//! A batcher's part in dropping resent events: filling a partition's window, and asking it.

use super::Batcher;
use crate::batch::cursor::{Cursor, Fetch, WarmUp};
use crate::batch::{Rejection, Stop, misfit};
use crate::delivery::Moment;
use crate::encode::Encoder;
use crate::format::DedupBy;
use crate::kafka::Item;
use crate::process::dedup::{DedupVerdict, Resends};
use crate::record::{Record, is_position};

impl Batcher {
    pub fn with_resends(self, resends: Option<Resends>) -> Self {
        let resends = resends.map(Box::new);
        Self { resends, ..self }
    }

    /// Hands the partition's window to its new cursor, which first reads what that has not seen.
    pub(super) fn pass_sieve_to(&mut self, partition: i32, cursor: &mut Cursor) {
        let start = cursor.next();
        // A window counts offsets, which the lines of files do not have.
        let Some(resends) = self.resends.as_ref().filter(|_| !is_position(start)) else {
            return;
        };
        let known = self.cursors.remove(&partition).and_then(|old| old.sieve);
        let mut sieve = known.unwrap_or_else(|| resends.sieve(start).into());
        sieve.move_to(resends, start);
        cursor.warm_up = (sieve.next() < start).then_some(WarmUp::FromWindow);
        cursor.sieve = Some(sieve);
    }

    /// Takes a message from before the cursor's next offset, only to remember it.
    #[inline(never)]
    pub(super) fn warm_up(&mut self, cursor: &mut Cursor, item: Item, now: Moment) {
        match item {
            Item::Record(record) if record.offset < cursor.next() => {
                cursor.warm_up = Some(WarmUp::FromWindow);
                self.judge(cursor, &record, now);
            }
            // Reading starts afresh at the next offset, which shows whether Kafka still has that.
            Item::Record(_) | Item::End(_) => {
                (cursor.warm_up, cursor.fetch) = (None, Fetch::Astray)
            }
            Item::OutOfRange => {
                (cursor.warm_up, cursor.fetch) = (Some(WarmUp::FromBeginning), Fetch::Astray)
            }
            Item::Error(error) => cursor.stop(Stop::FetchError(error), None, now),
        }
    }

    /// `None` if the cursor has stopped, for want of memory.
    #[inline]
    pub(super) fn judge(
        &mut self,
        cursor: &mut Cursor,
        record: &Record,
        now: Moment,
    ) -> Option<DedupVerdict> {
        let (Some(resends), Some(sieve)) = (&mut self.resends, &mut cursor.sieve) else {
            return Some(DedupVerdict::Keep);
        };
        let verdict = sieve.judge(resends, record).ok();
        if verdict.is_none() {
            cursor.stop(Stop::WindowsFull, None, now);
        }
        verdict
    }
}

/// A record that is wrong in another way too is best explained by that.
#[cold]
pub fn without_identity(by: &DedupBy, encoder: &mut Encoder, record: &Record) -> Rejection {
    match misfit(encoder, record) {
        Some(bad) if !bad.is_truncate() => Rejection::Misfit(bad),
        bad => Rejection::NoIdentity {
            by: by.to_string().into(),
            is_truncate: bad.is_some(),
        },
    }
}
