//! Which of several URLs is in use.
//!
//! The first is the home of every table. Another is used only for a table that has shown the same
//! token logs on both, so an insert means the same whichever gets it. Three rules keep that true
//! across a switch:
//!
//! 1. weir leaves only for a server that shares every table in recent use.
//! 2. Away from the first server, a look fails for any table that is not shared, and no table is
//!    created or changed.
//! 3. A look or a lookup during which the server has changed fails.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::{ClickHouseError, Client, Inspection, TargetError};
use crate::delivery::Digest;
use crate::sql::{Table, TableName};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A table that was last seen this long before the latest look does not hold weir back.
const RECENT: Duration = Duration::from_secs(3600);
/// Beyond it, those that are not recent are forgotten. Such a table waits for the first server.
const MAX_KNOWN: usize = 10_000;

#[derive(Default)]
pub struct Choice(Mutex<State>);

#[derive(Default)]
struct State {
    index: usize,
    /// It only compares one server with the first, and never moves.
    is_probe: bool,
    switches: u64,
    /// As the first server last showed them.
    known: BTreeMap<TableName, Known>,
    /// Grows whenever `known` says something new.
    revision: u64,
    look_has_failed: bool,
}

#[derive(Clone)]
struct Known {
    table: Arc<Table>,
    token_logs: Result<Digest, TableName>,
    seen: Instant,
}

/// The time since [`Client::stay`].
pub struct Stay<'a> {
    server: &'a Client,
    switches: u64,
}

impl Choice {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    pub fn index(&self) -> usize {
        self.lock().index
    }
}

impl State {
    fn remember(&mut self, found: &Inspection) {
        if self.known.len() >= MAX_KNOWN && !self.known.contains_key(&found.table.name) {
            // Never one whose batch may still be about to leave.
            self.known.retain(|_, it| it.seen.elapsed() < RECENT);
        }
        let known = Known {
            table: found.table.clone(),
            token_logs: found.token_logs.clone(),
            seen: Instant::now(),
        };
        let before = self.known.insert(found.table.name.clone(), known);
        let is_same = |it: Known| {
            (&it.table, &it.token_logs) == (&found.table, &found.token_logs)
                && it.seen.elapsed() < RECENT
        };
        self.revision += u64::from(!before.is_some_and(is_same));
    }

    fn recent(&self) -> BTreeMap<TableName, Known> {
        let latest = self.known.values().map(|it| it.seen).max();
        let is_recent = |it: &Known| latest.is_some_and(|latest| latest - it.seen < RECENT);
        let recent = self.known.iter().filter(|(_, it)| is_recent(it));
        (recent.map(|(name, it)| (name.clone(), it.clone()))).collect()
    }
}

impl Known {
    /// Why an insert through the other server may not stand in for one through the first.
    fn difference(&self, other: &Inspection) -> Option<String> {
        let name = &self.table.name;
        match &self.token_logs {
            Err(store) => Some(unshared(store)),
            logs => (*logs != other.token_logs).then(|| {
                format!(
                    "{name} has other tokens there. It needs the same path in Keeper or the same \
                     shards, views with the same UUIDs, and for a Replicated table SELECT on \
                     system.zookeeper"
                )
            }),
        }
    }
}

fn unshared(store: &TableName) -> String {
    format!(
        "{store} is on the first server alone. Make it Replicated, with SELECT on \
         system.replicas, or Distributed"
    )
}

impl Stay<'_> {
    /// Fails if the queries since may have gone to two servers.
    pub fn check(&self) -> Result<(), ClickHouseError> {
        self.check_in(&self.server.choice.lock())
    }

    fn check_in(&self, state: &State) -> Result<(), ClickHouseError> {
        let moved = || ClickHouseError::Waiting("weir has just moved to another server".into());
        (state.switches == self.switches)
            .then_some(())
            .ok_or_else(moved)
    }

    /// Passes on what a look has found, if the table may be written through the server in use.
    pub(super) fn vouch(
        &self,
        name: &TableName,
        found: Result<Inspection, TargetError>,
    ) -> Result<Inspection, TargetError> {
        let mut state = self.server.choice.lock();
        if state.is_probe || !self.server.has_several_urls() {
            return found;
        }
        self.check_in(&state)?;
        let obstacle = match (&found, state.index) {
            (Err(TargetError::ClickHouse(_)), _) => {
                state.look_has_failed = true;
                return found;
            }
            (Ok(found), 0) => {
                state.remember(found);
                None
            }
            (Err(_), 0) => None,
            (Ok(found), _) => match state.known.get_mut(name) {
                Some(known) => {
                    known.seen = Instant::now();
                    known.difference(found)
                }
                None => Some("weir has not seen it on both".to_owned()),
            },
            (Err(error), _) => Some(error.to_string()),
        };
        let (urls, index) = (self.server.urls(), state.index);
        match obstacle {
            None => found,
            Some(why) => Err(TargetError::ClickHouse(ClickHouseError::Waiting(format!(
                "{name} waits for {}, and is not written through {}: {why}",
                urls[0], urls[index]
            )))),
        }
    }
}

impl Client {
    fn urls(&self) -> &[String] {
        self.connection.access.urls()
    }

    pub(super) fn has_several_urls(&self) -> bool {
        self.urls().len() > 1
    }

    /// Of the server in use, without credentials.
    pub fn url(&self) -> &str {
        &self.urls()[self.choice.index()]
    }

    /// Begins queries whose answers must all come from one server.
    pub fn stay(&self) -> Stay<'_> {
        Stay {
            server: self,
            switches: self.choice.lock().switches,
        }
    }

    /// The index of the first URL, or an error while another is in use.
    pub(super) fn home(&self) -> Result<usize, ClickHouseError> {
        match self.choice.index() {
            0 => Ok(0),
            _ => Err(ClickHouseError::Waiting(format!(
                "weir changes tables only through {}, which is away",
                self.urls()[0]
            ))),
        }
    }

    /// Moves to the first server that works, for as long as it is polled.
    pub async fn keep_choosing(self) {
        let mut last_complaint = None;
        while self.has_several_urls() {
            tokio::time::sleep(CHECK_INTERVAL).await;
            let look_has_failed = std::mem::take(&mut self.choice.lock().look_has_failed);
            let works = !look_has_failed && self.ping().await.is_ok();
            let complaint = match (self.choice.index(), works) {
                (0, true) => None,
                (_, true) => self.choose_among(1).await.err().and(None),
                (_, false) => self.choose_among(self.urls().len()).await.err(),
            };
            if complaint.is_some() && self.leaves_dead_stand_in().await {
                continue;
            }
            if let Some(why) = complaint.as_ref().filter(|_| complaint != last_complaint) {
                tracing::warn!("weir stays with {}. {why}", self.url());
            }
            last_complaint = complaint;
        }
    }

    /// Otherwise says what is wrong with each.
    async fn choose_among(&self, count: usize) -> Result<(), String> {
        let mut obstacles = Vec::new();
        for (index, url) in self.urls().iter().enumerate().take(count) {
            let (revision, recent) = {
                let state = self.choice.lock();
                (state.revision, state.recent())
            };
            if let Err(why) = self.probe(index).can_serve(&recent).await {
                obstacles.push(format!("{url}: {why}"));
                continue;
            }
            self.move_to(index, revision).await;
            return Ok(());
        }
        Err(obstacles.join(". "))
    }

    /// The first server may have a table that waits, and still serve all the others.
    async fn leaves_dead_stand_in(&self) -> bool {
        let revision = self.choice.lock().revision;
        self.choice.index() > 0
            && self.ping().await.is_err()
            && self.probe(0).ping().await.is_ok()
            && self.move_to(0, revision).await
    }

    async fn move_to(&self, index: usize, revision: u64) -> bool {
        let has_moved = self.switch(index, revision);
        if has_moved {
            self.forget_defaults().await;
            tracing::warn!("now writing to {}", self.urls()[index]);
        }
        has_moved
    }

    fn switch(&self, index: usize, revision: u64) -> bool {
        let mut state = self.choice.lock();
        let moves = state.index != index && state.revision == revision;
        if moves {
            (state.index, state.switches) = (index, state.switches + 1);
        }
        moves
    }

    fn probe(&self, index: usize) -> Self {
        let probe = Self::new((*self.connection).clone());
        *probe.choice.lock() = State {
            index,
            is_probe: true,
            ..State::default()
        };
        probe
    }

    async fn can_serve(&self, tables: &BTreeMap<TableName, Known>) -> Result<(), String> {
        let is_first = self.choice.index() == 0;
        self.ping().await.map_err(|error| error.to_string())?;
        if !is_first && tables.is_empty() {
            return Err(
                "weir has seen no table on the first server yet, and cannot tell whether \
                        this one shares them. If it does, put it first in WEIR_CLICKHOUSE_URL"
                    .into(),
            );
        }
        let names: Vec<_> = tables.keys().cloned().collect();
        let found = self.inspect_all(&names).await;
        for (known, found) in tables.values().zip(found.map_err(|it| it.to_string())?) {
            let obstacle = match found {
                Err(TargetError::ClickHouse(error)) => Some(error.to_string()),
                _ if is_first => None,
                Err(error) => Some(match &known.token_logs {
                    Err(store) => unshared(store),
                    Ok(_) => error.to_string(),
                }),
                Ok(found) => known.difference(&found).or_else(|| {
                    let name = &known.table.name;
                    (found.table != known.table)
                        .then(|| format!("{name} has other columns there, or another time zone"))
                }),
            };
            obstacle.map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    /// For each URL after the first, whether weir would fail over to it for the tables seen so far.
    pub async fn stand_ins(&self) -> Vec<(&str, Result<(), String>)> {
        let (recent, mut found) = (self.choice.lock().recent(), Vec::new());
        for (index, url) in self.urls().iter().enumerate().skip(1) {
            found.push((url.as_str(), self.probe(index).can_serve(&recent).await));
        }
        found
    }
}
