//! How a group agrees on one load, goes through its stages and switches. No IO and no clock.
//!
//! Each partition carries some of the splits, and to [`Delivery`](crate::delivery::Delivery) they
//! are the start of its log. So ownership, intents and tokens cover the files as they do the topic.
//!
//! 1. Only the owner of partition 0 commits a load that no commit names yet. All others wait for
//!    that, so a group has one list of files.
//! 2. Positions only grow, so what any process has once seen committed stays true.
//! 3. A stage is read only when every partition has committed the one before, and the topic
//!    comes after the last.

use std::collections::BTreeMap;

use super::bookmark::{Bookmark, LoadId, Stored};
use crate::delivery::{CommittedOffset, Metadata, Note};
use crate::record::{FIRST_POSITION, is_position};

/// The progress of a partition that has switched.
const LIVE: i64 = i64::MAX;

/// What the protocol needs to know of a load.
#[derive(Clone, Debug)]
pub struct Course {
    pub load: LoadId,
    /// The position after each entry of `WEIR_HISTORY`. There is at least one.
    pub stage_ends: Vec<i64>,
    /// For each partition that the topic had, where it is read from.
    pub starts: Vec<i64>,
    /// For each of them, the offset up to which the load has a say. Empty if it has none.
    pub overlap_ends: Vec<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// If this process owns partition 0.
    Draft,
    Load(LoadId),
}

/// For one topic, whose partitions go by their numbers here.
pub struct Tracker {
    /// Whether a group with no offsets begins with files.
    pub wants_load: bool,
    agreed: Option<LoadId>,
    /// A draft, until it is the agreed one.
    known: Option<Course>,
    reached: BTreeMap<i32, i64>,
}

impl Tracker {
    pub fn new(wants_load: bool) -> Self {
        Self {
            wants_load,
            agreed: None,
            known: None,
            reached: BTreeMap::new(),
        }
    }

    pub fn need(&self) -> Option<Need> {
        match self.agreed {
            Some(load) => self.course().is_none().then_some(Need::Load(load)),
            None => (self.awaits_load() && self.known.is_none()).then_some(Need::Draft),
        }
    }

    /// Says whether it is of use.
    pub fn adopt(&mut self, course: Course) -> bool {
        let is_needed =
            (self.need()).is_some_and(|it| it == Need::Draft || it == Need::Load(course.load));
        if is_needed {
            self.known = Some(course);
        }
        is_needed
    }

    /// That of the group's load.
    pub fn course(&self) -> Option<&Course> {
        self.known
            .as_ref()
            .filter(|it| Some(it.load) == self.agreed)
    }

    /// Whether the group has yet to commit anything, and will begin with files.
    pub fn awaits_load(&self) -> bool {
        self.wants_load && self.reached.is_empty()
    }

    /// Takes in commits, however old and whoever owns them.
    pub fn observe(&mut self, commits: &BTreeMap<i32, Stored>) {
        for (partition, stored) in commits {
            self.agreed = self.agreed.or(stored.bookmark.map(|it| it.load));
            match stored.metadata {
                // It may stand anywhere.
                Metadata::Unreadable(_) => self.advance(*partition, FIRST_POSITION),
                _ => self.advance(*partition, stored.progress()),
            }
        }
    }

    /// Takes in what this process knows to be committed for a partition of its own.
    pub fn observe_own(&mut self, partition: i32, offset: i64) {
        if is_position(offset) {
            self.agreed = self.agreed.or(self.known.as_ref().map(|it| it.load));
        }
        self.advance(partition, offset);
    }

    fn advance(&mut self, partition: i32, offset: i64) {
        let progress = if is_position(offset) { offset } else { LIVE };
        let reached = self.reached.entry(partition).or_insert(progress);
        *reached = progress.max(*reached);
    }

    /// What `Delivery` is to be told of the partitions that it has asked for. One that is left out
    /// starts as if there were no history. If one has no commit, `commits` must cover all.
    pub fn positions(
        &mut self,
        asked: &[i32],
        commits: &BTreeMap<i32, Stored>,
    ) -> BTreeMap<i32, CommittedOffset> {
        self.observe(commits);
        // All wait, or a member would seem to have lost its anchor.
        let is_unknown = matches!(self.need(), Some(Need::Load(_)));
        let position = |partition: &i32| match commits.get(partition) {
            _ if is_unknown => Some(CommittedOffset::Pending),
            Some(stored) => Some(self.position_of(stored)),
            None => self.start_of(*partition),
        };
        let each = asked.iter().filter_map(|it| Some((*it, position(it)?)));
        each.collect()
    }

    fn position_of(&self, stored: &Stored) -> CommittedOffset {
        let is_stray = |it: Bookmark| Some(it.load) != self.agreed;
        CommittedOffset::Set {
            offset: stored.progress(),
            metadata: match stored.bookmark.is_some_and(is_stray) {
                true => Metadata::Unreadable("names another history load than the group's".into()),
                false => stored.metadata.clone(),
            },
        }
    }

    fn start_of(&self, partition: i32) -> Option<CommittedOffset> {
        let start = match self.course() {
            _ if self.has_switched() => return None,
            Some(course) if (partition as usize) < course.starts.len() => FIRST_POSITION,
            // It is newer than the load, and has no splits.
            Some(course) => course.end(),
            None if self.awaits_load() && partition == 0 && self.known.is_some() => FIRST_POSITION,
            None if self.wants_load => return Some(CommittedOffset::Pending),
            None => return None,
        };
        Some(CommittedOffset::Unset { start })
    }

    /// The offset and the metadata that Kafka is to store.
    pub fn commit_for(&self, partition: i32, offset: i64, note: Option<&Note>) -> (i64, String) {
        let note = Metadata::encode(note);
        let marked = |course: &Course, at| {
            let load = course.load;
            Bookmark { load, at }.before(&note)
        };
        let has_a_say = |course: &&Course| {
            (course.overlap_ends.get(partition as usize)).is_some_and(|end| offset < *end)
        };
        match (&self.known, self.course().filter(has_a_say)) {
            (Some(course), _) if is_position(offset) => {
                (course.start_of(partition), marked(course, Some(offset)))
            }
            (_, Some(course)) => (offset, marked(course, None)),
            _ => (offset, note),
        }
    }

    /// How far a partition is known to have come. Past every position, once it has switched.
    pub fn reached(&self, partition: i32) -> i64 {
        let reached = self.reached.get(&partition);
        reached.copied().unwrap_or(FIRST_POSITION)
    }

    fn slowest(&self) -> Option<i64> {
        let partitions = 0..self.course()?.starts.len() as i32;
        partitions.map(|it| self.reached(it)).min()
    }

    /// No line from this position on may be read yet.
    pub fn limit(&self) -> i64 {
        let open = self.course().zip(self.slowest()).map(|(course, slowest)| {
            let mut ends = course.stage_ends.iter().copied();
            ends.find(|end| *end > slowest).unwrap_or(course.end())
        });
        open.unwrap_or(FIRST_POSITION)
    }

    /// Whether every line of the files is stored, so that partitions may switch.
    pub fn is_complete(&self) -> bool {
        let both = self.course().zip(self.slowest());
        both.is_some_and(|(course, slowest)| slowest >= course.end())
    }

    /// Whether any partition reads the topic.
    pub fn has_switched(&self) -> bool {
        self.reached.values().any(|it| *it == LIVE)
    }

    /// Whether every partition of the load reads the topic, or there is no load to wait for.
    pub fn is_over(&self) -> bool {
        match self.agreed {
            Some(_) => self.slowest() == Some(LIVE),
            None => !self.awaits_load(),
        }
    }
}

impl Course {
    pub fn end(&self) -> i64 {
        self.stage_ends.last().copied().unwrap_or(FIRST_POSITION)
    }

    /// A partition that is newer than the load is read whole.
    pub fn start_of(&self, partition: i32) -> i64 {
        self.starts.get(partition as usize).copied().unwrap_or(0)
    }
}
