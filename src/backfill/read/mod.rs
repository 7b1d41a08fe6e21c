//! From the splits of a load to records.

mod lines;
mod reader;
mod splits;

pub use lines::LineParser;
pub use reader::FileReader;
pub use splits::{ReadOptions, SplitError, Splits, tag_of};
