//! ClickHouse, over HTTP.

pub mod access;
mod address;
mod assess;
mod catalog;
mod catch_up;
mod error;
mod failover;
mod hazards;
mod insert;
mod nodes;
mod old_rows;
mod own_rows;
mod repeatability;
mod replicas;
mod rounds;
mod server;
mod settings;
mod sharded_table;
mod shards;
mod stores;
mod target;
#[cfg(test)]
mod tests;

pub use error::{ClickHouseError, TargetError};
pub use insert::{InsertFailure, Lease};
pub use nodes::Site;
pub use old_rows::{OLD_ROWS, Receipt};
pub use server::{Client, Connection};
pub use settings::{reason_to_ignore, refusal_of_setting};
pub use target::{Inspection, OwnTable, TRANSACTIONS};
