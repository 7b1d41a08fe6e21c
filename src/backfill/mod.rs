//! Files that are loaded before a topic is read.
//!
//! ```text
//! files ──► listing ──► seam ──► Load ──► table          once, by the owner of partition 0
//!                                 │
//! files ──► Splits ──► Pieces ──► Feed ──► batcher          by each owner, for its partitions
//!                                 │
//! commits ◄──► Bookmark ◄──► Tracker ◄──► Delivery        how far each has come
//! ```

mod bookmark;
mod ends;
mod entry;
mod feed;
pub mod files;
mod listing;
mod load;
mod piece;
mod seam;
mod shape;
mod splits;
mod status;
mod table;
mod tracker;

pub use bookmark::{Bookmark, Stored, stored_of, topic_with_history};
pub use ends::{Basis, Ends, ends_in_snapshot};
pub use entry::{Content, Entries, Entry, SwitchAt};
pub use feed::Feed;
pub use listing::{Lister, PlanError};
pub use load::{Listed, Load, position, split_and_line};
pub use seam::{Destination, Draft, Probe, Topic, show_time};
pub use splits::{Failure, Reading, Splits};
pub use table::HistoryTable;
#[cfg(test)]
pub use tracker::Course;
pub use tracker::{Need, Tracker};
