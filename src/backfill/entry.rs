//! The values of `WEIR_HISTORY` and `WEIR_SWITCH_AT`.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::files::Pattern;
use super::load::MAX_ENTRIES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    /// A snapshot.
    Rows,
    /// An archive of the topic, in its format.
    Records,
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub pattern: Pattern,
    /// Unless it is left to each file's first lines.
    pub content: Option<Content>,
}

#[derive(Clone, Debug)]
pub struct Entries(pub Vec<Entry>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SwitchAt {
    Auto,
    /// Milliseconds since the epoch.
    Time(i64),
    /// By partition.
    Offsets(BTreeMap<i32, i64>),
}

impl FromStr for Entry {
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

impl FromStr for Entries {
    type Err = String;

    /// A comma between braces belongs to its glob.
    fn from_str(text: &str) -> Result<Self, String> {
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
        match (1..=MAX_ENTRIES).contains(&entries.len()) {
            true => Ok(Self(entries)),
            false => Err(format!(
                "expected 1 to {MAX_ENTRIES} paths or globs, with commas"
            )),
        }
    }
}
