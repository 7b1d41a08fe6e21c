//! Compares column types with each other and with values.

pub mod loss;
pub mod widening;
