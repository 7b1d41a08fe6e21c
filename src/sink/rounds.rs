//! Looks that begin together share their queries. These cost ClickHouse several times what a small
//! insert does, and hardly more for many tables than for one.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::sync::OnceCell;

use super::catalog::{Catalog, REACH_LIMIT};
use super::target::INSPECTED_AT_ONCE;
use super::{Server, SinkError};
use crate::table::TableName;

/// How long the first look of a round waits for others.
const GATHERING: Duration = Duration::from_millis(1);

/// The round that can still be joined. Its queries have not begun, so they show all that was true
/// when a look joined.
pub type OpenRound = Mutex<Option<Arc<Round>>>;

#[derive(Default)]
pub struct Round {
    roots: Mutex<Vec<TableName>>,
    /// With the number of roots.
    read: OnceCell<(usize, Result<Arc<Catalog>, SinkError>)>,
}

fn with<T, R>(mutex: &Mutex<T>, work: impl FnOnce(&mut T) -> R) -> R {
    work(&mut mutex.lock().unwrap_or_else(PoisonError::into_inner))
}

impl Server {
    /// As [`catalog`](Self::catalog), but it may have other tables too.
    pub(super) async fn shared_catalog(
        &self,
        roots: &[TableName],
    ) -> Result<Arc<Catalog>, SinkError> {
        let round = with(&self.open_round, |open| {
            open.take_if(|it| with(&it.roots, |all| all.len() + roots.len() > INSPECTED_AT_ONCE));
            let round = open.get_or_insert_default();
            with(&round.roots, |all| all.extend_from_slice(roots));
            round.clone()
        });
        // If the look that runs this is cancelled, another of the round runs it again.
        let read = || async {
            tokio::time::sleep(GATHERING).await;
            with(&self.open_round, |open| {
                open.take_if(|it| Arc::ptr_eq(it, &round))
            });
            let all = with(&round.roots, |all| all.clone());
            (all.len(), self.catalog(&all).await.map(Arc::new))
        };
        let (count, read) = round.read.get_or_init(read).await;
        // Another look's table may have failed the queries, or have so many views that they were cut short.
        let is_doubtful = match read {
            Ok(catalog) => catalog.len() > REACH_LIMIT * count,
            Err(error) => error.code().is_some(),
        };
        match is_doubtful && *count > roots.len() {
            true => self.catalog(roots).await.map(Arc::new),
            false => read.clone(),
        }
    }
}
