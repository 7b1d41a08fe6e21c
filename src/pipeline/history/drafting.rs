//! From the settings, the files and the topic to a load that is ready to be committed.

use std::collections::BTreeMap;

use super::News;
use super::planner::Planner;
use super::stops::{self, Holdup};
use crate::backfill::files::File;
use crate::backfill::{
    Basis, Destination, Draft, Ends, Listed, Lister, Load, PlanError, Probe, Topic,
    ends_in_snapshot, show_time,
};
use crate::clickhouse::TargetError;
use crate::config::Start;
use crate::error::Diagnosis;
use crate::format::{Format, TimeField};
use crate::kafka::{Reader, is_compacted};
use crate::observe::Blocked;
use crate::record::RecordId;

/// A time that is further ahead is a mistake, and a cut there would pass over the whole topic.
const MAX_AHEAD: jiff::SignedDuration = jiff::SignedDuration::from_hours(24);

/// What is known of one listing, so that a retry does not read the files again.
#[derive(Default)]
pub struct Findings {
    lists: Vec<Vec<File>>,
    files: Vec<Listed>,
    ends: Ends,
}

/// What the table that the topic leads to makes of the order of rows.
#[derive(Default)]
struct Engine {
    minds_order: bool,
    sums: bool,
}

impl Planner {
    pub(super) fn draft(&self, findings: &mut Findings) -> Result<News, Holdup> {
        let (config, metadata) = (&self.context.config, &self.context.metadata);
        if self.was_loaded()? {
            return Ok(News::LoadedBefore);
        }
        if config.start.is_some_and(|it| it != Start::Earliest) {
            let conflict = "WEIR_START can only be earliest with WEIR_HISTORY, which begins at \
                            the files. WEIR_SWITCH_AT says where the topic is read from";
            return Err(Holdup::Setting(conflict.into()));
        }
        let settings = &config.backfill;
        let entries = &settings.entries;
        let split_bytes = settings.split_bytes;
        let engine = self.engine()?;
        let lists = self.lister().list(entries)?;
        let listed_at_ms = jiff::Timestamp::now().as_millisecond();
        let partitions = metadata.partitions(&config.topics);
        let topic_ends = (partitions.and_then(|it| metadata.ends(&it))).map_err(PlanError::from)?;
        if lists != findings.lists {
            let minds_order = engine.minds_order && config.format == Format::Json;
            let files = (self.lister()).describe(entries, &lists, split_bytes, minds_order)?;
            let ends = Ends::default();
            *findings = Findings { lists, files, ends };
        }

        let field = settings.time_field.as_ref();
        let basis = Basis::of(
            &settings.switch_at,
            field,
            &findings.files,
            topic_ends.len(),
        )?;
        match (basis, ends_in_snapshot(&findings.files, config.format)) {
            (Basis::Field(_, None) | Basis::ArchivedOffsets, true) if engine.sums => {
                return Err(PlanError::of_switch(
                    "cannot be auto: a table that keeps sums would count a change again that the \
                     snapshot has. Give the offsets at which the snapshot was taken",
                )
                .into());
            }
            (Basis::Offsets(_) | Basis::Timestamp(_), _) | (Basis::Field(_, Some(_)), true) => {}
            _ => self.find_ends(findings, basis)?,
        }
        let topic = Topic::look(metadata, &topic_ends).map_err(PlanError::from)?;
        let draft = match basis {
            Basis::Offsets(starts) => topic.at_offsets(starts),
            Basis::Timestamp(time_ms) => topic.at_timestamp(time_ms).map_err(PlanError::from)?,
            Basis::ArchivedOffsets => after_archive(&topic, &findings.ends)?,
            Basis::Field(field, stated) => self.cut(&topic, findings, field, stated)?,
        };
        let gaps = self.gaps(&topic, &draft);
        if !gaps.is_empty() {
            return Err(Holdup::Gaps(gaps));
        }
        let details = Load::details(&findings.files, draft.seam, split_bytes, listed_at_ms);
        let details = details.map_err(PlanError::from)?;
        let load = Load::open(&details).map_err(PlanError::from)?;
        self.wait(self.table().keep(&load, &details))?;
        Ok(News::Load(load.into()))
    }

    /// Kafka forgets the offsets of an idle group and of a deleted topic. ClickHouse remembers.
    fn was_loaded(&self) -> Result<bool, TargetError> {
        let routes = [self.context.config.route_of(&self.reading.topic)];
        let has_rows = || self.wait(self.context.writer.check_targets(&routes, true));
        match self.wait(self.table().last_switch())? {
            Some(_) => Ok(has_rows()
                .map_err(|error| {
                    TargetError::Unusable(Diagnosis::without_hint(format!("{error:#}")))
                })?
                .is_some()),
            None => Ok(false),
        }
    }

    fn engine(&self) -> Result<Engine, TargetError> {
        let route = self.context.config.route_of(&self.reading.topic);
        // Which tables the records will name is not known yet.
        let Some(table) = route.table() else {
            return Ok(Engine {
                minds_order: true,
                sums: true,
            });
        };
        match self.wait(self.context.clickhouse.catalog().inspect(table)) {
            Ok(found) => Ok(Engine {
                minds_order: found.has_views || found.table.merges_rows(),
                sums: found.table.engine.ends_with("CollapsingMergeTree"),
            }),
            Err(TargetError::Missing(_)) if self.context.config.tables.may_create => {
                Ok(Engine::default())
            }
            Err(error) => Err(error),
        }
    }

    pub(super) fn lister(&self) -> Lister<'_> {
        Lister {
            reading: &self.reading,
            is_cancelled: &self.is_cancelled,
        }
    }

    fn find_ends(&self, findings: &mut Findings, basis: Basis) -> Result<(), PlanError> {
        let tell = |done, bytes| self.tell(News::Searched { done, bytes });
        let threads = self.context.config.backfill_readers();
        (self.lister()).find_ends(&findings.files, basis, &mut findings.ends, threads, &tell)
    }

    /// Those that the operator has not accepted.
    fn gaps(&self, topic: &Topic, draft: &Draft) -> BTreeMap<i32, Blocked> {
        let gaps = topic.held().filter_map(|(partition, held)| {
            let (index, partition) = (partition.index, partition.clone());
            let offset = draft.seam.starts[index as usize];
            let place = RecordId { partition, offset };
            let gap = stops::gap(&place, held.clone(), draft.doubts.get(&index), false)?;
            (!self.context.config.accepted_gaps.contains(&place)).then_some((index, gap))
        });
        gaps.collect()
    }

    fn cut(
        &self,
        topic: &Topic,
        findings: &mut Findings,
        field: &TimeField,
        stated: Option<i64>,
    ) -> Result<Draft, PlanError> {
        let config = &self.context.config;
        let tolerance = config.backfill.switch_tolerance;
        let probe = &mut Probe::new(Reader::new(&config.kafka, config.memory.reader / 4)?, field);
        let latest = (jiff::Timestamp::now() + MAX_AHEAD).as_microsecond();
        let ends_in_snapshot = ends_in_snapshot(&findings.files, config.format);
        let aim = match (stated, findings.ends.time) {
            (Some(cut), Some((end, _))) if end < cut && topic.has_between(probe, end, cut)? => {
                return Err(PlanError::of_switch(format!(
                    "is after the files' end at {}, and the topic has records in between, which \
                     neither side would store. Give auto, or a time before which the files lack \
                     nothing",
                    show_time(end)
                )));
            }
            (Some(cut), end) if end.is_some() || ends_in_snapshot => Destination::Stated(cut),
            (_, None) => {
                return Err(PlanError::Setting(format!(
                    "WEIR_HISTORY_TIME_FIELD: no line of the last files has a time in {field}. Add \
                     their field to it, or take it out and give WEIR_SWITCH_AT a time or offsets"
                )));
            }
            (_, Some((end, file))) if end > latest => {
                return Err(PlanError::of_switch(format!(
                    "cannot be auto: {:?} has the time {}, which is yet to come. Give a time",
                    findings.files[file].file.url,
                    show_time(end)
                )));
            }
            (_, Some((end, _))) => Destination::Before(end),
        };
        let mut draft = topic.by_field(probe, aim, tolerance)?;
        // With a gap accepted, the files are to give all that they can of what the topic has lost.
        if !draft.doubts.is_empty() && !ends_in_snapshot && self.gaps(topic, &draft).is_empty() {
            self.find_ends(findings, Basis::Field(field, None))?;
            let end = findings.ends.time.map(|(end, _)| end);
            let later = end.min(draft.reach).map(|it| it.saturating_add(1));
            let cut = later.max(draft.seam.time).unwrap_or_default();
            draft = topic.by_field(probe, Destination::Stated(cut), tolerance)?;
        }
        if let Some(cut) = &mut draft.seam.cut {
            // Compaction may leave a tombstone as the only sign of its delete.
            let is_whole = || {
                self.wait(is_compacted(&config.kafka, &self.reading.topic))
                    .is_ok_and(|it| !it)
            };
            cut.passes_tombstones =
                matches!(config.format, Format::Debezium | Format::DebeziumMongodb) && is_whole();
        }
        Ok(draft)
    }
}

fn after_archive(topic: &Topic, ends: &Ends) -> Result<Draft, PlanError> {
    let count = topic.held().count() as i32;
    if let Some(stray) = ends.offsets.keys().find(|it| **it >= count) {
        return Err(PlanError::of_switch(format!(
            "cannot be auto: the files have offsets of partition {stray}, which the topic does not \
             have. Give a time or offsets"
        )));
    }
    let starts = ends.offsets.iter().map(|(index, last)| (*index, last + 1));
    let mut draft = topic.at_offsets(&starts.collect());
    draft.seam.follows_archive = true;
    Ok(draft)
}
