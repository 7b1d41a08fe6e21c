//! What the lineage columns show of an insert in doubt.

use crate::clickhouse::Server;
use crate::delivery::{Insert, Range};
use crate::sql::{Table, quote_text};

/// Without `_topic`, the table is taken to hold one topic.
pub fn lineage_of(table: &Table) -> Option<[&'static str; 3]> {
    let has = |name| table.columns.iter().any(|column| column.name == name);
    let topic = if has("_topic") { "_topic" } else { "" };
    (has("_partition") && has("_offset")).then_some([topic, "_partition", "_offset"])
}

pub async fn evidence(
    clickhouse: &Server,
    topic: &str,
    ranges: &[Range],
    insert: &Insert,
    lineage: Option<[&str; 3]>,
) -> String {
    #[derive(serde::Deserialize)]
    struct Count {
        found: u64,
    }
    let (table, rows) = (&insert.table, insert.fingerprint.rows);
    let Some(lineage @ [.., offset]) = lineage else {
        return format!(
            "It has {rows} rows for {table}, which has no _partition and _offset to find them by"
        );
    };
    let condition = within_ranges(topic, ranges, lineage);
    let sql = format!(
        "SELECT count() AS found FROM {} WHERE {condition}",
        table.quoted()
    );
    match clickhouse.query::<Count>(&sql).await.as_deref() {
        Ok([Count { found }]) => format!("By {offset}, {table} has {found} of its {rows} rows"),
        _ => format!("It has {rows} rows for {table}; count them with: {sql}"),
    }
}

/// The SQL condition for the rows that came from these ranges.
pub fn within_ranges(
    topic: &str,
    ranges: &[Range],
    [topic_column, partition, offset]: [&str; 3],
) -> String {
    let within = ranges.iter().map(
        |Range {
             partition: index,
             start,
             end,
             ..
         }| {
            format!("({partition} = {index} AND {offset} >= {start} AND {offset} < {end})")
        },
    );
    let mut condition = format!("({})", within.collect::<Vec<_>>().join(" OR "));
    if !topic_column.is_empty() {
        condition += &format!(" AND {topic_column} = {}", quote_text(topic));
    }
    condition
}
