//! ClickHouse, over HTTP.

mod catalog;
mod error;
mod insert;
mod old_rows;
mod repeatability;
mod rounds;
mod server;
mod settings;
mod target;

pub use error::SinkError;
pub use insert::{InsertFailure, Lease};
pub use old_rows::{OLD_ROWS, Receipt};
pub use server::{Connection, Server};
pub use settings::refusal_of_setting;
pub use target::{Inspection, OwnTable, TRANSACTIONS, TargetError};
