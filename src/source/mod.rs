//! Where records come from.

mod record;

pub use record::{Header, Headers, Partition, Record};
