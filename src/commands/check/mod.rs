//! `weir check`: whether `weir run` would work. It writes nothing, and goes on after a failure.

mod group;
mod sample;
mod tables;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use self::tables::Tables;
use super::output::{counted, say};
use super::{Outcome, Positions};
use crate::config::{Config, OnError};
use crate::source::Cluster;

/// Prints each finding as it is made.
#[derive(Default)]
struct Report {
    warnings: usize,
    failures: usize,
}

impl Report {
    fn heading(&self, text: impl AsRef<str>) -> Result<()> {
        say(text)
    }

    fn ok(&self, text: impl AsRef<str>) -> Result<()> {
        say(format!("  ok    {}", text.as_ref()))
    }

    fn warn(&mut self, text: impl AsRef<str>) -> Result<()> {
        self.warnings += 1;
        say(format!("  warn  {}", text.as_ref()))
    }

    fn fail(&mut self, text: impl AsRef<str>) -> Result<()> {
        self.failures += 1;
        // The cures are worded for a weir that is running.
        let text = text.as_ref().replace(" and weir resumes by itself", "");
        say(format!("  FAIL  {text}"))
    }
}

pub async fn check(config: &Config) -> Result<Outcome> {
    let mut report = Report::default();
    let cluster = Cluster::new(&config.kafka)?;
    report.heading("Kafka")?;
    let positions = match Positions::read(&cluster, config) {
        Ok(positions) => {
            group::check(&mut report, config, &positions)?;
            Some(positions)
        }
        Err(error) => {
            report.fail(format!("{error:#}"))?;
            None
        }
    };
    report.heading("ClickHouse")?;
    if let Some(tables) = Tables::connect(&mut report, config).await? {
        check_topics(&mut report, config, &tables, &cluster, positions.as_ref()).await?;
    }
    let warnings = counted(report.warnings, "warning");
    if report.failures > 0 {
        let failures = counted(report.failures, "failure");
        say(format!("weir run would not work: {failures}, {warnings}."))?;
        return Ok(Outcome::Faulty);
    }
    say(format!("weir run would work: {warnings}."))?;
    Ok(Outcome::Fine)
}

async fn check_topics(
    report: &mut Report,
    config: &Config,
    tables: &Tables<'_>,
    cluster: &Cluster,
    positions: Option<&Positions>,
) -> Result<()> {
    let existing: BTreeMap<_, _> = positions.iter().flat_map(|it| it.by_topic()).collect();
    let named = config.topics.names.iter().map(String::as_str);
    let topics: BTreeSet<_> = named.chain(existing.keys().copied()).collect();
    let needs_start = config.args.start.is_none()
        && positions.is_some_and(|it| it.commits.is_empty() && !it.partitions.is_empty());
    let (mut targets, mut letter_tables) = (BTreeMap::new(), BTreeSet::new());
    for topic in topics {
        let table = config.table_of(topic);
        if !targets.contains_key(&table) {
            report.heading(format!("Table {table}"))?;
            targets.insert(
                table.clone(),
                tables.target(report, &table, needs_start).await?,
            );
        }
        let mut skipped = config.args.skip.iter().flat_map(|list| &list.0);
        let letters = config.dead_letter_table_of(topic);
        if (config.args.on_error == OnError::DeadLetter
            || skipped.any(|place| *place.partition.topic == *topic))
            && (letter_tables.insert(letters.clone()) || letters == table)
        {
            report.heading(format!("Dead letters in {letters}"))?;
            tables.dead_letters(report, &letters, &table).await?;
        }
        if let (Some(target), Some(positions), Some(partitions)) =
            (&targets[&table], positions, existing.get(topic))
        {
            report.heading(format!("Records of {topic}"))?;
            let kafka = (cluster, positions, *partitions);
            match sample::take(config, tables.clickhouse(), kafka, &target.plan).await {
                Ok(sample) => sample.judge(report, config, &target.plan)?,
                Err(error) => report.fail(format!("{error:#}"))?,
            }
        }
    }
    Ok(())
}
