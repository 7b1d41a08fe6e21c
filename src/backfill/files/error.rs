//! Why a file cannot be read, sorted by what helps.

use std::error::Error;
use std::fmt::{self, Display};

/// How much of another program's message is quoted.
const QUOTED_CHARACTERS: usize = 300;

/// The hint for a changed or damaged file is added by the backfill, which knows the way on.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub struct FileError {
    pub fault: FileFault,
    file: String,
    cause: String,
    /// For a damaged file, it is set only where an undamaged copy would not help.
    hint: Option<&'static str>,
    line: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FileFault {
    /// The file has changed, or is gone.
    Changed,
    Damaged,
    /// Credentials, permissions or limits are in the way.
    Refused,
    Unreachable,
}

impl Display for FileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match (self.fault, self.line) {
            (FileFault::Changed, _) => "is not the file that was listed",
            (FileFault::Unreachable, _) => "is out of reach",
            (FileFault::Damaged, Some(line)) => &format!("cannot be read near line {line}"),
            _ => "cannot be read",
        };
        write!(f, "{} {what}: {}.", self.file, self.cause)?;
        self.hint.iter().try_for_each(|hint| write!(f, " {hint}."))
    }
}

impl FileError {
    fn new(fault: FileFault, file: &str, cause: impl Display, hint: Option<&'static str>) -> Self {
        let cause: String = cause.to_string().chars().take(QUOTED_CHARACTERS).collect();
        Self {
            fault,
            file: printable(file),
            cause: printable(cause.trim_end_matches(['.', ' ', '\n'])),
            hint,
            line: None,
        }
    }

    pub(super) fn changed(file: &str, cause: impl Display) -> Self {
        Self::new(FileFault::Changed, file, cause, None)
    }

    pub(super) fn gone(file: &str) -> Self {
        Self::changed(file, "it is gone")
    }

    pub(super) fn damaged(file: &str, cause: impl Display) -> Self {
        Self::new(FileFault::Damaged, file, cause, None)
    }

    /// The file may be sound, but weir does not read what is in it.
    pub(super) fn unsupported(file: &str, cause: impl Display, hint: &'static str) -> Self {
        Self::new(FileFault::Damaged, file, cause, Some(hint))
    }

    pub(super) fn refused(file: &str, cause: impl Display, hint: &'static str) -> Self {
        Self::new(FileFault::Refused, file, cause, Some(hint))
    }

    pub(super) fn unreachable(file: &str, cause: impl Display) -> Self {
        let hint = "Check the store and the way to it";
        Self::new(FileFault::Unreachable, file, cause, Some(hint))
    }

    pub(super) fn near_line(mut self, number: u64) -> Self {
        self.line.get_or_insert(number);
        self
    }
}

/// The innermost error, which names the cause and, unlike the outer ones, no URL.
pub fn root_cause(mut error: &(dyn Error + 'static)) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}
