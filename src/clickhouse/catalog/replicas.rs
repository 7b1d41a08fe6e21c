//! Which token log in Keeper a Replicated table has, and whether this replica can write to it.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use serde::Deserialize;

use super::entries::{TableEntries, TableEntry, add_rows};
use crate::clickhouse::cluster::{ByNode, Cluster};
use crate::clickhouse::{ClickHouseError, Client};
use crate::sql::quote_text;

const UNKNOWN_IDENTIFIER: u32 = 47;
/// This is the only Keeper that `system.zookeeper` shows in every version.
const MAIN_KEEPER: &str = "default";

#[derive(Deserialize)]
pub struct Replica {
    pub keeper: String,
    pub path: String,
    pub is_readonly: u8,
    /// When Keeper created the token log. It tells the table from an earlier one at its path, and
    /// from one in another Keeper. It is not read on shards.
    pub created: Option<String>,
}

impl Replica {
    pub fn token_log(&self) -> String {
        let created = self.created.as_deref().unwrap_or_default();
        format!("{}:{} {created}", self.keeper, self.path)
    }
}

pub(super) async fn add_replicas(
    cluster: Cluster<'_>,
    condition: &str,
    all: &mut ByNode<TableEntries>,
) -> Result<(), ClickHouseError> {
    if !(all.values().flat_map(TableEntries::values)).any(TableEntry::is_replicated) {
        return Ok(());
    }
    let sql = format!(
        "SELECT database, table, zookeeper_name AS keeper, zookeeper_path AS path, \
         is_readonly FROM system.replicas WHERE {condition}"
    );
    let Some(rows) = unless_hidden(cluster.query(&sql).await)? else {
        return Ok(());
    };
    add_rows(all, rows, |entry, replica| entry.replica = Some(replica));
    match all.values_mut().next() {
        Some(entries) if cluster.name.is_none() => {
            add_creation_stamps(cluster.client, entries).await
        }
        _ => Ok(()),
    }
}

async fn add_creation_stamps(
    client: &Client,
    entries: &mut TableEntries,
) -> Result<(), ClickHouseError> {
    #[derive(Deserialize)]
    struct Row {
        path: String,
        created: String,
    }
    let replicas = entries.values_mut().filter_map(|it| it.replica.as_mut());
    let replicas: Vec<_> =
        (replicas.filter(|it| it.keeper == MAIN_KEEPER && it.is_readonly == 0)).collect();
    let defaults = client.defaults().await?;
    if replicas.is_empty() || defaults.hides_keeper.load(Ordering::Relaxed) {
        return Ok(());
    }
    let paths: BTreeSet<_> = replicas.iter().map(|it| quote_text(&it.path)).collect();
    let sql = format!(
        "SELECT path, concat(toString(czxid), ' ', toString(toUnixTimestamp(ctime))) AS created \
         FROM system.zookeeper WHERE path IN ({}) AND name = 'blocks'",
        Vec::from_iter(paths).join(", ")
    );
    let Some(rows) = unless_hidden(client.query::<Row>(&sql).await)? else {
        defaults.hides_keeper.store(true, Ordering::Relaxed);
        return Ok(());
    };
    for replica in replicas {
        let own = rows.iter().find(|row| row.path == replica.path);
        replica.created = own.map(|row| row.created.clone());
    }
    Ok(())
}

/// `None` if this user may not read the system table, or this version lacks a part of it.
pub fn unless_hidden<T>(answer: Result<T, ClickHouseError>) -> Result<Option<T>, ClickHouseError> {
    match answer {
        Err(error) if error.is_denied() || error.is_unknown_table() => Ok(None),
        Err(error) if error.code() == Some(UNKNOWN_IDENTIFIER) => Ok(None),
        answer => answer.map(Some),
    }
}
