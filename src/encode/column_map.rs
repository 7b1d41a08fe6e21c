//! Columns that `WEIR_COLUMN_MAP` fills from a path, and not from the field of their own name.

use std::str::FromStr;

use super::error::{EncodeError, EncodeResult};
use super::layout::ColumnSlot;
use crate::format::{Image, Part, Path, PathStep, is_placeholder};
use crate::sql::TableName;

/// One entry of `WEIR_COLUMN_MAP`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MappedColumn {
    /// `column`, `table.column` or `database.table.column`.
    pub column: String,
    pub path: Path,
}

impl FromStr for MappedColumn {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (column, path) = (text.split_once('='))
            .filter(|(column, _)| !column.trim().is_empty())
            .ok_or("expected column=path or table.column=path, such as city=address.city")?;
        Ok(Self {
            column: column.trim().to_owned(),
            path: path.trim().parse()?,
        })
    }
}

/// Returns the names by which a setting may refer to a column, the most specific first.
pub fn names_of(table: &TableName, column: &str) -> [String; 3] {
    let in_table = format!("{}.{column}", table.name);
    let in_database = format!("{}.{in_table}", table.database);
    [in_database, in_table, column.to_owned()]
}

pub fn mapped_path<'m>(
    map: &'m [MappedColumn],
    table: &TableName,
    column: &str,
) -> Option<&'m Path> {
    let entry_for = |name: &String| map.iter().find(|entry| entry.column == *name);
    let entry = names_of(table, column).iter().find_map(entry_for);
    entry.map(|entry| &entry.path)
}

/// The paths of the mapped slots, as a tree so that a shared prefix is read once.
#[derive(Debug, Default)]
pub struct ColumnMap {
    roots: Vec<(String, Branch)>,
}

#[derive(Debug, Default)]
struct Branch {
    /// The slots whose path ends here.
    slots: Vec<usize>,
    steps: Vec<(PathStep, Branch)>,
}

type Fill<'f> = dyn FnMut(usize, Part) -> EncodeResult + 'f;

impl ColumnMap {
    pub fn add(&mut self, slot: usize, path: &Path) {
        let root = branch_for(&mut self.roots, &path.root);
        let steps = path.steps.iter();
        let end = steps.fold(root, |branch, step| branch_for(&mut branch.steps, step));
        end.slots.push(slot);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.roots.is_empty()
    }

    pub fn roots(&self) -> impl Iterator<Item = &str> {
        self.roots.iter().map(|(name, _)| name.as_str())
    }

    /// Calls `fill` for each mapped slot whose path the row has, and returns whether there was one.
    /// If a root field holds a placeholder, every slot under it gets that placeholder.
    #[inline(never)]
    pub fn visit(
        &self,
        slots: &[ColumnSlot],
        row: Image,
        may_have_placeholders: bool,
        mut fill: impl FnMut(usize, Part) -> EncodeResult,
    ) -> EncodeResult<bool> {
        let mut has_match = false;
        for (name, branch) in &self.roots {
            let Some(root) = row.member(name)? else {
                continue;
            };
            let mut fill = |slot: usize, value: Part| {
                has_match = true;
                fill(slot, value).map_err(|error| error.in_field(&slots[slot].path.to_string()))
            };
            if may_have_placeholders && is_placeholder(root.json.raw().as_bytes()) {
                branch.each_slot(&mut |slot| fill(slot, root))?
            } else {
                branch.walk(slots, root, &mut fill)?
            }
        }
        Ok(has_match)
    }
}

impl Branch {
    fn walk(&self, slots: &[ColumnSlot], value: Part, fill: &mut Fill) -> EncodeResult {
        self.slots.iter().try_for_each(|slot| fill(*slot, value))?;
        let Some((_, first)) = self.steps.first() else {
            return Ok(());
        };
        let mut buffer = String::new();
        let inside = match value.opened(&mut buffer) {
            Ok(inside) => inside,
            Err(broken) => {
                let slot = &slots[first.first_slot()];
                let error = Box::<EncodeError>::from(broken).in_embedded_json();
                let error = error.with_value(value.json.raw().as_bytes());
                return Err(error.in_column(slot.column).in_field(&slot.path.root));
            }
        };
        for (step, branch) in &self.steps {
            if let Some(next) = step.take(inside)? {
                branch.walk(slots, next, fill)?;
            }
        }
        Ok(())
    }

    fn each_slot(&self, call: &mut dyn FnMut(usize) -> EncodeResult) -> EncodeResult {
        self.slots.iter().try_for_each(|slot| call(*slot))?;
        let mut branches = self.steps.iter();
        branches.try_for_each(|(_, branch)| branch.each_slot(call))
    }

    fn first_slot(&self) -> usize {
        match self.steps.first() {
            Some((_, branch)) => branch.first_slot(),
            None => self.slots[0],
        }
    }
}

fn branch_for<'b, K: Clone + PartialEq>(list: &'b mut Vec<(K, Branch)>, key: &K) -> &'b mut Branch {
    let known = list.iter().position(|(own, _)| own == key);
    let index = known.unwrap_or_else(|| {
        list.push((key.clone(), Branch::default()));
        list.len() - 1
    });
    &mut list[index].1
}
