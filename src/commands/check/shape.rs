//! What `weir run` would create and alter for the sampled records.

use std::sync::Arc;

use anyhow::Result;

use super::Report;
use super::tables::Tables;
use crate::config::Config;
use crate::encode::{Plan, UnknownFields};
use crate::record::OwnedRecord;
use crate::schema::{CreateTable, Rehearsal};
use crate::sql::TableName;

const BAD_RECORDS_SHOWN: usize = 5;

/// The sampled records of one topic for one table.
pub struct Forecast<'a> {
    pub config: &'a Config,
    pub tables: &'a Tables<'a>,
    pub topic: &'a str,
    pub table: &'a TableName,
    pub records: &'a [OwnedRecord],
}

impl Forecast<'_> {
    /// The plan of the table that the first usable record would create.
    pub async fn creation(&self, report: &mut Report) -> Result<Option<Arc<Plan>>> {
        let (table, settings) = (self.table, self.config.schema_settings(self.topic));
        report.heading(format!("Table {table}"))?;
        let mut designs = (self.records.iter())
            .map(|copy| CreateTable::for_record(table, &copy.as_record(self.topic), &settings));
        let mut first_fault = None;
        let blueprint = designs.find_map(|design| {
            design.unwrap_or_else(|bad| {
                first_fault.get_or_insert(bad);
                None
            })
        });
        let blueprint = match (blueprint, first_fault) {
            (Some(blueprint), _) => blueprint,
            (None, Some(bad)) => {
                return report.fail(format!("{bad}. {}", bad.hint())).map(|()| None);
            }
            (None, None) => return report.ok("no record needs it yet").map(|()| None),
        };
        report.ok(format!(
            "weir would create it, as a {}",
            blueprint.table.engine
        ))?;
        let (name, engine) = (&blueprint.table.name, &blueprint.table.engine);
        self.tables
            .may_create(report, name, engine, "create it")
            .await?;
        self.privilege(report, "INSERT", "write rows").await?;
        match Plan::new(Arc::new(blueprint.table), &settings.options) {
            Ok(plan) => Ok(Some(Arc::new(plan))),
            Err(error) => report.fail(error.to_string()).map(|()| None),
        }
    }

    /// The plan of the table as the records would leave it.
    pub async fn evolution(&self, report: &mut Report, plan: Arc<Plan>) -> Result<Arc<Plan>> {
        if plan.options().unknown_fields != UnknownFields::Add {
            return Ok(plan);
        }
        let settings = Arc::new(self.config.schema_settings(self.topic));
        let mut rehearsal = Rehearsal::new(plan, settings);
        let faults = self.records.iter().filter_map(|copy| {
            let bad = rehearsal.take(&copy.as_record(self.topic)).err()?;
            let place = format!("{}/{}/{}", self.topic, copy.partition, copy.offset);
            (!bad.hint().is_empty()).then(|| {
                format!(
                    "{place} needs more than weir would alter: {bad}. {}",
                    bad.hint()
                )
            })
        });
        for fault in faults.collect::<Vec<_>>().iter().take(BAD_RECORDS_SHOWN) {
            report.warn(fault)?;
        }
        for statement in rehearsal.alterations.iter().map(|it| it.statement()) {
            match self.config.tables.may_alter {
                true => report.ok(format!("weir would run {statement}"))?,
                false => report.fail(format!("WEIR_ALTER_TABLES is false. Run {statement}"))?,
            }
        }
        if self.config.tables.may_alter {
            for grant in [
                "ALTER ADD COLUMN",
                "ALTER MODIFY COLUMN",
                "ALTER ADD CONSTRAINT",
            ] {
                self.privilege(report, grant, "follow the source's columns")
                    .await?;
            }
        }
        Ok(rehearsal.plan().clone())
    }

    async fn privilege(&self, report: &mut Report, grant: &str, purpose: &str) -> Result<()> {
        let object = self.table.quoted();
        self.tables.privilege(report, grant, &object, purpose).await
    }
}
