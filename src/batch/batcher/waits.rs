//! Records that wait for a row to be stored, by another partition or by an operator.

use std::time::Duration;

use super::Batcher;
use crate::batch::cursor::Cursor;
use crate::batch::{Rejection, Stop};
use crate::delivery::{Moment, Range};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(3);
/// One partition is often a little ahead of another, which is no reason to page anyone.
const PATIENCE: Duration = Duration::from_secs(15);

pub(super) struct Wait {
    offset: i64,
    rejection: Rejection,
    since: Moment,
    retry_at: Option<Moment>,
    /// A batch was stored since the record was last tried.
    has_news: bool,
}

impl Batcher {
    /// Reads each such record again after a while, which looks its row up again.
    pub(super) fn retry_waits(&mut self, now: Moment) {
        // A failed try sends its whole batch back, which must be stored before the next one.
        let is_at_rest =
            |it: &Cursor| it.opened.is_none() && (it.stop.is_some() || it.fence.is_none());
        let is_idle = || self.cursors.values().all(is_at_rest);
        let is_idle = !self.waits.is_empty() && is_idle();
        for (partition, cursor) in &mut self.cursors {
            let Some(stopped) = &cursor.stop else {
                continue;
            };
            let (Stop::BadRecord(rejection), offset) = (&stopped.stop, stopped.offset) else {
                continue;
            };
            if !rejection.awaits_row() {
                continue;
            }
            let known = self
                .waits
                .remove(partition)
                .filter(|it| it.offset == offset);
            let mut wait = known.unwrap_or_else(|| Wait {
                offset,
                rejection: rejection.clone(),
                since: now,
                retry_at: None,
                has_news: false,
            });
            let waited = now.saturating_sub(wait.since);
            let delay = waited.clamp(FIRST_RETRY, LAST_RETRY);
            if now >= *wait.retry_at.get_or_insert(now + delay) && (wait.has_news || is_idle) {
                (wait.retry_at, wait.has_news, cursor.stop) = (None, false, None);
                // What was found wrong after it was found without its rows.
                self.violations
                    .retain(|(own, at), _| own != partition || *at < offset);
            }
            self.waits.insert(*partition, wait);
        }
    }

    pub(super) fn end_waits(&mut self, stored: &[Range]) {
        self.waits.retain(|partition, wait| {
            let passes = |range: &Range| range.partition == *partition && range.end > wait.offset;
            !stored.iter().any(passes)
        });
        // The batch may have had the row.
        for wait in self.waits.values_mut() {
            wait.has_news = wait.retry_at.is_some();
        }
    }

    /// Each partition that counts as blocked, with the record's offset. It does while it retries too.
    pub fn lasting_waits(&self, now: Moment) -> impl Iterator<Item = (i32, i64, &Rejection)> {
        let lasts =
            move |wait: &Wait| !wait.rejection.awaits_other_half() || now > wait.since + PATIENCE;
        let waits = self.waits.iter().filter(move |(_, wait)| lasts(wait));
        waits.map(|(partition, wait)| (*partition, wait.offset, &wait.rejection))
    }

    /// Whether a record that waits is about to be tried again, or being tried.
    pub fn is_retrying(&self) -> bool {
        let mut waits = self.waits.iter();
        waits.any(|(partition, wait)| {
            let is_reading = self
                .cursors
                .get(partition)
                .is_some_and(|it| it.stop.is_none());
            is_reading || wait.has_news
        })
    }
}
