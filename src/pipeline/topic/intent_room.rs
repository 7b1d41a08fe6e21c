//! How much of Kafka's commit metadata is left for a batch's offset ranges.

use crate::backfill::Bookmark;
use crate::clickhouse::TargetError;
use crate::delivery::{METADATA_LIMIT, Metadata};
use crate::process::route::Route;
use crate::sql::TableName;
use crate::write::Prepared;

/// The dead-letter table, and one view on it.
const DEAD_LETTER_STORES: usize = 2;

pub struct IntentRoom {
    has_one_table: bool,
    dead_letters: TableName,
    /// The longest name and the most stores that an insert may have.
    longest_name: TableName,
    most_stores: usize,
    bookmark_bytes: usize,
}

impl IntentRoom {
    pub fn new(route: &Route, dead_letters: TableName) -> Self {
        Self {
            has_one_table: route.table().is_some(),
            longest_name: dead_letters.clone(),
            dead_letters,
            most_stores: DEAD_LETTER_STORES,
            bookmark_bytes: 0,
        }
    }

    pub fn reserve_bookmark(&mut self) {
        self.bookmark_bytes = Bookmark::MAX_BYTES;
    }

    pub fn make_room_for(&mut self, table: &TableName, stores: usize) {
        if self.has_one_table {
            (self.longest_name, self.most_stores) = (table.clone(), stores);
        } else if Metadata::size_of(table) > Metadata::size_of(&self.longest_name) {
            self.longest_name = table.clone();
        }
        self.most_stores = self.most_stores.max(stores);
    }

    pub fn for_ranges(&self) -> usize {
        let widest = (&self.longest_name, self.most_stores);
        // With many tables, an intent lists one insert that is stored and the one that may leave.
        let inserts = if self.has_one_table {
            [widest, (&self.dead_letters, DEAD_LETTER_STORES)]
        } else {
            [(&self.longest_name, 0), widest]
        };
        Metadata::room_for_ranges(&inserts).saturating_sub(self.bookmark_bytes)
    }

    /// The broker would refuse the anchor's commit of too long an intent, and keep the members'.
    pub fn check(&self, prepared: Prepared) -> Result<Prepared, TargetError> {
        let Prepared::Ready(intent, _) = &prepared else {
            return Ok(prepared);
        };
        if Metadata::can_hold(intent, self.bookmark_bytes) {
            return Ok(prepared);
        }
        let cause = format!(
            "its views and shards have more tables than the {METADATA_LIMIT} bytes of Kafka's \
             commit metadata can describe"
        );
        Err(TargetError::unusable(cause, "Drop some views"))
    }
}
