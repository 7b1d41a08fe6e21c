//! Which inserts of an announced batch are still to be built.

use std::ops::{Bound, RangeBounds};

use super::Intent;
use crate::sql::TableName;

pub struct Remainder {
    /// Where the tables that need their rows begin, or `None` if there are none.
    first: Option<Bound<TableName>>,
    /// The table of the dead letters, if they are not stored yet.
    pub letters: Option<TableName>,
    /// The table of all the rows, unless the intent is a rolling one or has only dead letters.
    pub sole_table: Option<TableName>,
}

impl Remainder {
    /// `letters` is the table that dead letters go to now, which a rolling intent's digest covers.
    pub fn of(intent: &Intent, letters: TableName) -> Self {
        let has_letters = (intent.ranges.iter()).any(|range| !range.dead_letters.is_empty());
        if let (true, Some(last)) = (intent.is_rolling(), intent.inserts.last()) {
            let is_at_letters = last.table == letters;
            return Self {
                first: (!is_at_letters).then(|| {
                    if last.stored {
                        Bound::Excluded(last.table.clone())
                    } else {
                        Bound::Included(last.table.clone())
                    }
                }),
                letters: (has_letters && !(is_at_letters && last.stored)).then_some(letters),
                sole_table: None,
            };
        }
        let (rows, letters) = match &intent.inserts[..] {
            [letters] if has_letters => (None, Some(letters)),
            inserts => (inserts.first(), inserts.get(1)),
        };
        let [open_rows, open_letters] =
            [rows, letters].map(|it| it.filter(|it| !it.stored).map(|it| it.table.clone()));
        Self {
            first: open_rows.map(Bound::Included),
            letters: open_letters,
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
