//! Stored rows, as a lookup gave them.

use xxhash_rust::xxh3::Xxh3;

use super::binary_row::BinaryRow;
use crate::columns::{ColumnHeader, push_string, split_value};
use crate::encode::Plan;
use crate::encode::statement::insert::{inline_rows, list};
use crate::sql::{ColumnType, quote_name, quote_text};

/// ClickHouse keeps it until its batch is settled, so its layout and digest must not change.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StoredRows {
    /// Names and types.
    pub columns: Vec<(String, String)>,
    /// RowBinary, with each key's latest row first. A byte before each row is 1 if it is deleted.
    pub rows: Vec<u8>,
}

pub struct StoredRow<'a> {
    pub row: BinaryRow,
    pub is_deleted: bool,
    /// Its part of `StoredRows::rows`.
    pub bytes: &'a [u8],
}

impl StoredRows {
    pub fn digest(&self) -> u64 {
        let mut heading = Vec::new();
        for text in self.columns.iter().flat_map(|(name, kind)| [name, kind]) {
            push_string(&mut heading, text.as_bytes());
        }
        let mut hasher = Xxh3::with_seed(self.columns.len() as u64);
        hasher.update(&heading);
        hasher.update(&self.rows);
        hasher.digest()
    }

    /// If the table has changed since, a query for the rows with its present types, and their columns.
    pub fn conversion(&self, plan: &Plan) -> Option<(String, Vec<(String, String)>)> {
        let present = |(name, _): &(String, String)| Some(plan.column_of(plan.slot_named(name)?));
        let columns: Vec<_> = self.columns.iter().filter_map(present).collect();
        if columns == self.columns {
            return None;
        }
        let flag = (format!("{}deleted", plan.own_prefix), "UInt8".to_owned());
        let old = [&flag].into_iter().chain(&self.columns).cloned();
        let old = old.map(|(name, type_name)| ColumnHeader { name, type_name });
        let old = inline_rows("RowBinary", old, &self.rows);
        let sql = format!(
            "SELECT {} FROM {old} SETTINGS max_threads = 1{}",
            list([&flag].into_iter().chain(&columns).map(cast)),
            json_settings(&self.columns),
        );
        Some((sql, columns))
    }

    /// Slots that it has no column for get `blank`'s cell. `None` if it is damaged.
    pub(super) fn read<'a>(&'a self, plan: &Plan, blank: &BinaryRow) -> Option<Vec<StoredRow<'a>>> {
        let slot_for = |column: &(String, String)| {
            (plan.slot_named(&column.0)).filter(|slot| plan.column_of(*slot) == *column)
        };
        let slots: Vec<usize> = self.columns.iter().map(slot_for).collect::<Option<_>>()?;
        let (mut rest, mut rows) = (&self.rows[..], Vec::new());
        let mut values = vec![None; plan.layout.slots.len()];
        while !rest.is_empty() {
            let start = rest;
            let is_deleted = *rest.split_off_first()? != 0;
            for slot in &slots {
                values[*slot] = Some(split_value(&plan.layout.slots[*slot].node, &mut rest)?);
            }
            let mut row = BinaryRow::default();
            for (slot, value) in values.iter().enumerate() {
                match value {
                    Some(value) => row.push_value(value),
                    None => row.push_cell(blank.cell(slot)),
                }
            }
            rows.push(StoredRow {
                row,
                is_deleted,
                bytes: &start[..start.len() - rest.len()],
            });
        }
        Some(rows)
    }
}

impl Plan {
    fn slot_named(&self, name: &str) -> Option<usize> {
        self.layout.slots.iter().position(|slot| slot.name == name)
    }

    /// The name and type by which a slot is selected.
    pub(super) fn column_of(&self, index: usize) -> (String, String) {
        let slot = &self.layout.slots[index];
        let input = self.layout.input_of(slot.column).expect("a slot's input");
        let type_name = match &input.column_type {
            ColumnType::Nested(members) if slot.name != self.table().columns[slot.column].name => {
                format!("Array({})", members[index - input.slots.start].1)
            }
            column_type => column_type.to_string(),
        };
        (slot.name.clone(), type_name)
    }
}

/// RowBinary names no types, so the cast keeps a column that has just changed from being misread.
pub fn cast((name, type_name): &(String, String)) -> String {
    format!("CAST({}, {})", quote_name(name), quote_text(type_name))
}

/// Servers that have no JSON type do not know these.
pub fn json_settings(columns: &[(String, String)]) -> &'static str {
    let is_json = |part: &ColumnType| matches!(part, ColumnType::Json { .. });
    let mut types = columns.iter().filter_map(|it| ColumnType::parse(&it.1));
    match types.any(|it| it.contains(is_json)) {
        true => {
            ", input_format_binary_read_json_as_string = 1, \
             output_format_binary_write_json_as_string = 1, \
             output_format_json_quote_64bit_integers = 0, \
             output_format_json_quote_64bit_floats = 0, output_format_json_quote_decimals = 0"
        }
        false => "",
    }
}
