//! Whether a table can take inserts exactly once, and where its token logs stand.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::catalog::{Catalog, Entry, REACH_LIMIT, reach_of};
use super::repeatability::{unrepeatable_view_key, varying_columns};
use super::server::Defaults;
use super::{Server, SinkError};
use crate::delivery::{Digest, Mark, StoreState, TargetState};
use crate::encode::unrepeatable_function;
use crate::table::{Table, TableName, definition};

/// Set where a table has none. Half of it must outlast a restart; see docs/delivery.md.
const WINDOW: u64 = 10_000;
/// Of the tables whose definitions are held in memory at once.
pub(super) const INSPECTED_AT_ONCE: usize = 250;
const DEAD_LETTERS: OwnTable = OwnTable {
    ddl: include_str!("../../sql/dead_letters.sql"),
    name_in_ddl: "weir_dead_letters",
    purpose: "dead letters",
    cure: "Create it as in sql/dead_letters.sql and weir resumes by itself",
};

pub const TRANSACTIONS: OwnTable = OwnTable {
    ddl: include_str!("../../sql/transactions.sql"),
    name_in_ddl: "weir_transactions",
    purpose: "source transactions",
    cure: "Create it as in sql/transactions.sql and weir resumes by itself",
};

/// A table that weir creates when it first needs it.
pub struct OwnTable {
    pub ddl: &'static str,
    pub name_in_ddl: &'static str,
    pub purpose: &'static str,
    /// For a user who may not create it.
    pub cure: &'static str,
}

#[derive(Clone, Debug)]
pub struct Inspection {
    pub table: Arc<Table>,
    /// `unrepeatable` covers the views' targets. The table's own key is the plan's to judge.
    pub state: TargetState,
    pub has_views: bool,
    /// Each store that keeps no tokens, and the statement that cures it.
    pub windowless: Vec<(TableName, String)>,
}

#[derive(Default)]
pub struct FirstLook {
    /// For each table that can never be written, the cause and the cure.
    pub hazards: Vec<String>,
    /// One of the tables, or one that their views feed, if any has rows. It need not be usable.
    pub with_rows: Option<TableName>,
    /// Those that do not exist, or that this user cannot see.
    pub unseen: Vec<TableName>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TargetError {
    #[error(transparent)]
    Sink(#[from] SinkError),
    #[error(
        "table {0} does not exist, or this user cannot see it. Create it and weir resumes by itself"
    )]
    Missing(TableName),
    /// The text gives the cause and the cure.
    #[error("{0}")]
    Unusable(String),
    #[error(
        "{table} has no deduplication window, so a resent batch would be stored twice, and {why}. \
         Run this and weir resumes by itself: {alter}"
    )]
    NoWindow {
        table: TableName,
        why: String,
        alter: String,
    },
}

impl Server {
    /// Changes nothing.
    pub async fn inspect(&self, name: &TableName) -> Result<Inspection, TargetError> {
        let defaults = self.defaults().await?;
        assess(
            name,
            &self.catalog(std::slice::from_ref(name)).await?,
            &defaults,
        )
    }

    /// What `inspect` gives for each table, in order, with one set of queries for them all.
    pub async fn inspect_all(
        &self,
        names: &[TableName],
    ) -> Result<Vec<Result<Inspection, TargetError>>, SinkError> {
        let mut inspections = Vec::new();
        for names in names.chunks(INSPECTED_AT_ONCE) {
            let (defaults, all) = (self.defaults().await?, self.shared_catalog(names).await?);
            inspections.extend(
                names
                    .iter()
                    .map(|it| assess(it, &reach_of(it, &all), &defaults)),
            );
        }
        Ok(inspections)
    }

    /// Looks at tables before anything is written, with one set of queries.
    pub async fn first_look(&self, names: &[TableName]) -> Result<FirstLook, SinkError> {
        let mut look = FirstLook::default();
        for names in names.chunks(INSPECTED_AT_ONCE) {
            let (defaults, all) = (self.defaults().await?, self.catalog(names).await?);
            for name in names {
                if let Err(TargetError::Unusable(it)) =
                    assess(name, &reach_of(name, &all), &defaults)
                {
                    look.hazards.push(it);
                }
            }
            let mut with_rows = all.iter().filter(|(_, entry)| entry.parts.rows > 0);
            look.with_rows = look.with_rows.or(with_rows.next().map(|it| it.0.clone()));
            let unseen = names.iter().filter(|name| !all.contains_key(name));
            look.unseen.extend(unseen.cloned());
        }
        Ok(look)
    }

    /// The system tables hide what the user may not see. This is refused instead.
    pub async fn prove_absent(&self, name: &TableName) -> Result<(), SinkError> {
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
            TargetError::NoWindow {
                table: inspection.windowless[0].0.clone(),
                why,
                alter: statements.collect::<Vec<_>>().join("; "),
            }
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
        self.ready_or_create(name, &DEAD_LETTERS, alter).await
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
                return Err(TargetError::Unusable(format!(
                    "weir cannot create {name} for {} ({error}). {}",
                    own.purpose, own.cure
                )));
            }
        }
        Ok(())
    }
}

fn assess(
    name: &TableName,
    catalog: &Catalog,
    defaults: &Defaults,
) -> Result<Inspection, TargetError> {
    let root = catalog
        .get(name)
        .filter(|root| root.is_view() || !root.columns.is_empty());
    let root = root.ok_or_else(|| TargetError::Missing(name.clone()))?;
    if let Some(hazard) = hazard(name, catalog, defaults) {
        return Err(TargetError::Unusable(hazard));
    }
    let mut stores = Vec::new();
    let mut windowless = Vec::new();
    for (table, entry) in catalog
        .iter()
        .filter(|(_, it)| it.engine.ends_with("MergeTree"))
    {
        let (window_setting, counter) = match entry.is_replicated() {
            true => ("replicated_deduplication_window", entry.parts.summed),
            false => ("non_replicated_deduplication_window", entry.parts.highest),
        };
        let window = setting(entry, window_setting, defaults);
        if window == 0 {
            let quoted = table.quoted();
            let alter = format!("ALTER TABLE {quoted} MODIFY SETTING {window_setting} = {WINDOW}");
            windowless.push((table.clone(), alter));
        }
        stores.push(StoreState {
            table: table.clone(),
            mark: Mark {
                identity: Digest::of(format!("{} {}", table.quoted(), entry.uuid)),
                route: route_to(table, catalog),
                window,
                counter,
            },
            window_seconds: (entry.is_replicated())
                .then(|| setting(entry, "replicated_deduplication_window_seconds", defaults)),
            has_rows: entry.parts.rows > 0,
        });
    }

    if stores.is_empty() {
        return Err(TargetError::Unusable(format!(
            "{name} is a Null table and no view leads from it to a MergeTree table, so its rows \
             would vanish. Create the view"
        )));
    }

    let mut engine_arguments = definition::engine_arguments(&root.engine_full);
    if root.is_replicated() {
        engine_arguments.retain(|argument| !argument.starts_with('\''));
    }
    let has_views = catalog.len() > 1;
    let has_steady_version = engine_arguments.first().is_some_and(|version| {
        definition::names_in(version).is_disjoint(&varying_columns(root))
            && definition::names_in(&root.sorting_key).is_disjoint(&varying_columns(root))
    });
    let state = TargetState {
        stores,
        idempotent: root.engine.ends_with("ReplacingMergeTree") && has_steady_version && !has_views,
        unrepeatable: unrepeatable_view_key(catalog, root),
        time: root.now,
    };
    let table = Table {
        name: name.clone(),
        engine: root.engine.clone(),
        engine_arguments,
        partition_key: root.partition_key.clone(),
        columns: root.columns.clone(),
        checks: definition::checks(&root.create_table_query),
        server_timezone: defaults.timezone.clone(),
        has_ttl: definition::has_ttl(&root.engine_full),
        feeds_partitioned_view: (catalog.iter())
            .any(|(table, entry)| table != name && !entry.partition_key.is_empty()),
    };
    Ok(Inspection {
        table: Arc::new(table),
        state,
        has_views,
        windowless,
    })
}

/// The first thing that defeats the guarantee, and its cure.
fn hazard(root: &TableName, catalog: &Catalog, defaults: &Defaults) -> Option<String> {
    if catalog.len() > REACH_LIMIT {
        return Some(format!(
            "an insert into {root} reaches more than {REACH_LIMIT} views and tables. Drop some views"
        ));
    }
    catalog.iter().find_map(|(name, entry)| {
        if let Some(unseen) = entry
            .successors()
            .iter()
            .find(|it| !catalog.contains_key(it))
        {
            return Some(format!(
                "{name} feeds {unseen}, which does not exist or which this user cannot see. \
                 Create it, or GRANT SHOW ON {}",
                unseen.quoted()
            ));
        }
        let (fault, cure) = engine_hazard(entry, name == root, defaults)?;
        Some(match name == root {
            true => format!("{name} {fault}. {cure}"),
            false => format!("{name}, which {root} feeds through a view, {fault}. {cure}"),
        })
    })
}

fn engine_hazard(
    entry: &Entry,
    is_root: bool,
    defaults: &Defaults,
) -> Option<(String, &'static str)> {
    const WRITE_BEHIND: &str = "Write to the MergeTree table behind it";
    let engine = entry.engine.as_str();
    Some(match engine {
        "Null" => return None,
        "MaterializedView" if !is_root => return None,
        _ if engine.ends_with("MergeTree") => {
            if setting(entry, "async_insert", defaults) == 0 {
                return None;
            }
            let fault = "has async_insert = 1, which overrides the query's setting and mixes \
                         batches under one token";
            (
                fault.into(),
                "Set it to 0 with ALTER TABLE … MODIFY SETTING async_insert = 0",
            )
        }
        "Buffer" => {
            let fault = "is a Buffer table, which acknowledges rows that are only in memory";
            (fault.into(), WRITE_BEHIND)
        }
        "Distributed" => {
            let key = definition::engine_arguments(&entry.engine_full)
                .into_iter()
                .nth(3);
            let fault = match key.filter(|key| unrepeatable_function(key).is_some()) {
                Some(key) => format!(
                    "is a Distributed table with the sharding key {key}, which sends a resent \
                     row to a shard that has not seen its token"
                ),
                None => "is a Distributed table, and weir cannot see its shards' tokens".into(),
            };
            (fault, WRITE_BEHIND)
        }
        _ => (
            format!("has the engine {engine}, which cannot recognize a resent batch"),
            "Use a table of the MergeTree family, or a Null table whose views feed one",
        ),
    })
}

fn setting(entry: &Entry, name: &str, defaults: &Defaults) -> u64 {
    let defaults = match entry.is_replicated() {
        true => &defaults.replicated_merge_tree,
        false => &defaults.merge_tree,
    };
    let default = || defaults.get(name)?.parse().ok();
    (definition::engine_setting(&entry.engine_full, name).or_else(default)).unwrap_or(0)
}

/// A digest of the views from which rows reach `table`.
fn route_to(table: &TableName, catalog: &Catalog) -> Digest {
    let mut upstream = BTreeSet::from([table]);
    while let Some((name, _)) = catalog.iter().find(|(name, entry)| {
        !upstream.contains(name) && entry.successors().iter().any(|it| upstream.contains(it))
    }) {
        upstream.insert(name);
    }
    let views = upstream
        .iter()
        .filter_map(|name| catalog.get(name))
        .filter(|it| it.is_view());
    Digest::of(views.map(|view| view.uuid.as_str()).collect::<String>())
}
