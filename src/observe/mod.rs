//! What an operator sees: the log, the metrics and the status.

mod http;
mod logging;
mod metrics;
mod progress;
mod status;

pub use http::{Shared, serve};
pub use logging::start_logging;
pub use metrics::Metrics;
pub use progress::Progress;
pub use status::{Blocked, Memory, PartitionStatus, Reason, Status};
