//! Probing the configured servers, and moving a client to the first one that can serve its tables.

use std::time::Duration;

use super::{KnownTable, unshared};
use crate::clickhouse::{Client, TargetError};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Keeps the client on the first server that works. It returns at once if there is only one.
pub async fn monitor_servers(client: Client) {
    let failover = client.failover();
    let mut last_complaint = None;
    while failover.has_several_urls() {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let has_failed = std::mem::take(&mut failover.state.lock().inspection_has_failed);
        let works = !has_failed && client.ping().await.is_ok();
        let complaint = if works {
            // A fallback that works is left only for the first server.
            if failover.index() > 0 {
                choose_among(&client, 1).await.ok();
            }
            None
        } else {
            choose_among(&client, failover.urls.len()).await.err()
        };
        if complaint.is_some() && leave_dead_fallback(&client).await {
            continue;
        }
        if let Some(why) = complaint.as_ref().filter(|_| complaint != last_complaint) {
            tracing::warn!("weir stays with {}. {why}", failover.url());
        }
        last_complaint = complaint;
    }
}

/// Each URL after the first, with whether weir would fail over to it for the tables seen so far.
pub async fn fallback_urls(client: &Client) -> Vec<(&str, Result<(), String>)> {
    let failover = client.failover();
    let ((_, tables), mut found) = (failover.recent_tables(), Vec::new());
    for (index, url) in failover.urls.iter().enumerate().skip(1) {
        found.push((url.as_str(), can_serve(client, index, &tables).await));
    }
    found
}

/// Moves to the first of the first `count` URLs that can serve. The error says what is wrong
/// with each.
async fn choose_among(client: &Client, count: usize) -> Result<(), String> {
    let (failover, mut obstacles) = (client.failover(), Vec::new());
    for (index, url) in failover.urls.iter().enumerate().take(count) {
        let (revision, tables) = failover.recent_tables();
        if let Err(why) = can_serve(client, index, &tables).await {
            obstacles.push(format!("{url}: {why}"));
            continue;
        }
        move_to(client, index, revision);
        return Ok(());
    }
    Err(obstacles.join(". "))
}

/// Returns to the first server if only that one answers. It may have a table that waits, and
/// still serve all the others.
async fn leave_dead_fallback(client: &Client) -> bool {
    let failover = client.failover();
    let revision = failover.state.lock().revision;
    failover.index() > 0
        && client.ping().await.is_err()
        && client.probe(0).ping().await.is_ok()
        && move_to(client, 0, revision)
}

fn move_to(client: &Client, index: usize, revision: u64) -> bool {
    let has_moved = client.failover().switch(index, revision);
    if has_moved {
        client.forget_defaults();
        tracing::warn!("now writing to {}", client.url());
    }
    has_moved
}

async fn can_serve(client: &Client, index: usize, tables: &[KnownTable]) -> Result<(), String> {
    let (probe, is_first) = (client.probe(index), index == 0);
    probe.ping().await.map_err(|error| error.to_string())?;
    if !is_first && tables.is_empty() {
        let why = "weir has seen no table on the first server yet, and cannot tell whether this \
                       one shares them. If it does, put it first in WEIR_CLICKHOUSE_URL";
        return Err(why.into());
    }
    let names = Vec::from_iter(tables.iter().map(|known| known.table.name.clone()));
    let inspections = probe.catalog().inspect_all(&names).await;
    let inspections = inspections.map_err(|error| error.to_string())?;
    for (known, found) in tables.iter().zip(inspections) {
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
