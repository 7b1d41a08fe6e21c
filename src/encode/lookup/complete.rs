//! Applies a batch's changes in order to what is stored, and fills in what they lack.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::binary_row::BinaryRow;
use super::key_state::{KeyState, MergeRules};
use super::need::{KeptValues, Need, OldRow};
use super::patch::Patcher;
use super::stored_rows::StoredRow;
use super::{Lookup, StoredRows};
use crate::columns::{ColumnNode, ColumnReader, Scalar};
use crate::encode::cdc::column::CdcColumn;
use crate::encode::cdc::table_mode::TableMode;
use crate::encode::error::refusal::Refusal;
use crate::encode::error::{EncodeError, EncodeResult};
use crate::encode::tally::Operation;
use crate::encode::{BadRecord, Plan, Rows};

pub struct CompletedRows {
    pub slices: Vec<Rows>,
    /// For each slice, the row as it was encoded that each of its rows comes from.
    pub origins: Vec<Vec<usize>>,
    /// The stored rows that made a difference. Given just these, completing gives the same rows.
    pub used: StoredRows,
    /// Changes that gave no row, because their key is deleted or has a later version.
    pub left_out: u64,
}

#[derive(Debug)]
pub enum CompletionError {
    /// Each with its partition and offset.
    BadRecords(Vec<(i32, i64, Box<BadRecord>)>),
    /// A batch of fewer records can be completed.
    TooLarge,
    /// What was found is not RowBinary of the plan's types.
    Unreadable,
}

#[derive(Default)]
struct KeyProgress {
    /// Indexes of its stored rows.
    stored: Vec<usize>,
    is_used: bool,
    has_more_changes: bool,
    /// From its first change on.
    state: Option<KeyState>,
}

/// One slice on its way through.
struct SlicePass<'a> {
    rows: &'a Rows,
    cursor: ColumnReader<'a>,
    next_row: usize,
    next_need: usize,
    /// The rows of the next need, while it waits for a delete in another partition.
    waiting: Option<(Option<BinaryRow>, Option<BinaryRow>)>,
    out: Rows,
    origins: Vec<usize>,
}

struct Completion<'a> {
    lookup: &'a Lookup<'a>,
    engine: MergeRules<'a>,
    stored: &'a [StoredRow<'a>],
    keys: Vec<KeyProgress>,
    /// The slots that hold the source row's own values.
    values: Vec<usize>,
    /// The last values of rows that have left their key, by that key's index and the position of
    /// the delete, and whether they are stored ones.
    departed: FxHashMap<(usize, Vec<u8>), (Rc<BinaryRow>, bool)>,
    patcher: Patcher<'a>,
    blank: BinaryRow,
    key_bytes: Vec<u8>,
    bad: Vec<(i32, i64, Box<BadRecord>)>,
    left_out: u64,
    bytes: usize,
}

impl Lookup<'_> {
    /// Fails once the rows, or what is kept of them meanwhile, take more than `most_bytes`.
    pub fn complete(
        &self,
        found: &StoredRows,
        most_bytes: usize,
    ) -> Result<CompletedRows, CompletionError> {
        let mut patcher = Patcher::new(self.plan);
        let blank = patcher.blank_row();
        let stored = found.read(self.plan, &blank);
        let stored = stored.ok_or(CompletionError::Unreadable)?;
        let mut completion = Completion::new(self, &stored, patcher, blank);
        let mut passes: Vec<_> = (self.slices.iter())
            .map(|rows| SlicePass::new(self.plan, rows))
            .collect();
        // A key change's insert may stand in an earlier slice than its delete.
        let mut may_wait = true;
        while passes.iter().any(|pass| !pass.is_done()) {
            let rows_done =
                |passes: &[SlicePass]| passes.iter().map(|it| it.next_row).sum::<usize>();
            let before = rows_done(&passes);
            for pass in &mut passes {
                completion.run(pass, may_wait, most_bytes)?;
            }
            may_wait = rows_done(&passes) > before;
        }
        if !completion.bad.is_empty() {
            return Err(CompletionError::BadRecords(completion.bad));
        }
        let used = completion.keys.iter().filter(|key| key.is_used);
        let mut used: Vec<_> = used.flat_map(|key| &key.stored).collect();
        used.sort();
        let (slices, origins) = passes.into_iter().map(|it| (it.out, it.origins)).unzip();
        Ok(CompletedRows {
            slices,
            origins,
            left_out: completion.left_out,
            used: StoredRows {
                columns: found.columns.clone(),
                rows: Vec::from_iter(used.iter().map(|index| stored[**index].bytes)).concat(),
            },
        })
    }
}

impl<'a> SlicePass<'a> {
    fn new(plan: &Plan, rows: &'a Rows) -> Self {
        let mut out = Rows::new(plan);
        out.tally = rows.tally.without_rows();
        Self {
            rows,
            cursor: ColumnReader::new(&rows.buffers),
            next_row: 0,
            next_need: 0,
            waiting: None,
            out,
            origins: Vec::new(),
        }
    }

    fn is_done(&self) -> bool {
        self.next_row == self.rows.len()
    }

    fn read(&mut self, plan: &Plan) -> BinaryRow {
        BinaryRow::read(&plan.layout, &mut self.cursor)
    }
}

impl<'a> Completion<'a> {
    fn new(
        lookup: &'a Lookup<'a>,
        stored: &'a [StoredRow<'a>],
        patcher: Patcher<'a>,
        blank: BinaryRow,
    ) -> Self {
        let (layout, mode) = (&lookup.plan.layout, lookup.rules.mode);
        let mut completion = Self {
            lookup,
            engine: MergeRules {
                mode,
                place: &lookup.rules.placement.slots,
                version: (lookup.plan.order_slot()).filter(|_| mode == TableMode::Replacing),
            },
            stored,
            keys: Vec::from_iter(lookup.keys.iter().map(|_| KeyProgress::default())),
            values: (0..layout.slots.len())
                .filter(|slot| layout.holds_row_value(*slot))
                .collect(),
            departed: FxHashMap::default(),
            blank,
            patcher,
            key_bytes: Vec::new(),
            bad: Vec::new(),
            left_out: 0,
            bytes: 0,
        };
        for (index, it) in stored.iter().enumerate() {
            if let Some((key, _)) = completion.key_of(&it.row) {
                completion.keys[key].stored.push(index);
            }
        }
        for wanted_key in lookup.keys.values() {
            completion.keys[wanted_key.index].has_more_changes = wanted_key.has_more_changes;
        }
        for wanted_key in lookup.keys.values().filter(|it| it.is_former) {
            let state = completion.as_stored(wanted_key.index);
            completion.note_departure(wanted_key.index, &state, true);
        }
        completion
    }

    /// Its index, and whether it is a former key.
    fn key_of(&mut self, row: &BinaryRow) -> Option<(usize, bool)> {
        row.write_key(self.lookup.key, &mut self.key_bytes);
        let wanted_key = self.lookup.keys.get(&self.key_bytes)?;
        Some((wanted_key.index, wanted_key.is_former))
    }

    fn as_stored(&self, key: usize) -> KeyState {
        KeyState::of(self.keys[key].stored.iter().map(|it| &self.stored[*it]))
    }

    fn note_departure(&mut self, key: usize, state: &KeyState, is_stored: bool) {
        let position = self.lookup.plan.layout.cdc_slot(CdcColumn::Position);
        let delete = state.latest.as_ref().filter(|_| state.is_deleted);
        // A history's delete is stored as it came, with its fillers.
        let values = match self.engine.mode {
            TableMode::Append => state.live.last(),
            TableMode::Replacing | TableMode::Collapsing => delete,
        };
        if let (Some(position), Some(delete), Some(values)) = (position, delete, values) {
            let name = (key, delete.value(position).to_vec());
            self.departed.insert(name, (values.clone(), is_stored));
        }
    }

    fn run(
        &mut self,
        pass: &mut SlicePass,
        may_wait: bool,
        most: usize,
    ) -> Result<(), CompletionError> {
        let (plan, needs) = (self.lookup.plan, &pass.rows.needs);
        while !pass.is_done() {
            if self.bytes > most {
                return Err(CompletionError::TooLarge);
            }
            let need = needs.list.get(pass.next_need);
            let Some(need) = need.filter(|need| need.row == pass.next_row) else {
                let (row, op) = (pass.read(plan), needs.ops[pass.next_row]);
                self.emit(pass, &row);
                if let Some(key) = self.key_of(&row).filter(|_| plan.tells_of_key(op)) {
                    let state = self.keys[key.0].state.take().unwrap_or_default();
                    self.record(key, state, [(row, op.adds())]);
                }
                pass.next_row += 1;
                continue;
            };
            let (old, new) = pass.waiting.take().unwrap_or_else(|| {
                let old = need.old.map(|_| pass.read(plan));
                (old, need.has_new_row.then(|| pass.read(plan)))
            });
            match self.change(pass, need, old.as_ref(), new.as_ref()) {
                Ok(()) => {}
                Err(error) if may_wait && error.is_refusal(&Refusal::NoDeparture) => {
                    pass.waiting = Some((old, new));
                    return Ok(());
                }
                Err(error) => {
                    let bad = BadRecord::new(*error, plan, b"", 0);
                    let holds_up_the_rest = bad.awaits_other_half();
                    self.bad.push((needs.partition, need.offset, bad));
                    if holds_up_the_rest {
                        pass.next_row = pass.rows.len();
                        return Ok(());
                    }
                }
            }
            pass.next_row += need.row_count();
            pass.next_need += 1;
        }
        Ok(())
    }

    fn change(
        &mut self,
        pass: &mut SlicePass,
        need: &Need,
        old: Option<&BinaryRow>,
        new: Option<&BinaryRow>,
    ) -> EncodeResult {
        let last = new.or(old).expect("a need has a row");
        let key = (self.key_of(old.unwrap_or(last))).expect("the lookup has each need's key");
        let state = self.keys[key.0].state.take().unwrap_or_else(|| {
            // Stored rows that make no difference are dropped before they can, so that a rebuild
            // does without them.
            let stored = self.as_stored(key.0);
            let is_used = self.keys[key.0].has_more_changes || self.matters(&stored, need, last);
            self.keys[key.0].is_used |= is_used;
            if is_used { stored } else { KeyState::default() }
        });
        match self.rows_of(&state, need, old, new) {
            Ok(rows) => {
                self.left_out += u64::from(rows.is_empty() && need.has_new_row);
                rows.iter().for_each(|(row, _)| self.emit(pass, row));
                self.record(key, state, rows);
                Ok(())
            }
            Err(error) => {
                self.record(key, state, []);
                Err(error)
            }
        }
    }

    /// Whether the key's first change gives other rows than it would if nothing were stored.
    fn matters(&self, stored: &KeyState, need: &Need, last: &BinaryRow) -> bool {
        let is_replacing = self.engine.mode == TableMode::Replacing;
        match (&stored.live[..], need.old) {
            _ if need.kept.is_some() || stored.has_passed(&self.engine, last) => true,
            ([], old) => old == Some(OldRow::Partial),
            ([only], _) if need.has_new_row => {
                !(is_replacing && only.agrees_in(last, self.engine.place))
            }
            ([only], Some(OldRow::Doubtful)) => !only.agrees_in(last, self.telling_slots()),
            _ => true,
        }
    }

    /// Those in which an old row must equal the row that it removes.
    fn telling_slots(&self) -> &[usize] {
        match self.engine.mode {
            TableMode::Replacing => self.engine.place,
            TableMode::Collapsing | TableMode::Append => &self.values,
        }
    }

    /// Each with whether it is a new row.
    fn rows_of(
        &mut self,
        state: &KeyState,
        need: &Need,
        old: Option<&BinaryRow>,
        new: Option<&BinaryRow>,
    ) -> EncodeResult<Vec<(BinaryRow, bool)>> {
        if (new.or(old)).is_some_and(|last| state.has_passed(&self.engine, last)) {
            return Ok(Vec::new());
        }
        let new = match (new, need.kept.as_deref()) {
            (Some(new), Some(kept)) => match self.row_before(state, kept, new)? {
                Some(before) => Some(self.patcher.keep(new, &before, kept)?),
                None => return Ok(Vec::new()),
            },
            (new, _) => new.cloned(),
        };
        let mut rows = Vec::new();
        if let Some(old) = old {
            let is_right = |live: &Rc<BinaryRow>| live.agrees_in(old, self.telling_slots());
            let live = &state.live;
            if need.old == Some(OldRow::Doubtful) && (live.is_empty() || live.iter().any(is_right))
            {
                rows.push((old.clone(), false));
            } else if need.old == Some(OldRow::Partial) && state.latest.is_none() {
                // With no position, its fillers cannot be taken for a departed row's values.
                let position = self.lookup.plan.layout.cdc_slot(CdcColumn::Position);
                rows.push((old.mixed(&self.blank, |slot| Some(slot) == position), false));
            } else {
                let MergeRules { mode, place, .. } = self.engine;
                let is_replaced = |live: &BinaryRow| {
                    mode == TableMode::Replacing && new.iter().any(|it| it.agrees_in(live, place))
                };
                let layout = &self.lookup.plan.layout;
                let is_its_own = |slot| layout.holds_row_value(slot) || place.contains(&slot);
                let removed = live.iter().filter(|live| !is_replaced(live));
                rows.extend(removed.map(|live| (old.mixed(live, is_its_own), false)));
            }
        }
        rows.extend(new.map(|row| (row, true)));
        Ok(rows)
    }

    /// The row that a new one takes values from. `None` if the change no longer applies.
    fn row_before(
        &mut self,
        state: &KeyState,
        kept: &KeptValues,
        new: &BinaryRow,
    ) -> EncodeResult<Option<Rc<BinaryRow>>> {
        let layout = &self.lookup.plan.layout;
        if let Some((former, position)) =
            (kept.former_key.as_ref()).zip(layout.cdc_slot(CdcColumn::Position))
        {
            // A connector has sent it again, and the old key may belong to another row by now.
            let is_later = |live: &&Rc<BinaryRow>| {
                is_at_least(
                    &layout.slots[position].node,
                    live.value(position),
                    new.value(position),
                )
            };
            if let Some(live) = state.live.last().filter(is_later) {
                return Ok(Some(live.clone()));
            }
            let key = self.lookup.keys[former].index;
            let departed = self.departed.get(&(key, new.value(position).to_vec()));
            let (row, is_stored) = departed.ok_or(Refusal::NoDeparture)?;
            self.keys[key].is_used |= is_stored;
            return Ok(Some(row.clone()));
        }
        match state.live.last() {
            // A connector has sent it again, and the delete that followed it comes again too.
            _ if state.is_deleted && self.engine.mode == TableMode::Replacing => Ok(None),
            None if !kept.is_optional => Err(Box::<EncodeError>::from(Refusal::NoStoredRow)),
            row => Ok(row.cloned()),
        }
    }

    fn record(
        &mut self,
        (key, is_former): (usize, bool),
        mut state: KeyState,
        rows: impl IntoIterator<Item = (BinaryRow, bool)>,
    ) {
        for (row, adds) in rows {
            self.bytes += row.size();
            state.apply(&self.engine, Rc::new(row), adds);
            if is_former && !adds {
                self.note_departure(key, &state, false);
            }
        }
        self.keys[key].state = Some(state);
    }

    fn emit(&mut self, pass: &mut SlicePass, row: &BinaryRow) {
        let plan = self.lookup.plan;
        let before = pass.out.bytes();
        row.write_to(&plan.layout, &mut pass.out.buffers);
        pass.out.keep(1);
        let operation = Operation::of_row(pass.rows.needs.ops[pass.next_row]);
        pass.out.tally.count_row(operation);
        pass.origins.push(pass.next_row);
        self.bytes += pass.out.bytes() - before;
    }
}

/// Compares two of PostgreSQL's positions, which are digits or a number.
fn is_at_least(node: &ColumnNode, one: &[u8], other: &[u8]) -> bool {
    let start = usize::from(matches!(node, ColumnNode::Nullable { .. }));
    let (one, other) = (&one[start..], &other[start..]);
    match node.scalar() {
        _ if one.is_empty() || other.is_empty() => false,
        // The length comes first.
        Some(Scalar::String) => one >= other,
        _ => one.iter().rev().ge(other.iter().rev()),
    }
}
