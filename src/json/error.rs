//! Says why a text is not the JSON that its reader expects.

use jiter::{JiterError, JiterErrorType, JsonErrorType};

use super::MAX_NESTING;

#[derive(Clone, Debug, thiserror::Error)]
pub enum JsonError {
    #[error("the record nests arrays and objects more than {MAX_NESTING} deep")]
    TooDeep,
    #[error("the record is not valid JSON: {problem} at byte {at}")]
    Syntax { problem: JiterErrorType, at: usize },
    #[error("the record holds {0} where a JSON object is expected")]
    NotAnObject(&'static str),
    /// The value is valid, but it is not the string or array that was asked for.
    #[error("{0}")]
    WrongKind(&'static str),
}

impl From<JiterError> for JsonError {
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
