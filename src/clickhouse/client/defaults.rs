//! What changes only when a server is restarted or reconfigured, and is therefore cached.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;

use serde::Deserialize;

use super::settings;
use crate::sql::quote_text;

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

/// The query for [`Defaults`].
pub fn query() -> String {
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
