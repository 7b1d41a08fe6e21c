//! What an operator sees: the log, the metrics, the spans and the status.

mod gauges;
mod history;
mod http;
mod logging;
mod metrics;
mod progress;
mod spans;
mod status;
mod trouble;

pub use history::{HistoryStatus, Phase, Switch};
pub use http::{Shared, serve};
pub use logging::start_logging;
pub use metrics::Metrics;
pub use progress::Progress;
pub use spans::{Span, Spans};
pub use status::{Blocked, Freshness, Memory, PartitionStatus, Reason, Status};
pub use trouble::Trouble;
