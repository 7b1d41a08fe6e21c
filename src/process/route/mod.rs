//! Which table a record goes to, if any. No IO and no clock.
//!
//! ```text
//! settings ──► Routing, one a process ──► Route, one a topic ──► Router, one a reader
//! ```
//!
//! A route that the topic alone decides has one table, and costs nothing for each record.

mod bad_route;
mod filter;
mod router;
mod routing;
mod template;
#[cfg(test)]
pub mod tests;

pub use bad_route::BadRoute;
pub use filter::{Filter, SourceNames};
pub use router::{Destination, Router};
pub use routing::{LOST_TOMBSTONES, Route, Routing, Rules};
pub use template::{Mapping, Template};
