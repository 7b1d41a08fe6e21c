//! The query settings that the guarantee depends on.

use SettingConflict::{Ignored, Refused};

/// What weir does with a user's setting that conflicts with its own, and why.
#[derive(Clone, Copy)]
pub enum SettingConflict {
    Refused(&'static str),
    Ignored(&'static str),
}

impl SettingConflict {
    /// `None` if the setting may be passed through with this value.
    pub fn of(name: &str, value: &str) -> Option<Self> {
        let fixed = FIXED.iter().find(|it| it.0 == name && it.1 != value);
        let reserved = || RESERVED.iter().find(|it| it.0 == name).map(|it| it.1);
        fixed.map(|it| it.2).or_else(reserved)
    }
}

const TOKENS: SettingConflict = Refused("a resend must be recognized by its token");
const ONE_BLOCK: SettingConflict = Refused("an insert must stay one block, or its token changes");
const WAIT: SettingConflict = Refused("an acknowledged insert must be a written one");
/// These settings do nothing with a local table, so setting them is not an error.
const SHARDS: SettingConflict = Ignored("each row must reach the shard that its key names");
const EXACT: SettingConflict = Refused("a value must be stored as it was sent, or not at all");

pub const FOREGROUND: &str = "distributed_foreground_insert";

/// The name and value of each setting that is sent with every insert, if the server knows it.
pub const FIXED: &[(&str, &str, SettingConflict)] = &[
    ("async_insert", "0", WAIT),
    (FOREGROUND, "1", WAIT),
    ("materialized_views_ignore_errors", "0", WAIT),
    (
        "ignore_materialized_views_with_dropped_target_table",
        "0",
        WAIT,
    ),
    ("timeout_overflow_mode", "throw", WAIT),
    ("read_overflow_mode", "throw", WAIT),
    ("replace_running_query", "0", WAIT),
    ("skip_unavailable_shards", "0", SHARDS),
    ("insert_shard_id", "0", SHARDS),
    ("insert_distributed_one_random_shard", "0", SHARDS),
    ("distributed_insert_skip_read_only_replicas", "1", SHARDS),
    ("insert_deduplicate", "1", TOKENS),
    ("deduplicate_insert", "enable", TOKENS),
    (
        "deduplicate_blocks_in_dependent_materialized_views",
        "1",
        TOKENS,
    ),
    ("use_strict_insert_block_limits", "0", ONE_BLOCK),
    ("max_partitions_per_insert_block", "0", ONE_BLOCK),
    ("input_format_native_allow_types_conversion", "0", EXACT),
    ("input_format_null_as_default", "1", EXACT),
    ("input_format_defaults_for_omitted_fields", "1", EXACT),
    ("input_format_skip_unknown_fields", "0", EXACT),
    ("input_format_allow_errors_num", "0", EXACT),
    ("input_format_allow_errors_ratio", "0", EXACT),
];

/// The names and values of those of [`FIXED`] that a server knows.
pub fn fixed_among(known: &[String]) -> impl Iterator<Item = (&str, &str)> {
    let fixed = FIXED.iter().map(|(name, value, _)| (*name, *value));
    fixed.filter(|(name, _)| known.iter().any(|known| known == name))
}

/// The fixed settings that decide on a shard whether rows are written, and written once.
const ON_SHARDS: [&str; 6] = [
    "async_insert",
    "materialized_views_ignore_errors",
    "ignore_materialized_views_with_dropped_target_table",
    "insert_deduplicate",
    "deduplicate_insert",
    "deduplicate_blocks_in_dependent_materialized_views",
];

/// A condition on `system.settings`, for those of [`ON_SHARDS`] that have another value than
/// weir's.
pub fn contrary() -> String {
    let fixed = FIXED.iter().filter(|it| ON_SHARDS.contains(&it.0));
    let each = fixed.map(|(name, value, _)| format!("(name = '{name}' AND value != '{value}')"));
    Vec::from_iter(each).join(" OR ")
}

/// A user may not set these to any value.
const RESERVED: &[(&str, SettingConflict)] = &[
    ("insert_deduplication_token", TOKENS),
    ("query_id", TOKENS),
    ("deduplicate_insert_select", TOKENS),
    ("insert_select_deduplicate", TOKENS),
    ("max_insert_threads", ONE_BLOCK),
    ("max_insert_block_size", ONE_BLOCK),
    ("max_insert_block_size_rows", ONE_BLOCK),
    ("max_insert_block_size_bytes", ONE_BLOCK),
    ("wait_for_async_insert", WAIT),
    ("insert_distributed_sync", WAIT),
    ("wait_end_of_query", WAIT),
    ("limit", WAIT),
    ("offset", WAIT),
    (
        "session_id",
        Refused("inserts run side by side, which a session forbids"),
    ),
    (
        "session_timezone",
        Refused("times are read in the column's zone, or else the server's"),
    ),
    ("input_format_native_decode_types_in_binary_format", EXACT),
    ("query", Refused("weir writes the query")),
    ("decompress", Refused("WEIR_CLICKHOUSE_COMPRESSION sets it")),
    ("database", Refused("WEIR_CLICKHOUSE_DATABASE sets it")),
    ("user", Refused("WEIR_CLICKHOUSE_USER sets it")),
    ("password", Refused("WEIR_CLICKHOUSE_PASSWORD sets it")),
];
