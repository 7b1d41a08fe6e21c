//! Probing the configured servers, and moving a client to the first one that can serve its tables.

use std::time::Duration;

use super::{KnownTable, unshared};
use crate::clickhouse::{Client, TargetError};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct FailoverMonitor {
    client: Client,
}

impl FailoverMonitor {
    pub fn new(client: Client) -> Self {
        Self { client }
    }

    /// Keeps the client on the first server that works. It returns at once if there is only one.
    pub async fn run(self) {
        let failover = self.client.failover();
        let mut last_complaint = None;
        while failover.has_several_urls() {
            tokio::time::sleep(CHECK_INTERVAL).await;
            let works = !failover.take_failure() && self.client.ping().await.is_ok();
            let complaint = if works {
                // A fallback that works is left only for the first server.
                if failover.index() > 0 {
                    self.choose_among(1).await.ok();
                }
                None
            } else {
                self.choose_among(failover.urls.len()).await.err()
            };
            if complaint.is_some() && self.leave_dead_fallback().await {
                continue;
            }
            if let Some(why) = complaint.as_ref().filter(|_| complaint != last_complaint) {
                tracing::warn!("weir stays with {}. {why}", failover.url());
            }
            last_complaint = complaint;
        }
    }

    /// Each URL after the first, with whether weir would fail over to it for the tables seen so far.
    pub async fn fallback_urls(&self) -> Vec<(&str, Result<(), String>)> {
        let failover = self.client.failover();
        let ((_, tables), mut found) = (failover.recent_tables(), Vec::new());
        for (index, url) in failover.urls.iter().enumerate().skip(1) {
            found.push((url.as_str(), self.can_serve(index, &tables).await));
        }
        found
    }

    /// Moves to the first of the first `count` URLs that can serve. The error says what is wrong
    /// with each.
    async fn choose_among(&self, count: usize) -> Result<(), String> {
        let (failover, mut obstacles) = (self.client.failover(), Vec::new());
        for (index, url) in failover.urls.iter().enumerate().take(count) {
            let (revision, tables) = failover.recent_tables();
            if let Err(why) = self.can_serve(index, &tables).await {
                obstacles.push(format!("{url}: {why}"));
                continue;
            }
            self.move_to(index, revision);
            return Ok(());
        }
        Err(obstacles.join(". "))
    }

    /// Returns to the first server if only that one answers. It may have a table that waits, and
    /// still serve all the others.
    async fn leave_dead_fallback(&self) -> bool {
        let failover = self.client.failover();
        let revision = failover.state.lock().revision;
        failover.index() > 0
            && self.client.ping().await.is_err()
            && self.client.probe(0).ping().await.is_ok()
            && self.move_to(0, revision)
    }

    fn move_to(&self, index: usize, revision: u64) -> bool {
        let has_moved = self.client.failover().switch(index, revision);
        if has_moved {
            self.client.forget_defaults();
            tracing::warn!("now writing to {}", self.client.url());
        }
        has_moved
    }

    async fn can_serve(&self, index: usize, tables: &[KnownTable]) -> Result<(), String> {
        let (probe, is_first) = (self.client.probe(index), index == 0);
        probe.ping().await.map_err(|error| error.to_string())?;
        if !is_first && tables.is_empty() {
            let why = "weir has seen no table on the first server yet, and cannot tell whether this \
                       one shares them. If it does, put it first in WEIR_CLICKHOUSE_URL";
            return Err(why.into());
        }
        let names: Vec<_> = tables
            .iter()
            .map(|known| known.table.name.clone())
            .collect();
        let inspections = probe.catalog().inspect_all(&names).await;
        for (known, found) in tables
            .iter()
            .zip(inspections.map_err(|error| error.to_string())?)
        {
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
}
