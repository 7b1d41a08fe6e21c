//! Moves JSON topics from Kafka into ClickHouse exactly once.
//!
//! ```text
//! source ──► route ──► changelog ──► encode ──► batch ──► delivery ──► sink
//! ```
//!
//! The five in the middle do no IO and read no clock. `run` joins them to the two at the ends.
//! The product is the `weir` command, and [`main`] is all that the library offers.

// Readings of the clock are handed around, so a later call may bring an earlier one.
#![deny(clippy::unchecked_time_subtraction)]

mod backfill;
mod backoff;
mod batch;
mod cli;
mod clickhouse;
mod columns;
mod commands;
mod config;
mod delivery;
#[cfg(test)]
mod documented;
mod encode;
mod error;
mod format;
mod json;
mod kafka;
mod observe;
mod pipeline;
mod position;
mod process;
mod record;
mod schema;
mod secrets;
#[cfg(test)]
mod simulator;
mod sql;
mod task;
mod write;

pub use cli::main;
