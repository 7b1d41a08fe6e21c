//! Columns in ClickHouse's Native format.

mod buffer;
pub mod dictionary;
mod names;
mod node;
mod number;
mod scalar;
mod time;
mod time_text;
mod value;

pub use buffer::Buffer;
pub use names::FieldNames;
pub use node::{Array, ColumnNode, NodeCompiler, TypedPaths, UnknownZone};
pub use number::{Number, POWERS_OF_TEN, plain_float, push_integer};
pub use scalar::{Literal, Scalar, push_string, push_varint, split_varint, wrong_kind};
pub use time::ALL_DAYS;
#[cfg(test)]
pub use time_text::wall_clock;
pub use time_text::{DAY, EPOCH, WallClock};
pub use value::{BadValue, Unit, Value};
