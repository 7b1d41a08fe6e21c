//! Turns a truncate at the source into a condition on the stored rows that came before it. Deleting
//! those rows can safely be repeated at any later time, unlike a TRUNCATE.

use super::column::CdcColumn;
use super::version::Version;
use crate::columns::{ColumnNode, Scalar};
use crate::encode::Plan;
use crate::encode::lineage::LineageColumn;
use crate::format::Source;
use crate::record::Record;
use crate::sql::{quote_name, quote_text};

impl Plan {
    /// Returns the SQL condition, or `None` if no column says how old a row is.
    pub fn rows_before(&self, record: &Record, source: &Source) -> Option<String> {
        let layout = &self.layout;
        let name = |slot: &usize| quote_name(&layout.slots[*slot].name);
        let mut conditions = vec![
            self.lower_version(record, source)
                .or_else(|| self.lower_offset(record))?,
        ];
        for (lineage, slot) in &layout.lineage {
            if *lineage == LineageColumn::Topic {
                conditions.push(format!("{} = {}", name(slot), quote_text(record.topic)));
            }
        }
        for (cdc_column, slot) in &layout.cdc_columns {
            let value = match cdc_column {
                CdcColumn::Database => source.database,
                CdcColumn::Table => source.table,
                _ => None,
            };
            let text = value.and_then(|json| json.text());
            conditions.extend(text.map(|text| format!("{} = {}", name(slot), quote_text(&text))));
        }
        Some(conditions.join(" AND "))
    }

    fn lower_version(&self, record: &Record, source: &Source) -> Option<String> {
        let options = &self.options.changelog;
        let slot = self
            .layout
            .cdc_slot(CdcColumn::Version(options.version_source))?;
        let slot = &self.layout.slots[slot];
        let version = Version::lowest(options, record, source)?;
        let bytes = slot.node.scalar()?.bytes();
        Some(format!(
            "{} < toUInt{}('{}')",
            or_zero(&slot.name, &slot.node),
            8 * bytes,
            version.number(bytes)?
        ))
    }

    fn lower_offset(&self, record: &Record) -> Option<String> {
        let slot = &self.layout.slots[self.layout.lineage_slot(LineageColumn::Offset)?];
        let is_number = matches!(slot.node.scalar(), Some(Scalar::FixedPoint(_)));
        let (_, offset) = record.place()?;
        is_number.then(|| format!("{} < {offset}", or_zero(&slot.name, &slot.node)))
    }
}

/// Rows that were stored before the column was added hold zero or NULL in it.
fn or_zero(column: &str, node: &ColumnNode) -> String {
    match node {
        ColumnNode::Nullable { .. } => format!("ifNull({}, 0)", quote_name(column)),
        _ => quote_name(column),
    }
}
