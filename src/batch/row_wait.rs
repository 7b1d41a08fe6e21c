//! A record that waits for a row to be stored, by another partition or by an operator.

use std::time::Duration;

use crate::delivery::Moment;
use crate::process::Rejection;

const MIN_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(3);
/// One partition is often a little ahead of another, which is no reason to page anyone.
const OTHER_HALF_TIMEOUT: Duration = Duration::from_secs(15);

/// A partition has at most one wait, which lasts through its retries.
pub(super) struct RowWait {
    pub offset: i64,
    pub rejection: Rejection,
    /// A batch was stored since the record was last tried, and may have had the row.
    pub may_have_row: bool,
    since: Moment,
    retry_at: Option<Moment>,
}

impl RowWait {
    pub fn new(offset: i64, rejection: Rejection, now: Moment) -> Self {
        Self {
            offset,
            rejection,
            may_have_row: false,
            since: now,
            retry_at: None,
        }
    }

    /// Says whether to try the record again now. `is_idle` tells that no other record is on its
    /// way into a batch.
    pub fn should_retry(&mut self, is_idle: bool, now: Moment) -> bool {
        let waited = now.saturating_sub(self.since);
        let delay = waited.clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY);
        let is_due = now >= *self.retry_at.get_or_insert(now + delay);
        // A failed try sends its whole batch back, which must be stored before the next try.
        let retries = is_due && (self.may_have_row || is_idle);
        if retries {
            (self.retry_at, self.may_have_row) = (None, false);
        }
        retries
    }

    pub fn note_batch_stored(&mut self) {
        self.may_have_row = self.retry_at.is_some();
    }

    /// Whether the partition counts as blocked.
    pub fn is_lasting(&self, now: Moment) -> bool {
        !self.rejection.awaits_other_half() || now > self.since + OTHER_HALF_TIMEOUT
    }
}
