//! One topic before its batches are offered: its batcher, the inspection of its tables, and the
//! records at which its partitions have stopped.

mod fetch_errors;
mod intent_room;
mod schedule;
#[cfg(test)]
mod tests;
mod truncate;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use self::fetch_errors::FetchErrors;
use self::intent_room::IntentRoom;
use self::schedule::InspectionSchedule;
use self::truncate::{PendingTruncate, TruncateTask};
use super::offsets::{Gap, OffsetsSnapshot};
use crate::backfill::Splits;
use crate::batch::{Batcher, Sealed, Stop};
use crate::clickhouse::{ClickHouseError, TargetError};
use crate::config::Config;
use crate::delivery::{Intent, Moment, Range};
use crate::encode::Plan;
use crate::error::StepError;
use crate::format::Passed;
use crate::observe::{BlockSource, Blocked, Blocks, Metrics, Reason, messages};
use crate::position::Position;
use crate::process::Evolver;
use crate::process::dedup::DedupMemory;
use crate::record::{Partition, RecordId};
use crate::sql::TableName;
use crate::task::Task;
use crate::write::{BatchContents, InspectRequest, Inspected, Prepared, Refusals, Targets};

/// How long a full batcher may hold up the reader's queue, which all topics share.
const QUEUE_TIMEOUT: Duration = Duration::from_millis(500);

pub type InspectionResult = Result<Inspected, ClickHouseError>;

pub struct Topic {
    name: Arc<str>,
    config: Arc<Config>,
    metrics: Arc<Metrics>,
    batcher: Batcher,
    /// At most one inspection runs at a time.
    inspection: Option<RunningInspection>,
    schedule: InspectionSchedule,
    /// A table of the last inspection. While the topic is paused, it shows when the server is back.
    last_table: Option<TableName>,
    /// The error that passes by itself, for which the topic is paused.
    retrying: Option<String>,
    intent_room: IntentRoom,
    truncate: PendingTruncate,
    fetch_errors: FetchErrors,
    /// Since when its records have stood in the way of other topics'.
    full_since: Option<Moment>,
    has_dropped_tombstones: bool,
}

struct RunningInspection {
    task: Task<InspectionResult>,
    /// It covers the tables of all records that had stopped by then.
    started_at: Moment,
    /// The sealed batch that is offered if its tables are unchanged.
    batch: Option<(Vec<Range>, BatchContents)>,
}

/// What an inspection means for the rest of the pipeline.
#[derive(Default)]
pub struct InspectionOutcome {
    pub tables: Vec<TableName>,
    pub ready: Option<(Intent, BatchContents)>,
    /// An error that passes by itself, if it differs from the last one.
    pub new_retry: Option<String>,
}

/// A stretch of a partition that is committed with no rows.
pub struct Jump {
    pub range: Range,
    pub records: usize,
}

impl Topic {
    pub fn new(
        name: Arc<str>,
        config: Arc<Config>,
        metrics: Arc<Metrics>,
        dedup_memory: &Arc<DedupMemory>,
    ) -> Self {
        let (route, policy) = (config.route_of(&name), config.bad_records.policy_for(&name));
        let evolver = (config.evolves_tables(&name))
            .then(|| Evolver::new(config.schema_settings(&name), config.tables.may_create));
        let batcher = Batcher::new(route, &config.encode_options, config.batch_limits, policy)
            .with_dedup(config.dedup_of(&name), dedup_memory)
            .with_evolver(evolver);
        Self {
            intent_room: IntentRoom::new(batcher.route(), config.dead_letter_table_of(&name)),
            name,
            config,
            metrics,
            batcher,
            inspection: None,
            schedule: InspectionSchedule::default(),
            last_table: None,
            retrying: None,
            truncate: PendingTruncate::default(),
            fetch_errors: FetchErrors::default(),
            full_since: None,
            has_dropped_tombstones: false,
        }
    }

    pub fn batcher(&self) -> &Batcher {
        &self.batcher
    }

    pub fn batcher_mut(&mut self) -> &mut Batcher {
        &mut self.batcher
    }

    /// Nothing is read while the topic is paused.
    pub fn is_paused(&self) -> bool {
        self.schedule.is_paused()
    }

    pub fn is_inspecting(&self) -> bool {
        self.inspection.is_some()
    }

    /// The sealed batch that waits for the running inspection.
    pub fn waiting_batch(&self) -> Option<&BatchContents> {
        Some(&self.inspection.as_ref()?.batch.as_ref()?.1)
    }

    pub fn retrying(&self) -> Option<&String> {
        self.retrying.as_ref()
    }

    /// Reads the partition from `start` up to `limit`, and drops what was read of it before.
    pub fn read(&mut self, index: i32, start: i64, limit: Option<i64>) {
        self.cancel_batch_with(index);
        self.batcher.read(index, start, limit);
    }

    pub fn halt(&mut self, index: i32) {
        self.cancel_batch_with(index);
        self.batcher.halt(index);
    }

    /// Call before a partition is read, if the topic follows history files.
    pub fn follow_files(&mut self, splits: &Splits) {
        self.batcher.set_overlap(splits.load.overlap());
        self.intent_room.reserve_bookmark();
    }

    /// Gives the records of the waiting batch back to the batcher, if they include the partition's.
    fn cancel_batch_with(&mut self, index: i32) {
        let includes = |inspection: &mut RunningInspection| {
            let mut ranges = inspection.batch.iter().flat_map(|(ranges, _)| ranges);
            ranges.any(|range| range.partition == index)
        };
        if let Some((ranges, _)) = self.inspection.take_if(includes).and_then(|it| it.batch) {
            self.batcher.take_back(&ranges, BTreeMap::new());
        }
    }

    pub fn seal(&mut self) -> Option<Sealed> {
        self.batcher.seal(self.intent_room.for_ranges())
    }

    /// What the readers must do to follow the batcher. `is_shared` says that other topics' records
    /// come through the same queue.
    pub fn take_seeks(
        &mut self,
        is_shared: bool,
        blocks: &mut Blocks,
        now: Moment,
    ) -> Vec<(Partition, Option<i64>)> {
        let is_full = self.batcher.is_full() || self.batcher.awaits_tables();
        self.full_since = is_full.then(|| self.full_since.unwrap_or(now));
        let is_in_the_way = is_shared && self.full_since.is_some_and(|it| now > it + QUEUE_TIMEOUT);
        let seeks = self
            .batcher
            .take_seeks(!self.is_paused() && !is_in_the_way, now);
        // A partition cannot stop again before its seek, so a block cannot outlive its own stop.
        blocks.end(&self.name, BlockSource::Record, |index, _| {
            !self.batcher.is_stopped(index)
        });
        self.update_retry_blocks(blocks, now);
        let with_partition = |(index, offset)| (self.partition(index), offset);
        seeks.into_iter().map(with_partition).collect()
    }

    fn update_retry_blocks(&mut self, blocks: &mut Blocks, now: Moment) {
        blocks.end(&self.name, BlockSource::Retries, |_, _| true);
        let mut block = |index, blocked| {
            let partition = Partition::new(self.name.clone(), index);
            blocks.set(&partition, BlockSource::Retries, Some(blocked));
        };
        for (index, offset, rejection) in self.batcher.lasting_waits(now) {
            block(
                index,
                messages::bad_record(&self.partition(index), offset, rejection),
            );
        }
        for (index, stopped) in self.batcher.stopped() {
            match &stopped.stop {
                Stop::DedupMemoryFull => {
                    block(
                        index,
                        messages::windows_full(stopped.offset, self.config.memory.dedup),
                    );
                }
                // The backfill reports the errors of its files.
                Stop::FetchError(error) if !Position::from_offset(stopped.offset).is_in_files() => {
                    let errors = &mut self.fetch_errors;
                    if errors.add(index, stopped.offset, error, stopped.since) {
                        let (partition, error) = (self.partition(index), error.escape_debug());
                        tracing::warn!("cannot read {partition}, and will keep trying: {error}");
                    }
                }
                _ => {}
            }
        }
        for (index, error) in self.fetch_errors.lasting(now) {
            block(index, messages::unreadable_partition(error));
        }
    }

    /// A record counts as bad only once its table has been inspected since the record was read.
    pub fn needs_inspection(&self, now: Moment) -> bool {
        let stopped_at = (self.batcher.stopped())
            .filter(|(_, it)| !matches!(it.stop, Stop::OutOfRange | Stop::FetchError(_)))
            .map(|(_, stopped)| stopped.since);
        !self.is_inspecting()
            && self
                .schedule
                .is_due(self.batcher.awaits_tables(), stopped_at.max(), now)
    }

    /// Inspects the tables of the sealed batch and of every record that waits. `spawn` runs it.
    pub fn inspect(
        &mut self,
        sealed: Option<Sealed>,
        offsets: &OffsetsSnapshot,
        now: Moment,
        spawn: impl FnOnce(InspectRequest) -> Task<InspectionResult>,
    ) {
        self.batcher
            .set_has_one_partition(offsets.has_one_partition(&self.name));
        let batcher = &self.batcher;
        let waiters: Vec<_> = batcher.waiters().cloned().collect();
        let names = (waiters.iter().map(|waiter| &waiter.table))
            .chain(batcher.route().table())
            .chain(self.last_table.iter().filter(|_| self.is_paused()));
        let with_plan = |table: &TableName| (table.clone(), batcher.plan(table).cloned());
        let mut tables = BTreeMap::from_iter(names.map(with_plan));
        let of_batch = sealed.iter().flat_map(|sealed| &sealed.tables);
        tables.extend(of_batch.map(|(table, rows)| (table.clone(), Some(rows.plan.clone()))));
        self.last_table = tables.keys().next().cloned();

        let batch = (sealed.as_ref()).map(|it| (it.ranges.clone(), BatchContents::of(it)));
        let task = spawn(InspectRequest {
            topic: self.name.clone(),
            tables,
            waiters,
            sealed,
        });
        self.inspection = Some(RunningInspection {
            task,
            started_at: now,
            batch,
        });
    }

    /// Takes in the running inspection, if that has ended.
    pub fn poll_inspection(
        &mut self,
        blocks: &mut Blocks,
        now: Moment,
    ) -> Option<InspectionOutcome> {
        let result = self.inspection.as_mut()?.task.poll()?;
        let RunningInspection {
            started_at, batch, ..
        } = self.inspection.take()?;
        let (found, prepared) = match result {
            Ok(found) => (Ok((found.targets, found.refusals)), found.prepared),
            Err(error) => (Err(error), None),
        };
        let mut outcome = InspectionOutcome::default();
        let mut failure = None;
        if let Some((ranges, contents)) = batch {
            match self.finish_batch(&ranges, contents, prepared) {
                Ok(ready) => outcome.ready = ready,
                Err(error) => failure = Some((BlockSource::Preparation, StepError::from(error))),
            }
        }
        if outcome.ready.is_some() {
            self.end_preparation_failure(blocks);
        }
        let earlier_retry = self.retrying.clone();
        match found {
            Ok((targets, refusals)) => {
                outcome.tables.extend(targets.keys().cloned());
                self.adopt_tables(&targets, blocks);
                let is_unusable = self.block_on_tables(&targets, &refusals, started_at, blocks);
                self.schedule.succeeded(started_at, is_unusable, now);
                self.retrying
                    .take_if(|_| !self.schedule.has_preparation_failed);
            }
            Err(error) => failure = Some((BlockSource::Inspection, error.into())),
        }

        if let Some((source, error)) = failure {
            let blocked = self.triage(&error);
            self.retrying = blocked.is_none().then(|| error.to_string());
            blocks.set_topic(&self.name, source, blocked);
            self.schedule.has_preparation_failed |= source == BlockSource::Preparation;
            self.schedule.failed(now);
            outcome.new_retry = self
                .retrying
                .clone()
                .filter(|_| self.retrying != earlier_retry);
        }
        if outcome.ready.is_some() {
            outcome
                .tables
                .iter()
                .for_each(|table| self.report_unknown_fields(table));
        }
        Some(outcome)
    }

    /// Gives the batch if it can be offered. Otherwise its records are read again.
    fn finish_batch(
        &mut self,
        ranges: &[Range],
        contents: BatchContents,
        prepared: Option<Result<Prepared, TargetError>>,
    ) -> Result<Option<(Intent, BatchContents)>, TargetError> {
        let (mut rejections, mut too_many_rows, mut result) = (BTreeMap::new(), None, Ok(None));
        match prepared {
            Some(Ok(Prepared::Ready(intent, inserts))) => match self.intent_room.check(&intent) {
                Ok(()) => {
                    return Ok(Some((
                        intent,
                        BatchContents {
                            inserts,
                            ..contents
                        },
                    )));
                }
                Err(error) => result = Err(error),
            },
            Some(Ok(Prepared::Rejected(found))) => rejections = found,
            Some(Ok(Prepared::TooManyRows(rows))) => too_many_rows = Some(rows),
            Some(Err(error)) => result = Err(error),
            None => {}
        }
        self.batcher.take_back(ranges, rejections);
        if let Some(rows) = too_many_rows {
            self.batcher.narrow(rows / 2);
        }
        result
    }

    fn end_preparation_failure(&mut self, blocks: &mut Blocks) {
        self.schedule.has_preparation_failed = false;
        blocks.set_topic(&self.name, BlockSource::Preparation, None);
    }

    /// Gives the batcher the plan of each table that has changed, or none if it cannot be written.
    fn adopt_tables(&mut self, targets: &Targets, blocks: &mut Blocks) {
        for (table, target) in targets {
            (self.batcher).set_missing(table, matches!(target, Err(TargetError::Missing(_))));
            let Ok(target) = target else {
                self.batcher.set_plan(table, None);
                continue;
            };
            self.intent_room
                .make_room_for(table, target.state.stores.len());
            match self.batcher.plan(table) {
                Some(plan) if Arc::ptr_eq(plan, &target.plan) => continue,
                Some(_) => {
                    tracing::info!(
                        "the columns of {table} have changed, and are used from here on"
                    );
                }
                None if self.batcher.needs_plan(table) => {}
                // Its plan was dropped to make room, and no record has asked for it since.
                None => continue,
            }
            warn_of_limits(&target.plan, target.state.unrepeatable.as_ref());
            self.batcher.set_plan(table, Some(target.plan.clone()));
            // The change may be the cure. An announced batch, which offers settings, still waits.
            self.end_preparation_failure(blocks);
            blocks.end(&self.name, BlockSource::Batch, |_, blocked| {
                blocked.reason == Reason::InsertRefused && blocked.settings.is_empty()
            });
        }
    }

    /// Blocks each partition whose record the inspection has confirmed as a reason to stop. Says
    /// whether the whole topic is blocked, because its only table cannot be written.
    fn block_on_tables(
        &self,
        targets: &Targets,
        refusals: &Refusals,
        inspected_at: Moment,
        blocks: &mut Blocks,
    ) -> bool {
        let error_of = |table| targets.get(table)?.as_ref().err();
        let block_for = |error: &TargetError| {
            StepError::from(error.clone())
                .triage()
                .disposition
                .into_block()
        };
        if let Some(error) = targets.values().find_map(|target| target.as_ref().err()) {
            self.triage(&error.clone().into());
        }
        // A topic that may need no table is blocked only by a record that does.
        let may_lack_table = self.config.may_be_side_topic(&self.name);
        let sole_error = (self.batcher.route().table().and_then(error_of))
            .filter(|error| !(may_lack_table && matches!(error, TargetError::Missing(_))));
        blocks.set_topic(
            &self.name,
            BlockSource::Inspection,
            sole_error.and_then(block_for),
        );

        let confirmed = self
            .batcher
            .stopped()
            .filter(|(_, it)| it.since <= inspected_at);
        for (index, stopped) in confirmed {
            let (partition, offset) = (self.partition(index), stopped.offset);
            let blocked = match &stopped.stop {
                Stop::BadRecord(rejection) if !rejection.awaits_row() => {
                    Some(messages::bad_record(&partition, offset, rejection))
                }
                Stop::TooManyBadRecords { last, bad, records } => {
                    Some(messages::too_many_bad_records(offset, last, *bad, *records))
                }
                Stop::NoTable => {
                    let table = stopped.waiter.as_ref().map(|waiter| &waiter.table);
                    let error = table.and_then(|table| error_of(table).or(refusals.get(table)));
                    error.and_then(block_for).map(|blocked| blocked.at(offset))
                }
                _ => continue,
            };
            blocks.set(&partition, BlockSource::Record, blocked);
        }
        sole_error.is_some()
    }

    /// Counts a retry, and gives the block if the error needs an operator.
    fn triage(&self, error: &StepError) -> Option<Blocked> {
        let triage = error.triage();
        self.metrics.count_retries(triage.label, 1);
        triage.disposition.into_block()
    }

    /// Call after an inspection, which tells a field that has no column from one whose column is new.
    fn report_unknown_fields(&mut self, table: &TableName) {
        let seen = self.batcher.take_unknown_fields(table);
        let Some(seen) = seen.filter(|seen| seen.count > 0) else {
            return;
        };
        let (name, counter) = (&*self.name, &self.metrics.unknown_fields);
        counter.with_label_values(&[name]).inc_by(seen.count);
        for field in seen.new_names {
            tracing::warn!(
                "field {field:?} of {name} matches no column of {table}, and is ignored"
            );
        }
    }

    /// Counts the records that gave no row. Says whether the first tombstone has just been dropped
    /// for want of a table to route it to.
    pub fn count_passed_records(&mut self) -> bool {
        let had_dropped = self.has_dropped_tombstones;
        for (kind, count) in self.batcher.take_passed() {
            (self.metrics.passed.with_label_values(&[&*self.name, kind])).inc_by(count);
            self.has_dropped_tombstones |=
                kind == Passed::Tombstone.name() && self.batcher.route().drops_tombstones();
        }
        self.has_dropped_tombstones && !had_dropped
    }

    /// Call with each new snapshot. A partition whose offset Kafka lacks is blocked or read again.
    pub fn check_gaps(&mut self, offsets: &OffsetsSnapshot, blocks: &mut Blocks) {
        for (place, gap) in self.gaps(offsets) {
            let (partition, offset) = (&place.partition, place.offset);
            let blocked = match gap {
                Gap::Closed => {
                    self.batcher.resume(partition.index);
                    None
                }
                Gap::Open { .. } if self.config.accepted_gaps.contains(&place) => None,
                Gap::Open { beginning, end } => {
                    Some(messages::gap(partition, offset, beginning, end))
                }
                Gap::RecreatedTopic { end } => Some(messages::recreated_topic(offset, Some(end))),
            };
            blocks.set(partition, BlockSource::Record, blocked);
        }
    }

    fn gaps(&self, offsets: &OffsetsSnapshot) -> Vec<(RecordId, Gap)> {
        let missed = self
            .batcher
            .stopped()
            .filter(|(_, it)| matches!(it.stop, Stop::OutOfRange));
        let gaps = missed.filter_map(|(index, stopped)| {
            let (partition, offset) = (self.partition(index), stopped.offset);
            let gap = offsets.gap(&partition, offset, stopped.since)?;
            Some((RecordId { partition, offset }, gap))
        });
        gaps.collect()
    }

    /// The jump over a gap that `WEIR_ACCEPT_GAP` names. `stands_at` tells whether all before a
    /// place is committed, and the topic is free for a batch.
    pub fn pass_gap(
        &self,
        offsets: &OffsetsSnapshot,
        stands_at: impl Fn(&RecordId) -> bool,
    ) -> Option<Jump> {
        let is_accepted = |place: &RecordId| self.config.accepted_gaps.contains(place);
        self.gaps(offsets).into_iter().find_map(|(place, gap)| match gap {
            Gap::Open { beginning, .. } if is_accepted(&place) && stands_at(&place) => {
                let RecordId { partition, offset } = place;
                tracing::warn!(
                    "{partition} goes from offset {offset} to {beginning}, as WEIR_ACCEPT_GAP says"
                );
                let range = Range::new(partition.index, offset, beginning);
                Some(Jump { range, records: 0 })
            }
            _ => None,
        })
    }

    /// Applies the truncate at which a partition has stopped, as a batch of its own, and gives the
    /// jump past its record. `spawn` runs the statement for a plan and an SQL condition.
    pub fn poll_truncate(
        &mut self,
        stands_at: impl Fn(&RecordId) -> bool,
        blocks: &mut Blocks,
        now: Moment,
        spawn: impl FnOnce(RecordId, Arc<Plan>, String) -> TruncateTask,
    ) -> Option<Jump> {
        let found = self.batcher.stopped().find_map(|(index, stopped)| {
            let Stop::Truncate(condition) = &stopped.stop else {
                return None;
            };
            let plan = self.batcher.plan(&stopped.waiter.as_ref()?.table)?;
            let (partition, offset) = (Partition::new(self.name.clone(), index), stopped.offset);
            Some((RecordId { partition, offset }, plan, condition))
        });
        self.truncate
            .stand_at(found.as_ref().map(|(place, ..)| place));
        let (place, plan, condition) = found?;
        let start =
            || stands_at(&place).then(|| spawn(place.clone(), plan.clone(), condition.clone()));
        let result = self.truncate.poll(now, start)?;
        let mut blocked = None;
        if let Err(error) = &result {
            blocked = self.triage(error);
            if blocked.is_none() {
                tracing::warn!("the truncate at {place} waits, and weir keeps trying: {error}");
            }
        }
        blocks.set(&place.partition, BlockSource::Record, blocked);
        (result.is_ok() && stands_at(&place)).then(|| {
            tracing::info!("applied the truncate at {place}");
            let range = Range::new(place.partition.index, place.offset, place.offset + 1);
            Jump { range, records: 1 }
        })
    }

    fn partition(&self, index: i32) -> Partition {
        Partition::new(self.name.clone(), index)
    }
}

fn warn_of_limits(plan: &Plan, unrepeatable: Option<&String>) {
    let table = &plan.table().name;
    for (column, type_name) in plan.unsupported_columns() {
        tracing::warn!(
            "weir cannot fill column {column:?} of {table}, of type {type_name}: it keeps its \
             default, and a record that has this field is refused"
        );
    }
    if let Some(reason) = unrepeatable {
        tracing::warn!("a batch for {table} that a crash interrupts will be in doubt: {reason}");
    }
}
