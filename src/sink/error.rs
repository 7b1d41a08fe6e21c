/// The longest part of a server's answer that is repeated. It can quote whole rows.
const MESSAGE_LIMIT: usize = 600;
const IN_VIEW: &str = "while pushing to view";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SinkError {
    /// No answer, or one that is not ClickHouse's.
    #[error("ClickHouse does not answer: {0}")]
    Unreachable(String),
    #[error("ClickHouse says: {message}")]
    Refused { code: u32, message: String },
    #[error("the insert was held back, because Kafka did not renew its lease in time")]
    HeldBack,
}

impl SinkError {
    /// Whether it passes with no one's help. Everything is retried; the rest is also "blocked".
    pub fn is_transient(&self) -> bool {
        const TRANSIENT: &[u32] = &[
            3,    // UNEXPECTED_END_OF_FILE
            32,   // ATTEMPT_TO_READ_AFTER_EOF
            33,   // CANNOT_READ_ALL_DATA
            159,  // TIMEOUT_EXCEEDED
            202,  // TOO_MANY_SIMULTANEOUS_QUERIES
            203,  // NO_FREE_CONNECTION
            209,  // SOCKET_TIMEOUT
            210,  // NETWORK_ERROR
            216,  // QUERY_WITH_SAME_ID_IS_ALREADY_RUNNING
            225,  // NO_ZOOKEEPER
            236,  // ABORTED
            241,  // MEMORY_LIMIT_EXCEEDED
            242,  // TABLE_IS_READ_ONLY
            243,  // NOT_ENOUGH_SPACE
            252,  // TOO_MANY_PARTS
            285,  // TOO_FEW_LIVE_REPLICAS
            286,  // UNSATISFIED_QUORUM_FOR_PREVIOUS_WRITE
            319,  // UNKNOWN_STATUS_OF_INSERT
            394,  // QUERY_WAS_CANCELLED
            439,  // CANNOT_SCHEDULE_TASK
            473,  // DEADLOCK_AVOIDED
            499,  // S3_ERROR
            745,  // SERVER_OVERLOADED
            999,  // KEEPER_EXCEPTION
            1000, // POCO_EXCEPTION
        ];
        self.code().is_none_or(|code| TRANSIENT.contains(&code)) && !self.is_about_a_value()
    }

    /// Whether ClickHouse raises it before it writes a block to the table named in the INSERT.
    /// A view's table may raise the same code after that.
    pub(super) fn precedes_writing(&self) -> bool {
        const BEFORE_WRITING: &[u32] = &[
            16,  // NO_SUCH_COLUMN_IN_TABLE
            53,  // TYPE_MISMATCH
            60,  // UNKNOWN_TABLE
            70,  // CANNOT_CONVERT_TYPE
            81,  // UNKNOWN_DATABASE
            115, // UNKNOWN_SETTING
            117, // INCORRECT_DATA
            164, // READONLY
            202, // TOO_MANY_SIMULTANEOUS_QUERIES
            252, // TOO_MANY_PARTS
            395, // FUNCTION_THROW_IF_VALUE_IS_NON_ZERO, from the statement's own type check
            452, // SETTING_CONSTRAINT_VIOLATION
            469, // VIOLATED_CONSTRAINT
            497, // ACCESS_DENIED
            516, // AUTHENTICATION_FAILED
        ];
        // A view may have been created since the table was looked at.
        matches!(self, Self::Refused { code, message } if BEFORE_WRITING.contains(code) && !message.contains(IN_VIEW))
    }

    /// Whether a function has refused a value, which blames a row rather than the table.
    pub fn is_about_a_value(&self) -> bool {
        const ABOUT_A_VALUE: &[u32] = &[
            6,   // CANNOT_PARSE_TEXT
            26,  // CANNOT_PARSE_QUOTED_STRING
            27,  // CANNOT_PARSE_INPUT_ASSERTION_FAILED
            32,  // ATTEMPT_TO_READ_AFTER_EOF, for an empty string
            36,  // BAD_ARGUMENTS
            38,  // CANNOT_PARSE_DATE
            41,  // CANNOT_PARSE_DATETIME
            69,  // ARGUMENT_OUT_OF_BOUND
            70,  // CANNOT_CONVERT_TYPE
            72,  // CANNOT_PARSE_NUMBER
            117, // INCORRECT_DATA
            153, // ILLEGAL_DIVISION
            321, // VALUE_IS_OUT_OF_RANGE_OF_DATA_TYPE
            349, // CANNOT_INSERT_NULL_IN_ORDINARY_COLUMN
            376, // CANNOT_PARSE_UUID
            395, // FUNCTION_THROW_IF_VALUE_IS_NON_ZERO
            407, // DECIMAL_OVERFLOW
            467, // CANNOT_PARSE_BOOL
            675, // CANNOT_PARSE_IPV4
            676, // CANNOT_PARSE_IPV6
            691, // UNKNOWN_ELEMENT_OF_ENUM
        ];
        matches!(self, Self::Refused { code, message } if ABOUT_A_VALUE.contains(code) && message.contains("while executing"))
    }

    pub fn is_denied(&self) -> bool {
        const ACCESS_DENIED: u32 = 497;
        self.code() == Some(ACCESS_DENIED)
    }

    pub fn code(&self) -> Option<u32> {
        match self {
            Self::Unreachable(_) | Self::HeldBack => None,
            Self::Refused { code, .. } => Some(*code),
        }
    }

    fn from_response(response: &str) -> Self {
        let one_line = response
            .trim()
            .chars()
            .map(|it| if it.is_control() { ' ' } else { it });
        let mut message: String = one_line.take(MESSAGE_LIMIT).collect();
        if response.contains(IN_VIEW) && !message.contains(IN_VIEW) {
            message += &format!(" … {IN_VIEW}");
        }
        let digits = |rest: &str| {
            rest.split(|it: char| !it.is_ascii_digit())
                .next()?
                .parse()
                .ok()
        };
        match message
            .split_once("Code: ")
            .and_then(|(_, rest)| digits(rest))
        {
            Some(code) => Self::Refused { code, message },
            None => Self::Unreachable(message),
        }
    }
}

impl From<clickhouse::error::Error> for SinkError {
    fn from(error: clickhouse::error::Error) -> Self {
        match error {
            clickhouse::error::Error::BadResponse(response) => Self::from_response(&response),
            other => Self::Unreachable(anyhow::Error::new(other).root_cause().to_string()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_whole_number_is_the_code() {
        let error = SinkError::from_response("Code: 530. DB::Exception: Code: 53.\nx");
        assert_eq!(error.code(), Some(530));
        assert!(!error.precedes_writing() && !error.is_transient());
        assert!(!error.to_string().contains('\n'));
    }

    #[test]
    fn a_view_s_error_follows_the_write_however_long_it_is() {
        let refusal = format!("Code: 53. DB::Exception: {}", "x".repeat(2 * MESSAGE_LIMIT));
        assert!(SinkError::from_response(&refusal).precedes_writing());
        let in_view = format!("{refusal}: while pushing to view d.v");
        assert!(!SinkError::from_response(&in_view).precedes_writing());
    }

    #[test]
    fn a_gateway_s_answer_proves_nothing() {
        let error = SinkError::from_response("502 Bad Gateway");
        assert!(error.is_transient() && !error.precedes_writing());
    }
}
