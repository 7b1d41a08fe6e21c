//! Moves JSON topics from Kafka into ClickHouse exactly once.

mod changelog;
mod encode;
mod source;
mod table;
