//! From records to the tables that hold them. No IO and no clock.
//!
//! ```text
//! Record ──► Shape ──► Blueprint ──► CREATE TABLE
//!              └─────► Alteration ──► ALTER TABLE, or a bad record that names its cure
//! ```
//!
//! A type comes from a schema (`declared`) or else from a value (`sampled`). A [`Watcher`] decides
//! which records are worth that work.

mod alteration;
mod cells;
mod column;
mod create_table;
mod declared;
mod evolution;
mod live_view;
mod loss;
mod names;
mod sampled;
mod shape;
#[cfg(test)]
mod tests;
mod watcher;
mod widening;

use std::sync::Arc;

pub use alteration::{Alteration, GUARD_PREFIX, as_announced};
pub use create_table::CreateTable;
pub use live_view::{FOR_TOPIC, LiveView, OWN_COMMENT, VIEW_COMMENT};
pub use shape::Shape;
pub use watcher::Watcher;

use crate::encode::{BadRecord, Options};
use crate::sql::quote_name;

/// A table gets no column beyond this many. Keys that are data, such as ids, would never end.
pub const MAX_COLUMNS: usize = 1000;

#[derive(Clone, Debug)]
pub struct Settings {
    pub options: Options,
    pub is_replicated: bool,
    pub cluster: Option<String>,
    pub topic: String,
    /// The route has `{db}`.
    pub routes_by_database: bool,
    /// The route has `{table}`.
    pub routes_by_table: bool,
}

/// What must happen before a record can be stored.
#[derive(Clone, Debug)]
pub enum Mismatch {
    /// weir runs it by itself.
    Alter(Arc<Alteration>),
    Bad(Box<BadRecord>),
}

/// What follows the name in each statement.
pub fn on_cluster(cluster: Option<&str>) -> String {
    cluster.map_or_else(String::new, |it| format!(" ON CLUSTER {}", quote_name(it)))
}
