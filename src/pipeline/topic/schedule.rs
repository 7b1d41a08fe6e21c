//! When a topic's tables are inspected, apart from the inspection that each batch has.

use std::time::Duration;

use crate::backoff::Backoff;
use crate::delivery::Moment;

/// How often a table that blocks something is inspected, in case it was cured.
pub const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const BACKOFF: Backoff = Backoff {
    first: Duration::from_millis(100),
    max: Duration::from_secs(5),
};

/// A new topic is paused until its first inspection.
#[derive(Default)]
pub struct InspectionSchedule {
    /// While this is set, an inspection that succeeds does not shorten the backoff.
    pub has_preparation_failed: bool,
    is_reading: bool,
    /// The start of the last inspection that succeeded.
    inspected_at: Moment,
    /// That inspection found the topic's only table unusable.
    is_unusable: bool,
    next: Moment,
    failures: u32,
}

impl InspectionSchedule {
    pub fn is_paused(&self) -> bool {
        !self.is_reading
    }

    /// `last_stop` is when a partition last stopped at a record, if one stands at such a record.
    pub fn is_due(&self, awaits_tables: bool, last_stop: Option<Moment>, now: Moment) -> bool {
        if self.is_paused() {
            return now >= self.next;
        }
        let is_watched = last_stop.is_some() || self.is_unusable;
        awaits_tables || last_stop > Some(self.inspected_at) || (is_watched && now >= self.next)
    }

    pub fn succeeded(&mut self, started_at: Moment, is_unusable: bool, now: Moment) {
        (self.is_reading, self.is_unusable) = (true, is_unusable);
        (self.inspected_at, self.next) = (started_at, now + WATCH_INTERVAL);
        if !self.has_preparation_failed {
            self.failures = 0;
        }
    }

    /// Pauses the topic until a later inspection succeeds.
    pub fn failed(&mut self, now: Moment) {
        (self.is_reading, self.next) = (false, now + BACKOFF.delay(self.failures));
        self.failures = self.failures.saturating_add(1);
    }
}
