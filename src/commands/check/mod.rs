//! `weir check`: whether `weir run` would work. It writes nothing, and goes on after a failure.

mod backfill;
mod clusters;
mod group;
mod lookups;
mod sample;
mod schema;
mod tables;
mod topics;

use anyhow::Result;

use self::tables::TableChecker;
use self::topics::check_topics;
use super::output::{counted, say};
use super::{Exit, GroupOffsets};
use crate::config::Config;
use crate::kafka::MetadataClient;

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

pub async fn check(config: &Config) -> Result<Exit> {
    let mut report = Report::default();
    let metadata = MetadataClient::new(&config.kafka)?;
    report.heading("Kafka")?;
    let group_offsets = match GroupOffsets::read(&metadata, config) {
        Ok(group_offsets) => {
            group::check(&mut report, config, &group_offsets)?;
            Some(group_offsets)
        }
        Err(error) => {
            report.fail(format!("{error:#}"))?;
            None
        }
    };
    report.heading("ClickHouse")?;
    if let Some(tables) = TableChecker::connect(&mut report, config).await? {
        check_topics(
            &mut report,
            config,
            &tables,
            &metadata,
            group_offsets.as_ref(),
        )
        .await?;
        clusters::fallback_urls(&mut report, &tables).await?;
    }
    backfill::check(&mut report, config, group_offsets.as_ref())?;
    let warnings = counted(report.warnings, "warning");
    if report.failures > 0 {
        let failures = counted(report.failures, "failure");
        say(format!("weir run would not work: {failures}, {warnings}."))?;
        return Ok(Exit::Failure);
    }
    say(format!("weir run would work: {warnings}."))?;
    Ok(Exit::Success)
}
