//! ClickHouse's own Kafka table engine, which weir is compared with.

use super::kafka::Topic;
use super::sandbox::Sandbox;

/// Starts moving `topic` into `table` of the sandbox, under the sandbox's group.
pub fn start(sandbox: &Sandbox, topic: &Topic, table: &str, settings: &str) {
    // The engine parses each record into columns of its own, and building a dictionary for each
    // would take most of its time. The view converts whole blocks instead.
    let columns = sandbox.sql(&format!(
        "SELECT arrayStringConcat(groupArray(concat(name, ' ', \
         replaceAll(type, 'LowCardinality(String)', 'String'))), ', ') FROM system.columns \
         WHERE database = currentDatabase() AND table = '{table}' FORMAT TSVRaw"
    ));
    sandbox.sql(&format!(
        "CREATE TABLE queue ({columns}) ENGINE = Kafka SETTINGS kafka_broker_list = '{}', \
         kafka_topic_list = '{}', kafka_group_name = '{}', kafka_format = 'JSONEachRow', \
         {settings}",
        sandbox.brokers, topic.name, sandbox.name
    ));
    sandbox.sql(&format!(
        "CREATE MATERIALIZED VIEW queue_view TO {table} AS SELECT * FROM queue"
    ));
}
