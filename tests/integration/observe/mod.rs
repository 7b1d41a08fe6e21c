//! What weir shows to its operator.

mod grafana;
mod metrics;
mod routes;
mod spans;
