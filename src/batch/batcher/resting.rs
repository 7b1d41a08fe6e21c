//! Leaving quiet partitions out of the fetches of a backlog.
//!
//! Each fetch names every partition that is being read, and the broker looks at each. A backlog
//! takes a hundred fetches a second, so quiet partitions can cost more than the records do.

use std::time::Duration;

use super::{BACKLOG_ROWS, BACKLOG_SILENCE, Batcher};
use crate::batch::cursor::Cursor;
use crate::delivery::Moment;

/// A rest that nothing renews ends by itself, so a survey that hangs holds up no record for long.
const MAX_REST: Duration = Duration::from_secs(2);

impl Batcher {
    /// Whether records are arriving, and many more wait. `end_of` is as for [`due`](Self::due).
    pub fn has_backlog(&self, end_of: impl Fn(i32) -> Option<i64>, now: Moment) -> bool {
        let reading = self.cursors.iter().filter(|(_, it)| it.wants_records());
        let lag = |(index, it): (&i32, &Cursor)| {
            let lag = end_of(*index)?.min(it.limit()).saturating_sub(it.next());
            // A place in a history file lies far beyond every end.
            Some(lag.clamp(0, BACKLOG_ROWS as i64) as usize)
        };
        now < self.last_record + BACKLOG_SILENCE
            && reading.filter_map(lag).sum::<usize>() >= BACKLOG_ROWS
    }

    /// Rests each partition that is read up to its `quiet_end`, and wakes the others.
    pub fn rest(&mut self, quiet_end: impl Fn(i32) -> Option<i64>, now: Moment) {
        for (index, cursor) in &mut self.cursors {
            let rests = cursor.warm_up.is_none() && quiet_end(*index) == Some(cursor.next());
            cursor.rests_until = if rests { now + MAX_REST } else { now };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::Limits;
    use super::*;
    use crate::batch::Policy;
    use crate::format::Format;
    use crate::process::route::Routing;
    use crate::process::route::tests::rules;

    #[test]
    fn a_partition_rests_only_at_its_end_and_wakes_at_the_same_offset() {
        let route = Routing::new(rules(Format::Json, "t"))
            .unwrap()
            .route_of("a");
        let limits = Limits {
            rows: 1,
            bytes: 1,
            wait: Duration::ZERO,
        };
        let policy = Policy {
            dead_letters: None,
            skipped: Default::default(),
        };
        let mut batcher = Batcher::new(route, limits, policy);
        let at = Moment::from_secs;
        for (partition, offset) in [(0, 7), (1, 7), (2, 6), (3, 8)] {
            batcher.read(partition, offset, None);
        }
        assert_eq!(batcher.take_seeks(true, at(0)).len(), 4);
        assert!(batcher.has_backlog(|_| Some(100_000), at(0)));
        assert!(!batcher.has_backlog(|_| Some(50_000), at(0)));
        assert!(!batcher.has_backlog(|_| Some(100_000), at(1)));

        batcher.rest(|_| Some(7), at(1));
        assert_eq!(batcher.take_seeks(true, at(1)), [(0, None), (1, None)]);
        batcher.rest(|partition| (partition == 1).then_some(7), at(2));
        assert_eq!(batcher.take_seeks(true, at(2)), [(0, Some(7))]);
        assert_eq!(batcher.take_seeks(true, at(3)), []);
        assert_eq!(batcher.take_seeks(true, at(4)), [(1, Some(7))]);
    }
}
