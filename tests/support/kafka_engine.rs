//! ClickHouse's own Kafka table engine, which weir is compared with.

use super::kafka::Topic;
use super::sandbox::Sandbox;

#[derive(Clone, Copy)]
pub enum Parsing {
    /// The usual way: the Kafka table parses each record as JSONEachRow.
    InTable,
    /// The Kafka table passes raw text, and the view parses a block at a time with JSONExtract.
    /// This is faster, but stores a default for a value that does not fit.
    InView,
}

/// Starts moving `topic` into `table` of the sandbox, under the sandbox's group.
pub fn start(sandbox: &Sandbox, topic: &Topic, table: &str, parsing: Parsing, settings: &str) {
    // A dictionary for each record is dear, so LowCardinality is left to the view's insert.
    let columns = sandbox.sql(&format!(
        "SELECT arrayStringConcat(groupArray(concat(name, ' ', \
         replaceAll(type, 'LowCardinality(String)', 'String'))), ', ') FROM system.columns \
         WHERE database = currentDatabase() AND table = '{table}' FORMAT TSVRaw"
    ));
    let (structure, format, select) = match parsing {
        Parsing::InTable => (columns.as_str(), "JSONEachRow", "* FROM queue".to_owned()),
        Parsing::InView => {
            let names = sandbox.sql(&format!(
                "SELECT concat('row.', name, ' AS ', name) FROM system.columns \
                 WHERE database = currentDatabase() AND table = '{table}'"
            ));
            let rows = format!("SELECT JSONExtract(raw, $$Tuple({columns})$$) AS row FROM queue");
            let select = format!("{} FROM ({rows})", names.replace('\n', ", "));
            ("raw String", "RawBLOB", select)
        }
    };
    sandbox.sql(&format!(
        "CREATE TABLE queue ({structure}) ENGINE = Kafka SETTINGS kafka_broker_list = '{}', \
         kafka_topic_list = '{}', kafka_group_name = '{}', kafka_format = '{format}', {settings}",
        sandbox.brokers, topic.name, sandbox.name
    ));
    sandbox.sql(&format!(
        "CREATE MATERIALIZED VIEW queue_view TO {table} AS SELECT {select}"
    ));
}
