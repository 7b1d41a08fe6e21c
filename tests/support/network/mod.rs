//! Faults between weir and its servers.

pub mod proxy;
pub mod wire;
