//! Checks the connection to ClickHouse, the user's privileges, and the tables.

use anyhow::Result;
use serde::Deserialize;

use super::Report;
use crate::batch::DEAD_LETTER_COLUMNS;
use crate::clickhouse::{ClickHouseError, Client, Inspection, TargetError};
use crate::config::Config;
use crate::sql::{TableName, quote_text};
use crate::write::Target;

/// Below this, other inserts may push a token out before a crashed batch is sent again.
const SMALL_WINDOW: u64 = 1000;
const SYNTAX_ERROR: u32 = 62;
const UNKNOWN_SETTING: u32 = 115;
const SYSTEM_TABLES: [&str; 6] = [
    "tables",
    "columns",
    "parts",
    "settings",
    "merge_tree_settings",
    "replicated_merge_tree_settings",
];

pub struct TableChecker<'a> {
    pub config: &'a Config,
    pub clickhouse: Client,
}

#[derive(Deserialize)]
struct Name {
    name: String,
}

pub fn start_required(table: &TableName) -> String {
    format!(
        "WEIR_START is required: the group has no offsets and {table} already has rows. Set it to \
         earliest, latest or a time"
    )
}

impl<'a> TableChecker<'a> {
    pub async fn connect(report: &mut Report, config: &'a Config) -> Result<Option<Self>> {
        let clickhouse = Client::new(config.clickhouse.clone());
        let url = clickhouse.url();
        let version = async {
            clickhouse.ping().await?;
            clickhouse.query::<Name>("SELECT version() AS name").await
        };
        match version.await {
            Ok(rows) => {
                let version = rows.first().map_or("", |row| &row.name);
                report.ok(format!("connected to {url}, version {version}"))?;
            }
            Err(error) => {
                let hint = "Check WEIR_CLICKHOUSE_URL, the user and its password";
                report.fail(format!("{url}: {}", error.diagnosis_or(hint)))?;
                return Ok(None);
            }
        }
        let tables = Self { config, clickhouse };
        tables.system_tables(report).await?;
        tables.settings(report).await?;
        Ok(Some(tables))
    }

    pub fn clickhouse(&self) -> &Client {
        &self.clickhouse
    }

    async fn system_tables(&self, report: &mut Report) -> Result<()> {
        let failures = report.failures;
        for table in SYSTEM_TABLES {
            let sql = format!("SELECT name FROM system.{table} LIMIT 0");
            if let Err(error) = self.clickhouse.query::<Name>(&sql).await {
                report.fail(format!("{error}. GRANT SELECT ON system.{table}"))?;
            }
        }
        if report.failures == failures {
            report.ok("the user may read the system tables")
        } else {
            Ok(())
        }
    }

    /// The server's own message would repeat the value, which may be a secret.
    async fn settings(&self, report: &mut Report) -> Result<()> {
        for (name, value) in &self.config.clickhouse.settings {
            let variable = format!("WEIR_CLICKHOUSE_SETTING_{}", name.to_uppercase());
            match self.clickhouse.try_setting(name, value).await {
                Ok(()) => report.ok(format!("{variable} is accepted"))?,
                Err(ClickHouseError::Refused {
                    code: UNKNOWN_SETTING,
                    ..
                }) => {
                    let known = self
                        .clickhouse
                        .query::<Name>("SELECT name FROM system.settings");
                    let known = known.await.unwrap_or_default().into_iter();
                    let nearest =
                        known.min_by_key(|it| strsim::damerau_levenshtein(name, &it.name));
                    let hint = nearest.map(|it| format!("; the nearest is {}", it.name));
                    let hint = hint.unwrap_or_default();
                    report.fail(format!("{variable}: ClickHouse has no such setting{hint}"))?;
                }
                Err(ClickHouseError::Refused { code, .. }) => report.fail(format!(
                    "{variable}: ClickHouse refuses this value, or this user's change (code {code})"
                ))?,
                Err(error) => report.fail(format!("{variable}: {error}"))?,
            }
        }
        Ok(())
    }

    /// With `needs_start`, the group has no offsets and `WEIR_START` is not set.
    pub async fn target(
        &self,
        report: &mut Report,
        name: &TableName,
        needs_start: bool,
    ) -> Result<Option<Target>> {
        let inspection = match self.clickhouse.catalog().inspect(name).await {
            Ok(inspection) => inspection,
            Err(TargetError::Missing(_))
                if self.config.routing.transaction_table().as_ref() == Some(name) =>
            {
                report.ok(format!("weir creates {name} for source transactions"))?;
                let purpose = "create that table";
                return self
                    .may_create(report, name, "MergeTree", purpose)
                    .await
                    .map(|_| None);
            }
            Err(error) => return report.fail(error.to_string()).map(|()| None),
        };
        report.ok(format!("engine {}", inspection.table.engine))?;
        self.privilege(report, "INSERT", &name.quoted(), "write rows")
            .await?;
        if inspection.feeds_views {
            let need = "A view that has no DEFINER needs it to read the rows";
            let grant = format!("GRANT SELECT ON {}", name.quoted());
            self.likely_privilege(report, &grant, need).await?;
        }
        self.windows(report, &inspection).await?;
        super::clusters::grants(report, self, &inspection).await?;
        if !inspection.table.checks.is_empty() {
            let purpose = "test rows against the CHECK constraints";
            self.privilege(report, "CREATE TEMPORARY TABLE", "*.*", purpose)
                .await?;
        }
        let filled = inspection.state.stores.iter().find(|store| store.has_rows);
        if let Some(store) = filled.filter(|_| needs_start) {
            report.fail(start_required(&store.table))?;
        }
        let target = match Target::new(inspection, self.config, None) {
            Ok(target) => target,
            Err(error) => return report.fail(error.to_string()).map(|()| None),
        };
        if target.plan.inserts_through_input() {
            let need = "Some servers ask for it, since weir fills this table through input()";
            (self.likely_privilege(report, "GRANT READ ON FILE", need)).await?;
        }
        if target.state.stores.is_empty() {
            report.warn("no view reads this table, so its rows are kept nowhere")?;
        }
        if let Some(reason) = &target.state.unrepeatable {
            report.warn(format!(
                "a batch that a crash interrupts will be in doubt: {reason}"
            ))?;
        }
        for (column, type_name) in target.plan.unsupported_columns() {
            report.warn(format!(
                "weir cannot fill column {column:?}, of type {type_name}: it keeps its default, \
                 and a record that has this field is refused"
            ))?;
        }
        Ok(Some(target))
    }

    pub async fn dead_letters(
        &self,
        report: &mut Report,
        name: &TableName,
        target: &TableName,
    ) -> Result<()> {
        if name == target {
            let hint = "Set WEIR_DEAD_LETTER_TABLE to another table";
            return report.fail(format!("{name} is the target itself. {hint}"));
        }
        match self.clickhouse.catalog().inspect(name).await {
            Ok(inspection) => {
                let has = |name: &str| inspection.table.columns.iter().any(|it| it.name == name);
                let wanted = DEAD_LETTER_COLUMNS.split(',').map(str::trim);
                let absent: Vec<_> = wanted.filter(|name| !has(name)).collect();
                if !absent.is_empty() {
                    let absent = absent.join(", ");
                    report.fail(format!("{name} lacks {absent}. See sql/dead_letters.sql"))?;
                }
                self.windows(report, &inspection).await?;
            }
            Err(TargetError::Missing(_)) => {
                let database = quote_text(&name.database);
                let sql = format!("SELECT name FROM system.databases WHERE name = {database}");
                if self
                    .clickhouse
                    .query::<Name>(&sql)
                    .await
                    .is_ok_and(|it| it.is_empty())
                {
                    report.fail(format!(
                        "database {} does not exist. Create it",
                        name.database
                    ))?;
                }
                let purpose = "create it for the first dead letter";
                self.may_create(report, name, "MergeTree", purpose).await?;
            }
            Err(error) => report.fail(error.to_string())?,
        }
        self.privilege(report, "INSERT", &name.quoted(), "write dead letters")
            .await
    }

    async fn windows(&self, report: &mut Report, inspection: &Inspection) -> Result<()> {
        for store in &inspection.state.stores {
            let (table, window) = (&store.table, store.mark.window);
            let shard = (store.shard.as_ref()).map(|it| format!(" on shard {}", it.number));
            let shard = shard.unwrap_or_default();
            let subject = if table == inspection.table.local_name() {
                format!("{table}{shard}")
            } else {
                format!("{table}{shard}, which a view feeds,")
            };
            let has = format!("{subject} has a deduplication window of {window}");
            match inspection.windowless.iter().find(|(name, _)| name == table) {
                Some((_, alter)) if self.config.tables.may_alter => {
                    report.warn(format!(
                        "{subject} has no deduplication window. weir will run: {alter}"
                    ))?;
                    self.privilege(report, "ALTER SETTINGS", &table.quoted(), "set it")
                        .await?;
                }
                Some((_, alter)) => report.fail(format!(
                    "{subject} has no deduplication window, and WEIR_ALTER_TABLES is false. Run: \
                     {alter}"
                ))?,
                None if window < SMALL_WINDOW => report.warn(format!(
                    "{has}, so a crashed batch is in doubt once {} more blocks are written. Raise \
                     it to {SMALL_WINDOW} or more",
                    window / 2
                ))?,
                None => report.ok(has)?,
            }
        }
        Ok(())
    }

    pub async fn may_create(
        &self,
        report: &mut Report,
        table: &TableName,
        engine: &str,
        purpose: &str,
    ) -> Result<()> {
        self.privilege(report, "CREATE TABLE", &table.quoted(), purpose)
            .await?;
        self.privilege(report, "TABLE ENGINE", engine, purpose)
            .await
    }

    pub async fn privilege(
        &self,
        report: &mut Report,
        what: &str,
        on: &str,
        purpose: &str,
    ) -> Result<()> {
        let grant = format!("GRANT {what} ON {on}");
        match self.has(&grant).await {
            Ok(true) => report.ok(format!("the user has {what}, to {purpose}")),
            Ok(false) => report.fail(format!("the user lacks {what}, to {purpose}. {grant}")),
            Err(ClickHouseError::Refused {
                code: SYNTAX_ERROR, ..
            }) => report.warn(format!(
                "this ClickHouse has no CHECK GRANT. To {purpose}, the user needs {what} ON {on}"
            )),
            Err(error) => report.fail(format!("cannot check {what} ON {on}: {error}")),
        }
    }

    /// Warns about a privilege that only an insert could show to be needed.
    async fn likely_privilege(&self, report: &mut Report, grant: &str, need: &str) -> Result<()> {
        match self.has(grant).await {
            Ok(false) => report.warn(format!("the user lacks what {grant} gives. {need}")),
            _ => Ok(()),
        }
    }

    async fn has(&self, grant: &str) -> Result<bool, ClickHouseError> {
        #[derive(Deserialize)]
        struct Row {
            result: u8,
        }
        let rows = self.clickhouse.query(&format!("CHECK {grant}")).await?;
        Ok(matches!(rows[..], [Row { result: 1 }]))
    }
}
