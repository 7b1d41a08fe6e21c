//! What a table's engine makes of changes.

use super::column::CdcColumn;
use super::key_columns::KeyColumns;
use crate::encode::layout::{Layout, is_computed};
use crate::encode::statement::derived::DerivedColumns;
use crate::encode::{ChangelogOptions, UnusableTable, VersionSource};
use crate::format::Encoding;
use crate::sql::{Table, definition};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableMode {
    /// A row for each change.
    Append,
    /// The row with the highest version stands for its key.
    Replacing,
    /// A row with the sign -1 cancels an equal one with +1.
    Collapsing,
}

/// What a plan knows for a changelog, beyond where fields go.
#[derive(Debug)]
pub struct CdcRules {
    pub mode: TableMode,
    pub placement: KeyColumns,
    /// For each slot, the encoding that a setting gives it.
    pub encodings: Vec<Option<Encoding>>,
    /// The same without decimals, whose digits in a snapshot's row could pass for base64.
    pub snapshot_encodings: Vec<Option<Encoding>>,
}

impl TableMode {
    /// With the mark of each column.
    pub fn of(
        table: &Table,
        versions: VersionSource,
    ) -> Result<(Self, Vec<Option<CdcColumn>>), UnusableTable> {
        let version = CdcColumn::Version(versions);
        let engine = ["Replicated", "Shared"]
            .iter()
            .find_map(|it| table.engine.strip_prefix(it));
        let (mode, arguments) = match engine.unwrap_or(&table.engine) {
            "MergeTree" | "Null" => (Self::Append, &[][..]),
            "ReplacingMergeTree" => (Self::Replacing, &[version, CdcColumn::Deleted][..]),
            // Its version must be the same in a row and in the one that cancels it, so a field fills that.
            "CollapsingMergeTree" | "VersionedCollapsingMergeTree" => {
                (Self::Collapsing, &[CdcColumn::Sign][..])
            }
            other => return Err(no_deletes(table, format!("its engine is {other}"))),
        };
        let by_name = |column| CdcColumn::named(column, versions);
        let columns = table.columns.iter();
        let mut cdc_columns: Vec<_> = columns
            .map(|it| by_name(&it.name).filter(|_| !is_computed(it)))
            .collect();
        for (position, mark) in arguments.iter().enumerate() {
            let names = table
                .engine_arguments
                .get(position)
                .map(|sql| definition::names_in(sql));
            let named = |name: &String| names.as_ref().is_some_and(|names| names.contains(name));
            let Some(index) = table.columns.iter().position(|it| named(&it.name)) else {
                return Err(no_deletes(
                    table,
                    format!("its engine names no {} column", mark.part()),
                ));
            };
            if is_computed(&table.columns[index]) {
                return Err(no_deletes(
                    table,
                    format!("weir cannot write its {} column", mark.part()),
                ));
            }
            cdc_columns[index] = Some(*mark);
        }
        if mode == Self::Append && !cdc_columns.contains(&Some(CdcColumn::Op)) {
            return Err(no_deletes(table, "it has no column _op".to_owned()));
        }
        Ok((mode, cdc_columns))
    }
}

fn no_deletes(table: &Table, problem: String) -> UnusableTable {
    let history = match !table.merges_rows() {
        true => format!(
            "run `ALTER TABLE {} ADD COLUMN _op LowCardinality(String)`",
            table.name
        ),
        false => "use `_op LowCardinality(String)` and `ENGINE = MergeTree`".to_owned(),
    };
    UnusableTable::NoDeletes {
        table: table.name.to_string(),
        problem,
        history,
    }
}

impl CdcRules {
    pub fn new(
        mode: TableMode,
        table: &Table,
        layout: &Layout,
        derived: &DerivedColumns,
        options: &ChangelogOptions,
    ) -> Result<Self, UnusableTable> {
        let stated = || {
            let slots = layout.slots.iter();
            slots.map(|slot| options.encoding_of(&table.name, &slot.name).cloned())
        };
        Ok(Self {
            mode,
            placement: match mode {
                TableMode::Append => KeyColumns::default(),
                TableMode::Replacing | TableMode::Collapsing => {
                    KeyColumns::new(table, layout, derived)?
                }
            },
            encodings: stated().collect(),
            snapshot_encodings: stated()
                .map(|it| it.filter(|it| !matches!(it, Encoding::Decimal(_))))
                .collect(),
        })
    }
}
