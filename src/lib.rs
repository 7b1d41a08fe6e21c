//! Moves JSON topics from Kafka into ClickHouse exactly once.

mod changelog;
mod delivery;
mod encode;
mod source;
mod table;
