//! What a table's engine makes of changes.

use super::derived::Derived;
use super::layout::{Layout, is_computed};
use super::marks::Mark;
use super::placement::Placement;
use super::{ChangelogOptions, UnusableTable, VersionSource};
use crate::format::Encoding;
use crate::sql::{Table, definition};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meaning {
    /// A row for each change.
    History,
    /// The row with the highest version stands for its key.
    State,
    /// A row with the sign -1 cancels an equal one with +1.
    Sums,
}

/// What a plan knows for a changelog, beyond where fields go.
#[derive(Debug)]
pub struct Rules {
    pub meaning: Meaning,
    pub placement: Placement,
    /// For each slot, the encoding that a setting gives it.
    pub encodings: Vec<Option<Encoding>>,
    /// The same without decimals, whose digits in a snapshot's row could pass for base64.
    pub snapshot_encodings: Vec<Option<Encoding>>,
}

impl Meaning {
    /// With the mark of each column.
    pub fn of(
        table: &Table,
        versions: VersionSource,
    ) -> Result<(Self, Vec<Option<Mark>>), UnusableTable> {
        let version = Mark::Version(versions);
        let engine = ["Replicated", "Shared"]
            .iter()
            .find_map(|it| table.engine.strip_prefix(it));
        let (meaning, arguments) = match engine.unwrap_or(&table.engine) {
            "MergeTree" | "Null" => (Self::History, &[][..]),
            "ReplacingMergeTree" => (Self::State, &[version, Mark::Deleted][..]),
            // Its version must be the same in a row and in the one that cancels it, so a field fills that.
            "CollapsingMergeTree" | "VersionedCollapsingMergeTree" => {
                (Self::Sums, &[Mark::Sign][..])
            }
            other => return Err(no_deletes(table, format!("its engine is {other}"))),
        };
        let by_name = |column| Mark::named(column, versions);
        let columns = table.columns.iter();
        let mut marks: Vec<_> = columns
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
            marks[index] = Some(*mark);
        }
        if meaning == Self::History && !marks.contains(&Some(Mark::Op)) {
            return Err(no_deletes(table, "it has no column _op".to_owned()));
        }
        Ok((meaning, marks))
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

impl Rules {
    pub fn new(
        meaning: Meaning,
        table: &Table,
        layout: &Layout,
        derived: &Derived,
        options: &ChangelogOptions,
    ) -> Result<Self, UnusableTable> {
        let stated = || {
            let slots = layout.slots.iter();
            slots.map(|slot| options.encoding_of(&table.name, &slot.name).cloned())
        };
        Ok(Self {
            meaning,
            placement: match meaning {
                Meaning::History => Placement::default(),
                Meaning::State | Meaning::Sums => Placement::new(table, layout, derived)?,
            },
            encodings: stated().collect(),
            snapshot_encodings: stated()
                .map(|it| it.filter(|it| !matches!(it, Encoding::Decimal(_))))
                .collect(),
        })
    }
}
