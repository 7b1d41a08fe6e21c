//! Reading tables, their views and their parts from ClickHouse's system tables.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;

use super::{Server, SinkError};
use crate::table::{Column, DefaultKind, TableName, definition, quote_text};

/// Of tables and views that one insert may reach.
pub const REACH_LIMIT: usize = 100;

#[derive(Deserialize)]
pub struct Entry {
    database: String,
    name: String,
    pub uuid: String,
    pub engine: String,
    pub engine_full: String,
    pub create_table_query: String,
    pub as_select: String,
    pub partition_key: String,
    pub sorting_key: String,
    dependencies_database: Vec<String>,
    dependencies_table: Vec<String>,
    pub now: u64,
    #[serde(skip)]
    pub columns: Vec<Column>,
    #[serde(skip)]
    pub parts: Parts,
}

#[derive(Clone, Copy, Default, Deserialize)]
pub struct Parts {
    /// The highest block number. A plain table counts across its partitions.
    pub highest: u64,
    /// The blocks of each partition, added up. A replicated table counts in each.
    pub summed: u64,
    pub rows: u64,
}

#[derive(Deserialize)]
struct PartsRow {
    database: String,
    table: String,
    highest: u64,
    summed: u64,
    total_rows: u64,
}

#[derive(Deserialize)]
struct ColumnRow {
    database: String,
    table: String,
    name: String,
    r#type: String,
    default_kind: String,
    default_expression: String,
    is_in_partition_key: u8,
    is_in_sorting_key: u8,
}

/// A table and all that an insert into it reaches. What the user cannot see is absent.
pub type Catalog = BTreeMap<TableName, Arc<Entry>>;

/// The part of a catalog of several tables that belongs to one.
pub fn reach_of(root: &TableName, all: &Catalog) -> Catalog {
    let (mut catalog, mut pending) = (Catalog::new(), vec![root.clone()]);
    while let Some(name) = pending.pop() {
        if let Some(entry) = all.get(&name).filter(|_| !catalog.contains_key(&name)) {
            pending.extend(entry.successors());
            catalog.insert(name, entry.clone());
        }
    }
    catalog
}

impl Entry {
    pub fn is_view(&self) -> bool {
        self.engine == "MaterializedView"
    }

    pub fn is_replicated(&self) -> bool {
        self.engine.starts_with("Replicated") || self.engine.starts_with("Shared")
    }

    /// Where rows go from here: the views that read it, and a view's own target.
    pub fn successors(&self) -> Vec<TableName> {
        let readers = self
            .dependencies_database
            .iter()
            .zip(&self.dependencies_table);
        let readers = readers.map(|(database, name)| TableName::new(database, name));
        readers
            .chain(self.is_view().then(|| self.view_target()))
            .collect()
    }

    fn view_target(&self) -> TableName {
        definition::view_target(&self.create_table_query).unwrap_or_else(|| {
            let inner = match self.uuid.bytes().all(|byte| matches!(byte, b'0' | b'-')) {
                true => format!(".inner.{}", self.name),
                false => format!(".inner_id.{}", self.uuid),
            };
            TableName::new(&self.database, inner)
        })
    }
}

impl Server {
    /// Every table of the MergeTree family, or Null table, that this user can see.
    pub async fn writable_tables(&self) -> Result<Vec<TableName>, SinkError> {
        self.query(
            "SELECT database, name FROM system.tables WHERE engine LIKE '%MergeTree' \
             OR engine = 'Null' ORDER BY database, name",
        )
        .await
    }

    /// One catalog for all the tables, in as many queries as one table takes.
    pub(super) async fn catalog(&self, roots: &[TableName]) -> Result<Catalog, SinkError> {
        let mut catalog = BTreeMap::new();
        let mut asked: BTreeSet<_> = roots.iter().cloned().collect();
        let mut wanted = asked.clone();
        while !wanted.is_empty() && catalog.len() <= REACH_LIMIT * roots.len() {
            let sql = format!(
                "SELECT database, name, toString(uuid) AS uuid, engine, engine_full, \
                 create_table_query, as_select, partition_key, sorting_key, dependencies_database, \
                 dependencies_table, toUnixTimestamp(now()) AS now FROM system.tables WHERE {}",
                among("name", &wanted)
            );
            let mut next = BTreeSet::new();
            for entry in self.query::<Entry>(&sql).await? {
                let name = TableName::new(&entry.database, &entry.name);
                if wanted.contains(&name) {
                    next.extend(
                        entry
                            .successors()
                            .into_iter()
                            .filter(|it| asked.insert(it.clone())),
                    );
                    catalog.insert(name, entry);
                }
            }
            wanted = next;
        }
        let tables: BTreeSet<_> = catalog.keys().cloned().collect();
        if !tables.is_empty() {
            self.add_columns_and_parts(&among("table", &tables), &mut catalog)
                .await?;
        }
        let entries = catalog.into_iter();
        Ok(entries.map(|(name, it)| (name, Arc::new(it))).collect())
    }

    async fn add_columns_and_parts(
        &self,
        condition: &str,
        catalog: &mut BTreeMap<TableName, Entry>,
    ) -> Result<(), SinkError> {
        let columns = format!(
            "SELECT database, table, name, type, default_kind, default_expression, \
             is_in_partition_key, is_in_sorting_key FROM system.columns WHERE {condition} \
             ORDER BY position"
        );
        let parts = format!(
            "SELECT database, table, toUInt64(max(top)) AS highest, \
             toUInt64(sum(top + 1)) AS summed, sum(partition_rows) AS total_rows \
             FROM (SELECT database, table, max(max_block_number) AS top, \
             sum(rows) AS partition_rows FROM system.parts WHERE active AND {condition} \
             GROUP BY database, table, partition_id) GROUP BY database, table"
        );
        let (columns, parts) = tokio::try_join!(
            self.query::<ColumnRow>(&columns),
            self.query::<PartsRow>(&parts)
        )?;
        for row in columns {
            if let Some(entry) = catalog.get_mut(&TableName::new(&row.database, &row.table)) {
                entry.columns.push(row.into());
            }
        }
        for row in parts {
            if let Some(entry) = catalog.get_mut(&TableName::new(row.database, row.table)) {
                entry.parts = Parts {
                    highest: row.highest,
                    summed: row.summed,
                    rows: row.total_rows,
                };
            }
        }
        Ok(())
    }
}

/// Two plain lists, which the system tables use to skip other tables. They may match too much.
fn among(name_column: &str, tables: &BTreeSet<TableName>) -> String {
    let list = |part: fn(&TableName) -> &str| {
        let quoted: BTreeSet<_> = tables.iter().map(|table| quote_text(part(table))).collect();
        Vec::from_iter(quoted).join(", ")
    };
    let (databases, names) = (list(|it| &it.database), list(|it| &it.name));
    format!("database IN ({databases}) AND {name_column} IN ({names})")
}

impl From<ColumnRow> for Column {
    fn from(row: ColumnRow) -> Self {
        Self {
            name: row.name,
            type_name: row.r#type,
            default_kind: match row.default_kind.as_str() {
                "DEFAULT" => DefaultKind::Default,
                "MATERIALIZED" => DefaultKind::Materialized,
                "ALIAS" => DefaultKind::Alias,
                "EPHEMERAL" => DefaultKind::Ephemeral,
                _ => DefaultKind::None,
            },
            default_expression: row.default_expression,
            in_partition_key: row.is_in_partition_key != 0,
            in_sorting_key: row.is_in_sorting_key != 0,
        }
    }
}
