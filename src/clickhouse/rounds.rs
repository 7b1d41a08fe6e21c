//! Looks that begin together share their queries. These cost ClickHouse several times what a small
//! insert does, and hardly more for many tables than for one.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::catalog::{Catalog, REACH_LIMIT, catalog_of, reach_of};
use super::target::INSPECTED_AT_ONCE;
use super::{ClickHouseError, Client};
use crate::sql::TableName;

/// How long the first look of a round waits for others.
const GATHERING: Duration = Duration::from_millis(1);

/// The round that can still be joined. Its queries have not begun, so they show all that was true
/// when a look joined.
pub type OpenRound = Mutex<Option<Arc<Round>>>;

#[derive(Default)]
pub struct Round {
    roots: Mutex<Vec<TableName>>,
    /// With the number of roots.
    read: OnceCell<(usize, Result<Arc<Catalog>, ClickHouseError>)>,
}

impl Client {
    /// As [`catalog`](Self::catalog), but it may have other tables too.
    pub(super) async fn shared_catalog(
        &self,
        roots: &[TableName],
    ) -> Result<Arc<Catalog>, ClickHouseError> {
        let round = {
            let mut open = self.open_round.lock();
            open.take_if(|it| it.roots.lock().len() + roots.len() > INSPECTED_AT_ONCE);
            let round = open.get_or_insert_default();
            round.roots.lock().extend_from_slice(roots);
            round.clone()
        };
        // If the look that runs this is cancelled, another of the round runs it again.
        let read = || async {
            tokio::time::sleep(GATHERING).await;
            (self.open_round.lock()).take_if(|it| Arc::ptr_eq(it, &round));
            let all = round.roots.lock().clone();
            let entries = self.own_entries(&all).await;
            (all.len(), entries.map(|it| Arc::new(catalog_of(it))))
        };
        let (count, read) = round.read.get_or_init(read).await;
        // Another look's table may have failed the queries, or have so many views that they were cut short.
        let is_doubtful = match read {
            Ok(catalog) => catalog.len() > REACH_LIMIT * count,
            Err(error) => error.code().is_some(),
        };
        // A shard that hangs must not hold up the round.
        let has_shards = read.as_ref().is_ok_and(|all| {
            let mut reaches = roots.iter().flat_map(|it| reach_of(it, all).into_values());
            reaches.any(|it| it.is_distributed())
        });
        match has_shards || (is_doubtful && *count > roots.len()) {
            true => self.catalog(roots).await.map(Arc::new),
            false => read.clone(),
        }
    }
}
