//! Tests of the `weir` binary from outside, on real Kafka and ClickHouse.

#[path = "../support/mod.rs"]
pub mod support;

mod harness;
