//! Which bad records of one topic may become dead letters.

use std::collections::{BTreeMap, BTreeSet};

use super::Rejection;
use crate::record::is_position;

/// Counts start afresh after this many records, or ten times the limit's count if that is more.
const WINDOW: usize = 100_000;

#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// The count and the share of bad records that may not both be exceeded. `None` blocks on
    /// every bad record.
    pub dead_letters: Option<(usize, f64)>,
    /// Partitions and offsets that the operator has named.
    pub skipped: BTreeSet<(i32, i64)>,
}

pub(super) enum Ruling {
    SetAside,
    Block,
    TooMany { bad: usize, records: usize },
}

pub(super) struct Guard {
    policy: Policy,
    records: usize,
    bad: usize,
    /// Per partition, for its history and for itself, the offset below which bad records have been
    /// allowed. Reading them again after a failure must not count them again.
    allowed_below: BTreeMap<(i32, bool), i64>,
}

impl Guard {
    pub fn new(policy: Policy) -> Self {
        Self {
            policy,
            records: 0,
            bad: 0,
            allowed_below: BTreeMap::new(),
        }
    }

    pub fn restart(&mut self) {
        (self.records, self.bad) = (0, 0);
        self.allowed_below.clear();
    }

    /// Counts good records once they are stored, so that none counts twice.
    pub fn count_stored(&mut self, records: usize) {
        self.records += records;
        let count = self.policy.dead_letters.map_or(0, |(count, _)| count);
        if self.records > WINDOW.max(count.saturating_mul(10)) {
            (self.records, self.bad) = (0, 0);
        }
    }

    pub fn skips(&self, partition: i32, offset: i64) -> bool {
        self.policy.skipped.contains(&(partition, offset))
    }

    /// `pending` is the number of good records that are read but not stored yet.
    pub fn rule(
        &mut self,
        partition: i32,
        offset: i64,
        rejection: &Rejection,
        pending: usize,
    ) -> Ruling {
        if self.skips(partition, offset) {
            return Ruling::SetAside;
        }
        // Setting a truncate aside would leave every row before it wrong, not just its own.
        // The insert of a key change may only be early.
        let must_stay = rejection.is_truncate() || rejection.awaits_other_half();
        let Some((count, share)) = self.policy.dead_letters.filter(|_| !must_stay) else {
            return Ruling::Block;
        };
        let log = (partition, is_position(offset));
        let allowed_below = self.allowed_below.entry(log).or_default();
        if offset >= *allowed_below {
            let bad = self.bad + 1;
            let records = self.records + pending + bad;
            if bad > count && bad as f64 > share * records as f64 {
                return Ruling::TooMany { bad, records };
            }
            (self.bad, *allowed_below) = (bad, offset + 1);
        }
        Ruling::SetAside
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowed(guard: &mut Guard, offsets: std::ops::Range<i64>, pending: usize) -> usize {
        let set_aside = |offset: &i64| {
            matches!(
                guard.rule(0, *offset, &Rejection::Skipped, pending),
                Ruling::SetAside
            )
        };
        offsets.take_while(set_aside).count()
    }

    #[test]
    fn both_the_count_and_the_share_must_be_exceeded() {
        let policy = Policy {
            dead_letters: Some((3, 0.1)),
            skipped: [(0, 500)].into(),
        };
        let mut guard = Guard::new(policy);
        assert_eq!(allowed(&mut guard, 0..100, 0), 3);
        assert_eq!(
            allowed(&mut guard, 0..100, 0),
            3,
            "read again, counted once"
        );
        assert_eq!(allowed(&mut guard, 0..100, 90), 10);
        assert_eq!(allowed(&mut guard, 500..600, 0), 1, "the skipped one alone");
        guard.count_stored(WINDOW + 1);
        assert_eq!(
            allowed(&mut guard, 100..200, 0),
            3,
            "a good past buys no allowance"
        );
    }
}
