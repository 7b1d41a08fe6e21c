//! Records that name their source table, and tables that keep each change as a row.

use serde_json::json;

use crate::support::Sandbox;

/// Maxwell's record for a change to `shop.<table>`.
pub fn maxwell(table: &str, id: impl Into<serde_json::Value>) -> String {
    let row = json!({"id": id.into()});
    json!({"database": "shop", "table": table, "type": "insert", "data": row}).to_string()
}

impl Sandbox {
    /// Creates history tables that `weir verify` can audit. Names are as between backticks.
    #[track_caller]
    pub fn create_histories(&self, tables: &[&str]) {
        for table in tables {
            self.sql(&format!(
                "CREATE TABLE `{table}` (id UInt64, note String, _op String, _topic String, \
                 _partition UInt32, _offset UInt64) ENGINE = MergeTree ORDER BY id \
                 SETTINGS non_replicated_deduplication_window = 1000"
            ));
        }
    }

    /// Each table's ids in order, as in `[1,4] [2]`.
    #[track_caller]
    pub fn ids_in(&self, tables: &[&str]) -> String {
        let ids = |table| self.sql(&format!("SELECT arraySort(groupArray(id)) FROM `{table}`"));
        tables.iter().map(ids).collect::<Vec<_>>().join(" ")
    }
}
