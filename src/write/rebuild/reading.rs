//! Reading a batch's records again: once to find its tables, if records choose them, and once
//! to encode them.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context as _;

use super::scope::Scope;
use crate::batch::{Rejection, Sealed, Slice, misfit};
use crate::clickhouse::TargetError;
use crate::delivery::Range;
use crate::error::StepError;
use crate::kafka::Reader;
use crate::process::Tables;
use crate::process::dedup::Duplicates;
use crate::process::route::{Destination, Router};
use crate::record::{Partition, Record, RecordId, is_position};
use crate::schema::CreateTable;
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
            let of_kafka = self.ranges.iter().filter(|it| !is_position(it.start));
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
            let mut router = Router::new(scope.route.clone());
            let mut tables =
                BTreeMap::from_iter(scope.remainder.unsettled().map(|it| (it.clone(), true)));
            let mut is_in_files = self.overlap();
            self.visit(|range, record| {
                let needed = |table: &_| tables.get(table).copied().filter(|is_needed| *is_needed);
                if let Ok(Destination::New(table)) = router.aim(record, needed) {
                    match is_letter(range, record) {
                        true if tables.len() < MAX_EXPLAINED => tables.insert(table, false),
                        false if self.duplicates.is_duplicate(record) || is_in_files(record) => {
                            None
                        }
                        false if scope.remainder.wants(&table) => tables.insert(table, true),
                        _ => None,
                    };
                }
                Ok(())
            })?;
            Ok(tables)
        })
        .await
    }

    /// Also says whether retention has passed the start of a range.
    pub async fn encode(self, mut tables: Tables) -> Result<(Sealed, bool), StepError> {
        blocking(move || {
            let blank = |it: &Range| (it.partition, Slice::new(it.partition, it.start));
            let mut slices: BTreeMap<_, _> = self.ranges.iter().map(blank).collect();
            let mut is_in_files = self.overlap();
            let records_gone = self.visit(|range, record| {
                let slice = (slices.entry(range.partition)).or_insert_with(|| blank(range).1);
                match is_letter(range, record) {
                    true => set_aside(&mut tables, slice, record),
                    false if is_in_files(record) => slice.pass(record),
                    false if self.duplicates.is_duplicate(record) => slice.drop_duplicate(record),
                    false => self.add(&mut tables, slice, record)?,
                }
                Ok(())
            })?;
            Ok((Sealed::new(slices.into_values().collect()), records_gone))
        })
        .await
    }

    /// Tells whether the history files have brought a record of the topic.
    fn overlap(&self) -> impl FnMut(&Record) -> bool + use<> {
        let mut overlap = self
            .inputs
            .splits
            .get()
            .and_then(|it| it.overlap_for(&self.topic));
        move |record| overlap.as_mut().is_some_and(|it| it.is_in_files(record))
    }

    fn add(
        &self,
        tables: &mut Tables,
        slice: &mut Slice,
        record: &Record,
    ) -> Result<(), StepError> {
        let misfit = |rejection| StepError::Misfit {
            place: RecordId {
                partition: Partition::new(record.topic, record.partition),
                offset: record.offset,
            },
            rejection,
        };
        match tables.aim(record) {
            Ok(Destination::Known(encoder))
                if self.scope.remainder.wants(&encoder.plan().table().name) =>
            {
                if let Err(bad) = slice.add(encoder, record) {
                    // A batch holds such a truncate only if its table did not exist yet.
                    if bad.truncation().is_some() && self.inputs.config.tables.may_create {
                        slice.pass(record);
                        return Ok(());
                    }
                    let table = &encoder.plan().table().name;
                    return Err(self.scope.blame(table, misfit(Rejection::Misfit(bad))));
                }
            }
            Ok(Destination::New(table))
                if self.scope.remainder.wants(&table) && self.inputs.config.tables.may_create =>
            {
                let settings = self.inputs.config.schema_settings(record.topic);
                if !matches!(CreateTable::for_record(&table, record, &settings), Ok(None)) {
                    return Err(self
                        .scope
                        .blame(&table, TargetError::Missing(table.clone()).into()));
                }
                slice.pass(record);
            }
            // The topic was recreated between the two readings.
            Ok(Destination::New(table)) if self.scope.remainder.wants(&table) => {
                let error = anyhow::anyhow!("a record for {table} has appeared meanwhile");
                return Err(StepError::Reread(error));
            }
            Err(bad) if self.scope.remainder.wants_rows() => {
                return Err(misfit(Rejection::Unroutable(bad)));
            }
            _ => slice.pass(record),
        }
        Ok(())
    }

    /// Says whether retention has passed the start of a range.
    fn visit(
        &self,
        mut visitor: impl FnMut(&Range, &Record) -> Result<(), StepError>,
    ) -> Result<bool, StepError> {
        let config = &self.inputs.config;
        let (of_files, ranges): (Vec<_>, Vec<_>) =
            (self.ranges.iter().cloned()).partition(|it| is_position(it.start));
        for range in &of_files {
            let splits = self
                .inputs
                .splits
                .get()
                .context("its history load is not known");
            let (splits, positions) = (splits.map_err(StepError::Reread)?, range.start..range.end);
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

fn is_letter(range: &Range, record: &Record) -> bool {
    range.dead_letters.binary_search(&record.offset).is_ok()
}

fn set_aside(tables: &mut Tables, slice: &mut Slice, record: &Record) {
    let (error, table) = match tables.aim(record) {
        Ok(Destination::Known(encoder)) => (
            misfit(encoder, record).map(|bad| bad.to_string()),
            Some(encoder.plan().table().name.clone()),
        ),
        Ok(Destination::New(table)) => (None, Some(table)),
        Ok(Destination::Passed(_)) => (None, None),
        Err(bad) => (Some(bad.to_string()), None),
    };
    let table = table.unwrap_or_else(|| tables.route().name());
    let error = error.unwrap_or_else(|| {
        format!("it was skipped, had no identity, broke a constraint of {table}, or did not fit it at the time")
    });
    slice.set_aside(record, error, &table);
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, StepError> + Send + 'static,
) -> Result<T, StepError> {
    let ended = tokio::task::spawn_blocking(work).await;
    ended.map_err(|error| StepError::Reread(error.into()))?
}
