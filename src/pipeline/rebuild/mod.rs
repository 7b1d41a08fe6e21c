//! Building an announced batch again from Kafka, with a reader of its own.

mod evidence;
mod reading;
mod scope;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use self::evidence::within_ranges;
use self::evidence::{evidence, lineage_of};
use self::reading::Reading;
use self::scope::Scope;
use super::Context;
use super::batches::Load;
use super::jobs::Cargo;
use super::ledger::Origin;
use super::old_rows::{Completer, LookupError};
use super::restart::Suspect;
use super::shape::announced_plan;
use crate::backfill::Failure;
use crate::batch::{Rejection, TableRows};
use crate::clickhouse::TargetError;
use crate::delivery::{Answer, Built, Insert, Intent, Rebuilt, Resolution, Verdict, judge};
use crate::process::Tables;
use crate::record::{Partition, is_position};
use crate::sql::TableName;
use crate::target::look_at_all;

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
    #[error("the record at {}/{offset} no longer fits: {rejection}", .partition)]
    Misfit {
        partition: Partition,
        offset: i64,
        rejection: Rejection,
    },
    #[error(transparent)]
    File(#[from] Failure),
    #[error("the routing settings have changed")]
    Rerouted,
    /// Of a table that a rolling intent does not list, so that no answer can settle it.
    #[error(transparent)]
    Later(Box<Self>),
    #[error("cannot rebuild a batch: {0:#}")]
    Kafka(anyhow::Error),
}

pub(super) async fn rebuild(
    context: Arc<Context>,
    topic: Arc<str>,
    intent: Intent,
    wants_evidence: bool,
) -> Result<Rebuilding, RebuildError> {
    let (clickhouse, config) = (&context.clickhouse, &context.config);
    let scope = Arc::new(Scope::of(config, &topic, &intent)?);
    let reading = Reading {
        context: context.clone(),
        topic: topic.clone(),
        ranges: intent.ranges.clone(),
        scope: scope.clone(),
        duplicates: Arc::default(),
    };
    let reading = reading.find_duplicates().await?;
    let names = reading.clone().find_tables().await?;
    let unknown = names.keys().map(|table| (table.clone(), None)).collect();
    let targets = look_at_all(clickhouse, config, unknown).await;
    let (mut tables, mut plans) = (Tables::new(scope.route.clone()), BTreeMap::new());
    let mut announced = BTreeMap::new();
    for (table, target) in targets.map_err(TargetError::from)? {
        match (target, names[&table]) {
            (Ok(target), is_needed) => {
                let plan = announced_plan(config, &intent, &target.plan);
                announced.insert(table.clone(), plan.clone());
                plans.extend(is_needed.then(|| (table, Some(target.plan))));
                tables.add(plan);
            }
            // Its records may all have been passed for want of it, which the reading tells.
            (Err(TargetError::Missing(_)), true)
                if config.tables.may_create
                    && intent.inserts.iter().all(|it| it.table != table) => {}
            (Err(error), true) => return Err(scope.blame(&table, error.into())),
            // Dead letters need it only to say what was wrong with them.
            (Err(_), false) => {}
        }
    }
    let (mut sealed, records_gone) = reading.encode(tables).await?;
    if records_gone && wants_evidence {
        tracing::warn!(
            "retention has removed records of batch {} of {topic}, so a table that does not have \
             their rows yet will never get them",
            intent.batch
        );
    }

    let (seen, stay) = (context.now(), clickhouse.stay());
    let written = intent.inserts.iter().filter(|it| !it.stored);
    let written: Vec<_> = written.map(|it| it.table.clone()).collect();
    let settled = clickhouse.await_earlier_attempts(&written, intent.batch);
    settled.await.map_err(TargetError::from)?;
    let mut found = Vec::new();
    let targets = look_at_all(clickhouse, config, plans.clone()).await;
    for (table, target) in targets.map_err(TargetError::from)? {
        let target = target.map_err(|error| scope.blame(&table, error.into()))?;
        if !plans[&table].iter().all(|it| Arc::ptr_eq(it, &target.plan)) {
            let error = anyhow::anyhow!("{table} changed meanwhile");
            return Err(RebuildError::Kafka(error));
        }
        let mut rows = sealed.take_rows(&announced[&table]);
        let completed = complete(&context, &topic, &intent, &mut rows, target.has_views);
        completed
            .await
            .map_err(|error| scope.blame(&table, error))?;
        let part = rows.seal().part(intent.time_ms, config.selection());
        // The rows of history files do not tell their positions.
        let is_of_files = intent.ranges.iter().any(|it| is_position(it.start));
        let lineage = lineage_of(target.plan.table()).filter(|_| !is_of_files);
        let suspect = Suspect::of(
            &intent,
            &topic,
            target.plan.table(),
            &target.state,
            target.has_views,
            lineage,
        );
        found.push((part, target.state, target.has_views, lineage, suspect));
    }
    if let Some(table) = &scope.remainder.letters {
        let letters = clickhouse.ready_for_dead_letters(table, config.tables.may_alter);
        let letters = (letters.await).map_err(|error| scope.blame(table, error.into()))?;
        context.name_lines(&mut sealed.letters).await;
        let names = [&*topic, &config.kafka.group];
        let part = sealed.letters_part(table.clone(), names, intent.batch, intent.time_ms);
        let lineage = Some(["topic", "partition", "offset"]);
        let suspect = Suspect::of(
            &intent,
            &topic,
            &letters.table,
            &letters.state,
            letters.has_views,
            lineage,
        );
        found.push((part, letters.state, letters.has_views, lineage, suspect));
    }

    stay.check().map_err(TargetError::from)?;
    let mut result = Rebuilding {
        rebuilt: Rebuilt {
            inserts: Vec::new(),
            records_gone,
            seen,
        },
        load: Load {
            bytes: sealed.bytes,
            duplicates: sealed.duplicates,
            origin: Origin::of(&sealed),
            ..Load::of_records(sealed.records)
        },
        evidence: BTreeMap::new(),
    };
    for (part, target, has_views, lineage, suspect) in found {
        let (table, fingerprint) = (part.table.clone(), part.fingerprint);
        if let Some(insert) = intent.inserts.iter().find(|it| it.table == table)
            && wants_evidence
            && (records_gone || matches!(judge(insert, &fingerprint, &target), Verdict::InDoubt(_)))
        {
            let evidence = evidence(clickhouse, &topic, &intent.ranges, insert, lineage).await;
            result.evidence.insert(table.clone(), evidence);
        }
        result.rebuilt.inserts.push(Built {
            table,
            fingerprint,
            target,
        });
        result.load.cargo.push(Cargo {
            part,
            has_views,
            suspect,
            turn: None,
        });
    }
    Ok(result)
}

/// Only an insert that has written nothing may look at its table again.
async fn complete(
    context: &Context,
    topic: &str,
    intent: &Intent,
    rows: &mut TableRows,
    has_views: bool,
) -> Result<(), RebuildError> {
    let answers = context.config.resolutions.as_slice();
    let may_have_written = |insert: &&Insert| {
        insert.table == rows.plan.table().name
            && Resolution::for_insert(answers, intent.batch, insert) != Some(Answer::Resend)
    };
    let mut completer = Completer::new(context, topic, intent.batch, false);
    let completed = match intent.inserts.iter().find(may_have_written) {
        Some(insert) => completer.repeat(rows, insert.fingerprint.old_rows).await,
        None => completer.look_up(rows, has_views).await,
    };
    match completed {
        Ok(()) => Ok(()),
        Err(LookupError::Target(error)) => Err(error.into()),
        Err(LookupError::Violations(mut found)) if !found.is_empty() => {
            let ((index, offset), rejection) = found.pop_first().expect("a violation");
            let partition = Partition::new(topic, index);
            Err(RebuildError::Misfit {
                partition,
                offset,
                rejection,
            })
        }
        Err(error) => {
            Err(TargetError::Unusable(format!("the batch cannot be rebuilt: {error}")).into())
        }
    }
}
