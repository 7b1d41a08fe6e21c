//! The settings for resent events and source transactions.

use std::sync::Arc;

use super::{Args, BadSetting, Config};
use crate::batch::{Allowance, Resends, Window};
use crate::delivery::Digest;
use crate::format::{Dedup, DedupBy, Format};
use crate::kafka::Topics;

impl Config {
    /// `None` unless the topic's resent events are dropped.
    pub fn resends_of(&self, topic: &str, allowance: Arc<Allowance>) -> Option<Resends> {
        let is_of_transactions = self.args.transaction_topic.as_deref() == Some(topic);
        let dedup = self.dedup().filter(|_| !is_of_transactions)?;
        Some(Resends::new(dedup, self.args.format, allowance))
    }

    /// For the windows of all partitions. A rebuild may take half as much on top.
    pub fn window_memory(&self) -> usize {
        window_memory(&self.args)
    }

    /// Zero, unless resent events are dropped.
    pub(super) fn dedup_digest(&self) -> u64 {
        let digest = |Dedup { by, window }| Digest::of(format!("{window} offsets by {by}")).0;
        self.dedup().map_or(0, digest)
    }

    fn dedup(&self) -> Option<Dedup> {
        let (by, window) = (self.args.dedup_by.clone()?, self.args.dedup_window);
        Some(Dedup { by, window })
    }
}

pub fn window_memory(args: &Args) -> usize {
    args.memory_limit / 8
}

pub fn check(args: &Args, topics: &Topics) -> Result<(), BadSetting> {
    let format = args.format.name();
    let problem = match (&args.dedup_by, &args.transaction_topic) {
        (Some(DedupBy::SourcePosition), _) if !args.format.has_positions() => format!(
            "WEIR_DEDUP_BY cannot be source-position: the format {format} has no position that \
             names a change. Use header:NAME or field:PATH"
        ),
        (Some(DedupBy::Key), _) if args.format != Format::Json => format!(
            "WEIR_DEDUP_BY cannot be key: in the format {format} all changes of a row have the \
             same one, and only the first would be kept. Use source-position, header:NAME or \
             field:PATH"
        ),
        (Some(_), _) if Window::most_bytes(args.dedup_window) > window_memory(args) => format!(
            "WEIR_DEDUP_WINDOW cannot be {}: one window would take {} MiB, and all have an eighth \
             of WEIR_MEMORY_LIMIT. Lower the one or raise the other",
            args.dedup_window,
            Window::most_bytes(args.dedup_window).div_ceil(1 << 20)
        ),
        (_, Some(topic)) if !topics.matches(topic) => {
            format!(
                "WEIR_TRANSACTION_TOPIC is {topic:?}, which is not among WEIR_TOPICS. Add it there"
            )
        }
        _ => return Ok(()),
    };
    Err(BadSetting(problem))
}
