//! The records that wait for a row to be stored, by another partition or by an operator.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::delivery::{Moment, Range};
use crate::process::Rejection;

const MIN_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(3);
/// One partition is often a little ahead of another, which is no reason to page anyone.
const OTHER_HALF_TIMEOUT: Duration = Duration::from_secs(15);

/// Holds at most one wait for each partition. A wait lasts through its retries.
#[derive(Default)]
pub(super) struct RowWaits(BTreeMap<i32, Wait>);

struct Wait {
    offset: i64,
    rejection: Rejection,
    since: Moment,
    retry_at: Option<Moment>,
    /// A batch was stored since the record was last tried, and may have had the row.
    may_have_row: bool,
}

impl RowWaits {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Notes that a partition is stopped at this record, and says whether to try it again now.
    /// `is_idle` tells that no other record is on its way into a batch.
    pub fn should_retry(
        &mut self,
        (partition, offset): (i32, i64),
        rejection: &Rejection,
        is_idle: bool,
        now: Moment,
    ) -> bool {
        if self
            .0
            .get(&partition)
            .is_some_and(|wait| wait.offset != offset)
        {
            self.0.remove(&partition);
        }
        let wait = self.0.entry(partition).or_insert_with(|| Wait {
            offset,
            rejection: rejection.clone(),
            since: now,
            retry_at: None,
            may_have_row: false,
        });
        let waited = now.saturating_sub(wait.since);
        let delay = waited.clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY);
        let is_due = now >= *wait.retry_at.get_or_insert(now + delay);
        // A failed try sends its whole batch back, which must be stored before the next try.
        let retries = is_due && (wait.may_have_row || is_idle);
        if retries {
            (wait.retry_at, wait.may_have_row) = (None, false);
        }
        retries
    }

    pub fn remove(&mut self, partition: i32) {
        self.0.remove(&partition);
    }

    pub fn note_stored(&mut self, stored: &[Range]) {
        self.0.retain(|partition, wait| {
            let passes = |range: &Range| range.partition == *partition && range.end > wait.offset;
            !stored.iter().any(passes)
        });
        for wait in self.0.values_mut() {
            wait.may_have_row = wait.retry_at.is_some();
        }
    }

    /// The waits that count as blocks, each with its partition and offset.
    pub fn lasting(&self, now: Moment) -> impl Iterator<Item = (i32, i64, &Rejection)> {
        let lasts = move |wait: &Wait| {
            !wait.rejection.awaits_other_half() || now > wait.since + OTHER_HALF_TIMEOUT
        };
        let waits = self.0.iter().filter(move |(_, wait)| lasts(wait));
        waits.map(|(partition, wait)| (*partition, wait.offset, &wait.rejection))
    }

    pub fn is_retrying(&self, is_reading: impl Fn(i32) -> bool) -> bool {
        let mut waits = self.0.iter();
        waits.any(|(partition, wait)| wait.may_have_row || is_reading(*partition))
    }
}
