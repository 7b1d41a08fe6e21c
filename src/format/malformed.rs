use jiter::{JiterError, JiterErrorType, JsonErrorType, Peek};

use super::{MAX_NESTING, MAX_RECORD_BYTES};
use crate::record::LineError;

/// Why a record has no rows for any table.
#[derive(Debug, thiserror::Error)]
pub enum Malformed {
    #[error("the record has {0} bytes, over the limit of {limit} MiB", limit = MAX_RECORD_BYTES >> 20)]
    TooLarge(usize),
    #[error("the record nests arrays and objects more than {MAX_NESTING} deep")]
    TooDeep,
    #[error(
        "the record is not JSON: it starts with a zero byte, as a schema registry's framing does"
    )]
    Framed,
    #[error("the record is not JSON: it is not UTF-8 at byte {at}")]
    NotUtf8 { at: usize },
    #[error("the record is not valid JSON: {problem} at byte {at}")]
    Syntax { problem: JiterErrorType, at: usize },
    #[error("the record holds {0} where a JSON object is expected")]
    NotAnObject(&'static str),
    #[error("the record is not in the format that WEIR_FORMAT names: {0}")]
    Envelope(&'static str),
    #[error("the record is a plain object, with no envelope")]
    NoEnvelope,
    #[error("the record's key cannot be read: {0}")]
    Key(Box<Malformed>),
    #[error(transparent)]
    Line(LineError),
}

impl Malformed {
    #[cold]
    pub fn not_an_object(found: Peek) -> Self {
        Self::NotAnObject(match found {
            Peek::Null => "null",
            Peek::True | Peek::False => "a boolean",
            Peek::String => "a string",
            Peek::Array => "an array",
            _ => "a number",
        })
    }

    #[cold]
    pub(super) fn in_key(self) -> Self {
        Self::Key(Box::new(self))
    }
}

impl From<JiterError> for Malformed {
    #[cold]
    fn from(error: JiterError) -> Self {
        match error.error_type {
            JiterErrorType::JsonError(JsonErrorType::RecursionLimitExceeded) => Self::TooDeep,
            problem => Self::Syntax {
                problem,
                at: error.index,
            },
        }
    }
}
