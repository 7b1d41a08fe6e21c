//! A history load in /status. Its field names are a promise to users, and `weir_history` stores it.

use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

/// How many offsets a sentence lists.
const OFFSETS_SHOWN: usize = 12;

/// How far the whole group has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HistoryStatus {
    pub topic: String,
    pub phase: Phase,
    pub load: Option<String>,
    pub files: usize,
    pub splits: usize,
    pub splits_done: usize,
    /// The size of the files. While planning, it is the size of those searched for their end.
    pub bytes: u64,
    pub bytes_done: u64,
    pub seconds_left: Option<u64>,
    pub switch: Option<Switch>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Planning,
    Files,
    Live,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Switch {
    /// The offset at which each partition switches.
    pub offsets: Vec<i64>,
    /// The time of the switch, in the form of RFC 3339.
    pub time: Option<String>,
    pub time_field: Option<String>,
    pub tolerance_seconds: Option<f64>,
    /// The time from the files' last commit to the first answer from the topic.
    pub took_seconds: Option<f64>,
}

impl fmt::Display for HistoryStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (done, all) = (ByteSize(self.bytes_done), ByteSize(self.bytes));
        let splits = format!("{} of {} splits", self.splits_done, self.splits);
        write!(f, "the history of {} ", self.topic)?;
        match self.phase {
            Phase::Planning if self.bytes == 0 => write!(f, "is being listed")?,
            Phase::Planning => write!(f, "is being searched for its end: {done} of {all}")?,
            Phase::Files => write!(f, "is loading: {splits}, {done} of {all}")?,
            Phase::Live => write!(f, "is loaded: {splits}, {all}")?,
        }
        self.seconds_left.iter().try_for_each(|seconds| {
            let left = humantime::format_duration(Duration::from_secs(*seconds));
            write!(f, ", about {left} left")
        })
    }
}

impl fmt::Display for Switch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let offsets = self.offsets.iter().enumerate().take(OFFSETS_SHOWN);
        let offsets = Vec::from_iter(offsets.map(|(index, offset)| format!("{index}:{offset}")));
        write!(f, "the switch is at offsets {}", offsets.join(","))?;
        if self.offsets.len() > OFFSETS_SHOWN {
            write!(f, " and more")?;
        }
        match (&self.time, &self.time_field, self.tolerance_seconds) {
            (Some(time), Some(field), Some(tolerance)) => write!(
                f,
                ", and the files own what has {field} before {time}, with a tolerance of {tolerance} s"
            )?,
            (Some(time), ..) => write!(f, ", for {time}")?,
            _ => {}
        }
        (self.took_seconds.iter()).try_for_each(|seconds| write!(f, ". It took {seconds:.3} s"))
    }
}
