//! What went wrong in a step that is tried again, in few enough words to be a label.

use crate::clickhouse::{ClickHouseError, TargetError};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// Listing the topics, or asking where they begin and end.
    Survey,
    /// Reading the committed offsets.
    Offsets,
    Commit,
    /// Reading a batch's records again.
    Reread,
    Unreachable,
    /// The server answers, but a shard or a replica behind it is not ready.
    Waiting,
    Timeout,
    TooManyParts,
    Memory,
    DiskFull,
    Overloaded,
    Replication,
    Denied,
    Lease,
    Table,
    Other,
}

impl Trouble {
    const OF_CLICKHOUSE: &[Self] = &[
        Self::Unreachable,
        Self::Waiting,
        Self::Timeout,
        Self::TooManyParts,
        Self::Memory,
        Self::DiskFull,
        Self::Overloaded,
        Self::Replication,
        Self::Denied,
        Self::Lease,
        Self::Table,
        Self::Other,
    ];

    pub(super) const BY_CAUSE: [(&str, &[Self]); 3] = [
        (
            "kafka",
            &[Self::Survey, Self::Offsets, Self::Commit, Self::Reread],
        ),
        ("clickhouse", Self::OF_CLICKHOUSE),
        ("insert", Self::OF_CLICKHOUSE),
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Survey => "survey",
            Self::Offsets => "offsets",
            Self::Commit => "commit",
            Self::Reread => "reread",
            Self::Unreachable => "unreachable",
            Self::Waiting => "waiting",
            Self::Timeout => "timeout",
            Self::TooManyParts => "too_many_parts",
            Self::Memory => "memory",
            Self::DiskFull => "disk_full",
            Self::Overloaded => "overloaded",
            Self::Replication => "replication",
            Self::Denied => "denied",
            Self::Lease => "lease",
            Self::Table => "table",
            Self::Other => "other",
        }
    }
}

impl From<&ClickHouseError> for Trouble {
    fn from(error: &ClickHouseError) -> Self {
        match error.code() {
            None if matches!(error, ClickHouseError::HeldBack) => Self::Lease,
            None if matches!(error, ClickHouseError::Waiting(_)) => Self::Waiting,
            None => Self::Unreachable,
            Some(159 | 209) => Self::Timeout,
            Some(252) => Self::TooManyParts,
            Some(241) => Self::Memory,
            Some(243) => Self::DiskFull,
            // Too many queries, no connection, no thread, or no CPU.
            Some(202 | 203 | 439 | 745) => Self::Overloaded,
            // No Keeper, a read-only replica, or no quorum.
            Some(225 | 242 | 285 | 286 | 319 | 999) => Self::Replication,
            // A read-only user.
            Some(164) => Self::Denied,
            Some(_) if error.is_refused_login() || error.is_denied() => Self::Denied,
            // No such column, table or database.
            Some(16 | 60 | 81) => Self::Table,
            Some(_) => Self::Other,
        }
    }
}

impl From<&TargetError> for Trouble {
    fn from(error: &TargetError) -> Self {
        match error {
            TargetError::Sink(error) => error.into(),
            _ => Self::Table,
        }
    }
}
