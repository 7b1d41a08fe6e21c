//! Inspections that begin together share their queries. These cost ClickHouse several times what a
//! small insert does, and hardly more for many tables than for one.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::INSPECTED_AT_ONCE;
use super::entries::{Reach, into_reach, read_own_entries};
use crate::clickhouse::{ClickHouseError, Client};
use crate::sql::TableName;

/// How long the first inspection of a round waits for others.
const GATHERING: Duration = Duration::from_millis(1);

/// The number of tables that a round was asked for, and what it has read.
type Answer = (usize, Result<Arc<Reach>, ClickHouseError>);

#[derive(Default)]
pub struct Rounds {
    /// The round that can still be joined. Its queries have not begun, so they will show all that
    /// was true when an inspection joined.
    open: Mutex<Option<Arc<Round>>>,
}

#[derive(Default)]
struct Round {
    roots: Mutex<Vec<TableName>>,
    answer: OnceCell<Answer>,
}

impl Rounds {
    pub(super) async fn join(&self, client: &Client, roots: &[TableName]) -> Answer {
        let round = {
            let mut open = self.open.lock();
            open.take_if(|round| round.roots.lock().len() + roots.len() > INSPECTED_AT_ONCE);
            let round = open.get_or_insert_default();
            round.roots.lock().extend_from_slice(roots);
            round.clone()
        };
        // If the caller that runs this is cancelled, another of the round runs it again.
        let read = || async {
            tokio::time::sleep(GATHERING).await;
            self.open.lock().take_if(|open| Arc::ptr_eq(open, &round));
            let roots = round.roots.lock().clone();
            let entries = read_own_entries(client, &roots).await;
            (roots.len(), entries.map(into_reach).map(Arc::new))
        };
        round.answer.get_or_init(read).await.clone()
    }
}
