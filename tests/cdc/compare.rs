//! Comparing what ClickHouse holds with what the source holds, value for value.

use std::collections::BTreeMap;

use crate::support::ClickHouse;
use crate::table::{Column, Table};

pub const NULL: &str = "NULL";
const DIFFERENCES_SHOWN: usize = 25;

/// How often each row occurs. A row that a sign takes back counts -1.
type Rows = BTreeMap<Vec<String>, i64>;

/// The rows of one source table or query, as text.
pub struct Expected<'a> {
    table: &'a Table,
    rows: Rows,
}

fn tally<'a>(table: &Table, lines: impl Iterator<Item = (&'a str, i64)>) -> Rows {
    let mut rows = Rows::new();
    for (line, count) in lines {
        let fields: Vec<_> = line.split('\t').collect();
        assert_eq!(fields.len(), table.columns.len(), "{line}");
        let normal = |(column, field): (&Column, &str)| match field {
            NULL => field.to_owned(),
            _ => (column.shown.normalize)(field),
        };
        let row = table.columns.iter().zip(fields).map(normal).collect();
        *rows.entry(row).or_default() += count;
    }
    rows.retain(|_, count| *count != 0);
    rows
}

impl<'a> Expected<'a> {
    /// `lines` has a line for each row, with tabs between its values.
    pub fn new(table: &'a Table, lines: &str) -> Self {
        let rows = tally(table, lines.lines().map(|line| (line, 1)));
        assert!(!rows.is_empty(), "{} is empty in the source", table.name);
        Self { table, rows }
    }

    /// Compares with the rows of `from`, each of which counts `weight` times.
    pub fn differences(&self, clickhouse: &ClickHouse, from: &str, weight: &str) -> Vec<String> {
        let values = self.table.list(|column| {
            let shown = column.shown.clickhouse.replace('$', column.name);
            format!("ifNull(toString({shown}), '{NULL}')")
        });
        let text = clickhouse.sql(&format!(
            "SELECT {weight}, {values} FROM {from} FORMAT TSVRaw"
        ));
        let weighted = text.lines().map(|line| {
            let (weight, line) = line.split_once('\t').expect("a weight and a row");
            (line, weight.parse().expect("a whole weight"))
        });
        let found = tally(self.table, weighted);

        let mut surplus = found;
        for (row, count) in &self.rows {
            *surplus.entry(row.clone()).or_default() -= count;
        }
        surplus.retain(|_, count| *count != 0);
        let shown = surplus.iter().take(DIFFERENCES_SHOWN);
        let describe = |(row, count): (&Vec<String>, &i64)| {
            let hint = self.nearest_opposite(row, *count, &surplus);
            format!("{from}: a row {} is off by {count:+}{hint}", row[0])
        };
        shown.map(describe).collect()
    }

    /// A wrong value shows as one row too many and a similar one too few.
    fn nearest_opposite(&self, row: &[String], count: i64, surplus: &Rows) -> String {
        let unequal = |other: &Vec<String>| {
            let pairs = self.table.columns.iter().zip(row.iter().zip(other));
            let pairs = pairs.filter(|(_, (own, other))| own != other);
            let describe = |(column, (own, other)): (&Column, (_, _))| {
                format!("; {} is {own:.80} against {other:.80}", column.name)
            };
            pairs.map(describe).collect::<Vec<_>>()
        };
        let opposites = surplus
            .iter()
            .filter(|(other, n)| other[0] == row[0] && n.signum() != count.signum());
        let nearest = opposites.map(|(it, _)| unequal(it)).min_by_key(Vec::len);
        nearest.unwrap_or_default().concat()
    }
}
