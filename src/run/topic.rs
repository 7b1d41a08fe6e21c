//! One topic's lane, and what is known of its table.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::jobs::Job;
use super::stops::explain_target_error;
use super::truncate::Truncate;
use crate::batch::{Lane, Policy, Stop};
use crate::config::{Config, OnError};
use crate::delivery::{BatchId, Metadata, Moment, Range};
use crate::observe::Blocked;
use crate::sink::TargetError;
use crate::table::TableName;
use crate::target::Target;

/// How often a table that blocks something is looked at, in case it was cured.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(5);

pub struct Topic {
    pub lane: Lane,
    /// At most one look runs at a time, with the batch that waits for it.
    pub looking: Option<(Job, Option<Waiting>)>,
    /// Nothing is read while the table cannot be written.
    pub paused: bool,
    /// The last look at the table failed.
    pub look_error: Option<TargetError>,
    /// The last batch could not be prepared, though the look succeeded.
    pub batch_error: Option<TargetError>,
    /// Why the last insert or rebuild failed, until a batch is stored.
    pub setback: Option<String>,
    /// Inserts refused in a row.
    pub refusals: u32,
    /// The plan was still the table's at this moment.
    pub verified: Moment,
    /// Since when its records have stood in the way of other topics'.
    pub full_since: Option<Moment>,
    /// What the lineage columns showed of a batch in doubt.
    pub evidence: BTreeMap<(BatchId, TableName), String>,
    pub truncate: Option<Truncate>,
    failures: u32,
    next_look: Moment,
    intent_room: usize,
}

/// A sealed batch that is not offered yet.
pub struct Waiting {
    pub ranges: Vec<Range>,
    pub records: usize,
    pub bytes: usize,
}

impl Topic {
    pub fn new(config: &Config, name: &str) -> Self {
        let args = &config.args;
        let skipped = args.skip.iter().flat_map(|list| &list.0);
        let policy = Policy {
            dead_letters: (args.on_error == OnError::DeadLetter)
                .then_some((args.dead_letter_max_count, args.dead_letter_max_share)),
            skipped: (skipped.filter(|place| *place.partition.topic == *name))
                .map(|place| (place.partition.index, place.offset))
                .collect(),
        };
        Self {
            lane: Lane::new(config.batch_limits(), policy),
            looking: None,
            paused: true,
            look_error: None,
            batch_error: None,
            setback: None,
            refusals: 0,
            verified: Moment::ZERO,
            full_since: None,
            evidence: BTreeMap::new(),
            truncate: None,
            failures: 0,
            next_look: Moment::ZERO,
            intent_room: 0,
        }
    }

    pub fn waiting(&self) -> Option<&Waiting> {
        self.looking.as_ref()?.1.as_ref()
    }

    pub fn intent_room(&self) -> usize {
        self.intent_room
    }

    /// A record counts as bad only once the table has been looked at since it was read.
    pub fn needs_look(&self, now: Moment) -> bool {
        let mut bad_records = (self.lane.stopped()).filter(|(_, it)| {
            matches!(it.stop, Stop::BadRecord(_) | Stop::TooManyBadRecords { .. })
        });
        match self.paused {
            true => now >= self.next_look,
            false => bad_records.any(|(_, it)| it.since > self.verified || now >= self.next_look),
        }
    }

    /// Gives the records of the waiting batch back to the lane, if they include the partition's.
    pub fn cancel_batch_with(&mut self, partition: i32) {
        if self
            .waiting()
            .is_some_and(|it| it.ranges.iter().any(|it| it.partition == partition))
            && let Some((_, Some(waiting))) = self.looking.take()
        {
            self.lane.take_back(&waiting.ranges, BTreeMap::new());
        }
    }

    /// Says whether the table has changed.
    pub fn looked(
        &mut self,
        target: Target,
        letters: &TableName,
        seen: Moment,
        now: Moment,
    ) -> bool {
        let name = &target.plan.table().name;
        // One view on the dead letters is allowed for.
        self.intent_room =
            Metadata::room_for_ranges(&[(name, target.state.stores.len()), (letters, 2)]);
        (self.paused, self.look_error, self.verified) = (false, None, seen);
        self.next_look = now + WATCH_INTERVAL;
        if self.batch_error.is_none() {
            self.failures = 0;
        }
        if self
            .lane
            .plan()
            .is_some_and(|plan| Arc::ptr_eq(plan, &target.plan))
        {
            return false;
        }
        if self.lane.plan().is_some() {
            tracing::info!("the columns of {name} have changed, and are used from here on");
        }
        for (column, type_name) in target.plan.unsupported_columns() {
            tracing::warn!(
                "weir cannot fill column {column:?} of {name}, of type {type_name}: it keeps its \
                 default, and a record that has this field is refused"
            );
        }
        if let Some(reason) = &target.state.unrepeatable {
            tracing::warn!("a batch for {name} that a crash interrupts will be in doubt: {reason}");
        }
        self.batch_error = None;
        self.lane.set_plan(target.plan);
        true
    }

    /// Stops reading until a later look succeeds.
    pub fn pause(&mut self, now: Moment) {
        let longest = match &self.look_error {
            Some(TargetError::Sink(_)) | None => LONGEST_BACKOFF,
            Some(_) => WATCH_INTERVAL,
        };
        self.next_look = now + longest.min(FIRST_BACKOFF * (1 << self.failures.min(16)));
        self.failures = self.failures.saturating_add(1);
        self.paused = true;
    }

    fn error(&self) -> Option<&TargetError> {
        self.look_error.as_ref().or(self.batch_error.as_ref())
    }

    /// What blocks all its partitions.
    pub fn blocked(&self) -> Option<Blocked> {
        explain_target_error(self.error()?)
    }

    pub fn retrying(&self) -> Option<String> {
        let passing = self
            .error()
            .filter(|error| explain_target_error(error).is_none());
        passing
            .map(ToString::to_string)
            .or_else(|| self.setback.clone())
    }
}
