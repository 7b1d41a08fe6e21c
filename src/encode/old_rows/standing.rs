//! What is known of one key while a batch's changes are applied to it in order.

use std::cmp::Ordering;
use std::rc::Rc;

use super::cells::Row;
use super::found::StoredRow;
use crate::encode::Plan;
use crate::encode::marks::Op;
use crate::encode::meaning::Meaning;

/// How a table's rows replace and cancel each other.
pub struct Engine<'a> {
    pub meaning: Meaning,
    /// The slots in which a row must agree with the one that it replaces.
    pub place: &'a [usize],
    /// Only where a lower version loses.
    pub version: Option<usize>,
}

#[derive(Default)]
pub struct Standing {
    /// The newest last. A history keeps its last new row here even after a delete.
    pub live: Vec<Rc<Row>>,
    pub latest: Option<Rc<Row>>,
    pub is_deleted: bool,
}

impl Plan {
    /// A history's old rows and truncates say nothing of what a key holds now.
    pub(super) fn tells_of_key(&self, op: Op) -> bool {
        let is_history = (self.rules.as_ref()).is_some_and(|it| it.meaning == Meaning::History);
        !(is_history && matches!(op, Op::UpdateBefore | Op::Truncate))
    }
}

impl Standing {
    /// From a key's stored rows, the latest first.
    pub fn of<'a>(stored: impl Iterator<Item = &'a StoredRow<'a>>) -> Self {
        let mut standing = Self::default();
        for StoredRow {
            row, is_deleted, ..
        } in stored
        {
            let row = Rc::new(row.clone());
            if standing.latest.is_none() {
                (standing.latest, standing.is_deleted) = (Some(row.clone()), *is_deleted);
            }
            if !is_deleted {
                standing.live.insert(0, row);
            }
        }
        standing
    }

    /// Whether the key has had this change or a later one, as after a rewind.
    pub fn has_passed(&self, engine: &Engine, row: &Row) -> bool {
        self.compare(engine, row).is_some_and(Ordering::is_ge)
    }

    fn compare(&self, engine: &Engine, row: &Row) -> Option<Ordering> {
        let (slot, latest) = engine.version.zip(self.latest.as_ref())?;
        let [latest, row] = [latest, row].map(|it| it.value(slot).iter().rev());
        Some(latest.cmp(row))
    }

    pub fn apply(&mut self, engine: &Engine, row: Rc<Row>, adds: bool) {
        if self.compare(engine, &row).is_some_and(Ordering::is_gt) {
            return;
        }
        let is_here = |live: &Rc<Row>| live.agrees_in(&row, engine.place);
        match (engine.meaning, adds) {
            (Meaning::State, _) => self.live.retain(|live| !is_here(live)),
            (Meaning::History, true) => self.live.clear(),
            (Meaning::Sums, false) => {
                let cancelled = self.live.iter().rposition(is_here);
                if let Some(index) = cancelled.or(self.live.len().checked_sub(1)) {
                    self.live.remove(index);
                }
            }
            (Meaning::History, false) | (Meaning::Sums, true) => {}
        }
        if adds {
            self.live.push(row.clone());
        }
        (self.latest, self.is_deleted) = (Some(row), !adds);
    }
}
