//! Turns the bytes of a key or a value into a document, whatever envelope that holds.
//!
//! JSON is the only codec. Another, such as Avro, is a file beside `json.rs` whose type has the
//! same `read`, and [`Codec`] then becomes an enum of the two. Envelopes get only its
//! [`Part`](super::Part)s.

mod connect_schema;
mod json;
mod objects;
mod schema_cache;

#[cfg(test)]
pub use json::count_reads;
pub use json::{JsonCodec as Codec, bare_json};
pub use objects::Objects;
pub use schema_cache::SchemaCache;
