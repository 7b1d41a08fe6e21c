//! Moves JSON topics from Kafka into ClickHouse exactly once.

mod changelog;
mod delivery;
mod encode;
#[cfg(test)]
mod simulator;
mod source;
mod table;
