//! Whether a table can take inserts exactly once, and where its token logs stand.

use std::sync::Arc;

use super::TargetError;
use super::assess::assess;
use super::catalog::reach_of;
use super::{ClickHouseError, Client};
use crate::delivery::{Digest, TargetState};
use crate::error::{Diagnosis, Hint};
use crate::sql::expression::names_read;
use crate::sql::{Table, TableName};

/// Of the tables whose definitions are held in memory at once.
pub(super) const INSPECTED_AT_ONCE: usize = 250;
const DEAD_LETTERS: OwnTable = OwnTable {
    ddl: include_str!("../../sql/dead_letters.sql"),
    name_in_ddl: "weir_dead_letters",
    purpose: "dead letters",
    hint: "Create it as in sql/dead_letters.sql",
};

pub const TRANSACTIONS: OwnTable = OwnTable {
    ddl: include_str!("../../sql/transactions.sql"),
    name_in_ddl: "weir_transactions",
    purpose: "source transactions",
    hint: "Create it as in sql/transactions.sql",
};

/// A table that weir creates when it first needs it.
pub struct OwnTable {
    pub ddl: &'static str,
    pub name_in_ddl: &'static str,
    pub purpose: &'static str,
    /// What a user who may not create it is told to do.
    pub hint: &'static str,
}

#[derive(Clone, Debug)]
pub struct Inspection {
    pub table: Arc<Table>,
    /// `unrepeatable` covers the views' targets. The table's own key is the plan's to judge.
    pub state: TargetState,
    /// Or shards. Either way, a refused insert may have written to some other table.
    pub has_views: bool,
    /// On this server, from the table itself.
    pub feeds_views: bool,
    /// Each store that keeps no tokens, and the statement that cures it.
    pub windowless: Vec<(TableName, String)>,
    /// Equal on two servers if inserts through both meet the same tokens. Otherwise, a store that
    /// is this server's alone.
    pub token_logs: Result<Digest, TableName>,
}

#[derive(Default)]
pub struct FirstLook {
    /// For each table that can never be written, the cause and the cure.
    pub hazards: Vec<Diagnosis>,
    /// One of the tables, or one that their views feed, if any has rows. It need not be usable.
    pub with_rows: Option<TableName>,
    /// Those that do not exist, or that this user cannot see.
    pub unseen: Vec<TableName>,
}

impl Client {
    /// Changes nothing.
    pub async fn inspect(&self, name: &TableName) -> Result<Inspection, TargetError> {
        let (stay, defaults) = (self.stay(), self.defaults().await?);
        let catalog = self.catalog(std::slice::from_ref(name)).await?;
        stay.vouch(name, assess(name, &catalog, &defaults))
    }

    /// What `inspect` would give for a Null table with the same columns and views.
    pub async fn inspect_as_null(&self, name: &TableName) -> Result<Inspection, TargetError> {
        let mut catalog = self.catalog(std::slice::from_ref(name)).await?;
        if let Some(root) = catalog.get_mut(name).and_then(Arc::get_mut) {
            (root.engine, root.engine_full) = ("Null".into(), "Null".into());
        }
        assess(name, &catalog, &*self.defaults().await?)
    }

    /// What `inspect` gives for each table, in order, with one set of queries for them all.
    pub async fn inspect_all(
        &self,
        names: &[TableName],
    ) -> Result<Vec<Result<Inspection, TargetError>>, ClickHouseError> {
        let (stay, mut inspections) = (self.stay(), Vec::new());
        for names in names.chunks(INSPECTED_AT_ONCE) {
            let (defaults, all) = (self.defaults().await?, self.shared_catalog(names).await?);
            inspections.extend(
                names
                    .iter()
                    .map(|it| stay.vouch(it, assess(it, &reach_of(it, &all), &defaults))),
            );
        }
        Ok(inspections)
    }

    /// Looks at tables before anything is written, with one set of queries.
    pub async fn first_look(&self, names: &[TableName]) -> Result<FirstLook, ClickHouseError> {
        let (stay, mut look) = (self.stay(), FirstLook::default());
        for names in names.chunks(INSPECTED_AT_ONCE) {
            let (defaults, all) = (self.defaults().await?, self.catalog(names).await?);
            for name in names {
                let found = stay.vouch(name, assess(name, &reach_of(name, &all), &defaults));
                if let Err(TargetError::Unusable(it)) = found {
                    look.hazards.push(it);
                }
            }
            for (name, entry) in &all {
                if look.with_rows.is_none() && entry.has_rows()? {
                    look.with_rows = Some(name.clone());
                }
            }
            let unseen = names.iter().filter(|name| !all.contains_key(name));
            look.unseen.extend(unseen.cloned());
        }
        Ok(look)
    }

    /// The system tables hide what the user may not see. This is refused instead.
    pub async fn prove_absent(&self, name: &TableName) -> Result<(), ClickHouseError> {
        (self.execute(&format!("EXISTS TABLE {}", name.quoted()))).await
    }

    /// Inspects a table that is about to be written, and gives it the windows that it lacks.
    pub async fn ready(&self, name: &TableName, alter: bool) -> Result<Inspection, TargetError> {
        self.give_windows(self.inspect(name).await?, alter).await
    }

    pub async fn give_windows(
        &self,
        inspection: Inspection,
        alter: bool,
    ) -> Result<Inspection, TargetError> {
        if inspection.windowless.is_empty() {
            return Ok(inspection);
        }
        let no_window = |inspection: &Inspection, why: String| {
            let statements = inspection
                .windowless
                .iter()
                .map(|(_, alter)| alter.as_str());
            let mut stores = inspection.state.stores.iter();
            let hint = match stores.any(|it| it.shard.is_some()) {
                true => ". With no Keeper, leave out ON CLUSTER and do it on each shard",
                false => "",
            };
            let cause = format!(
                "{} has no deduplication window, so a resent batch would be stored twice, and {why}{hint}",
                inspection.windowless[0].0
            );
            TargetError::NoWindow(Diagnosis::new(
                cause,
                Hint::Run(statements.collect::<Vec<_>>().join("; ")),
            ))
        };
        if !alter {
            return Err(no_window(&inspection, "WEIR_ALTER_TABLES is false".into()));
        }
        for (_, statement) in &inspection.windowless {
            match self.execute(statement).await {
                Ok(()) => tracing::info!("set a deduplication window: {statement}"),
                Err(error) if error.is_transient() => return Err(error.into()),
                Err(error) => {
                    return Err(no_window(
                        &inspection,
                        format!("weir cannot set one ({error})"),
                    ));
                }
            }
        }
        let inspection = self.inspect(&inspection.table.name).await?;
        match inspection.windowless.is_empty() {
            true => Ok(inspection),
            false => Err(no_window(
                &inspection,
                "the one that weir set is gone".into(),
            )),
        }
    }

    /// As [`ready`](Self::ready), creating the table if need be.
    pub async fn ready_for_dead_letters(
        &self,
        name: &TableName,
        alter: bool,
    ) -> Result<Inspection, TargetError> {
        let found = self.ready_or_create(name, &DEAD_LETTERS, alter).await?;
        // A rebuilt letter may be worded anew, or have lost its record to compaction.
        let is_steady = |name: &str| {
            ["topic", "partition", "offset", "consumer_group", "batch"].contains(&name)
        };
        let key = found.table.sharding.as_ref().map(|it| names_read(&it.key));
        match key.into_iter().flatten().find(|it| !is_steady(it)) {
            None => Ok(found),
            Some(column) => Err(TargetError::unusable(
                format!(
                    "the sharding key of {name} reads {column}, which may differ in a resent \
                     dead letter"
                ),
                "Shard it by topic, partition or offset",
            )),
        }
    }

    pub async fn ready_or_create(
        &self,
        name: &TableName,
        own: &OwnTable,
        alter: bool,
    ) -> Result<Inspection, TargetError> {
        match self.ready(name, alter).await {
            Err(TargetError::Missing(_)) => {}
            other => return other,
        }
        self.create_own(name, own).await?;
        self.ready(name, alter).await
    }

    pub(super) async fn create_own(
        &self,
        name: &TableName,
        own: &OwnTable,
    ) -> Result<(), TargetError> {
        let ddl = own.ddl.replacen(own.name_in_ddl, &name.quoted(), 1);
        match self.execute(&ddl).await {
            Ok(()) => tracing::info!("created {name} for {}", own.purpose),
            Err(error) if error.is_transient() => return Err(error.into()),
            Err(error) => {
                return Err(TargetError::unusable(
                    format!("weir cannot create {name} for {} ({error})", own.purpose),
                    Hint::Resumes(own.hint.into()),
                ));
            }
        }
        Ok(())
    }
}
