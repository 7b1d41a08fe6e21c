//! Building an announced batch again from Kafka, with a reader of its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context as _;

use super::Context;
use super::batches::Load;
use super::jobs::Cargo;
use crate::batch::{Sealed, Slice, misfit};
use crate::delivery::{Built, Insert, Intent, Range, Rebuilt, Verdict, judge};
use crate::encode::{BadRecord, Encoder};
use crate::sink::TargetError;
use crate::source::{Partition, Reader, Record};
use crate::table::{Table, TableName, quote_text};
use crate::target::{Target, look};

pub struct Rebuilding {
    pub rebuilt: Rebuilt,
    pub load: Load,
    /// What the lineage columns show, for each table that is in doubt.
    pub evidence: BTreeMap<TableName, String>,
}

#[derive(Debug, thiserror::Error)]
pub enum RebuildError {
    #[error(transparent)]
    Target(#[from] TargetError),
    #[error("the record at {}/{offset} no longer fits: {bad}", .partition)]
    Misfit {
        partition: Partition,
        offset: i64,
        bad: Box<BadRecord>,
    },
    #[error("cannot rebuild a batch: {0:#}")]
    Kafka(anyhow::Error),
}

/// The tables are those in the intent, even if the settings have changed since.
pub(super) async fn rebuild(
    context: Arc<Context>,
    topic: Arc<str>,
    intent: Intent,
    wants_evidence: bool,
) -> Result<Rebuilding, RebuildError> {
    let (clickhouse, config) = (&context.clickhouse, &context.config);
    let has_letters = intent
        .ranges
        .iter()
        .any(|range| !range.dead_letters.is_empty());
    let (rows_insert, letters_insert) = match &intent.inserts[..] {
        [letters] if has_letters => (None, Some(letters)),
        inserts => (inserts.first(), inserts.get(1)),
    };
    let table = rows_insert.map_or_else(|| config.table_of(&topic), |it| it.table.clone());
    let [rows_insert, letters_insert] =
        [rows_insert, letters_insert].map(|it| it.filter(|it| !it.stored));
    let plan = match look(clickhouse, config, &table, None).await {
        Ok(target) => Some(target.plan),
        // Dead letters need it only to say what was wrong with them.
        Err(TargetError::Missing(_) | TargetError::Unusable(_)) if rows_insert.is_none() => None,
        Err(error) => return Err(error.into()),
    };

    let builder = Builder {
        encoder: plan.clone().map(Encoder::new),
        wants_rows: rows_insert.is_some(),
        table: table.clone(),
    };
    let reading = (context.clone(), topic.clone(), intent.ranges.clone());
    let read =
        tokio::task::spawn_blocking(move || builder.read(&reading.0, &reading.1, &reading.2));
    let (sealed, records_gone) = read
        .await
        .map_err(|error| RebuildError::Kafka(error.into()))??;

    let seen = context.now();
    let mut found = Vec::new();
    if let (Some(insert), Some(part)) = (rows_insert, sealed.rows_part(intent.time_ms)) {
        let Target {
            plan: now,
            state,
            has_views,
        } = look(clickhouse, config, &table, plan).await?;
        if !sealed
            .plan()
            .is_some_and(|built_by| Arc::ptr_eq(built_by, &now))
        {
            return Err(RebuildError::Kafka(anyhow::anyhow!(
                "{table} changed meanwhile"
            )));
        }
        found.push((insert, part, state, has_views, lineage_of(now.table())));
    }
    if let Some(insert) = letters_insert {
        let letters = clickhouse
            .ready_for_dead_letters(&insert.table, config.args.alter_tables)
            .await?;
        let names = [&*topic, &table.to_string(), &config.kafka.group];
        let part = sealed.letters_part(insert.table.clone(), names, intent.batch, intent.time_ms);
        let lineage = Some(["topic", "partition", "offset"]);
        found.push((insert, part, letters.state, letters.has_views, lineage));
    }

    let mut result = Rebuilding {
        rebuilt: Rebuilt {
            inserts: Vec::new(),
            records_gone,
            seen,
        },
        load: Load {
            bytes: sealed.bytes,
            ..Load::of_records(sealed.records)
        },
        evidence: BTreeMap::new(),
    };
    for (insert, part, target, has_views, lineage) in found {
        let in_doubt = matches!(
            judge(insert, &part.fingerprint, &target),
            Verdict::InDoubt(_)
        );
        if wants_evidence && (in_doubt || records_gone) {
            let evidence = evidence(&context, &topic, &intent.ranges, insert, lineage).await;
            result.evidence.insert(insert.table.clone(), evidence);
        }
        let (table, fingerprint) = (part.table.clone(), part.fingerprint);
        result.rebuilt.inserts.push(Built {
            table,
            fingerprint,
            target,
        });
        result.load.cargo.push(Cargo { part, has_views });
    }
    Ok(result)
}

struct Builder {
    encoder: Option<Encoder>,
    wants_rows: bool,
    table: TableName,
}

impl Builder {
    /// Also says whether retention has passed the start of a range.
    fn read(
        mut self,
        context: &Context,
        topic: &Arc<str>,
        ranges: &[Range],
    ) -> Result<(Sealed, bool), RebuildError> {
        let partitions: Vec<_> = ranges
            .iter()
            .map(|it| Partition::new(topic.clone(), it.partition))
            .collect();
        let beginnings = context
            .cluster
            .beginnings(&partitions)
            .map_err(RebuildError::Kafka)?;
        let mut records_gone = false;
        let mut wanted = BTreeMap::new();
        let mut slices = BTreeMap::new();
        for (partition, range) in partitions.into_iter().zip(ranges) {
            let start = range
                .start
                .max(beginnings.get(&partition).copied().unwrap_or(0));
            records_gone |= start > range.start;
            wanted.insert(partition, start..range.end);
            slices.insert(
                range.partition,
                (range, Slice::new(range.partition, range.start)),
            );
        }
        let memory = context.config.reader_memory() / 4;
        let mut reader = Reader::new(&context.config.kafka, memory).map_err(RebuildError::Kafka)?;
        let outcome = reader.read_ranges(&wanted, |record| {
            let (range, slice) = slices
                .get_mut(&record.partition)
                .context("a stray record")?;
            Ok(self.add(range, slice, record)?)
        });
        outcome.map_err(|error| error.downcast().unwrap_or_else(RebuildError::Kafka))?;
        let plan = self
            .encoder
            .filter(|_| self.wants_rows)
            .map(|it| it.plan().clone());
        let slices = slices.into_values().map(|(_, slice)| slice).collect();
        Ok((Sealed::new(plan, slices), records_gone))
    }

    fn add(
        &mut self,
        range: &Range,
        slice: &mut Slice,
        record: &Record,
    ) -> Result<(), RebuildError> {
        if range.dead_letters.binary_search(&record.offset).is_ok() {
            let misfit = self
                .encoder
                .as_mut()
                .and_then(|encoder| misfit(encoder, record));
            let error = misfit.map(|bad| bad.to_string()).unwrap_or_else(|| {
                format!(
                    "it was skipped, broke a constraint of {}, or did not fit it at the time",
                    self.table
                )
            });
            slice.set_aside(record, error);
        } else if let Some(encoder) = self.encoder.as_mut().filter(|_| self.wants_rows) {
            slice
                .add(encoder, record)
                .map_err(|bad| RebuildError::Misfit {
                    partition: Partition::new(record.topic, record.partition),
                    offset: record.offset,
                    bad,
                })?;
        }
        Ok(())
    }
}

/// Without `_topic`, the table is taken to hold one topic.
fn lineage_of(table: &Table) -> Option<[&'static str; 3]> {
    let has = |name| table.columns.iter().any(|column| column.name == name);
    let topic = if has("_topic") { "_topic" } else { "" };
    (has("_partition") && has("_offset")).then_some([topic, "_partition", "_offset"])
}

async fn evidence(
    context: &Context,
    topic: &str,
    ranges: &[Range],
    insert: &Insert,
    lineage: Option<[&str; 3]>,
) -> String {
    #[derive(serde::Deserialize)]
    struct Count {
        found: u64,
    }
    let (table, rows) = (&insert.table, insert.fingerprint.rows);
    let Some([topic_column, partition, offset]) = lineage else {
        return format!(
            "It has {rows} rows for {table}, which has no _partition and _offset to find them by"
        );
    };
    let within = ranges.iter().map(
        |Range {
             partition: index,
             start,
             end,
             ..
         }| {
            format!("({partition} = {index} AND {offset} >= {start} AND {offset} < {end})")
        },
    );
    let mut condition = format!("({})", within.collect::<Vec<_>>().join(" OR "));
    if !topic_column.is_empty() {
        condition += &format!(" AND {topic_column} = {}", quote_text(topic));
    }
    let sql = format!(
        "SELECT count() AS found FROM {} WHERE {condition}",
        table.quoted()
    );
    match context.clickhouse.query::<Count>(&sql).await.as_deref() {
        Ok([Count { found }]) => format!("By {offset}, {table} has {found} of its {rows} rows"),
        _ => format!("It has {rows} rows for {table}; count them with: {sql}"),
    }
}
