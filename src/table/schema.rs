use super::TableName;

/// Everything about a table that decides how a record becomes rows.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Table {
    pub name: TableName,
    /// Such as `ReplicatedReplacingMergeTree`.
    pub engine: String,
    /// The engine's arguments as SQL, without a replicated engine's path and replica name.
    pub engine_arguments: Vec<String>,
    pub partition_key: String,
    pub columns: Vec<Column>,
    pub checks: Vec<Check>,
    /// The zone of a DateTime column that names none.
    pub server_timezone: String,
    /// Whether any column may decide the table partition of a row that a view writes.
    pub feeds_partitioned_view: bool,
    /// Rows expire by their values, so a delete with blank ones may go before the row that it hides.
    pub has_ttl: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Column {
    pub name: String,
    /// As `system.columns` prints it.
    pub type_name: String,
    pub default_kind: DefaultKind,
    pub default_expression: String,
    pub in_partition_key: bool,
    pub in_sorting_key: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DefaultKind {
    None,
    Default,
    Materialized,
    Alias,
    Ephemeral,
}

/// A CHECK constraint.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Check {
    pub name: String,
    pub expression: String,
}
