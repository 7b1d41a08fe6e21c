//! From a sealed batch to rows in ClickHouse: everything in the pipeline that waits for the server.
//!
//! ```text
//! Sealed ──► inspect tables ──► look up old rows ──► check constraints ──► PreparedInsert ──► send
//!            (and run DDL)                                                      ▲
//! Intent ──► read the records again ──► inspect ──► repeat the lookups ─────────┘ with a CrashCheck
//! ```
//!
//! The pipeline calls [`TableWriter`]. `weir redrive` has no Kafka client, so it calls the two parts
//! that the writer prepares and sends with: [`Inspector`] and [`PreparedInsert`].

mod contents;
mod crash_check;
mod ddl;
mod insert;
mod inspector;
mod lineage;
mod lookup;
mod rebuild;
mod truncate;
mod writer;

pub use contents::BatchContents;
pub use insert::{InsertError, InsertOutcome, PreparedInsert};
pub use inspector::{Inspector, Rejections, Target, Targets, tables_in_reach};
pub use lineage::Lineage;
pub use rebuild::RebuiltBatch;
pub use writer::{InspectRequest, Inspected, Prepared, TableWriter, blank_intent};
