//! From the settings, the files and the topic to a load: which files, and where the switch is.

mod draft;
mod ends;
mod entry;
mod line_format;
mod listing;
mod switch_point;

pub use draft::Drafter;
pub use ends::SwitchBasis;
pub use entry::{Content, HistoryEntry, SwitchAt};
pub use line_format::{LineFormat, Wrapping, is_envelope};
pub use listing::{Lister, PlanError};
pub use switch_point::show_time;
