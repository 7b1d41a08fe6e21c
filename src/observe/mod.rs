//! What an operator sees: the log, the metrics, the spans and the status.

mod blocked;
mod gauges;
mod history;
mod http;
mod logging;
pub mod messages;
mod metrics;
mod progress;
mod retry_label;
mod spans;
mod status;

pub use blocked::Blocked;
pub use history::{HistoryStatus, Phase, Switch};
pub use http::{Shared, serve};
pub use logging::start_logging;
pub use metrics::Metrics;
pub use progress::Progress;
pub use retry_label::{RetryKind, RetryLabel, System};
pub use spans::{Span, Spans};
pub use status::{BlockedStatus, Freshness, Memory, PartitionStatus, Reason, Status};
