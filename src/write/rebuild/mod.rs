//! Building an announced batch again from Kafka or from files, with a reader of its own.

mod reading;
mod scope;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use self::reading::Reading;
use self::scope::Scope;
use super::inputs::Inputs;
use super::lineage::evidence;
use super::lookup::{LookupError, Lookups};
use super::{Inspector, Lineage, PreparedInsert};
use crate::batch::{Sealed, TableRows};
use crate::clickhouse::await_earlier_attempts;
use crate::clickhouse::{Client, TargetError};
use crate::config::Config;
use crate::delivery::{Answer, Insert, Intent, Rebuilt, Resolution, Verdict};
use crate::encode::Plan;
use crate::error::{Diagnosis, StepError};
use crate::record::{Partition, RecordId};
use crate::schema::as_announced;
use crate::sql::TableName;
use crate::write::BatchContents;

pub struct RebuiltBatch {
    /// What `delivery` judges the resend by.
    pub rebuilt: Rebuilt,
    pub contents: BatchContents,
    /// What the lineage columns show, for each table that is in doubt.
    pub evidence: BTreeMap<TableName, String>,
}

pub struct Rebuild<'a> {
    clickhouse: &'a Client,
    config: &'a Config,
    inspector: Inspector<'a>,
    inputs: &'a Inputs,
    lookups: &'a Lookups,
    topic: Arc<str>,
    intent: &'a Intent,
    scope: Arc<Scope>,
}

/// The plans of a table whose rows are rebuilt.
struct Plans {
    /// The table's own, by which a change of the table is noticed.
    current: Arc<Plan>,
    /// The one that the rows are encoded by.
    announced: Arc<Plan>,
}

impl<'a> Rebuild<'a> {
    pub fn new(
        clickhouse: &'a Client,
        inputs: &'a Inputs,
        lookups: &'a Lookups,
        topic: Arc<str>,
        intent: &'a Intent,
    ) -> Result<Self, StepError> {
        let config = &inputs.config;
        Ok(Self {
            scope: Scope::of(config, &topic, intent)?.into(),
            inspector: Inspector::new(clickhouse, config),
            clickhouse,
            config,
            inputs,
            lookups,
            topic,
            intent,
        })
    }

    pub async fn run(
        self,
        epoch: Instant,
        wants_evidence: bool,
    ) -> Result<RebuiltBatch, StepError> {
        let (topic, intent) = (&self.topic, self.intent);
        let reading = Reading {
            inputs: self.inputs.clone(),
            topic: topic.clone(),
            ranges: intent.ranges.clone(),
            scope: self.scope.clone(),
            duplicates: Arc::default(),
        };
        let reading = reading.find_duplicates().await?;
        let names = reading.clone().find_tables().await?;
        let (announced, plans) = self.plan(&names).await?;
        let is_missing =
            |(table, is_needed): &(TableName, bool)| *is_needed && !plans.contains_key(table);
        let missing = names.into_iter().filter(is_missing).map(|(table, _)| table);
        let (mut sealed, records_gone) = reading.encode(announced, missing.collect()).await?;
        if records_gone && wants_evidence {
            tracing::warn!(
                "retention has removed records of batch {} of {topic}, so a table that does not have \
                 their rows yet will never get them",
                intent.batch
            );
        }

        let (seen, pin) = (epoch.elapsed(), self.clickhouse.pin());
        let prepared = self.prepare(&mut sealed, plans).await?;
        pin.check()?;

        let (mut inserts, mut shown) = (Vec::new(), BTreeMap::new());
        for (mut insert, lineage) in prepared {
            if let Some(announced) = self.announced(insert.table()) {
                let condition = lineage.map(|lineage| lineage.in_ranges(topic, &intent.ranges));
                insert.mark_as_resend(announced, intent.time_ms, condition);
                if wants_evidence
                    && (records_gone || matches!(insert.judge(announced), Verdict::InDoubt(_)))
                {
                    let text = evidence(self.clickhouse, topic, &intent.ranges, announced, lineage);
                    shown.insert(announced.table.clone(), text.await);
                }
            }
            inserts.push(insert);
        }
        Ok(RebuiltBatch {
            rebuilt: Rebuilt {
                inserts: inserts.iter().map(PreparedInsert::built).collect(),
                records_gone,
                seen,
            },
            contents: BatchContents {
                inserts,
                ..BatchContents::of(&sealed)
            },
            evidence: shown,
        })
    }

    fn announced(&self, table: &TableName) -> Option<&'a Insert> {
        self.intent
            .inserts
            .iter()
            .find(|insert| insert.table == *table)
    }

    /// Inspects the batch's tables, to encode by. `names` says whether each one's rows are needed.
    async fn plan(
        &self,
        names: &BTreeMap<TableName, bool>,
    ) -> Result<(Vec<Arc<Plan>>, BTreeMap<TableName, Plans>), StepError> {
        let unknown = names.keys().map(|table| (table.clone(), None)).collect();
        let (mut all, mut plans) = (Vec::new(), BTreeMap::new());
        for (table, target) in self.inspector.inspect_all(unknown).await? {
            let is_needed = names[&table];
            match target {
                Ok(target) => {
                    let announced = self.announced_plan(&target.plan);
                    all.push(announced.clone());
                    if is_needed {
                        let current = target.plan;
                        plans.insert(table, Plans { current, announced });
                    }
                }
                // Dead letters need the table only to say what was wrong with them.
                Err(_) if !is_needed => {}
                // All its records may have been passed over for want of it, which the reading tells.
                Err(TargetError::Missing(_))
                    if self.config.tables.may_create && self.announced(&table).is_none() => {}
                Err(error) => return Err(self.scope.blame(&table, error.into())),
            }
        }
        Ok((all, plans))
    }

    /// The table's own plan, unless columns that were added since would hide the announced insert.
    fn announced_plan(&self, plan: &Arc<Plan>) -> Arc<Plan> {
        let earlier = self.announced(&plan.table().name).and_then(|insert| {
            as_announced(plan, insert.fingerprint.plan.0 ^ self.config.selection())
        });
        earlier.map_or_else(|| plan.clone(), Arc::new)
    }

    /// Waits for earlier attempts, and then prepares each insert against the table as it is now.
    async fn prepare(
        &self,
        sealed: &mut Sealed,
        plans: BTreeMap<TableName, Plans>,
    ) -> Result<Vec<(PreparedInsert, Option<Lineage>)>, StepError> {
        let intent = self.intent;
        let unsettled = intent.inserts.iter().filter(|insert| !insert.stored);
        let unsettled: Vec<_> = unsettled.map(|insert| insert.table.clone()).collect();
        await_earlier_attempts(self.clickhouse, &unsettled, intent.batch).await?;

        // The rows of backfill files do not tell their positions.
        let is_from_files = intent
            .ranges
            .iter()
            .any(crate::delivery::Range::is_from_files);
        let known = (plans.iter()).map(|(table, it)| (table.clone(), Some(it.current.clone())));
        let targets = self.inspector.inspect_all(known.collect());
        let mut prepared = Vec::new();
        for (table, target) in targets.await? {
            let blame = |error| self.scope.blame(&table, error);
            let target = target.map_err(|error| blame(error.into()))?;
            if !Arc::ptr_eq(&plans[&table].current, &target.plan) {
                return Err(StepError::TableChanged(table));
            }
            let mut rows = sealed.take_rows(&plans[&table].announced);
            self.complete(&mut rows, target.has_views)
                .await
                .map_err(blame)?;
            let selection = self.config.selection();
            let insert = PreparedInsert::of_rows(rows.seal(), &target, intent.time_ms, selection);
            prepared.push((
                insert,
                Lineage::of(&target.table).filter(|_| !is_from_files),
            ));
        }
        if let Some(table) = &self.scope.remainder.dead_letters {
            let found = self.inspector.dead_letter_table(table).await;
            let found = found.map_err(|error| self.scope.blame(table, error.into()))?;
            let insert = self
                .inputs
                .dead_letter_insert(sealed, found, &self.topic, intent);
            prepared.push((insert.await, Some(Lineage::OF_DEAD_LETTERS)));
        }
        Ok(prepared)
    }

    /// Completes rows from their old rows. Only an insert that has written nothing may look those up
    /// again, because any other may have replaced them.
    async fn complete(&self, rows: &mut TableRows, has_views: bool) -> Result<(), StepError> {
        let (batch, answers) = (self.intent.batch, self.config.resolutions.as_slice());
        let may_have_written = |insert: &&Insert| {
            Resolution::for_insert(answers, batch, insert) != Some(Answer::Resend)
        };
        let mut completer = self.lookups.for_rebuild(&self.topic, batch);
        let completed = match self
            .announced(&rows.plan.table().name)
            .filter(may_have_written)
        {
            Some(insert) => completer.repeat(rows, insert.fingerprint.old_rows).await,
            None => completer.look_up(rows, has_views).await,
        };
        completed.map_err(|mut error| {
            if let LookupError::Rejected(found) = &mut error
                && let Some(((index, offset), rejection)) = found.pop_first()
            {
                let partition = Partition::new(self.topic.clone(), index);
                let place = RecordId { partition, offset };
                return StepError::Misfit { place, rejection };
            }
            StepError::Target(match error {
                LookupError::Target(error) => error,
                other => TargetError::Unusable(Diagnosis::without_hint(format!(
                    "the batch cannot be rebuilt: {other}"
                ))),
            })
        })
    }
}
