//! ClickHouse's own Kafka table engine, which weir is compared with.

use super::kafka::Topic;
use super::sandbox::Sandbox;

/// Starts moving `topic` into `table` of the sandbox, under the sandbox's group.
pub fn start(sandbox: &Sandbox, topic: &Topic, table: &str, settings: &str) {
    sandbox.sql(&format!(
        "CREATE TABLE queue AS {table} ENGINE = Kafka SETTINGS kafka_broker_list = '{}', \
         kafka_topic_list = '{}', kafka_group_name = '{}', kafka_format = 'JSONEachRow', \
         {settings}",
        sandbox.brokers, topic.name, sandbox.name
    ));
    sandbox.sql(&format!(
        "CREATE MATERIALIZED VIEW queue_view TO {table} AS SELECT * FROM queue"
    ));
}
