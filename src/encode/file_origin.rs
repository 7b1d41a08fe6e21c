//! What a line of a history file may lack that a table depends on.

use super::Plan;
use super::cdc::column::CdcColumn;
use super::cdc::table_mode::TableMode;
use super::error::refusal::Refusal;
use super::error::{EncodeError, EncodeResult};
use super::lineage::Lineage;
use crate::format::Malformed;
use crate::record::{FileOrigin, Record};

impl Plan {
    pub(super) fn admit_line(&self, file_origin: &FileOrigin, record: &Record) -> EncodeResult {
        if let Some(line_error) = file_origin.line_error {
            return Err(Malformed::Line(line_error).into());
        }
        if let Some(column) = self.untold_key_column(file_origin, record) {
            return Err(Box::<EncodeError>::from(Refusal::LineLacksKey).in_column(column));
        }
        let is_append = (self.rules.as_ref()).is_some_and(|it| it.mode == TableMode::Append);
        let version = CdcColumn::Version(self.options.changelog.version_source);
        let loses_order = is_append
            && !file_origin.is_row
            && file_origin.place.is_none()
            && self.layout.lineage_slot(Lineage::Offset).is_some()
            && !self.layout.has_cdc_column(version);
        match loses_order {
            true => Err(Refusal::LineLacksOrder.into()),
            false => Ok(()),
        }
    }

    /// With its default there, a row would merge with other lines' and miss its own later changes.
    fn untold_key_column(&self, file_origin: &FileOrigin, record: &Record) -> Option<usize> {
        let (table, layout) = (self.table(), &self.layout);
        let placement = self.rules.as_ref().map(|rules| &rules.placement);
        let untold = layout.lineage.iter().filter(|(lineage, _)| match lineage {
            Lineage::Partition | Lineage::Offset => file_origin.place.is_none(),
            Lineage::Timestamp | Lineage::TimestampMs => record.timestamp_ms.is_none(),
            Lineage::Key => record.key.is_none(),
            _ => false,
        });
        let is_in_key = |slot: &&usize| match placement {
            Some(placement) => placement.slots.contains(slot),
            None => {
                table.columns[layout.slots[**slot].column].in_sorting_key && table.merges_rows()
            }
        };
        let slot = untold.map(|(_, slot)| slot).find(is_in_key);
        let of_source = placement.and_then(|it| it.source_column.filter(|_| file_origin.is_row));
        slot.map(|slot| layout.slots[*slot].column).or(of_source)
    }
}
