//! Reading a batch's records again: once to find its tables, if records choose them, and once
//! to encode them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Context as _;

use super::scope::Scope;
use crate::batch::{Sealed, Slice};
use crate::clickhouse::TargetError;
use crate::delivery::Range;
use crate::encode::Plan;
use crate::error::StepError;
use crate::kafka::Reader;
use crate::process::dedup::Duplicates;
use crate::process::route::Destination;
use crate::process::{Evolver, Outcome, Processor, RecordContext, Rejected, Rejection};
use crate::record::{Partition, Record, RecordId};
use crate::sql::TableName;
use crate::write::inputs::Inputs;

/// Beyond this many tables, one that only dead letters were meant for is not asked for the reason.
const MAX_EXPLAINED: usize = 64;

#[derive(Clone)]
pub struct Reading {
    pub inputs: Inputs,
    pub topic: Arc<str>,
    pub ranges: Vec<Range>,
    pub scope: Arc<Scope>,
    pub duplicates: Arc<Duplicates>,
}

impl Reading {
    pub async fn find_duplicates(self) -> Result<Self, StepError> {
        blocking(move || {
            let offsets = |it: &Range| {
                (
                    Partition::new(self.topic.clone(), it.partition),
                    it.start..it.end,
                )
            };
            let of_kafka = self.ranges.iter().filter(|it| !it.is_from_files());
            let ranges = of_kafka.map(offsets).collect();
            let duplicates = Duplicates::read(&self.inputs.config, &self.inputs.kafka, &ranges);
            let duplicates = Arc::new(duplicates.map_err(StepError::Reread)?);
            Ok(Self { duplicates, ..self })
        })
        .await
    }

    /// Each table, with whether its rows are to be built. The others explain dead letters.
    pub async fn find_tables(self) -> Result<BTreeMap<TableName, bool>, StepError> {
        let scope = self.scope.clone();
        if let Some(table) = scope.route.table() {
            return Ok([(table.clone(), scope.remainder.wants(table))].into());
        }
        blocking(move || {
            let mut processor = self.processor();
            let mut tables =
                BTreeMap::from_iter(scope.remainder.unsettled().map(|it| (it.clone(), true)));
            self.visit(|range, record| {
                let needed = |table: &_| tables.get(table).copied().filter(|is_needed| *is_needed);
                let (_, Ok(Destination::New(table))) = processor.route(record, needed) else {
                    return Ok(());
                };
                if is_dead_letter(range, record) {
                    if tables.len() < MAX_EXPLAINED {
                        tables.insert(table, false);
                    }
                } else if !self.duplicates.is_duplicate(record) && scope.remainder.wants(&table) {
                    tables.insert(table, true);
                }
                Ok(())
            })?;
            Ok(tables)
        })
        .await
    }

    /// Encodes the records by these plans. `missing` are the tables that are needed but do not
    /// exist. Also says whether retention has passed the start of a range.
    pub async fn encode(
        self,
        plans: Vec<Arc<Plan>>,
        missing: BTreeSet<TableName>,
    ) -> Result<(Sealed, bool), StepError> {
        blocking(move || {
            // A table whose rows are not wanted still tells what is wrong with its dead letters.
            let (mut processor, mut explainer) = (self.processor(), self.processor());
            for plan in plans {
                if self.scope.remainder.wants(&plan.table().name) {
                    processor.tables.add(plan.clone());
                }
                explainer.tables.add(plan);
            }
            let settings = self.inputs.config.schema_settings(&self.topic);
            processor.tables.evolver = Some(Evolver::for_rebuild(settings, missing));

            let blank = |it: &Range| (it.partition, Slice::new(it.partition, it.start));
            let mut slices: BTreeMap<_, _> = self.ranges.iter().map(blank).collect();
            let records_gone = self.visit(|range, record| {
                let slice = (slices.entry(range.partition)).or_insert_with(|| blank(range).1);
                if is_dead_letter(range, record) {
                    self.set_aside(&mut explainer, slice, record);
                    return Ok(());
                }
                self.add(&mut processor, slice, record)
            })?;
            Ok((Sealed::new(slices.into_values().collect()), records_gone))
        })
        .await
    }

    fn processor(&self) -> Processor {
        let options = &self.inputs.config.encode_options;
        let mut processor = Processor::new(self.scope.route.clone(), options);
        let splits = self.inputs.splits.get();
        processor.overlap = splits.and_then(|splits| splits.overlap_for(&self.topic));
        processor
    }

    fn add(
        &self,
        processor: &mut Processor,
        slice: &mut Slice,
        record: &Record,
    ) -> Result<(), StepError> {
        let (scope, may_create) = (&self.scope, self.inputs.config.tables.may_create);
        let context = RecordContext {
            is_duplicate: self.duplicates.is_duplicate(record),
            ..RecordContext::default()
        };
        let (table, rejection) = match slice.add(processor, record, context) {
            Outcome::Rows(_) | Outcome::Passed(_) | Outcome::Duplicate => return Ok(()),
            Outcome::NeedsAlter(_) | Outcome::NeedsMemory => {
                unreachable!("a rebuild watches no fields and has no dedup window")
            }
            // A batch holds a truncate only if its table did not exist yet.
            Outcome::Truncate { .. } if may_create => {
                slice.pass(record);
                return Ok(());
            }
            Outcome::Truncate { table, .. } => {
                (Some(table), Some(Rejection::unapplied_truncate(record)))
            }
            Outcome::NeedsTable(table) => (Some(table), None),
            Outcome::Rejected(rejected) => (rejected.table, Some(rejected.rejection)),
        };
        let misfit = |rejection| StepError::Misfit {
            place: RecordId {
                partition: Partition::new(record.topic, record.partition),
                offset: record.offset,
            },
            rejection,
        };
        match (table, rejection) {
            (None, Some(rejection)) if scope.remainder.wants_rows() => Err(misfit(rejection)),
            (Some(table), Some(rejection)) if processor.tables.plan(&table).is_some() => {
                Err(scope.blame(&table, misfit(rejection)))
            }
            (Some(table), _) if scope.remainder.wants(&table) => Err(if may_create {
                scope.blame(&table, TargetError::Missing(table.clone()).into())
            } else {
                // The topic was recreated between the two readings.
                StepError::Reread(anyhow::anyhow!(
                    "a record for {table} has appeared meanwhile"
                ))
            }),
            _ => {
                slice.pass(record);
                Ok(())
            }
        }
    }

    fn set_aside(&self, explainer: &mut Processor, slice: &mut Slice, record: &Record) {
        let Rejected { rejection, table } = explainer.explain(record);
        let table = table.unwrap_or_else(|| self.scope.route.name());
        let error = match rejection {
            Rejection::Skipped => format!(
                "it was skipped, had no identity, broke a constraint of {table}, or did not fit it at the time"
            ),
            other => other.to_string(),
        };
        slice.set_aside(record, error, &table);
    }

    /// Says whether retention has passed the start of a range.
    fn visit(
        &self,
        mut visitor: impl FnMut(&Range, &Record) -> Result<(), StepError>,
    ) -> Result<bool, StepError> {
        let config = &self.inputs.config;
        let (of_files, ranges): (Vec<_>, Vec<_>) =
            (self.ranges.iter().cloned()).partition(|it| it.file_positions().is_some());
        for range in &of_files {
            let splits = self
                .inputs
                .splits
                .get()
                .context("its history load is not known");
            let positions = range
                .file_positions()
                .expect("the ranges were just sorted by this");
            let splits = splits.map_err(StepError::Reread)?;
            splits.read_range(range.partition, positions, |record| visitor(range, record))?;
        }
        if ranges.is_empty() {
            return Ok(false);
        }
        let partition = |it: &Range| Partition::new(self.topic.clone(), it.partition);
        let partitions: Vec<_> = ranges.iter().map(partition).collect();
        let beginnings = self.inputs.kafka.beginnings(&partitions);
        let beginnings = beginnings.map_err(StepError::Reread)?;
        let (mut records_gone, mut wanted) = (false, BTreeMap::new());
        for (partition, range) in partitions.into_iter().zip(&ranges) {
            let start = (range.start).max(beginnings.get(&partition).copied().unwrap_or(0));
            records_gone |= start > range.start;
            wanted.insert(partition, start..range.end);
        }
        let by_index: BTreeMap<_, _> = ranges.iter().map(|it| (it.partition, it)).collect();
        let memory = config.memory.reader / 4;
        let mut reader = Reader::new(&config.kafka, memory).map_err(StepError::Reread)?;
        let outcome = reader.read_ranges(&wanted, |record| {
            let range = by_index.get(&record.partition).context("a stray record")?;
            Ok(visitor(range, record)?)
        });
        outcome.map_err(|error| error.downcast().unwrap_or_else(StepError::Reread))?;
        Ok(records_gone)
    }
}

fn is_dead_letter(range: &Range, record: &Record) -> bool {
    range.dead_letters.binary_search(&record.offset).is_ok()
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, StepError> + Send + 'static,
) -> Result<T, StepError> {
    let ended = tokio::task::spawn_blocking(work).await;
    ended.map_err(|error| StepError::Reread(error.into()))?
}
