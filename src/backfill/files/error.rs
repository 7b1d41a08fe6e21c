//! Why a file cannot be read, sorted by what helps.

use std::error::Error;
use std::fmt::Display;

/// How much of another program's message is quoted.
const QUOTED_CHARACTERS: usize = 300;

/// The hint for a changed or damaged file is added by the backfill, which knows the way on.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum FileError {
    /// The file has changed, or is gone.
    #[error("{file} is not the file that was listed: {cause}.")]
    Changed { file: String, cause: String },
    #[error("{file} cannot be read{}: {cause}.{}", near(*.line), advice(*.hint))]
    Damaged {
        file: String,
        line: Option<u64>,
        cause: String,
        /// It is set where an undamaged copy of the file would not help.
        hint: Option<&'static str>,
    },
    /// Credentials, permissions or limits are in the way.
    #[error("{file} cannot be read: {cause}. {hint}.")]
    Refused {
        file: String,
        cause: String,
        hint: &'static str,
    },
    #[error("{file} is out of reach: {cause}. Check the store and the way to it.")]
    Unreachable { file: String, cause: String },
}

fn near(line: Option<u64>) -> String {
    line.map(|line| format!(" near line {line}"))
        .unwrap_or_default()
}

fn advice(hint: Option<&str>) -> String {
    hint.map(|hint| format!(" {hint}.")).unwrap_or_default()
}

impl FileError {
    pub(super) fn changed(file: &str, cause: impl Display) -> Self {
        Self::Changed {
            file: printable(file),
            cause: quoted(cause),
        }
    }

    pub(super) fn gone(file: &str) -> Self {
        Self::changed(file, "it is gone")
    }

    pub(super) fn damaged(file: &str, cause: impl Display) -> Self {
        Self::Damaged {
            file: printable(file),
            line: None,
            cause: quoted(cause),
            hint: None,
        }
    }

    /// The file may be sound, but weir does not read what is in it.
    pub(super) fn unsupported(file: &str, cause: impl Display, hint: &'static str) -> Self {
        Self::Damaged {
            file: printable(file),
            line: None,
            cause: quoted(cause),
            hint: Some(hint),
        }
    }

    pub(super) fn refused(file: &str, cause: impl Display, hint: &'static str) -> Self {
        Self::Refused {
            file: printable(file),
            cause: quoted(cause),
            hint,
        }
    }

    pub(super) fn unreachable(file: &str, cause: impl Display) -> Self {
        Self::Unreachable {
            file: printable(file),
            cause: quoted(cause),
        }
    }

    pub(super) fn near_line(mut self, number: u64) -> Self {
        if let Self::Damaged { line, .. } = &mut self {
            line.get_or_insert(number);
        }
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

fn quoted(cause: impl Display) -> String {
    let cause: String = cause.to_string().chars().take(QUOTED_CHARACTERS).collect();
    printable(cause.trim_end_matches(['.', ' ', '\n']))
}
