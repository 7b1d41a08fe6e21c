//! Checks each topic's route, the tables that its records lead to, and those records.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;

use super::schema::SchemaForecast;
use super::tables::TableChecker;
use super::{Report, sample};
use crate::clickhouse::{ClickHouseError, Client, TargetError};
use crate::commands::GroupOffsets;
use crate::config::{Config, OnError};
use crate::encode::Plan;
use crate::kafka::{MetadataClient, is_compacted};
use crate::process::route::{LOST_TOMBSTONES, Route};
use crate::record::Partition;
use crate::sql::TableName;
use crate::write::tables_in_reach;

struct TopicChecker<'a> {
    report: &'a mut Report,
    config: &'a Config,
    tables: &'a TableChecker<'a>,
    /// The group has no offsets and `WEIR_START` is not set.
    needs_start: bool,
    /// The tables checked so far, with the plans of those that can be written.
    plans: BTreeMap<TableName, Option<Arc<Plan>>>,
    dead_letter_tables: BTreeSet<TableName>,
}

pub async fn check_topics(
    report: &mut Report,
    config: &Config,
    tables: &TableChecker<'_>,
    metadata: &MetadataClient,
    group_offsets: Option<&GroupOffsets>,
) -> Result<()> {
    let existing: BTreeMap<_, _> = group_offsets.iter().flat_map(|it| it.by_topic()).collect();
    let named = config.topics.names.iter().map(String::as_str);
    let topics: BTreeSet<_> = named.chain(existing.keys().copied()).collect();
    let needs_start = config.start.is_none()
        && group_offsets.is_some_and(|it| it.commits.is_empty() && !it.partitions.is_empty());
    let mut routes: Vec<_> = topics.iter().map(|topic| config.route_of(topic)).collect();
    routes.retain(|route| route.table().is_none());
    if needs_start && !routes.is_empty() {
        match table_with_rows(tables.clickhouse(), &routes).await {
            Ok(None) => {}
            Ok(Some(table)) => report.fail(super::tables::start_required(&table))?,
            Err(error) => report.fail(error.to_string())?,
        }
    }
    let mut checker = TopicChecker {
        report,
        config,
        tables,
        needs_start,
        plans: BTreeMap::new(),
        dead_letter_tables: BTreeSet::new(),
    };
    for topic in topics {
        let kafka = group_offsets.zip(existing.get(topic));
        let kafka = kafka.map(|(group_offsets, partitions)| (metadata, group_offsets, *partitions));
        checker.topic(topic, kafka).await?;
    }
    Ok(())
}

async fn table_with_rows(
    clickhouse: &Client,
    routes: &[Route],
) -> Result<Option<TableName>, ClickHouseError> {
    let tables = tables_in_reach(clickhouse, routes).await?;
    Ok(clickhouse.catalog().preflight(&tables).await?.with_rows)
}

impl TopicChecker<'_> {
    async fn topic(
        &mut self,
        topic: &str,
        kafka: Option<(&MetadataClient, &GroupOffsets, &[Partition])>,
    ) -> Result<()> {
        let (config, clickhouse) = (self.config, self.tables.clickhouse());
        let route = config.route_of(topic);
        let mut sole = route.table();
        let creates_tables = config.tables.may_create && config.evolves_tables(topic);
        if let Some(table) = sole.filter(|_| config.may_be_side_topic(topic))
            && let Err(TargetError::Missing(_)) = clickhouse.catalog().inspect(table).await
        {
            // Whether it is needed is for the records to show.
            sole = None;
        }
        let is_usable = match sole {
            Some(table) => self.plan(table, self.needs_start).await?.is_some(),
            None => true,
        };
        self.dead_letters(topic, &route.name()).await?;
        let Some(kafka) = kafka.filter(|_| is_usable) else {
            return Ok(());
        };
        self.report.heading(format!("Records of {topic}"))?;
        if route.drops_tombstones() && is_compacted(&config.kafka, topic).await.unwrap_or(false) {
            self.report.warn(LOST_TOMBSTONES)?;
        }
        let records = match sample::read(config, kafka, (&route, sole.is_some())) {
            Ok(records) => records,
            Err(error) => return self.report.fail(format!("{error:#}")),
        };
        records.judge_routes(self.report, config)?;
        for (table, copies) in &records.by_table {
            let forecast = SchemaForecast {
                config,
                tables: self.tables,
                topic,
                table,
                records: copies,
            };
            let is_missing = async || {
                matches!(
                    clickhouse.catalog().inspect(table).await,
                    Err(TargetError::Missing(_))
                )
            };
            let plan = if creates_tables && is_missing().await {
                forecast.creation(self.report).await?
            } else {
                self.plan(table, false).await?
            };
            let Some(plan) = plan else {
                continue;
            };
            let plan = forecast.evolution(self.report, plan).await?;
            if sole.is_none() {
                self.report
                    .heading(format!("Records of {topic} for {table}"))?;
            }
            match records.sample(config, clickhouse, topic, &plan).await {
                Ok(sample) => {
                    sample.judge(self.report, config, &plan)?;
                    if !sample.lookup_key.is_empty() {
                        let (table, key) = (plan.table(), &sample.lookup_key);
                        super::lookups::judge(self.report, self.tables, table, key).await?;
                    }
                }
                Err(error) => self.report.fail(format!("{error:#}"))?,
            }
        }
        Ok(())
    }

    /// Checks the table when it is first met.
    async fn plan(&mut self, table: &TableName, needs_start: bool) -> Result<Option<Arc<Plan>>> {
        if !self.plans.contains_key(table) {
            self.report.heading(format!("Table {table}"))?;
            let target = self.tables.target(self.report, table, needs_start).await?;
            self.plans.insert(table.clone(), target.map(|it| it.plan));
        }
        Ok(self.plans[table].clone())
    }

    async fn dead_letters(&mut self, topic: &str, target: &TableName) -> Result<()> {
        let policy = &self.config.bad_records;
        let mut skipped = policy.skip.iter();
        let letters = self.config.dead_letter_table_of(topic);
        if (policy.on_error == OnError::DeadLetter
            || skipped.any(|place| *place.partition.topic == *topic))
            && (self.dead_letter_tables.insert(letters.clone()) || letters == *target)
        {
            self.report.heading(format!("Dead letters in {letters}"))?;
            (self.tables.dead_letters(self.report, &letters, target)).await?;
        }
        Ok(())
    }
}
