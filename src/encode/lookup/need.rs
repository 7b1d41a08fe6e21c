//! What the rows of a change still lack.

use crate::encode::cdc::column::RowKind;
use crate::format::Edit;

/// About what a lookup spends on following one key.
const KEY_BYTES: usize = 400;

/// Kept beside the rows of one partition.
#[derive(Debug, Default)]
pub struct Needs {
    /// Of every row, since a change that lacks nothing may precede one that does.
    pub ops: Vec<RowKind>,
    /// By row.
    pub(super) list: Vec<Need>,
    /// The slots that tell the source's rows apart.
    pub(super) key: Vec<usize>,
    /// The records do not agree on `key`, as when the source's primary key was changed.
    pub(super) has_other_keys: bool,
    pub(super) partition: i32,
    bytes: usize,
}

/// One change. Its old row, if it has one, is at `row`, and its new row follows.
#[derive(Debug)]
pub struct Need {
    pub row: usize,
    pub offset: i64,
    pub old: Option<OldRow>,
    pub has_new_row: bool,
    /// The old row needs more than its place.
    pub is_whole: bool,
    pub kept: Option<Box<KeptValues>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OldRow {
    /// Only its key and marks count. It stands for the stored rows, of which there may be none.
    Blank,
    /// It may have fillers. A stored row corrects it.
    Doubtful,
    /// It is in the right place, and a stored row gives it its other values.
    Partial,
}

/// What a new row takes from the one before it.
#[derive(Debug, Default)]
pub struct KeptValues {
    /// Ascending.
    pub slots: Vec<usize>,
    /// For some of `slots`, with paths from there.
    pub edits: Vec<(usize, Vec<Edit>)>,
    /// The members that `_document` keeps.
    pub members: Vec<String>,
    /// The row before it has this key, and was deleted at the same source position.
    pub former_key: Option<Vec<u8>>,
    /// With no row before it, the change is left out.
    pub is_optional: bool,
}

impl Needs {
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn push(&mut self, need: Need, partition: i32, key: &[usize]) {
        if self.list.is_empty() {
            (self.key, self.has_other_keys) = (key.to_vec(), false);
        }
        self.has_other_keys |= self.key != key;
        self.partition = partition;
        self.bytes += need.bytes();
        self.list.push(need);
    }

    /// Forgets all from this row on.
    pub fn truncate(&mut self, rows: usize) {
        self.ops.truncate(rows);
        while let Some(need) = self.list.pop_if(|need| need.row >= rows) {
            self.bytes -= need.bytes();
        }
    }
}

impl Need {
    pub fn row_count(&self) -> usize {
        usize::from(self.old.is_some()) + usize::from(self.has_new_row)
    }

    fn bytes(&self) -> usize {
        let kept = self.kept.as_deref().map_or(0, |kept| {
            let edits = kept.edits.iter().flat_map(|(_, edits)| edits);
            size_of::<KeptValues>()
                + size_of_val(&kept.slots[..])
                + edits.map(Edit::bytes).sum::<usize>()
                + kept.members.iter().map(String::len).sum::<usize>()
                + kept.former_key.as_ref().map_or(0, Vec::len)
        });
        size_of::<Self>() + KEY_BYTES + kept
    }
}
