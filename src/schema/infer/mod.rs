//! Infers a row's fields, types and key from records.

pub mod declared;
pub mod fields;
pub mod sampled;
pub mod shape;
