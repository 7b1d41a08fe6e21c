use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::Options;
use super::bad_record::excerpt;
use super::derived::Derived;
use super::fault::Outcome;
use super::fingerprint::fingerprint;
use super::layout::{Layout, Target};
use super::statement::{Form, list};
use crate::changelog::{Changes, Tape};
use crate::source::Record;
use crate::table::Table;

const MAX_REPORTED_FIELDS: usize = 10_000;

/// How records become rows of one table, compiled once for each schema.
#[derive(Debug)]
pub struct Plan {
    table: Arc<Table>,
    fingerprint: u64,
    pub(super) options: Options,
    pub(super) layout: Layout,
    pub(super) derived: Derived,
    pub(super) form: Form,
    /// Starts the names that weir's queries add. No column's name starts with it.
    pub(super) own_prefix: String,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnusableTable {
    #[error(
        "{table} has no column that a field can fill. Add a column that is not MATERIALIZED, ALIAS or a lineage column"
    )]
    NothingToFill { table: String },
    #[error(
        "weir cannot write the type {found} ({column}), and the table has no other column for a field. Change the column"
    )]
    UnsupportedType { column: String, found: String },
    #[error("the lineage column {column} cannot be filled as {found}. Change its type to {wanted}")]
    LineageType {
        column: String,
        found: String,
        wanted: &'static str,
    },
    #[error(
        "{column} is in the time zone {zone:?}, which weir does not know. Update the tzdata package, or give the column another zone"
    )]
    UnknownZone { column: String, zone: String },
}

impl Plan {
    pub fn new(table: Arc<Table>, options: &Options) -> Result<Self, UnusableTable> {
        let layout = Layout::new(&table)?;
        let derived = Derived::new(&table, &layout);
        let mut own_prefix = "weir_".to_owned();
        while table
            .columns
            .iter()
            .any(|column| column.name.starts_with(&own_prefix))
        {
            own_prefix.push('_');
        }
        Ok(Self {
            fingerprint: fingerprint(&table, options, &layout),
            form: Form::choose(&layout, &derived),
            options: options.clone(),
            table,
            layout,
            derived,
            own_prefix,
        })
    }

    pub fn table(&self) -> &Arc<Table> {
        &self.table
    }

    /// Plans with equal fingerprints give the same rows for a record, in any process.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    /// The name and type of each column that the insert leaves out because weir cannot write it.
    pub fn unsupported_columns(&self) -> Vec<(&str, &str)> {
        let columns = self
            .layout
            .unsupported
            .iter()
            .map(|index| &self.table.columns[*index]);
        columns
            .map(|column| (column.name.as_str(), column.type_name.as_str()))
            .collect()
    }

    /// The columns that say which record a row came from.
    pub fn lineage_columns(&self) -> Vec<&str> {
        let slots = self.layout.lineage.iter();
        slots
            .map(|(_, slot)| &*self.layout.slots[*slot].name)
            .collect()
    }

    /// Why sending one block twice could put a row into two of this table's partitions, if it could.
    pub fn unrepeatable_partition_key(&self) -> Option<String> {
        self.derived.unrepeatable_placement(&self.table)
    }

    /// Each field of the record with the column that it fills, as far as the record can be read.
    pub fn field_report(&self, record: &Record) -> Vec<(String, Option<String>)> {
        let mut keys = Vec::new();
        // `Encoder::encode` is the one to tell what is wrong with a record.
        let _ = self.collect_keys(record.value.unwrap_or_default(), &mut keys);
        let fields = &self.layout.fields;
        let exact: FxHashSet<usize> = keys.iter().filter_map(|key| fields.find(key)).collect();
        let report = keys.iter().map(|key| {
            let similar = || {
                fields
                    .find_ignoring_case(key, &mut String::new())
                    .filter(|index| !exact.contains(index))
            };
            let column = fields
                .find(key)
                .or_else(similar)
                .and_then(|index| self.filled_by(self.layout.targets[index]));
            (excerpt(key.as_bytes()), column)
        });
        report.collect()
    }

    fn collect_keys(&self, value: &[u8], keys: &mut Vec<String>) -> Outcome {
        let mut known = FxHashSet::default();
        let mut changes = Changes::open(self.options.format, value, Tape::default())?;
        while let Some(reader) = changes.next_row()? {
            let mut next = reader.known_object()?;
            while let Some(key) = next {
                if keys.len() < MAX_REPORTED_FIELDS && known.insert(key.to_owned()) {
                    keys.push(key.to_owned());
                }
                let peek = reader.peek()?;
                reader.skip(peek)?;
                next = reader.next_key()?;
            }
        }
        Ok(())
    }

    fn filled_by(&self, target: Target) -> Option<String> {
        match target {
            Target::Slot(slot) => Some(self.layout.slots[slot].name.clone()),
            Target::Group(group) => {
                let members = self.layout.groups[group].members.iter();
                Some(list(members.filter_map(|member| self.filled_by(*member))))
            }
            Target::Unsupported(_) | Target::Taken => None,
        }
    }
}
