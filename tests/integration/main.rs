//! Tests of the `weir` binary from outside, on real Kafka and ClickHouse.

#[path = "../support/mod.rs"]
pub mod support;

mod batches;
mod blocking;
mod chaos;
mod commands_check;
mod commands_redrive;
mod commands_routed;
mod commands_status;
mod commands_verify;
mod commit_metadata;
mod crashes;
mod dead_letters;
mod gaps;
mod harness;
mod in_doubt;
mod old_rows;
mod outages;
mod rebalances;
mod records;
mod resends;
mod rolling_intents;
mod routes;
mod routing;
mod server_crashes;
mod settings;
mod source_transactions;
mod start_and_stop;
mod tables;
mod targets;
mod topics;
mod transactions;
mod truncates;
