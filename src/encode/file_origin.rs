//! Refuses a backfill line that lacks something that the table depends on.

use super::Plan;
use super::cdc::column::CdcColumn;
use super::cdc::table_mode::TableMode;
use super::error::refusal::Refusal;
use super::error::{EncodeError, EncodeResult};
use super::lineage::LineageColumn;
use crate::format::Malformed;
use crate::record::{FileOrigin, Record};

impl Plan {
    pub(super) fn check_line(&self, file_origin: &FileOrigin, record: &Record) -> EncodeResult {
        if let Some(line_error) = file_origin.line_error {
            return Err(Malformed::Line(line_error).into());
        }
        if let Some(column) = self.missing_key_column(file_origin, record) {
            return Err(Box::<EncodeError>::from(Refusal::LineLacksKey).in_column(column));
        }
        let is_append = (self.rules.as_ref()).is_some_and(|rules| rules.mode == TableMode::Append);
        let version = CdcColumn::Version(self.options.changelog.version_source);
        let loses_order = is_append
            && !file_origin.is_row
            && file_origin.place.is_none()
            && self.layout.lineage_slot(LineageColumn::Offset).is_some()
            && !self.layout.has_cdc_column(version);
        if loses_order {
            Err(Refusal::LineLacksOrder.into())
        } else {
            Ok(())
        }
    }

    /// Returns a key column for which the line has no value. With the default there, the row would
    /// merge with those of other lines and miss its own later changes.
    fn missing_key_column(&self, file_origin: &FileOrigin, record: &Record) -> Option<usize> {
        let (table, layout) = (self.table(), &self.layout);
        let key_columns = self.rules.as_ref().map(|rules| &rules.key_columns);
        let missing = layout.lineage.iter().filter(|(lineage, _)| match lineage {
            LineageColumn::Partition | LineageColumn::Offset => file_origin.place.is_none(),
            LineageColumn::Timestamp | LineageColumn::TimestampMs => record.timestamp_ms.is_none(),
            LineageColumn::Key => record.key.is_none(),
            _ => false,
        });
        let is_in_key = |slot: &&usize| match key_columns {
            Some(key_columns) => key_columns.slots.contains(slot),
            None => {
                table.columns[layout.slots[**slot].column].in_sorting_key && table.merges_rows()
            }
        };
        let slot = missing.map(|(_, slot)| slot).find(is_in_key);
        let of_source =
            key_columns.and_then(|keys| keys.source_column.filter(|_| file_origin.is_row));
        slot.map(|slot| layout.slots[*slot].column).or(of_source)
    }
}
