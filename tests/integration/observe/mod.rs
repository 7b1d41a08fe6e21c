//! What weir shows to its operator.

mod grafana;
mod metrics;
mod retries;
mod routes;
mod spans;
