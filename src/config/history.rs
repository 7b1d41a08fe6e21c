//! The settings for history files.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::runtime::Handle;

use super::values::{self, List};
use super::{Args, BadSetting, Config, Start};
use crate::backfill::files::{Limits, Stores};
use crate::backfill::{Entries, Reading, SwitchAt};
use crate::delivery::Digest;
use crate::format::{Format, MAX_RECORD_BYTES, TimeField};
use crate::kafka::Topics;
use crate::record::RecordId;

const HISTORY: &str = "History";

#[derive(clap::Args)]
pub struct HistoryArgs {
    /// Files that a new group loads before it reads the topic: paths or globs in their order, with
    /// commas. rows: or records: in front of one says what its files hold
    #[arg(id = "history", long, help_heading = HISTORY, value_name = "LIST")]
    pub entries: Option<Entries>,

    /// Where the topic takes over: auto, a time such as 2026-01-31T12:00:00Z, or PARTITION:OFFSET
    /// with commas
    #[arg(long, help_heading = HISTORY, value_name = "WHERE", default_value = "auto")]
    #[arg(value_parser = switch_at)]
    pub switch_at: SwitchAt,

    /// The field whose time decides whether the files or the topic own a record. Of several paths
    /// with commas, the first that a record has counts
    #[arg(long, help_heading = HISTORY, value_name = "PATH")]
    pub history_time_field: Option<TimeField>,

    /// How far that time may be out of order [default: half of the overlap, up to 1h]
    #[arg(long, help_heading = HISTORY, value_name = "TIME", value_parser = values::duration)]
    pub switch_tolerance: Option<Duration>,

    /// The size of the ranges into which a large file is split
    #[arg(long, help_heading = HISTORY, value_name = "SIZE", default_value = "16MiB")]
    #[arg(value_parser = values::size::<1024>)]
    pub history_split_bytes: usize,

    /// Go on with changed files, by the tags that the log prints, with commas
    #[arg(long, help_heading = HISTORY, value_name = "LIST")]
    pub history_accept: Option<List<Digest>>,
}

impl Config {
    /// The topic that `WEIR_HISTORY` comes before.
    pub fn history_topic(&self) -> Option<&str> {
        let topic = self.topics.names.first().map(String::as_str);
        topic.filter(|_| self.args.history.entries.is_some())
    }

    /// Reading a file is partly waiting for its store.
    pub fn history_readers(&self) -> usize {
        let affordable = (self.args.memory_limit >> 26).max(2);
        (self.workers() + 3).min(affordable)
    }

    /// For pieces that are read ahead. The readers' own buffers may take as much again.
    pub fn history_memory(&self) -> usize {
        self.reader_memory() / 2
    }

    pub fn history_reading(&self, topic: &str, runtime: &Handle) -> Reading {
        let memory = self.history_memory() / self.history_readers();
        // Each worker's share of a piece must be worth a thread.
        let chunk_bytes = (self.workers() << 18).min(memory / 8);
        Reading {
            topic: topic.into(),
            format: self.args.format,
            stores: Stores::new(runtime.clone()),
            limits: Limits {
                chunk_bytes,
                line_bytes: MAX_RECORD_BYTES,
                memory,
            },
            accepted: (self.args.history.history_accept.clone()).map_or_else(Vec::new, |it| it.0),
        }
    }
}

fn switch_at(text: &str) -> Result<SwitchAt, &'static str> {
    let pair = |entry: &str| match entry.trim().split_once(':') {
        Some((index, offset)) => Some((index.parse().ok()?, offset.parse().ok()?)),
        None => (entry.trim().parse::<RecordId>().ok()).map(|it| (it.partition.index, it.offset)),
    };
    let offsets = || {
        let pairs: Vec<(i32, i64)> = text.split(',').map(pair).collect::<Option<_>>()?;
        let offsets = BTreeMap::from_iter(pairs.iter().copied());
        let is_plausible =
            |(index, offset): &(i32, i64)| *index >= 0 && (0..1 << 60).contains(offset);
        (offsets.len() == pairs.len() && pairs.iter().all(is_plausible)).then_some(offsets)
    };
    match text.parse() {
        _ if text == "auto" => Ok(SwitchAt::Auto),
        Ok(Start::Time(time_ms)) => Ok(SwitchAt::Time(time_ms)),
        _ => offsets().map(SwitchAt::Offsets).ok_or(
            "expected auto, a time such as 2026-01-31T12:00:00Z, or an offset for each partition, \
             as in 0:1200,1:1340",
        ),
    }
}

pub fn check(args: &Args, topics: &Topics) -> Result<(), BadSetting> {
    let history = &args.history;
    let problem = match (&history.switch_at, &history.history_time_field) {
        _ if history.entries.is_none() => return Ok(()),
        _ if topics.names.len() != 1 || !topics.patterns.is_empty() => {
            "WEIR_HISTORY comes before one topic, so WEIR_TOPICS must be one name. Give other \
             topics a weir and a group of their own"
        }
        _ if args.version_epoch == 0 && args.format != Format::Json => {
            "WEIR_VERSION_EPOCH cannot be 0 with WEIR_HISTORY, whose rows take the epoch before"
        }
        (SwitchAt::Offsets(_), Some(_)) => {
            "WEIR_HISTORY_TIME_FIELD cuts at a time, and WEIR_SWITCH_AT gives offsets. Take one out"
        }
        (_, None) if history.switch_tolerance.is_some() => {
            "WEIR_SWITCH_TOLERANCE is about WEIR_HISTORY_TIME_FIELD, which is not set"
        }
        _ => return Ok(()),
    };
    Err(BadSetting(problem.into()))
}
