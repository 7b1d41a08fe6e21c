//! What changes only when a server is restarted or reconfigured, and is therefore cached.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Deserialize;

use super::{Client, settings};
use crate::clickhouse::ClickHouseError;
use crate::sql::quote_text;

const MAX_AGE: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
pub struct Defaults {
    pub timezone: String,
    /// Those of [`settings::FIXED`] that this version has.
    pub known_settings: Vec<String>,
    /// Those that meet [`settings::contrary`]. An insert passes on to shards only the settings that
    /// it has to change on this server.
    #[serde(default)]
    pub contrary_settings: Vec<String>,
    pub merge_tree: BTreeMap<String, String>,
    pub replicated_merge_tree: BTreeMap<String, String>,
    /// Set once `system.zookeeper` is refused. It is not asked again until the defaults are read anew.
    #[serde(skip)]
    pub hides_keeper: AtomicBool,
}

#[derive(Default)]
pub struct DefaultsCache(Mutex<Option<(Instant, Arc<Defaults>)>>);

impl DefaultsCache {
    pub async fn get(&self, client: &Client) -> Result<Arc<Defaults>, ClickHouseError> {
        if let Some((read_at, defaults)) = &*self.0.lock()
            && read_at.elapsed() < MAX_AGE
        {
            return Ok(defaults.clone());
        }
        let empty = || ClickHouseError::Unreachable("the answer is empty".into());
        let defaults = Arc::<Defaults>::new(client.query(&query()).await?.pop().ok_or_else(empty)?);
        *self.0.lock() = Some((Instant::now(), defaults.clone()));
        Ok(defaults)
    }

    pub fn clear(&self) {
        *self.0.lock() = None;
    }
}

fn query() -> String {
    let names: Vec<_> = settings::FIXED.iter().map(|it| quote_text(it.0)).collect();
    let table_defaults = |table| {
        format!(
            "(SELECT mapFromArrays(groupArray(name), groupArray(value)) FROM system.{table} \
             WHERE name = 'async_insert' OR name LIKE '%deduplication_window%')"
        )
    };
    format!(
        "SELECT timezone() AS timezone, {} AS merge_tree, {} AS replicated_merge_tree, \
         (SELECT groupArray(name) FROM system.settings WHERE name IN ({})) AS known_settings, \
         (SELECT groupArray(name) FROM system.settings WHERE {}) AS contrary_settings",
        table_defaults("merge_tree_settings"),
        table_defaults("replicated_merge_tree_settings"),
        names.join(", "),
        settings::contrary(),
    )
}
