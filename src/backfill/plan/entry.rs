//! The values of `WEIR_HISTORY` and `WEIR_SWITCH_AT`.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::backfill::files::Pattern;
use crate::backfill::load::MAX_ENTRIES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    /// The rows of a snapshot.
    Rows,
    /// An archive of the topic, in its format.
    Records,
}

#[derive(Clone, Debug)]
pub struct HistoryEntry {
    pub pattern: Pattern,
    /// This is `None` if each file's first lines are to decide.
    pub content: Option<Content>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SwitchAt {
    Auto,
    /// Milliseconds since the epoch.
    Time(i64),
    /// The offset of each partition.
    Offsets(BTreeMap<i32, i64>),
}

impl FromStr for HistoryEntry {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (content, pattern) = match text.split_once(':') {
            Some(("rows", pattern)) => (Some(Content::Rows), pattern),
            Some(("records", pattern)) => (Some(Content::Records), pattern),
            _ => (None, text),
        };
        let pattern = pattern.parse()?;
        Ok(Self { pattern, content })
    }
}

impl HistoryEntry {
    /// A comma between braces belongs to its glob.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, String> {
        let mut depth = 0_usize;
        let ends_entry = |character| {
            match character {
                '{' => depth += 1,
                '}' => depth = depth.saturating_sub(1),
                _ => {}
            }
            character == ',' && depth == 0
        };
        let entries = text.split(ends_entry).map(str::trim);
        let entries = entries.filter(|it| !it.is_empty()).map(str::parse);
        let entries: Vec<_> = entries.collect::<Result<_, _>>()?;
        if !(1..=MAX_ENTRIES).contains(&entries.len()) {
            return Err(format!(
                "expected 1 to {MAX_ENTRIES} paths or globs, with commas"
            ));
        }
        Ok(entries)
    }
}
