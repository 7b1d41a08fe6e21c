//! Which inserts of an announced batch are still to be built.

use std::ops::{Bound, RangeBounds};

use super::Intent;
use crate::sql::TableName;

pub struct Remainder {
    /// Where the tables that need their rows begin, or `None` if there are none.
    first: Option<Bound<TableName>>,
    /// The table of the dead letters, if they are not stored yet.
    pub dead_letters: Option<TableName>,
    /// The table of all the rows, unless the intent is a rolling one or has only dead letters.
    pub sole_table: Option<TableName>,
}

impl Remainder {
    /// `dead_letters` is the table that dead letters go to now, which a rolling intent's digest covers.
    pub fn of(intent: &Intent, dead_letters: TableName) -> Self {
        let has_dead_letters = (intent.ranges.iter()).any(|range| !range.dead_letters.is_empty());
        if let (true, Some(last)) = (intent.is_rolling(), intent.inserts.last()) {
            let is_at_dead_letters = last.table == dead_letters;
            return Self {
                first: (!is_at_dead_letters).then(|| {
                    if last.stored {
                        Bound::Excluded(last.table.clone())
                    } else {
                        Bound::Included(last.table.clone())
                    }
                }),
                dead_letters: (has_dead_letters && !(is_at_dead_letters && last.stored))
                    .then_some(dead_letters),
                sole_table: None,
            };
        }
        let (rows, dead_letters) = match &intent.inserts[..] {
            [dead_letters] if has_dead_letters => (None, Some(dead_letters)),
            inserts => (inserts.first(), inserts.get(1)),
        };
        let [open_rows, open_dead_letters] =
            [rows, dead_letters].map(|it| it.filter(|it| !it.stored).map(|it| it.table.clone()));
        Self {
            first: open_rows.map(Bound::Included),
            dead_letters: open_dead_letters,
            sole_table: rows.map(|insert| insert.table.clone()),
        }
    }

    pub fn wants_rows(&self) -> bool {
        self.first.is_some()
    }

    /// Whether the rows of a table that the batch's route leads to are to be built.
    pub fn wants(&self, table: &TableName) -> bool {
        let mut from = self.first.iter().map(Bound::as_ref);
        from.any(|first| (first, Bound::Unbounded).contains(&table))
    }

    /// The table whose insert may have left. It is built even if it has no rows any more.
    pub fn unsettled(&self) -> Option<&TableName> {
        match &self.first {
            Some(Bound::Included(table)) => Some(table),
            _ => None,
        }
    }
}
