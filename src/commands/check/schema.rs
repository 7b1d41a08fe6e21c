//! Shows what `weir run` would create and alter for the sampled records.

use std::sync::Arc;

use anyhow::Result;

use super::Report;
use super::tables::TableChecker;
use crate::config::Config;
use crate::encode::{Encoder, Plan, Rows, UnknownFields};
use crate::process::{Evolver, Outcome, Processor, RecordContext, Rejection};
use crate::record::{OwnedRecord, Record};
use crate::schema::{CreateTable, SchemaSettings};
use crate::sql::TableName;

const BAD_RECORDS_SHOWN: usize = 5;

/// The sampled records of one topic for one table.
pub struct SchemaForecast<'a> {
    pub config: &'a Config,
    pub tables: &'a TableChecker<'a>,
    pub topic: &'a str,
    pub table: &'a TableName,
    pub records: &'a [OwnedRecord],
}

impl SchemaForecast<'_> {
    /// The plan of the table that the first usable record would create.
    pub async fn creation(&self, report: &mut Report) -> Result<Option<Arc<Plan>>> {
        let (table, settings) = (self.table, self.config.schema_settings(self.topic));
        report.heading(format!("Table {table}"))?;
        let mut designs = (self.records.iter())
            .map(|copy| CreateTable::for_record(table, &copy.as_record(self.topic), &settings));
        let mut first_fault = None;
        let create = designs.find_map(|design| {
            design.unwrap_or_else(|bad| {
                first_fault.get_or_insert(bad);
                None
            })
        });
        let create = match (create, first_fault) {
            (Some(create), _) => create,
            (None, Some(bad)) => {
                return report.fail(format!("{bad}. {}", bad.hint())).map(|()| None);
            }
            (None, None) => return report.ok("no record needs it yet").map(|()| None),
        };
        report.ok(format!(
            "weir would create it, as a {}",
            create.table.engine
        ))?;
        let (name, engine) = (&create.table.name, &create.table.engine);
        self.tables
            .may_create(report, name, engine, "create it")
            .await?;
        self.privilege(report, "INSERT", "write rows").await?;
        match Plan::new(Arc::new(create.table), &settings.options) {
            Ok(plan) => Ok(Some(Arc::new(plan))),
            Err(error) => report.fail(error.to_string()).map(|()| None),
        }
    }

    /// The plan of the table as the records would leave it.
    pub async fn evolution(&self, report: &mut Report, plan: Arc<Plan>) -> Result<Arc<Plan>> {
        if plan.options().unknown_fields != UnknownFields::Add {
            return Ok(plan);
        }
        let settings = self.config.schema_settings(self.topic);
        let mut rehearsal = Rehearsal::new(plan, settings);
        let faults = self.records.iter().filter_map(|copy| {
            let rejection = rehearsal.take(&copy.as_record(self.topic))?;
            let place = format!("{}/{}/{}", self.topic, copy.partition, copy.offset);
            let hint = rejection.hint();
            (!hint.is_empty())
                .then(|| format!("{place} needs more than weir would alter: {rejection}. {hint}"))
        });
        for fault in faults.collect::<Vec<_>>().iter().take(BAD_RECORDS_SHOWN) {
            report.warn(fault)?;
        }
        for statement in &rehearsal.statements {
            if self.config.tables.may_alter {
                report.ok(format!("weir would run {statement}"))?
            } else {
                report.fail(format!("WEIR_ALTER_TABLES is false. Run {statement}"))?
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
        Ok(rehearsal.plan)
    }

    async fn privilege(&self, report: &mut Report, grant: &str, purpose: &str) -> Result<()> {
        let object = self.table.quoted();
        self.tables.privilege(report, grant, &object, purpose).await
    }
}

/// Alters a table that exists on no server, as some records ask.
struct Rehearsal {
    /// The plan of the table as it would be by now.
    plan: Arc<Plan>,
    processor: Processor,
    settings: SchemaSettings,
    statements: Vec<String>,
}

impl Rehearsal {
    fn new(plan: Arc<Plan>, settings: SchemaSettings) -> Self {
        let mut processor = Processor::for_table(Encoder::with_lookups(plan.clone()));
        processor.tables.evolver = Some(Evolver::new(settings.clone(), false));
        Self {
            plan,
            processor,
            settings,
            statements: Vec::new(),
        }
    }

    /// Says why the record is a bad one even after the alterations, if it is.
    fn take(&mut self, record: &Record) -> Option<Rejection> {
        loop {
            let mut rows = Rows::new(&self.plan);
            let outcome = (self.processor).process(record, RecordContext::default(), |_| &mut rows);
            let Outcome::NeedsAlter(alteration) = outcome else {
                return outcome.into_rejection(record);
            };
            let table = Arc::new(alteration.outcome());
            self.plan = Plan::new(table, &self.settings.options).ok()?.into();
            self.processor.tables.retain(|_| false);
            self.processor.tables.add(self.plan.clone());
            self.statements.push(alteration.statement());
        }
    }
}
