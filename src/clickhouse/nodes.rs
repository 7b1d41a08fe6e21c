//! One query, asked of the server itself or, through it, of every server of a cluster.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{ClickHouseError, Client};
use crate::sql::{Table, quote_text};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Site<'a> {
    Here,
    Cluster(&'a str),
}

impl<'a> Site<'a> {
    /// Where the table's parts are.
    pub fn of(table: &'a Table) -> Self {
        (table.sharding.as_ref()).map_or(Self::Here, |it| Self::Cluster(&it.cluster))
    }
}

/// By a server's place in `system.clusters`, from 1. The server itself is 0.
pub type ByNode<T> = BTreeMap<u32, T>;

impl Client {
    /// A server that has no rows gives an empty list, and one that does not answer gives none.
    pub async fn ask<Row: DeserializeOwned>(
        &self,
        site: Site<'_>,
        sql: &str,
    ) -> Result<ByNode<Vec<Row>>, ClickHouseError> {
        #[derive(Deserialize)]
        struct Answer {
            node: u32,
            rows: Vec<String>,
        }
        let Site::Cluster(cluster) = site else {
            return Ok([(0, self.query(sql).await?)].into());
        };
        // Each server packs its rows into one, which shows that it has answered.
        let sql = format!(
            "SELECT _shard_num AS node, rows FROM clusterAllReplicas({}, view(SELECT \
             groupArray(formatRow('JSONEachRow', *)) AS rows FROM ({sql}))) \
             SETTINGS skip_unavailable_shards = 1, connections_with_failover_max_tries = 1, \
             use_query_cache = 0",
            quote_text(cluster)
        );
        let unreadable = |error: serde_json::Error| {
            ClickHouseError::Unreachable(format!(
                "a shard's answer is not the JSON asked for ({error})"
            ))
        };
        let unpack = |Answer { node, rows }| {
            let rows = rows.iter().map(|row| serde_json::from_str(row));
            Ok((node, rows.collect::<Result<_, _>>().map_err(unreadable)?))
        };
        let answers = self.for_shards().query(&sql).await?;
        answers.into_iter().map(unpack).collect()
    }
}

/// Adds a query's rows to what is known of each server, and forgets those that did not answer it.
pub fn join<Known, Row>(
    known: &mut ByNode<Known>,
    mut rows: ByNode<Vec<Row>>,
    mut add: impl FnMut(&mut Known, Row),
) {
    known.retain(|node, known| {
        let rows = rows.remove(node);
        rows.map(|rows| rows.into_iter().for_each(|row| add(known, row)))
            .is_some()
    });
}
