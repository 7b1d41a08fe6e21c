//! Clients with which a test writes to Kafka and ClickHouse and reads from them.

pub mod clickhouse;
pub mod kafka;
pub mod producer;
