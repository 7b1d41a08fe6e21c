//! Where records come from.
//!
//! Kafka is reached through three clients. The [`Member`] holds the place in the group and
//! commits, but fetches nothing. A [`Reader`] fetches what it is told to and is in no group, so
//! it may go unpolled for as long as ClickHouse is slow. The [`Cluster`] answers questions.

mod asker;
mod client;
mod cluster;
mod compaction;
mod hang_up;
mod member;
mod raw;
mod reader;
mod security;
mod topics;

pub use client::{BadOptions, Kafka, refusal_of_option};
pub use cluster::{Cluster, Commit, Leaders, Offsets};
pub use compaction::is_compacted;
pub use member::{CommitError, Member, Rebalance};
pub use raw::{Item, Message};
pub use reader::{BEGINNING, Reader};
pub use security::{VARIABLE_PREFIX, is_own_property, variable_of};
pub use topics::{Topics, list_entries};
