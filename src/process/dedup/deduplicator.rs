//! Which records of one partition repeat an earlier event.
//!
//! A record is a duplicate if one of the `window` offsets before it has the same identity, whatever
//! became of that record. So a verdict depends on the log alone, and whoever has shown a sieve the
//! records within [`Resends::reach`] gets the same one: a new owner, a rebuild or an audit.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::window::{DedupMemory, DedupWindow, NoRoom};
use crate::format::{Dedup, DedupBy, Format, Identifier, Identity};
use crate::record::Record;

/// In offsets, for a run of records that share a place in the source's log and for a gap in it.
/// Records beyond it are never dropped. Without a limit, no warm-up could be sure of their count.
pub(super) const MAX_RUN: i64 = if cfg!(test) { 8 } else { 4096 };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DedupVerdict {
    Keep,
    Duplicate,
    NoIdentity,
}

/// What the sieves of one topic share.
pub struct Resends {
    pub dedup: Dedup,
    identifier: Identifier,
    allowance: Arc<DedupMemory>,
}

impl Resends {
    pub fn new(dedup: Dedup, format: Format, allowance: Arc<DedupMemory>) -> Self {
        Self {
            identifier: Identifier::new(dedup.by.clone(), format),
            dedup,
            allowance,
        }
    }

    /// How many offsets before a record its verdict depends on.
    pub fn reach(&self) -> i64 {
        // A run that began earlier has a record in the first of these stretches, and so is seen to
        // be too long by the end of the second.
        let for_runs = match self.dedup.by {
            DedupBy::SourcePosition => 2 * MAX_RUN,
            _ => 0,
        };
        i64::from(self.dedup.window) + for_runs
    }

    fn warm_up_start(&self, start: i64) -> i64 {
        (start - self.reach()).max(0)
    }

    pub fn lacks_identity(&mut self, record: &Record) -> bool {
        self.identifier.identify(record) == Identity::Missing
    }

    /// One that gives verdicts from `start` on.
    pub fn sieve(&self, start: i64) -> Deduplicator {
        Deduplicator {
            window: DedupWindow::new(self.dedup.window, self.allowance.clone()),
            run: Run::default(),
            start,
            next: self.warm_up_start(start),
            verdicts: Verdicts::default(),
        }
    }
}

pub struct Deduplicator {
    window: DedupWindow,
    run: Run,
    start: i64,
    next: i64,
    /// From `start` to `next`, for records that are read again.
    verdicts: Verdicts,
}

/// By offset / 64, a bit for each duplicate and one for each record with no identity.
#[derive(Default)]
pub struct Verdicts(BTreeMap<i64, [u64; 2]>);

impl Verdicts {
    pub fn of(&self, offset: i64) -> DedupVerdict {
        let bit = 1 << (offset & 63);
        match self.0.get(&(offset >> 6)) {
            Some([duplicates, _]) if duplicates & bit != 0 => DedupVerdict::Duplicate,
            Some([_, nameless]) if nameless & bit != 0 => DedupVerdict::NoIdentity,
            _ => DedupVerdict::Keep,
        }
    }

    fn add(&mut self, offset: i64, verdict: DedupVerdict) {
        let index = usize::from(verdict == DedupVerdict::NoIdentity);
        self.0.entry(offset >> 6).or_default()[index] |= 1 << (offset & 63);
    }
}

/// The latest records, if they share a place in the source's log.
#[derive(Default)]
struct Run {
    id: Option<u128>,
    first_offset: i64,
    last_offset: i64,
    counts: FxHashMap<u128, u64>,
}

impl Deduplicator {
    /// Makes it give verdicts from this offset on, with as little warm-up as it can.
    pub fn move_to(&mut self, resends: &Resends, start: i64) {
        if start < self.start || self.next < resends.warm_up_start(start) {
            *self = resends.sieve(start);
        }
        self.forget_before(start);
    }

    /// The first offset that it has not seen.
    pub fn next(&self) -> i64 {
        self.next
    }

    /// Whether the record that found no room would find it now.
    pub fn has_room(&mut self) -> bool {
        self.window.make_room_again().is_ok()
    }

    pub fn into_verdicts(self) -> Verdicts {
        self.verdicts
    }

    /// No record before this offset is asked about again.
    pub fn forget_before(&mut self, offset: i64) {
        self.start = self.start.max(offset);
        self.verdicts.0 = self.verdicts.0.split_off(&(self.start >> 6));
    }

    /// Records must first come in order and with none left out, and may then come again.
    pub fn judge(
        &mut self,
        resends: &mut Resends,
        record: &Record,
    ) -> Result<DedupVerdict, NoRoom> {
        if record.offset < self.next {
            return Ok(self.verdicts.of(record.offset));
        }
        self.window.make_room(record.offset)?;
        self.next = record.offset + 1;
        let identity = resends.identifier.identify(record);
        let id = match identity {
            Identity::Unique(id) => Some(id),
            Identity::Shared { id, run, ends_run } => {
                let count = self.run.count(id, run, record.offset);
                self.run.id.take_if(|_| ends_run);
                count.map(|count| match count {
                    0 => id,
                    _ => xxh3_128_with_seed(&id.to_le_bytes(), count),
                })
            }
            Identity::Exempt | Identity::Missing => None,
        };
        let verdict = match id {
            Some(id) if self.window.see(id) => DedupVerdict::Duplicate,
            None if identity == Identity::Missing => DedupVerdict::NoIdentity,
            _ => return Ok(DedupVerdict::Keep),
        };
        if record.offset >= self.start {
            self.verdicts.add(record.offset, verdict);
        }
        Ok(verdict)
    }
}

impl Run {
    /// How many equal changes came before this one in its run, unless that is too long.
    fn count(&mut self, id: u128, run: u128, offset: i64) -> Option<u64> {
        if self.id != Some(run) || offset - self.last_offset > MAX_RUN {
            (self.id, self.first_offset) = (Some(run), offset);
            self.counts.clear();
            self.counts.shrink_to(16);
        }
        self.last_offset = offset;
        (offset - self.first_offset < MAX_RUN).then(|| {
            let count = self.counts.entry(id).or_default();
            std::mem::replace(count, *count + 1)
        })
    }
}
