//! What a record becomes.

pub mod dedup;
mod encoders;
mod evolver;
mod overlap;
pub mod route;

pub use encoders::Tables;
pub use evolver::Evolver;
pub use overlap::Overlap;
